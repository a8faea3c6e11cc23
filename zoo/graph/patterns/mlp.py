"""The two halves of a feed-forward layer.

    linear    f(x W + b)      one GEMM, with the bias and the activation in its epilogue
    gate      f(gate) up      `zoo.swiglu` or `zoo.geglu`

Each activation is declared by example. The epilogue runs the very function that was recognised, so the two
ways to write ReLU keep their different gradients at 0.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from zoo.graph.examples import instances, steps_between
from zoo.graph.nodes import Node
from zoo.graph.pattern import Match, NearMiss, check_precision, in_one_type
from zoo.graph.views import Values, View
from zoo.ops.nn.gelu import gelu_slope, gelu_tile
from zoo.ops.transformer.glu import geglu, swiglu
from zoo.templates.custom import gemm


@dataclasses.dataclass(frozen=True)
class Activation:
    name: str
    example: Callable[[Array], Array]
    gated: Callable[[Array, Array], Array] | None = None  # the operator for example(gate) * up
    tile: Callable[[Array], Array] | None = None  # for a kernel, if the example does not compile in one

    def times(self, gate: Array, up: Array) -> Array:
        return self.example(gate) * up


@jax.custom_jvp
def _exact_gelu(x: Array) -> Array:
    return gelu_tile(x)


_exact_gelu.defjvps(lambda dx, _, x: dx * gelu_slope(x))

ACTIVATIONS = (
    Activation("gelu", lambda x: jax.nn.gelu(x), functools.partial(geglu, approximate="tanh")),
    Activation("gelu", lambda x: jax.nn.gelu(x, approximate=False), geglu, _exact_gelu),
    Activation("gelu", lambda x: x * (1 + lax.erf(x / math.sqrt(2))) / 2, geglu, _exact_gelu),
    Activation("silu", lambda x: x * jax.nn.sigmoid(x), swiglu),
    Activation("quick_gelu", lambda x: x * jax.nn.sigmoid(1.702 * x)),
    Activation("squared_relu", lambda x: jax.nn.relu(x) ** 2),
    Activation("relu", lambda x: jax.nn.relu(x)),
    Activation("relu", lambda x: jnp.maximum(x, 0)),
    Activation("relu", lambda x: jnp.where(x > 0, x, 0)),
    Activation("leaky_relu", lambda x: jax.nn.leaky_relu(x)),
    Activation("softplus", lambda x: jax.nn.softplus(x)),
    Activation("sigmoid", lambda x: jax.nn.sigmoid(x)),
    Activation("tanh", lambda x: jnp.tanh(x)),
)


def find_gate(node: Node) -> Match | None:
    for activation in ACTIVATIONS:
        if activation.gated and node.op == "mul":
            for gate, up in instances(activation.times, node):
                if gate.shape == up.shape and not up.is_constant:
                    name = "zoo.swiglu" if activation.gated is swiglu else "zoo.geglu"
                    run = functools.partial(_gate, activation.gated, gate, up)
                    return Match(name, [gate, up], run, steps_between([gate, up], node))
    return None


def _gate(operator: Callable[[Array, Array], Array], gate: Node, up: Node, values: Values) -> Array:
    return operator(jnp.asarray(values[gate]), jnp.asarray(values[up]))


def find_linear(node: Node) -> Match | None:
    result = View.of(node)
    if node.op == "add":
        return _linear(result, result, None)
    for activation in ACTIVATIONS if node.is_float and not result.is_move and not node.is_cast else ():
        for (x,) in instances(activation.example, node):
            if match := _linear(result, View(x, result.labels), activation):
                return match
    return None


def _linear(result: View, before: View, activation: Activation | None) -> Match | None:
    """The match for `result`, if the value `before` the activation is a product, perhaps plus a bias."""
    before = before.peeled(casts=True)
    for product, bias in before.either_way() if before.op == "add" else [(before, None)]:
        product = product.peeled(casts=True)
        is_product = product.op == "dot_general" and set(product.axes) == set(result.axes)
        if is_product and (match := _gemm(result, product, bias and bias.peeled(), activation)):
            return match
    return None


def _gemm(result: View, product: View, bias: View | None, activation: Activation | None) -> Match | None:
    x, weight, depth = product.factors()
    if not depth or not result.axes or set(x.axes) & set(weight.axes) != set(depth):
        return None  # not a layer: one number, an outer product, or a stack of products as in attention
    if result.axes[-1] in x.axes:
        x, weight = weight, x
    rows, columns = ([axis for axis in result.axes if axis in factor.axes] for factor in (x, weight))
    if bias and not set(bias.axes) <= set(columns):
        if set(bias.axes) <= set(rows):
            raise NearMiss(product.node, "what is added varies by row, and a bias varies along the last axis")
        return None  # a residual connection
    check_precision(product.node)

    def run(values: Values) -> Array:
        a, b = x.arranged(values, [rows, depth]), weight.arranged(values, [depth, columns])
        extras = [bias.arranged(values, [columns])] if bias else []
        a, b = in_one_type(result.node, input=a, weight=b)
        y = _kernel(activation)(a, b, *extras, out_dtypes=a.dtype)
        return result.restored(y, [rows, columns])

    parts = ["matmul", *(["bias"] if bias else []), *([activation.name] if activation else [])]
    inputs = [view.node for view in (x, weight, bias) if view]
    return Match(f"zoo.gemm: {' + '.join(parts)}", inputs, run, [product.node])


@functools.cache
def _kernel(activation: Activation | None) -> Callable[..., Array]:
    def epilogue(product: Array, bias: Array | None = None) -> Array:
        y = product if bias is None else product + bias
        return (activation.tile or activation.example)(y) if activation else y

    epilogue.__name__ = f"linear_{activation.name}" if activation else "linear"
    return gemm(epilogue)
