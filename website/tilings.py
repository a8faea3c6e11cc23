"""The picture of an operator's tiles, and the names of the operands in it."""

from collections.abc import Sequence
from pathlib import Path

from website.launches import explanation_of, main_launch
from zoo.core.registry import Operator
from zoo.tools.drawing.operands import operand_names
from zoo.tools.plots import plot_tiles

# A picture takes its names from the kernel's refs. These launches get theirs as a list, which names nothing.
_OPERANDS = {
    "adaptive_avg_pool2d interpolate": "tap_weights x y",
    "adaptive_max_pool2d": "tap_weights x y indices",
    "add_layer_norm add_rms_norm": "x residual weight bias total y mean variance",
    "attention": "q k v out lse peak total",
    "avg_pool": "x per_pixel y",
    "batch_norm": "x weight bias sum sum_of_squares y",
    "binary_cross_entropy_with_logits": "x target weight pos_weight loss",
    "cosine_similarity": "x1 x2 y",
    "cross_entropy": "x labels class_index weight gap share top exp mass",
    "dequantize_int8": "values scales x",
    "dropout": "x row_start column key[0] key[1] y",
    "geglu swiglu": "gate up y",
    "group_norm instance_norm layer_norm rms_norm": "x weight bias y mean variance",
    "kl_div l1_loss mse_loss smooth_l1_loss": "x target loss",
    "linear": "input weight bias out",
    "linear_cross_entropy": "x w bias weight labels top exp score mass share",
    "max_pool": "x y",
    "moe_combine": "rows weights y",
    "nll_loss": "x labels class_index weight loss",
    "quantize_int8": "x scales values",
    "rope": "a b cos sin turned_a turned_b",
    "topk": "x taken_key taken_index values indices keys",
}


def operands_of(op: Operator) -> Sequence[str]:
    launch = main_launch(op.name)[1]
    listed = next((names.split() for key, names in _OPERANDS.items() if launch.name in key.split()), None)
    names = operand_names(launch, listed)
    return ["x", "y"] if names[0] == "input" and len(names) == 2 else names


def tiling(op: Operator, folder: Path) -> str:
    case, names = op.cases.benchmarks[0], operands_of(op)
    figure = plot_tiles(main_launch(op.name)[1], names=names)
    figure.savefig(folder / f"{op.name}.png", dpi=100, bbox_inches="tight")
    stacked = " The arrays of all the devices are stacked." if case.devices else ""
    return (
        f"One step of the forward pass for “{case.name}”, with the tiles chosen for a TPU.{stacked}\n\n"
        f"[![The tiles of {', '.join(names)} in one step of {op.name}]({op.name}.png)]({op.name}.png)\n\n"
        f'<div class="output">{explanation_of(op.name)._repr_html_()}</div>'
    )
