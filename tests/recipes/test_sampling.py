"""Penalties, biases, log-probabilities and JSON, from Python and from the command line."""

import json

import jsonschema
import numpy as np
import pytest
from scipy.special import log_softmax
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from typer.testing import CliRunner

from recipes.infer import LLM
from recipes.infer.__main__ import app
from recipes.infer.constraint import Constraint, SchemaError
from recipes.infer.engine import Generation
from recipes.infer.sampling import Sampling
from recipes.infer.text.spelling import Spelling
from recipes.train.lm.tokenizer import Vocabulary

SCHEMA = {
    "type": "object",
    "properties": {"é <end>": {"type": "string", "minLength": 2, "maxLength": 3}, "n": {"enum": [1, 12]}},
    "required": ["é <end>", "n"],
    "additionalProperties": False,
}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 0.5}, [4, -4.5, 1.5, 1]),
        ({"frequency_penalty": 0.5}, [4, -5, 1.5, 1]),
        ({"repetition_penalty": 2}, [2, -8, 1, 1]),
        ({"logit_bias": {0: -100, "3": 2}}, [-96, -4, 2, 3]),
    ],
)
def test_what_each_option_does_to_the_logits(options, expected):
    """The prompt is token 0, and the new tokens are 1, 2 and 1."""
    logits = np.array([4, -4, 2, 1], np.float32)
    assert Sampling(1, **options).adjust(logits, [0, 1, 2, 1], 1).tolist() == expected
    assert logits.tolist() == [4, -4, 2, 1]


def test_min_p_is_a_share_of_the_likeliest():
    logits, random = np.log([0.5, 0.26, 0.24]), np.random.default_rng(0)
    assert {Sampling(1, 1.0, min_p=0.5).choose(logits, random) for _ in range(100)} == {0, 1}


@pytest.mark.parametrize(
    "option",
    [
        {"min_p": 2},
        {"presence_penalty": float("nan")},
        {"frequency_penalty": "1"},
        {"repetition_penalty": 0},
        {"logit_bias": [1]},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {257: 1}},
        {"logprobs": True},
        {"logprobs": 21},
        {"n": 0},
        {"response_format": "json"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(llm, option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        llm.generate("a", **option)


def test_only_generate_gives_several_completions(llm):
    for method in (llm.chat, llm.stream):
        with pytest.raises(TypeError, match="does not take n"):
            method([{"role": "user", "content": "a"}], n=2)


def sentencepiece():
    tokens = ["<end>", "▁", '▁"', "▁{", '":', *(f"<0x{byte:02X}>" for byte in range(256)), '"', ":", "{"]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(left=1)]
    )
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


def characters(text='{}":, é<>endab12'):
    return Vocabulary.of_characters(text, with_end=False).tokenizer


def written(tokenizer, end_tokens, schema, seed):
    """By a model with random logits, and more of them than the tokenizer has tokens."""
    sampling = Sampling(100, 1.0, ignore_eos=True, seed=seed, response_format=as_format(schema))
    job, random = (
        Generation(tokenizer.encode("a").ids, sampling, tokenizer, end_tokens),
        np.random.default_rng(seed),
    )
    while not job.finish_reason:
        job.extend(random.normal(size=300).astype(np.float32))
    assert job.finish_reason == "stop"
    return json.loads(job.text)


def test_every_kind_of_tokenizer_writes_json(tokenizer):
    for each, end_tokens in [(tokenizer, {256}), (sentencepiece(), {0}), (characters(), set())]:
        for seed in range(20):
            jsonschema.validate(written(each, frozenset(end_tokens), SCHEMA, seed), SCHEMA)


def test_an_end_token_may_end_a_number(tokenizer):
    assert {written(tokenizer, frozenset({256}), {"enum": [1, 12]}, seed) for seed in range(20)} == {1, 12}


@pytest.mark.parametrize("missing", "{é:")
def test_a_model_that_lacks_a_character_says_so(missing):
    with pytest.raises(SchemaError, match="cannot be used"):
        written(characters('{}":, é<>endab12'.replace(missing, "")), frozenset(), SCHEMA, 0)


def test_the_tokens_of_a_text_spell_its_bytes(tokenizer):
    text = "Café 東京\n\t\x7f\xad"
    assert b"".join(map(Spelling(tokenizer).bytes, tokenizer.encode(text).ids)) == text.encode()
    assert (
        b"".join(map(Spelling(sentencepiece()).bytes, sentencepiece().encode(text).ids))
        == f" {text}".encode()
    )


@pytest.mark.slow
def test_a_schema_that_fails_on_the_way_ends_only_its_own_job(llm, monkeypatch):
    def fail(*_):
        raise SchemaError("too complex")

    monkeypatch.setattr(Constraint, "add", fail)
    jobs = [llm._intake.text("a", Sampling(3, response_format=each)) for each in (None, as_format(SCHEMA))]
    with pytest.raises(SchemaError):
        list(llm._engine.complete(jobs))
    assert [job.finish_reason for job in jobs] == ["length", "error"]


@pytest.mark.slow
def test_a_preempted_prompt_is_scored_once(folder, tokenizer, reference):
    small, ids = LLM(folder, cache_tokens=256), tokenizer.encode("The quick brown fox. " * 10).ids
    older, scored = (
        small._intake.tokens([7] * 31, Sampling(9, ignore_eos=True)),
        small._intake.tokens(ids, Sampling(0)),
    )
    scored.score_prompt()
    list(small._engine.complete([older, scored]))
    assert small._engine.scheduler.preemptions == 1
    expected = log_softmax(reference(ids), axis=1)[np.arange(len(ids) - 1), ids[1:]]
    np.testing.assert_allclose([each.logprob for each in scored.prompt_logprobs], expected, atol=1e-4)


def run(folder, command, *flags):
    return CliRunner().invoke(app, [command, "Hello", f"--model={folder}", *flags], catch_exceptions=False)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["generate", "chat", "endless"])
