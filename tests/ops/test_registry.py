"""The contract that every registered operator keeps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs
from jax.sharding import Mesh, PartitionSpec

import zoo
from tests import rotation
from zoo.core.arguments import FLOAT_TYPES
from zoo.core.config import override
from zoo.core.registry import operators
from zoo.core.target import emulated
from zoo.tools.check import with_gradients
from zoo.tools.compiling.chips import CHIPS, lower
from zoo.tools.tolerance import compare
from zoo.tools.verify import check_case, of_floats

every_operator = pytest.mark.parametrize("op", operators(), ids=lambda op: op.name)


@pytest.fixture
def native():
    """A kernel that the CPU compiler cannot take raises, where it would fall back to the grid runner."""
    with zoo.config(target="native"):
        yield


def sampled_cases():
    """Each operator's first case, its first in each 16-bit type, and this run's share of the rest."""
    for number, op in enumerate(operators()):
        first, *others = op.cases.checks
        yield pytest.param(op, first, id=f"{op.name}-{first.name}")
        narrow = [next(case for case in others if case.dtype == dtype) for dtype in FLOAT_TYPES[1:]]
        for case in dict.fromkeys([*rotation.sample(others, number), *narrow]):
            yield pytest.param(op, case, id=f"{op.name}-{case.name}", marks=pytest.mark.slow)


def typical(op):
    """The first case, as a function of its floating-point arrays, and those arrays."""
    case = op.cases.checks[0]
    fn, floats = of_floats(case.bind(op.fn), case.arrays())
    return fn, list(floats.values())


def differentiated(op, fn):
    return with_gradients(fn) if op.cases.checks[0].grad else fn


def assert_same(got, expected):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert compare("the result", ours, theirs, is_gradient=True).worst <= 1


@pytest.mark.parametrize(("op", "case"), list(sampled_cases()))
def test_values_and_gradients_match_the_reference(op, case, native):
    assert check_case(op, case).comparisons


@every_operator
def test_grid_runner_gives_the_right_values(op):
    with zoo.config(target="runner"):
        assert check_case(op, op.cases.checks[0].using(grad=False)).comparisons


@every_operator
def test_declaration_is_complete(op):
    checks = op.cases.checks
    assert getattr(zoo, op.name) is op.fn and op.name in zoo.__all__
    assert len({case.name for case in checks}) == len(checks) >= 20
    assert {case.dtype for case in checks} == set(FLOAT_TYPES)
    assert "$$" in op.fn.__doc__ and ">>>" in op.fn.__doc__


@every_operator
def test_results_keep_the_input_type(op):
    case = op.cases.checks[0].using(dtype="bfloat16")
    result = jax.tree.leaves(jax.eval_shape(case.bind(op.fn), *case.shapes()))[0]
    assert result.dtype == (jnp.int8 if op.name == "quantize" else jnp.bfloat16)


@pytest.mark.slow
@every_operator
def test_tpu_interpreter_finds_no_race_and_no_access_out_of_bounds(op, simulator):
    with zoo.config(target="tpu-interpret"):
        assert check_case(op, op.cases.checks[0]).comparisons


def cases_for_triton():
    """Its interpreter is slow, so this is each operator's first case, and a smaller share of the rest."""
    for number, op in enumerate(operators()):
        first, *others = op.cases.checks
        share = rotation.sample(others, number + 4)
        for case in [first, *(share if rotation.STRIDE == 1 else share[rotation.OFFSET % 2 :: 2])]:
            yield pytest.param(op, case, id=f"{op.name}-{case.name}")


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize(("op", "case"), list(cases_for_triton()))
def test_the_triton_source_gives_the_right_values(op, case):
    with zoo.config(target="gpu-interpret"):
        assert check_case(op, case).comparisons


@pytest.mark.slow
@every_operator
def test_lowers_for_a_tpu(op):
    assert "custom_call" in lower(op, op.cases.benchmarks[0], CHIPS["v5e"]).as_text()


@every_operator
def test_arithmetic_stays_in_kernels(op):
    def outside_kernels(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            if equation.primitive.name != "pallas_call":
                for inner in subjaxprs(jaxpr.replace(eqns=[equation])):
                    yield from outside_kernels(inner)

    fn, arrays = typical(op)
    with override(pinned=emulated("cpu")):
        names = set(outside_kernels(jax.make_jaxpr(differentiated(op, fn))(*arrays).jaxpr))
    assert "pallas_call" in names
    assert not {name for name in names if name.startswith(("dot_general", "conv_general", "reduce_window"))}


@pytest.mark.slow
@every_operator
def test_composes_with_jax(op, native):
    """One program puts the operator under vmap, scan, checkpoint, shard_map and grad, in 64-bit mode."""
    fn, (first, *shared) = typical(op)
    stacked = jnp.stack([first * scale for scale in (1, 0.5, 2, 0.25)]).reshape(2, 1, 2, *first.shape)
    mesh = Mesh(np.array(jax.devices()[:2]), ("devices",))

    def transformed(stacked, *shared):
        def on_device(block, *shared):
            body = jax.checkpoint(jax.vmap(lambda x: fn(x, *shared)))
            return jax.tree.map(lambda y: y[None], jax.lax.map(body, block[0]))

        split, whole = PartitionSpec("devices"), PartitionSpec()
        in_specs = (split, *[whole] * len(shared))
        # JAX cannot check the types of a collective whose axis belongs to a vmap. test_collective.py does.
        check = not op.cases.checks[0].devices
        mapped = jax.shard_map(on_device, mesh=mesh, in_specs=in_specs, out_specs=split, check_vma=check)
        return mapped(stacked, *shared)

    def plain(stacked, *shared):
        results = jax.lax.map(lambda x: fn(x, *shared), stacked.reshape(4, *first.shape))
        return jax.tree.map(lambda y: y.reshape(2, 1, 2, *y.shape[1:]), results)

    with emulated("cpu").pinned():
        expected = jax.jit(differentiated(op, plain))(stacked, *shared)
    with jax.enable_x64(True):
        assert_same(jax.jit(differentiated(op, transformed))(stacked, *shared), expected)


@pytest.mark.slow
@every_operator
def test_takes_numpy_arrays_eagerly(op):
    case = op.cases.checks[0]
    arrays = jax.device_get(case.arrays())
    assert_same(case.bind(op.fn)(*arrays), jax.jit(case.bind(op.reference))(*arrays))
