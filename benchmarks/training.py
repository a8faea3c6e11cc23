"""What each technique and layout of `lm` does to the loss curve, and to the memory of one device.

python benchmarks/training.py [PICTURE.png]
"""

import sys
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from recipes.train.lm import model
from recipes.train.lm.data import pieces, read_text, tokenize
from recipes.train.lm.parallel import Layout
from recipes.train.lm.settings import Settings
from recipes.train.lm.tokenizer import Vocabulary
from recipes.train.lm.train import start

STEPS = 20
MODEL = {"width": 32, "heads": 2, "context": 128, "batch_size": 4, "steps": STEPS, "warmup_steps": 5}
VARIANTS = {
    "one device": {},
    "--data-parallel 2": {"data_parallel": 2},
    "--fully-sharded 2": {"fully_sharded": 2},
    "--tensor-parallel 2": {"tensor_parallel": 2},
    "--ring-attention 2": {"ring_attention": 2},
    "--ops reference": {"ops": "reference"},
    "--accumulate 4 --batch-size 1": {"accumulate": 4, "batch_size": 1},
    "--recompute --fused-loss": {"recompute": True, "fused_loss": True},
    "--dtype bfloat16": {"dtype": "bfloat16"},
}


def measure(settings: Settings, text: str, vocabulary: Vocabulary) -> tuple[np.ndarray, int, int]:
    """The losses, and a device's bytes for the state and for the values inside a step."""
    config = model.new_config(settings, vocabulary.size)
    layout, data = (
        Layout(settings, config, settings.context),
        tokenize(settings, text, vocabulary, settings.context),
    )
    state, update = start(layout, model.new_params(config, settings.seed))

    def inputs(step: int) -> tuple[Any, ...]:
        batches = data.batches(settings.seed, step, settings.accumulate, settings.batch_size)
        return {}, layout.place_batch(batches), np.int32(step)

    update, losses = update.lower(state, *inputs(1)).compile(), []
    for step in range(1, STEPS + 1):
        state, metrics = update(state, *inputs(step))
        losses.append(float(metrics["loss"]))
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))
    return np.array(losses), held, update.memory_analysis().temp_size_in_bytes


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    text = read_text(None)[:100_000]
    vocabulary, curves = Vocabulary.of_byte_pairs(pieces(text), 512), {}
    print(f"{'':30}  largest difference in loss  state, kB  inside a step, kB")
    for name, flags in VARIANTS.items():
        curves[name], held, temporary = measure(Settings(**MODEL | flags), text, vocabulary)
        difference = np.abs(curves[name] - curves["one device"]).max()
        print(f"{name:30}  {difference:26.1e}  {held / 1e3:9,.0f}  {temporary / 1e3:17,.0f}", flush=True)

    if len(sys.argv) > 1:
        figure = Figure(figsize=(6.4, 3.6), layout="constrained")
        axes, steps = figure.subplots(), np.arange(1, STEPS + 1)
        axes.plot(steps, curves["one device"], color="#333333", label="one device")
        for (name, curve), marker in zip(list(curves.items())[1:6], "os^+x", strict=True):
            axes.plot(steps, curve, marker, markersize=8, fillstyle="none", label=name)
        axes.set(xlabel="step", ylabel="loss", xticks=steps[4::5])
        axes.legend()
        figure.savefig(sys.argv[1], dpi=100)


if __name__ == "__main__":
    main()
