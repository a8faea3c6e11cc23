import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo


@pytest.fixture
def normal():
    """A random array for each shape."""
    random = np.random.default_rng(0)
    return lambda *shapes, dtype="float32": [random.normal(size=shape).astype(dtype) for shape in shapes]


@pytest.fixture
def agree():
    """Require that a function and its fused form give the same, and give the report."""

    def outcome(fn, gradients, args):
        if not gradients:
            return fn(*args)
        out, backward = jax.vjp(fn, *args)
        seeds = jax.tree.map(lambda x: np.cos(np.arange(x.size)).reshape(x.shape).astype(x.dtype), out)
        return out, backward(seeds)

    def agree(fn, *args, gradients=True, **options):
        fused = zoo.fuse(fn, **options)
        want, got = jax.jit(lambda *args: [outcome(f, gradients, args) for f in (fn, fused)])(*args)
        assert jax.tree.structure(got) == jax.tree.structure(want)
        for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            assert jax.typeof(ours) == jax.typeof(theirs)
            if jnp.issubdtype(ours.dtype, jnp.floating):
                tolerance = {"bfloat16": 2e-2, "float16": 3e-3}.get(ours.dtype.name, 5e-5)
                ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
                np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
            else:
                np.testing.assert_array_equal(ours, theirs)
        return fused.report(*args)

    return agree
