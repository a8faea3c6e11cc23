"""`zoo.fuse` on what Flax, Equinox and optax really trace to, in training and in evaluation."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import zoo

try:
    from flax import nnx
except AttributeError as error:  # Flax 0.12.12 and earlier, under JAX 0.12.2
    pytest.skip(f"Flax's NNX cannot be imported with this JAX: {error}", allow_module_level=True)

KEY = jax.random.key(0)
ROWS, IMAGE = (2, 5, 8), (2, 3, 4, 8)
IS_TOKEN = np.arange(5) < np.array([[5], [2]])
PADDING = linen.make_attention_mask(IS_TOKEN, IS_TOKEN)  # floats, and a padding query sees no key


def uneven(params):
    """Weights of 1 and biases of 0 would hide a mix-up."""
    return jax.tree.map(lambda x: x + np.cos(np.arange(x.size), dtype=x.dtype).reshape(x.shape) / 4, params)


def in_nnx(layer, *args, call=None, **options):
    def build(x):
        graph, params, rest = nnx.split(layer(*args, **options, rngs=nnx.Rngs(0)), nnx.Param, ...)
        return lambda params, x: nnx.merge(graph, params, rest, copy=True)(x, **call or {}), params

    return build


def in_linen(module, **call):
    def build(x):
        def apply(params, x):
            return module.apply(state | {"params": params}, x, rngs={"dropout": KEY}, mutable=True, **call)[0]

        state = module.init({"params": KEY, "dropout": KEY}, x, **call)
        return apply, state["params"]

    return build


def in_equinox(module, call=lambda module, x: jax.vmap(module)(x)):
    params, rest = eqx.partition(module, eqx.is_array)
    return lambda x: (lambda params, x: jax.vmap(lambda x: call(eqx.combine(params, rest), x))(x), params)


def self_attention(**options):
    return lambda module, x: module(x, x, x, **options)


ATTENTION = "zoo.scaled_dot_product_attention"
TRAINING = {"dropout_rate": 0.25, "deterministic": False}
EQUINOX_ATTENTION = eqx.nn.MultiheadAttention(2, 8, dropout_p=0.25, key=KEY)

FUSED = {
    "nnx.RMSNorm": (in_nnx(nnx.RMSNorm, 8), "zoo.rms_norm, weight"),
    "linen.RMSNorm": (in_linen(linen.RMSNorm()), "zoo.rms_norm, weight"),
    "nnx.LayerNorm": (in_nnx(nnx.LayerNorm, 8, use_fast_variance=False), "zoo.layer_norm, weight, bias"),
    "linen.LayerNorm": (in_linen(linen.LayerNorm(use_fast_variance=False)), "zoo.layer_norm, weight, bias"),
    "eqx.LayerNorm": (in_equinox(eqx.nn.LayerNorm(8)), "zoo.layer_norm, weight, bias"),
    "eqx.RMSNorm": (in_equinox(eqx.nn.RMSNorm(8)), "zoo.rms_norm, weight"),
    "eqx.GroupNorm": (in_equinox(eqx.nn.GroupNorm(5, 5), lambda norm, x: norm(x)), "zoo.layer_norm"),
    "nnx attention": (in_nnx(nnx.MultiHeadAttention, 2, 8, decode=False), ATTENTION),
    "nnx attention, training": (
        in_nnx(nnx.MultiHeadAttention, 2, 8, decode=False, **TRAINING, call={"is_causal": True}),
        f"{ATTENTION}, causal, dropout",
    ),
    "linen attention, training with padding": (
        in_linen(linen.MultiHeadAttention(2, broadcast_dropout=False, **TRAINING), mask=PADDING),
        f"{ATTENTION}, mask, dropout",
    ),
    "eqx attention, training": (
        in_equinox(EQUINOX_ATTENTION, self_attention(key=KEY)),
        f"{ATTENTION}, dropout",
    ),
    "eqx attention, evaluation": (
        in_equinox(eqx.nn.inference_mode(EQUINOX_ATTENTION), self_attention(mask=np.tri(5, dtype=bool))),
        f"{ATTENTION}, causal",
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_layer_is_fused(name, agree, normal):
    (build, expected), (x,) = FUSED[name], normal(ROWS)
    fn, params = build(x)
    report = agree(fn, uneven(params), x)
    (detail,) = [found.detail for found in report.fused if found.pattern != "linear"]
    assert detail.startswith(expected) and not report.left


def test_flaxs_rms_norm_in_bfloat16(agree, normal):
    (x,) = normal(ROWS, dtype=jnp.bfloat16)
    fn, params = in_linen(linen.RMSNorm(dtype=jnp.bfloat16))(x)
    assert agree(fn, uneven(params), x).fused[0].detail.startswith("zoo.rms_norm, weight")


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (in_nnx(nnx.LayerNorm, 8), "use_fast_variance=False"),
        (in_linen(linen.LayerNorm()), "use_fast_variance=False"),
        (in_nnx(nnx.GroupNorm, 8, 2), "zoo.group_norm(x"),
        (in_nnx(nnx.GroupNorm, 8, 1), "zoo.group_norm(x"),
        (in_nnx(nnx.GroupNorm, 8, 8, use_fast_variance=False), "zoo.group_norm(x"),
        (in_linen(linen.GroupNorm(4, use_fast_variance=False)), "zoo.group_norm(x"),
        (in_nnx(nnx.BatchNorm, 8), "zoo.batch_norm"),
        (in_linen(linen.InstanceNorm()), "zoo.instance_norm"),
    ],
)
def test_a_norm_that_is_left_says_what_to_change(build, advice, normal):
    (x,) = normal(IMAGE)
    fn, params = build(x)
    report = zoo.fuse(fn).report(params, x)
    assert not report.fused and [advice in found.detail for found in report.left] == [True]


def test_the_advice_for_group_norm_is_right(normal):
    (x,) = normal(IMAGE)
    fn, params = in_linen(linen.GroupNorm(2))(x)
    params = uneven(params)
    ours = zoo.group_norm(x, 2, params["scale"], params["bias"], 1e-6, layout="NHWC")
    np.testing.assert_allclose(ours, fn(params, x), atol=1e-5)


LABELS = np.array([[0, 7, -1, 3, 3], [1, -8, 2, 5, 6]], np.int32)
WITH_LABELS = optax.softmax_cross_entropy_with_integer_labels


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, _: WITH_LABELS(x, LABELS),
        lambda x, _: WITH_LABELS(x[0, 0], LABELS[0, 1]),
        lambda x, _: WITH_LABELS(x.astype("bfloat16"), LABELS.astype(np.int8)),
        lambda x, _: WITH_LABELS(x, LABELS - 100 * ~IS_TOKEN),  # NaN where it is out of range
        lambda x, _: jnp.where(IS_TOKEN, WITH_LABELS(x, LABELS - 100 * ~IS_TOKEN), 0).sum(),
        lambda x, _: -jnp.take_along_axis(jax.nn.log_softmax(x), LABELS[..., None], -1).mean(),
        lambda x, target: optax.softmax_cross_entropy(x, target),
        lambda x, _: optax.softmax_cross_entropy(x, optax.smooth_labels(jax.nn.one_hot(LABELS, 8), 0.1)),
    ],
)
def test_cross_entropy_is_fused(loss, agree, normal):
    arrays = normal(ROWS, ROWS)
    plain = loss(*map(jnp.asarray, arrays))
    report = agree(loss, *arrays, gradients=plain.dtype == np.float32 and not np.isnan(plain).any())
    assert [found.detail for found in report.fused] == ["zoo.cross_entropy"] and not report.left


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda x, _: WITH_LABELS(x, LABELS, where=np.arange(80).reshape(ROWS) % 8 < 7), "without where="),
        (lambda x, _: WITH_LABELS(x.mT, LABELS, axis=1), "along the last axis"),
        (lambda x, target: optax.softmax_cross_entropy(x, target, axis=1), "along the last axis"),
        (optax.safe_softmax_cross_entropy, "without safe_"),
        (lambda x, target: (optax.softmax_cross_entropy(x, target), jax.nn.log_softmax(x)), "used elsewhere"),
    ],
)
def test_a_cross_entropy_that_is_left_says_why(loss, reason, normal):
    report = zoo.fuse(loss).report(*normal(ROWS, ROWS))
    assert not report.fused and [reason in found.detail for found in report.left] == [True]


def test_a_cross_entropy_that_depends_on_jaxs_version_is_fused_or_reported(agree, normal):
    for loss in (lambda x: jax.vmap(WITH_LABELS)(x, LABELS), lambda x: WITH_LABELS(x, np.uint8(LABELS % 8))):
        report = agree(loss, *normal(ROWS))
        assert [found.pattern for found in report.fused + report.left] == ["cross-entropy"]


class Transformer(nnx.Module):
    def __init__(self, **options):
        rngs = nnx.Rngs(0)
        self.embed, self.head = nnx.Embed(11, 8, rngs=rngs), nnx.Linear(8, 11, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, dropout_rate=0.1, decode=False, rngs=rngs, **options)
        self.first, self.second = nnx.RMSNorm(8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(8, 16, rngs=rngs), nnx.gelu, nnx.Dropout(0.1, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)
        )

    def __call__(self, tokens):
        x = self.embed(tokens)
        x += self.attention(self.first(x), mask=nnx.make_causal_mask(tokens))
        return self.head(x + self.mlp(self.second(x)))


def next_token_loss(model, tokens):
    return WITH_LABELS(model(tokens[:, :-1]), tokens[:, 1:]).mean()


def losses(model, loss, tokens):
    """Of four training steps, and then in evaluation."""

    @nnx.jit
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(loss)(model, tokens)
        optimizer.update(model, gradients)
        return value

    model.train()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    history = [step(model, optimizer) for _ in range(4)]
    model.eval()
    return [*history, nnx.jit(loss)(model, tokens)]


def test_an_nnx_model_trains_with_the_same_losses():
    tokens, fused = np.random.default_rng(0).integers(11, size=(3, 7)), zoo.fuse(next_token_loss)
    want = losses(Transformer(), next_token_loss, tokens)
    assert want[-1] < want[0]
    np.testing.assert_allclose(losses(Transformer(), fused, tokens), want, rtol=1e-5)
    with_kernel = Transformer(attention_fn=zoo.dot_product_attention)
    np.testing.assert_allclose(losses(with_kernel, next_token_loss, tokens), want, rtol=1e-5)
    found = {found.pattern for found in fused.report(Transformer(deterministic=False), tokens).fused}
    assert found == {"attention", "norm", "linear", "cross-entropy"}


def test_an_equinox_model_trains_with_the_same_losses(normal):
    def loss(model, x, key):
        norm, attention, head = model

        def logits(x, key):
            x = jax.vmap(norm)(x)
            return jax.vmap(head)(attention(x, x, x, key=key))

        return WITH_LABELS(jax.vmap(logits)(x, jax.random.split(key, len(x))), LABELS).mean()

    def history(loss):
        model, values = start, []
        for key in jax.random.split(KEY, 3):
            value, gradients = eqx.filter_jit(eqx.filter_value_and_grad(loss))(model, x, key)
            model = eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients))
            values.append(value)
        return [*values, eqx.filter_jit(loss)(eqx.nn.inference_mode(model), x, KEY)]

    (x,), start = normal(ROWS), (eqx.nn.LayerNorm(8), EQUINOX_ATTENTION, eqx.nn.Linear(8, 8, key=KEY))
    np.testing.assert_allclose(history(zoo.fuse(loss)), history(loss), rtol=1e-5)
    assert {"attention", "norm"} <= {found.pattern for found in zoo.fuse(loss).report(start, x, KEY).fused}
