"""Lesson 34: your kernel in PyTorch and Flax. Both are optional, so only functions import them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import zoo
from lessons.checks import holds_at_most, is_own_kernel, moves_at_most
from lessons.exercises.trials import agrees, normal
from lessons.grading import Answer, Check, Exercise, Wrong


def _require_close(got: Any, wanted: Any, what: str, advice: str) -> None:
    got, wanted = np.asarray(got), np.asarray(wanted)
    if got.shape != wanted.shape:
        raise Wrong(f"{what} has the shape {got.shape}, but it should have {wanted.shape}.\n{advice}")
    if wrong := np.sum(~np.isclose(got, wanted, rtol=1e-4, atol=1e-5)):
        raise Wrong(f"{what} is wrong in {wrong} of {got.size} places.\n{advice}")


def channels_backward(x, beta, dy):
    batch, channels, pixels = x.shape

    def kernel(x_ref, beta_ref, dy_ref, dx_ref, dbeta_ref):
        x, beta, dy = x_ref[...], beta_ref[...], dy_ref[...]
        s = jax.nn.sigmoid(beta * x)
        slope = x * s * (1 - s)
        dx_ref[...] = dy * (s + beta * slope)

        @pl.when((pl.program_id(1) == 0) & (pl.program_id(2) == 0))
        def _():
            dbeta_ref[...] = jnp.zeros_like(dbeta_ref)

        pixel = pl.program_id(2) * 1024 + lax.broadcasted_iota(jnp.int32, x.shape, 1)
        dbeta_ref[...] += jnp.where(pixel < pixels, dy * x * slope, 0).sum(axis=1, keepdims=True)

    tiles = pl.BlockSpec((None, 8, 1024), lambda c, b, p: (b, c, p))
    per_channel = pl.BlockSpec((8, 1), lambda c, b, p: (c, 0))
    return zoo.pallas_call(
        kernel,
        (jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct(beta.shape, beta.dtype)),
        grid=(pl.cdiv(channels, 8), batch, pl.cdiv(pixels, 1024)),
        in_specs=[tiles, per_channel, tiles],
        out_specs=(tiles, per_channel),
    )(x, beta, dy)


def _channels_backward(x, beta, dy):
    return jax.vjp(lambda x, beta: x * jax.nn.sigmoid(beta * x), x, beta)[1](dy)


def _images(batch: int, channels: int, pixels: int) -> list[tuple[int, ...]]:
    return [(batch, channels, pixels), (channels, 1), (batch, channels, pixels)]


def _images_trial(shape: tuple[int, int, int], advice: str) -> Check:
    return agrees(_channels_backward, f"x of shape {shape}", lambda: normal(*_images(*shape)), advice)


def bridge(forward, backward):
    import torch

    def to_jax(tensor):
        return jax.dlpack.from_dlpack(tensor.detach().contiguous())

    def to_torch(array):
        return torch.from_dlpack(array.block_until_ready())

    class Step(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return to_torch(forward(to_jax(x)))

        @staticmethod
        def backward(ctx, dy):
            (x,) = ctx.saved_tensors
            return to_torch(backward(to_jax(x), to_jax(dy)))

    return Step.apply


def _bridged_sine(answer: Answer) -> tuple[Callable[..., Any], Any]:
    """The answer's sine, and a tensor to try it on."""
    import torch

    sine = answer(jax.jit(jnp.sin), jax.jit(lambda x, dy: dy * jnp.cos(x)))
    if not callable(sine):
        raise Wrong("Return a function of one tensor, such as `Step.apply`.")
    return sine, torch.tensor(normal((6, 8))[0], requires_grad=True)


def _bridge_trial(what: str, loss: Callable[..., Any], advice: str) -> Check:
    """`loss(sine, x)` has the same value and gradient as with PyTorch's own sine."""

    def check(answer: Answer) -> str:
        import torch

        sine, x = _bridged_sine(answer)
        try:
            got = loss(sine, x)
            (gradient,) = torch.autograd.grad(got, x)
        except (RuntimeError, BufferError) as error:
            raise Wrong(f"With {what}:\n{str(error).splitlines()[0]:.300}\n{advice}") from None
        wanted = loss(torch.sin, x)
        _require_close(got.detach(), wanted.detach(), f"With {what}, the loss", advice)
        _require_close(gradient, torch.autograd.grad(wanted, x)[0], f"With {what}, the gradient", advice)
        return f"works with {what}"

    return check


