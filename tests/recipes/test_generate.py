"""`LLM`: decoding, sampling, streaming and bad arguments."""

import json
import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from recipes.infer import LLM
from recipes.infer.sampling import Sampling
from recipes.infer.text.tokens import StopStrings, stream_text

TEXT = "The quick brown fox jumps over the lazy dog. " * 14


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 8, 31, 32, 33, 64, 65, 128, 129, 244, 588])
def test_cached_decoding_equals_uncached(llm, tokenizer, reference, length):
    (completion,) = llm.generate([TEXT[:length]], 12, ignore_eos=True)
    ids = tokenizer.encode(TEXT[:length]).ids
    for _ in range(12):
        ids.append(reference(ids)[-1].argmax())
    assert completion.token_ids == ids[length:]
    assert completion.text == tokenizer.decode(completion.token_ids)


@pytest.mark.slow
def test_new_lengths_compile_nothing(llm, caplog):
    for prompts in (["x" * 100], ["x"] * 2, ["x"] * 9):
        llm.generate(prompts, 2)
    with jax.log_compiles():
        for count in (1, 3, 17, 40):
            llm.generate([TEXT[n : 13 * n + 1] for n in range(count)], 3)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
        assert "Compiling" in caplog.text


def test_a_string_is_one_prompt(llm):
    assert llm.generate("Hello", 3) == llm.generate(["Hello"], 3)
    assert llm.generate([]) == []


def test_no_new_tokens(llm):
    (completion,) = llm.generate("Hello", 0)
    assert (completion.text, completion.token_ids) == ("", [])


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_end_token_ends_the_text(llm, save, file):
    tokens = llm.generate("Hello", 8, ignore_eos=True)[0].token_ids
    end = [256, tokens[3]]
    folder = save(eos_token_id=end if file == "config.json" else tokens[0])
    if file == "generation_config.json":
        (folder / file).write_text(json.dumps({"eos_token_id": end}))
    assert LLM(folder).generate("Hello", 8)[0].token_ids == tokens[: tokens.index(tokens[3]) + 1]
    assert LLM(folder).generate("Hello", 8, ignore_eos=True)[0].token_ids == tokens


def test_a_seed_repeats_whatever_the_neighbours(llm):
    alone = llm.generate("Hello", 12, 1.0, seed=1)
    assert alone == llm.generate(["Other", "Hello"], 12, 1.0, seed=1)[1:]
    assert alone != llm.generate("Hello", 12, 1.0, seed=2)
    assert llm.generate("Hello", 12, 1.0, True) != llm.generate("Hello", 12, 1.0, True)
    assert llm.generate("Hello", 12, 1e-300) == llm.generate("Hello", 12)


def test_sampling_follows_the_softmax():
    sampling, random = Sampling(1, 0.5, False, None), np.random.default_rng(0)
    draws = [sampling.choose(np.log([1.0, 2.0, 3.0]), random) for _ in range(10_000)]
    np.testing.assert_allclose(np.bincount(draws) / 10_000, np.array([1, 4, 9]) / 14, atol=0.015)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.71}, [0, 4, 2, 3]),
        ({"top_p": 0.69}, [0, 4, 0, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),  # 7 of 9, once the least likely is gone
    ],
)
def test_top_k_and_top_p(options, weights):
    sampling, random = Sampling(1, 1.0, **options), np.random.default_rng(0)
    draws = [sampling.choose(np.log([1.0, 4.0, 2.0, 3.0]), random) for _ in range(3000)]
    shares = np.bincount(draws, minlength=4) / 3000
    np.testing.assert_array_equal(shares > 0, np.array(weights) > 0)
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.03)


def test_the_options_reach_the_sampler(llm):
    greedy = llm.generate("Hello", 12)
    assert llm.generate("Hello", 12, 5.0, top_k=1) == greedy == llm.generate("Hello", 12, 5.0, top_p=1e-9)


def test_a_stop_string_across_tokens(llm):
    (whole,) = llm.generate("Hello", 60, 1.0, True, seed=0)
    stop = re.search(r"[ -~]{2}", whole.text[3:])[0]  # two tokens
    (cut,) = llm.generate("Hello", 60, 1.0, True, seed=0, stop=["never there", stop])
    assert (whole.finish_reason, cut.finish_reason) == ("length", "stop")
    assert (
        cut.text
        == whole.text.partition(stop)[0]
        == "".join(llm.stream("Hello", 60, 1.0, True, seed=0, stop=stop))
    )
    assert len(cut.token_ids) < 60


@given(st.lists(st.text("ab", max_size=3), min_size=1), st.text("ab", min_size=1, max_size=4))
@settings(deadline=None, database=None)
def test_no_part_of_a_stop_string_is_shown_and_nothing_else_is_lost(pieces, stop):
    stops, shown = StopStrings([stop]), ""
    for n, piece in enumerate(pieces, 1):
        shown += "" if stops.found else stops.add(piece, is_last=n == len(pieces))
    assert shown == "".join(pieces).partition(stop)[0]


