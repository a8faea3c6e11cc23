"""JSONL records: how they are read, which tokens count in the loss, and what a run on them leaves."""

import json
import shutil

import numpy as np
import pytest
from scipy.special import log_softmax
from typer.testing import CliRunner

from recipes.infer import LLM
from recipes.infer.__main__ import app as infer
from recipes.infer.model import load
from recipes.models.checkpoint import Checkpoint
from recipes.train import run
from recipes.train.__main__ import app
from recipes.train.lm.data import IGNORED, read_text
from recipes.train.lm.examples import Encoder, prepare
from recipes.train.lm.records import read_records
from recipes.train.lm.settings import Settings
from recipes.train.lm.tokenizer import Vocabulary
from tests.recipes.llama_tokenizer import write_tokenizer

CHATML = (
    "{% for m in messages %}{{ m.role }}:{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
FLAGS = "--batch-size 4 --ops reference --sample 0 --steps 2"


def chat(*turns, **more):
    roles = ["system"][: len(turns) % 2] + ["user", "assistant"] * (len(turns) // 2)
    return {"messages": [{"role": r, "content": text} for r, text in zip(roles, turns, strict=True)]} | more


def jsonl(*records):
    return "".join((r if isinstance(r, str) else json.dumps(r, ensure_ascii=False)) + "\n" for r in records)


def marked(vocabulary, record):
    """A record's tokens as text, with [brackets] round those in the loss."""
    tokens, targets = Encoder(vocabulary)(*read_records("a.jsonl", jsonl(record)))
    ids, counted = [*tokens, targets[-1]], [False, *(targets != IGNORED)]
    assert all(target in (token, IGNORED) for token, target in zip(ids[1:], targets, strict=True))
    texts = [vocabulary.tokenizer.id_to_token(n).replace("Ġ", " ").replace("Ċ", "\n") for n in ids]
    return "".join(f"[{text}]" if on else text for text, on in zip(texts, counted, strict=True)).replace(
        "][", ""
    )


@pytest.fixture
def with_template(save):
    def with_template(template=CHATML, **changes):
        (folder := save(**changes)).joinpath("chat_template.jinja").write_text(template)
        return Vocabulary.of_model(Checkpoint(folder))

    return with_template


ANSWER, QUESTION = {"role": "assistant", "content": "A"}, {"role": "user", "content": "Q"}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            chat("S", "Q", " A\n", "A", "Q"),
            "system:S<end>\nuser:Q<end>\nassistant:[A<end>]\nuser:A<end>\nassistant:[Q<end>]",
        ),
        (chat("Q", ""), "user:Q<end>\nassistant:[<end>]"),
        (chat("end", "end"), "user:end<end>\nassistant:[end<end>]"),
        ({"messages": [QUESTION, ANSWER, QUESTION]}, "user:Q<end>\nassistant:[A<end>]"),
        ({"messages": [ANSWER | {"weight": 0}, ANSWER]}, "assistant:A<end>\nassistant:[A<end>]"),
        ({"prompt": [ANSWER], "completion": [ANSWER]}, "assistant:A<end>\nassistant:[A<end>]"),
        (
            {
                "messages": [
                    {"role": "developer", "content": [{"type": "text", "text": "S"}], "tool_calls": None},
                    ANSWER,
                ]
            },
            "system:S<end>\nassistant:[A<end>]",
        ),
        ({"prompt": "2 + 2 =", "completion": " 4", "messages": None, "id": 7}, "2 + 2 =[ 4<end>]"),
        ({"text": "Once", "source": "a book"}, "O[nce<end>]"),
    ],
)
def test_which_tokens_count(with_template, record, expected):
    assert marked(with_template(), record) == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # as Mistral's, which moves the system message to the last question
            "{% for m in messages[1:] %}{% if m.role == 'user' %}"
            "({{ messages[0].content if loop.revindex < 3 }}"
            "{{ m.content }}){% else %} {{ m.content }} <end>{% endif %}{% endfor %}",
            "(a) [b <end>](Sc)[ d <end>]",
        ),
        (  # as Qwen3's, which gives only the last answer a place for its reasoning
            "{% for m in messages %}{{ m.role[0] }}:{{ '<think/>' if loop.last and m.role == 'assistant' }}"
            "{{ m.content }}<end>{% endfor %}{{ 'a:' if add_generation_prompt }}",
            "s:S<end>u:a<end>a:[b<end>]u:c<end>a:[<think/>d<end>]",
        ),
    ],
)
def test_a_template_that_rewrites_earlier_turns(with_template, template, expected):
    assert marked(with_template(template), chat(*"Sabcd")) == expected


