import functools
import gzip
import json
import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import zoo
from zoo.tools.profiling.parts import Site
from zoo.tools.profiling.replay import Replay
from zoo.tools.roofline import Roofline

ROOF = Roofline(1e9, 1e8)
profile = functools.partial(zoo.profile, rounds=1, roofline=ROOF)
X = jnp.linspace(-1, 1, 8 * 16).reshape(8, 16)
W = jnp.cos(jnp.arange(256.0)).reshape(16, 16)
PRODUCT = 2 * 8 * 16 * 16


def double(x, name=None):
    def double_kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    tile = pl.BlockSpec((4, 16), lambda i: (i, 0))
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    launch = zoo.pallas_call(double_kernel, out, grid=(2,), in_specs=[tile], out_specs=tile, name=name)
    return launch(x)


@jax.jit
def block(x, w):
    h = zoo.linear(x, w)
    h = jax.nn.softmax(h @ w.T)
    return double(h)


def rows(report):
    return {row.name: row for row in report.rows}


def calls(report):
    return {row.name: row.calls for row in report.by_operator().rows}


def code_at(row):
    file, _, rest = row.source.partition(":")
    assert file == "test_profile.py"
    return linecache.getline(__file__, int(rest.split()[0])).strip()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return profile(lambda x, w: block(block(x, w), w), X, np.asarray(W), trace=tmp_path_factory.mktemp("t"))


def test_operators_kernels_and_plain_jax_each_get_a_row(mixed):
    assert {row.name: (row.calls, row.is_kernel, code_at(row)) for row in mixed.rows} == {
        "linear": (2, True, "h = zoo.linear(x, w)"),
        "dot_general": (2, False, "h = jax.nn.softmax(h @ w.T)"),
        "softmax": (2, False, "h = jax.nn.softmax(h @ w.T)"),
        "double_kernel": (2, True, "return launch(x)"),
    }
    assert rows(mixed)["linear"].source.endswith(" in block")


def test_flops_and_bytes_are_totals_over_the_calls(mixed):
    found = rows(mixed)
    assert (found["dot_general"].flops, found["dot_general"].bytes) == (
        2 * PRODUCT,
        2 * 4 * (128 + 256 + 128),
    )
    assert (found["double_kernel"].flops, found["double_kernel"].bytes) == (2 * 128, 2 * 4 * 2 * 128)
    assert found["softmax"].bytes == 2 * 4 * 2 * 128  # what passes between its primitives is not counted
    assert found["linear"].flops == 2 * zoo.explain(zoo.linear, X, W).flops


def test_shares_and_fractions_follow_from_the_times(mixed):
    assert [row.seconds for row in mixed.rows] == sorted((row.seconds for row in mixed.rows), reverse=True)
    for row in mixed.rows:
        assert row.share == pytest.approx(row.seconds / mixed.parts_seconds)
        assert row.roofline_fraction == pytest.approx(max(row.flops / 1e9, row.bytes / 1e8) / row.seconds)
    assert "The whole function takes" in repr(mixed) and "The whole function takes" in mixed._repr_html_()


def test_the_trace_names_the_operators(mixed):
    trace = json.loads(gzip.decompress(mixed.trace.read_bytes()))
    assert "metadata" not in trace  # Perfetto refuses it
    spans = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    ours = sorted((e for e in spans if e["name"] in rows(mixed)), key=lambda e: e["ts"])
    ours = [e for e in ours if "source" in e.get("args", {})]
    assert [e["name"] for e in ours] == 2 * ["linear", "dot_general", "softmax", "double_kernel"]
    assert ours[0]["args"]["source"] == rows(mixed)["linear"].source
    assert "the whole function" in {e["name"] for e in spans}


def test_plots_show_the_rows(mixed):
    (axes,) = mixed.plot(rows=3).axes
    times = [1000 * row.seconds for row in mixed.rows]
    assert [bar.get_width() for bar in axes.patches[:4]] == pytest.approx(times)
    assert axes.get_yticklabels()[-1].get_text() == "1 more"
    first = mixed.rows[0]
    mark = mixed.plot_roofline().axes[0].lines[0]
    assert mark.get_xydata()[0] == pytest.approx([first.flops / first.bytes, first.flops / first.seconds])


def test_a_scan_counts_every_trip_forward_and_backward():
    def loss(x, layers):
        return lax.scan(lambda h, w: (zoo.silu(h @ w), None), x, layers)[0].sum()

    report = profile(jax.grad(loss), X, jnp.stack([W] * 3))
    for name in ("dot_general", "dot_general (backward)", "silu", "silu (backward)"):
        assert calls(report)[name] == 3
    assert rows(report)["dot_general (backward)"].flops == 3 * PRODUCT


def test_what_a_checkpoint_runs_again_has_its_own_row():
    report = profile(jax.grad(lambda x: jax.checkpoint(lambda h: jnp.sin(h @ W))(x).sum()), X)
    assert calls(report)["dot_general (recomputed)"] == calls(report)["dot_general (backward)"] == 1


