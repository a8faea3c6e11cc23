"""The operators that are a few lines on a template beside PyTorch, and a user's AdamW beside optax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F

import zoo
from benchmarks.measure import PYTORCH, Race, Row
from benchmarks.operators import with_autograd, with_vjp
from zoo.core.registry import find

NAMES = [
    *("mse_loss", "l1_loss", "smooth_l1_loss", "nll_loss", "kl_div", "binary_cross_entropy_with_logits"),
    *("normalize", "cosine_similarity", "pixel_unshuffle", "conv_transpose1d"),
]


def beside_pytorch(name: str, *, backward: bool) -> Race:
    """The operator's own first benchmark. The gradient is that of the first array."""
    case = find(name).cases.benchmarks[0]
    arrays = case.arrays()
    tensors = [torch.tensor(np.asarray(x, np.int64 if x.dtype == jnp.int32 else None)) for x in arrays]
    op, function = case.fill(find(name).fn), case.fill(getattr(F, name))
    if not backward:
        return Race(functools.partial(jax.jit(op), *arrays), {PYTORCH: lambda: function(*tensors)})

    @jax.jit
    def ours(d_out: Any, first: Any, *others: Any) -> Any:
        return with_vjp(lambda x: op(x, *others))(first, d_out)

    d_out = jax.random.normal(jax.random.key(0), jax.eval_shape(op, *arrays).shape)
    theirs = functools.partial(with_autograd(lambda x: function(x, *tensors[1:])), tensors[0])
    seed = torch.tensor(np.asarray(d_out))
    return Race(lambda: ours(d_out, *arrays), {PYTORCH: lambda: theirs(seed)})


@zoo.elementwise(out_dtypes=(None, jnp.float32, jnp.float32))
def adamw(
    p: Any,
    g: Any,
    m: Any,
    v: Any,
    lr: Any,
    step: Any,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    decay: float = 0.01,
) -> Any:
    """As in docs/templates.md."""
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g * g
    step = step.astype(jnp.float32)
    change = m / (1 - b1**step) / (jnp.sqrt(v / (1 - b2**step)) + 1e-8)
    return p - lr * (change + decay * p), m, v


def beside_optax(*, donate: bool) -> Race:
    """A step for 16 matrices of 1,024², in bfloat16 with float32 moments. Each goes on from the last."""
    optimizer = optax.adamw(1e-3, weight_decay=0.01)
    weights, gradients = (
        [jax.random.normal(key, (1024, 1024), jnp.bfloat16) for key in keys]
        for keys in jax.random.split(jax.random.key(0), (2, 16))
    )
    widened = functools.partial(optax.tree.cast, dtype=jnp.float32)  # or optax's moments would be bfloat16

    def ours(weights: Any, state: Any, gradients: Any) -> Any:
        adam, step = state[0], state[0].count + 1
        results = [
            adamw(*arrays, 1e-3, step) for arrays in zip(weights, gradients, adam.mu, adam.nu, strict=True)
        ]
        weights, mu, nu = map(list, zip(*results, strict=True))
        return weights, (adam._replace(count=step, mu=mu, nu=nu), *state[1:])

    def theirs(weights: Any, state: Any, gradients: Any) -> Any:
        updates, state = optimizer.update(widened(gradients), state, widened(weights))
        return optax.apply_updates(weights, updates), state

    def stepping(update: Any) -> Any:
        update = jax.jit(update, donate_argnums=(0, 1) if donate else ())
        carried = [jax.tree.map(jnp.copy, weights), optimizer.init(widened(weights))]

        def step() -> Any:
            carried[:] = update(*carried, gradients)
            return carried

        return step

    return Race(stepping(ours), {"optax": stepping(theirs)})


ROWS = [
    *(
        Row(group, name, functools.partial(beside_pytorch, name, backward=backward))
        for group, backward in [("everyday", False), ("everyday, with a gradient", True)]
        for name in NAMES
    ),
    Row("templates", "AdamW", lambda: beside_optax(donate=False)),
    Row("templates", "AdamW, with donated buffers", lambda: beside_optax(donate=True)),
]
