"""`passkey`, `endless` and `ring`."""

import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from recipes.cli import Command, print_as_written, status
from recipes.infer.commands import options
from recipes.infer.commands.loading import cache_size, load_model
from recipes.infer.sampling import NEW_TOKENS
from recipes.infer.text.tokens import check_prompt, stream_text
from recipes.text_files import open_text

if TYPE_CHECKING:
    from recipes.infer.long.reader import Reader

app = typer.Typer()

Prompt = Annotated[str | None, typer.Argument(help="The text to continue.", show_default=False)]
PromptFile = Annotated[
    Path | None,
    typer.Option(help="A file that holds the text to continue.", exists=True, dir_okay=False),
]


@app.command(cls=Command)
def passkey(
    tokens: Annotated[
        list[int] | None,
        typer.Option(help="The length of the prompt and its answer. Repeat for more.", show_default="1024"),
    ] = None,
    depth: Annotated[
        list[float] | None,
        typer.Option(help="Where the key is, from 0 to 1. Repeat for more.", show_default="0.1, 0.5 and 0.9"),
    ] = None,
    seed: Annotated[int, typer.Option(help="Chooses the keys.")] = 0,
    model: options.ModelName = options.DEFAULT_MODEL,
    adapter: options.Adapter = None,
    dtype: options.Dtype = "float32",
    quantize: options.Quantize = None,
) -> None:
    """Hide a number in a long prompt, ask for it, and show what the model answers."""
    from recipes.infer.quality.passkey import ANSWER_TOKENS, answers, hide

    loaded = load_model(model, dtype, quantize, adapter)
    lengths, depths = tokens or [cache_size(loaded, None)], depth or [0.1, 0.5, 0.9]
    trials = [hide(loaded, length, at, seed) for length in lengths for at in depths]
    line, found = "{:>6}  {:>6}  {:>5}  {:<6}  {}".format, 0
    print(line("tokens", "key at", "key", "result", "answer"), flush=True)
    for trial, answer in zip(trials, answers(loaded, trials), strict=True):
        found += (is_found := trial.is_found_in(answer))
        length, result = len(trial.prompt) + ANSWER_TOKENS, "found" if is_found else "missed"
        print(line(length, trial.place, trial.key, result, repr(answer)), flush=True)
    print(f"Found {found} of {len(trials)}.")


@app.command(cls=Command)
def endless(
    context_: typer.Context,  # holds every flag by its name, for `sampling_from`
    prompt: Prompt = None,
    file: PromptFile = None,
    window: Annotated[
        int | None, typer.Option(min=2, help="The tokens in the cache, sinks included.", show_default="1024")
    ] = None,
    sinks: Annotated[int, typer.Option(min=0, help="How many first tokens always stay.")] = 4,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The tokens to add.", show_default="until Ctrl-C")
    ] = None,
    temperature: options.Temperature = 0.8,
    top_k: options.TopK = None,
    top_p: options.TopP = 1.0,
    min_p: options.MinP = 0.0,
    presence_penalty: options.PresencePenalty = 0.0,
    frequency_penalty: options.FrequencyPenalty = 0.0,
    repetition_penalty: options.RepetitionPenalty = 1.0,
    logit_bias: options.LogitBias = None,
    seed: options.Seed = None,
    model: options.ModelName = options.DEFAULT_MODEL,
    adapter: options.Adapter = None,
    dtype: options.Dtype = "float32",
    quantize: options.Quantize = None,
) -> None:
    """Continue a text of any length for any length, in fixed memory. End tokens do not stop it."""
    sampling = options.sampling_from(context_, sys.maxsize, ignore_eos=True)
    from recipes.infer.long.reader import tokens_of
    from recipes.infer.long.sliding_window import SlidingWindow

    with _open_prompt(prompt, file) as text:
        loaded = load_model(model, dtype, quantize, adapter)
        reader = SlidingWindow(loaded, cache_size(loaded, window), sinks)
        status("Reading the prompt ...")
        logits = reader.prefill(tokens_of(loaded, text))
    _print_text(reader, reader.generate(logits, sampling))


@app.command(cls=Command)
def ring(
    context_: typer.Context,  # holds every flag by its name, for `sampling_from`
    prompt: Prompt = None,
    file: PromptFile = None,
    devices: Annotated[int, typer.Option(min=1, max=64, help="On a CPU, they are virtual.")] = 4,
    check: Annotated[
        bool, typer.Option("--check", help="Prefill on one device too, and compare the logits.")
    ] = False,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The most tokens to add.", show_default="64, or those that fit")
    ] = None,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = None,
    top_p: options.TopP = 1.0,
    min_p: options.MinP = 0.0,
    presence_penalty: options.PresencePenalty = 0.0,
    frequency_penalty: options.FrequencyPenalty = 0.0,
    repetition_penalty: options.RepetitionPenalty = 1.0,
    logit_bias: options.LogitBias = None,
    seed: options.Seed = None,
    model: options.ModelName = options.DEFAULT_MODEL,
    adapter: options.Adapter = None,
    dtype: options.Dtype = "float32",
    quantize: options.Quantize = None,
) -> None:
    """Read a prompt on several devices with ring attention, and continue it on one."""
    sampling = options.sampling_from(context_, NEW_TOKENS)
    from recipes.infer.intake import Intake
    from recipes.infer.long.reader import Reader, blocks_of
    from recipes.infer.long.ring import ring_of, ring_prefill

    with _open_prompt(prompt, file) as text:
        mesh = ring_of(devices)  # before the model, which would fix the number of devices
        loaded = load_model(model, dtype, quantize, adapter)
        context = loaded.config.max_position_embeddings
        job = Intake(loaded, context).text("".join(blocks_of(text)), sampling)
    ids, sampling = job.tokens, job.sampling
    status(f"Reading {len(ids):,} tokens on {devices} devices ...")
    reader = Reader(loaded, min(context, len(ids) + sampling.max_new_tokens + 1))
    logits = ring_prefill(reader, ids, mesh)
    if check:
        error = abs(logits - Reader(loaded, reader.size).prefill(ids)).max()
        print(
            f"{len(ids):,} tokens: logits on 1 and {devices} devices differ by {error:.1e}", file=sys.stderr
        )
    _print_text(reader, reader.generate(logits, sampling))


def _open_prompt(prompt: str | None, file: Path | None) -> TextIO:
    if prompt is None and file is not None:
        return open_text(file)
    if prompt is None or file is not None:
        raise ValueError("Give either a prompt or --file.")
    check_prompt(prompt)
    return io.StringIO(prompt)


def _print_text(reader: "Reader", tokens: Iterator[int]) -> None:
    print_as_written(stream_text(reader.model.tokenizer, reader.cached.tokens, tokens))
