"""pallas-zoo: neural-network operators as tiled JAX Pallas kernels, for CPU, TPU and GPU."""

from zoo.core.call import pallas_call, tiled
from zoo.core.cases import Case, Cases
from zoo.core.config import config
from zoo.core.registry import operator, reference
from zoo.graph.fuse import fuse
from zoo.ops.math.cumsum import cumsum
from zoo.ops.math.matmul import matmul
from zoo.ops.math.reductions import amax, logsumexp, mean, sum
from zoo.ops.math.topk import topk
from zoo.ops.nn.adaptive_pool import adaptive_avg_pool2d, adaptive_max_pool2d
from zoo.ops.nn.avg_pool import avg_pool1d, avg_pool2d, avg_pool3d
from zoo.ops.nn.channel_norm import batch_norm, group_norm, instance_norm
from zoo.ops.nn.conv import conv1d, conv2d, conv3d
from zoo.ops.nn.conv_transpose import conv_transpose1d, conv_transpose2d
from zoo.ops.nn.cross_entropy import cross_entropy
from zoo.ops.nn.dropout import dropout
from zoo.ops.nn.embedding import embedding
from zoo.ops.nn.gelu import gelu
from zoo.ops.nn.interpolate import interpolate
from zoo.ops.nn.linear import linear
from zoo.ops.nn.loss.nll import nll_loss
from zoo.ops.nn.loss.probabilities import binary_cross_entropy_with_logits, kl_div
from zoo.ops.nn.loss.regression import l1_loss, mse_loss, smooth_l1_loss
from zoo.ops.nn.max_pool import max_pool1d, max_pool2d, max_pool3d
from zoo.ops.nn.norm import layer_norm, rms_norm
from zoo.ops.nn.normalize import cosine_similarity, normalize
from zoo.ops.nn.pixel_shuffle import pixel_shuffle, pixel_unshuffle
from zoo.ops.nn.relu import elu, hardswish, leaky_relu, relu
from zoo.ops.nn.sigmoid import mish, sigmoid, softplus, tanh
from zoo.ops.nn.silu import silu
from zoo.ops.nn.softmax import log_softmax, softmax
from zoo.ops.transformer.add_norm import add_layer_norm, add_rms_norm
from zoo.ops.transformer.attention.jax_attention import dot_product_attention
from zoo.ops.transformer.attention.linear import linear_attention
from zoo.ops.transformer.attention.paged_attention import paged_attention
from zoo.ops.transformer.attention.scaled_dot_product import scaled_dot_product_attention
from zoo.ops.transformer.attention.write_pages import write_pages
from zoo.ops.transformer.collective.expert_parallel import all_to_all_ragged_dot
from zoo.ops.transformer.collective.matmul import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from zoo.ops.transformer.collective.ring_attention import ring_attention
from zoo.ops.transformer.glu import geglu, swiglu
from zoo.ops.transformer.linear_cross_entropy import linear_cross_entropy
from zoo.ops.transformer.moe.dispatch import moe_combine, moe_dispatch
from zoo.ops.transformer.moe.layer import moe
from zoo.ops.transformer.moe.ragged_dot import ragged_dot
from zoo.ops.transformer.moe.route import moe_route
from zoo.ops.transformer.quantized.conversion import dequantize, quantize
from zoo.ops.transformer.quantized.linear import quantized_linear
from zoo.ops.transformer.quantized.storage import Quantized
from zoo.ops.transformer.rope import rope
from zoo.templates.custom import elementwise, gemm, rowwise
from zoo.tools.check import check
from zoo.tools.compiling.compile import compile
from zoo.tools.explain import explain
from zoo.tools.profiling.profile import profile
from zoo.tools.source import source
from zoo.tools.tune import tune

__all__ = [
    "Case",
    "Cases",
    "Quantized",
    "adaptive_avg_pool2d",
    "adaptive_max_pool2d",
    "add_layer_norm",
    "add_rms_norm",
    "all_gather_matmul",
    "all_to_all_ragged_dot",
    "amax",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "check",
    "compile",
    "config",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cosine_similarity",
    "cross_entropy",
    "cumsum",
    "dequantize",
    "dot_product_attention",
    "dropout",
    "elementwise",
    "elu",
    "embedding",
    "explain",
    "fuse",
    "geglu",
    "gelu",
    "gemm",
    "group_norm",
    "hardswish",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_attention",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "matmul",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mean",
    "mish",
    "moe",
    "moe_combine",
    "moe_dispatch",
    "moe_route",
    "mse_loss",
    "nll_loss",
    "normalize",
    "operator",
    "paged_attention",
    "pallas_call",
    "pixel_shuffle",
    "pixel_unshuffle",
    "profile",
    "quantize",
    "quantized_linear",
    "ragged_dot",
    "reference",
    "relu",
    "ring_attention",
    "rms_norm",
    "rope",
    "rowwise",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "source",
    "sum",
    "swiglu",
    "tanh",
    "tiled",
    "topk",
    "tune",
    "write_pages",
]
