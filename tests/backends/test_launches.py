"""`zoo.pallas_call` gives what `interpret=True` gives."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo


def assert_equals_interpreter(build, *args):
    """`build(pallas_call)` gives a function of `args`."""
    expected = build(functools.partial(pl.pallas_call, interpret=True))(*args)
    got = build(zoo.pallas_call)(*args)
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    return got


def whole_numbers(*shape, seed=0):
    """Floats whose sums and products are exact, so that results can be compared bit for bit."""
    return jnp.asarray(np.random.default_rng(seed).integers(-8, 8, shape), jnp.float32)


def like(x):
    return ShapeDtypeStruct(x.shape, x.dtype)


@st.composite
def launches(draw):
    rank = draw(st.integers(1, 3))
    flags = ["revisit", "scratch", "prefetch", "alias", "second_output", "vmap"]
    return {
        "shape": draw(st.tuples(*[st.integers(1, 9)] * rank)),
        "block": draw(st.tuples(*[st.sampled_from([2, 3, 4, None])] * rank)),
        "order": draw(st.permutations(range(rank))),
        **{flag: draw(st.booleans()) for flag in flags},
    }


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(launch=launches())
@pytest.mark.parametrize("target", ["auto", pytest.param("gpu-interpret", marks=pytest.mark.triton)])
def test_random_launches(target, launch):
    shape, block, order = launch["shape"], launch["block"], launch["order"]
    counts = [pl.cdiv(size, n or 1) for size, n in zip(shape, block, strict=True)]
    grid = (*(counts[n] for n in order), 3 if launch["revisit"] else 1)
    rank = len(shape)
    # The table would move the padding of a ragged block, which is 0 on a GPU and NaN here, into the result.
    assume(target == "auto" or not launch["prefetch"] or shape[0] % (block[0] or 1) == 0)

    def index(*where):
        return tuple(where[order.index(n)] for n in range(rank))

    def shuffled(*where):
        first, *rest = index(*where)
        return (where[-1][first] if launch["prefetch"] else first, *rest)

    def kernel(*refs):
        refs = list(refs)
        table = refs.pop(0) if launch["prefetch"] else None
        x, y, out, *others = refs
        visit = pl.program_id(rank)
        value = x[...] * (1 + pl.program_id(0)) + pl.num_programs(0) + (0 if table is None else table[0])
        if launch["scratch"]:
            scratch = others.pop()
            pl.when(sum(pl.program_id(n) for n in range(rank + 1)) == 0)(lambda: scratch.set(jnp.zeros(1)))
            scratch[...] += 1
            value += scratch[0]

        @pl.when(visit == 0)
        def _():
            out[...] = y[...]

        out[...] += value
        if launch["second_output"]:
            others[0][...] = jnp.full(others[0].shape, visit, jnp.int32)

    def build(pallas_call):
        outputs = [ShapeDtypeStruct(shape, jnp.float32), ShapeDtypeStruct(shape, jnp.int32)]
        outputs = outputs[: 1 + launch["second_output"]]
        grid_spec = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=int(launch["prefetch"]),
            grid=grid,
            in_specs=[pl.BlockSpec(block, shuffled), pl.BlockSpec(block, index)],
            out_specs=[pl.BlockSpec(block, index)] * len(outputs),
            scratch_shapes=[pltpu.VMEM((1,), jnp.float32)] * launch["scratch"],
        )
        aliases = {1 + launch["prefetch"]: 0} if launch["alias"] else {}
        call = pallas_call(kernel, outputs, grid_spec=grid_spec, input_output_aliases=aliases)
        tables = [jnp.arange(counts[0], dtype=jnp.int32)[::-1]] * launch["prefetch"]
        call = functools.partial(call, *tables)
        return jax.vmap(call, in_axes=(-1, None)) if launch["vmap"] else call

    x = whole_numbers(*shape, *[2] * launch["vmap"])
    with zoo.config(target=target):
        assert_equals_interpreter(build, x, whole_numbers(*shape, seed=1))


def test_no_grid_and_pytrees(on_cpu):
    def kernel(pair, out):
        out["sum"][...] = pair[0][...] + pair[1][...]
        out["first"][0] = pair[0][0, 0]

    x = whole_numbers(3, 4)
    shapes = {"sum": like(x), "first": ShapeDtypeStruct((1,), x.dtype)}
    result = assert_equals_interpreter(lambda call: call(kernel, shapes), (x, x))
    np.testing.assert_array_equal(result["sum"], 2 * x)


def test_padding_and_unwritten_outputs_hold_nan():
    def kernel(x, out):
        @pl.when(pl.program_id(0) > 0)
        def _():
            out[...] = x[...].sum(keepdims=True)

    specs = {"in_specs": [pl.BlockSpec((4,), lambda i: i)], "out_specs": pl.BlockSpec((1,), lambda i: i)}
    build = lambda call: call(kernel, ShapeDtypeStruct((3,), jnp.float32), grid=3, **specs)  # noqa: E731
    np.testing.assert_array_equal(assert_equals_interpreter(build, jnp.ones(10)), [np.nan, 4, np.nan])


def test_outputs_start_as_nan_and_are_not_copies_of_one_array():
    def kernel(x_ref, a_ref, b_ref):
        a_ref[...], b_ref[...] = x_ref[...], -x_ref[...]

    x, spec = jnp.ones((512, 512)), pl.BlockSpec((128, 512), lambda i: (i, 0))
    call = zoo.pallas_call(kernel, [x, x], grid=3, in_specs=[spec], out_specs=[spec, spec])
    assert all(np.isfinite(y[:384]).all() and np.isnan(y[384:]).all() for y in call(x))
    with zoo.config(target="runner"):
        assert not re.search(r"f32\[512,512\]\S* copy\(", call.lower(x).compile().as_text())


def test_overlapping_blocks_with_padding():
    def kernel(x, out):
        out[...] = x[:4] + x[2:]

    def build(call):
        halo = pl.BlockSpec((pl.Element(6, (1, 1)),), lambda i: 4 * i)
        out = ShapeDtypeStruct((12,), jnp.float32)
        return call(kernel, out, grid=3, in_specs=[halo], out_specs=pl.BlockSpec((4,), lambda i: i))

    result = assert_equals_interpreter(build, jnp.arange(12.0))
    np.testing.assert_array_equal(result[1:-1], 2 * np.arange(1, 11))


def test_aliased_output_keeps_what_is_not_written_and_spares_the_argument():
    def kernel(x, out):
        out[...] = -x[...]

    spec, x = pl.BlockSpec((2,), lambda i: 1), jnp.arange(5.0)
    options = {"grid": 1, "in_specs": [spec], "out_specs": spec, "input_output_aliases": {0: 0}}
    result = assert_equals_interpreter(lambda call: call(kernel, like(x), **options), x)
    np.testing.assert_array_equal(result, [0, 1, -2, -3, 4])
    np.testing.assert_array_equal(x, np.arange(5))


def test_traced_grid_size_loops_and_scoped_memory(on_cpu):
    def kernel(x, out):
        step = pl.program_id(0)

        def with_total(total):
            total[...] = jnp.zeros(1)

            @pl.loop(0, step + 1)
            def _(i):
                total[...] += x[pl.ds(i, 1)]

            out[pl.ds(step, 1)] = total[...]

        pl.run_scoped(with_total, pltpu.VMEM((1,), jnp.float32))

    def build(call):
        return jax.jit(lambda x, n: call(kernel, like(x), grid=(n,))(x))

    result = assert_equals_interpreter(build, jnp.ones(4), jnp.int32(3))
    np.testing.assert_array_equal(result, [1, 2, 3, np.nan])


def test_program_id_works_inside_branches_and_loops(on_cpu):
    def kernel(out):
        @pl.when(pl.program_id(0) > 0)
        def _():
            out[0] = jax.lax.fori_loop(0, 2, lambda _, total: total + pl.program_id(0), pl.num_programs(0))

    call = zoo.pallas_call(
        kernel, ShapeDtypeStruct((3,), jnp.int32), grid=3, out_specs=pl.BlockSpec((1,), lambda i: i)
    )
    np.testing.assert_array_equal(call()[1:], [5, 7])


def test_inputs_are_not_carried_through_the_loop():
    """This is what makes the runner linear: the only update in the program is the output's."""

    def add(x, y, out):
        out[...] = x[...] + y[...]

    spec, x = pl.BlockSpec((8,), lambda i: i), jnp.ones(64)
    call = zoo.pallas_call(add, like(x), grid=8, in_specs=[spec, spec], out_specs=spec)
    with zoo.config(target="runner"):
        assert jax.jit(call).lower(x, x).as_text().count("stablehlo.dynamic_update_slice") == 1


