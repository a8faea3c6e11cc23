"""The language models against transformers. The first run downloads SmolLM2 and distilgpt2 (620 MB)."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models

from recipes.infer import LLM
from recipes.infer.model import load
from recipes.infer.sampling import Sampling
from recipes.models import decoder
from recipes.models.chat import ChatTemplate
from recipes.models.checkpoint import Checkpoint

pytestmark = pytest.mark.slow

SMOLLM2, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
NEW = 32
LOG = "".join(f"On day {n} the ship sailed {n * 7 % 90} miles north. " for n in range(1, 19))
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Prices:  12 apples,\n\n  345 pears, 3.14159 and  2026",
    "Café, 東京 and \U0001f638 are written",
    LOG + "Then",  # more than one chunk
    LOG[:300] + " At last",  # which shares its first pages
]
MESSAGES = [
    {"role": "user", "content": "Hello!"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "What is the capital of Italy? Be brief."},
]
# Real models run in a process of their own, with the compiler's optimizations that the tests turn off.
OURS = """
import json, sys
import numpy as np
from recipes.infer import LLM

name, prompts, new, texts, messages = json.loads(sys.argv[1])
llm = LLM(name)
together = llm.generate(prompts, new)
alone = [llm.generate(prompt, new)[0] for prompt in prompts]
for n, ids in enumerate(texts):
    np.save(f"{sys.argv[2]}/{n}.npy", llm.logits(ids))
print(json.dumps({
    "together": [(completion.text, completion.token_ids) for completion in together],
    "alone": [(completion.text, completion.token_ids) for completion in alone],
    "answer": messages and llm.chat(messages, new).token_ids,
}))
"""


@pytest.fixture(scope="module", autouse=True)
def _one_torch_thread():
    """On a busy machine, PyTorch's threads spend most of their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def their_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def their_tokens(model, ids):
    tokens = torch.tensor([ids])
    out = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=NEW, do_sample=False)
    return out[0, len(ids) :].tolist()


@pytest.mark.parametrize("name", [SMOLLM2, DISTILGPT2])
def test_logits_and_greedy_tokens(name, tmp_path):
    # This class follows tokenizer.json. For SmolLM2, AutoTokenizer drops the file's rule for digits.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    new = [their_tokens(theirs, ids) for ids in prompts]
    texts = [ids + tokens for ids, tokens in zip(prompts, new, strict=True)]

    task = json.dumps([name, PROMPTS, NEW, texts, MESSAGES if tokenizer.chat_template else None])
    users = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}
    ours = json.loads(subprocess.check_output([sys.executable, "-c", OURS, task, tmp_path], env=users))

    expected = [[tokenizer.decode(tokens, skip_special_tokens=True), tokens] for tokens in new]
    assert ours["together"] == expected
    assert ours["alone"] == expected
    errors = [np.load(tmp_path / f"{n}.npy") - their_logits(theirs, ids) for n, ids in enumerate(texts)]
    error = max(np.abs(each).max() for each in errors)
    print(f"{name}: largest logit error {error:.1e}")
    assert error < 1e-3
    if name == SMOLLM2:
        ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
        assert ours["answer"] == their_tokens(theirs, ids)
        assert ours["answer"][-1] == tokenizer.eos_token_id
        assert ChatTemplate(Checkpoint(name), tokenizer.backend_tokenizer).render(
            MESSAGES
        ) == tokenizer.decode(ids)


def test_top_k_and_top_p_keep_the_same_tokens():
    logits, random = np.random.default_rng(0).normal(size=40), np.random.default_rng(1)
    scores = torch.tensor(logits[None]) / 0.7
    scores = transformers.TopPLogitsWarper(0.8)(None, transformers.TopKLogitsWarper(15)(None, scores))
    drawn = {Sampling(1, 0.7, top_k=15, top_p=0.8).choose(logits, random) for _ in range(2000)}
    assert drawn == set(np.flatnonzero(scores[0].isfinite()))


COMMON = {"vocab_size": 101, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
SIZES = COMMON | {"hidden_size": 36, "intermediate_size": 52, "num_hidden_layers": 2, "head_dim": 10}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
TINY = {
    "linear RoPE, untied": transformers.LlamaConfig(
        **SIZES, rope_parameters={"rope_type": "linear", "rope_theta": 321.0, "factor": 4.0}
    ),
    "llama3 RoPE, tied, biases": transformers.LlamaConfig(
        **SIZES,
        tie_word_embeddings=True,
        attention_bias=True,
        rope_parameters={"rope_type": "llama3", "rope_theta": 321.0, "factor": 8.0, **LLAMA3},
    ),
    "mixtral": transformers.MixtralConfig(**SIZES, num_local_experts=4, sliding_window=45),
    "mistral": transformers.MistralConfig(**SIZES, sliding_window=45),
    "mistral, no window": transformers.MistralConfig(**SIZES, sliding_window=None),
    "qwen2": transformers.Qwen2Config(**SIZES, tie_word_embeddings=True, sliding_window=45),
    "qwen3": transformers.Qwen3Config(**SIZES),
    "qwen3, biases, a window": transformers.Qwen3Config(
        **SIZES, attention_bias=True, use_sliding_window=True, sliding_window=45, max_window_layers=0
    ),
    "gpt2, untied, exact GELU": transformers.GPT2Config(
        **COMMON, n_embd=36, n_layer=2, n_head=3, tie_word_embeddings=False, activation_function="gelu"
    ),
}
IDS = np.random.default_rng(0).integers(101, size=200).tolist()


def save_tiny(config, folder, **options):
    """A model made by transformers, with biases and norms that differ from their initial 0 and 1."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for vector in (weight.data for weight in model.parameters() if weight.ndim == 1):
        vector += 0.2 * torch.randn_like(vector)
    model.save_pretrained(folder, **options)
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
    return model


@pytest.mark.parametrize("name", TINY)
def test_tiny_models_in_shards_and_written_back(tmp_path, name):
    expected = their_logits(save_tiny(TINY[name], tmp_path, max_shard_size="40KB"), IDS)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    np.testing.assert_allclose(LLM(tmp_path).logits(IDS), expected, atol=1e-4)

    model, copy = load(tmp_path), tmp_path / "copy"
    copy.mkdir()
    decoder.write_model(copy, model.config, model.params)
    again = transformers.AutoModelForCausalLM.from_pretrained(copy)
    np.testing.assert_allclose(their_logits(again, IDS), expected, atol=1e-5)


@pytest.mark.parametrize("prefix", ["transformer.", ""])
def test_both_of_gpt2s_key_prefixes(tmp_path, prefix):
    theirs = save_tiny(transformers.GPT2Config(**COMMON, n_embd=36, n_layer=2, n_head=3), tmp_path)
    path = tmp_path / "model.safetensors"
    stored = {name.removeprefix("transformer."): tensor for name, tensor in load_file(path).items()}
    stored["h.0.attn.bias"] = np.tri(8, dtype=np.float32)[None, None]  # the mask, as older files hold it
    save_file({prefix + name: tensor.copy() for name, tensor in stored.items()}, path)
    np.testing.assert_allclose(LLM(tmp_path).logits(IDS), their_logits(theirs, IDS), atol=1e-4)
