import concurrent.futures
import itertools
import json
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import zoo
from zoo.core import tile_cache
from zoo.core.config import override
from zoo.core.target import current_target
from zoo.tools import tune as tuner

X = np.arange(64, dtype=np.float32)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tiles.json"


@pytest.fixture
def clock(monkeypatch):
    """Give a function that sets how long a call takes, from its first tile. No test depends on real time."""

    def set_times(seconds):
        def race(calls, rounds):
            tiles = [next(iter(call.__self__.tiles.values()))[0].tile for call in calls]
            return [[seconds(tile) for _ in range(rounds)] for tile in tiles]

        monkeypatch.setattr(tuner, "race", race)

    set_times(lambda tile: 1 + abs(tile - 16))
    return set_times


def launcher(body=lambda x: 2 * x, want=8):
    @zoo.tiled
    def double(target, x, option=0):
        def kernel(x_ref, out_ref):
            out_ref[...] = body(x_ref[...])

        axis = target.split(len(x), want)
        spec, out = pl.BlockSpec((axis.tile,), lambda i: i), jax.ShapeDtypeStruct(x.shape, x.dtype)
        return zoo.pallas_call(kernel, out, grid=axis.count, in_specs=[spec], out_specs=spec)(x)

    return double


def tile(fn, *args, **options):
    return zoo.explain(lambda *xs: fn(*xs), *args, **options).launches[0].blocks[0].shape[0]


@pytest.fixture
def double(clock):
    """A kernel whose default tile is 8, tuned to 16."""
    fn = launcher()
    assert zoo.tune(fn, X).winner.tiles == ((16,),)
    return fn


def test_the_search_climbs_to_the_fastest_tile(clock):
    clock(lambda tile: 1 + abs(tile - 32))
    tuning = zoo.tune(launcher(), X)
    assert [c.tiles[0][0] for c in tuning.candidates] == [8, 16, 32, 64]
    assert (tuning.winner.tiles, tuning.finished) == (((32,),), True) and tuning.speedup == pytest.approx(25)
    assert "winner" in repr(tuning) and "<table>" in tuning._repr_html_()


def test_tuned_tiles_serve_only_their_own_call(double, file):
    assert tile(double, X) == 16
    assert tile(double, X[:32]) == tile(double, X.astype(np.float16)) == 8
    assert tile(lambda x: double(x, option=1), X) == tile(double, X, platform="tpu") == 8
    assert tile(launcher(want=4), X) == 4  # the code has changed since
    for cap, expected in [(4, 4), (32, 16)]:
        with zoo.config(max_tile=cap):
            assert tile(double, X) == expected
    with zoo.config(target="runner"):
        assert tile(double, X) == 8
    stored = file.read_text()
    for other in (stored.replace(jax.__version__, "0.0.1"), stored.replace('"cpu (', '"another cpu (')):
        file.write_text(other)
        assert tile(double, X) == 8


def test_a_function_that_was_compiled_before_takes_the_new_tiles(clock):
    seen = []
    fn = jax.jit(launcher(lambda x: seen.append(len(x)) or 2 * x))
    fn(X)
    zoo.tune(fn, X)
    seen.clear()
    np.testing.assert_array_equal(fn(X), 2 * X)
    assert seen[0] == 16


@pytest.mark.slow
def test_an_operator_keeps_its_tiles_under_jit_and_grad_and_in_a_new_process(clock):
    x = jnp.ones((32, 1))
    assert zoo.tune("matmul", x, x[:1]).winner.tiles == ((16, 1, 1),)
    loss = jax.jit(jax.value_and_grad(lambda a: zoo.matmul(a, x[:1]).sum()))
    assert tile(loss, x) == 16 and loss(x)[0] == 32
    code = "import zoo, numpy as np; x = np.ones((32, 1)); "
    code += "print(zoo.explain(zoo.matmul, x, x[:1]).launches[0].grid)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "(2, 1, 1)"


def test_attention_in_16_bits_is_the_same_call_under_grad():
    def calls(fn):
        with override(trial=(trial := tile_cache.Trial({})), pinned=current_target()):
            jax.eval_shape(fn, jax.ShapeDtypeStruct((1, 1, 8, 8), jnp.bfloat16))
        return set(trial.made)

    def attend(x):
        return zoo.scaled_dot_product_attention(x, x, x, is_causal=True).sum()

    assert set() < calls(attend) < calls(jax.grad(attend))


def test_a_fast_candidate_with_wrong_values_is_skipped_even_if_the_input_hides_it(clock):
    tuning = zoo.tune(launcher(lambda x: x - x[0]), np.ones(64, np.float32))
    assert tuning.winner is tuning.candidates[0]
    assert [c.error[:12] for c in tuning.candidates[1:]] == ["wrong values"] * 4


def test_a_candidate_that_does_not_compile_is_skipped(clock):
    def body(x):
        if len(x) > 8:
            raise RuntimeError("out of memory")
        return x

    clock(float)
    tuning = zoo.tune(launcher(body), X)
    assert tuning.candidates[1].error == "does not compile: RuntimeError: out of memory"
    assert tuning.winner.tiles == ((1,),)  # and no further than 8 times from the default


