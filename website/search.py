"""The other names that an operator is known by, for its page and for the search.

PyTorch's names follow from the operator's by rule. The site builds without PyTorch, so the exceptions are
listed here, and tests/parity/test_names.py holds the outcome against PyTorch itself.
"""

import json

from zoo.core.registry import Operator

# The families, and the single operators, that are torch.nn.functional.NAME.
_FUNCTIONAL = {
    *["activation", "convolution", "lookup", "loss", "normalization", "pooling", "probability", "resampling"],
    *["linear", "linear_cross_entropy", "scaled_dot_product_attention"],
}
# Those that are torch.NAME. PyTorch has more there, but they are internal and often take other arguments.
_IN_TORCH = {"maths", "matmul", "relu", "sigmoid", "softmax", "log_softmax", "tanh"}

# A module's name is the function's in CamelCase, with these spellings and exceptions.
_SPELLINGS = {word.lower(): word for word in ["ELU", "GELU", "KL", "MSE", "NLL", "ReLU", "RMS", "SiLU"]}
_MODULES = {
    "batch_norm": ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"],
    "binary_cross_entropy_with_logits": ["BCEWithLogitsLoss"],
    "cross_entropy": ["CrossEntropyLoss"],
    "instance_norm": ["InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"],
    "interpolate": ["Upsample"],
    "kl_div": ["KLDivLoss"],
    "linear_cross_entropy": ["LinearCrossEntropyLoss"],
    "normalize": [],
    "scaled_dot_product_attention": [],
}

NICKNAMES = {
    "binary_cross_entropy_with_logits": ["BCE"],
    "conv_transpose2d": ["deconvolution"],
    "l1_loss": ["MAE"],
    "linear": ["Dense"],
    "logsumexp": ["LSE"],
    "matmul": ["GEMM", "bmm"],
    "paged_attention": ["PagedAttention"],
    "pixel_shuffle": ["depth_to_space"],
    "pixel_unshuffle": ["space_to_depth"],
    "ragged_dot": ["gmm", "grouped_mm"],
    "ring_attention": ["RingAttention"],
    "rope": ["rotary position embedding"],
    "scaled_dot_product_attention": ["SDPA", "FlashAttention", "flash attention"],
    "silu": ["swish"],
}


def pytorch_names(op: Operator) -> list[str]:
    """The full names of PyTorch's functions and modules that compute what the operator does."""
    names = [f"torch.{op.name}"] if {op.name, op.family} & _IN_TORCH else []
    if {op.name, op.family} & _FUNCTIONAL:
        camel_case = "".join(_SPELLINGS.get(word, word.capitalize()) for word in op.name.split("_"))
        names.append(f"torch.nn.functional.{op.name}")
        names += [f"torch.nn.{module}" for module in _MODULES.get(op.name, [camel_case])]
    return names


def findable(op: Operator, page: str) -> str:
    """The operator's page, with its other names under the title, ranked above pages that only mention it."""
    in_pytorch, nicknames = pytorch_names(op), NICKNAMES.get(op.name, [])
    sentences = {"In PyTorch:": [f"`{name}`" for name in in_pytorch], "Also called": nicknames}
    line = " ".join(f"{start} {', '.join(names)}." for start, names in sentences.items() if names)
    # The search splits names at their dots, and weighs a tag as it does the title.
    last_parts = [name.rpartition(".")[2] for name in in_pytorch]
    tags = [name for name in last_parts + nicknames if name.lower() != op.name]
    title, _, body = page.partition("\n")
    return f"---\n{json.dumps({'search': {'boost': 2}, 'tags': tags})}\n---\n\n{title}\n\n{line}\n{body}"