def _notices_a_change_in_place(answer: Answer) -> str:
    import torch

    sine, x = _bridged_sine(answer)
    hidden = x.clone()
    y = sine(hidden)
    hidden += 1
    try:
        (gradient,) = torch.autograd.grad(y, x, torch.ones(y.shape))
    except RuntimeError as error:
        if "inplace operation" not in str(error):
            raise
        return "raises if its input is changed before the backward pass"
    advice = (
        "The array that you kept shares the tensor's memory, so it changed too, and nothing raised an "
        "error. PyTorch watches for such changes only in tensors that it is asked to save."
    )
    _require_close(gradient, x.detach().cos(), "After `x += 1` between the passes, the gradient", advice)
    raise Wrong(
        "The gradient is right, but you keep a copy of the input, which costs two trips and its memory. Keep "
        "the tensor itself, where PyTorch will notice if it changes."
    )


def softplus(x, beta=1.0, threshold=20.0):
    def launch(kernel, *arrays):
        spec, flat = pl.BlockSpec((4096,), lambda i: (i,)), [array.reshape(-1) for array in arrays]
        grid, specs = (pl.cdiv(x.size, 4096),), [spec] * len(arrays)
        out_shape = jax.ShapeDtypeStruct((x.size,), x.dtype)
        call = zoo.pallas_call(kernel, out_shape, grid=grid, in_specs=specs, out_specs=spec)
        return call(*flat).reshape(x.shape)

    def forward_kernel(x_ref, y_ref):
        z = beta * x_ref[...]
        y_ref[...] = jnp.where(z > threshold, x_ref[...], jnp.log1p(jnp.exp(z)) / beta)

    def backward_kernel(x_ref, dy_ref, dx_ref):
        z = beta * x_ref[...]
        dx_ref[...] = dy_ref[...] * jnp.where(z > threshold, 1, jax.nn.sigmoid(z))

    @jax.custom_vjp
    def layer(x):
        return launch(forward_kernel, x)

    layer.defvjp(lambda x: (layer(x), x), lambda x, dy: (launch(backward_kernel, x, dy),))
    return layer(x)


def _has_its_own_backward_kernel(answer: Answer) -> str:
    def gradient(x, dy):
        try:
            return jax.vjp(answer, x)[1](dy)
        except Exception as error:
            raise Wrong(
                f"JAX could not differentiate your function: {str(error).splitlines()[0]:.300}\nAttach a "
                "backward kernel with `jax.custom_vjp`. Its rule returns a tuple."
            ) from None

    is_own_kernel([(8, 128), (8, 128)])(gradient)
    return "has a backward kernel"


def _softplus_trial(what: str, x: Callable[[], np.ndarray], advice: str, **options: float) -> Check:
    def check(answer: Answer) -> str:
        import torch

        from zoo.torch import accelerate

        layer, tensor = torch.nn.Softplus(**options), torch.tensor(x(), requires_grad=True)
        with accelerate(softplus=answer) as report:
            got = layer(tensor)
        if not report.calls["softplus"]:
            raise Wrong(
                f"With {what}, the call stayed with PyTorch. Take its options under PyTorch's names, with "
                f"the same defaults.\n\n{report}"
            )
        wanted, dy = layer(tensor), torch.tensor(normal(tensor.shape, tensor.shape)[1])
        _require_close(got.detach(), wanted.detach(), f"With {what}, the output", advice)
        gradients = [torch.autograd.grad(y, tensor, dy)[0] for y in (got, wanted)]
        _require_close(*gradients, f"With {what}, the gradient", f"Look at the backward kernel. {advice}")
        return f"stands in for PyTorch's with {what}"

    return check


