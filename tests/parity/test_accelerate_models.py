"""Small models of transformers' own classes, unchanged, on the zoo's kernels."""

import contextlib
import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from zoo.torch import accelerate

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
ATTENTION = "scaled_dot_product_attention"


def text(labels=None):
    ids = torch.randint(1, 50, (3, 9))
    mask = (torch.arange(9) < torch.tensor([[9], [4], [7]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": labels if labels is not None else ids}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 0])}


def bert(**options):  # with its default dropout
    config = transformers.BertConfig(vocab_size=50, **SIZES, **options)
    return transformers.BertForSequenceClassification(config), text(torch.tensor([0, 1, 1]))


def vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, **SIZES)
    return transformers.ViTForImageClassification(config), images()


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1])
    return transformers.ResNetForImageClassification(config), images()


def llama():
    config = transformers.LlamaConfig(vocab_size=50, num_key_value_heads=2, **SIZES)
    return transformers.LlamaForCausalLM(config), text()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config), text()


MODELS = {
    "BERT": (bert, {"embedding", "layer_norm", "linear", ATTENTION, "gelu", "tanh"}),
    "BERT, attention by hand": (lambda: bert(attn_implementation="eager"), {"matmul", "softmax"}),
    "ViT": (vit, {"conv2d", "layer_norm", "linear", ATTENTION, "gelu"}),
    "ResNet": (resnet, {"conv2d", "batch_norm", "relu", "max_pool2d", "adaptive_avg_pool2d", "linear"}),
    "Llama": (llama, {"embedding", "linear", ATTENTION, "silu"}),
    "GPT-2": (gpt2, {"matmul", "layer_norm", ATTENTION}),
}


def train(model, batch, context):
    """Each step's loss, logits and gradients, then the state, and last the logits in evaluation."""
    torch.manual_seed(1)
    optimizer, history = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
    with context as report:
        for _ in range(3):
            optimizer.zero_grad()
            out = model.train()(**batch)
            out.loss.backward()
            history.append((out.loss, out.logits, {n: p.grad.clone() for n, p in model.named_parameters()}))
            optimizer.step()
        with torch.no_grad():
            return (history, model.state_dict(), model.eval()(**batch).logits), report


@pytest.mark.parametrize("name", MODELS)
def test_training_steps_are_the_same(name):
    torch.manual_seed(0)
    build, expected = MODELS[name]
    model, batch = build()
    want, _ = train(copy.deepcopy(model), batch, contextlib.nullcontext())
    got, report = train(model, batch, accelerate())
    assert_close(got, want, rtol=1e-4, atol=2e-5)
    assert got[0][-1][0] < got[0][0][0]
    assert report.calls.keys() >= {*expected, "cross_entropy"}
    stayed = {line.split()[0] for line in str(report).splitlines() if " PyTorch " in line}
    assert stayed <= {"dropout", "pad"}


def test_llama_in_bfloat16_and_with_a_cache():
    torch.manual_seed(0)
    model, batch = llama()
    prompt, options = batch["input_ids"][:1], {"max_new_tokens": 3, "do_sample": False}
    with accelerate():
        tokens = model.eval().generate(prompt, **options)
    assert torch.equal(tokens, model.generate(prompt, **options))
    with accelerate() as report:
        logits = model.bfloat16()(prompt).logits
    assert_close(logits, model(prompt).logits, rtol=2e-2, atol=5e-3)
    assert report.calls[ATTENTION] == 2
