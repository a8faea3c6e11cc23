import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import zoo

LAYER = [(4, 4), (4, 4), (4,)]


def layer(x, w, b):
    return jnp.tanh(x @ w + b)


def expected(x, w, b):
    return pytest.approx(np.tanh(x @ w + b), abs=1e-5)


def launches(fn, *args):
    return "pallas_call" in str(jax.make_jaxpr(fn)(*args))


@pytest.mark.parametrize(
    "fn, gradients",
    [
        (jax.jit(layer), False),
        (lambda x, w, b: lax.scan(lambda h, b: (jax.checkpoint(layer)(h, w, b), h), x, w * b), True),
        (lambda x, w, b: lax.cond(b[0] < 9, layer, lambda x, *_: x, x, w, b), False),
        (lambda x, w, b: lax.while_loop(lambda h: h.max() > 1, lambda h: layer(h, w, b), x), False),
    ],
)
def test_bodies_are_rewritten(fn, gradients, agree, normal):
    arrays = normal(*LAYER)
    assert len(agree(fn, *arrays, gradients=gradients).fused) == 1
    assert launches(zoo.fuse(fn), *arrays)


def test_a_constant_mask_is_known_in_a_loop_unless_it_is_carried(normal):
    def attend(x, mask):
        return jax.nn.softmax(jnp.where(mask, x @ x.T, -jnp.inf)) @ x

    def fn(x):
        mask = jnp.tri(4, dtype=bool)
        x = lax.scan(lambda x, _: (attend(x, mask), None), x, length=2)[0]
        return lax.scan(lambda both, _: ((attend(*both), both[1].T), None), (x, mask), length=2)[0]

    assert [found.detail.split(", ")[1] for found in zoo.fuse(fn).report(*normal((4, 4))).fused] == [
        "causal",
        "mask",
    ]


def test_pytrees_keywords_and_python_values(normal):
    def fn(params, *, x, repeat, label="none"):
        for _ in range(repeat):
            x = layer(x, **params)
        return {"y": x, "label": label, "count": repeat, "nothing": None}

    x, w, b = normal(*LAYER)
    result = zoo.fuse(fn)({"w": w, "b": b}, x=x, repeat=1, label="one")
    assert np.asarray(result.pop("y")) == expected(x, w, b)
    assert result == {"label": "one", "count": 1, "nothing": None}


def test_a_repeated_call_is_not_traced_again_unless_an_argument_can_change():
    traces = []

    @zoo.fuse
    def scaled(x, by):
        traces.append(by)
        return x * getattr(by, "factor", by)

    x, settings = np.ones((), np.int32), types.SimpleNamespace(factor=3)
    assert [scaled(x, by).dtype for by in (2, 2, 2.0)] == ["int32", "int32", "float32"] and len(traces) == 2
    assert scaled(x, settings) == 3
    settings.factor = 4
    assert scaled(x, settings) == 4


def test_arrays_in_an_object_that_is_no_pytree():
    holder = dataclasses.make_dataclass("Holder", ["weight"], frozen=True)
    fused = zoo.fuse(lambda holder: holder.weight.sum())
    assert [fused(holder(jnp.full(2, n))) for n in (1, 2)] == [2, 4]


def test_vmap_and_the_gradient_of_a_closed_over_array(normal):
    x, w, b = normal(*LAYER)

    def gradient(wrap):
        return jax.jit(jax.grad(lambda w: jax.vmap(wrap(lambda row: layer(row, w, b)))(x).sum()))(w)

    np.testing.assert_allclose(gradient(zoo.fuse), gradient(lambda fn: fn), atol=1e-5)


def test_inside_shard_map(normal):
    mesh = Mesh(jax.devices()[:2], ("rows",))
    sharded = jax.shard_map(zoo.fuse(layer), mesh=mesh, in_specs=(P("rows"), P(), P()), out_specs=P("rows"))
    arrays = normal(*LAYER)
    assert launches(sharded, *arrays) and np.asarray(jax.jit(sharded)(*arrays)) == expected(*arrays)


