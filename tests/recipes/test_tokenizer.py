"""Special tokens and leading spaces, wherever a model's files state them. tests/parity asks transformers."""

import json

import pytest
from tokenizers import Tokenizer, processors

from recipes.models.chat import ChatTemplate
from recipes.models.checkpoint import Checkpoint
from recipes.models.tokenizer import start_tokens
from tests.recipes.llama_tokenizer import CONVERSATION, write_tokenizer

OWN = {"bos_token": "<s>", "eos_token": {"content": "</s>", "normalized": False}}


@pytest.mark.parametrize(
    ("settings", "token_map"),
    [
        ({}, OWN),
        ({"bos_token": "<unk>"}, OWN),
        ({"added_tokens_decoder": {}}, OWN),
        ({"added_tokens_decoder": {}} | OWN, {"bos_token": "<unk>"}),
        ({"tokenizer_class": "LlamaTokenizerFast"}, None),
    ],
    ids=["only in the map", "an older model", "a newer model", "a stale map", "only in the class"],
)
def test_the_template_gets_the_special_tokens(tmp_path, settings, token_map):
    checkpoint = Checkpoint(write_tokenizer(tmp_path, settings, token_map))
    text = ChatTemplate(checkpoint, checkpoint.tokenizer()).render(CONVERSATION)
    assert text == "<s><|user|>hi</s><|assistant|>"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"legacy": False}, "▁ a </s> b"),
        ({}, "▁ a </s> b"),
        ({"legacy": True}, "▁ a </s> ▁ b"),
        ({"add_prefix_space": False}, "a </s> b"),
        ({"legacy": False, "tokenizer_class": "PreTrainedTokenizerFast"}, "▁ a </s> ▁ b"),
    ],
)
def test_where_a_space_is_added(tmp_path, settings, expected):
    folder = write_tokenizer(tmp_path, {"tokenizer_class": "LlamaTokenizer"} | settings)
    assert Checkpoint(folder).tokenizer().encode("a</s>b").tokens == ["<s>", *expected.split()]


def test_a_named_token_is_not_split_even_if_tokenizer_json_does_not_add_it(tmp_path):
    path = write_tokenizer(tmp_path, {}, OWN) / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"added_tokens": []}))
    assert Checkpoint(tmp_path).tokenizer().encode("a</s>").tokens == ["<s>", "▁", "a", "</s>"]


@pytest.mark.parametrize(
    ("form", "expected"), [("<s> $A", [1]), ("$A </s>", []), ("</s> <s> $A </s>", [2, 1]), (None, [])]
)
def test_start_tokens_are_those_before_the_text(tmp_path, form, expected):
    tokenizer = Tokenizer.from_file(str(write_tokenizer(tmp_path, {}) / "tokenizer.json"))
    tokenizer.post_processor = (
        processors.TemplateProcessing(form, special_tokens=[("<s>", 1), ("</s>", 2)])
        if form
        else processors.ByteLevel()
    )
    assert start_tokens(tokenizer) == expected
