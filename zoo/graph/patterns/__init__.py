"""The built-in patterns. Where two want the same node, the earlier one gets it."""

from zoo.graph.pattern import Pattern
from zoo.graph.patterns.attention import find_attention
from zoo.graph.patterns.lone import find_convolution, find_matmul
from zoo.graph.patterns.loss import find_cross_entropy
from zoo.graph.patterns.mlp import find_gate, find_linear
from zoo.graph.patterns.norm import find_norm

FUSIONS = (
    Pattern("attention", find_attention),
    Pattern("norm", find_norm),
    Pattern("cross-entropy", find_cross_entropy),
    Pattern("gated MLP", find_gate),
    Pattern("linear", find_linear),
)
LONE_OPS = (Pattern("matmul", find_matmul), Pattern("convolution", find_convolution))
