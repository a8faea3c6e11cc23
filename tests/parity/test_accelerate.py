"""`zoo.torch.accelerate`: an unchanged program gives what it gave."""

import contextlib
import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import zoo
from zoo.torch import accelerate, wrap
from zoo.torch.functions import FUNCTIONS

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def run(fn, shapes, context, *, layout=lambda x: x, spoil=False):
    """The result and all gradients. With `spoil`, the first input changes in place before `backward`."""
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    first, *others = layout(leaves[0].clone()), *leaves[1:]
    with context as report:
        result = fn(first, *others)
    y = result[0] if isinstance(result, tuple) else result
    if spoil:
        first.add_(1)
    parameters = list(fn.parameters()) if isinstance(fn, nn.Module) else []
    seed = torch.arange(y.numel()).cos().reshape(y.shape)
    gradients = torch.autograd.grad(y, leaves + parameters, seed, materialize_grads=True)
    return (result, gradients, fn.state_dict() if isinstance(fn, nn.Module) else None), y.stride(), report


def agree(fn, *shapes, own=None, **options):
    """Require the same results, layout, gradients and state inside the block as outside. Gives the report."""
    want, their_strides, _ = run(copy.deepcopy(fn), shapes, contextlib.nullcontext(), **options)
    got, strides, report = run(copy.deepcopy(fn), shapes, accelerate(**own or {}), **options)
    assert_close(got, want, **CLOSE)
    assert strides == their_strides
    return report


ROWS, LINE, IMAGE, VOLUME, HEADS = (2, 5, 6), (2, 4, 9), (2, 4, 6, 7), (2, 4, 5, 4, 6), (2, 4, 5, 8)
LABELS = torch.tensor([1, -100, 4])

# For every operator that stands in for a function: a module or a function, and the shapes of its inputs.
CALLS = {
    "elu": (nn.ELU(0.5), ROWS),
    "gelu": (nn.GELU("tanh"), IMAGE),
    "hardswish": (nn.Hardswish(), ROWS),
    "leaky_relu": (nn.LeakyReLU(0.2), ROWS),
    "mish": (nn.Mish(), ROWS),
    "relu": (nn.ReLU(), IMAGE),
    "sigmoid": (nn.Sigmoid(), ROWS),
    "silu": (nn.SiLU(), ROWS),
    "softplus": (nn.Softplus(), ROWS),
    "tanh": (nn.Tanh(), ROWS),
    "softmax": (nn.Softmax(1), IMAGE),
    "log_softmax": (nn.LogSoftmax(-1), ROWS),
    "linear": (nn.Linear(6, 3), ROWS),
    "matmul": (lambda a, b: a @ b, ROWS, (6, 3)),
    "conv1d": (nn.Conv1d(4, 2, 3, padding="same"), LINE),
    "conv2d": (nn.Conv2d(4, 6, 3, 2, 1, groups=2), IMAGE),
    "conv3d": (nn.Conv3d(4, 2, 2), VOLUME),
    "conv_transpose2d": (nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), IMAGE),
    "batch_norm": (nn.BatchNorm2d(4), IMAGE),
    "instance_norm": (nn.InstanceNorm2d(4, affine=True, track_running_stats=True), IMAGE),
    "group_norm": (nn.GroupNorm(2, 4), IMAGE),
    "layer_norm": (nn.LayerNorm(7), IMAGE),
    "rms_norm": (nn.RMSNorm(6), ROWS),
    "adaptive_avg_pool2d": (nn.AdaptiveAvgPool2d((2, 3)), IMAGE),
    "adaptive_max_pool2d": (nn.AdaptiveMaxPool2d(2, return_indices=True), IMAGE),
    "avg_pool1d": (nn.AvgPool1d(2), LINE),
    "avg_pool2d": (nn.AvgPool2d(3, 2, 1), IMAGE),
    "avg_pool3d": (nn.AvgPool3d(2), VOLUME),
    "max_pool1d": (nn.MaxPool1d(2), LINE),
    "max_pool2d": (nn.MaxPool2d(3, 2, 1, return_indices=True), IMAGE),
    "max_pool3d": (nn.MaxPool3d(2), VOLUME),
    "interpolate": (nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE),
    "pixel_shuffle": (nn.PixelShuffle(2), IMAGE),
    "pixel_unshuffle": (nn.PixelUnshuffle(2), (2, 3, 4, 6)),
    "conv_transpose1d": (nn.ConvTranspose1d(4, 2, 3, 2, 1, 1), LINE),
    "normalize": (F.normalize, IMAGE),
    "cosine_similarity": (nn.CosineSimilarity(2), IMAGE, IMAGE),
    "mse_loss": (lambda x, t, w: F.mse_loss(x, t, weight=w.exp()), ROWS, ROWS, ROWS),
    "l1_loss": (lambda x, t, w: F.l1_loss(x, t, weight=w.exp()), ROWS, ROWS, ROWS),
    "smooth_l1_loss": (nn.SmoothL1Loss(reduction="sum", beta=0.5), ROWS, ROWS),
    "kl_div": (nn.KLDivLoss(reduction="batchmean", log_target=True), ROWS, ROWS),
    "binary_cross_entropy_with_logits": (nn.BCEWithLogitsLoss(pos_weight=torch.arange(6.0)), ROWS, ROWS),
    "nll_loss": (lambda x: nn.NLLLoss(torch.arange(5.0))(x, LABELS), (3, 5)),
    "embedding": (lambda w: F.embedding(torch.tensor([[1, 0], [1, 3]]), w, padding_idx=0), (5, 6)),
    "cross_entropy": (lambda x: nn.CrossEntropyLoss(label_smoothing=0.1)(x, LABELS), (3, 5)),
    "linear_cross_entropy": (lambda x, w: F.linear_cross_entropy(x, w, LABELS), (3, 4), (5, 4)),
    "scaled_dot_product_attention": (F.scaled_dot_product_attention, HEADS, HEADS, HEADS),
}


