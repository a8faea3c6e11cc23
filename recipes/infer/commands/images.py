"""`classify` and `upscale`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from recipes.cli import Command, status

app = typer.Typer()


@app.command(cls=Command)
def classify(
    image: Annotated[Path, typer.Argument(help="A photo: JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF or PPM.")],
    model: Annotated[
        str, typer.Option(help="A ResNet: its name on Hugging Face, or a folder.")
    ] = "microsoft/resnet-50",
    top: Annotated[int, typer.Option(min=1, help="How many labels to print.")] = 5,
) -> None:
    """Name what a photo shows."""
    from recipes.images import read_image

    photo = read_image(image)  # before the wait for the model
    from huggingface_hub import logging

    from recipes.infer.classify import Classifier
    from recipes.infer.code_cache import keep_compiled_code

    keep_compiled_code()
    logging.set_verbosity_error()  # or a failed download logs every retry
    status(f"Loading {model} (a first run downloads it) ...")
    classifier = Classifier(model)
    status("Compiling the kernels ...")
    for label, probability in classifier.classify(photo, top):
        print(f"{probability:6.1%}  {label}")


@app.command(cls=Command)
def upscale(
    source: Annotated[Path, typer.Argument(metavar="IN", help="The image to enlarge.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The file to write: .png, .jpg, .webp or .tif.")],
    model: Annotated[
        Path, typer.Option(help="The folder that `python -m recipes.train superres` wrote.")
    ] = Path("runs/superres"),
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
) -> None:
    """Enlarge an image with a super-resolution network that you have trained."""
    from recipes import images

    out = out.expanduser()
    images.check_output(out, overwrite=overwrite)
    image = images.read_image(source)
    from recipes.infer.code_cache import keep_compiled_code
    from recipes.infer.upscale import result_size, upscale
    from recipes.models import superres

    keep_compiled_code()
    config, params = superres.load(model)
    images.check_format(out, image.mode, result_size(config, image))
    result = upscale(config, params, image, progress=_with_bar)
    status(f"Writing {out} ...")
    images.write_image(result, out, overwrite=overwrite)
    print(f"Wrote {out}: {result.width} x {result.height} pixels, from {image.width} x {image.height}.")


def _with_bar(tiles: Sequence[Any]) -> Iterator[Any]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        console.show_cursor()  # Ctrl-C ends the process at once, and would leave it hidden
        yield from bar.track(tiles, description="Upscaling")
