"""A tokenizer of single letters, in the form in which Llama 2's was published."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, processors

SPECIAL = ["<unk>", "<s>", "</s>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
    "<|assistant|>"
)
CONVERSATION = [{"role": "user", "content": "hi"}]


def write_tokenizer(folder, settings, token_map=None):
    vocabulary = {token: n for n, token in enumerate([*SPECIAL, *"▁\n.<|>/abcdefghijklmnopqrstuvwxyz"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE} | settings))
    if token_map is not None:
        (folder / "special_tokens_map.json").write_text(json.dumps(token_map))
    return folder
