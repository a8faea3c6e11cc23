"""The framework rows: other libraries' models, unchanged, with and without the zoo's kernels."""

import contextlib
import copy
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import optax
import torch
import transformers

import zoo
from benchmarks.measure import PYTORCH, XLA, Race, Row
from benchmarks.models import RESNET
from zoo.torch import accelerate

MINILM, VIT = "sentence-transformers/all-MiniLM-L6-v2", "google/vit-base-patch16-224"
STEPS = 3  # in a call of a training row, whose losses must all be the same
SAME_LOSSES = 1e-5


def _sentences(count: int) -> dict[str, torch.Tensor]:
    """Of 64 to 128 tokens, padded."""
    torch.manual_seed(0)
    is_token = torch.arange(128) < torch.randint(64, 129, (count, 1))
    return {"input_ids": torch.randint(1000, 20_000, (count, 128)), "attention_mask": is_token.long()}


def _forward(call: Callable[[], torch.Tensor]) -> Race:
    def run(context: Callable[[], Any]) -> torch.Tensor:
        with torch.no_grad(), context():
            return call()

    return Race(lambda: run(accelerate), {PYTORCH: lambda: run(contextlib.nullcontext)})


def _embed() -> Race:
    model, batch = transformers.AutoModel.from_pretrained(MINILM), _sentences(32)
    return _forward(lambda: model(**batch).last_hidden_state)


def _classify(name: str, count: int) -> Race:
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    pixels = torch.randn(count, 3, 224, 224)
    return _forward(lambda: model(pixels).logits)


def _fine_tune() -> Race:
    """With the model's own dropout, and AdamW."""
    batch = _sentences(16) | {"labels": torch.arange(16) % 2}
    start = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM).train()

    def trainer(context: Callable[[], Any]) -> Callable[[], torch.Tensor]:
        model, seeds = copy.deepcopy(start), itertools.count()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

        def step() -> torch.Tensor:
            torch.manual_seed(next(seeds))
            optimizer.zero_grad()
            with context():
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        return lambda: torch.stack([step() for _ in range(STEPS)])

    return Race(
        trainer(accelerate), {PYTORCH: trainer(contextlib.nullcontext)}, tolerance=SAME_LOSSES, rounds=7
    )


def _nnx_training(*, fuse: bool) -> Race:
    """Two blocks of Flax's own layers, of width 256, on 2 × 1,024 tokens with dropout."""
    from flax import nnx  # which cannot be imported with every JAX that the zoo takes

    class Block(nnx.Module):
        def __init__(self, rngs: nnx.Rngs, **options: Any) -> None:
            self.first, self.second = nnx.RMSNorm(256, rngs=rngs), nnx.RMSNorm(256, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(
                4, 256, dropout_rate=0.1, decode=False, rngs=rngs, **options
            )
            self.up, self.down = nnx.Linear(256, 1024, rngs=rngs), nnx.Linear(1024, 256, rngs=rngs)

        def __call__(self, x: Any) -> Any:
            x += self.attention(self.first(x), is_causal=True)
            return x + self.down(nnx.gelu(self.up(self.second(x))))

    tokens = np.random.default_rng(0).integers(1000, size=(2, 1025))

    def next_token_loss(model: Any, tokens: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:]).mean()

    def trainer(loss: Callable[..., Any], **options: Any) -> Callable[[], Any]:
        rngs = nnx.Rngs(0)
        blocks = [Block(rngs, **options) for _ in range(2)]
        model = nnx.Sequential(nnx.Embed(1000, 256, rngs=rngs), *blocks, nnx.Linear(256, 1000, rngs=rngs))
        model.train()
        optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)

        @nnx.jit
        def step(model: Any, optimizer: Any, tokens: Any) -> Any:
            value, gradients = nnx.value_and_grad(loss)(model, tokens)
            optimizer.update(model, gradients)
            return value

        return lambda: np.stack([step(model, optimizer, tokens) for _ in range(STEPS)])

    if fuse:
        ours = trainer(zoo.fuse(next_token_loss))
    else:
        ours = trainer(next_token_loss, attention_fn=zoo.dot_product_attention)
    return Race(ours, {XLA: trainer(next_token_loss)}, tolerance=SAME_LOSSES, rounds=7)


ROWS = [
    Row("frameworks", "all-MiniLM-L6-v2, 32 sentences", _embed, target=1),
    Row("frameworks", "ViT-base, 1 image", lambda: _classify(VIT, 1), target=1),
    Row("frameworks", "ViT-base, 8 images", lambda: _classify(VIT, 8), target=1),
    Row("frameworks", "transformers' ResNet, 1 image", lambda: _classify(RESNET, 1)),
    Row("frameworks", "transformers' ResNet, 8 images", lambda: _classify(RESNET, 8)),
    Row("frameworks", "all-MiniLM-L6-v2, 3 steps of fine-tuning", _fine_tune),
    Row("frameworks", "NNX transformer, 3 steps, zoo.fuse", lambda: _nnx_training(fuse=True)),
    Row("frameworks", "NNX transformer, 3 steps, attention_fn", lambda: _nnx_training(fuse=False)),
]
