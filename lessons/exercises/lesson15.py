"""Lesson 15: pipelining and double buffering."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from lessons.exercises.copies import audit
from lessons.exercises.trials import normal
from lessons.grading import Exercise, Wrong
from zoo.backends.kernel import equations
from zoo.tools.plots import plot_errors
from zoo.tools.tolerance import compare


def fetch_kernel(x_ref, out_ref, buffer, semaphore):
    copy = pltpu.make_async_copy(x_ref.at[pl.ds(pl.program_id(0) * 8, 8)], buffer, semaphore)
    copy.start()
    copy.wait()
    out_ref[...] = buffer[...] ** 2


def ahead_kernel(x_ref, out_ref, buffer, semaphores):
    i, steps = pl.program_id(0), pl.num_programs(0)

    def copy(tile):
        slot = tile % 2
        return pltpu.make_async_copy(x_ref.at[pl.ds(tile * 8, 8)], buffer.at[slot], semaphores.at[slot])

    @pl.when(i == 0)
    def _():
        copy(0).start()
        copy(1).start()

    copy(i).wait()
    out_ref[...] = buffer[i % 2] ** 2

    @pl.when(i + 2 < steps)
    def _():
        copy(i + 2).start()


def deep_kernel(x_ref, out_ref, buffer, semaphores):
    i, steps, slots = pl.program_id(0), pl.num_programs(0), buffer.shape[0]
    ahead = slots - 1

    def copy(tile):
        slot = tile % slots
        return pltpu.make_async_copy(x_ref.at[pl.ds(tile * 8, 8)], buffer.at[slot], semaphores.at[slot])

    @pl.when(i == 0)
    def _():
        for tile in range(min(ahead, steps)):
            copy(tile).start()

    @pl.when(i + ahead < steps)
    def _():
        copy(i + ahead).start()

    copy(i).wait()
    out_ref[...] = buffer[i % slots] ** 2


def both_ways_kernel(x_ref, out_ref, inputs, outputs, loads, stores):
    i, steps = pl.program_id(0), pl.num_programs(0)

    def load(tile):
        slot = tile % 2
        return pltpu.make_async_copy(x_ref.at[pl.ds(tile * 8, 8)], inputs.at[slot], loads.at[slot])

    def store(tile):
        slot = tile % 2
        return pltpu.make_async_copy(outputs.at[slot], out_ref.at[pl.ds(tile * 8, 8)], stores.at[slot])

    @pl.when(i == 0)
    def _():
        load(0).start()

    @pl.when(i + 1 < steps)
    def _():
        load(i + 1).start()

    load(i).wait()
    outputs[i % 2] = inputs[i % 2] ** 2
    store(i).start()

    @pl.when(i > 0)
    def _():
        store(i - 1).wait()

    @pl.when(i == steps - 1)
    def _():
        store(i).wait()


_TILE = (8, 128)
_ONE_WAY = ["x_ref", "out_ref", "buffer", "semaphores"]
_BOTH_WAYS = ["x_ref", "out_ref", "inputs", "outputs", "loads", "stores"]


def _launch(kernel, names, steps, slots, interpret):
    """With one slot, the buffer and the semaphore have no axis for slots."""
    anywhere, leading = pl.BlockSpec(memory_space=pl.ANY), (slots,) * (slots > 1)
    ways = 2 if names is _BOTH_WAYS else 1
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((steps * 8, 128), jnp.float32),
        grid=(steps,),
        in_specs=[anywhere],
        out_specs=anywhere if ways == 2 else pl.BlockSpec(_TILE, lambda i: (i, 0)),
        scratch_shapes=[pltpu.VMEM(leading + _TILE, jnp.float32)] * ways
        + [pltpu.SemaphoreType.DMA(leading)] * ways,
        interpret=interpret,
    )


_SLIPS = {
    "must be Refs": "`ref[...]` reads a value. For a part of a ref, write `ref.at[...]`.",
    "Out of bound slice": "Never start a tile that does not exist. There may be fewer steps than slots.",
}


def _in_order(names, *trials):
    """The starts and waits pair up and overlap, for each (steps, slots)."""

    def check(kernel):
        for steps, slots in trials:
            launch = _launch(kernel, names, steps, slots, interpret=True)
            try:
                jaxpr = jax.make_jaxpr(launch)(*normal((steps * 8, 128))).jaxpr
            except ValueError as error:
                for words, advice in _SLIPS.items():
                    if words in str(error):
                        raise Wrong(f"With {steps} steps: {error}\n{advice}") from None
                raise
            (call,) = (e for e in equations(jaxpr) if e.primitive.name == "pallas_call")
            audit(call.params["jaxpr"], names, steps, slots)
        return "every start has its wait, and no slot is left idle"

    return check


_MODES = {
    "on_wait": ("slowest", "Wait for a load before you read its slot. Does each copy have the right rows?"),
    "eager": (
        "fastest",
        "Start a load only after you have read its slot, and a store only after writing it.",
    ),
}


def _squares(names, steps, slots):
    def check(kernel):
        (x,) = normal((steps * 8, 128))
        for mode, (speed, advice) in _MODES.items():
            interpret = pltpu.InterpretParams(dma_execution_mode=mode, out_of_bounds_reads="uninitialized")
            try:
                got = np.asarray(_launch(kernel, names, steps, slots, interpret)(x))
            except jax.errors.JaxRuntimeError as error:  # the simulator's own words come last
                raise Wrong(f"The simulated TPU stopped.\n{str(error).strip().splitlines()[-1]}") from None
            finally:
                pltpu.reset_tpu_interpret_mode_state()
            wrong = (compare("the output", got, x * x).error > 1).reshape(steps, -1).any(axis=1)
            if wrong.any():
                raise Wrong(
                    f"With the {speed} copies, these of the {steps} tiles are wrong: "
                    f"{np.flatnonzero(wrong).tolist()}.\n{advice}",
                    plot_errors(got, x * x, _TILE),
                )
        return "is right with the slowest copies and with the fastest"

    return check


_ONE_COPY = [*_ONE_WAY[:3], "semaphore"]

EXERCISES = {
    "15.1": Exercise(
        solution=[fetch_kernel],
        why="A start followed at once by its wait is the schedule with one buffer: correct, and with no "
        "overlap. A pipeline is these same two calls, moved apart.",
        checks=[_in_order(_ONE_COPY, (3, 1)), _squares(_ONE_COPY, 3, 1)],
    ),
    "15.2": Exercise(
        solution=[ahead_kernel],
        why="Tile `i + 2` goes into the slot of tile `i`, so it may be started only after that slot has been "
        "read. Tile `i + 1` is in flight meanwhile. The end of one step is the beginning of the next, so "
        "this is the lesson's schedule, written another way.",
        checks=[_in_order(_ONE_WAY, (5, 2)), _squares(_ONE_WAY, 5, 2)],
    ),
    "15.3": Exercise(
        solution=[deep_kernel],
        why="One slot is being read, so the loads run `slots - 1` tiles ahead. Step `i` starts a copy into "
        "the slot that step `i - 1` has finished with. Both the filling and the looking ahead must stop at "
        "the last tile.",
        checks=[_in_order(_ONE_WAY, (7, 4), (5, 2), (2, 4)), _squares(_ONE_WAY, 5, 3)],
    ),
    "15.4": Exercise(
        solution=[both_ways_kernel],
        why="A load is started a step early, and a store is waited for a step late. So the first step has "
        "an extra start, which fills the pipeline, and the last has an extra wait, which drains it. This is "
        "the schedule that Pallas builds from two BlockSpecs.",
        checks=[_in_order(_BOTH_WAYS, (5, 2), (1, 2)), _squares(_BOTH_WAYS, 4, 2)],
    ),
}
