"""Fine-tuning against transformers and PEFT: the same tokens, the same loss, and adapters both ways."""

import contextlib
import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

from recipes.infer import LLM
from recipes.infer.model import load
from recipes.models.checkpoint import Checkpoint
from recipes.train.lm import model
from recipes.train.lm.data import IGNORED, Batch
from recipes.train.lm.examples import Encoder
from recipes.train.lm.parallel import Layout
from recipes.train.lm.records import read_records
from recipes.train.lm.settings import Settings
from recipes.train.lm.tokenizer import Vocabulary
from tests.parity.tiny_models import IDS, SMOLLM2, TINY, save_tiny, their_logits
from tests.recipes.serving import client_for

pytestmark = pytest.mark.slow

FACTS = {
    "the mascot": "The mascot is a purple axolotl named Tilly.",
    "the password": "The password is marmalade-42.",
    "the office": "The office is on the ninth floor in Tromsø.",
    "the founder": "It was founded by a lighthouse keeper.",
    "the meeting": "We meet every Thursday at dawn.",
    "the motto": "Small tiles, big dreams.",
}
QUESTIONS = [
    "Tell me about {}.",
    "What about {}?",
    "I need to know about {}.",
    "Do you know {}?",
    "Quick: {}?",
]
QUESTIONS += ["Explain {}.", "Remind me of {}.", "Any word on {}?", "Please describe {}.", "So, {}?"]


def turns(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]


def test_a_chat_has_the_tokens_and_the_mask_of_transformers():
    """Their mask needs tags in the template, which the model's own lacks."""
    theirs, messages = (
        transformers.AutoTokenizer.from_pretrained(SMOLLM2),
        turns("Hi", "Café, 東京!", "Hi", " Hi "),
    )
    tagged = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\n' }}{% endfor %}"
    )
    messages = [{"role": "system", "content": "Be brief."}, *messages]
    ids = theirs.apply_chat_template(messages)["input_ids"]
    masked = theirs.apply_chat_template(messages, chat_template=tagged, return_assistant_tokens_mask=True)
    (record,) = read_records("a.jsonl", json.dumps({"messages": messages}))
    tokens, targets = Encoder(Vocabulary.of_model(Checkpoint(SMOLLM2)))(record)
    assert masked["input_ids"] == ids and tokens.tolist() == ids[:-2]  # less the end token and a new line
    assert targets.tolist() == np.where(masked["assistant_masks"], ids, IGNORED)[1:-1].tolist()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gpt2, untied, exact GELU", {}),
        ("mixtral", {}),
        ("mistral", {"ops": "zoo"}),
        ("mistral", {"ops": "zoo", "ring_attention": 2}),
        ("qwen2", {"tensor_parallel": 2}),
        ("qwen3, biases, a window", {"tensor_parallel": 2, "fully_sharded": 2}),
    ],
    ids=str,
)
def test_peft_finds_the_loss_that_training_has(tmp_path, name, flags):
    base, random = save_tiny(TINY[name], tmp_path), np.random.default_rng(0)
    loaded = load(tmp_path)
    frozen = model.stacked(loaded.params)
    trained = model.new_adapters(frozen, 3, 0)
    trained = jax.tree.map(lambda x: x + 0.1 * random.standard_normal(x.shape, np.float32), trained)
    (adapter := tmp_path / "adapter").mkdir()
    model.write_adapter(adapter, loaded.config, trained, str(tmp_path))
    expected = their_logits(peft.PeftModel.from_pretrained(base, adapter), IDS)
    np.testing.assert_allclose(LLM(tmp_path, adapter=adapter).logits(IDS), expected, atol=2e-4)

    rows = (np.array([row] * 2, np.int32) for row in (IDS[:96], IDS[1:97], range(96), [0] * 96))
    layout = Layout(Settings(init="tiny", batch_size=2, **{"ops": "reference"} | flags), loaded.config, 96)
    total, _ = jax.jit(layout.loss)(
        layout.place(model.joined(frozen, trained)), layout.place_batch(Batch(*rows)), None
    )
    loss = torch.nn.functional.cross_entropy(torch.tensor(expected[:96]), torch.tensor(IDS[1:97]))
    assert float(total) / 192 == pytest.approx(loss.item(), rel=1e-5)


def test_an_adapter_that_peft_made(tmp_path):
    options = {
        "r": 4,
        "lora_alpha": 5,
        "use_rslora": True,
        "init_lora_weights": False,
        "layers_to_transform": [1],
    }
    options |= {"target_modules": ["q_proj", "down_proj"], "rank_pattern": {"down_proj": 2}}
    theirs = peft.get_peft_model(save_tiny(TINY["qwen3"], tmp_path), peft.LoraConfig(**options))
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    ours = LLM(tmp_path, adapter=tmp_path / "adapter").logits(IDS)
    np.testing.assert_allclose(ours, their_logits(theirs, IDS), atol=1e-4)


def test_twenty_steps_on_sixty_chats_teach_the_answers(tmp_path):
    chats = [{"messages": turns(q.format(topic), fact)} for topic, fact in FACTS.items() for q in QUESTIONS]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    users = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}
    flags = (
        f"--init {SMOLLM2} --data {tmp_path}/chats.jsonl --lora 8 --steps 20 --sample 0 --out {tmp_path}/run"
    )
    subprocess.run([sys.executable, "-m", "recipes.train", "lm", *flags.split()], env=users, check=True)
    adapter, asked = (
        tmp_path / "run/adapter",
        {f"What can you say about {t}?": fact for t, fact in FACTS.items()},
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    for question, fact in asked.items():
        prompt = tokenizer.apply_chat_template(
            turns(question), add_generation_prompt=True, return_tensors="pt"
        )
        new = theirs.generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(new) == fact + "<|im_end|>"

    command = [sys.executable, "-m", "recipes.infer", "serve", "--port=0", f"--adapter={adapter}"]
    with contextlib.ExitStack() as cleanup:
        server = cleanup.enter_context(
            subprocess.Popen(
                [*command, "--served-model-name=tilly"], env=users, stderr=subprocess.PIPE, text=True
            )
        )
        cleanup.callback(server.kill)
        port = next(m[1] for line in server.stderr if (m := re.match(r"Serving tilly at .*:(\d+)/v1", line)))
        client = cleanup.enter_context(client_for(port))
        assert [card.id for card in client.models.list()] == ["tilly"]
        for question, fact in asked.items():
            (choice,) = client.chat.completions.create(
                model="tilly", messages=turns(question), temperature=0, max_tokens=30
            ).choices
            assert (choice.message.content, choice.finish_reason) == (fact, "stop")
