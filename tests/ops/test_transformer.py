"""Attention and rope: values that can be worked out by hand, and bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from zoo import scaled_dot_product_attention as attention
from zoo.core.cases import Case, normal
from zoo.core.registry import find
from zoo.tools.verify import check_case


def probe(queries, keys, **options):
    """With Q = K = 0 and V[j] = j, each output is the mean of the key numbers that its query sees."""
    values = jnp.arange(keys, dtype=jnp.float32).reshape(1, 1, keys, 1)
    return attention(jnp.zeros((1, 1, queries, 1)), 0 * values, values, **options).ravel()


def test_ragged_last_tile():
    with zoo.config(max_tile=128):
        np.testing.assert_allclose(probe(3, 192), 95.5, rtol=1e-6)


def test_causal_with_a_cache():
    np.testing.assert_allclose(probe(2, 5, is_causal=True), [0, 0.5])
    np.testing.assert_allclose(probe(2, 5, is_causal=True, q_offset=3), [1.5, 2], rtol=1e-6)


def test_each_option_works_alone():
    np.testing.assert_allclose(probe(4, 4, window=(0, 1)), [0.5, 1.5, 2.5, 3])
    np.testing.assert_allclose(probe(2, 8, kv_lengths=[2]), 0.5)


def test_window_includes_both_ends():
    assert probe(8, 8, is_causal=True, window=(3, 0))[7] == 5.5


def test_grouped_heads():
    values = jnp.arange(2.0).reshape(1, 2, 1, 1)
    out = attention(jnp.zeros((1, 6, 1, 1)), values, values, enable_gqa=True)
    np.testing.assert_array_equal(out.ravel(), [0, 0, 0, 1, 1, 1])


@pytest.mark.slow
def test_a_query_that_sees_nothing_gives_zeros_and_finite_gradients():
    x, mask = jnp.ones((1, 1, 2, 4)), jnp.array([[True], [False]])
    out, pull_back = jax.vjp(lambda *qkv: attention(*qkv, attn_mask=mask), x, x, x)
    np.testing.assert_array_equal(out[0, 0, :, 0], [1, 0])
    assert all(jnp.isfinite(gradient).all() for gradient in pull_back(x))


@pytest.mark.slow
def test_the_unused_end_of_a_cache_may_hold_nan():
    q, k, v = Case("", normal(1, 1, 3, 4), normal(1, 1, 12, 4), normal(1, 1, 12, 4)).arrays()

    def run(fill):
        stale = [x.at[:, :, 9:].set(fill) for x in (k, v)]
        out, pull_back = jax.vjp(lambda *qkv: attention(*qkv, kv_lengths=[9]), q, *stale)
        return out, *pull_back(out)

    with zoo.config(max_tile=8):
        for ours, clean in zip(run(np.nan), run(0), strict=True):
            np.testing.assert_array_equal(ours, clean)
            assert jnp.isfinite(ours).all()


def test_a_new_offset_compiles_nothing():
    probe(2, 5, is_causal=True, q_offset=0)
    with jax.no_tracing(True):
        assert probe(2, 5, is_causal=True, q_offset=1).tolist()[0] == 0.5


def test_no_score_matrix_is_held():
    x = jax.ShapeDtypeStruct((1, 1, 16384, 64), jnp.float32)
    gradient = jax.grad(lambda *qkv: attention(*qkv, is_causal=True).sum(), (0, 1, 2))
    memory = jax.jit(gradient).lower(x, x, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 16384**2 / 20


@pytest.mark.slow
@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 20),
    st.integers(1, 20),
    st.integers(-5, 20),
    st.tuples(*[st.none() | st.integers(0, 9)] * 2),
)
def test_attention_of_random_shapes(queries, keys, offset, window):
    arrays = normal(1, 2, queries, 3), normal(1, 1, keys, 3), normal(1, 1, keys, 5)
    case = Case("random", *arrays, q_offset=offset, window=window).using(max_tile=4)
    assert check_case(find("scaled_dot_product_attention"), case).comparisons


@pytest.mark.slow
@pytest.mark.parametrize("case", find("dot_product_attention").cases.checks, ids=lambda case: case.name)
def test_dot_product_attention_means_what_jax_means(case):
    """The registry's checks hold the kernel to the reference, and this holds the reference to JAX."""
    arrays = case.using(dtype="float32").arrays()
    functions = find("dot_product_attention").reference, jax.nn.dot_product_attention
    ours, theirs = (jax.tree.leaves(jax.jit(case.bind(fn))(*arrays)) for fn in functions)
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("interleaved", "expected"), [(False, [0.5403, 0, 0.8415, 0]), (True, [0.5403, 0.8415, 0, 0])]
)
def test_rope_pairings(interleaved, expected):
    angles = jnp.array([[1.0, 0.01]])
    out = zoo.rope(jnp.array([[1.0, 0, 0, 0]]), jnp.cos(angles), jnp.sin(angles), interleaved=interleaved)
    np.testing.assert_allclose(out[0], expected, atol=1e-4)


def test_rope_keeps_float32_angles_beside_bfloat16():
    angles = jnp.array([[256.0], [257.0]])
    out = zoo.rope(jnp.array([[1, 0], [1, 0]], jnp.bfloat16), jnp.cos(angles), jnp.sin(angles))
    np.testing.assert_allclose(out[:, :1].astype(float), np.cos(angles), atol=4e-3)


X = np.ones((1, 2, 4, 8), np.float32)
THREE_HEADS = np.ones((1, 3, 4, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: attention(THREE_HEADS, X, X, enable_gqa=True), ValueError, "must divide"),
        (lambda: attention(np.ones((1, 4, 4, 8)), X, X), ValueError, "enable_gqa=True"),
        (lambda: attention(X, X[..., :4], X), ValueError, "one width"),
        (lambda: attention(X, X, X.astype(np.float16)), TypeError, "same type"),
        (lambda: attention(X, X, X, np.ones((3, 4), bool)), ValueError, "attn_mask must broadcast"),
        (lambda: attention(X, X, X, dropout_mask=np.ones(1, bool)), ValueError, "needs a dropout_p"),
        (lambda: attention(X, X, X, None, 0.5, dropout_mask=np.ones(1)), TypeError, "must hold booleans"),
        (lambda: attention(X, X, X, np.ones((4, 4), int)), TypeError, "attn_mask"),
        (lambda: attention(X, X, X, dropout_p=0.1), ValueError, "dropout_key"),
        (lambda: attention(X, X, X, dropout_p=1.5), ValueError, "from 0 to 1"),
        (lambda: attention(X, X, X, q_offset=0.5), TypeError, "q_offset must hold integers"),
        (lambda: attention(X, X, X, kv_lengths=[1, 2]), ValueError, "kv_lengths must broadcast"),
        (lambda: attention(X, X, X, window=3), ValueError, "pair"),
        (lambda: attention(X, X, X, window=(-1, 0)), ValueError, "at least 0"),
        (lambda: attention(X, X, X, softcap=0), ValueError, "softcap"),
        (lambda: zoo.rope(X, X[0, 0], X[0, 0]), ValueError, "R at most D"),
        (lambda: zoo.rope(X, X[0, 0, :3, :4], X[0, 0, :3, :4]), ValueError, "cos must broadcast"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