def test_side_effects_and_weak_types_are_kept():
    seen = []

    def fn(x):
        jax.debug.callback(seen.append, x.sum())
        return x * lax.rsqrt(lax.expand_dims(lax.reduce_sum(x * x, (1,)), (1,)) / 4)

    x, fused = jnp.full((4, 4), 2.0), zoo.fuse(fn)
    assert fused.report(x).fused and fused(x).weak_type
    jax.effects_barrier()
    assert seen == [32]


def test_empty_arrays(agree, normal):
    for shapes in [(0, 4), (4, 4), (4,)], [(4, 0), (0, 4), (4,)]:
        agree(layer, *normal(*shapes), gradients=False)


def test_the_report_quotes_the_users_line(normal):
    def fn(x, w, b):
        y = jax.nn.silu(x @ w + b)
        return y @ w + b[:, None] * (1 < 2)

    report = zoo.fuse(fn).report(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in LAYER))
    first = fn.__code__.co_firstlineno
    assert [(f.file, f.line - first) for f in report.fused + report.left] == [(__file__, 1), (__file__, 2)]
    assert "y = jax.nn.silu(x @ w + b)" in repr(report) and "1 &lt; 2" in report._repr_html_()


def softsign(x, scale):
    return scale * x / (1 + jnp.abs(x))


def test_a_pattern_of_your_own(agree, normal):
    options = {"patterns": {softsign: zoo.elementwise(softsign)}}
    x, w, b = normal(*LAYER)
    report = agree(lambda x, b: (x + 1) * b / (jnp.abs(x + 1) + 1.0), x, b, **options)
    assert [found.pattern for found in report.fused] == ["softsign"]
    for look_alike in (lambda x, w: w * x / (2 + jnp.abs(x)), lambda x, w: w * x / (1 + jnp.abs(x.T))):
        assert not zoo.fuse(look_alike, **options).report(x, w).fused


def test_a_pattern_with_a_reduction_matches_only_its_axis(normal):
    def centre(x):
        return x - x.mean(-1, keepdims=True)

    fuse = functools.partial(zoo.fuse, patterns={centre: zoo.rowwise(lambda row, x: x - row.mean(x))})
    (x,) = normal((3, 3, 3))
    assert fuse(centre).report(x).fused
    assert not fuse(lambda x: x - x.mean(1, keepdims=True)).report(x).fused


def test_a_kernel_of_the_wrong_shape_is_not_used(normal):
    report = zoo.fuse(softsign, patterns={softsign: jnp.dot}).report(*normal((4, 4), (4,)))
    assert not report.fused and "must give float32[4, 4]" in report.left[0].detail


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: zoo.fuse(np.ones(3)), TypeError, "must be a function"),
        (lambda: zoo.fuse(layer, lone_ops="yes"), TypeError, "True or False"),
        (lambda: zoo.fuse(layer, patterns=[softsign]), TypeError, "plain: kernel"),
        (lambda: zoo.fuse(layer, patterns={(lambda x, y: -x): jnp.add}), ValueError, "with 1 of 2"),
        (lambda: zoo.fuse(lambda x: types.SimpleNamespace(x=x))(np.ones(3)), TypeError, "SimpleNamespace"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_check_runs_the_users_kernel_after_a_plain_call_too():
    def example(x, w):
        return jnp.sin(x @ w)

    x = jnp.ones((3, 3))
    fused = zoo.fuse(example, patterns={example: lambda x, w: x + w})
    assert fused(x, x)[0, 0] == 2
    with pytest.raises(AssertionError):
        zoo.check(fused, example, x, x)  # which traces under another matmul precision


def test_a_narrow_result_does_not_excuse_a_wide_one(agree, normal):
    def slightly_wrong(x):
        return jnp.sin(x) * 1.001

    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        agree(lambda x: (jnp.sin(x), x.astype("bfloat16")), *normal((4,)), patterns={jnp.sin: slightly_wrong})