def test_every_function_has_a_call_here():
    assert CALLS.keys() == {function.operator for function in FUNCTIONS.values()}


@pytest.mark.parametrize("name", CALLS)
def test_each_function_runs_on_its_operator(name):
    assert agree(*CALLS[name]).calls == {name: 1}


@pytest.mark.parametrize("name", CALLS)
def test_a_result_lies_in_memory_as_pytorchs_does(name):
    """Or a later `view` would fail."""
    if name == "scaled_dot_product_attention":
        layout = lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)  # noqa: E731
    else:
        layout = lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1)  # noqa: E731
    assert agree(*CALLS[name], layout=layout).calls == {name: 1}


@pytest.mark.parametrize("name", CALLS)
def test_an_input_may_change_in_place_where_pytorch_allows_it(name):
    fn, *shapes = CALLS[name]
    try:
        run(copy.deepcopy(fn), shapes, contextlib.nullcontext(), spoil=True)
    except RuntimeError:
        pytest.skip("PyTorch's own backward pass reads it")
    assert agree(fn, *shapes, spoil=True).calls


@pytest.mark.parametrize(
    "loss",
    [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits],
    ids=lambda f: f.__name__,
)
def test_a_loss_that_is_not_reduced_lies_in_memory_as_pytorchs_does(loss):
    terms = functools.partial(loss, reduction="none")
    assert agree(terms, ROWS, ROWS).calls == {loss.__name__: 1}
    assert not agree(terms, ROWS, ROWS, layout=lambda x: x.mT.contiguous().mT).calls


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.binary_cross_entropy_with_logits])
def test_a_loss_of_two_types_has_pytorchs_type(loss):
    narrow, wide = torch.ones(3, dtype=torch.bfloat16), torch.zeros(3)
    with accelerate() as report:
        got = [loss(narrow, wide).dtype, loss(wide, narrow).dtype]
    assert got == [loss(narrow, wide).dtype, loss(wide, narrow).dtype] and report.calls.total() == 2


