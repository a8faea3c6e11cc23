"""The functions of PyTorch's that the zoo stands in for.

An operator has the name and the arguments of PyTorch's function, so the registry gives most of the table.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from zoo.core import registry
from zoo.torch import rules


class Function(NamedTuple):
    """`rule(kernel, **arguments)` does what PyTorch's function does."""

    operator: str
    rule: rules.Rule
    names: tuple[str, ...] = ()  # of the arguments, if they are not the operator's


def _product(rank: int, *names: str) -> Function:
    return Function("matmul", rules.product(rank, names), names)


_RULES: dict[str, rules.Rule] = {
    **dict.fromkeys(["relu", "sigmoid", "tanh"], rules.activation_by_output),
    **dict.fromkeys(["avg_pool1d", "max_pool1d"], rules.image(3)),
    **dict.fromkeys(
        ["conv2d", "conv_transpose2d", "pixel_shuffle", "avg_pool2d", "max_pool2d"], rules.image(4)
    ),
    **dict.fromkeys(["adaptive_avg_pool2d", "adaptive_max_pool2d", "pixel_unshuffle"], rules.image(4)),
    **dict.fromkeys(["conv3d", "max_pool3d"], rules.image(5)),
    **dict.fromkeys(["group_norm", "interpolate"], rules.image(4, 5)),
    "batch_norm": rules.with_statistics(rules.image(4, 5)),
    "instance_norm": rules.with_statistics(rules.plain),
    "softmax": rules.softmax,
    "log_softmax": rules.log_softmax,
    "scaled_dot_product_attention": rules.attention,
    "embedding": rules.embedding,
    **dict.fromkeys(["cross_entropy", "nll_loss"], rules.class_loss),
    **dict.fromkeys(["mse_loss", "l1_loss", "smooth_l1_loss", "kl_div"], rules.loss_by_difference),
    "binary_cross_entropy_with_logits": rules.binary_cross_entropy,
    "normalize": rules.normalize,
    "linear_cross_entropy": rules.linear_cross_entropy,
}
_PRODUCTS = {
    "matmul": Function("matmul", rules.plain),
    "mm": _product(2, "input", "mat2"),
    "bmm": _product(3, "input", "mat2"),
    "addmm": _product(2, "input", "mat1", "mat2"),
    "baddbmm": _product(3, "input", "batch1", "batch2"),
}


def _functions() -> dict[Callable[..., Any], Function]:
    table = dict.fromkeys([Tensor.__matmul__, torch.linalg.matmul], _PRODUCTS["matmul"])
    for op in registry.operators():
        if op.is_built_in and op.name != "dropout" and hasattr(functional, op.name):
            rule = _RULES.get(op.name, rules.activation if op.family == "activation" else rules.plain)
            table[getattr(functional, op.name)] = Function(op.name, rule)
            if also := getattr(functional, f"{op.name}_with_indices", None):
                table[also] = Function(op.name, rules.with_indices(rule))
    methods = {
        name: Function(name, _RULES[name]) for name in ("relu", "sigmoid", "tanh", "softmax", "log_softmax")
    }
    for name, function in (methods | _PRODUCTS).items():
        table[getattr(torch, name)] = table[getattr(Tensor, name)] = function
    return table


FUNCTIONS = _functions()

# The calls that a report mentions although the zoo never takes them. Other tensor arithmetic is left out.
OTHERS = {
    fn: rules.RANDOM if "dropout" in name else "the zoo has no such operator"
    for name, fn in [*vars(functional).items(), ("einsum", torch.einsum), ("tensordot", torch.tensordot)]
    if callable(fn) and not name.startswith("_")
}
