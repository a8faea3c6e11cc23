"""Differentiating a kernel gives the right derivative, or says that the kernel needs a rule."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from numpy.testing import assert_array_equal

import zoo

FOUR_FLOATS = jax.ShapeDtypeStruct((4,), jnp.float32)


def square(*refs, x=0, out=1):
    refs[out][...] = refs[x][...] ** 2


def square_plus_step(x, out):
    out[...] = x[...] ** 2 + pl.program_id(0)


def launch(kind):
    """A launch of a kernel that is named "mine", as a function of four floats."""
    call = functools.partial(zoo.pallas_call, out_shape=FOUR_FLOATS, name="mine")
    halves = pl.BlockSpec((2,), lambda i, *_: i)
    tiled = {"grid": (2,), "in_specs": [halves], "out_specs": halves}
    prefetch = pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=1, **tiled)
    return {
        "plain": call(square),
        "grid": call(square, **tiled),
        "program_id": call(square_plus_step, **tiled),
        "constant input": lambda x: call(functools.partial(square, out=2))(x, jnp.ones(4)),
        "scratch": call(square, scratch_shapes=[pltpu.VMEM((4,), jnp.float32)]),
        "alias": call(square, input_output_aliases={0: 0}),
        "prefetch": functools.partial(
            call(functools.partial(square, x=1, out=2), grid_spec=prefetch), jnp.zeros(1, jnp.int32)
        ),
    }[kind]


KINDS = ["plain", "grid", "program_id", "constant input", "scratch", "alias", "prefetch"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_needs_custom_vjp(on_cpu, kind):
    fn, x = launch(kind), jnp.arange(4.0)
    gradient = jax.grad(lambda x: fn(x).sum())
    for differentiate in (gradient, jax.jit(gradient), functools.partial(jax.vjp, fn)):
        with pytest.raises(ValueError, match=r"`mine` needs jax\.custom_vjp"):
            differentiate(x)


@pytest.mark.parametrize("kind", KINDS)
def test_a_forward_derivative_is_right_or_explained(on_cpu, kind):
    x = jnp.arange(4.0)
    derivative = jax.jit(lambda x: jax.jvp(launch(kind), (x,), (jnp.ones(4),))[1])
    if kind in KINDS[: 4 if jax.__version_info__ >= (0, 12) else 2]:
        assert_array_equal(derivative(x), 2 * x)
    else:
        with pytest.raises(NotImplementedError, match=r"`mine`.*jax\.custom_vjp"):
            derivative(x)


def test_a_kernel_with_a_rule_has_a_gradient(on_cpu):
    fn, x = jax.custom_vjp(lambda x: launch("program_id")(x)), jnp.arange(4.0)
    fn.defvjp(lambda x: (fn(x), x), lambda x, dy: (2 * x * dy,))
    assert_array_equal(jax.grad(lambda x: fn(x).sum())(x), 2 * x)


def test_the_interpreter_keeps_its_error_and_gains_a_note():
    call = zoo.pallas_call(square, FOUR_FLOATS, interpret=True)
    with pytest.raises(ValueError, match=r"^Linearization failed") as caught:
        jax.grad(lambda x: call(x).sum())(jnp.ones(4))
    assert any("`square` needs jax.custom_vjp" in note for note in caught.value.__notes__)
