"""Train a language model: read the text, make the model, and hand the steps to the run's loop."""

import dataclasses
import functools
import hashlib
import json
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

import zoo
from recipes.models import decoder
from recipes.models.checkpoint import GENERATION, Checkpoint
from recipes.models.config import Config
from recipes.models.layers import Params
from recipes.train.hosts import say
from recipes.train.lm import model
from recipes.train.lm.data import IGNORED, Data, pieces, read_text, split, tokenize
from recipes.train.lm.examples import Examples, prepare
from recipes.train.lm.memory import check_memory
from recipes.train.lm.parallel import Layout
from recipes.train.lm.records import Pair, Record, read_records
from recipes.train.lm.sample import sample
from recipes.train.lm.settings import CONTEXT, Settings
from recipes.train.lm.step import State, optimizer, update
from recipes.train.lm.tokenizer import Vocabulary
from recipes.train.run import Metrics, Run


def train(run: Run[Settings]) -> State:
    """Whatever can be refused is refused before the run makes its folder."""
    settings = run.settings
    _protect_sources(run)

    # The data, and the model's sizes.
    text = read_text(settings.data)
    records = read_records(settings.data, text) if settings.data and run.version >= 3 else None
    if settings.init is None:
        vocabulary = _vocabulary(settings, text, records, run.version)
        config = model.new_config(settings, vocabulary.size)
    else:
        pretrained = Checkpoint(settings.init)
        config, vocabulary = decoder.read_config(pretrained), Vocabulary.of_model(pretrained, run.version)
        model.check_pretrained(settings, config)
    data: Data | Examples
    if records:
        data, vocabulary = prepare(settings, records, vocabulary, config.max_position_embeddings)
        if settings.lora and settings.learning_rate is None:  # a few examples get only a few steps
            settings = dataclasses.replace(settings, learning_rate=1e-3)
        layout = Layout(settings, config, data.context)
    else:
        context = settings.context or min(CONTEXT, config.max_position_embeddings)
        layout = Layout(settings, config, context)  # which may be refused, so before the wait for the tokens
        data = tokenize(settings, text, vocabulary, context)
    # Read now, so that a download cannot fail after hours of training.
    _ = vocabulary.files
    generation = pretrained.optional_settings(GENERATION) if settings.init else {}
    if settings.init and set(vocabulary.end_tokens) != pretrained.end_tokens():
        generation["eos_token_id"] = vocabulary.end_tokens
    if (highest := data.highest_token()) >= config.vocab_size:
        raise ValueError(f"The tokenizer gives token {highest}, but the model has only {config.vocab_size}.")
    check_memory(settings, config, data.context)
    inputs = {
        "--data": _digest(text.encode()),
        "--tokenizer": _digest(vocabulary.tokenizer.to_str().encode()),
    }

    # The weights. LoRA freezes the model's own, and trains adapters beside them.
    if settings.init is None:
        params = model.new_params(config, settings.seed)
    else:
        params = model.stacked(decoder.read_params(pretrained, config, "float32"))
        inputs["--init"] = _digest(_described(config), *map(np.ascontiguousarray, jax.tree.leaves(params)))
    base = params if settings.lora else {}
    trained = model.new_adapters(params, settings.lora, settings.seed) if settings.lora else params
    source = settings.data or "Python's help pages"
    say(f"Data: {data.summary()}, of {source}")
    say(f"Model: {_count(trained):,} weights to train" + (f", {_count(base):,} frozen" if base else ""))
    state, update_state = start(layout, trained)
    frozen, loss_of = layout.place(base), jax.jit(layout.loss)
    del params, trained, text, records  # the devices have their own copies

    def step(state: State, number: int) -> tuple[State, Metrics]:
        batches = data.batches(settings.seed, number, settings.accumulate, settings.batch_size)
        return update_state(state, frozen, layout.place_batch(batches), np.int32(number))

    def evaluate(state: State, number: int) -> Metrics:
        most = settings.eval_batches if number == settings.steps else math.ceil(settings.eval_batches / 10)
        total, count = 0.0, 0
        for batch in data.held_out_batches(most, settings.batch_size):
            total += float(loss_of(model.joined(frozen, state.trained), layout.place_batch(batch), None)[0])
            count += int((batch.targets != IGNORED).sum())
        return {"val_loss": total / max(count, 1), "held_out_tokens": count}

    def export(state: State, folder: Path) -> None:
        model.write(folder, config, model.joined(base, state.trained), vocabulary)
        write_generation(folder)

    def export_adapter(state: State, folder: Path) -> None:
        model.write_adapter(folder, config, state.trained, str(settings.init))
        write_generation(folder)

    def write_generation(folder: Path) -> None:
        if generation:
            (folder / GENERATION).write_text(json.dumps(generation, indent=2) + "\n", encoding="utf-8")

    with zoo.config(platform=jax.default_backend()):
        state = run.train(
            state,
            step=step,
            evaluate=evaluate,
            export=export,
            inputs=inputs,
            unit="tokens",
            export_adapter=export_adapter if settings.lora else None,
        )
    if settings.sample and jax.process_count() == 1:
        say("\nA sample:\n")
        ends = vocabulary.end_tokens if isinstance(data, Examples) else []
        say(sample(run.folder.model, data.opening(), settings.sample, settings.seed, ends))
    return state


def start(layout: Layout, trained: Params) -> tuple[State, Any]:
    """The first state, on the devices, and `update` compiled to write each state over the one before."""
    settings, config, trained = layout.settings, layout.config, layout.place(trained)
    first_moments = optimizer(settings, config).init
    shardings = layout.shardings(State(trained, jax.eval_shape(first_moments, trained)))
    state = State(trained, jax.jit(first_moments, out_shardings=shardings.optimizer)(trained))
    update_state = functools.partial(update, settings, config, layout.loss)
    return state, jax.jit(update_state, donate_argnums=0, out_shardings=(shardings, None))


def _vocabulary(settings: Settings, text: str, records: list[Record] | None, run_version: int) -> Vocabulary:
    texts = [pair.prompt + pair.completion for pair in records or [] if isinstance(pair, Pair)]
    if settings.tokenizer == "char":
        return Vocabulary.of_characters("".join(texts) or text, with_end=settings.pack or bool(records))
    if settings.tokenizer == "bpe":
        return Vocabulary.of_byte_pairs(
            pieces("\n".join(texts) or split(text)[0]), settings.vocabulary or 1024
        )
    try:
        return Vocabulary.of_model(Checkpoint(str(settings.tokenizer)), run_version)
    except FileNotFoundError as error:
        raise ValueError(f"--tokenizer must be char, bpe or a model that has one. {error}") from None


def _protect_sources(run: Run[Settings]) -> None:
    for name in ("init", "tokenizer"):
        source = getattr(run.settings, name)
        if source is not None and Path(source).resolve() == run.folder.model.resolve():
            raise ValueError(f"--{name} is the model that this run would replace. Give another --out.")


def _described(config: Config) -> bytes:
    """Saved runs hold a digest of this, so the fields that they never had stay out while they are unused."""
    return repr(config).replace(", biases=(), qk_norm=False, sliding_window=None", "").encode()


def _count(params: Params) -> int:
    return sum(x.size for x in jax.tree.leaves(params))


def _digest(*buffers: Any) -> str:
    digest = hashlib.sha256()
    for buffer in buffers:
        digest.update(buffer)
    return digest.hexdigest()