def test_bfloat16_sums_round_at_every_visit(on_cpu):
    def kernel(x, out):
        out[...] = jnp.where(pl.program_id(0) == 0, 256, out[...]) + x[...]

    x = jnp.ones(4, jnp.bfloat16)
    np.testing.assert_array_equal(
        assert_equals_interpreter(lambda call: call(kernel, like(x), grid=4), x), 256
    )


@pytest.mark.parametrize("fn", [zoo.silu, lambda x: zoo.matmul(x, x[:8])], ids=["map", "fold"])
def test_a_bfloat16_output_is_not_converted_whole_at_every_step(fn):
    with zoo.config(target="runner", max_tile=8):
        program = jax.jit(fn).lower(jnp.ones((800, 8), jnp.bfloat16)).compile().as_text()
    loop_bodies = re.findall(r"^%\S*region.*?^}", program, re.DOTALL | re.MULTILINE)
    assert loop_bodies
    # A fusion's name ends with its last operation. An update in place ends with dynamic-update-slice.
    assert not any(re.search(r"convert(_fusion)?[.\d]* = bf16\[800,8\]", body) for body in loop_bodies)


def test_hardware_random_numbers_are_refused_by_name():
    def kernel(out):
        pltpu.prng_seed(0)
        out[...] = pltpu.prng_random_bits(out.shape).astype(out.dtype)

    with pytest.raises(NotImplementedError, match=r"pltpu\.prng_"):
        zoo.pallas_call(kernel, ShapeDtypeStruct((8, 128), jnp.int32))()


