"""`zoo.dot_product_attention` as the `attention_fn` of Flax's layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import zoo

try:
    from flax import nnx
except AttributeError as error:  # Flax 0.12.12 and earlier, under JAX 0.12.2
    pytest.skip(f"Flax's NNX cannot be imported with this JAX: {error}", allow_module_level=True)

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)
IS_TOKEN = np.arange(5) < np.array([[5], [2]])
PADDING = linen.make_attention_mask(IS_TOKEN, IS_TOKEN)  # floats, and a padding query sees no key
TRAINING = {"dropout_rate": 0.25, "deterministic": False}


def in_linen(x, call, **options):
    layer = linen.MultiHeadAttention(2, **options)
    return layer.init_with_output({"params": KEY, "dropout": KEY}, x, **call)[0]


def in_nnx(x, call, **options):
    return nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0), **options)(x, **call)


def assert_drops_in(fn, *arrays, tolerance=1e-5):
    """`fn(*arrays, attention_fn=...)` has the same value and gradients as with Flax's own."""

    def outcome(**options):
        out, backward = jax.vjp(functools.partial(fn, **options), *arrays)
        return out, *backward(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))

    got, want = jax.jit(lambda: (outcome(attention_fn=zoo.dot_product_attention), outcome()))()
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.astype("float32"), theirs.astype("float32"), atol=tolerance)


@pytest.mark.parametrize("library", [in_linen, in_nnx])
@pytest.mark.parametrize(
    ("x", "call", "options"),
    [
        (X, {"mask": PADDING}, {}),
        (X, {"mask": PADDING}, TRAINING | {"deterministic": True}),
        (X, {"mask": PADDING}, TRAINING),
        (X[0], {}, TRAINING | {"broadcast_dropout": False}),
        (np.stack([X, -X, 2 * X]), {"mask": PADDING}, TRAINING | {"broadcast_dropout": False}),
    ],
    ids=["padding", "evaluation", "training", "no batch", "two batch axes"],
)
def test_it_drops_in(library, x, call, options):
    assert_drops_in(lambda x, **fn: library(x, call, **options, **fn), x)


def test_grouped_heads_that_are_causal_and_masked():
    call = {"mask": PADDING[..., ::-1], "is_causal": True}
    assert_drops_in(lambda x, **fn: in_nnx(x, call, num_kv_heads=1, **TRAINING, **fn), X)


def test_bfloat16():
    assert_drops_in(lambda x, **fn: in_linen(x, {}, dtype=jnp.bfloat16, **fn), X, tolerance=5e-2)


def test_a_bias_beside_a_mask():
    def attend(q, bias, attention_fn=linen.dot_product_attention):
        return attention_fn(q, q, 2 * q, bias, PADDING, deterministic=True)

    assert_drops_in(attend, X.reshape(2, 5, 2, 4), X[0, :, :5])


def test_decoding_with_a_cache():
    layer = nnx.MultiHeadAttention(
        2, 8, decode=True, attention_fn=zoo.dot_product_attention, rngs=nnx.Rngs(0)
    )
    layer.init_cache(X.shape)
    steps = [layer(X[:, [n]]) for n in range(5)]
    np.testing.assert_allclose(np.concatenate(steps, 1), in_nnx(X, {"is_causal": True}), atol=1e-5)


@pytest.mark.parametrize("library", [in_linen, in_nnx])
@pytest.mark.parametrize(
    ("call", "options", "name"),
    [({"sow_weights": True}, {}, "sow_weights"), ({}, {"precision": "highest"}, "precision")],
)
def test_no_option_is_ignored(library, call, options, name):
    with pytest.raises(NotImplementedError, match=name):
        library(X, call, attention_fn=zoo.dot_product_attention, **options)


def test_outside_flax_a_mask_of_floats_is_still_taken_for_a_misplaced_bias():
    q = X.reshape(2, 5, 2, 4)
    with pytest.raises(TypeError, match="mask must hold booleans"):
        zoo.dot_product_attention(q, q, q, mask=PADDING)
    with pytest.raises(ValueError, match="needs a key"):
        zoo.dot_product_attention(q, q, q, dropout_rate=0.1)
