"""The model rows: the recipes beside transformers, on the same weights."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers

import zoo
from benchmarks import llama
from benchmarks.measure import PYTORCH, Race, Row
from recipes.infer.classify import Classifier
from recipes.infer.engine import Engine, Generation
from recipes.infer.model import DTYPES, Model, load
from recipes.infer.sampling import Sampling
from recipes.models import resnet
from recipes.train.lm import model as new_model
from recipes.train.lm import step
from recipes.train.lm.data import Batch
from recipes.train.lm.parallel import Layout
from recipes.train.lm.settings import Settings
from recipes.train.lm.tokenizer import Vocabulary

SMOLLM, RESNET = "HuggingFaceTB/SmolLM2-135M-Instruct", "microsoft/resnet-50"
NEW_TOKENS = 32


@functools.cache
def _ours(kind: str) -> tuple[Model, Engine]:
    model = load(SMOLLM, kind) if kind in DTYPES else load(SMOLLM, quantize=kind)
    return model, Engine(model)


@functools.cache
def _theirs() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


def _prompts(count: int, length: int) -> Callable[[], list[list[int]]]:
    """Gives new prompts at each call, so that none is found in the cache. All callers get the same series."""
    random = np.random.default_rng(0)
    return lambda: random.integers(100, 10_000, (count, length)).tolist()


def _generate(kind: str, *, count: int = 1, length: int = 4, new: int = NEW_TOKENS) -> Any:
    (model, engine), prompts = _ours(kind), _prompts(count, length)

    def call() -> Any:
        sampling = Sampling(new, ignore_eos=True)
        jobs = [Generation(prompt, sampling, model.tokenizer, model.end_tokens) for prompt in prompts()]
        return [job.new_tokens for job in engine.complete(jobs)]

    return call


def _beside_transformers(length: int, new: int) -> Race:
    model, prompts = _theirs(), _prompts(1, length)

    def call() -> Any:
        ids = torch.tensor(prompts())
        options = {"max_new_tokens": new, "do_sample": False, "eos_token_id": None}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, length:].tolist()

    return Race(_generate("float32", length=length, new=new), {PYTORCH: call}, rounds=3)


def _beside_llama_cpp(kind: str, their_kind: str, length: int = 4, new: int = NEW_TOKENS) -> Race:
    generate, prompts = llama.generator(_ours("float32")[0], their_kind), _prompts(1, length)
    peers = {f"llama.cpp {their_kind}": lambda: [generate(prompt, new) for prompt in prompts()]}
    return Race(_generate(kind, length=length, new=new), peers, same_values=kind == "float32")


def _beside_float32(kind: str) -> Race:
    return Race(_generate(kind), {"float32": _generate("float32")}, same_values=False)


def _eight_requests() -> Race:
    one = _generate("int8")
    in_turn = {"one by one": lambda: [answer for _ in range(8) for answer in one()]}
    return Race(_generate("int8", count=8), in_turn, rounds=3)


def _resnet() -> Race:
    ours, theirs = Classifier(RESNET), transformers.ResNetForImageClassification.from_pretrained(RESNET)
    pixels = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    in_pytorch = torch.no_grad()(lambda: theirs(torch.tensor(pixels)).logits)
    return Race(lambda: resnet.forward(ours.config, ours.params, pixels), {PYTORCH: in_pytorch})


def _training_step() -> Race:
    """The default model and batch of `recipes.train lm`: forward, backward, clipping and AdamW."""
    settings, vocabulary = (
        Settings(),
        Vocabulary.of_characters("".join(map(chr, range(32, 97))), with_end=False),
    )
    config, context = new_model.new_config(settings, vocabulary.size), 64
    params, layout = new_model.new_params(config, seed=0), Layout(settings, config, context)
    with tempfile.TemporaryDirectory() as folder:
        new_model.write(Path(folder), config, params, vocabulary)
        no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        theirs = transformers.GPT2LMHeadModel.from_pretrained(folder, **no_dropout).train()
    tokens, targets = np.random.default_rng(0).integers(
        vocabulary.size, size=(2, settings.batch_size, context)
    )

    positions = np.broadcast_to(np.arange(context), tokens.shape)
    batch = layout.place_batch(
        Batch(*(x[None].astype(np.int32) for x in (tokens, targets, positions, 0 * tokens)))
    )
    trained = layout.place(params)
    state = step.State(trained, step.optimizer(settings, config).init(trained))
    update = jax.jit(functools.partial(step.update, settings, config, layout.loss), donate_argnums=0)

    def ours() -> Any:
        nonlocal state
        with zoo.config(platform=jax.default_backend()):
            state, metrics = jax.block_until_ready(update(state, {}, batch, np.int32(1)))
        return metrics["loss"], metrics["gradient_norm"]

    adamw = torch.optim.AdamW(theirs.parameters())

    def in_pytorch() -> Any:
        logits = theirs(torch.tensor(tokens), use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(targets).flatten())
        adamw.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        adamw.step()
        return loss.detach(), norm

    return Race(ours, {PYTORCH: in_pytorch})


_FIRST_TOKEN = """
import sys, torch, transformers
name, prompt = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=1, do_sample=False)
print(tokenizer.decode(ids[0, -1]))
"""


def _second_start() -> Race:
    """A new process, up to its first token. The files are cached, and neither asks the Hub about them."""
    _theirs()

    def run(*arguments: str) -> list[int]:
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        done = subprocess.run([sys.executable, *arguments], env=offline, capture_output=True, check=True)
        return list(done.stdout.strip())

    prompt = "The capital of France is"
    return Race(
        lambda: run("-m", "recipes.infer", "generate", prompt, "--model", SMOLLM, "--max-new-tokens", "1"),
        {PYTORCH: lambda: run("-c", _FIRST_TOKEN, SMOLLM, prompt)},
        rounds=1,
    )


ROWS = [
    Row("models", "SmolLM2 decode", lambda: _beside_transformers(4, NEW_TOKENS), target=1 / 2.5),
    Row("models", "decode, float32", lambda: _beside_llama_cpp("float32", "F32"), target=1 / 0.95),
    Row("models", "decode, int8", lambda: _beside_llama_cpp("int8", "Q8_0"), target=1 / 0.95),
    Row("models", "decode, int4", lambda: _beside_llama_cpp("int4", "Q4_0"), target=1 / 0.95),
    Row("models", "decode, bfloat16", lambda: _beside_float32("bfloat16"), target=1 / 1.5),
    Row("models", "int8 decode", lambda: _beside_float32("int8"), target=1 / 1.3),
    Row("models", "int4 decode", lambda: _beside_float32("int4"), target=1),
    Row("models", "eight requests at once, int8", _eight_requests, target=1 / 3),
    Row("models", "prompt of 512 tokens, int8", lambda: _beside_llama_cpp("int8", "Q8_0", 512, 1), 1 / 1.1),
    Row("models", "SmolLM2 prefill of 1,024 tokens", lambda: _beside_transformers(1024, 1), target=1.25),
    Row("models", "ResNet-50 forward", _resnet, target=0.85),
    Row("models", "training step of the 4-layer GPT", _training_step, target=0.85),
    Row("models", "second start of generate", _second_start, target=1),
]