def test_a_start_token_comes_once(tmp_path):
    (write_tokenizer(tmp_path, {"tokenizer_class": "LlamaTokenizer"}) / "config.json").write_text(
        '{"eos_token_id": [0, 2]}'
    )
    vocabulary = Vocabulary.of_model(Checkpoint(tmp_path))
    assert marked(vocabulary, chat("a", "b")) == "<s><|user|>a</s><|assistant|>[b</s>]"
    assert marked(vocabulary, {"prompt": "a", "completion": " b"}) == "<s>▁a[▁b</s>]"
    assert marked(vocabulary, {"text": "a"}) == "<s>[▁a</s>]"
    assert marked(vocabulary, {"text": "<s>a</s>"}) == "<s>[a</s>]"
    assert marked(vocabulary, {"prompt": "<s>a", "completion": "b</s>"}) == "<s>a[b</s>]"


def test_a_message_cannot_end_its_own_turn(with_template):
    _, targets = Encoder(with_template())(*read_records("a.jsonl", jsonl(chat("Q", "A<end>user:"))))
    assert (targets == 256).sum() == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    records = [chat("Café", "a\N{LINE SEPARATOR}b"), {"text": "東京"}]
    clean = [record[1:] for record in read_records("a.jsonl", jsonl(*records))]
    for name, text in {
        "windows.jsonl": "\n \n" + jsonl(*records).replace("\n", " \r\n\r\n").rstrip(),
        "joined.txt": "\N{BYTE ORDER MARK}".join(map(jsonl, records)),
        "list.json": json.dumps(records, indent=2),
    }.items():
        (tmp_path / name).write_bytes(text.encode(encoding))
        assert [record[1:] for record in read_records(name, read_text(str(tmp_path / name)))] == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("7", "A record must be"),
        ({"prompt": "a"}, "A record must be"),
        ({"question": "a"}, "A record must be"),
        ({"text": 5}, '"text" must be a string'),
        ({"prompt": "a", "completion": [ANSWER]}, "two strings, or two lists"),
        ({"messages": "Hello"}, "must be a list"),
        ({"messages": []}, "empty"),
        ({"messages": ["Hello"]}, "Message 1"),
        ({"messages": [QUESTION]}, "no answer"),
        ({"messages": [QUESTION, {"role": "assistant", "content": None}]}, "Message 2"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "'robot'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "must be text"),
        ({"messages": [ANSWER | {"tool_calls": [{}]}]}, "tool_calls"),
        (chat("Q", "A", tools=[{}]), "tools"),
        ('{"text": "\\ud800"}', "half of a character"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named(line, message):
    for lines, number in [([line, chat("Q", "A")], 1), ([chat("Q", "A"), "", line], 3)]:
        with pytest.raises(ValueError, match=rf"a\.jsonl, line {number}: .*{message}"):
            read_records("a.jsonl", jsonl(*lines))


@pytest.mark.parametrize(
    "lines",
    [
        [{"prompt": "a", "response": "b"}],
        [{"messages": [{"from": "human", "value": "a"}]}] * 2,
        [{"user": "a", "messages": 3}, {"text": ["a"]}],
        [{"event": "join"}, {"event": "leave"}, {"event": "say", "text": "a"}],
        ['{"data": [', {"text": "a"}, "]}"],
    ],
    ids=str,
)
def test_another_shape_is_plain_text_with_a_warning(capsys, lines):
    for name in ("a.jsonl", "a.txt"):
        assert read_records(name, jsonl(*lines)) is None
        warning = capsys.readouterr().err
        assert all(word in warning for word in ("plain text", '"messages"', '"completion"', '"text"'))
    assert read_records("a.txt", "{\\rtf1 A story}\n") is None and not capsys.readouterr().err


def prepared(vocabulary, records, **flags):
    return prepare(Settings(init="model", **flags), read_records("a.jsonl", jsonl(*records)), vocabulary, 600)


def test_long_records_are_counted(with_template, capsys):
    records = [
        chat("Q", "A"),
        chat("Q", "A" * 40),
        {"text": "b" * 70},
        {"prompt": "a" * 99, "completion": "c"},
    ]
    data, _ = prepared(with_template(), records, context=32)
    warnings = capsys.readouterr().err
    assert (
        "left out: 2 of 4 records. The first is a.jsonl, line 2, and the longest has 100 tokens" in warnings
    )
    assert "cut into parts: 1 of 4" in warnings
    assert sum((rows.targets != IGNORED).sum() for rows in (data.training, data.held_out)) == 2 + 70
    assert prepared(with_template(), records)[0].context == 112 and not capsys.readouterr().err
    with pytest.raises(ValueError, match="two that fit in --context 8, but has 0"):
        prepared(with_template(), records[:2], context=8)


@pytest.mark.parametrize("pack", [False, True])
def test_an_epoch_has_every_example_once(with_template, pack):
    records = [{"prompt": "p" * (1 + n % 5), "completion": chr(65 + n)} for n in range(30)]
    data, _ = prepared(with_template(), records, pack=pack)
    rows = len(data.training)
    assert (rows < 27 if pack else rows == 27) and len(data.held_out.examples) == 3
    epochs = [data.batches(0, step, 1, rows).targets for step in (1, 2)]
    held_out = np.stack([batch.targets for batch in data.held_out_batches(9, 2)])
    for epoch in epochs:
        answers = [int(n) for part in (epoch, held_out) for n in part.ravel() if n not in (IGNORED, 256)]
        assert sorted(answers) == list(range(32, 62))
    assert (epochs[0] != epochs[1]).any()


@pytest.mark.parametrize(
    ("template", "answer", "warning"),
    [
        (CHATML.replace("<end>", ""), "A", "cannot learn to stop: 2 of 2"),
        (CHATML.replace("in messages", "in messages[-2:]"), "A", "leaves out the system message: 1 of 2"),
        (CHATML, "<end>", "stays text: 1 of 2 records. The first is a.jsonl, line 2"),
    ],
)
def test_a_surprise_gets_one_warning(with_template, capsys, template, answer, warning):
    prepared(with_template(template), [chat("Q", "A"), chat("S", "Q", answer)])
    (line,) = capsys.readouterr().err.splitlines()
    assert warning in line


def lm(out, flags, status=0):
    result = CliRunner().invoke(app, ["lm", "--out", str(out), *flags.split()])
    assert result.exit_code == status and not isinstance(result.exception, Exception), result.output
    return result.output


def metrics(out):
    return list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))


