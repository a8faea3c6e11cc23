"""One step of training: the loss of a batch, the gradient of several, and the update of the weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from recipes.models import decoder
from recipes.models.config import Config
from recipes.models.layers import Params
from recipes.train.lm.data import IGNORED, Batch
from recipes.train.lm.layers import TrainingLayers
from recipes.train.lm.model import joined
from recipes.train.lm.settings import Settings
from recipes.train.optimizer import schedule

BALANCE_WEIGHT = 0.01  # of the experts' balance loss, as in the Switch Transformer
Loss = Callable[[Params, Batch, Array | None], tuple[Array, Array]]  # `batch_loss`, from `params` on


class State(NamedTuple):
    """All that changes in training, and so all that a checkpoint holds."""

    trained: Params
    optimizer: Any


def batch_loss(
    settings: Settings,
    config: Config,
    kind: type[TrainingLayers],
    params: Params,
    batch: Batch,
    key: Array | None,
) -> tuple[Array, Array]:
    """The cross entropy, summed over the batch's targets, and the layers' mean balance loss."""

    def layers_at(depth: Array | int) -> TrainingLayers:
        return kind(settings, batch, None if key is None else jax.random.fold_in(key, depth))

    def layer(x: Array, depth_and_weights: tuple[Array, Params]) -> tuple[Array, Array]:
        depth, weights = depth_and_weights
        layers = layers_at(depth)
        return decoder.layer(config, layers, layers.fetch(weights), x, layers.positions), layers.balance_loss

    if settings.recompute:  # keep only each layer's input, and run the layer again in the backward pass
        layer = jax.checkpoint(layer, prevent_cse=False)

    ends = layers_at(0)
    outer = ends.fetch({name: x for name, x in params.items() if name != "layers"})
    x = decoder.embed(config, ends, outer, batch.tokens, batch.positions)
    # A loop copies what each layer saves for the backward pass into a stack. Unrolling spares that, but takes
    # longer to compile, and lets XLA keep what recomputing and sharding are meant to drop.
    depths = jnp.arange(config.num_hidden_layers) + 1
    unroll = len(depths) <= 8 and not settings.recompute and settings.fully_sharded == 1
    x, balance = lax.scan(layer, x, (depths, params["layers"]), unroll=unroll)

    x, targets = x.reshape(-1, config.hidden_size), batch.targets.ravel()
    if settings.fused_loss:  # the logits, [tokens, vocabulary], are never stored
        x, head = decoder.final_norm(config, ends, outer, x), outer[decoder.head_name(outer)]
        losses = ends.ops.linear_cross_entropy(x, head, targets, reduction="none")
    else:
        logits = decoder.logits(config, ends, outer, x).astype(jnp.float32)
        losses = ends.ops.cross_entropy(logits, targets, reduction="none")
    return losses.sum(dtype=jnp.float32), balance.mean()


def gradient(
    loss: Loss, trained: Params, frozen: Params, batches: Batch, key: Array | None
) -> tuple[Params, dict[str, Array]]:
    """The gradient of the mean loss over all the targets of several batches, taken one batch at a time.

    A mean of the batches' means would give a target more weight where it has few neighbours.
    """
    counts = (batches.targets != IGNORED).sum((1, 2))
    tokens = jnp.maximum(counts.sum(), 1)  # with every target ignored, the loss and the gradient are 0

    def share(trained: Params, batch: Batch, n: Array) -> tuple[Array, Array]:
        total, balance = loss(
            joined(frozen, trained), batch, None if key is None else jax.random.fold_in(key, n)
        )
        parts = jnp.stack([total, balance * counts[n]]) / tokens
        return parts[0] + BALANCE_WEIGHT * parts[1], parts

    def add(so_far: Params, batch_and_number: tuple[Batch, Array]) -> tuple[Params, Array]:
        grads, parts = jax.grad(share, has_aux=True)(trained, *batch_and_number)
        return jax.tree.map(jnp.add, so_far, grads), parts

    grads, parts = lax.scan(add, jax.tree.map(jnp.zeros_like, trained), (batches, jnp.arange(len(counts))))
    metrics = {"loss": parts[:, 0].sum(), "tokens": counts.sum()}
    has_experts = "router" in joined(frozen, trained)["layers"]
    return grads, metrics | ({"balance_loss": parts[:, 1].sum()} if has_experts else {})


def learning_rates(settings: Settings, config: Config) -> optax.Schedule:
    if settings.init is None:
        peak, warmup = min(0.4 / config.hidden_size, 5e-3), 50  # a narrow model bears larger steps
    else:
        peak, warmup = 3e-4 if settings.lora else 5e-5, 10
    peak = peak if settings.learning_rate is None else settings.learning_rate
    return schedule(peak, settings.steps, warmup if settings.warmup_steps is None else settings.warmup_steps)


def optimizer(settings: Settings, config: Config) -> optax.GradientTransformation:
    """AdamW on a gradient whose length is clipped to 1. Norms and biases do not decay."""

    def decays(params: Params) -> Params:
        return jax.tree.map_with_path(lambda path, _: not path[-1].key.endswith(("norm", "_bias")), params)

    rates = learning_rates(settings, config)
    adamw = optax.adamw(rates, b2=0.99, weight_decay=settings.weight_decay, mask=decays)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


def update(
    settings: Settings, config: Config, loss: Loss, state: State, frozen: Params, batches: Batch, step: Array
) -> tuple[State, dict[str, Any]]:
    key = jax.random.fold_in(jax.random.key(settings.seed), step) if settings.dropout else None
    grads, metrics = gradient(loss, state.trained, frozen, batches, key)
    changes, moments = optimizer(settings, config).update(grads, state.optimizer, state.trained)
    more = {
        "gradient_norm": optax.tree.norm(grads),
        "learning_rate": learning_rates(settings, config)(step - 1),
    }
    return State(optax.apply_updates(state.trained, changes), moments), metrics | more
