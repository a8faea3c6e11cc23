import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import zoo
from zoo.graph.patterns.mlp import ACTIVATIONS

LAYER = [(2, 4, 4), (4, 4), (4,)]
NORM = [(2, 4, 4), (4,), (4,)]


def details(report):
    assert not report.left
    return [found.detail for found in report.fused]


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def var(x, **options):
    return x.var(-1, keepdims=True, **options)


def written_gelu(x):
    return 0.5 * x * (1 + jnp.tanh(jnp.sqrt(2 / jnp.pi) * (x + 0.044715 * x * x * x)))


@pytest.mark.parametrize(
    "f, name",
    [(a.example, a.name) for a in ACTIVATIONS]
    + [(written_gelu, "gelu"), (nn.silu, "silu"), (lambda x: jnp.maximum(0.0, x), "relu")],
)
def test_activations_are_recognised(f, name, normal):
    report = zoo.fuse(lambda x, w, b: f(x @ w + b)).report(*normal(*LAYER))
    assert details(report) == [f"zoo.gemm: matmul + bias + {name}"]


@pytest.mark.parametrize("f", [nn.relu, lambda x: jnp.maximum(x, 0), lambda x: nn.gelu(x, approximate=False)])
def test_an_activation_keeps_its_gradient_even_at_zero(f, agree, normal):
    x, w, b = normal(*LAYER)
    x[0], b[0] = 0, 0
    assert len(details(agree(lambda x, w, b: f(x @ w + b), x, w, b))) == 1


@pytest.mark.parametrize(
    "fn, shapes",
    [
        (lambda x, w, b: jnp.tanh(b + x @ w.T), LAYER),
        (lambda x, w, b: nn.silu(w @ x + b), [(4,), (3, 4), (3,)]),
        (lambda x, w, b: jnp.einsum("btd,dhk->bthk", x, w) + b, [(2, 3, 4), (4, 2, 2), (2,)]),
        (jax.vmap(lambda x, w, b: nn.gelu(w @ x + b), (0, None, None)), [(4, 4), (4, 4), (4,)]),
    ],
)
def test_linear_layouts(fn, shapes, agree, normal):
    assert len(details(agree(fn, *normal(*shapes), gradients=False))) == 1


@jax.custom_jvp
def relu(x):
    """It has the name and the value of JAX's, and the gradient of the identity."""
    return nn.relu.fun(x)


relu.defjvps(lambda dx, *_: dx)


@pytest.mark.parametrize("f", [relu, lambda x: x * lax.stop_gradient(nn.sigmoid(x))])
def test_an_activation_with_another_gradient_stays_outside(f, agree, normal):
    assert details(agree(lambda x, w, b: f(x @ w + b), *normal(*LAYER))) == ["zoo.gemm: matmul + bias"]


@pytest.mark.parametrize(
    "fn, expected",
    [
        (lambda g, u: nn.silu(g) * u, ["zoo.swiglu"]),
        (lambda g, u: (2 * u) * written_gelu(g), ["zoo.geglu"]),
        (lambda g, u: nn.gelu(g, approximate=False) * u, ["zoo.geglu"]),
        (lambda g, u: g * nn.sigmoid(1.702 * g) * u, []),
        (lambda g, u: nn.sigmoid(g) * u * u, []),
    ],
)
def test_gates(fn, expected, agree, normal):
    assert details(agree(fn, *normal((4, 4), (4, 4)), gradients=expected == ["zoo.swiglu"])) == expected


def in_float32(x, w, b):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(mean(jnp.square(wide)) + 1e-6)).astype(x.dtype) * w


@pytest.mark.parametrize(
    "fn, expected",
    [
        (
            lambda x, w, b: w * (x - mean(x)) / jnp.sqrt(var(x) + 1e-5) + b,
            "layer_norm, weight, bias, eps 1e-05",
        ),
        (
            lambda x, w, b: (x - mean(x)) * (lax.rsqrt(0.1 + mean((x - mean(x)) ** 2)) * w),
            "layer_norm, weight",
        ),
        (lambda x, w, b: (x - x.mean(-1)[..., None]) / x.std(-1)[..., None] + x, "layer_norm, eps 0"),
        (lambda x, w, b: (x - mean(x, (1, 2))) / x.std((1, 2), keepdims=True) + b, "layer_norm, bias"),
        (lambda x, w, b: (x - mean(x)) / jnp.sqrt(var(x) + 1) * w[:, None] + b, "layer_norm, eps 1"),
        (lambda x, w, b: x / jnp.sqrt(mean(x * x) + 1e-6) * (1 + w) + b, "rms_norm, weight, eps 1e-06"),
        (lambda x, w, b: x * (mean(x**2) + 0.5) ** -0.5, "rms_norm, eps 0.5"),
        (lambda x, w, b: in_float32(x.astype("bfloat16"), w.astype("bfloat16"), b), "rms_norm, weight"),
    ],
)
def test_norms(fn, expected, agree, normal):
    (detail,) = details(agree(fn, *normal(*NORM), gradients="weight, bias" in expected))
    assert detail.startswith(f"zoo.{expected}")


