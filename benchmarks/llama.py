"""llama.cpp as a peer for decoding: the same weights, written in its format and rounded by its own tool."""

import ctypes
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import gguf
import llama_cpp as lib
import numpy as np

from recipes.infer.model import Model

KINDS = {"F32": None, "Q8_0": lib.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": lib.LLAMA_FTYPE_MOSTLY_Q4_0}
_NAMES = {
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "out": "attn_output",
    "feed_forward_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}
_silence = lib.llama_log_callback(lambda *_: None)


def _write(model: Model, path: Path) -> None:
    """A float32 Llama with a tied head, and no tokenizer."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    writer.add_tensor("token_embd.weight", np.asarray(model.params["embedding"]))
    writer.add_tensor("output_norm.weight", np.asarray(model.params["norm"]))
    for n, weights in enumerate(model.params["layers"]):
        for name, theirs in _NAMES.items():
            x = np.asarray(weights[name])
            if name in ("query", "key"):  # its RoPE pairs neighbouring features
                x = x.reshape(-1, 2, config.head_dim // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
            writer.add_tensor(f"blk.{n}.{theirs}.weight", x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def generator(model: Model, kind: str) -> Callable[[list[int], int], list[int]]:
    """Gives `generate(prompt, count)`, which takes the likeliest tokens. All settings are the defaults."""
    lib.llama_log_set(_silence, None)
    lib.llama_backend_init()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        _write(model, path := Path(folder, "F32.gguf"))
        if KINDS[kind] is not None:
            rounding = lib.llama_model_quantize_default_params()
            rounding.ftype, source, path = KINDS[kind], path, path.with_stem(kind)
            lib.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(rounding))
        loaded = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
    if not loaded:
        raise ValueError(f"llama.cpp could not load the model in {kind}.")
    settings = lib.llama_context_default_params()
    settings.n_ctx = 1024
    settings.n_threads = settings.n_threads_batch = os.cpu_count() or 1
    context = lib.llama_init_from_model(loaded, settings)

    def generate(prompt: list[int], count: int) -> list[int]:
        lib.llama_memory_clear(lib.llama_get_memory(context), False)
        new: list[int] = []
        while len(new) < count:
            unread = new[-1:] or prompt
            tokens = (lib.llama_token * len(unread))(*unread)
            if code := lib.llama_decode(context, lib.llama_batch_get_one(tokens, len(unread))):
                raise ValueError(f"llama.cpp's llama_decode failed with the code {code}.")
            logits = np.ctypeslib.as_array(lib.llama_get_logits_ith(context, -1), [model.config.vocab_size])
            new.append(int(logits.argmax()))
        return new

    return generate
