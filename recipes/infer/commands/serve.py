"""`serve`."""

import ipaddress
import socket
import sys
from typing import Annotated

import typer

from recipes.cli import Command
from recipes.infer.commands import options
from recipes.infer.commands.loading import load_engine
from recipes.infer.server.origins import check_origin

app = typer.Typer()


@app.command(cls=Command)
def serve(
    model: options.ModelName = options.DEFAULT_MODEL,
    adapter: options.Adapter = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The name that clients ask for.", show_default="that of --model")
    ] = None,
    host: Annotated[str, typer.Option(help="The default lets only this machine connect.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    max_queue: Annotated[int, typer.Option(min=1, help="The most unfinished prompts. More get 429.")] = 256,
    dtype: options.Dtype = "float32",
    quantize: options.Quantize = None,
    quantize_cache: options.QuantizeCache = None,
    cache_tokens: options.CacheTokens = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(help="Let pages from this site use it, as in https://example.org. May be repeated."),
    ] = None,
) -> None:
    """Answer OpenAI's completions and chat API over HTTP."""
    if served_model_name == "":
        raise ValueError("--served-model-name is empty. Give it a value, or leave it out.")
    name = served_model_name or model
    origins = list(map(check_origin, allow_origin or []))
    with _listen(host, port) as listener:  # before the wait for the model
        from recipes.infer.server.app import create_app
        from recipes.infer.server.shutdown import Server

        engine, intake = load_engine(model, dtype, quantize, quantize_cache, cache_tokens, adapter)
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            print("The server asks for no key: anyone who can reach it can use it.", file=sys.stderr)
        address = f"[{address}]" if ":" in address else address
        print(f"Serving {name} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
        Server(create_app(name, engine, intake, max_queue, origins)).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise OSError(f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host.") from None
