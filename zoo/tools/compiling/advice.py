"""What the common errors of the TPU and GPU compilers mean, and what to do about them."""

import dataclasses
import re


@dataclasses.dataclass(frozen=True)
class Advice:
    """A pattern in an error's text. `cause` and `fix` may quote its groups as {0}, {1} and so on."""

    pattern: str
    cause: str
    fix: str


_SMALLER_TILES = (
    "Use smaller tiles. If one holds a whole axis in order to reduce along it, reduce a tile at a time. "
    "zoo.explain shows each launch's on-chip bytes."
)
_SLICE_THE_REF = "Slice the ref, as in x_ref[:8, :], or cut the array before the launch."
_IN_THE_WRAPPER = "Rearrange the array before the launch, or choose whole blocks in an index map."

# How JAX's lowerings, and the zoo's GPU back end, name a primitive that they lack.
_MISSING = r"(?:Unimplemented primitive in Pallas \w+ lowering.*?:|because it uses(?= \w+\.)) (\w+)"

# How JAX prints one entry of a block's shape. A squeezed axis was written as None.
_BLOCK_LENGTH = r"\w+\(block_size=(\d+)(?:, padding=\([^)]*\))?\)|Squeezed\(\)"

# Ways to do without a primitive.
_INSTEAD = {
    "cumsum": "Multiply by a triangular matrix of ones, as zoo.cumsum does.",
    "erf": "Use a polynomial, as zoo.gelu does.",
    "erfc": "Use a polynomial, as zoo.gelu does. jax.nn.gelu needs none with approximate=True.",
    "expm1": "Use exp(x) - 1, with a short series near 0.",
    "sort": "Sort before the launch, or take the maximum again and again, as zoo.topk does.",
    "top_k": "Take the maximum again and again, as zoo.topk does.",
    "slice": _SLICE_THE_REF,
    "dynamic_slice": "Slice the ref, as in x_ref[pl.ds(start, size), :].",
    "gather": _IN_THE_WRAPPER,
    "rev": _IN_THE_WRAPPER,
}

# The first that matches counts.
_ADVICE = [
    Advice(
        r"divisible by 8 and 128.*?Block spec for (.+?) in .*? block shape \((.*?)\), array shape \((.*?)\)",
        "The block ({1}) of {0} is not aligned with a TPU's registers, which are 8 × 128.",
        "Make its last length a multiple of 128 and the one before a multiple of 8, or take the array's "
        "whole axis: it is ({2}).",
    ),
    Advice(
        r"rank 1 block shapes.*?Block spec for (.+?) in .*? block shape \((.*?),?\), array shape",
        "The block of {1} elements of the vector {0} is not aligned with a TPU's registers.",
        "Use a multiple of 1024 or the whole vector, or reshape it to two axes.",
    ),
    Advice(
        r"memory space vmem.*?size (\S+) and limit (\S+)",
        "The kernel needs {0} of a TPU's on-chip memory, and may have {1}. Each block is held twice.",
        _SMALLER_TILES,
    ),
    Advice(
        r"RESOURCE_EXHAUSTED.*?(?:space=vmem|memory space vmem)",
        "The kernel's blocks overflow a TPU's on-chip memory. Each is held twice.",
        _SMALLER_TILES,
    ),
    Advice(
        r"kernel (\S+) does not fit.*?least (\d+) bytes, and (\S+) has (\d+)\. Its largest tile is (.*?)\.",
        "The kernel {0} needs {1} bytes of a GPU's shared memory, and {2} has {3}. Its largest tile is {4}.",
        _SMALLER_TILES,
    ),
    Advice(
        r"a tile of (.*?) has more than Triton's (\d+)",
        "A tile of {0} is far too large for a GPU. Triton allows {1} elements; a few thousand is usual.",
        _SMALLER_TILES,
    ),
    Advice(
        r"The compiler had not finished",
        "The compiler writes out the work on a tile in full, and this one is probably too large.",
        "Use smaller tiles, and jax.lax.fori_loop in place of a long Python loop.",
    ),
    Advice(
        r"Invalid vector type for (?:load|store).*?xf16",
        "A TPU cannot load or store float16.",
        "Use bfloat16, or convert to float32 before the launch and back after it.",
    ),
    Advice(
        r"Only take_along_axis-like gathers", "A TPU cannot gather from a tile like this.", _IN_THE_WRAPPER
    ),
    Advice(
        r"\.strided_load",
        "A TPU cannot load from a ref with this stride.",
        "Split the array into its phases, such as x[:, 0::2] and x[:, 1::2], before the launch.",
    ),
    Advice(
        r"Linearization failed",
        "JAX cannot differentiate a kernel by itself.",
        "Write a backward kernel and join the two with jax.custom_vjp, or build the forward pass alone.",
    ),
    Advice(
        r"It launches no kernel",
        "No Pallas kernel reaches the chip. One with interpret=True becomes plain XLA code.",
        "Launch it with zoo.pallas_call, without interpret, outside zoo.config(target=...).",
    ),
    Advice(
        r"Mosaic GPU",
        "pl.pallas_call chose Mosaic GPU, a back end for kernels that are written for it alone.",
        "Launch the kernel with zoo.pallas_call, which chooses Triton.",
    ),
]


def advise(error: str, platform: str) -> tuple[str | None, str | None]:
    """The cause of an error and its fix, or None for both if it is not a common one."""
    if missing := re.search(_MISSING, error):
        chip, name = "TPU" if platform == "tpu" else "GPU", missing[1]
        general = "Do that step before or after the launch, or build it from simpler operations."
        return f"A {chip} kernel cannot use the primitive {name}.", _INSTEAD.get(name, general)
    for advice in _ADVICE:
        if match := re.search(advice.pattern, error, re.DOTALL):
            quoted = [re.sub(_BLOCK_LENGTH, lambda x: x[1] or "None", group) for group in match.groups()]
            return advice.cause.format(*quoted), advice.fix.format(*quoted)
    return None, None
