"""Linear attention: values that are known by hand, and what its cases against the loop cannot show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from zoo.tools.check import with_gradients

ONES = jnp.ones((1, 1, 40, 1))
COUNTING = jnp.arange(40.0).reshape(ONES.shape)


def random_call(length=45, heads=2, group=1, width=8, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, n, length, width)) for n in (heads * group, heads, heads))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    arrays = {name: jnp.asarray(x, dtype) for name, x in {"query": q, "key": k, "value": v}.items()}
    return arrays | {
        "log_decay": -0.2 * jnp.asarray(rng.random(k.shape)),
        "beta": jnp.asarray(rng.random(k.shape[:3])),
    }


def test_without_decay_a_token_sees_the_sum_of_the_values_so_far():
    np.testing.assert_array_equal(zoo.linear_attention(ONES, ONES, COUNTING).ravel(), np.arange(40).cumsum())


def test_the_delta_rule_replaces_the_value_under_a_key():
    np.testing.assert_array_equal(zoo.linear_attention(ONES, ONES, COUNTING, beta=ONES[..., 0]), COUNTING)


def test_the_scale_is_that_of_the_key_width():
    keys = jnp.ones((1, 1, 1, 16))
    assert zoo.linear_attention(keys, keys, jnp.ones((1, 1, 1, 3))).tolist() == [[[[4, 4, 4]]]]


def test_neighbouring_query_heads_share_a_state():
    values = jnp.arange(2.0).reshape(1, 2, 1, 1)
    out, state = zoo.linear_attention(jnp.ones((1, 6, 1, 1)), values * 0 + 1, values, return_state=True)
    assert out.ravel().tolist() == [0, 0, 0, 1, 1, 1] and state.shape == (1, 2, 1, 1)


@pytest.mark.parametrize("decay", [-30, -1e30, -np.inf])
@pytest.mark.parametrize("shape", [(1, 1, 40), (1, 1, 40, 4)], ids=["by head", "by feature"])
def test_under_strong_decay_a_token_sees_only_itself(decay, shape):
    keys = jnp.full((1, 1, 40, 4), 0.5)

    def attend(q, k, v, log_decay, beta):
        return zoo.linear_attention(q, k, v, log_decay=log_decay, beta=beta, scale=1)

    out, gradients = with_gradients(attend)(keys, keys, COUNTING, jnp.full(shape, decay, float), ONES[..., 0])
    np.testing.assert_allclose(out, COUNTING, rtol=1e-6)
    assert all(jnp.isfinite(gradient).all() for gradient in gradients)
    assert jnp.abs(gradients[3]).max() < 1e-9  # e⁻³⁰ of the others, and not their rounding errors


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_prompt_then_single_steps_give_what_one_call_does(dtype):
    call = random_call(group=2, dtype=dtype)
    whole, last = zoo.linear_attention(**call, return_state=True)
    pieces, state = [], None
    for start, stop in [(0, 37), (37, 37), *((t, t + 1) for t in range(37, 45))]:
        piece = {name: x[:, :, start:stop] for name, x in call.items()}
        out, state = zoo.linear_attention(**piece, initial_state=state, return_state=True)
        pieces.append(out)
    assert whole.dtype == dtype and state.dtype == jnp.float32
    np.testing.assert_allclose(state, last, atol=2e-6)
    got, tolerance = jnp.concatenate(pieces, 2).astype(float), 2 * float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(got, whole.astype(float), rtol=tolerance, atol=2e-6)


def test_gradients_flow_from_call_to_call():
    def in_two(ops, call):
        first, second = ({name: x[:, :, part] for name, x in call.items()} for part in np.s_[:20, 20:])
        _, state = ops.linear_attention(**first, return_state=True)
        return ops.linear_attention(**second, initial_state=state)

    def in_one(call):
        return zoo.reference.linear_attention(**call)[:, :, 20:]

    assert zoo.check(lambda call: in_two(zoo, call), in_one, random_call(), grad=True).comparisons


def test_padding_with_no_key_and_no_decay_leaves_the_state():
    call = random_call()
    padded = call | {name: call[name].at[:, :, 30:].set(0) for name in ("key", "log_decay")}
    _, state = zoo.linear_attention(**{name: x[:, :, :30] for name, x in call.items()}, return_state=True)
    np.testing.assert_allclose(zoo.linear_attention(**padded, return_state=True)[1], state, atol=1e-6)


def test_memory_grows_with_the_length_and_the_backward_pass_keeps_only_the_inputs():
    def attend(q, k, v, log_decay, beta):
        return zoo.linear_attention(q, k, v, log_decay=log_decay, beta=beta)

    def inputs(length):
        return [jax.ShapeDtypeStruct((1, 1, length, 32)[:rank], jnp.float32) for rank in (4, 4, 4, 3, 3)]

    def temporaries(length):
        gradients = jax.jit(jax.grad(lambda *arrays: attend(*arrays).sum(), range(5)))
        return gradients.lower(*inputs(length)).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(65536) <= 16 * temporaries(4096)
    kept = jax.tree.leaves(jax.eval_shape(lambda *arrays: jax.vjp(attend, *arrays)[1], *inputs(4096)))
    assert sum(x.size for x in kept) == sum(x.size for x in inputs(4096))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": jnp.ones((1, 3, 45, 8))}, ValueError, "multiple of the key's, but got 3 and 2"),
        ({"query": jnp.ones((1, 2, 44, 8))}, ValueError, "one length"),
        ({"query": jnp.ones((2, 45, 8))}, ValueError, r"\[batch, heads, length, width\]"),
        ({"value": jnp.ones((1, 4, 45, 8))}, ValueError, "the value's heads"),
        ({"value": jnp.ones((1, 2, 45, 8), jnp.bfloat16)}, TypeError, "same type"),
        ({"log_decay": jnp.ones((1, 45, 2))}, ValueError, r"log_decay .* \(1, 2, 45\) or \(1, 2, 45, 8\)"),
        ({"beta": 0.5}, TypeError, "beta must be a JAX or NumPy array"),
        ({"initial_state": jnp.ones((1, 2, 8))}, ValueError, r"initial_state .* \(1, 2, 8, 8\)"),
        ({"scale": "big"}, TypeError, "scale must be a number"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        zoo.linear_attention(**random_call() | change)