def test_the_default_stays_unless_a_candidate_wins_clearly_and_again(double, clock):
    clock(lambda tile: 0.96 if tile == 16 else 1)
    assert "not reliably faster" in repr(zoo.tune(double, X)) and tile(double, X) == 8
    lucky = itertools.chain([0.5] * 3, itertools.repeat(1))
    clock(lambda tile: next(lucky) if tile == 16 else 1)
    assert zoo.tune(double, X).speedup == 1 and tile(double, X) == 8


def test_a_search_that_runs_out_of_time_keeps_what_was_tuned(double):
    tuning = zoo.tune(double, X, max_seconds=1e-9)
    assert len(tuning.candidates) == 2 and not tuning.finished and "out of time" in repr(tuning)
    assert tile(double, X) == 16


def test_bad_calls_are_refused():
    with pytest.raises(ValueError, match=r"no tiles to tune.*zoo\.tiled"):
        zoo.tune(jnp.tanh, X)
    with pytest.raises(TypeError, match="real arrays"):
        zoo.tune(zoo.silu, jax.ShapeDtypeStruct((8,), jnp.float32))
    with pytest.raises(TypeError, match="must be a function"):
        zoo.tune(X)
    with zoo.config(max_tile=8), pytest.raises(ValueError, match=r"outside zoo\.config"):
        zoo.tune(zoo.silu, X)


def entry(**changes):
    cut = {"size": 64, "default": 8, "tile": 16} | changes
    call = f"{__name__}.launcher.<locals>.double(float32[64])"
    found = {"device": tile_cache.device_name("cpu"), "backend": "native", "jax": jax.__version__}
    return json.dumps({"version": 3, "entries": [found | {"call": call, "cuts": [cut]}]}).encode()


def write(file, contents):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(contents)


def test_named_tiles_are_found_in_any_order(clock, file):
    def copy(*names):
        @zoo.tiled
        def copy(target, x):
            axes = dict(
                zip(
                    names,
                    target.tiles(dict.fromkeys(names, 64), cpu=(8, 8), tpu=(8, 8), gpu=(8, 8)),
                    strict=True,
                )
            )
            spec, grid = pl.BlockSpec((axes["a"].tile,), lambda i: i), axes["a"].count
            kernel = lambda x_ref, out_ref: out_ref.set(x_ref[...])  # noqa: E731
            return zoo.pallas_call(kernel, x, grid=grid, in_specs=[spec], out_specs=spec)(x)

        return copy

    tuning = zoo.tune(copy("a", "b"), X)
    assert tuning.winner.tiles == ((16, 8),) and "tiles: a × b" in repr(tuning)
    assert [cut["name"] for cut in json.loads(file.read_text())["entries"][0]["cuts"]] == ["a", "b"]
    assert tile(copy("b", "a"), X) == 16


def test_tiles_from_before_they_had_names_still_steer_an_operator(file):
    stored = json.loads(entry()) | {"version": 2}
    stored["entries"][0] |= {
        "call": "zoo.templates.gemm.multiply_tiles(float32[64, 4], float32[4, 2], name='matmul')",
        "cuts": [{"size": size, "default": size, "tile": n} for size, n in [(64, 16), (2, 2), (4, 4)]],
    }
    write(file, json.dumps(stored).encode())
    assert tile(zoo.matmul, jnp.ones((64, 4)), jnp.ones((4, 2))) == 16


def test_a_file_saved_by_an_editor_works(file):
    write(file, b"\xef\xbb\xbf" + entry() + b"\r\n")
    assert tile(launcher(), X) == 16


DAMAGED = [b"", b"\xff\x00\x80", b"[]", b"[" * 10**5, b'{"version": 1, "entries": {}}', entry()[:-9]]
DAMAGED += [entry(tile=bad) for bad in (0, -8, 10**400, 16.0, "16", True, None, [16])]
DAMAGED += [entry(size=4096, default=1024, tile=1), entry(name=3)]


@pytest.mark.parametrize("contents", DAMAGED, ids=range(len(DAMAGED)))
def test_a_damaged_file_gives_one_warning_and_the_defaults(file, contents):
    write(file, contents)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert tile(launcher(), X) == tile(launcher(), X[:32]) == 8
    assert [str(w.message).startswith(f"The tuned tiles in {file} are damaged") for w in caught] == [True]


def test_tuning_replaces_a_damaged_file(file, clock):
    write(file, b"{")
    with pytest.warns(UserWarning, match="damaged"):
        zoo.tune(launcher(), X)
    assert json.loads(file.read_text()) == json.loads(entry())


def test_a_newer_file_is_neither_used_nor_overwritten(file):
    write(file, newer := entry().replace(b'"version": 3', b'"version": 4'))
    with pytest.warns(UserWarning, match="have version 4"):
        assert tile(launcher(), X) == 8
    with pytest.raises(ValueError, match="have version 4"):
        zoo.tune(launcher(), X)
    assert file.read_bytes() == newer


def test_writers_at_the_same_time_lose_nothing(file):
    def add(n):
        tile_cache.store("cpu", {f"call {n}": [tile_cache.Cut(64, 8, 16)]})
        return len(tile_cache.read(file))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(add, range(32))) == {1}
    assert len(tile_cache.stored("cpu")) == 32
