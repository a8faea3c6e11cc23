"""Train the super-resolution network: shrink photos, and teach it to give the originals back."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from PIL import Image

import zoo
from recipes.models import superres
from recipes.models.superres import Config, Conv, Params
from recipes.models.tiled_upscale import upscale
from recipes.train.hosts import say
from recipes.train.optimizer import schedule
from recipes.train.photos import Photos, find_photos, shrink
from recipes.train.run import Run
from recipes.train.superres_settings import SuperresSettings

# The mean error of rounding to 8 bits. Where bicubic makes no error at all, the loss is still defined.
_ROUNDING = 0.25 / 255
_ADAM = optax.scale_by_adam(b2=0.99)

State = tuple[Params, Any]  # the weights, and Adam's averages


def loss(config: Config, params: Params, small: Array, large: Array, conv: Conv = zoo.conv2d) -> Array:
    """The network's mean absolute error as a share of bicubic's, so that every batch starts at 1."""
    ours = zoo.mean(jnp.abs(superres.forward(config, params, small, conv) - large))
    theirs = zoo.mean(jnp.abs(superres.bicubic(config, small) - large))
    return (ours + _ROUNDING) / (theirs + _ROUNDING)


@functools.partial(jax.jit, static_argnames=("config", "conv"))
def update(
    config: Config, state: State, small: Array, large: Array, rate: float, conv: Conv = zoo.conv2d
) -> tuple[State, Array]:
    """One step of Adam. Gives the new state, and the loss before the step."""
    params, averages = state
    value, gradients = jax.value_and_grad(loss, argnums=1)(config, params, small, large, conv)
    directions, averages = _ADAM.update(gradients, averages)
    return (jax.tree.map(lambda weight, d: weight - rate * d, params, directions), averages), value


def first_state(config: Config, seed: int = 0) -> State:
    params = superres.init(config, seed)
    return params, _ADAM.init(params)


@dataclasses.dataclass(frozen=True)
class Score:
    """How well a photo comes back after it has been shrunk. PSNR is in decibels, and more is better."""

    loss: float
    psnr: float
    bicubic_psnr: float


def score(config: Config, params: Params, photo: Image.Image, conv: Conv = zoo.conv2d) -> Score:
    """Compare the network with Pillow's bicubic, on every 8-bit value of a photo."""
    small = shrink(photo, config.scale)
    results = upscale(config, params, small, conv=conv), small.resize(photo.size, Image.Resampling.BICUBIC)
    ours, theirs = (np.abs(np.asarray(result, float) - np.asarray(photo)) / 255 for result in results)

    def psnr(error: np.ndarray) -> float:
        return -10 * math.log10(max(np.mean(error**2), 1e-10))  # a perfect result counts as 100 dB

    return Score((ours.mean() + _ROUNDING) / (theirs.mean() + _ROUNDING), psnr(ours), psnr(theirs))


def train(run: Run[SuperresSettings], conv: Conv = zoo.conv2d) -> dict[str, Score]:
    """Carry out a run, and give the final score of each held-out photo."""
    settings = run.settings
    config = Config(settings.scale, settings.width, settings.layers)
    plot = run.folder.plot.resolve()  # the run's own folder may lie inside --data
    files = {name: path for name, path in find_photos(settings.data).items() if path.resolve() != plot}
    photos = Photos(files, config.scale, config.halo)
    say(
        f"Training {sum(map(math.prod, config.shapes)):,} weights on {len(photos.training)} photos. "
        f"Held out: {', '.join(photos.held_out)}."
    )
    rates = schedule(settings.learning_rate, settings.steps, warmup=30)

    def step(state: State, number: int) -> tuple[State, dict[str, Any]]:
        small, large = photos.batch(settings.batch_size, np.random.default_rng([settings.seed, number]))
        rate = float(rates(jnp.asarray(number - 1)))
        state, value = update(config, state, small, large, rate, conv)
        return state, {"loss": value, "learning_rate": rate, "patches": len(small)}

    def scores(state: State) -> dict[str, Score]:
        return {name: score(config, state[0], photo, conv) for name, photo in photos.held_out.items()}

    def evaluate(state: State, _: int) -> dict[str, Any]:
        each = scores(state).values()
        return {
            "val_loss": np.mean([s.loss for s in each]),
            "val_gain_db": np.mean([s.psnr - s.bicubic_psnr for s in each]),
        }

    state = run.train(
        first_state(config, settings.seed),
        step=step,
        evaluate=evaluate,
        export=lambda state, folder: superres.save(folder, config, state[0]),
        inputs={"--data": photos.digest},
        unit="patches",
    )
    return scores(state)