def attention_fn(query, key, value, **options):
    is_dropping = options.get("dropout_rate", 0) > 0 and not options.get("deterministic")
    if options.get("mask") is not None or options.get("is_causal") or is_dropping:
        raise ValueError("This attention has no masks and no dropout.")
    batch, _, heads, width = query.shape

    def kernel(query_ref, key_ref, value_ref, out_ref):
        scores = query_ref[...] @ key_ref[...].T / width**0.5
        weights = jnp.exp(scores - scores.max(axis=1, keepdims=True))
        out_ref[...] = weights @ value_ref[...] / weights.sum(axis=1, keepdims=True)

    def one_head(x):
        return pl.BlockSpec((None, x.shape[1], None, width), lambda b, h: (b, 0, h, 0))

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(query.shape, query.dtype),
        grid=(batch, heads),
        in_specs=[one_head(query), one_head(key), one_head(value)],
        out_specs=one_head(query),
    )(query, key, value)


def _flax_layer(**options: Any) -> Any:
    """Three heads of width 8. The weights are the same each time."""
    from flax import nnx

    return nnx.MultiHeadAttention(3, 24, decode=False, rngs=nnx.Rngs(0), **options)


def _heads_trial(what: str, query: Sequence[int], key: Sequence[int], advice: str, shift: float = 0) -> Check:
    def arrays() -> list[np.ndarray]:
        q, k, v = normal(tuple(query), tuple(key), tuple(key))
        return [np.round(q) + shift, np.round(k) + shift, v]  # whole numbers keep large scores exact

    return agrees(jax.nn.dot_product_attention, what, arrays, advice)


def _runs_in_flax(answer: Answer) -> str:
    (x,) = normal((2, 7, 24))
    for what, options in [("no dropout", {}), ("its dropout switched off", {"dropout_rate": 0.5})]:
        try:
            got = _flax_layer(attention_fn=answer, **options)(x, deterministic=bool(options))
        except ValueError as error:
            raise Wrong(
                f"In a layer with no mask and {what}, your function raised: {error}\nFlax passes every "
                "option at every call. Look at their values."
            ) from None
        _require_close(got, _flax_layer()(x), f"In a layer with {what}, the output", "")
    return "gives the results of Flax's own layer"


def _ignores_no_option(answer: Answer) -> str:
    (x,) = normal((2, 7, 24))
    for what, layer, call in [
        ("a mask", {}, {"mask": np.tri(7, dtype=bool)[None, None]}),
        ("`is_causal=True`", {}, {"is_causal": True}),
        ("dropout", {"dropout_rate": 0.5}, {"deterministic": False}),
    ]:
        try:
            got = _flax_layer(attention_fn=answer, **layer)(x, **call)
        except ValueError as error:
            if "truth value" in str(error):
                raise Wrong("A mask is an array, so test it with `is not None`.") from None
            continue
        advice = "The model would run, and be wrong. Raise a ValueError for what your kernel does not do."
        _require_close(got, _flax_layer(**layer)(x, **call), f"With {what}, the output", advice)
    return "ignores no mask and no dropout"


