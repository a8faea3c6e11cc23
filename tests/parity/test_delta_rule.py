"""Linear attention against the two delta rules of transformers, which put the length before the heads."""

import jax
import numpy as np
import pytest
import torch
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

import zoo


@pytest.mark.parametrize(
    ("theirs", "decay_rank"),
    [
        (qwen.torch_chunk_gated_delta_rule, 3),
        (qwen.torch_recurrent_gated_delta_rule, 3),
        (chunk_kimi_delta_attention, 4),
    ],
    ids=["gated, chunked", "gated, token by token", "Kimi's"],
)
def test_values_states_and_gradients(theirs, decay_rank):
    torch.manual_seed(0)
    shape = (2, 150, 3, 32)
    q, k, v, state = (
        torch.randn(shape),
        torch.randn(shape),
        torch.randn(*shape[:3], 24),
        torch.randn(2, 3, 32, 24),
    )
    tokens = [x.requires_grad_() for x in (q, k, v, -torch.rand(shape[:decay_rank]), torch.rand(shape[:3]))]
    results = theirs(
        *tokens, initial_state=state.requires_grad_(), output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    seeds = [torch.randn_like(y) for y in results]
    expected = [*results, *torch.autograd.grad(results, [*tokens, state], seeds)]

    def ours(*arrays):
        q, k, v, g, beta = (x.swapaxes(1, 2) for x in arrays[:5])
        q, k = zoo.normalize(q, dim=-1), zoo.normalize(k, dim=-1)
        out, state = zoo.linear_attention(
            q, k, v, log_decay=g, beta=beta, initial_state=arrays[5], return_state=True
        )
        return out.swapaxes(1, 2), state

    got, pull_back = jax.vjp(ours, *(x.detach().numpy() for x in [*tokens, state]))
    for mine, wanted in zip([*got, *pull_back(tuple(x.numpy() for x in seeds))], expected, strict=True):
        np.testing.assert_allclose(mine, wanted.detach().numpy(), rtol=1e-4, atol=1e-5)