def test_loops_and_branches_follow_the_values():
    def fn(x, trips):
        x = lax.fori_loop(0, trips, lambda _, h: h @ W, x)
        return lax.cond(trips > 2, jnp.sin, jnp.cos, x)

    assert calls(profile(fn, X, jnp.int32(5))) == {"dot_general": 5, "sin": 1}
    assert calls(profile(fn, X, jnp.int32(0))) == {"cos": 1}


@jax.custom_vjp
def clipped(x):
    return jnp.tanh(x)


clipped.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (jnp.clip(g, -1, 1),))


def with_a_mutable_array(x):
    total = jax.new_ref(jnp.zeros_like(x))
    total[...] += x @ W
    return total[...]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x, 1.0, x.T, x.T @ x, jnp.broadcast_to(x[0], x.shape) - x, jnp.subtract(*jnp.split(x, 2))),
        lambda x: lax.scan(lambda c, row: (c * 2 + row, c @ W), x[0], x[::-1], reverse=True),
        lambda x: lax.while_loop(lambda h: h.sum() < 500, lambda h: h * h + 1, x),
        jax.vmap(lambda row: lax.while_loop(lambda h: h.sum() < 50, lambda h: h * h + 1, row)),
        jax.grad(lambda x: jax.checkpoint(lambda h: clipped(jax.nn.relu(h) @ W))(x).sum()),
        lambda x: clipped(x) + jax.random.normal(jax.random.key(0), x.shape),
        with_a_mutable_array,
    ],
    ids=["views", "scan", "while", "batched while", "checkpoint", "random", "ref"],
)
def test_the_parts_compute_what_the_function_does(fn):
    def results():
        got.extend((yield from Replay().run(jax.make_jaxpr(fn)(X), [X], Site())))

    got = []
    assert list(results())
    for ours, expected in zip(got, jax.tree.leaves(jax.jit(fn)(X)), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-6)


def test_lookups_slices_and_broadcasts_count_only_what_they_read():
    def fn(table, ids):
        found = jnp.take(table, ids, axis=0)
        summed = table[:2] + jnp.broadcast_to(table[5], (2, 16))
        return found, summed, zoo.embedding(ids, table)

    found = rows(profile(fn, jnp.ones((1000, 16)), jnp.array([3, 7])))
    assert found["take"].bytes == 4 * (2 + 32 + 32)
    assert found["add"].bytes == 4 * (32 + 16 + 32)
    assert found["embedding"].bytes == 4 * (32 + 32)


def test_convolution_flops_and_dead_code():
    def fn(x, w):
        jnp.exp(x)
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=2)

    (row,) = profile(fn, jnp.ones((1, 4, 5, 5)), jnp.ones((6, 2, 3, 3))).rows
    assert row.flops == 2 * (6 * 5 * 5) * (2 * 3 * 3)


def test_a_grouped_product_multiplies_each_row_once():
    (row,) = profile(lax.ragged_dot, X, jnp.stack([W, W]), jnp.array([3, 5])).rows
    assert row.flops == PRODUCT


def test_a_shard_map_is_one_part():
    mesh, rows_split = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",)), jax.sharding.PartitionSpec("d")
    fn = jax.shard_map(lambda x: zoo.silu(x) @ W, mesh=mesh, in_specs=rows_split, out_specs=rows_split)
    (row,) = profile(fn, X).rows
    assert (row.name, row.flops) == ("shard_map with silu", PRODUCT // 2 + zoo.explain(zoo.silu, X[:4]).flops)


def test_by_operator_merges_lines():
    def fn(x):
        x = x @ W
        return x @ W

    report = profile(fn, X)
    (merged,) = report.by_operator().rows
    assert (len(report.rows), merged.calls, merged.flops, merged.source) == (2, 2, 2 * PRODUCT, "2 lines")
    assert merged.seconds == pytest.approx(report.parts_seconds)


def test_names_stay_text_and_nothing_to_time_is_said():
    report = profile(double, X, "<b>$\\oops$[red]")
    assert "<b>$\\oops$[red]" in repr(report) and "<b>" not in report._repr_html_()
    assert report.plot()._repr_png_() and report.plot_roofline()._repr_png_()
    assert "no work on arrays" in repr(profile(lambda x: x, X))


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((X,), {}, TypeError, "must be a function"),
        ((jnp.exp, jax.ShapeDtypeStruct((2,), jnp.float32)), {}, TypeError, "needs real arrays"),
        ((jnp.exp, X), {"rounds": 0}, ValueError, "rounds"),
        ((jnp.exp, X), {"roofline": (1e9, 1e9)}, TypeError, "must be a Roofline"),
        ((jnp.exp, X), {"trace": True}, TypeError, "trace must be a folder"),
        ((lambda x: x if x.sum() > 0 else -x, X), {}, TypeError, "as jax.jit does"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        profile(*args, **options)