def test_bounded_slices_are_refused_by_name():
    def kernel(x, out):
        out[...] = x[...]

    spec, x = pl.BlockSpec((pl.BoundedSlice(4),), lambda i: (pl.ds(i, 2),)), jnp.ones(4)
    with pytest.raises(NotImplementedError, match="BoundedSlice"):
        zoo.pallas_call(kernel, like(x), grid=1, in_specs=[spec])(x)


def test_remote_copies_are_refused_by_name():
    def kernel(x, out, send, receive):
        copy = pltpu.make_async_remote_copy(x, out, send, receive, 0, pl.DeviceIdType.LOGICAL)
        copy.start()
        copy.wait()

    x = jnp.ones((8, 128))
    with pytest.raises(NotImplementedError, match="make_async_remote_copy"):
        zoo.pallas_call(kernel, like(x), scratch_shapes=[pltpu.SemaphoreType.DMA] * 2)(x)


def test_local_copies_run(on_cpu):
    def kernel(x, out, done):
        copy = pltpu.make_async_copy(x, out, done)
        copy.start()
        copy.wait()

    x = whole_numbers(8, 128)
    build = lambda call: call(kernel, like(x), scratch_shapes=[pltpu.SemaphoreType.DMA])  # noqa: E731
    np.testing.assert_array_equal(assert_equals_interpreter(build, x), x)


def test_the_same_call_lowers_for_a_tpu():
    def double(x, out):
        out[...] = 2 * x[...]

    x, device = jnp.ones((8, 128)), jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        lowered = jax.jit(zoo.pallas_call(double, like(x))).trace(like(x)).lower(lowering_platforms=("tpu",))
    assert "tpu_custom_call" in lowered.as_text()


@pytest.mark.parametrize(("size", "padding"), [(21, (2, 3)), (9, (4, 13)), (40, (17, 1)), (3, (1, 22))])
def test_a_padded_block_has_every_element_that_lies_inside(size, padding):
    """Vectors straddle the first edge, the last edge, or both."""
    width = size + sum(padding)

    def kernel(x, out):
        column = jax.lax.broadcasted_iota(jnp.int32, x.shape, 1) - padding[0]
        out[...] = jnp.where((column >= 0) & (column < size), x[...], -1)

    x = jnp.arange(2.0 * size).reshape(2, size)
    block = pl.BlockSpec((pl.Element(2), pl.Element(width, padding)), lambda: (0, 0))
    result = zoo.pallas_call(kernel, ShapeDtypeStruct((2, width), x.dtype), in_specs=[block])(x)
    np.testing.assert_array_equal(result, np.pad(x, [(0, 0), padding], constant_values=-1))


@pytest.mark.parametrize("rows", [1, 8, 9])
@pytest.mark.parametrize("stack", [(3, 2, 5), (4, 7)])
def test_a_product_with_a_computed_stack_of_matrices(rows, stack):
    """With few rows, the CPU's compiler never stores the stack."""

    def kernel(a, b, out):
        out[...] = jnp.ones_like(out)
        out[...] += a[...] @ (2 * b[...] + 1).reshape(-1, 19)

    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, shape).astype(np.float32) for shape in [(rows, np.prod(stack)), (*stack, 19)])
    result = zoo.pallas_call(kernel, ShapeDtypeStruct((rows, 19), a.dtype))(a, b)
    np.testing.assert_array_equal(result, 1 + a @ (2 * b + 1).reshape(-1, 19))
