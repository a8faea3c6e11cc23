"""The devices that a run may use, virtual or on other hosts, and how those hosts keep in step."""

import re
import socket
import sys
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

T = TypeVar("T")


def connect(cpu_devices: int | None, coordinator: str | None, hosts: int, host_id: int) -> None:
    """Call this before JAX makes its first array."""
    if cpu_devices is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    if not 0 <= host_id < hosts:
        raise ValueError(
            f"--host-id counts from 0 and must be below --hosts, but they are {host_id} and {hosts}."
        )
    if (coordinator is None) != (hosts == 1):
        raise ValueError("Several hosts need both --coordinator and --hosts, with at least 2.")
    if coordinator is None:
        return
    address = re.fullmatch(r"([\w.-]+):([0-9]{1,5})", coordinator)
    if not address or not 0 < int(address[2]) < 2**16:
        raise ValueError(f"--coordinator must be ADDRESS:PORT, as in 127.0.0.1:9876, but is {coordinator!r}.")
    if host_id == 0:
        try:  # JAX would crash on a port that is taken
            socket.create_server((address[1], int(address[2]))).close()
        except OSError as error:
            raise OSError(f"Host 0 cannot listen on --coordinator {coordinator}: {error}") from None
    print(f"Host {host_id} is waiting for the others at {coordinator} ...", flush=True)
    # By default JAX asks a cloud's metadata server for what is missing, and listens on every address.
    jax.distributed.initialize(
        coordinator_address=coordinator,
        coordinator_bind_address=coordinator,
        num_processes=hosts,
        process_id=host_id,
        local_device_ids=list(range(cpu_devices or 0)),  # none listed means all
        cluster_detection_method="deactivate",
    )


def is_first_host() -> bool:
    return jax.process_index() == 0


def say(message: str) -> None:
    if is_first_host():
        print(message, flush=True)


def warn(message: str) -> None:
    if is_first_host():
        print("Warning:", message, file=sys.stderr, flush=True)


def on_first_host(work: Callable[[], T]) -> T | None:
    """Do something once. The other hosts wait, and fail if it does."""
    highest_of_hosts(0)  # so that none of them is still reading what is about to change
    try:
        result = work() if is_first_host() else None
    except Exception:
        highest_of_hosts(1)
        raise
    if highest_of_hosts(0):
        raise OSError("Host 0 has stopped. Its output says why.")
    return result


def highest_of_hosts(number: int) -> int:
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())
