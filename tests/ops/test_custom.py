"""The public templates, which turn a user's function into an operator."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from zoo.core.cases import Case, normal
from zoo.tools.compiling.compile import compile_all, plan_call


def random(*shapes, dtype="float32"):
    return Case("", *(normal(*shape) for shape in shapes)).using(dtype=dtype).arrays()


def gated(x, gate):
    return x * jax.nn.sigmoid(gate), x - gate


def scaled(row, x, weight):
    x = x - row.mean(x)
    return weight * x / (row.max(x) - row.min(x) + 1)


def scaled_reference(x, weight):
    x = x - x.mean(-1, keepdims=True)
    return weight * x / (x.max(-1, keepdims=True) - x.min(-1, keepdims=True) + 1)


def dense_silu(product, bias):
    return jax.nn.silu(product + bias)


@pytest.mark.parametrize("shapes", [[(11, 19), (11, 19)], [(3, 1, 9), (5, 1)], [(), (0, 3)]])
def test_elementwise(shapes):
    with zoo.config(max_tile=4):
        assert zoo.check(zoo.elementwise(gated), gated, *random(*shapes), grad=True).comparisons


def test_elementwise_takes_boolean_arrays():
    def choose(x, keep):
        return jnp.where(keep, x, 0)

    assert zoo.check(
        zoo.elementwise(choose), choose, *random((3, 5)), np.arange(5) > 2, grad=True
    ).comparisons


@pytest.mark.slow
@pytest.mark.parametrize("max_tile", [None, 8])
def test_rowwise_with_short_and_long_rows(max_tile):
    with zoo.config(max_tile=max_tile):
        assert zoo.check(
            zoo.rowwise(scaled), scaled_reference, *random((2, 5, 19), (19,)), grad=True
        ).comparisons


@pytest.mark.slow
@pytest.mark.parametrize("max_tile", [None, 8])
def test_rowwise_with_one_value_for_each_row(max_tile):
    length = zoo.rowwise(lambda row, x: jnp.sqrt(row.sum(x * x)))
    with zoo.config(max_tile=max_tile):
        report = zoo.check(
            length, lambda x: jnp.linalg.norm(x, axis=-1, keepdims=True), *random((5, 19)), grad=True
        )
    assert report.comparisons[0].got.shape == (5, 1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gemm_fuses_bias_and_activation_into_one_launch(dtype):
    fused, arrays = zoo.gemm(dense_silu), random((2, 11, 19), (19, 13), (13,), dtype=dtype)
    with zoo.config(max_tile=8):
        zoo.check(fused, lambda a, b, bias: dense_silu(a @ b, bias), *arrays, grad=True)
    assert [launch.name for launch in zoo.explain(fused, *arrays).launches] == ["dense_silu"]


@pytest.mark.parametrize("max_tile", [None, 8])
def test_rowwise_differentiates_around_a_reduction_that_has_no_gradient(max_tile):
    def masked_mean(row, x, keep):
        return row.sum(jnp.where(keep, x, 0)) / row.sum(keep) + row.max(jax.lax.stop_gradient(x))

    def reference(x, keep):
        return x.mean(-1, keepdims=True, where=keep) + jax.lax.stop_gradient(x.max(-1, keepdims=True))

    with zoo.config(max_tile=max_tile):
        report = zoo.check(
            zoo.rowwise(masked_mean), reference, *random((3, 19)), np.arange(19) > 4, grad=True
        )
    assert report.comparisons


@pytest.mark.slow
@pytest.mark.parametrize("max_tile", [None, 8])
@pytest.mark.parametrize(
    "target", ["native", "runner", pytest.param("gpu-interpret", marks=pytest.mark.triton)]
)
def test_the_gradient_of_an_extreme_finds_it_beside_a_mask_and_despite_rounding(target, max_tile):
    (x,), keep = random((40, 19)), np.arange(19) > 4
    masked = zoo.rowwise(lambda row, x, keep: row.max(jnp.where(keep, x, -1e9)))
    centred = zoo.rowwise(lambda row, x: row.min(x * 1.1 - row.mean(x) * 1.1))
    with zoo.config(target=target, max_tile=max_tile):
        got = jax.grad(lambda x: masked(x, keep).sum())(x), jax.grad(lambda x: centred(x).sum())(x)
    np.testing.assert_array_equal(got[0], np.eye(19)[np.where(keep, x, -1e9).argmax(1)])
    np.testing.assert_allclose(got[1], 1.1 * (np.eye(19)[x.argmin(1)] - 1 / 19), atol=1e-6)


def adamw(p, g, m, v, lr, step, *, b1=0.9, b2=0.999, eps=1e-8, decay=0.01):
    m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    return p - lr * (m / (1 - b1**step) / (jnp.sqrt(v / (1 - b2**step)) + eps) + decay * p), m, v


def test_adamw_keeps_float32_moments_beside_bfloat16_weights():
    update = zoo.elementwise(adamw, out_dtypes=(None, jnp.float32, jnp.float32))
    p, g, m, v = jnp.ones(9, jnp.bfloat16), jnp.zeros(9, jnp.bfloat16), jnp.ones(9), jnp.ones(9)
    for step in range(1, 201):
        p, m, v = update(p, g, m, v, 1e-3, step)
    assert [x.dtype for x in (p, m, v)] == [jnp.bfloat16, jnp.float32, jnp.float32]
    np.testing.assert_allclose(v, 0.999**200, rtol=1e-5)  # 0.8186


def test_a_number_by_position_is_data_and_a_keyword_is_an_option():
    traced = []

    @zoo.elementwise
    def powers(x, scale, *, times, how="add"):
        traced.append(times)
        for _ in range(times):
            x = x + scale if how == "add" else x * scale
        return x

    x = jnp.ones(3, jnp.bfloat16)
    np.testing.assert_array_equal(powers(x, 0.5, times=2), 2 * x, strict=True)
    count = len(traced)
    np.testing.assert_array_equal(powers(x, np.float64(1.5), times=2), 4 * x, strict=True)
    assert len(traced) == count
    np.testing.assert_array_equal(powers(x, 2, times=3, how="multiply"), 8 * x, strict=True)
    np.testing.assert_array_equal(powers(2.0, x, times=1), 3 * x, strict=True)
    with pytest.raises(TypeError, match="pass an option by keyword"):
        zoo.elementwise(lambda x, flip: -x if flip else x)(x, True)


@pytest.mark.parametrize("template", ["elementwise", "rowwise", "gemm"])
def test_each_template_takes_numbers_options_and_arrays_by_keyword(template):
    def fn(x, shift, *, gains, power):
        return gains[0] * (x + shift) ** power + gains[1], x > 0

    body = (lambda row, *args, **options: fn(*args, **options)) if template == "rowwise" else fn
    op = getattr(zoo, template)(out_dtypes=("float32", bool))(body)
    first = (lambda x: (x, np.eye(11, dtype=np.float32))) if template == "gemm" else lambda x: (x,)
    with zoo.config(max_tile=8):
        report = zoo.check(
            lambda x, gain: op(*first(x), 1, gains=(gain, 0.5), power=2),
            lambda x, gain: fn(x, 1, gains=(gain, 0.5), power=2),
            *random((9, 11), (11,)),
            grad=True,
        )
    assert [c.got.dtype for c in report.comparisons] == [np.float32, bool, np.float32, np.float32]


def quantize_rows(row, x, *, bits=8):
    scale = row.max(jnp.abs(x)) / (2 ** (bits - 1) - 1)
    return jnp.round(x / scale).astype(jnp.int8), scale


def quantize_rows_reference(x):
    scale = jnp.abs(x).max(-1, keepdims=True) / 7
    return jnp.round(x / scale).astype(jnp.int8), scale


def with_sign(product, bias):
    return {"y": jax.nn.silu(product + bias), "sign": jnp.sign(product + bias).astype(jnp.int8)}


QUANTIZE = zoo.rowwise(quantize_rows, out_dtypes=(jnp.int8, jnp.float32))
WITH_SIGN = zoo.gemm(with_sign, out_dtypes={"y": None, "sign": jnp.int8})


@pytest.mark.slow
@pytest.mark.parametrize("max_tile", [None, 8])
@pytest.mark.parametrize(
    "target", ["native", "runner", "tpu-interpret", pytest.param("gpu-interpret", marks=pytest.mark.triton)]
)
def test_several_outputs_of_several_types(target, max_tile, simulator):
    with zoo.config(target=target, max_tile=max_tile):
        rows = zoo.check(lambda x: QUANTIZE(x, bits=4), quantize_rows_reference, *random((5, 19)), grad=True)
        arrays = random((9, 19), (19, 11), (11,))
        product = zoo.check(WITH_SIGN, lambda a, b, bias: with_sign(a @ b, bias), *arrays, grad=True)
    for report in (rows, product):
        assert [c.got.dtype for c in report.comparisons[:2]] == [np.int8, np.float32]


def test_several_outputs_are_one_launch():
    assert len(zoo.explain(QUANTIZE, *random((64, 300))).launches) == 1
    assert len(zoo.explain(WITH_SIGN, *random((64, 30), (30, 50), (50,))).launches) == 1


def test_a_product_that_is_split_along_k_gives_several_outputs():
    arrays = [0.1 * x for x in random((2, 2**16), (2**16, 16), (16,))]
    assert len(zoo.explain(WITH_SIGN, *arrays).launches) > 1
    assert zoo.check(WITH_SIGN, lambda a, b, bias: with_sign(a @ b, bias), *arrays).comparisons


def test_an_operator_with_no_floating_point_output_has_no_gradient():
    x = jnp.array([[1.5, -2.0]])
    for op in (zoo.elementwise(jnp.sign), zoo.rowwise(lambda row, x: jnp.sign(x))):
        gradient = jax.grad(lambda x, op=op: (op(x, out_dtypes=jnp.int32) * x).sum())(x)
        np.testing.assert_array_equal(gradient, [[1, -1]])


def test_with_out_dtypes_the_first_array_may_hold_integers():
    codes, dequantize = np.array([-3, 100], np.int8), zoo.elementwise(jnp.multiply)
    np.testing.assert_array_equal(dequantize(codes, 0.5, out_dtypes=jnp.float32), [-1.5, 50])
    with pytest.raises(TypeError, match="argument 0 must be float32"):
        dequantize(codes, 0.5)


NARROW, WIDE = jnp.ones((2, 2), jnp.bfloat16), jnp.ones((2, 2))


@pytest.mark.parametrize(
    ("op", "args", "named"),
    [
        (
            zoo.elementwise(adamw),
            (NARROW, NARROW, WIDE, WIDE, 0.1, 1),
            r"adamw .*result 2 \(float32\) to bfloat16",
        ),
        (zoo.elementwise(jnp.add), (NARROW, WIDE.astype(jnp.float16)), "result 0"),
        (zoo.elementwise(lambda x: x.astype(jnp.int8)), (WIDE,), r"result 0 \(int8\) to float32"),
        (zoo.rowwise(quantize_rows), (WIDE,), r"converts result 0 \(int8\) to float32"),
        (zoo.gemm(dense_silu), (NARROW, NARROW, WIDE), "out_dtypes="),
    ],
)
def test_without_out_dtypes_a_result_has_the_first_type_and_a_loss_gets_a_warning(op, args, named):
    with pytest.warns(UserWarning, match=named) as caught:
        assert {y.dtype for y in jax.tree.leaves(op(*args))} == {args[0].dtype}
    assert [warning.filename for warning in caught] == [__file__]


def test_arrays_by_keyword_keep_their_order_and_gemm_takes_its_matrices_so():
    assert zoo.elementwise(lambda x, a: x + a)(x=WIDE, a=NARROW).dtype == jnp.float32
    product = zoo.gemm(lambda product, b=0: product + b)
    assert product(a=WIDE, b=WIDE)[0, 0] == product(WIDE, b=WIDE)[0, 0] == 2
    assert product(WIDE, WIDE, b=1)[0, 0] == 3


def test_no_warning_where_nothing_is_lost_or_the_user_has_chosen():
    add = zoo.elementwise(jnp.add)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert add(WIDE, NARROW).dtype == jnp.float32
        for other in (NARROW, 0.5, jnp.float32(0.5), np.ones(2, np.int32)):
            assert add(NARROW, other).dtype == jax.jit(add)(NARROW, other).dtype == jnp.bfloat16
        assert add(NARROW, WIDE, out_dtypes=jnp.bfloat16).dtype == jnp.bfloat16
        assert zoo.elementwise(lambda x, y: (x + y).astype(jnp.bfloat16))(NARROW, WIDE).dtype == jnp.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["v5e", "h100"])
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (zoo.elementwise(gated), [(1000, 700), (700,)]),
        (zoo.rowwise(scaled), [(1000, 700), (700,)]),
        (zoo.gemm(dense_silu), [(1000, 700), (700, 900), (900,)]),
        (lambda *arrays: zoo.elementwise(adamw)(*arrays, 1e-3, 7.0), [(1000, 700)] * 4),
        (QUANTIZE, [(1000, 700)]),
        (WITH_SIGN, [(1000, 700), (700, 900), (900,)]),
    ],
    ids=["elementwise", "rowwise", "gemm", "numbers", "two outputs of rows", "two outputs of a product"],
)
def test_lowers_for_accelerators(fn, shapes, chip):
    case = Case("", *(normal(*shape) for shape in shapes))
    (build,) = compile_all(plan_call(fn, case, [chip]), {})
    assert build.error is None


def test_bad_types_and_values_are_refused():
    with pytest.raises(ValueError, match=r"one for each result of gated, as in \('float32', 'float32'\)"):
        zoo.elementwise(gated, out_dtypes=[jnp.float32])(WIDE, WIDE)
    with pytest.raises(ValueError, match="one for each result of with_sign"):
        WITH_SIGN(WIDE, WIDE, 1, out_dtypes=(jnp.float32, jnp.int8))
    with pytest.raises(ValueError, match=r"out_dtypes must be one of .*'complex64'"):
        zoo.elementwise(gated)(WIDE, WIDE, out_dtypes=jnp.complex64)
    with pytest.raises(TypeError, match="argument 1 must be a JAX or NumPy array or a number, but got list"):
        zoo.elementwise(gated)(WIDE, [1.0, 2.0])
    with pytest.raises(ValueError, match="argument 1 must fit in int32"):
        zoo.elementwise(gated)(WIDE, 2**31)
    with pytest.raises(TypeError, match="at least one array"):
        zoo.elementwise(gated)(1.0, 2.0)
    with pytest.raises(TypeError, match="two matrices"):
        WITH_SIGN(WIDE)


def test_bad_functions_and_arguments_are_refused():
    x = jnp.ones((3, 4))
    with pytest.raises(ValueError, match="must not slice or reduce"):
        zoo.elementwise(lambda x: x.sum(-1))(x)
    with pytest.raises(ValueError, match="must not slice or reduce"):
        zoo.elementwise(lambda x: x - x.max())(x)
    with pytest.raises(ValueError, match="must not slice or reduce"):
        zoo.rowwise(lambda row, x: x / x.sum(-1, keepdims=True))(x)
    with pytest.raises(ValueError, match="must broadcast"):
        zoo.elementwise(gated)(x, jnp.ones(3))
    with pytest.raises(ValueError, match="extra 0 must broadcast"):
        zoo.gemm(dense_silu)(x, x.T, jnp.ones(4))


def test_an_operator_belongs_to_the_module_of_its_function():
    """The registry tells two plug-ins with one name apart by this."""
    assert zoo.elementwise(lambda x: x).__module__ == __name__