def test_l1_loss_keeps_its_weight_when_it_stays_with_pytorch_and_in_nested_blocks():
    x, weight = torch.tensor([1.0, 5.0], dtype=torch.float64), torch.tensor([1.0, 0.0], dtype=torch.float64)
    with accelerate(), accelerate() as report:
        assert F.l1_loss(x, 0 * x, weight=weight).item() == 1 and not report.calls


def test_l1_loss_still_compiles():
    with accelerate():
        loss = torch.compile(lambda x: F.l1_loss(x, 3 * x), backend="eager", fullgraph=True)(torch.ones(2))
    assert loss.item() == 2


def test_a_frozen_layer_does_not_keep_its_input():
    layer = nn.Linear(6, 6).requires_grad_(False)
    assert agree(lambda x: x.add_(layer(x)), ROWS).calls == {"linear": 1}


@pytest.mark.parametrize(
    ("name", "fn", "shapes"),
    [
        ("matmul", torch.matmul, [(6,), (2, 6, 3)]),
        ("matmul", lambda a, b: a.matmul(other=b.T), [ROWS, (3, 6)]),
        ("matmul", torch.linalg.matmul, [(4, 6), (6,)]),
        ("matmul", lambda a, b: torch.mm(a, mat2=b), [(4, 6), (6, 3)]),
        ("matmul", torch.Tensor.bmm, [ROWS, (2, 6, 3)]),
        ("matmul", torch.addmm, [(3,), (4, 6), (6, 3)]),
        ("matmul", lambda c, a, b: c.baddbmm(a, b, beta=0.5, alpha=2), [(5, 3), ROWS, (2, 6, 3)]),
        ("matmul", lambda c, a, b: torch.addmm(c.detach() * torch.nan, a, b, beta=0), [(3,), (4, 6), (6, 3)]),
        ("softmax", lambda x: x.softmax(-1), [ROWS]),
        ("softmax", lambda x: F.softmax(x.half(), dim=1, dtype=torch.float32), [ROWS]),
        ("log_softmax", lambda x: torch.log_softmax(x, axis=0), [ROWS]),
        ("sigmoid", F.sigmoid, [ROWS]),
        ("relu", torch.relu, [ROWS]),
        ("conv2d", nn.Conv2d(4, 2, 3).to(memory_format=torch.channels_last), [IMAGE]),
        ("conv2d", nn.Conv2d(2, 3, 3), [ROWS]),
        ("max_pool2d", nn.MaxPool2d(2), [IMAGE]),
        ("batch_norm", nn.BatchNorm1d(6).eval(), [(5, 6)]),
        ("batch_norm", nn.BatchNorm1d(4, affine=False, track_running_stats=False), [LINE]),
        ("instance_norm", nn.InstanceNorm1d(4), [LINE]),
        ("batch_norm", lambda x: nn.BatchNorm1d(6)(x.mT), [ROWS]),
        ("group_norm", lambda x: F.group_norm(x.mT, 2), [ROWS]),
        ("interpolate", lambda x: F.interpolate(x.mT, 7), [ROWS]),
        ("avg_pool2d", lambda x: F.avg_pool2d(x.movedim(-1, 1)[:, :3, 1:], 2), [IMAGE]),
        ("cross_entropy", lambda x, t: F.cross_entropy(x, t.abs(), reduction="none"), [ROWS, ROWS]),
    ],
)
def test_other_spellings(name, fn, shapes):
    assert agree(fn, *shapes).calls == {name: 1}


@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_follow_several_batches_before_one_backward_pass(momentum):
    class Thrice(nn.BatchNorm2d):
        def forward(self, x):
            return sum(nn.BatchNorm2d.forward(self, x * n + n) for n in (1, 2, 3))

    assert agree(Thrice(4, momentum=momentum), IMAGE).calls == {"batch_norm": 3}


