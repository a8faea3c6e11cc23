"""The three kinds of tokenizer: characters, byte pairs learnt from the data, and another model's."""

import dataclasses
import functools
import json
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from recipes.models.checkpoint import TEMPLATE, Checkpoint
from recipes.models.tokenizer import special_tokens, start_tokens
from recipes.text_files import read_text
from recipes.train.folder import VERSION

END = "<|endoftext|>"


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, the tokens that end and start a text, and the checkpoint that they came from, if any."""

    tokenizer: Tokenizer
    end_tokens: list[int]
    source: Checkpoint | None = None
    start_tokens: list[int] = dataclasses.field(default_factory=list)
    _known: set[str] = dataclasses.field(default_factory=set, repr=False, compare=False)

    @classmethod
    def of_characters(cls, text: str, *, with_end: bool) -> "Vocabulary":
        """One token for each character in the text: byte-pair encoding without any pairs."""
        tokenizer = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(set(text)))}, merges=[]))
        tokenizer.decoder = decoders.Fuse()
        if with_end:
            tokenizer.add_special_tokens([END])
        return cls(tokenizer, [tokenizer.get_vocab()[END]] if with_end else [])

    @classmethod
    def of_byte_pairs(cls, texts: Iterable[str], size: int) -> "Vocabulary":
        """As GPT-2's: start from the 256 bytes, and keep joining the commonest pair into a new token."""
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=size, initial_alphabet=alphabet, special_tokens=[END], show_progress=False
        )
        tokenizer.train_from_iterator(texts, trainer)
        return cls(tokenizer, [tokenizer.get_vocab()[END]])

    @classmethod
    def of_model(cls, source: Checkpoint, run_version: int = VERSION) -> "Vocabulary":
        """A run goes on with the tokens that it began with, and version 1 read only tokenizer.json."""
        if run_version == 1:
            return cls(source.stored_tokenizer(), sorted(source.end_tokens()), source)
        tokenizer = source.tokenizer()
        return cls(tokenizer, sorted(source.end_tokens()), source, start_tokens(tokenizer))

    @property
    def size(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1

    @functools.cached_property
    def text_end(self) -> int:
        """Of several end tokens, the one that the tokenizer's own settings name."""
        named = special_tokens(self.source.tokenizer_settings()).get("eos_token", "") if self.source else ""
        return next(
            (n for n in self.end_tokens if self.tokenizer.id_to_token(n) == named), self.end_tokens[0]
        )

    def require_characters(self, text: str) -> None:
        """Byte-pair encoding drops a character that it was not trained on."""
        for character in sorted(set(text) - self._known):
            if not character.isspace() and not self.tokenizer.encode(character, add_special_tokens=False).ids:
                raise ValueError(f"The tokenizer has no token for {character!r}, which is in the data.")
            self._known.add(character)

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The text of each file that transformers needs for this tokenizer. The source's are downloaded."""
        files = {"tokenizer.json": self.tokenizer.to_str(pretty=True)}
        settings: dict[str, object] = {}
        if self.end_tokens:
            settings["eos_token"] = self.tokenizer.id_to_token(self.end_tokens[0])
        if self.source:
            settings |= self.source.tokenizer_settings()
            settings.pop("auto_map", None)  # which points to Python code that is not copied
            if self.source.has(TEMPLATE):
                files[TEMPLATE] = read_text(self.source.path(TEMPLATE))
        settings |= {
            "tokenizer_class": "PreTrainedTokenizerFast",  # the one that follows tokenizer.json to the letter
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        return files | {"tokenizer_config.json": json.dumps(settings, indent=2) + "\n"}

    def write(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).write_bytes(text.encode())