EXERCISES = {
    "34.1": Exercise(
        solution=[channels_backward],
        why="Only the BlockSpecs know the layout, so it costs no trips. `dbeta` is summed over two axes of "
        "the grid: both come after the channels, and the total starts when both are at 0. The channels "
        "are not summed, so their ragged edge needs no mask, and their bands run in parallel.",
        checks=[
            is_own_kernel(_images(2, 16, 2048)),
            _images_trial(
                (1, 8, 1024),
                "The formulas are the lesson's. Here `beta` is a column, so `dbeta` sums along each row of a "
                "tile, into a total that starts from zero.",
            ),
            _images_trial(
                (3, 16, 2048),
                "One small image is right. `dbeta` sums over the batch and the pixels, so clear it only "
                "when both of those axes are at their first step.",
            ),
            _images_trial(
                (2, 9, 50_003),
                "Round the grid up, and keep the pixels beyond the last out of the sum.",
            ),
            moves_at_most(
                103_000_000, _images(2, 64, 65536), "That is three trips: both gradients from one launch."
            ),
            holds_at_most(1_000_000, _images(2, 64, 65536)),
        ],
    ),
    "34.2": Exercise(
        solution=[bridge],
        why="The gradient of a sum is one number, broadcast, and JAX can share no such view. "
        "`save_for_backward` notes the tensor's version, and raises if it has changed by the backward pass. "
        "`zoo.torch.wrap` does both, for any number of arguments.",
        needs=["torch"],
        checks=[
            _bridge_trial(
                "a simple loss",
                lambda sine, x: (sine(x) * x.detach().exp()).sum(),
                "Detach a tensor before you share it, and call `backward(x, dy)` in that order.",
            ),
            _bridge_trial(
                "the loss `y.sum()`",
                lambda sine, x: sine(x).sum(),
                "Here `dy` is a view, in which every element is the same place in memory. JAX cannot share "
                "that, so make it contiguous.",
            ),
            _bridge_trial(
                "every other column of a tensor",
                lambda sine, x: sine(x[:, ::2]).square().sum(),
                "The input can be a view with gaps, too.",
            ),
            _notices_a_change_in_place,
        ],
    ),
    "34.3": Exercise(
        solution=[softplus],
        why="The options arrive as Python numbers, so the kernels can close over them, and each new value "
        "compiles again. An elementwise kernel need not know the shape: flatten, and reshape the result. "
        "`where` discards the overflow of `exp` safely only because the backward kernel is yours. In a "
        "gradient that JAX derived, that infinity would become NaN.",
        needs=["torch"],
        checks=[
            is_own_kernel([(8, 128)]),
            _has_its_own_backward_kernel,
            _softplus_trial(
                "a matrix",
                lambda: normal((64, 128))[0],
                "With the default options, y is log(1 + exp(x)), and dx is dy times sigmoid(x).",
            ),
            _softplus_trial(
                "three axes", lambda: normal((3, 37, 41))[0], "Flatten the array, and round the grid up."
            ),
            _softplus_trial(
                "beta=3",
                lambda: normal((5, 9))[0],
                "`beta` multiplies x and divides the logarithm, so in the slope the two cancel.",
                beta=3,
            ),
            _softplus_trial(
                "beta=2 and threshold=1",
                lambda: np.arange(-8, 9, dtype=np.float32) / 8,
                "Only where beta * x is above the threshold is the result x itself, with a slope of 1.",
                beta=2,
                threshold=1,
            ),
            _softplus_trial(
                "inputs in the hundreds",
                lambda: 200 * normal((5, 9))[0],
                "`exp` overflows here. Choose with `jnp.where`, and take the slope from `jax.nn.sigmoid`.",
            ),
            holds_at_most(2_000_000, [(4, 1024, 1024)]),
        ],
    ),
    "34.4": Exercise(
        solution=[attention_fn],
        why="A `None` in a BlockSpec drops an axis wherever it stands, so the kernel reads each head from "
        "Flax's layout with no transpose. `**options` swallows whatever it is not asked about, and an "
        "ignored causal mask lets a model read the answers. To train, this needs lesson 21's backward "
        "kernels. `zoo.dot_product_attention` has those, and the masks and dropout.",
        needs=["flax"],
        checks=[
            is_own_kernel([(2, 7, 3, 16)] * 3),
            _heads_trial(
                "one head",
                (1, 8, 1, 16),
                (1, 8, 1, 16),
                "Divide the scores by the square root of the width, and take the softmax along the keys.",
            ),
            _heads_trial(
                "several heads",
                (2, 5, 3, 16),
                (2, 9, 3, 16),
                "The heads are axis 2, and the keys may outnumber the queries. Check the index maps.",
            ),
            _heads_trial(
                "scores in the hundreds",
                (1, 8, 1, 16),
                (1, 8, 1, 16),
                "Subtract each row's maximum before the exp.",
                shift=8,
            ),
            _runs_in_flax,
            _ignores_no_option,
        ],
    ),
}
