"""The tokens of a text and of a conversation, as transformers gives them."""

import json

import pytest
import transformers

from recipes.models.chat import ChatTemplate
from recipes.models.checkpoint import Checkpoint
from tests.recipes.llama_tokenizer import CONVERSATION, write_tokenizer

TEXTS = ["a b", " a", "  a  b ", "a</s>b", "<s>a", "<s> a</s> b\n\nc"]
TOKENS = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "unk_token": "<unk>"}


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
@pytest.mark.parametrize("kind", ["LlamaTokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast", None])
@pytest.mark.parametrize(
    "settings",
    [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}, {"bos_token": "<unk>"}],
    ids=str,
)
def test_a_sentencepiece_tokenizer(tmp_path, model_type, kind, settings):
    write_tokenizer(tmp_path, settings | ({"tokenizer_class": kind} if kind else {}), TOKENS)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    theirs, checkpoint = transformers.AutoTokenizer.from_pretrained(tmp_path), Checkpoint(tmp_path)
    ours = checkpoint.tokenizer()
    assert [ours.encode(text).ids for text in TEXTS] == theirs(TEXTS).input_ids
    text = ChatTemplate(checkpoint, ours).render(CONVERSATION)
    expected = theirs.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
    assert ours.encode(text, add_special_tokens=False).ids == expected
