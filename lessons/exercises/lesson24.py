"""Lesson 24: overlapping communication with compute."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.extend.core import Literal, jaxprs_in_params
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import zoo
from lessons.checks import Shapes, stand_ins
from lessons.exercises.attention import Level, attend, equal_scores, keeps_its_peak, raised
from lessons.exercises.trials import agrees, normal
from lessons.grading import Answer, Check, Exercise, Wrong

_ROWS, _COLUMNS = P("ring", None), P(None, "ring")
_COLLECTIVES = ("all_gather", "all_to_all", "psum", "pmax", "pmin", "reduce_scatter")


def _on_ring(answer: Answer, devices: int, specs: tuple[P, ...]) -> Answer:
    """`specs` are those of the arguments, and then that of the result."""
    available = jax.devices("cpu")
    if len(available) < devices:
        raise Wrong(
            "The check needs 4 CPU devices. Restart Jupyter's kernel, and run the lesson's first cell first."
        )

    def on_one(*shards: Any) -> Any:
        if (result := answer(*shards)) is None:
            raise Wrong("Your function returns None. Is a `return` missing?")
        return result

    mesh = Mesh(available[:devices], ("ring",))
    return jax.shard_map(on_one, mesh=mesh, in_specs=specs[:-1], out_specs=specs[-1], check_vma=False)


def _primitives(equation: Any) -> set[str]:
    """What an operation does, down to its launches but not inside them."""
    name = equation.primitive.name
    bodies = [] if name == "pallas_call" else jaxprs_in_params(equation.params)
    return {name}.union(*(_primitives(inner) for body in bodies for inner in body.eqns))


def _audit(program: Any, blocks: int, block_size: int, overlap: bool) -> None:
    """Refuse one device's program if it sends too much, or if a send has no kernel to run beside."""
    kernels, sends, needs, sources = [], [], [], {}
    for number, equation in enumerate(program.eqns):
        does = _primitives(equation)
        if any(name.startswith(_COLLECTIVES) for name in does):
            raise Wrong("Your answer uses a ready-made collective. Build it from `lax.ppermute`.")
        if "ppermute" in does and equation.primitive.name != "ppermute":
            raise Wrong("The check cannot follow these sends. Use Python's `for`, and no `jax.jit`.")
        if overlap and "dot_general" in does:
            raise Wrong("A matmul happens outside a kernel. Move it inside one.")
        kernels += [number] * ("pallas_call" in does)
        sends += [number] * ("ppermute" in does)
        inputs = (sources.get(x, ()) for x in equation.invars if not isinstance(x, Literal))
        needs.append({number}.union(*inputs))
        sources.update(dict.fromkeys(equation.outvars, needs[-1]))

    sent = sum(x.aval.size for send in sends for x in program.eqns[send].invars) / block_size
    if sent > blocks:
        raise Wrong(
            f"On 4 devices, each sends {sent:g} blocks, where {blocks} are enough. Look at your first send "
            "and your last: could you do without one?"
        )
    for count, send in enumerate(sends, start=1):
        if overlap and all(send in needs[kernel] or kernel in needs[send] for kernel in kernels):
            raise Wrong(
                f"Nothing can overlap with send number {count}: every kernel either needs its result, or "
                "must finish before it starts."
            )


def _ring_checks(
    reference: Callable[..., Any],
    shapes: Shapes,
    specs: tuple[P, ...],
    advice: str,
    *,
    blocks: int,
    block_size: int,
    overlap: bool = True,
) -> list[Check]:
    """The values on two rings, then the sends. `reference(devices, *arrays)` works on whole arrays."""

    def values(devices: int) -> Check:
        check = agrees(
            lambda *arrays: reference(devices, *arrays), f"{devices} devices", lambda: normal(*shapes), advice
        )
        return lambda answer: check(_on_ring(answer, devices, specs))

    def sends(answer: Answer) -> str:
        (mapped,) = jax.make_jaxpr(_on_ring(answer, 4, specs))(*stand_ins(shapes)).eqns
        (program,) = jaxprs_in_params(mapped.params)
        _audit(program, blocks, block_size, overlap)
        return f"sends no more than {blocks} blocks" + ", each beside a kernel" * overlap

    return [values(4), values(3), sends]


def ring_sum(x):
    n = lax.axis_size("ring")
    total = x
    for _ in range(n - 1):
        x = lax.ppermute(x, "ring", [(d, (d + 1) % n) for d in range(n)])
        total = total + x
    return total


def backward_ring(x, w):
    n, device = lax.axis_size("ring"), lax.axis_index("ring")
    out = jnp.zeros((n, len(x), w.shape[1]), x.dtype)
    for step in range(n):
        if step > 0:
            x = lax.ppermute(x, "ring", [(d, (d - 1) % n) for d in range(n)])
        out = out.at[(device + step) % n].set(zoo.matmul(x, w))
    return out.reshape(-1, w.shape[1])


