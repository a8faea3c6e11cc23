"""The collective operators on a real mesh. The registry's cases run them under `vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.core import Literal
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import zoo
from zoo.backends.kernel import equations
from zoo.core.cases import DEVICE_AXIS
from zoo.core.registry import find
from zoo.core.target import emulated
from zoo.tools.check import with_gradients
from zoo.tools.tolerance import compare


@pytest.fixture(autouse=True)
def _small_tiles_for_one_target():
    with zoo.config(max_tile=8), emulated("cpu").pinned():
        yield


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape), jnp.float32) for shape in shapes]


def spread(fn, devices, in_specs, out_specs, check_vma=True):
    mesh = Mesh(np.array(jax.devices()[:devices]), ("i",))
    return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_vma)


def assert_same_with_gradients(fn, plain, arrays):
    got, expected = (jax.tree.leaves(jax.jit(with_gradients(f))(*arrays)) for f in (fn, plain))
    for n, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        assert compare("the result", ours, theirs, is_gradient=True).worst <= 1, f"array {n}"


PRODUCTS = {
    "all_gather_matmul": ((P(None, "i"), P(None, "i")), P(None, None, "i")),
    "matmul_reduce_scatter": ((P(None, None, "i"), P("i")), P(None, "i")),
    "matmul_all_reduce": ((P(None, None, "i"), P("i")), P()),
}
SEQUENCE = P(None, None, "i")
SIZES = np.array(
    [[3, 0, 1, 0, 0, 2, 4, 0], [0] * 7 + [10], [1, 1, 2, 1, 1, 2, 1, 1], [5, 0, 0, 0, 2, 0, 0, 0]]
)

meshes = pytest.mark.parametrize(("devices", "check_vma"), [(2, True), (4, True), (4, False)])


def product(name, devices, check_vma=True):
    return spread(functools.partial(getattr(zoo, name), axis_name="i"), devices, *PRODUCTS[name], check_vma)


def attention(devices, check_vma=True, **options):
    fn = functools.partial(zoo.ring_attention, axis_name="i", **options)
    return spread(fn, devices, SEQUENCE, SEQUENCE, check_vma)


def experts(devices, check_vma=True):
    def on_device(x, w, sizes):
        return zoo.all_to_all_ragged_dot(x, w, sizes[0], "i")

    return spread(on_device, devices, P("i"), P("i"), check_vma)


@meshes
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_equal_one_device(name, devices, check_vma):
    assert_same_with_gradients(product(name, devices, check_vma), jnp.matmul, normal((2, 20, 36), (36, 12)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "check_vma", "is_causal"), [(2, True, False), (4, True, True), (4, False, True)]
)
def test_ring_attention_equals_one_device(devices, check_vma, is_causal):
    def plain(*qkv):
        return jax.nn.dot_product_attention(*(x.swapaxes(1, 2) for x in qkv), is_causal=is_causal).swapaxes(
            1, 2
        )

    ring = attention(devices, check_vma, is_causal=is_causal, enable_gqa=True)
    assert_same_with_gradients(ring, plain, normal((2, 4, 36, 5), (2, 2, 36, 5), (2, 2, 36, 5)))


@pytest.mark.slow
@meshes
def test_experts_equal_one_device(devices, check_vma):
    sizes = jnp.asarray(SIZES[:devices])

    def plain(x, w):
        parts = zip(jnp.split(x, devices), sizes, strict=True)
        return jnp.concatenate([jax.lax.ragged_dot(rows, w, counts) for rows, counts in parts])

    arrays = normal((10 * devices, 5), (8, 5, 3))
    assert_same_with_gradients(lambda x, w: experts(devices, check_vma)(x, w, sizes), plain, arrays)


@pytest.mark.slow
def test_empty_experts_get_a_gradient_of_zero():
    sizes = jnp.array([[1, 0, 3, 0], [2, 0, 2, 0]])
    gradient = jax.jit(jax.grad(lambda w: experts(2)(jnp.ones((8, 1)), w, sizes).sum()))(jnp.ones((4, 1, 1)))
    assert gradient.ravel().tolist() == [3, 0, 5, 0]


@pytest.mark.slow
def test_a_model_on_a_mesh_with_two_axes_under_scan_and_checkpoint_in_64_bit_mode():
    """The weights are shared along "data", so their gradients must be summed along it."""

    def layers(up, down, x, ups, downs):
        layer = jax.checkpoint(lambda x, w: (down(jnp.tanh(up(x, w[0])), w[1]), None))
        return jax.lax.scan(layer, x, (ups, downs))[0]

    up, down = (
        functools.partial(fn, axis_name="model") for fn in (zoo.all_gather_matmul, zoo.matmul_reduce_scatter)
    )
    sharded = jax.shard_map(
        functools.partial(layers, up, down),
        mesh=jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2),
        in_specs=(P("data", "model"), P(None, None, "model"), P(None, "model")),
        out_specs=P("data", "model"),
    )
    arrays = [x / 3 for x in normal((4, 6, 5), (2, 5, 10), (2, 10, 5))]
    with jax.enable_x64(True):
        assert_same_with_gradients(sharded, functools.partial(layers, jnp.matmul, jnp.matmul), arrays)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PRODUCTS, "ring_attention", "all_to_all_ragged_dot"])
def test_composes_with_vmap_and_checkpoint_inside_shard_map_in_64_bit_mode(name):
    """The first array is mapped. The others are shared by the batch and by the devices."""
    op = find(name)
    case = op.cases.checks[0]
    first, *others = case.arrays()
    floats, integers = (
        [x[0] for x in others if (x.dtype == first.dtype) == wanted] for wanted in (True, False)
    )

    def transformed(fn):
        def on_device(stack, *shared):
            one = jax.checkpoint(lambda x: case.fill(fn)(x, *shared, *integers))
            return jax.vmap(one)(stack[0])[None]

        mesh = Mesh(np.array(jax.devices()[: case.devices]), (DEVICE_AXIS,))
        in_specs = (P(DEVICE_AXIS), *[P()] * len(floats))
        return jax.shard_map(on_device, mesh=mesh, in_specs=in_specs, out_specs=P(DEVICE_AXIS))

    arrays = [jnp.stack([first, first / 2], axis=1), *floats]
    with jax.enable_x64(True):
        assert_same_with_gradients(transformed(op.fn), transformed(op.reference), arrays)


@pytest.mark.parametrize("name", ["matmul_reduce_scatter", "matmul_all_reduce"])
def test_partial_sums_travel_in_float32(name):
    """In bfloat16, 256 + 1 is 256. Whichever device the sum starts from, the ones must survive."""
    x, w = jnp.ones((1, 4, 4), jnp.bfloat16), jnp.array([[256], [1], [-256], [1]], jnp.bfloat16)
    assert jax.jit(product(name, 4))(x, w).ravel().tolist() == [2, 2, 2, 2]


def test_gradient_of_a_shared_sum_needs_no_communication():
    x, w = normal((1, 4, 4), (4, 4))
    out, pull_back = jax.vjp(jax.jit(product("matmul_all_reduce", 4)), x, w)
    names = {e.primitive.name for e in equations(jax.make_jaxpr(pull_back)(out).jaxpr)}
    assert "pallas_call" in names and not {
        n for n in names if n.startswith(("ppermute", "psum", "all_gather"))
    }


def loop_bodies(jaxpr):
    bodies = [e.params["jaxpr"].jaxpr for e in equations(jaxpr) if e.primitive.name == "scan"]
    return [body for body in bodies if any(e.primitive.name == "ppermute" for e in body.eqns)]


def multiplies(equation, body):
    return any(e.primitive.name == "dot_general" for e in equations(body.replace(eqns=[equation])))


@pytest.mark.parametrize("name", [*PRODUCTS, "ring_attention"])
def test_in_each_step_transfers_and_products_do_not_wait_for_each_other(name):
    if name == "ring_attention":
        fn, arrays = attention(4), normal(*[(1, 1, 8, 4)] * 3)
    else:
        fn, arrays = product(name, 4), normal((1, 8, 8), (8, 8))
    bodies = loop_bodies(jax.make_jaxpr(with_gradients(fn))(*arrays).jaxpr)
    assert bodies
    for body in bodies:
        waits_for, seen = {}, set()
        for equation in body.eqns:
            inputs = [v for v in equation.invars if not isinstance(v, Literal)]
            before = set().union(*(waits_for.get(v, ()) for v in inputs))
            if equation.primitive.name == "ppermute":
                before.add("transfer")
            elif multiplies(equation, body):
                before.add("product")
            else:
                waits_for |= dict.fromkeys(equation.outvars, before)
                continue
            assert len(before) == 1
            waits_for |= dict.fromkeys(equation.outvars, before)
            seen |= before
        assert seen == {"transfer", "product"}


@pytest.mark.slow
def test_ring_attention_memory_follows_the_local_length_in_the_backward_pass():
    def temporary_bytes(devices):
        qkv = [jax.ShapeDtypeStruct((1, 1, 2048 * devices, 64), jnp.float32)] * 3
        gradients = jax.grad(lambda *qkv: attention(devices, is_causal=True)(*qkv).sum(), (0, 1, 2))
        with zoo.config(max_tile=128):
            return jax.jit(gradients).lower(*qkv).compile().memory_analysis().temp_size_in_bytes

    # Keeping the keys and values of one more device would add this much.
    assert temporary_bytes(4) - temporary_bytes(3) < 2 * 2048 * 64 * 4 / 8


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=6)
@given(
    name=st.sampled_from(list(PRODUCTS)),
    devices=st.sampled_from([2, 3, 4]),
    sizes=st.tuples(*[st.integers(1, 11)] * 3),
)
def test_products_of_any_shape(name, devices, sizes):
    m, k, n = (devices * size for size in sizes)
    assert_same_with_gradients(product(name, devices), jnp.matmul, normal((1, m, k), (k, n)))


def ones(*shape, dtype=jnp.float32):
    return jnp.ones(shape, dtype)


@pytest.mark.parametrize(
    ("name", "arrays", "options", "error", "message"),
    [
        ("all_gather_matmul", [ones(2, 3), ones(4, 2)], {}, ValueError, r"shapes \(2, 3\) and \(4, 2\)"),
        ("all_gather_matmul", [ones(3), ones(3, 2)], {}, ValueError, r"must be \[..., m, k\]"),
        (
            "all_gather_matmul",
            [ones(2, 3), ones(3, 2)],
            {"axis_name": "j"},
            ValueError,
            "shard_map, but got 'j'",
        ),
        ("all_gather_matmul", [ones(2, 3), ones(3, 2)], {"axis_name": ("i",)}, TypeError, "one mesh axis"),
        ("matmul_reduce_scatter", [ones(3, 3), ones(3, 2)], {}, ValueError, "2 devices .* but it has 3"),
        ("matmul_all_reduce", [ones(2, 3), ones(3, 2, dtype=jnp.float16)], {}, TypeError, "the same type"),
        ("ring_attention", [ones(1, 2, 3), *[ones(1, 4, 3)] * 2], {}, ValueError, "one length"),
        ("ring_attention", [ones(4, 2, 3), *[ones(2, 2, 3)] * 2], {}, ValueError, "enable_gqa=True"),
        ("ring_attention", [ones(3, 2, 3), *[ones(2, 2, 3)] * 2], {}, ValueError, "must divide"),
        (
            "ring_attention",
            [ones(1, 2, 3)] * 3,
            {"segment_ids": ones(4, dtype=int)},
            ValueError,
            "segment_ids",
        ),
        (
            "all_to_all_ragged_dot",
            [ones(4, 3), ones(2, 3, 1), ones(2, dtype=int)],
            {},
            ValueError,
            "for all 4",
        ),
        (
            "all_to_all_ragged_dot",
            [ones(4, 3), ones(2, 1, 3), ones(4, dtype=int)],
            {},
            ValueError,
            "swapaxes",
        ),
    ],
)
def test_bad_arguments(name, arrays, options, error, message):
    fn = functools.partial(getattr(zoo, name), **{"axis_name": "i"} | options)
    with pytest.raises(error, match=message):
        jax.eval_shape(spread(fn, 2, P(), P("i")), *arrays)
