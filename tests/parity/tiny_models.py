"""Small random models of each family, made by transformers."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models

SMOLLM2, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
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


def their_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()
