import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import dot_product_attention, softmax

import zoo
from zoo.backends.kernel import equations

T = 6
QKV = [(2, 2, T, 4)] * 3  # with equal lengths, a mix-up of axes is no shape error
TRIANGLE = np.tri(T, dtype=bool)
LOWEST = float(jnp.finfo(jnp.float32).min)
# The first two keys of one batch row are padding, so under a causal mask two queries see nothing.
PADDING = (np.arange(T) >= np.array([0, 2])[:, None])[:, None, None, :]
KEPT = np.random.default_rng(0).random((2, 1, T, T)) < 0.75


def attention(edit=lambda s: s, normalize=softmax):
    return lambda q, k, v: normalize(edit(q @ k.swapaxes(-1, -2) / 2)) @ v


def causal(s, fill=-jnp.inf):
    return jnp.where(jnp.tril(jnp.ones(s.shape[-2:], bool)), s, fill)


def features(report):
    """What the one fused attention uses."""
    assert not report.left and [found.pattern for found in report.fused] == ["attention"]
    return report.fused[0].detail.split(", ")[1:]


def by_hand(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1)[..., None]


def heads_after_length(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q * 0.5, k)
    return jnp.einsum("bhqk,bkhd->bqhd", softmax(causal(scores, -1e9)), v)


def keys_first(q, k, v):
    return jnp.einsum("...kq,...kd->...qd", softmax(k @ q.mT / jnp.sqrt(4), axis=-2), v)


def grouped(q, k, v):
    scores = jnp.einsum("qhgd,khd->hgqk", q, k)
    return jnp.einsum("hgqk,khd->qhgd", softmax(causal(scores)), v)


@pytest.mark.parametrize(
    "fn, shapes, expected",
    [
        (attention(causal, by_hand), QKV, ["causal"]),
        (heads_after_length, [(2, T, 2, 4)] * 3, ["causal"]),
        (keys_first, QKV, []),
        (grouped, [(3, 2, 4, 4), (3, 2, 4), (3, 2, 4)], ["causal"]),
        (attention(causal), [(T, 4), (T + 1, 4), (T + 1, 3)], ["causal"]),
        (attention(causal), [(1, 2, T, 4)] * 3, ["causal"]),
        (attention(), [(2, 1, 2, 1, 4), (2, 3, 1, T, 4), (1, 3, 2, T, 4)], []),
        (jax.vmap(attention(causal), 1), [(T, 2, 4)] * 3, ["causal"]),
        (dot_product_attention, [(2, T, 4, 4), (2, T, 2, 4), (2, T, 2, 4)], []),
    ],
)
def test_layouts(fn, shapes, expected, agree, normal):
    assert features(agree(fn, *normal(*shapes), gradients=False)) == expected


@pytest.mark.parametrize(
    "edit",
    [
        lambda s: jnp.where(jnp.tri(T), s, -1e9),
        lambda s: jnp.where(TRIANGLE, s, LOWEST),
        lambda s: jnp.where(~jnp.asarray(TRIANGLE), -jnp.inf, s),
        lambda s: jnp.where(jnp.arange(T)[:, None] >= jnp.arange(T), s, -1e30),
        lambda s: jnp.where(jnp.tril(jnp.ones((9, 9))).reshape(1, 1, 9, 9)[:, :, :T, :T] == 0, -jnp.inf, s),
        lambda s: jnp.where(jnp.triu(jnp.ones((T, T), bool)).T, s, -1e10) * 1.0,
        lambda s: s + jnp.triu(jnp.full((T, T), -jnp.inf), 1),
        lambda s: (1 - jnp.tri(T)) * -1e10 + s,
        lambda s: s - 1e9 * (1 - np.tri(T)),
    ],
)
def test_any_way_to_write_a_triangle_is_causal_and_builds_no_mask(edit, normal):
    fused, arrays = zoo.fuse(attention(edit)), normal(*QKV)
    assert features(fused.report(*arrays)) == ["causal"]
    (call,) = jax.make_jaxpr(fused)(*arrays).eqns
    assert all(x.aval.shape[-2:] != (T, T) for step in call.params["jaxpr"].eqns for x in step.outvars)


