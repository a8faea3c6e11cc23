"""Settings that change how kernels are launched."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator
from typing import Any

import jax

TARGETS = ("auto", "native", "runner", "interpret", "tpu-interpret", "gpu-interpret")
PLATFORMS = ("cpu", "tpu", "gpu")


@dataclasses.dataclass(frozen=True)
class Settings:
    """What `zoo.config` sets, and the switches that only the zoo's own tools use."""

    target: str = "auto"
    max_tile: int | None = None
    platform: str | None = None
    # The one `Target` to launch for, whatever the machine.
    pinned: Any = None
    # The `Trial` whose tiles `zoo.tune` is trying.
    trial: Any = None


# A user context is part of jit's cache key, so a function that was compiled under one setting is
# traced again under another.
_context = jax.make_user_context(Settings())


def settings() -> Settings:
    """The settings in force in this thread."""
    return _context.value


@contextlib.contextmanager
def override(**changes: Any) -> Iterator[None]:
    """Replace some fields of the settings inside a `with` block."""
    with _context(dataclasses.replace(settings(), **changes)):
        yield


def config(
    *, target: str | None = None, max_tile: int | None = None, platform: str | None = None
) -> contextlib.AbstractContextManager:
    """Change how kernels are launched inside a `with` block. What you leave out keeps its value.

    Args:
        target: `"auto"` compiles for the device that holds the data. On a CPU it uses the native back end,
            and the grid runner for a kernel that the native one cannot take. `"native"` raises for such a
            kernel instead, and `"runner"` always uses the grid runner. `"interpret"` uses Pallas's own
            interpreter. `"tpu-interpret"` simulates a TPU with two cores, slowly. It raises on an access out
            of bounds, and when the two cores race for the same memory. `"gpu-interpret"` runs a GPU's Triton
            source under Triton's interpreter, slowly, with the programs shuffled. It needs the `gpu` extra.
        max_tile: The most elements along an axis of an operator's tile, so that a small input crosses many
            tile edges. A real TPU raises the cap to 128 and a GPU, real or interpreted, to 16. An axis
            that an algorithm needs whole, such as the width of an attention head, is never cut.
        platform: `"cpu"`, `"tpu"` or `"gpu"`: where the functions traced here will run, which is usually
            `jax.default_backend()`. Otherwise `jax.jit` traces each kernel for all three, which takes longer.

    Examples:
        >>> with zoo.config(max_tile=8):
        ...     zoo.softmax(jnp.zeros((20, 20)), dim=-1).shape
        (20, 20)
    """
    changes: dict[str, Any] = {}
    for name, value, allowed in [("target", target, TARGETS), ("platform", platform, PLATFORMS)]:
        if value is not None:
            if value not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(allowed)}, but got {value!r}.")
            changes[name] = value
    if max_tile is not None:
        if isinstance(max_tile, bool) or not isinstance(max_tile, numbers.Integral) or int(max_tile) < 1:
            raise ValueError(f"max_tile must be a whole number of at least 1, but got {max_tile!r}.")
        changes["max_tile"] = int(max_tile)
    return override(**changes)
