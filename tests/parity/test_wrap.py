"""`zoo.torch.wrap`: values, gradients, and who may touch which memory."""

import doctest
import gc
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import zoo
import zoo.torch
from zoo.core.registry import operators
from zoo.torch import wrap
from zoo.torch.memory import to_array


def normal(*shape, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape)), **options)


def outcome(fn, *tensors):
    """The result, and the gradients for an uneven cotangent."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    y = fn(*leaves)
    seed = torch.arange(y.numel()).cos().reshape(y.shape).to(y.dtype)
    return y, torch.autograd.grad(y, leaves, seed)


def double_kernel(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]


def double(x):
    return zoo.pallas_call(double_kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2), (torch.float16, 4e-3)]
)
def test_an_operator_gives_pytorchs_values_and_gradients(dtype, tolerance):
    tensors = [normal(*shape, dtype=dtype) for shape in [(2, 5, 7), (3, 7), (3,)]]
    assert_close(
        outcome(wrap(zoo.linear), *tensors), outcome(F.linear, *tensors), rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x[::2, 1:],
        lambda x: x[:1].expand(3, 6),
        lambda x: x.flatten()[1:],  # not aligned
        lambda x: x.flatten().unfold(0, 4, 1),  # overlaps itself
        lambda x: x[1, 2],
        lambda x: x[:0],
        torch._neg_view,
    ],
)
def test_any_view_works_like_its_copy(view, dtype):
    x, square = normal(4, 6, dtype=dtype), wrap(lambda x: x * x)
    assert_close(outcome(lambda x: square(view(x)), x), outcome(lambda x: view(x).square(), x))


def test_parameters_train():
    ours, theirs = (torch.nn.Parameter(normal(3, 4)) for _ in range(2))
    for weight, linear in [(ours, wrap(zoo.linear)), (theirs, F.linear)]:
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            linear(normal(5, 4), weight).square().mean().backward()
            optimizer.step()
    assert not torch.equal(ours, normal(3, 4))
    assert_close(ours, theirs)


def test_arguments_and_results_may_be_nested_and_of_any_kind():
    def fn(params, x, *, power, dtype):
        y = (x * params["scales"][0] + params["shift"]) ** power
        return {"y": y.astype(dtype), "unused": jnp.exp(x), "best": y.argmax(), "signs": (y > 1, None)}

    x, scale = normal(5).requires_grad_(), torch.tensor(2.0, requires_grad=True)
    got = wrap(fn)({"scales": [scale], "shift": np.float32([1])}, x, power=2, dtype=torch.float16)
    want = (x * scale + 1) ** 2
    assert_close([got["y"], got["best"], got["signs"]], [want.half(), want.argmax(), (want > 1, None)])
    assert_close(*(torch.autograd.grad(y.sum(), [x, scale]) for y in (got["y"], want)))


def test_several_outputs_and_one_tensor_given_twice():
    x = normal(3, 9)
    assert_close(wrap(zoo.topk)(x, 2), tuple(x.topk(2)))
    both = wrap(lambda a, b: (a * b, jnp.sin(a)))
    assert_close(outcome(lambda x: sum(both(x, x)), x), outcome(lambda x: x * x + x.sin(), x))


def test_integers_keep_their_type():
    for dtype in (torch.int64, torch.int32, torch.int16, torch.uint8):
        assert_close(wrap(lambda n: n + 1)(torch.arange(3, dtype=dtype)), torch.arange(1, 4, dtype=dtype))
    ids = torch.tensor([2, 0, 2])
    lookups = [lambda w, f=f: f(ids, w) for f in (wrap(zoo.embedding), F.embedding)]
    assert_close(*(outcome(lookup, normal(4, 3)) for lookup in lookups))


def test_a_random_key_is_an_argument_like_another():
    x = torch.ones(64, requires_grad=True)
    y = wrap(zoo.dropout)(x, key=jax.random.key(0))
    y.sum().backward()
    assert set(y.tolist()) == {0, 2} and torch.equal(x.grad, y)


def test_float64_needs_jaxs_64_bit_mode():
    x = normal(3, dtype=torch.float64).requires_grad_()
    with pytest.raises(TypeError, match=r"round torch\.float64"):
        wrap(jnp.sin)(x)
    with jax.enable_x64():
        assert torch.autograd.gradcheck(wrap(jnp.sin), x)
        y = wrap(jnp.sin)(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos())


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (lambda: [torch.tensor([2**40])], "over 32 bits"),
        (lambda: [torch.eye(3).to_sparse()], "must be dense"),
        (lambda: [torch.ones(3, device="meta")], "on meta"),
        (lambda: [torch.ones(3), torch.ones(3, device="meta")], "one device"),
    ],
)
def test_what_jax_cannot_take_is_refused(tensors, message):
    with pytest.raises(ValueError, match=message):
        wrap(lambda *xs: sum(xs))(*tensors())


def test_a_plain_tensor_is_read_in_place():
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.ones(1024, dtype=dtype)
        assert jax.device_put(to_array(x)).unsafe_buffer_pointer() == x.data_ptr()
        assert x.untyped_storage().resizable()  # which `x.numpy()` would end


def test_each_result_has_memory_of_its_own():
    constant, given = jnp.ones(16), jnp.ones(16)
    fn, x = wrap(lambda x, a: (x, x.reshape(4, 4), a, constant, *[x + 0] * 2)), torch.ones(16)
    for n, y in enumerate(results := fn(x, given)):
        y.add_(n + 1)
    assert [y.mean() for y in results] == [2, 3, 4, 5, 6, 7]
    assert all((y == 1).all() for y in (x, constant, given, *fn(x, given)))


def test_an_argument_may_change_as_soon_as_the_call_returns():
    x = torch.ones(512, 512)
    y = wrap(lambda x: jax.lax.fori_loop(0, 20, lambda _, y: y @ x / 512, x) + x)(x)
    x.zero_()
    assert (y == 2).all()


def test_a_result_may_change_before_the_backward_pass():
    x = normal(8).requires_grad_()
    wrap(jnp.exp)(x).mul_(3).sum().backward()  # the gradient of exp is its result
    assert_close(x.grad, 3 * x.exp())


def test_an_argument_that_the_backward_pass_reads_may_not_change():
    x, weight = normal(2, 3, 4), normal(5, 4).requires_grad_()
    y = wrap(zoo.linear)(x, weight)
    assert [t.data_ptr() for t in y.grad_fn.saved_tensors if t.numel()] == [x.data_ptr()]  # and is no copy
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_numpy_argument_may_change_before_the_backward_pass():
    x, scale = torch.ones(16, requires_grad=True), np.full(16, 3, np.float32)
    y = wrap(jnp.multiply)(x, scale)
    scale[:] = 0
    y.sum().backward()
    assert (x.grad == 3).all()


def test_residuals_are_freed_as_pytorchs_are():
    x = normal(8).requires_grad_()
    hidden = x * 2
    y, alive = wrap(jnp.square)(hidden).sum(), weakref.ref(hidden)
    del hidden
    y.backward(retain_graph=True)
    y.backward()
    gc.collect()
    assert alive() is None
    assert_close(x.grad, 16 * x.detach())


def test_checkpointing():
    gelu, x = wrap(zoo.gelu), normal(3, 4)
    again = outcome(lambda x: torch.utils.checkpoint.checkpoint(gelu, x * 2, use_reentrant=False), x)
    assert_close(again, outcome(lambda x: F.gelu(x * 2), x))


@pytest.mark.parametrize("fn", [zoo.tanh, jnp.exp])
def test_a_second_derivative_is_refused_by_name(fn):
    x = normal(4).requires_grad_()
    (slope,) = torch.autograd.grad(wrap(fn)(x).sum(), x, create_graph=True)
    penalised = slope.square().sum() + x.sum()  # a wrong gradient could hide behind the second term
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(penalised, x)


def test_other_transformations_are_refused_by_name():
    x = normal(4)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.vmap(wrap(zoo.relu))(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        wrap(zoo.relu)(torch.autograd.forward_ad.make_dual(x, x))


def test_complex_numbers_have_values_but_no_gradient():
    x = normal(4).requires_grad_()
    assert_close(y := wrap(jnp.fft.fft)(x), torch.fft.fft(x))
    with pytest.raises(NotImplementedError, match="complex"):
        y.abs().sum().backward()


def test_a_kernel_without_a_gradient_works_until_one_is_asked_for():
    y = wrap(double)(torch.nn.Parameter(torch.ones(4)))
    assert y.tolist() == [2] * 4
    with pytest.raises((ValueError, NotImplementedError), match=r"double_kernel.*custom_vjp"):
        y.sum().backward()


def test_a_kernel_with_a_gradient_rule():
    mine = jax.custom_vjp(double)
    mine.defvjp(lambda x: (double(x), None), lambda _, dy: (double(dy),))
    assert_close(outcome(wrap(mine), normal(3, 4)), outcome(lambda x: 2 * x, normal(3, 4)))


def test_the_functions_own_errors_come_through():
    with pytest.raises(ValueError, match="linear needs input"):
        wrap(zoo.linear)(normal(2, 3), normal(2, 4).requires_grad_())
    with pytest.raises(TypeError, match="accelerate"):
        wrap(torch.nn.ReLU())


def test_wrapping_again_compiles_nothing():
    traces = []

    def fn(x):
        traces.append(x.shape)
        return x + 1

    assert [wrap(fn)(torch.tensor(n)).item() for n in (1.0, 2.0)] == [2, 3] and len(traces) == 1


def test_kernels_that_fill_the_cores_from_several_threads():
    a, results = normal(300, 400), {}

    def work(n):
        results[n] = [wrap(zoo.linear)(a * n, a) for _ in range(10)]

    work(0)
    threads = [threading.Thread(target=work, args=[n]) for n in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, {n: [F.linear(a * n, a)] * 10 for n in range(4)}, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("count", [1, 5])
def test_any_number_of_pytorch_threads(count):
    a, before = normal(300, 400), torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        for linear in (zoo.linear, lambda a, b: a @ b.T):
            assert_close(wrap(linear)(a, a), a @ a.T, rtol=1e-4, atol=1e-3)
        assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)


def test_shared_threads_flush_subnormals_for_kernels_and_not_for_pytorch():
    x = torch.full((512, 512), 1e-20)
    for _ in range(5):
        wrap(lambda x: x @ x)(x)  # which ends OpenMP's threads, so that the next line starts them
        assert not wrap(zoo.linear)(x, x).view(torch.int32).any()
        assert (x * x).view(torch.int32).all()


@pytest.mark.parametrize("op", operators(), ids=lambda op: op.name)
def test_a_plain_operator_points_to_wrap(op):
    case = op.cases.checks[0]
    for _ in range(2):  # the second call meets the first in jit's cache
        with pytest.raises(TypeError, match=r"zoo\.torch\.wrap"):
            case.fill(op.fn)(*(torch.zeros(x.shape) for x in case.shapes()))


def test_fuse_points_to_accelerate():
    model = torch.nn.Linear(2, 2)
    for call in (lambda: zoo.fuse(model), lambda: zoo.fuse(model.forward), lambda: zoo.fuse(map)(model, [])):
        with pytest.raises(TypeError, match=r"zoo\.torch\.accelerate"):
            call()
    with pytest.raises(TypeError, match=r"zoo\.torch\.wrap"):
        zoo.fuse(jnp.sin)(model.weight)


@pytest.mark.parametrize("name", zoo.torch.__all__)
def test_docstring_examples(name):
    text, names = getattr(zoo.torch, name).__doc__, {"zoo": zoo, "torch": torch}
    failed, attempted = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    )
    assert attempted and not failed