def test_the_context_is_used_to_its_end(llm):
    assert len(llm.generate(TEXT[:590], ignore_eos=True)[0].token_ids) == 10  # the default of 64 gives way
    assert len(llm.generate(TEXT[:600], 1)[0].token_ids) == 1


def test_the_stream_is_the_text(llm):
    pieces = list(llm.stream("Hello", 40, 1.0, True, seed=0))
    assert len(pieces) > 1
    assert "".join(pieces) == llm.generate("Hello", 40, 1.0, True, seed=0)[0].text


def test_a_character_split_across_tokens(tokenizer):
    ids = tokenizer.encode("a\U0001f638b").ids
    assert list(stream_text(tokenizer, ids, ids)) == ["a", "\U0001f638", "b"]
    for ids in np.random.default_rng(0).integers(257, size=(200, 9)).tolist():  # mostly broken UTF-8
        assert "".join(stream_text(tokenizer, [], ids)) == tokenizer.decode(ids)


def test_the_first_new_word_keeps_its_space():
    tokenizer = Tokenizer(models.WordLevel({"▁Hello": 0, "▁world": 1}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert list(stream_text(tokenizer, [0], [1, 1])) == [" world", " world"]


def test_bytes_that_stand_in_for_a_character():
    vocabulary = {"▁a": 0} | {f"<0x{byte:02X}>": n for n, byte in enumerate("é\u20ac".encode(), 1)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)  # as in Llama 2
    assert list(stream_text(tokenizer, [0], [1, 2, 3, 4, 5, 1, 2, 0])) == ["é", "\u20ac", "é", " a"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prompts": ["fine", ""]}, ValueError, "prompt is empty"),
        ({"prompts": [[1, 2]]}, TypeError, "must be a string"),
        ({"prompts": None}, TypeError, "must be a string"),
        ({"prompts": "a\udcff"}, ValueError, "UTF-8.*character 2"),
        ({"max_new_tokens": 596}, ValueError, r"\(5\).*\(596\) make 601.*holds 600"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens.*-1"),
        ({"max_new_tokens": 2.5}, TypeError, "max_new_tokens.*2.5"),
        ({"temperature": -1}, ValueError, "temperature.*-1"),
        ({"temperature": float("nan")}, ValueError, "temperature.*nan"),
        ({"prompts": "a" * 601}, ValueError, "601 tokens.*holds 600"),
        ({"prompts": "a" * 10**7}, ValueError, "10000000 characters.*holds 600"),
        ({"top_k": 0}, ValueError, "top_k.*at least 1"),
        ({"top_p": 1.5}, ValueError, "top_p.*1.5"),
        ({"stop": ["a", ""]}, ValueError, "stop string is empty"),
        ({"stop": [1]}, TypeError, "stop must be"),
        ({"seed": -1}, ValueError, "seed.*-1"),
    ],
)
def test_bad_arguments(llm, arguments, error, message):
    with pytest.raises(error, match=message):
        llm.generate(**{"prompts": "Hello"} | arguments)


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([0, 257], ValueError, "0 to 256, but got 257"),
        ([-1], ValueError, "got -1"),
        ([2**32], ValueError, "got 4294967296"),
        ([0] * 601, ValueError, "601 tokens.*holds 600"),
        ([[1]], TypeError, "flat list"),
        ([1.5], TypeError, "integers"),
    ],
)
def test_bad_token_ids(llm, ids, error, message):
    with pytest.raises(error, match=message):
        llm.logits(ids)


def test_logits_of_no_tokens(llm):
    assert llm.logits([]).shape == (0, 257)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "int8"}, ValueError, "dtype.*'int8'"),
        ({"quantize_cache": "int4"}, ValueError, "quantize_cache.*'int4'"),
        ({"cache_tokens": 0}, ValueError, "cache_tokens.*got 0"),
        ({"cache_tokens": 10**15}, ValueError, "cache_tokens.*this machine has"),
        ({"quantize": "int3"}, ValueError, "quantize.*'int3'"),
    ],
)
def test_bad_options(folder, options, error, message):
    with pytest.raises(error, match=message):
        LLM(folder, **options)


def test_weights_that_hold_nan(save, tensors):
    llm = LLM(save(tensors | {"model.norm.weight": np.full(32, np.nan, np.float32)}))
    with pytest.raises(FloatingPointError, match="not finite"):
        llm.generate("Hello")


@pytest.mark.slow
def test_a_character_model_without_an_end_token(save):
    folder = save(eos_token_id=None)
    tokenizer = Tokenizer(models.BPE({chr(0x100 + n): n for n in range(257)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (completion,) = LLM(folder).generate("ĀāĂ", 5)
    assert completion.text == "".join(chr(0x100 + n) for n in completion.token_ids)
    assert len(completion.text) == 5
    with pytest.raises(ValueError, match="no token for 'x'"):
        LLM(folder).generate("Āx")