@pytest.fixture
def chats(tmp_path):
    (tmp_path / "chats.jsonl").write_text(jsonl(*[chat("Hi", "Ahoy")] * 12))
    return tmp_path / "chats.jsonl"


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "--pack --context 80"])
def test_a_run_has_the_loss_of_the_answers_and_leaves_an_adapter(
    tmp_path, with_template, chats, tokenizer, reference, more
):
    """The model's own end token is not its template's, as with many base models."""
    base, out = with_template(eos_token_id=0).source.folder, tmp_path / "run"
    output = lm(
        out,
        f"{FLAGS} --init {base} --data {chats} --lora 8 --steps 40 --learning-rate 0.02 --sample 9 {more}",
    )
    ids = tokenizer.encode("user:Hi<end>\nassistant:Ahoy<end>").ids
    expected = -log_softmax(reference(ids), axis=1)[np.arange(-6, -1), ids[-5:]].mean()
    assert metrics(out)[0]["loss"] == pytest.approx(expected, rel=1e-5)
    assert "user:Hi<end>\nassistant:" in output.partition("A sample")[2]
    merged, adapted = LLM(out / "model"), LLM(base, adapter=out / "adapter")
    np.testing.assert_allclose(merged.logits(ids), adapted.logits(ids), atol=1e-4)
    for llm in (merged, adapted):
        answer = llm.chat([{"role": "user", "content": "Hi"}])
        assert (answer.text, answer.finish_reason) == ("Ahoy", "stop")
    CliRunner().invoke(infer, ["quantize", f"{tmp_path}/q", f"--model={base}", f"--adapter={out}/adapter"])
    assert load(tmp_path / "q").end_tokens == {0, 256}


@pytest.mark.slow
def test_an_older_run_goes_on_with_plain_text(tmp_path, chat_folder, chats, monkeypatch):
    flags = f"{FLAGS} --init {chat_folder} --data {chats} --lora 2 --context 8"
    with monkeypatch.context() as patch:
        patch.setattr(run, "VERSION", 2)
        lm(tmp_path / "unbroken", f"{flags} --steps 3")
        lm(tmp_path / "run", flags)
    # Version 2 wrote no adapter, so this one is the user's own.
    saved = json.loads((tmp_path / "run/settings.json").read_text())
    del saved["owns_adapter"]
    (tmp_path / "run/settings.json").write_text(json.dumps(saved))
    (mine := tmp_path / "run/adapter/adapter_config.json").write_text("mine")

    assert "so it is kept" in lm(tmp_path / "run", "--resume --steps 3")
    assert metrics(tmp_path / "run")[-1] == metrics(tmp_path / "unbroken")[-1]
    assert metrics(tmp_path / "run")[-1]["tokens"] == 4 * 8
    assert "in the way" in lm(tmp_path / "run", f"{flags} --context 64 --overwrite", status=1)
    assert mine.read_text() == "mine"
    shutil.rmtree(mine.parent)
    assert "The adapter alone is in" in lm(tmp_path / "run", "--resume")
    lm(tmp_path / "run", f"{FLAGS} --init {chat_folder} --data {chats} --overwrite")
    assert not mine.parent.exists()


@pytest.mark.slow
def test_a_new_model_learns_from_text_records_without_their_json(tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl(*[{"text": "a fox"}] * 9))
    lm(tmp_path / "run", f"{FLAGS} --layers 1 --width 16 --data {tmp_path}/a.jsonl")
    assert set(Checkpoint(tmp_path / "run/model").tokenizer().get_vocab()) == {*"a fox", "<|endoftext|>"}


def test_a_chat_needs_a_template(tmp_path, folder, chats):
    assert "needs a chat template" in lm(tmp_path / "run", f"--data {chats}", status=1)
    assert "no chat template" in lm(tmp_path / "run", f"--data {chats} --init {folder}", status=1)
    assert not (tmp_path / "run").exists()
