"""`generate` and `chat`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from recipes.cli import Command, print_as_written, status
from recipes.infer.commands import options
from recipes.infer.commands.loading import load_engine
from recipes.infer.sampling import ANSWER_TOKENS, MAX_CHOICES, NEW_TOKENS, Sampling
from recipes.infer.text.prompts import read_prompts
from recipes.infer.text.tokens import check_prompt

if TYPE_CHECKING:
    from recipes.infer.engine import Generation
    from recipes.infer.intake import Intake

app = typer.Typer()


@app.command(cls=Command)
def generate(
    context_: typer.Context,  # holds every flag by its name, for `sampling_from`
    prompt: Annotated[str | None, typer.Argument(help="The text to continue, as it stands.")] = None,
    file: Annotated[
        Path | None, typer.Option(help="Prompts to run together, one a line, as text or JSONL. Prints JSONL.")
    ] = None,
    model: options.ModelName = options.DEFAULT_MODEL,
    adapter: options.Adapter = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(help=f"The most tokens to add. By default {NEW_TOKENS}, or as many as fit.")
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
    stop: options.Stop = None,
    json_object: options.JsonObject = False,
    json_schema: options.JsonSchema = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end token.")] = False,
    n: Annotated[
        int,
        typer.Option(
            "--n", min=1, max=MAX_CHOICES, help="Completions for each prompt. More than 1 prints JSONL."
        ),
    ] = 1,
    logprobs: Annotated[
        int | None,
        typer.Option(
            help="Print JSONL with the log-probabilities of each token and of this many of the likeliest."
        ),
    ] = None,
    dtype: options.Dtype = "float32",
    quantize: options.Quantize = None,
    quantize_cache: options.QuantizeCache = None,
    cache_tokens: options.CacheTokens = None,
) -> None:
    """Continue a text, and print it as the model writes it."""
    # What can be checked without the model is checked before the wait for it.
    if (prompt is None) == (file is None):
        raise ValueError(
            "Give either a prompt or --file, but not both." if file else "Give a prompt or --file."
        )
    if prompt is not None:
        check_prompt(prompt)
    records = read_prompts(file) if file else {1: {"prompt": prompt}}
    sampling = options.sampling_from(context_, NEW_TOKENS)
    engine, intake = load_engine(model, dtype, quantize, quantize_cache, cache_tokens, adapter)

    if prompt is not None and n == 1 and logprobs is None:
        job = intake.text(prompt, sampling)
        status("Compiling the kernels ...")
        print_as_written(engine.stream(job))
        if sampling.max_new_tokens and not job.text:
            _note("The model added no text. Give it the start of a sentence, or ask a question with `chat`.")
        return
    jobs = []
    for line, record in records.items():  # all are checked before any runs
        try:
            jobs += intake.text(record["prompt"], sampling).choices(n)
        except ValueError as error:
            raise ValueError(f"{file}, line {line}: {error}" if file else error) from None
    status("Compiling the kernels ...")
    inputs = (record for record in records.values() for _ in range(n))
    for record, job in zip(inputs, engine.complete(jobs), strict=True):
        row = {"input": record, "text": job.text, "finish_reason": job.finish_reason}
        scores = {} if logprobs is None else {"logprobs": [each._asdict() for each in job.logprobs]}
        print(json.dumps(row | scores), flush=True)


@app.command(cls=Command)
def chat(
    context_: typer.Context,  # holds every flag by its name, for `sampling_from`
    message: Annotated[
        str | None, typer.Argument(help="One question. Without it, each line that you type is a turn.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="Instructions that open the conversation.")] = None,
    model: options.ModelName = options.DEFAULT_MODEL,
    adapter: options.Adapter = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(help=f"The longest answer. By default {ANSWER_TOKENS}, or as many as fit.")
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
    stop: options.Stop = None,
    json_object: options.JsonObject = False,
    json_schema: options.JsonSchema = None,
    dtype: options.Dtype = "float32",
    quantize: options.Quantize = None,
    quantize_cache: options.QuantizeCache = None,
    cache_tokens: options.CacheTokens = None,
) -> None:
    """Talk to a chat model, in the format that its own template gives."""
    if message is not None:
        check_prompt(message)
    sampling = options.sampling_from(context_, ANSWER_TOKENS)
    engine, intake = load_engine(model, dtype, quantize, quantize_cache, cache_tokens, adapter)
    _ = intake.template  # a model without one is refused before anyone types
    status(
        "Compiling the kernels ..." if message else "The first answer waits for the compiler. Ctrl-D ends."
    )

    opening = [] if system is None else [{"role": "system", "content": system}]
    turns: list[dict[str, str]] = []
    for question in [message] if message else _typed_lines():
        try:
            job, turns = _fit(intake, opening, [*turns, {"role": "user", "content": question}], sampling)
        except ValueError as error:
            if message or not sys.stdin.isatty():
                raise
            _note(f"Error: {error}")  # the conversation so far is kept
            continue
        print_as_written(engine.stream(job))
        if job.finish_reason == "length":
            _note(f"(The answer was cut off after {len(job.new_tokens)} tokens.)")
        turns.append({"role": "assistant", "content": job.text})


def _fit(
    intake: "Intake", opening: list[dict[str, str]], turns: list[dict[str, str]], sampling: Sampling
) -> tuple["Generation", list[dict[str, str]]]:
    """The job for a conversation, and the turns that it holds. The oldest make way for the answer."""
    from recipes.infer.intake import TooLong

    kept, wanted = turns, min(sampling.max_new_tokens, intake.room // 4)
    while True:
        try:
            job = intake.chat(opening + kept, sampling)
            if len(kept) == 1 or job.sampling.max_new_tokens >= wanted:
                break
        except TooLong:
            if len(kept) == 1:
                raise
        kept = kept[2:]
    if kept is not turns:
        _note(f"(The context is full, so the oldest {len(turns) - len(kept)} messages are forgotten.)")
    return job, kept


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _note(text: str) -> None:
    print(text, file=sys.stderr)
