"""The options that the language commands share."""

from typing import Annotated

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ModelName = Annotated[str, typer.Option(help="A language model: its name on Hugging Face, or a folder.")]
Dtype = Annotated[str, typer.Option(help="The weights' type: float32, bfloat16 or float16.")]
Quantize = Annotated[str | None, typer.Option(help="Keep the weights in int8 or int4.")]
QuantizeCache = Annotated[str | None, typer.Option(help="Keep the KV cache in int8.")]
CacheTokens = Annotated[
    int | None, typer.Option(min=1, help="Room in the KV cache. By default, the model's context.")
]
Temperature = Annotated[float, typer.Option(help="0 takes the likeliest token. More is more random.")]
TopK = Annotated[int | None, typer.Option(help="Draw only from this many of the likeliest tokens.")]
TopP = Annotated[float, typer.Option(help="Draw only from the likeliest tokens that add up to this.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(help="End the text before this string. May be repeated.")]
