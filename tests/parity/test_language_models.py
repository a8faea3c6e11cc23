"""The language models against transformers. The first run downloads SmolLM2 and distilgpt2 (620 MB)."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import zoo
from recipes.infer import LLM
from recipes.infer.long.reader import Reader
from recipes.infer.long.ring import ring_of, ring_prefill
from recipes.infer.model import load
from recipes.infer.quantization import folder as quantized_folder
from recipes.infer.sampling import Sampling
from recipes.models import decoder
from recipes.models.chat import ChatTemplate
from recipes.models.checkpoint import Checkpoint
from recipes.train.lm.sample import _read
from tests.parity.tiny_models import COMMON, DISTILGPT2, IDS, SMOLLM2, TINY, save_tiny, their_logits

pytestmark = pytest.mark.slow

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


def test_the_repetition_penalty_and_min_p_keep_the_same_tokens():
    logits, random, seen = np.random.default_rng(0).normal(size=40), np.random.default_rng(1), list(range(20))
    scores = transformers.RepetitionPenaltyLogitsProcessor(1.7)(
        torch.tensor([seen]), torch.tensor(logits[None])
    )
    sampling = Sampling(1, 0.7, top_p=0.9, min_p=0.2, repetition_penalty=1.7)
    adjusted = sampling.adjust(logits, seen, 10)
    np.testing.assert_allclose(adjusted, scores[0])
    scores = transformers.MinPLogitsWarper(0.2)(None, transformers.TopPLogitsWarper(0.9)(None, scores / 0.7))
    assert {sampling.choose(adjusted, random) for _ in range(2000)} == set(
        np.flatnonzero(scores[0].isfinite())
    )


@pytest.mark.parametrize(
    ("name", "kind"), [("mistral", "int8"), ("qwen2", "int4"), ("qwen3, biases, a window", "int4")]
)
def test_a_quantized_folder_is_the_model_with_rounded_weights(tmp_path, name, kind):
    save_tiny(TINY[name], tmp_path)
    model = load(tmp_path, quantize=kind)
    quantized_folder.write(tmp_path / "small", model.checkpoint, model.params, kind)

    def is_quantized(x):
        return isinstance(x, zoo.Quantized)

    rounded = jax.tree.map(
        lambda x: zoo.dequantize(x) if is_quantized(x) else x, model.params, is_leaf=is_quantized
    )
    decoder.write_model(tmp_path, model.config, rounded)
    expected = their_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), IDS)
    np.testing.assert_allclose(LLM(tmp_path / "small").logits(IDS), expected, atol=1e-4)


def test_a_sliding_window_while_decoding_on_a_ring_and_in_a_training_sample(tmp_path):
    expected, model = their_logits(save_tiny(TINY["mistral"], tmp_path), IDS), load(tmp_path)
    reader = Reader(model, 200)
    found = [ring_prefill(reader, IDS[:120], ring_of(4)), *(reader.prefill([token]) for token in IDS[120:])]
    np.testing.assert_allclose(found, expected[119:], atol=1e-4)
    caches = [np.zeros((2, 1, 2, 60, 10), np.float32)] * 2
    for n in range(60):
        logits, caches = _read(model.config, model.params, caches, IDS[n], n)
    np.testing.assert_allclose(logits, expected[59], atol=1e-4)


@pytest.mark.parametrize("kind", ["mistral", "mixtral", "qwen2", "qwen3"])
def test_the_defaults_of_a_config_are_those_of_transformers(tmp_path, kind):
    sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": kind, "num_attention_heads": 32}))
    ours, theirs = (
        decoder.read_config(Checkpoint(tmp_path)),
        transformers.AutoConfig.from_pretrained(tmp_path),
    )
    for name in ("num_key_value_heads", "max_position_embeddings", "sliding_window", "tie_word_embeddings"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert (ours.norm_eps, ours.rope_theta) == (theirs.rms_norm_eps, theirs.rope_parameters["rope_theta"])
    assert ours.head_dim == (getattr(theirs, "head_dim", None) or 2)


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
