"""The paged KV cache: values that can be worked out by hand, what it costs, and bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from zoo.ops.transformer.quantized.storage import Quantized

# In JAX 0.10, XLA's CPU compiler converts a whole bfloat16 array to slice it, as the docstring warns.
POOL_TYPES = ["float32", "float16", "int8"] + ([] if jax.__version__.startswith("0.10.") else ["bfloat16"])


def pool_of(pages, dtype):
    values = jax.ShapeDtypeStruct((pages, 3, 16, 64), dtype)
    return (
        Quantized(values, jax.ShapeDtypeStruct((pages, 3, 16, 1), "float32")) if dtype == "int8" else values
    )


def probe(values, table, lengths, queries=1, heads=1):
    """With Q = K = 0, each output is the mean of the values that its query sees."""
    query = jnp.zeros((len(lengths), heads, queries, 1))
    return jax.jit(zoo.paged_attention)(
        query, 0 * values, values, jnp.array(table), jnp.array(lengths)
    ).ravel()


def test_stale_slots_and_unused_table_entries_do_not_matter():
    values = np.full((3, 1, 16, 1), np.nan, np.float32)
    values[2, 0, :, 0], values[0, 0, 0] = np.arange(16), 16
    stale = probe(values, [[2, 0, 1, -5, 999]], [17])
    np.testing.assert_array_equal(stale, probe(np.nan_to_num(values), [[2, 0, 0, 0, 0]], [17]))
    np.testing.assert_allclose(stale, 8, rtol=1e-6)


def test_a_chunk_is_causal_at_the_end_of_its_request():
    np.testing.assert_allclose(
        probe(jnp.arange(6.0).reshape(3, 1, 2, 1), [[0, 1, 2]], [5], 2), [1.5, 2], 1e-6
    )


def test_grouped_heads():
    values = jnp.arange(2.0).reshape(1, 2, 1, 1)
    np.testing.assert_array_equal(probe(values, [[0]], [1], heads=6), [0, 0, 0, 1, 1, 1])


def test_under_jit_a_broken_request_gives_nan_and_spares_the_others():
    out = probe(jnp.ones((2, 1, 2, 1)), [[0, 2], [0, -1], [0, 1], [0, 1]], [3, 3, 5, 4])
    np.testing.assert_array_equal(out, [np.nan, np.nan, np.nan, 1])


def test_under_jit_a_slot_beyond_the_pool_is_skipped():
    pages = jax.jit(zoo.write_pages)(jnp.zeros((2, 1, 2, 1)), jnp.ones((2, 1, 1)), jnp.array([4, 1]))
    np.testing.assert_array_equal(pages.ravel(), [0, 1, 0, 0])


@pytest.mark.slow
def test_writes_more_tokens_than_one_launch_takes():
    slots = np.random.default_rng(0).permutation(128 * 260)
    pages = zoo.write_pages(jnp.zeros((260, 1, 128, 1)), np.float32(slots)[:, None, None], slots)
    np.testing.assert_array_equal(pages.ravel(), np.arange(slots.size))


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "tpu", "gpu"])
def test_traffic_follows_the_tokens_in_use(platform):
    def cost(pages, length):
        pool, table = pool_of(pages, "float32"), jnp.arange(256)[None]
        arguments = jnp.zeros((1, 9, 1, 64)), pool, pool, table, jnp.array([length])
        explanation = zoo.explain(zoo.paged_attention, *arguments, platform=platform)
        return explanation.bytes_moved, explanation.flops

    assert cost(256, 512) == cost(65536, 512)
    np.testing.assert_allclose(np.divide(cost(256, 2048), cost(256, 512)), 4, rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", POOL_TYPES)
def test_a_decoding_step_never_copies_the_pool(dtype):
    def step(keys, values, query, new, slots, table, lengths):
        keys, values = zoo.write_pages(keys, new, slots), zoo.write_pages(values, new, slots)
        return keys, values, zoo.paged_attention(query, keys, values, table, lengths)

    pool, ids = pool_of(16385, dtype), jnp.zeros(4, int)
    arguments = pool, pool, jnp.zeros((4, 9, 1, 64)), jnp.zeros((4, 3, 64)), ids, jnp.zeros((4, 33), int), ids
    memory = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile().memory_analysis()
    sizes = [part.size * part.dtype.itemsize for part in jax.tree.leaves(pool)]
    assert memory.alias_size_in_bytes == 2 * sum(sizes)
    assert memory.temp_size_in_bytes < 2**18 < min(sizes)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=6)
@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 9), st.integers(1, 3), st.booleans())
def test_prefill_in_chunks_equals_causal_attention(length, chunk, page, group, in_int8):
    rng = np.random.default_rng(length)
    q, k, v = (rng.standard_normal((length + chunk, heads, 6), np.float32) for heads in (2 * group, 2, 2))
    table = rng.permutation(-(-length // page) + 1)
    empty = jnp.full((len(table), 2, page, 6), jnp.nan)
    pools, outputs = [zoo.quantize(empty) if in_int8 else empty] * 2, []
    with zoo.config(max_tile=8):
        for start in range(0, length, chunk):
            t = np.arange(start, start + chunk)
            slots = np.where(t < length, table.take(t // page, mode="clip") * page + t % page, -1)
            pools = [zoo.write_pages(pool, new[t], slots) for pool, new in zip(pools, (k, v), strict=True)]
            where = table[None], np.array([min(start + chunk, length)])
            out = zoo.paged_attention(q[t].swapaxes(0, 1)[None], *pools, *where, q_offset=np.array([start]))
            outputs.append(out[0].swapaxes(0, 1))
    if in_int8:
        k, v = (zoo.dequantize(zoo.quantize(x)) for x in (k, v))
    expected = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    np.testing.assert_allclose(np.concatenate(outputs)[:length], expected[:length], atol=1e-5)


POOL, QUERY, TOKENS = np.zeros((3, 2, 4, 8), "f"), np.zeros((1, 4, 1, 8), "f"), np.zeros((2, 2, 8), "f")


def attend(**changes):
    good = {"query": QUERY, "key_pages": POOL, "value_pages": POOL}
    return zoo.paged_attention(
        **good | {"block_table": np.array([[0, 1]]), "lengths": np.array([5])} | changes
    )


def test_gradients_are_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"paged_attention .* no gradient"):
        jax.grad(lambda q: attend(query=q).sum())(QUERY)
    with pytest.raises(NotImplementedError, match=r"write_pages .* no gradient"):
        jax.grad(lambda x: zoo.write_pages(POOL, x, np.array([0, 1])).sum())(TOKENS)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: attend(query=QUERY[:, :3]), ValueError, "must divide the query heads, but got 2 and 3"),
        (lambda: attend(query=QUERY[0]), ValueError, "needs query"),
        (lambda: attend(value_pages=POOL[:2]), ValueError, "two pools"),
        (lambda: attend(key_pages=POOL.astype("int8")), TypeError, "key_pages must be float32"),
        (lambda: attend(key_pages=np.zeros((1, 2, 129, 8), "f")), ValueError, "at most 128"),
        (lambda: attend(block_table=np.array([0, 1])), ValueError, "a row of pages"),
        (lambda: attend(block_table=np.array([[0, 3]])), ValueError, "pages from 0 to 2"),
        (lambda: attend(lengths=np.array([9])), ValueError, "request 0 has length 9"),
        (lambda: attend(lengths=np.array([5.0])), TypeError, "lengths must hold integers"),
        (lambda: attend(q_offset=np.array([0, 0])), ValueError, "q_offset must have a number for each"),
        (lambda: zoo.write_pages(POOL, TOKENS, np.array([0])), ValueError, r"is \(1, 2, 8\)"),
        (lambda: zoo.write_pages(POOL, TOKENS, np.array([0, 12])), ValueError, "below 12, but 12"),
        (lambda: zoo.write_pages(POOL, TOKENS, np.array([5, 5])), ValueError, "must differ"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
