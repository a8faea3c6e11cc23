"""The options that the language commands share."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from recipes.infer.sampling import Sampling
from recipes.text_files import read_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ModelName = Annotated[str, typer.Option(help="A language model: its name on Hugging Face, or a folder.")]
Adapter = Annotated[
    str | None, typer.Option(help="A LoRA adapter for the model, in PEFT's format: a name or a folder.")
]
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
MinP = Annotated[float, typer.Option(help="Draw no token less likely than this share of the likeliest.")]
PresencePenalty = Annotated[
    float, typer.Option(help="Lower the logit of each token already written by this.")
]
FrequencyPenalty = Annotated[
    float, typer.Option(help="Lower a logit by this for each time that its token was written.")
]
RepetitionPenalty = Annotated[float, typer.Option(help="Above 1, makes all tokens so far less likely.")]
LogitBias = Annotated[
    list[str] | None, typer.Option(help="Add to a token's logit. May be repeated.", metavar="TOKEN_ID=BIAS")
]
JsonObject = Annotated[bool, typer.Option("--json-object", help="Write a JSON object.")]
JsonSchema = Annotated[
    Path | None,
    typer.Option(help="Write JSON that fits the schema in this file.", exists=True, dir_okay=False),
]


def sampling_from(context: typer.Context, default_length: int, **fixed: Any) -> Sampling:
    """A command's flags that have the names of sampling options, checked."""
    flags = context.params
    given = {
        field.name: flags[field.name]
        for field in dataclasses.fields(Sampling)
        if flags.get(field.name) is not None
    }
    given["logit_bias"] = dict(map(_bias, flags["logit_bias"] or []))
    given["response_format"] = _response_format(flags.get("json_object", False), flags.get("json_schema"))
    given.setdefault("max_new_tokens", default_length)
    return Sampling(**given | fixed)


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ValueError(
            f"--logit-bias must be a token's id and a number, as in 198=-100, but is {text!r}."
        ) from None


def _response_format(any_object: bool, file: str | None) -> dict[str, Any] | None:
    if file is None:
        return {"type": "json_object"} if any_object else None
    from recipes.infer.constraint import grammar_of

    try:
        schema = json.loads(read_text(Path(file)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"--json-schema {file} is not JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise ValueError(f"--json-schema {file} must hold a JSON object.")
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    grammar_of(response_format)  # before the wait for the model
    return response_format
