"""Calls that PyTorch takes, and that ask for nothing new."""

import jax
import numpy as np
import pytest

import zoo

X = np.linspace(-4, 4, 6, dtype=np.float32).reshape(2, 3)
# With the arguments that come before `inplace`.
IN_PLACE = {"relu": (), "leaky_relu": (0.2,), "elu": (2.0,), "hardswish": (), "silu": (), "mish": ()}
IN_PLACE["dropout"] = (0.5, True)


@pytest.mark.parametrize("name", IN_PLACE)
def test_inplace_may_be_false(name):
    args, options = (X, *IN_PLACE[name]), {"key": jax.random.key(0)} if name == "dropout" else {}
    for fn in (getattr(zoo, name), getattr(zoo.reference, name)):
        np.testing.assert_array_equal(fn(*args, inplace=False, **options), fn(*args, **options))
        np.testing.assert_array_equal(fn(*args, False, **options), fn(*args, **options))
    with pytest.raises(NotImplementedError, match="inplace=True"):
        getattr(zoo, name)(*args, inplace=True, **options)


@pytest.mark.parametrize(
    ("name", "expected"),
    {"sum": np.sum, "mean": np.mean, "amax": np.max, "logsumexp": jax.nn.logsumexp}.items(),
)
@pytest.mark.parametrize("keepdims", [True, False])
def test_keepdims_is_keepdim(name, expected, keepdims):
    for fn in (getattr(zoo, name), getattr(zoo.reference, name)):
        got = np.asarray(fn(X, axis=1, keepdims=keepdims))
        np.testing.assert_allclose(got, np.asarray(expected(X, 1, keepdims=keepdims)), rtol=1e-6, strict=True)
    with pytest.raises(TypeError, match="keepdim and keepdims"):
        getattr(zoo, name)(X, 1, True, keepdims=keepdims)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("ops", [zoo, zoo.reference], ids=["zoo", "reference"])
def test_batch_norm_takes_an_empty_array_of_one_axis(ops, training):
    empty, (mean, variance) = np.zeros(0, np.float32), np.abs(X)
    assert ops.batch_norm(empty, None, None, training=True).shape == (0,)
    y, *stats = ops.batch_norm(empty, mean, variance, mean, mean, training, return_stats=True)
    assert y.shape == (0,)
    np.testing.assert_array_equal(stats, [mean, variance])
