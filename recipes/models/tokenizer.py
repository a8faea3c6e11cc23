"""What a model's other files add to its tokenizer.json. The rules are those of transformers 5."""

from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

# The special tokens of each `tokenizer_class`, for files that name none.
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(["eos_token", "pad_token", "unk_token"], "<|endoftext|>"),
}
_PLACEHOLDER = 2**32 - 1  # no token's id


def merged_settings(config: dict[str, Any], token_map: dict[str, Any]) -> dict[str, Any]:
    """tokenizer_config.json, with the special tokens of special_tokens_map.json and of its class."""
    is_older = "added_tokens_decoder" not in config  # from the time when the map had the last word
    named = special_tokens(token_map)
    settings = config | named if is_older else named | config
    return _DEFAULT_TOKENS.get(_class(config), {}) | settings


def special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The text of each token that has a role, such as "bos_token"."""
    texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in settings.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def apply_settings(tokenizer: Tokenizer, settings: dict[str, Any], model_type: Any) -> None:
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    named = set(special_tokens(settings).values()) - added
    tokenizer.add_special_tokens(sorted(text for text in named if tokenizer.token_to_id(text) is not None))

    # SentencePiece writes a space as ▁, and puts one before the text. Older files also put one after each
    # special token, which is right only for a model that says `legacy`. Mistral's files stand as they are.
    is_llama = _class(settings) == "LlamaTokenizer" and model_type not in ("mistral", "mixtral")
    if is_llama and tokenizer.token_to_id("▁") is not None:
        where = "always" if settings.get("legacy") else "first"
        where = "never" if settings.get("add_prefix_space") is False else where
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=where, split=False)


def start_tokens(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before every text, such as <s>."""
    if tokenizer.post_processor is None:
        return []
    text = tokenizer.encode("", add_special_tokens=False)
    text.pad(1, pad_id=_PLACEHOLDER)  # so that what comes before the text differs from what comes after
    ids = tokenizer.post_process(text).ids
    return ids[: ids.index(_PLACEHOLDER)]


def _class(settings: dict[str, Any]) -> str:
    return str(settings.get("tokenizer_class")).removesuffix("Fast")