def test_pytorchs_own_transformer_layer_drops_the_same_weights():
    report = agree(nn.TransformerEncoderLayer(6, 2, 8, dropout=0.3, batch_first=True), ROWS)
    assert report.calls == {"linear": 4, "layer_norm": 2, "relu": 1, "scaled_dot_product_attention": 1}
    assert "PyTorch's random numbers" in str(report)


def test_dropout_that_is_off_is_not_reported():
    assert "dropout" not in str(agree(nn.Dropout().eval(), ROWS))


class Tagged(torch.Tensor):
    pass


def in_autocast(x):
    with torch.autocast("cpu"):
        return (x @ x.mT).float()


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: F.gelu(x.double()).float(), "float64"),
        (lambda x: F.relu(x, inplace=True), "inplace=True"),
        (lambda x: F.embedding(torch.tensor([1, 1]), x[0], scale_grad_by_freq=True), "scale_grad_by_freq"),
        (F.selu, "no such operator"),
        (lambda x: torch.einsum("bij,bkj->bik", x, x), "no such operator"),
        (lambda x: x + torch.matmul(x.detach(), torch.eye(6), out=torch.empty(0)), "out="),
        (lambda x: x * (x.long() @ x.long().mT).sum(), "must be float32"),
        (lambda x: torch.eye(5).to_sparse() @ x[0], "dense"),
        (lambda x: F.gelu(x.as_subclass(Tagged)).as_subclass(torch.Tensor), "Tagged"),
        (in_autocast, "autocast"),
        (torch.func.vmap(F.gelu), "torch.func"),
        (lambda x: checkpoint(lambda x: F.gelu(x @ x.mT), x, use_reentrant=False), "checkpoint"),
    ],
)
def test_what_the_zoo_cannot_take_stays_and_the_report_says_why(fn, reason):
    report = agree(fn, ROWS)
    assert not report.calls and reason in str(report) and "PyTorch" in str(report)


def test_reentrant_checkpointing_draws_the_same_dropout_twice():
    gradients = []
    for context in (contextlib.nullcontext(), accelerate()):
        torch.manual_seed(0)
        x = torch.randn(HEADS, requires_grad=True)
        with context:
            y = checkpoint(
                lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.5), x, use_reentrant=True
            )
            y.square().sum().backward()
        gradients.append(x.grad)
    assert_close(*gradients, **CLOSE)


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.embedding(torch.tensor([5]), torch.ones(5, 2)),
        lambda: F.embedding(torch.tensor([-1]), torch.ones(5, 2)),
        lambda: F.cross_entropy(torch.ones(1, 3), torch.tensor([3])),
        lambda: F.linear(torch.ones(2, 3), torch.ones(2, 4)),
        lambda: torch.mm(torch.ones(2, 3, 3), torch.ones(3, 3)),
        lambda: torch.bmm(torch.ones(2, 3, 3), torch.ones(1, 3, 3)),
        lambda: nn.BatchNorm1d(3)(torch.ones(1, 3)),
        lambda: torch.ones(2, 2) @ 3,
        lambda: F.linear(torch.ones(2), np.ones((2, 2), np.float32)),
        lambda: F.cross_entropy(torch.ones(1, 3), [0]),
    ],
)
def test_a_mistake_gets_pytorchs_own_error(call):
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)) as plain:
        call()
    with accelerate(), pytest.raises(plain.type) as inside:
        call()
    assert str(inside.value) == str(plain.value)


