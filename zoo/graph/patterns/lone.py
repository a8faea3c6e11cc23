"""Matrix products and convolutions that no larger pattern took."""

import numpy as np
from jax import Array, lax

from zoo.graph.nodes import Node
from zoo.graph.pattern import Match, NearMiss, check_precision, in_one_type
from zoo.graph.views import Values, View
from zoo.ops.math.matmul import matmul
from zoo.ops.nn.conv import conv1d, conv2d, conv3d

_CONVOLUTIONS = {1: conv1d, 2: conv2d, 3: conv3d}


def find_matmul(node: Node) -> Match | None:
    """Any `dot_general` is a stack of matrix products, once its axes are sorted into four groups."""
    if node.op != "dot_general":
        return None
    result = View.of(node)
    a, b, depth = result.factors()
    if not depth:  # an outer product sums nothing
        return None
    check_precision(node)
    stack = [axis for axis in result.axes if axis in a.axes and axis in b.axes]
    rows, columns = ([axis for axis in result.axes if axis not in x.axes] for x in (b, a))

    def run(values: Values) -> Array:
        left, right = a.arranged(values, [stack, rows, depth]), b.arranged(values, [stack, depth, columns])
        return result.restored(matmul(*in_one_type(node, input=left, other=right)), [stack, rows, columns])

    return Match("zoo.matmul", node.inputs, run, [node])


def find_convolution(node: Node) -> Match | None:
    if node.op != "conv_general_dilated":
        return None
    params = node.params
    convolve = _CONVOLUTIONS.get(len(node.shape) - 2)
    if convolve is None or params["batch_group_count"] != 1:
        raise NearMiss(node, "the zoo convolves along one to three axes, without batch groups")
    if set(params["lhs_dilation"]) != {1}:
        raise NearMiss(node, "it dilates its input, as a transposed convolution does")
    check_precision(node)

    def run(values: Values) -> Array:
        x, weight = in_one_type(node, input=values[node.inputs[0]], weight=values[node.inputs[1]])
        x_order, weight_order, result_order = params["dimension_numbers"]
        x, weight = x.transpose(x_order), weight.transpose(weight_order)
        # The operator pads both ends of an axis alike. What one end has more is added first.
        both = [max(min(ends), 0) for ends in params["padding"]]
        rest = [(low - n, high - n, 0) for (low, high), n in zip(params["padding"], both, strict=True)]
        x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *rest])
        strides, dilations = params["window_strides"], params["rhs_dilation"]
        y = convolve(x, weight, None, strides, both, dilations, params["feature_group_count"])
        return y.transpose(np.argsort(result_order).tolist())

    return Match(f"zoo.{convolve.__name__}", node.inputs, run, [node])
