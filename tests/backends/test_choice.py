"""Which back end takes a kernel, and how machine code gets on with the rest of JAX."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import zoo
from zoo.backends import cache, trial
from zoo.tools.doctor import diagnose


def double(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]


def talkative(x_ref, out_ref):
    pl.debug_print("first: {}", x_ref[0])
    out_ref[...] = 2 * x_ref[...]


def is_native(call, *args):
    return "custom_call @zoo_" in jax.jit(call).lower(*args).as_text()


X = np.arange(4, dtype=np.float32)


def test_native_is_the_default():
    call = zoo.pallas_call(double, X)
    (launch,) = zoo.explain(call, X).launches
    assert is_native(call, X)
    assert (launch.backend, launch.reason) == ("native", "")


def test_what_the_compiler_lacks_goes_to_the_runner(capfd):
    call = zoo.pallas_call(talkative, X)
    assert_array_equal(call(X), 2 * X)
    jax.effects_barrier()
    assert "first: 0" in capfd.readouterr().out
    assert zoo.explain(call, X).launches[0].backend == "runner"
    assert "talkative is not native, because it uses debug_print." in str(zoo.explain(call, X))
    assert "talkative is left to the grid runner, because it uses debug_print" in zoo.source(call, X)
    with (
        zoo.config(target="native"),
        pytest.raises(NotImplementedError, match="`talkative`, because it uses debug_print"),
    ):
        call(X)


@pytest.mark.parametrize(
    ("target", "platform", "expected"),
    [
        ("runner", None, "runner"),
        ("interpret", None, "interpreter"),
        ("tpu-interpret", None, "simulator"),
        ("auto", "tpu", "Mosaic"),
        ("auto", "gpu", "Triton"),
    ],
)
def test_explain_names_the_back_end(target, platform, expected):
    with zoo.config(target=target):
        assert zoo.explain(zoo.relu, X, platform=platform).launches[0].backend == expected


def test_an_exported_program_needs_no_machine_code_of_ours():
    fn = jax.jit(lambda x: zoo.softmax(x, dim=0))
    expected, exported = fn(X), jax.export.export(fn)(X)
    assert "@zoo_" not in exported.mlir_module()
    assert_allclose(exported.call(X), expected, rtol=1e-6)
    assert is_native(fn, X)


def test_several_python_threads_compile_and_run_at_once():
    def work(n):
        x = np.full((600, 200 + n % 4), n, np.float32)
        return [float(zoo.matmul(x, x.T)[-1, -1]) for _ in range(5)]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[n * n * (200 + n % 4)] * 5 for n in range(8)]


def test_several_devices_run_at_once():
    split, x = PartitionSpec("devices"), np.random.default_rng(0).standard_normal((4096, 512), np.float32)
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    fn = jax.shard_map(lambda x: zoo.softmax(x, dim=1), mesh=mesh, in_specs=split, out_specs=split)
    assert is_native(fn, x)
    assert_array_equal(jax.jit(fn)(x), zoo.softmax(x, dim=1))


PROGRAM = """
import jax, jax.numpy as jnp, zoo
from zoo.backends.cpu import jit
events, compile = [], jit.object_code
jit.object_code = lambda *args: events.append("compiled") or compile(*args)
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
print(zoo.relu(jax.device_put(jnp.array([-1.0, 3.0])))[1], "compiled" in events, "cache_hits" in events)
"""


@pytest.mark.slow
def test_caches_across_processes(tmp_path):
    env = os.environ | {"ZOO_CACHE_DIR": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax")}
    env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

    def run():
        return subprocess.run(
            [sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True, check=True
        ).stdout.split()

    assert run() == ["3.0", "True", "False"]
    assert run() == ["3.0", "False", "True"]
    entries = {path: path.read_bytes() for path in (tmp_path / "kernels").glob("zoo_*")}
    for path, contents in entries.items():
        path.write_bytes(contents[:-100])
    assert run() == ["3.0", "True", "True"]
    assert entries == {path: path.read_bytes() for path in entries}


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?", lambda x: b"?" + x]
)
def test_a_damaged_entry_is_made_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path))
    assert cache.cached("entry", lambda: b"first") == cache.cached("entry", lambda: b"unused") == b"first"
    (path,) = (tmp_path / "kernels").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.cached("entry", lambda: b"second") == cache.cached("entry", lambda: b"unused") == b"second"


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path / "file"))
    assert_array_equal(zoo.pallas_call(double, X[:3])(X[:3]), 2 * X[:3])


@pytest.fixture
def unknown_platform(tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trial, "_TESTED", set())
    trial.trouble.cache_clear()
    yield
    trial.trouble.cache_clear()


@pytest.mark.slow
def test_an_unknown_platform_is_tried_once(unknown_platform, monkeypatch):
    assert is_native(zoo.pallas_call(double, X), X)
    trial.trouble.cache_clear()
    monkeypatch.setattr(trial, "_CHILD", "raise SystemExit(1)")
    assert trial.trouble() == ""


def test_a_platform_that_crashes_gets_the_runner(unknown_platform, monkeypatch):
    monkeypatch.setattr(trial, "_CHILD", "import os; os._exit(139)")
    call = zoo.pallas_call(double, X)
    assert not is_native(call, X)
    assert_array_equal(call(X), 2 * X)
    assert "exit status 139" in zoo.explain(call, X).launches[0].reason
    assert "a trial kernel failed" in str(diagnose())
    with zoo.config(target="native"), pytest.raises(NotImplementedError, match="a trial kernel failed"):
        call(X)