def multiply_and_scatter(x, w):
    n, device = lax.axis_size("ring"), lax.axis_index("ring")
    rows, (k, columns) = len(x) // n, w.shape

    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = x_ref[...] @ w_ref[...]

    multiply = zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((rows, columns), x.dtype),
        grid=(pl.cdiv(rows, 128),),
        in_specs=[pl.BlockSpec((128, k), lambda i: (i, 0)), pl.BlockSpec(w.shape, lambda i: (0, 0))],
        out_specs=pl.BlockSpec((128, columns), lambda i: (i, 0)),
    )

    def product(step):
        return multiply(lax.dynamic_slice_in_dim(x, (device - step - 1) % n * rows, rows), w)

    total = product(0)
    for step in range(1, n):
        total = lax.ppermute(total, "ring", [(d, (d + 1) % n) for d in range(n)]) + product(step)
    return total


def ring_attention(q, k, v):
    n = lax.axis_size("ring")

    def kernel(q_ref, k_ref, v_ref, peak_ref, total_ref, mix_ref, new_peak_ref, new_total_ref, new_mix_ref):
        scores = q_ref[...] @ k_ref[...].T * q.shape[1] ** -0.5
        peak = jnp.maximum(peak_ref[...], scores.max(axis=1, keepdims=True))
        shrink, weights = jnp.exp(peak_ref[...] - peak), jnp.exp(scores - peak)
        new_peak_ref[...] = peak
        new_total_ref[...] = total_ref[...] * shrink + weights.sum(axis=1, keepdims=True)
        new_mix_ref[...] = mix_ref[...] * shrink + weights @ v_ref[...]

    state = [jnp.full((len(q), 1), -jnp.inf, q.dtype), jnp.zeros((len(q), 1), q.dtype), jnp.zeros_like(q)]
    update = zoo.pallas_call(kernel, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in state])
    for step in range(n):
        state = update(q, k, v, *state)
        if step < n - 1:
            k, v = lax.ppermute((k, v), "ring", [(d, (d + 1) % n) for d in range(n)])
    _, total, mix = state
    return mix / total


def _attending(check: Check) -> Check:
    """The check, for an answer that takes q, k and v on a ring of 4."""
    return lambda answer: check(_on_ring(answer, 4, (_ROWS,) * 4))


def _long_text(level: Level) -> list[Any]:
    q, k, v = normal(*[(48, 16)] * 3)
    return [*raised(q, k, level(48)), v]


EXERCISES = {
    "24.1": Exercise(
        solution=[ring_sum],
        why="Each device sends n - 1 whole arrays. Libraries send less than two, for any n, by cutting the "
        "array into n blocks: a reduce-scatter, as in 24.3, and then an all-gather.",
        checks=_ring_checks(
            lambda n, x: jnp.tile(x.reshape(n, -1, x.shape[1]).sum(axis=0), (n, 1)),
            [(24, 16)],
            (_ROWS, _ROWS),
            "Each device's block must be added exactly once.",
            blocks=3,
            block_size=6 * 16,
            overlap=False,
        ),
    ),
    "24.2": Exercise(
        solution=[backward_ring],
        why="Sending backward, a device holds the blocks of those *after* it. And it should begin with its "
        "own, which saves a send and gives the first one a kernel to hide behind. On two devices, forward "
        "and backward are the same, so test a ring with at least three.",
        checks=_ring_checks(
            lambda n, x, w: x @ w,
            [(24, 16), (16, 36)],
            (_ROWS, _COLUMNS, _COLUMNS),
            "Each product belongs in the rows of the device that its block started from.",
            blocks=3,
            block_size=6 * 16,
        ),
    ),
    "24.3": Exercise(
        solution=[multiply_and_scatter],
        why="A product needs only local data, so it can run while the total travels. Fusing the addition "
        "into the kernel would save a trip and lose the overlap, because the kernel would wait for the send.",
        checks=_ring_checks(
            lambda n, x, w: x @ w,
            [(24, 36), (36, 16)],
            (_COLUMNS, _ROWS, _ROWS),
            "A total must gain the same block of rows at every stop, and end on that block's device.",
            blocks=3,
            block_size=6 * 16,
        ),
    ),
    "24.4": Exercise(
        solution=[ring_attention],
        why="Online softmax takes its keys in any order, so no device needs to know whose block it holds. A "
        "block's FLOPs grow with the square of its tokens, and its bytes only in proportion, so a long "
        "enough text always hides the sends.",
        checks=[
            _attending(
                agrees(
                    attend,
                    "4 devices and equal scores",
                    lambda: equal_scores(*[(48, 16)] * 3),
                    "With equal scores, the result is the mean of all the values. Every block must be added "
                    "exactly once, and the mix divided by the total at the end.",
                )
            ),
            *_ring_checks(
                lambda n, q, k, v: attend(q, k, v),
                [(48, 16)] * 3,
                (_ROWS,) * 4,
                "The keys and the values travel together, round a ring of any size. There is one softmax "
                "over all the blocks, so scale the scores, and shrink both the total and the mix.",
                blocks=3,
                block_size=2 * 12 * 16,
            ),
            _attending(keeps_its_peak(attend, _long_text)),
        ],
    ),
}
