"""`lm`."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

from recipes.cli import Command
from recipes.train.commands.options import Out, Overwrite, Resume, SaveEvery, Seed, Steps, settings_from
from recipes.train.lm.settings import CONTEXT, NEW_MODEL, Settings

app = typer.Typer()


def _option(panel: str, help: str, *names: str, default: object = True, **more: Any) -> Any:
    shown = default if default is True else str(default)
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=shown, **more)


_data, _model, _learning, _technique, _devices = (
    functools.partial(_option, panel) for panel in ("Data", "Model", "Learning", "Techniques", "Devices")
)


def _anchored(name: str | None) -> str | None:
    """A file or folder by its whole path, so that --resume finds it from anywhere. Other names stay."""
    is_path = name not in (None, "", "char", "bpe") and Path(name).expanduser().exists()
    return str(Path(name).expanduser().absolute()) if name and is_path else name


@app.command(cls=Command)
def lm(
    context_: typer.Context,
    out: Out = "runs/lm",
    steps: Steps = Settings.steps,
    save_every: SaveEvery = Settings.save_every,
    seed: Seed = Settings.seed,
    resume: Resume = False,
    overwrite: Overwrite = False,
    data: Annotated[
        str | None,
        _data(
            "Text, or JSONL with messages, prompt and completion, or text. A tenth is held out.",
            default="Python's help pages",
            metavar="FILE",
            callback=_anchored,
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, _data("char, bpe, or a model's name or folder.", default="char", callback=_anchored)
    ] = None,
    vocabulary: Annotated[int | None, _data("The most tokens that bpe learns.", default=1024)] = None,
    pack: Annotated[bool, _data("Treat the text as documents that cannot see each other.", "--pack")] = False,
    separator: Annotated[str | None, _data("The text between documents.", default="a blank line")] = None,
    arch: Annotated[str | None, _model("gpt2, llama or moe.", default=NEW_MODEL["arch"])] = None,
    layers: Annotated[int | None, _model("Transformer layers.", default=NEW_MODEL["layers"])] = None,
    heads: Annotated[int | None, _model("Attention heads.", default=NEW_MODEL["heads"])] = None,
    width: Annotated[int | None, _model("Features for each token.", default=NEW_MODEL["width"])] = None,
    context: Annotated[
        int | None,
        _model("Tokens in a row.", default=f"{CONTEXT}; JSONL with --init: its longest, up to 512"),
    ] = None,
    experts: Annotated[int | None, _model("Experts in a layer of moe. A token meets two.", default=4)] = None,
    init: Annotated[
        str | None,
        _model(
            "Fine-tune this model: its name on Hugging Face, or a folder.", metavar="NAME", callback=_anchored
        ),
    ] = None,
    lora: Annotated[
        int | None, _model("Train only LoRA adapters of this rank, and write adapter/ too.", metavar="RANK")
    ] = None,
    batch_size: Annotated[int, _learning("Rows in a batch, over all devices.")] = Settings.batch_size,
    learning_rate: Annotated[
        float | None,
        _learning(
            "The peak.", default="0.4 / width, at most 5e-3; --init 5e-5; --lora 3e-4, or on JSONL 1e-3"
        ),
    ] = None,
    warmup_steps: Annotated[
        int | None, _learning("Steps to reach the peak.", default="50; --init 10")
    ] = None,
    weight_decay: Annotated[float, _learning("AdamW's, on the matrices.")] = Settings.weight_decay,
    dropout: Annotated[float, _learning("After the embedding and each block.")] = Settings.dropout,
    eval_batches: Annotated[
        int, _learning("The most held-out batches at the end. Earlier checkpoints take a tenth as many.")
    ] = Settings.eval_batches,
    sample: Annotated[int, _learning("Tokens for the model to write at the end.")] = Settings.sample,
    dtype: Annotated[str, _technique("float32, or bfloat16 for mixed precision.")] = Settings.dtype,
    accumulate: Annotated[int, _technique("Batches for each step, weighted by their tokens.")] = 1,
    recompute: Annotated[
        bool, _technique("Save memory: run each layer again in the backward pass.", "--recompute")
    ] = False,
    fused_loss: Annotated[bool, _technique("Save memory: never store the logits.", "--fused-loss")] = False,
    ops: Annotated[str, _technique("zoo, or reference for plain JAX in place of each kernel.")] = "zoo",
    data_parallel: Annotated[int, _devices("Devices that split a batch's rows.")] = 1,
    fully_sharded: Annotated[
        int, _devices("Devices that split the rows, the weights and the optimizer.")
    ] = 1,
    tensor_parallel: Annotated[int, _devices("Devices that split each matrix product.")] = 1,
    ring_attention: Annotated[int, _devices("Devices that split a long context.")] = 1,
    cpu_devices: Annotated[int | None, _devices("Let this host's CPU play so many devices.")] = None,
    coordinator: Annotated[
        str | None, _devices("With several hosts: where host 0 listens.", metavar="ADDRESS:PORT")
    ] = None,
    hosts: Annotated[int, _devices("Processes in all. Each runs this command.")] = 1,
    host_id: Annotated[int, _devices("Which of them this is, from 0.")] = 0,
) -> None:
    """Train a language model on a text, or fine-tune one. With no arguments it needs no download."""
    settings = settings_from(context_, Settings)
    from huggingface_hub import logging

    from recipes.train.hosts import connect

    logging.set_verbosity_error()  # or a failed download logs every retry
    connect(settings.cpu_devices, coordinator, hosts, host_id)
    from recipes.train.lm.train import train
    from recipes.train.run import Run

    train(Run(out, settings, resume=resume, overwrite=overwrite))