@pytest.mark.parametrize("centre", [lambda x: x, lambda x: x - jnp.zeros(())], ids=["plain", "as in Flax"])
@pytest.mark.parametrize(
    "move", [lambda x: x[None], lambda x: x[:, None][:, 0], lambda x: jnp.broadcast_to(x, (3, *x.shape))]
)
def test_an_rms_norm_of_a_reshaped_or_repeated_input(move, centre, agree, normal):
    def fn(x):
        x = move(x)
        return centre(x) * lax.rsqrt(mean(x * x) + 1e-6)

    assert details(agree(fn, *normal((4, 8)))) == ["zoo.rms_norm, eps 1e-06"]


def test_a_float32_weight_keeps_the_rounding_before_it(normal):
    x, w, b = normal(*NORM)
    assert details(zoo.fuse(in_float32).report(x.astype(jnp.bfloat16), w, b)) == ["zoo.rms_norm, eps 1e-06"]


@pytest.mark.parametrize(
    "fn, reason",
    [
        (lambda x, w, b: (x - mean(x)) / jnp.sqrt(var(x, ddof=1) + 1e-5), "divided by 3"),
        (lambda x, w, b: (x - mean(x)) / (jnp.sqrt(var(x)) + 0.1), "outside the square root"),
        (lambda x, w, b: x / jnp.sqrt(var(x) + 1e-5), "not those whose squares"),
        (lambda x, w, b: (x - mean(x, 1)) / jnp.sqrt(var(x) + 1e-5), "not those whose squares"),
        (lambda x, w, b: (x - mean(x, 1)) / x.std(1, keepdims=True), "other axes"),
        (lambda x, w, b: x * lax.rsqrt(mean(x * x) + b[0] ** 2), "eps is traced"),
        (lambda x, w, b: x * lax.rsqrt(lax.stop_gradient(mean(x * x))), "stop_gradient"),
        (lambda x, w, b: nn.standardize(x), "not written as a mean of squares"),
        (lambda x, w, b: (x * lax.rsqrt(mean(x * x)), mean(x * x)), "used elsewhere"),
        (lambda x, w, b: nn.relu(x @ w + b[:, None]), "varies by row"),
        (lambda x, w, b: jnp.dot(x, w, precision="highest") + b, "precision"),
        (lambda x, w, b: x.astype(int) @ w.astype(int) + b.astype(int), "int32"),
        (lambda x, w, b: x.astype("bfloat16") @ w.astype("bfloat16") + b, "bfloat16"),
    ],
)
def test_look_alikes_are_left(fn, reason, agree, normal):
    report = agree(fn, *normal(*LAYER), gradients="gradient" in reason)
    assert not report.fused and [reason in found.detail for found in report.left] == [True]


def test_a_statistic_that_is_spread_along_the_wrong_axis_is_left(agree, normal):
    assert not agree(lambda x: x * lax.rsqrt((x * x).mean(-1)), *normal((4, 4)), gradients=False).fused


def convolve(x, w, **options):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (2, 1), ((0, 1), (2, -1)), dimension_numbers=layout, **options)


@pytest.mark.parametrize(
    "fn, shapes, expected",
    [
        (lambda a, b: jnp.einsum("ibjk,kbmj->mib", a, b), [(2, 2, 3, 3), (3, 2, 2, 3)], "zoo.matmul"),
        (lambda x, w: convolve(x, w, feature_group_count=2), [(1, 6, 6, 4), (3, 2, 2, 4)], "zoo.conv2d"),
    ],
)
def test_lone_ops_are_routed_on_request(fn, shapes, expected, agree, normal):
    arrays = normal(*shapes)
    assert details(zoo.fuse(fn).report(*arrays)) == []
    assert details(agree(fn, *arrays, lone_ops=True, gradients=False)) == [expected]


def test_a_transposed_convolution_is_left():
    fused = zoo.fuse(lambda x, w: convolve(x, w, lhs_dilation=(2, 2)), lone_ops=True)
    assert "dilates" in fused.report(np.ones((1, 6, 6, 4)), np.ones((3, 2, 4, 4))).left[0].detail