def test_a_wrapped_function_and_another_block_work_inside_the_block():
    def fn(x):
        with accelerate() as inner:
            y = F.relu(wrap(zoo.gelu)(x))
        assert inner.calls == {"relu": 1}
        return F.silu(y)

    with accelerate() as outer:
        got = fn(x := torch.randn(ROWS))
    assert_close(got, F.silu(F.relu(F.gelu(x))))
    assert outer.calls == {"silu": 1}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loaders_workers_stay_with_pytorch():
    images = torch.rand(4, 3, 300, 300)
    options = {"num_workers": 1, "timeout": 60, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(images, 4, collate_fn=lambda xs: F.gelu(torch.stack(xs)), **options)
    with accelerate():
        want, (got,) = F.gelu(images), loader
    assert_close(got, want)


def test_torch_compile_can_trace_through_the_block():
    compiled = torch.compile(lambda x: F.gelu(x @ x.mT), backend="eager")
    assert "gelu" in str(agree(lambda x: compiled(x), ROWS))


def test_nothing_is_left_behind_after_the_block():
    with pytest.raises(KeyError), accelerate() as report:
        F.gelu(torch.ones(2))
        raise KeyError
    F.gelu(torch.ones(2))
    assert report.calls == {"gelu": 1}


def test_weights_from_a_file_are_moved_once_unless_they_are_shared(tmp_path):
    state = nn.Linear(6, 16).state_dict()
    safetensors.torch.save_file(state | {"_first": torch.ones(1)}, tmp_path / "weights")
    layer, loaded = nn.Linear(6, 16), safetensors.torch.load_file(tmp_path / "weights")
    layer.weight, layer.bias = nn.Parameter(loaded.pop("weight")), nn.Parameter(loaded["bias"])
    assert layer.weight.data_ptr() % 64 and layer.bias.data_ptr() % 64
    with torch.inference_mode(), accelerate():
        layer(torch.ones(6))
    assert layer.weight.data_ptr() % 64 == 0 and layer.bias.data_ptr() == loaded["bias"].data_ptr()
    assert_close(layer.state_dict(), state)
    layer(torch.ones(6, requires_grad=True)).sum().backward()
    assert (layer.weight.grad == 1).all()


def plain_attention(q, k, v, is_causal=True):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return (
        jax.nn.softmax(jnp.where(jnp.tri(q.shape[-2], dtype=bool) | ~np.bool_(is_causal), scores, -jnp.inf))
        @ v
    )


@pytest.mark.parametrize("mine", [plain_attention, wrap(plain_attention)])
@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({}, None),
        ({"is_causal": True, "attn_mask": None, "dropout_p": 0.0}, None),
        ({"scale": 8**-0.5}, None),
        ({"scale": 0.1}, "scale"),
        ({"dropout_p": 0.5}, "dropout_p"),
    ],
)
def test_your_own_kernel_gets_the_calls_that_it_takes(mine, options, refusal):
    def fn(*qkv):
        return F.scaled_dot_product_attention(*qkv, **options)

    report = agree(fn, HEADS, HEADS, HEADS, own={"scaled_dot_product_attention": mine})
    assert (refusal in str(report) and not report.calls) if refusal else report.calls


def test_your_own_kernel_is_what_runs_whatever_it_calls_its_arguments():
    layer, x = nn.Linear(6, 3), torch.randn(ROWS)
    with accelerate(linear=lambda x, w, b: zoo.linear(x, w, b) + 1, relu=lambda x: -x) as report:
        y = F.relu(layer(x))
    assert_close(y, -layer(x) - 1)
    assert report.calls == {"linear": 1, "relu": 1}


def test_a_mistake_in_your_kernel_shows_but_a_refusal_stays():
    def refuse(x):
        raise NotImplementedError("only on Tuesdays")

    assert "Tuesdays" in str(agree(F.gelu, ROWS, own={"gelu": refuse}))
    with pytest.raises(TypeError, match="reshape"), accelerate(gelu=lambda x: x.reshape(7)):
        F.gelu(torch.ones(3))
    with pytest.raises(TypeError, match="Did you mean layer_norm"), accelerate(layernorm=refuse):
        pass
    with pytest.raises(TypeError, match="must be a function"), accelerate(gelu=3):
        pass
