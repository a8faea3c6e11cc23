"""`perplexity`, `quantize` and `report`."""

from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import typer

from recipes.cli import Command, status
from recipes.infer.commands import options
from recipes.infer.commands.loading import cache_size, load_model
from recipes.text_files import open_text

app = typer.Typer()

TextFile = Annotated[Path, typer.Argument(help="A text file.", exists=True, dir_okay=False)]
Context = Annotated[
    int | None, typer.Option(min=2, help="The most tokens that the model sees at once.", show_default="1024")
]
MAX_TOKENS = typer.Option(min=1, max=10**12, help="Predict only this many tokens, from the file's start.")
_COLUMNS = ("weights", "cache", "MB", "smaller", "kB/token", "perplexity", "change", "prefill", "decode")


@app.command(cls=Command)
def perplexity(
    file: TextFile,
    model: options.ModelName = options.DEFAULT_MODEL,
    adapter: options.Adapter = None,
    context: Context = None,
    max_tokens: Annotated[int | None, MAX_TOKENS] = None,
    sinks: Annotated[
        int | None,
        typer.Option(
            min=0, help="Slide a full context on, keeping this many first tokens, and do not empty it."
        ),
    ] = None,
    dtype: options.Dtype = "float32",
    quantize: options.Quantize = None,
    quantize_cache: options.QuantizeCache = None,
) -> None:
    """Measure how well the model predicts a text of any length. Lower is better."""
    from recipes.infer.long.reader import Reader, tokens_of
    from recipes.infer.long.sliding_window import SlidingWindow
    from recipes.infer.quality.perplexity import scores

    with open_text(file) as text:
        loaded = load_model(model, dtype, quantize, adapter)
        size = cache_size(loaded, context)
        reader = (
            Reader(loaded, size, quantize_cache)
            if sinks is None
            else SlidingWindow(loaded, size, sinks, quantize_cache)
        )
        tokens = islice(tokens_of(loaded, text), max_tokens and max_tokens + 1)
        for chunks, score in enumerate(scores(reader, tokens), 1):
            if chunks % 8 == 0:
                status(f"{score.perplexity:.3f} after {score.tokens:,} tokens ...")
    print(f"perplexity {score.perplexity:.3f} over {score.tokens:,} tokens, with a context of {size:,}")


@app.command(cls=Command)
def quantize(
    folder: Annotated[Path, typer.Argument(help="The new folder to save it in.")],
    model: options.ModelName = options.DEFAULT_MODEL,
    adapter: options.Adapter = None,
    quantize: Annotated[Literal["int8", "int4"], typer.Option(help="The type of the weights.")] = "int4",
) -> None:
    """Save a model with 8-bit or 4-bit weights, as a folder that --model accepts."""
    from recipes.infer.quantization import folder as quantized_folder
    from recipes.infer.quantization.rounding import weight_bytes

    folder = folder.expanduser()
    quantized_folder.require_unused(folder)  # before the wait
    loaded = load_model(model, quantize=quantize, adapter=adapter)
    quantized_folder.write(folder, loaded.checkpoint, loaded.params, quantize, loaded.end_tokens)
    print(f"Saved {weight_bytes(loaded.params) / 1e6:,.1f} MB of {quantize} weights in {folder}")


@app.command(cls=Command)
def report(
    file: TextFile,
    model: options.ModelName = options.DEFAULT_MODEL,
    adapter: options.Adapter = None,
    context: Context = None,
    max_tokens: Annotated[int, MAX_TOKENS] = 2048,
) -> None:
    """Set size, perplexity and speed side by side for float32, int8 and int4."""
    from recipes.infer.long.reader import tokens_of
    from recipes.infer.quality.report import compare

    with open_text(file) as text:
        loaded = load_model(model, adapter=adapter)
        tokens = list(islice(tokens_of(loaded, text), max_tokens + 1))
    size, first = cache_size(loaded, context), None
    line = "{:<8} {:<8} {:>7} {:>8} {:>9} {:>11} {:>8} {:>9} {:>7}".format
    for row in compare(loaded, tokens, size):
        if first is None:
            first = row
            print(f"{len(tokens) - 1:,} tokens, with a context of {size:,}. Speeds are tokens a second.")
            print(line(*_COLUMNS))
        cells = (
            f"{row.weight_bytes / 1e6:,.1f}",
            f"{first.weight_bytes / row.weight_bytes:.2f}x",
            f"{row.cache_bytes_per_token / 1e3:.1f}",
            f"{row.perplexity:.3f}",
            f"{row.perplexity / first.perplexity - 1:+.1%}",
            f"{row.prompt_tokens_per_second:,.0f}",
            f"{row.new_tokens_per_second:,.1f}",
        )
        print(line(row.weights, row.cache, *cells), flush=True)
