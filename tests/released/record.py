"""Record what a release offers and stores, for the tests beside this file.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/record.py tests/released/VERSION

Paths inside the files are relative to that folder, so the tests work in a copy of it.
"""

import contextlib
import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import pallas as pl
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, processors

import zoo

TOKENS = [1, 5, 9, 20, 3]
LETTERS = "▁\n.abcdefghijklmnopqrstuvwxyz"
PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8))
ROW = np.arange(2**16, dtype=np.float32)


def double(target, x):
    """A learner's kernel, whose tile is far too short."""

    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    axis = target.split(len(x), 8)
    spec, out = pl.BlockSpec((axis.tile,), lambda i: i), jax.ShapeDtypeStruct(x.shape, x.dtype)
    return zoo.pallas_call(kernel, out, grid=axis.count, in_specs=[spec], out_specs=spec)(x)


double.__module__ = "learner"  # tiles are stored under this name


def write_base_model(folder):
    """One layer of a Llama, with a tokenizer in the form of Llama 2's."""
    from recipes.models import decoder
    from recipes.models.checkpoint import Checkpoint

    vocabulary = {token: n for n, token in enumerate(["<unk>", "<s>", "</s>", *LETTERS])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    sizes = {"vocab_size": len(vocabulary), "hidden_size": 32, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 16}
    config = {"model_type": "llama", "tie_word_embeddings": True, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    random = np.random.default_rng(0)
    weights = {
        tensor.name: random.normal(len(tensor.shape) == 1, 0.2, tensor.shape).astype(np.float16)
        for tensor in decoder.tensors(decoder.read_config(Checkpoint(folder)), tied=True)
    }
    save_file(weights, folder / "model.safetensors")


def write_runs():
    """Two runs of 2 steps, and the losses that the release gives when it takes each on to step 4."""
    from recipes.train import superres
    from recipes.train.lm import train
    from recipes.train.lm.settings import Settings
    from recipes.train.run import Run
    from recipes.train.superres_settings import SuperresSettings

    Path("text.txt").write_text("a fox ran.\n\nthe dog slept.\n\n" * 12)
    tuning = {"init": "base", "lora": 1, "data": "text.txt", "pack": True, "learning_rate": 0.05}
    small = {"context": 8, "batch_size": 2, "eval_batches": 2, "warmup_steps": 1, "sample": 0}
    runs = {
        "lm": (train.train, lambda steps: Settings(steps=steps, **tuning, **small)),
        "superres": (superres.train, lambda steps: SuperresSettings(steps=steps, width=4, layers=1)),
    }
    losses = {}
    for name, (carry_out, settings) in runs.items():
        carry_out(Run(name, settings(2)))
        carry_out(Run(shutil.copytree(name, "longer"), settings(4), resume=True))
        losses[name] = [json.loads(x)["loss"] for x in Path("longer/metrics.jsonl").read_text().splitlines()]
        shutil.rmtree("longer")
        Path(name, ".run-lock").unlink(missing_ok=True)
        note = Path(name, "checkpoints/2/commit_success.txt")  # in which orbax writes the whole path
        note.write_text(note.read_text().replace(f"{Path.cwd()}/", ""))
    return losses


def write_quantized():
    from recipes.infer import LLM
    from recipes.infer.model import load
    from recipes.infer.quantization import folder as quantized_folder

    logits = {}
    for kind in ("int8", "int4"):
        model = load("base", quantize=kind)
        quantized_folder.write(Path(kind), model.checkpoint, model.params, kind)
        logits[kind] = LLM(kind).logits(TOKENS)[-1].tolist()
    return logits


def upscaled():
    from recipes.infer.upscale import upscale
    from recipes.models import superres

    return np.asarray(upscale(*superres.load("superres"), PICTURE))


def write_learners_files():
    from lessons.grading import exercises_of, find, grade
    from zoo.cli.lab import MANIFEST, copy_lessons

    zoo.tune(zoo.tiled(double), ROW, max_seconds=10)
    Path("cache/tiles.json").rename("tiles.json")
    for number in ("1.1", "14.2"):
        grade(number, find(number).solution[-1])
    copy_lessons(Path("cache/lessons"))
    Path("cache/lessons", MANIFEST).rename("lesson-manifest.json")
    solutions = {number: x.source for lesson in range(99) for number, x in exercises_of(lesson).items()}
    Path("solutions.json").write_text(json.dumps(solutions, indent=1) + "\n")


def write_interface():
    """Of the objects that functions return, only what the docs or the lessons name is public."""
    import interface

    root = Path(zoo.__file__).parents[1]
    pages = [root / "README.md", *root.glob("docs/**/*.md"), *root.glob("lessons/*/*.ipynb")]
    texts = [page.read_text("utf-8") for page in pages] + [getattr(zoo, x).__doc__ for x in zoo.__all__]
    named = set(re.findall(r"[.`](\w+)", "".join(texts)))
    unnamed = {line for line in interface.returned() if re.split(r"[.(]", line)[1] not in named}
    namesakes = ("Build.number", "Config.gelu", "Finding.at(", "Target.interpret", "Target.max_tile")
    lines = [
        line for line in interface.everything() if line not in unnamed and not line.startswith(namesakes)
    ]
    Path("interface.txt").write_text("\n".join(lines) + "\n")


def json_keys():
    """The keys in each command's JSON, and in its first result."""
    from zoo.cli import app

    commands = [
        "list",
        "check relu",
        "bench relu --rounds 1",
        "tune relu --shape 64 --max-seconds 0.01",
        "compile relu --shape 1024 --chip v5e --lower-only --jobs 1",
        "doctor",
        "progress",
    ]
    keys = {}
    for command in commands:
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
            app([*command.split(), "--json"])
        printed = json.loads(output.getvalue())
        keys[command] = [*printed, *(f"results.{key}" for key in printed["results"][0])]
    return keys


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    os.environ |= {"ZOO_CACHE_DIR": str(Path("cache").absolute()), "ZOO_DATA_DIR": "."}
    write_base_model(Path("base"))
    expected = {"losses": write_runs(), "logits": write_quantized()}
    Image.fromarray(upscaled()).save("upscaled.png")
    write_learners_files()
    write_interface()
    Path("expected.json").write_text(json.dumps(expected | {"json": json_keys()}, indent=1) + "\n")
    shutil.rmtree("cache")
