"""`zoo.source`: the code that each kernel launch in a function becomes, on this CPU or on a GPU."""

from collections.abc import Callable
from typing import Any

from zoo.backends import native
from zoo.backends.gpu.source import script
from zoo.backends.gpu.translate import translate
from zoo.backends.kernel import Kernel
from zoo.core import arguments
from zoo.tools.launches.tracing import launches_in

# For each language, what Pygments calls it and how a comment starts.
_LANGUAGES = {
    "loops": ("python", "#"),
    "llvm": ("llvm", ";"),
    "assembly": ("gas", "#"),
    "triton": ("python", "#"),
}


class Source(str):
    """Text that shows as it is in a terminal, and in colour in Jupyter."""

    language: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        import pygments.formatters
        import pygments.lexers

        lexer = pygments.lexers.get_lexer_by_name(_LANGUAGES[self.language][0])
        # The colours are for a light page, so the text brings its own.
        style = "color: black; background: #f8f8f8; overflow-x: auto; white-space: pre; padding: 0.5em"
        formatter = pygments.formatters.get_formatter_by_name("html", noclasses=True, prestyles=style)
        return pygments.highlight(str(self), lexer, formatter)


def source(fn: Callable[..., Any], *args: Any, language: str = "loops") -> Source:
    """Show what the zoo's compiler makes of each kernel that `fn(*args)` launches, without running it.

    Args:
        fn: Any JAX function that launches kernels, through the zoo or through `pl.pallas_call`.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array.
        language: `"loops"` is a loop nest in the style of Python. There `parallel` shares a loop among the
            cores, `empty` makes a buffer, `view` copies nothing, a slice is a vector, and whatever stands in
            one statement is fused. `"llvm"` is the same in LLVM's language, and `"assembly"` is what runs.
            `"triton"` is what a GPU gets, as a script that runs by itself under PyTorch. To write it takes
            neither a GPU nor Triton.

    Returns:
        A string, which Jupyter highlights.

    Raises:
        NotImplementedError: For `"triton"`, if a kernel needs what the GPU back end lacks.

    Examples:
        >>> def double(x_ref, out_ref):
        ...     out_ref[...] = 2 * x_ref[...]
        >>> x = jnp.ones(8)
        >>> print(zoo.source(zoo.pallas_call(double, x), x))
        def double(
            x: float32[8],
            out: float32[8],
        ):
            x_ref = view(float32[8], at=x[0])
            out_ref = view(float32[8], at=out[0])
            out_ref[0:8] = 2.0 * x_ref[0:8]
    """
    arguments.one_of("language", language, tuple(_LANGUAGES))
    launches = launches_in(fn, args, "gpu" if language == "triton" else "cpu")
    return source_of([Kernel(found.params) for found in launches], language)


def source_of(kernels: list[Kernel], language: str) -> Source:
    """What `source` shows, for kernels that have been traced with the tiles of that language's platform."""
    comment = _LANGUAGES[language][1]

    def text(kernel: Kernel) -> str:
        if reason := native.refusal(kernel):
            return f"{comment} {kernel.name} is left to the grid runner, because {reason}."
        return native.source(kernel, language)

    if not kernels:
        result = Source(f"{comment} No kernel is launched.")
    elif language == "triton":
        result = Source(script([translate(kernel) for kernel in kernels]))
    else:
        result = Source("\n\n\n".join(dict.fromkeys(map(text, kernels))))
    result.language = language
    return result
