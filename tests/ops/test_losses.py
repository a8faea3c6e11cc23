"""The everyday losses, `normalize` and `cosine_similarity`: values that are known by hand, and refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo

X = jnp.ones((3, 4))
REGRESSIONS = [zoo.mse_loss, zoo.l1_loss, zoo.smooth_l1_loss]


@pytest.mark.parametrize("loss", REGRESSIONS)
def test_a_column_against_a_row_is_broadcast_with_a_warning(loss):
    column, row = jnp.arange(3.0)[:, None], jnp.arange(3.0)
    with pytest.warns(UserWarning, match=r"\(3, 1\) and a target of \(3,\) to \(3, 3\)"):
        assert zoo.check(loss, getattr(zoo.reference, loss.__name__), column, row, grad=True).comparisons


@pytest.mark.parametrize(
    "loss", [*REGRESSIONS, zoo.kl_div, zoo.binary_cross_entropy_with_logits, zoo.cosine_similarity]
)
def test_two_types_give_the_wider(loss):
    narrow = X.astype(jnp.bfloat16)
    assert loss(narrow, X).dtype == loss(X, narrow).dtype == jnp.float32
    assert jax.grad(lambda x: loss(x, X).sum())(narrow).dtype == jnp.bfloat16


def test_the_gradient_of_a_loss_is_one_kernel_unless_the_target_wants_one_too():
    def launches(argnums):
        text = jax.jit(jax.grad(zoo.mse_loss, argnums)).lower(X, X).compile().as_text()
        return text.count("custom_call_target=")

    assert (launches(0), launches((0, 1))) == (1, 2)


def test_a_right_and_sure_logit_keeps_its_small_loss():
    losses = zoo.binary_cross_entropy_with_logits(
        jnp.array([30.0, -30.0]), jnp.array([1.0, 0.0]), reduction="none"
    )
    np.testing.assert_allclose(losses, np.exp(-30), rtol=1e-6)


def test_a_vector_of_zeros_gives_zeros_and_finite_gradients():
    zeros = jnp.zeros((1, 4))
    np.testing.assert_array_equal(zoo.normalize(zeros), zeros)
    np.testing.assert_allclose(jax.grad(lambda x: zoo.normalize(x).sum())(zeros), 1e12, rtol=1e-6)
    value, gradients = jax.value_and_grad(lambda *xs: zoo.cosine_similarity(*xs)[0], (0, 1))(zeros, X[:1])
    assert value == 0
    np.testing.assert_allclose(gradients, [np.full((1, 4), 0.5e8), zeros], rtol=1e-6)


def test_axis_is_another_name_for_dim():
    x = jnp.arange(12.0).reshape(3, 4)
    for ops in (zoo, zoo.reference):
        np.testing.assert_array_equal(ops.normalize(x, axis=0), ops.normalize(x, dim=0))
        np.testing.assert_array_equal(ops.cosine_similarity(x, X, axis=0), ops.cosine_similarity(x, X, 0))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("target", [4, -1])
def test_a_target_that_is_no_class_is_refused_or_under_jit_gives_nan(target, reduction):
    targets = jnp.array([0, target, -100])
    with pytest.raises(ValueError, match=f"from 0 to 3, but got {target}"):
        zoo.nll_loss(X, targets)
    losses = jax.jit(lambda targets: zoo.nll_loss(X, targets, reduction=reduction))(targets)
    np.testing.assert_array_equal(losses, [-1, np.nan, 0] if reduction == "none" else np.nan)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: zoo.mse_loss(X, X.T), ValueError, "input and target must broadcast"),
        (lambda: zoo.mse_loss(X, X * 1j), TypeError, "target must be float32"),
        (lambda: zoo.mse_loss(X, 1.0), TypeError, "target must be a JAX or NumPy array"),
        (lambda: zoo.mse_loss(X, X, reduction="batchmean"), ValueError, "reduction must be one of"),
        (lambda: zoo.mse_loss(X, X, False), NotImplementedError, "size_average"),
        (lambda: zoo.l1_loss(X, X, weight=X[0]), ValueError, "weight must have the input's shape"),
        (lambda: zoo.smooth_l1_loss(X, X, beta=-1), ValueError, "beta must be at least 0"),
        (lambda: zoo.kl_div(X, X.astype(int)), TypeError, "target must be float32"),
        (lambda: zoo.nll_loss(X, X), TypeError, "target must hold integers"),
        (lambda: zoo.nll_loss(X, jnp.zeros(4, int)), ValueError, r"must have shape \(3,\)"),
        (lambda: zoo.binary_cross_entropy_with_logits(X, X[0]), ValueError, "target must have the input's"),
        (lambda: zoo.binary_cross_entropy_with_logits(X, X, pos_weight=X.T), ValueError, "pos_weight must"),
        (lambda: zoo.normalize(X[0]), ValueError, "dim must be from -1 to 0"),
        (lambda: zoo.normalize(X, dim=0, axis=1), TypeError, "dim and axis mean the same"),
        (lambda: zoo.normalize(X, out=X), NotImplementedError, "out"),
        (lambda: zoo.cosine_similarity(X, X, eps=-1), ValueError, "eps must be at least 0"),
        (lambda: zoo.pixel_unshuffle(X[None], 2), ValueError, "multiples of downscale_factor = 2"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