def test_the_commands_take_the_options(chat_folder, command):
    options = {
        "temperature": 1.0,
        "seed": 1,
        "min_p": 0.2,
        "presence_penalty": -0.5,
        "frequency_penalty": 0.2,
    }
    options |= {"repetition_penalty": 1.5, "max_new_tokens": 40}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    result = run(chat_folder, command, *flags, "--logit-bias=70=2.5", "--logit-bias=256=-100")
    prompt = [{"role": "user", "content": "Hello"}] if command == "chat" else "Hello"
    expected = "".join(LLM(chat_folder).stream(prompt, logit_bias={70: 2.5, 256: -100}, **options))
    assert result.stdout_bytes.decode() == expected + "\n"


@pytest.mark.slow
def test_choices_and_logprobs_as_jsonl(llm, folder, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    flags = ["--n=2", "--logprobs=1", "--temperature=1", "--seed=0", f"--json-schema={tmp_path}/schema.json"]
    rows = list(map(json.loads, run(folder, "generate", *flags).stdout.splitlines()))
    expected = llm.generate(
        "Hello", temperature=1.0, seed=0, n=2, logprobs=1, response_format=as_format(SCHEMA)
    )
    for row, completion in zip(rows, expected, strict=True):
        jsonschema.validate(json.loads(row["text"]), SCHEMA)
        assert [each["token_id"] for each in row["logprobs"]] == completion.token_ids
        assert [each["logprob"] for each in row["logprobs"]] == pytest.approx(
            [x.logprob for x in completion.logprobs], abs=1e-4
        )
    assert run(folder, "generate", "--json-object", "--max-new-tokens=2").stdout.startswith("{")


@pytest.mark.parametrize(
    ("flag", "schema", "message"),
    [
        ("--logit-bias=7", "", "as in 198=-100"),
        ("--min-p=2", "", "min_p must be"),
        ("--json-schema=s.json", "{", "is not JSON"),
        ("--json-schema=s.json", "[]", "must hold a JSON object"),
        ("--json-schema=s.json", '{"type": "text"}', "Invalid type"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_is_read(tmp_path, monkeypatch, flag, schema, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.json").write_text(schema)
    result = run(tmp_path, "generate", flag)
    assert result.exit_code == 1 and message in result.stderr and result.stderr.count("\n") == 1