@pytest.mark.parametrize(
    "edit, expected",
    [
        (lambda s: jnp.where(TRIANGLE.T, s, -jnp.inf), ["keys +0 to +inf"]),
        (lambda s: jnp.where(jnp.tri(T, k=-1), s, -jnp.inf), ["keys -inf to -1"]),
        (lambda s: jnp.where(jnp.tri(T, k=1) - jnp.tri(T, k=-3), s, -1e9), ["keys -2 to +1"]),
        (lambda s: jnp.where(TRIANGLE ^ (np.arange(T * T) == 20).reshape(T, T), s, -1e9), ["mask"]),
        (lambda s: s + jnp.where(jnp.tri(T, k=-1), 0, -1e9), ["bias"]),
        (lambda s: s + jnp.where(TRIANGLE, 0, -10.0), ["bias"]),
        (lambda s: causal(3 * jnp.tanh(s / 3)), ["causal", "softcap"]),
    ],
)
def test_other_masks_keep_their_meaning(edit, expected, agree, normal):
    assert features(agree(attention(edit), *normal(*QKV), gradients=False)) == expected


@pytest.mark.parametrize(
    "edit",
    [
        lambda s, mask: jnp.where(mask & TRIANGLE, s, -1e9),
        lambda s, mask: jnp.where(mask & TRIANGLE, s, -jnp.inf),
        pytest.param(lambda s, mask: causal(s + jnp.where(mask, 0, LOWEST), LOWEST), marks=pytest.mark.slow),
    ],
)
def test_a_row_that_sees_nothing_keeps_its_value_and_gradient(edit, agree, normal):
    report = agree(lambda q, k, v, mask: attention(lambda s: edit(s, mask))(q, k, v), *normal(*QKV), PADDING)
    assert features(report)[0] == "causal"


@pytest.mark.slow
def test_jax_attention_with_every_option(agree, normal):
    def fn(q, k, v, bias):
        return dot_product_attention(q, k, v, bias, is_causal=True, local_window_size=(3, 0))

    arrays = normal((2, T, 4, 4), (2, T, 2, 4), (2, T, 2, 4), (1, 4, T, T))
    assert features(agree(fn, *arrays)) == ["keys -3 to +0", "bias"]


@pytest.mark.slow
def test_jax_attention_in_bfloat16(agree, normal):
    arrays = normal(*[(2, T, 2, 4)] * 3, dtype=jnp.bfloat16)
    assert features(agree(lambda *x: dot_product_attention(*x, is_causal=True), *arrays)) == ["causal"]


@pytest.mark.slow
def test_traced_scales_get_their_gradients(agree, normal):
    def fn(q, k, v, temperature, per_head):
        return attention(lambda s: causal(s / temperature * per_head))(q, k, v)

    assert features(agree(fn, *normal(*QKV), jnp.float32(0.7), *normal((2, 1, 1)))) == ["causal"]


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


def also_returning(pick):
    def fn(q, k, v):
        scores = q @ k.mT
        weights = softmax(scores)
        return weights @ v, pick(scores, weights)

    return fn


