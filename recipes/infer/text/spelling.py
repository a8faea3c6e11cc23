"""The bytes that each token stands for. A tokenizer gives only text, which half a character is not."""

import functools
import json
import re

from tokenizers import Tokenizer

# A byte-level tokenizer shows a byte as the character of that number if it is visible. The rest are
# numbered from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + n): byte for n, byte in enumerate(_HIDDEN)}


class Spelling:
    """A tokenizer's vocabulary.

    Attributes:
        tokens: The bytes of each token, by its id.
        special: The tokens that are left out of a text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, added = tokenizer, tokenizer.get_added_tokens_decoder()
        self.special = frozenset(n for n, token in added.items() if token.special)
        decoder = json.dumps(json.loads(tokenizer.to_str())["decoder"])
        vocabulary = tokenizer.get_vocab()
        self.tokens = [b""] * (max(vocabulary.values(), default=-1) + 1)
        for token, n in vocabulary.items():
            if '"ByteLevel"' in decoder and set(token) <= _BYTE_OF.keys():
                self.tokens[n] = bytes(map(_BYTE_OF.__getitem__, token))
            elif '"ByteFallback"' in decoder and re.fullmatch("<0x[0-9A-F]{2}>", token):
                self.tokens[n] = bytes.fromhex(token[3:5])
            else:  # SentencePiece writes a space as ▁
                self.tokens[n] = (token.replace("▁", " ") if "\\u2581" in decoder else token).encode()

    def bytes(self, token: int) -> bytes:
        return self.tokens[token] if token < len(self.tokens) else b""

    def text(self, token: int) -> str:
        r"""A token that is not whole characters is shown as in OpenAI's API, such as bytes:\xe6\x9d."""
        try:
            return self.bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes(token))


spelling_of = functools.lru_cache(4)(Spelling)