@pytest.mark.parametrize(
    "fn, reason",
    [
        (attention(normalize=lambda s: softmax(s, -2)), "not along"),
        (attention(normalize=lambda s: softmax(s, (-2, -1))), "not along"),
        (attention(normalize=lambda s: softmax(s).mT), "not along"),
        (attention(normalize=lambda s: jnp.exp(s) / jnp.exp(s).sum(-1)[..., None, :]), "plain sum"),
        (attention(normalize=lambda s: jnp.exp(s) / (1 + jnp.exp(s).sum(-1, keepdims=True))), "plain sum"),
        (attention(normalize=lambda s: jnp.exp(s) / jnp.exp(s).sum(-1, keepdims=True)), "overflow"),
        (attention(normalize=lambda s: causal(softmax(s), 0)), "after the softmax"),
        (attention(normalize=lambda s: softmax(s) * 2), "no dropout"),
        (attention(normalize=lambda s: jnp.where(KEPT, 0, softmax(s) * 2)), "no dropout"),
        (attention(normalize=lambda s: jnp.where(KEPT, softmax(s) / s[0, 0, 0, 0], 0)), "no dropout"),
        (attention(normalize=lambda s: softmax(s, where=TRIANGLE)), "where"),
        (attention(normalize=lambda s: lax.stop_gradient(softmax(s))), "stop_gradient"),
        (attention(normalize=lambda s: softmax(s).astype("bfloat16").astype("float32")), "bfloat16"),
        (attention(lambda s: causal(s, 0)), "may not hide"),
        (attention(lambda s: causal(s, -10)), "may not hide"),
        (attention(lambda s: -causal(s, -1e9)), "may not hide"),
        (attention(lambda s: jnp.tanh(causal(s))), "no such step"),
        (attention(lambda s: s * jnp.arange(T)), "key to key"),
        (attention(lambda s: s + s.mean(-2, keepdims=True)), "used elsewhere"),
        (attention(lax.stop_gradient), "stop_gradient"),
        (attention(reversed_gradient), "own gradient rule"),
        (also_returning(lambda scores, weights: weights), "used elsewhere"),
        (also_returning(lambda scores, weights: scores.max()), "used elsewhere"),
        (lambda q, k, v: softmax(jnp.matmul(q, k.mT, precision="highest")) @ v, "precision"),
        (lambda q, k, v: attention()(q.astype("bfloat16"), k.astype("bfloat16"), v), "bfloat16"),
        (
            lambda *x: attention(lambda s: s + s.dtype.type(-1e4))(*(a.astype("float16") for a in x)),
            "float16",
        ),
    ],
)
def test_look_alikes_are_left(fn, reason, agree, normal):
    report = agree(fn, *normal(*QKV), gradients="gradient" in reason)
    assert not report.fused and reason in report.left[0].detail


@pytest.mark.parametrize("drop", [lambda p: jnp.where(KEPT, p / 0.75, 0), lambda p: KEPT[0, 0, 0] * p * 1.5])
@pytest.mark.parametrize(
    "edit",
    [
        lambda s: s,
        lambda s: jnp.where(PADDING, causal(s, -1e9), -1e9),
        lambda s: jnp.where(PADDING, causal(s + np.arange(T), LOWEST), LOWEST),
        lambda s: jnp.where(np.tri(T, k=-2, dtype=bool), s, -1e9),
    ],
    ids=["no mask", "empty rows", "empty rows and a bias", "a band with empty rows"],
)
def test_dropout_keeps_its_mask(edit, drop, agree, normal):
    assert features(agree(attention(edit, lambda s: drop(softmax(s))), *normal(*QKV)))[-1] == "dropout"


def test_float64_is_left(agree, normal):
    with jax.enable_x64():
        assert "float64" in agree(attention(), *normal(*QKV, dtype="float64"), gradients=False).left[0].detail
        assert features(zoo.fuse(attention(causal)).report(*normal(*QKV))) == ["causal"]


def test_the_default_precision_is_no_obstacle(normal):
    with jax.default_matmul_precision("highest"):
        assert features(zoo.fuse(attention()).report(*normal(*QKV))) == []


def test_a_long_causal_attention_holds_no_square_array():
    x = jax.ShapeDtypeStruct((4096, 8), jnp.float32)
    jaxpr = jax.make_jaxpr(zoo.fuse(attention(lambda s: causal(s, -1e9))))(x, x, x)
    results = [var for step in equations(jaxpr.jaxpr) for var in step.outvars]
    assert max(getattr(var.aval, "size", 0) for var in results) < 4096**2 / 8
