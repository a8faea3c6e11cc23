"""The fields that evaluation harnesses and applications send, through the `openai` client."""

import concurrent.futures
import json
import re
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from scipy.special import log_softmax
from tokenizers import Tokenizer, normalizers, processors

from tests.recipes.serving import serving, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

HELLO = [{"role": "user", "content": "Hello"}]
TEXT = "The café in 東京 opens at nine. " * 6  # two chunks, and characters of several tokens
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 4},
        "age": {"type": "integer", "minimum": 18, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "犬"]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


@pytest.fixture
def server(chat_folder):
    with serving(chat_folder, cache_tokens=600, max_queue=256) as server:
        server.run_freely()
        yield server


def complete(server, prompt, **options):
    return server.client.completions.create(model="tiny", prompt=prompt, **options)


def chat(server, **options):
    return server.client.chat.completions.create(model="tiny", messages=HELLO, **options)


@pytest.mark.parametrize("new", [0, 1, 5])
def test_echo_scores_the_prompt_even_when_it_is_cached(server, llm, tokenizer, reference, new):
    prompt = tokenizer.encode(TEXT).ids
    (written,) = llm.generate(TEXT, new)
    ids = prompt + written.token_ids
    expected = log_softmax(reference(ids), axis=1)[:-1]
    for given in (TEXT, prompt):
        (choice,) = complete(server, given, max_tokens=new, temperature=0, echo=True, logprobs=3).choices
        found = choice.logprobs
        assert (choice.text, choice.finish_reason) == (TEXT + written.text, "length")
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        np.testing.assert_allclose(
            found.token_logprobs[1:], expected[np.arange(len(ids) - 1), ids[1:]], atol=1e-4
        )
        best = [list(top.values())[:3] for top in found.top_logprobs[1:]]
        np.testing.assert_allclose(best, -np.sort(-expected)[:, :3], atol=1e-4)
        assert [
            top[t] for t, top in zip(found.tokens, found.top_logprobs, strict=True) if top
        ] == found.token_logprobs[1:]
        assert found.tokens[6:10] == ["f", "bytes:\\xc3", "bytes:\\xa9", " "]
        starts = [n for n, character in enumerate(TEXT) for _ in character.encode()]
        assert found.text_offset[: len(prompt) + 1] == starts + [len(TEXT)][:new]


def test_offsets_follow_the_prompt_as_it_was_sent(save):
    """This tokenizer joins an e and its accent, adds a start token, and trims spaces from its offsets."""
    tokenizer = Tokenizer.from_file(str((folder := save()) / "tokenizer.json"))
    tokenizer.normalizer = normalizers.NFC()
    start = processors.TemplateProcessing("<end> $A", special_tokens=[("<end>", 256)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), start])
    tokenizer.save(str(folder / "tokenizer.json"))
    with serving(folder) as server:
        server.run_freely()
        (choice,) = complete(server, "e\u0301 ab", max_tokens=1, echo=True, logprobs=0).choices
    assert choice.logprobs.text_offset[:3] == [0, 0, 0] and choice.logprobs.text_offset[4:] == [3, 4, 5]


def test_echo_of_one_token_and_echo_without_scores(server):
    (choice,) = complete(server, "a", max_tokens=0, echo=True, logprobs=0).choices
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.token_logprobs) == ("a", ["a"], [None])
    (choice,) = complete(server, "abc", max_tokens=0, echo=True).choices
    assert (choice.text, choice.logprobs) == ("abc", None)


@pytest.mark.parametrize("new", [0, 12])
def test_a_stream_adds_up_to_the_whole_answer(server, new):
    options = {"max_tokens": new, "seed": 3, "echo": True, "logprobs": 2, "n": 2}
    whole = complete(server, [TEXT, "Bye"], **options).choices
    chunks = [chunk.choices[0] for chunk in complete(server, [TEXT, "Bye"], stream=True, **options)]
    assert [choice.index for choice in whole] == [0, 1, 2, 3]
    for choice in whole:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        for name in ("tokens", "text_offset", "token_logprobs"):
            joined = [x for chunk in own for x in getattr(chunk.logprobs, name)]
            assert joined == pytest.approx(getattr(choice.logprobs, name), abs=1e-4)


def test_a_chats_logprobs_are_the_models_own(server, tokenizer, reference):
    """Whatever the temperature and the bias."""
    a = tokenizer.token_to_id("a")
    options = {"max_tokens": 3, "temperature": 0.5, "logit_bias": {str(a): 100}, "n": 2}
    options |= {"model": "tiny", "messages": HELLO, "logprobs": True, "top_logprobs": 20}
    with server.client.chat.completions.stream(**options | {"stop": "aaa"}) as stream:
        streamed = stream.get_final_completion()
    whole = server.client.chat.completions.create(**options)
    expected = log_softmax(reference(tokenizer.encode("user:Hello<end>assistant:aa").ids), axis=1)[-3:]
    for choice in (*whole.choices, *streamed.choices):
        content = choice.logprobs.content
        assert choice.message.role == "assistant"
        assert [(each.token, each.bytes) for each in content] == [("a", [97])] * 3
        np.testing.assert_allclose([each.logprob for each in content], expected[:, a], atol=1e-4)
        best = [[other.logprob for other in each.top_logprobs] for each in content]
        np.testing.assert_allclose(best, -np.sort(-expected)[:, :20], atol=1e-4)
    assert chat(server, max_tokens=1, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []


def test_choices_share_their_prompts_pages(chat_folder, llm):
    prompt, options = "x" * 100, {"max_tokens": 9, "seed": 1, "extra_body": {"ignore_eos": True}}
    with serving(chat_folder) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        reply = pool.submit(complete, server, prompt, n=4, **options)
        server.steps.release(2)
        wait_until(lambda: server.metric("zoo_generated_tokens_total") == 5)
        assert (server.metric("zoo_kv_pages_used"), server.metric("zoo_reused_tokens_total")) == (
            3 + 4,
            3 * 96,
        )
        server.run_freely()
        texts, usage = [choice.text for choice in reply.result().choices], reply.result().usage
        assert complete(server, prompt, **options).choices[0].text == texts[0]
    assert len(set(texts)) == 4 and (usage.prompt_tokens, usage.completion_tokens) == (100, 36)
    assert texts == [each.text for each in llm.generate(prompt, 9, 1.0, True, seed=1, n=4)]


@pytest.mark.parametrize(
    "option",
    [
        {"min_p": 0.5},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.3},
        {"logit_bias": {"70": 6}},
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_sampling_option_arrives(server, llm, option):
    (choice,) = complete(
        server, "Hello", max_tokens=60, seed=1, extra_body=option | {"ignore_eos": True}
    ).choices
    plain, changed = (llm.generate("Hello", 60, 1.0, True, seed=1, **more)[0].text for more in ({}, option))
    assert choice.text == changed != plain


def test_a_hundred_answers_fit_their_schema_and_leave_their_neighbours_alone(chat_folder, llm):
    prompts, free = [f"Question {n}" for n in range(8)], {"max_tokens": 70, "seed": 2}
    with (
        serving(chat_folder, cache_tokens=2048, max_queue=128) as server,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        neighbours = pool.submit(complete, server, prompts, extra_body={"ignore_eos": True}, **free)
        wait_until(lambda: len(server.engine._arrivals) == 8)
        answers = pool.submit(chat, server, n=100, seed=0, response_format=as_format(SCHEMA))
        wait_until(lambda: len(server.engine._arrivals) == 108)
        server.steps.release(5)
        wait_until(lambda: server.metric("zoo_requests_running") == 32)
        server.run_freely()
        texts = [choice.message.content for choice in answers.result().choices]
        assert {choice.finish_reason for choice in answers.result().choices} == {"stop"}
        alone = [llm.generate(prompt, 70, 1.0, True, seed=2)[0].text for prompt in prompts]
        assert [choice.text for choice in neighbours.result().choices] == alone
    assert len(set(texts)) == 100
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_the_client_parses_an_answer_into_its_class(server):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        tame: bool | None

    class Owner(pydantic.BaseModel):
        pet: Pet

    reply = server.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Owner, seed=0)
    assert isinstance(reply.choices[0].message.parsed.pet, Pet)


def test_any_object(server, tokenizer):
    brief = {tokenizer.token_to_id(character): bias for character, bias in {'"': 9, "}": 8}.items()}
    reply = chat(server, n=10, seed=0, response_format={"type": "json_object"}, logit_bias=brief)
    found = [json.loads(choice.message.content) for choice in reply.choices]
    assert {type(each) for each in found} == {dict} and any(found)


def chain(count, depth=1):
    """Definitions that each hold the next one, inside `depth` objects."""
    parts = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(count)}
    for _ in range(depth):
        parts = {name: {"additionalProperties": part} for name, part in parts.items()}
    return {"$defs": parts | {f"{count}": True}, "$ref": "#/$defs/0"}


def test_the_deepest_schema_within_the_limits(server):
    (choice,) = chat(server, max_tokens=2, response_format=as_format(chain(6, depth=82))).choices
    assert choice.message.content.startswith(tuple('{["-0123456789tfn'))


def test_each_limit_is_named(server):
    nested = SCHEMA
    for _ in range(200):
        nested = {"items": nested}
    for options, cause in [
        ({"n": 0}, "n: .* 1"),
        ({"n": 129}, "n: .* 128"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs: .* 20"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"echo": True}, "echo is not supported"),
        ({"presence_penalty": 2.1}, "presence_penalty: .* 2"),
        ({"frequency_penalty": -3}, "frequency_penalty: .* -2"),
        ({"repetition_penalty": 0}, "repetition_penalty: .* 0.01"),
        ({"min_p": 1.5}, "min_p: .* 1"),
        ({"logit_bias": {"1": 101}}, "logit_bias.* 100"),
        ({"logit_bias": {"257": 1}}, "token 257.*0 to 256"),
        ({"logit_bias": {"-1": 1}}, "token of logit_bias"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "logit_bias.* 1024"),
        ({"response_format": {"type": "yaml"}}, "response_format must be"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "response_format must be"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "response_format must be"),
        ({"response_format": as_format({"type": "text"})}, "Invalid type: text"),
        ({"response_format": as_format({"type": "integer", "minimum": 2, "maximum": 1})}, "Unsatisfiable"),
        (
            {"response_format": as_format({"uniqueItems": True, "x-guidance": {"lenient": True}})},
            "uniqueItems",
        ),
        ({"response_format": as_format({"$ref": "other.json"})}, "other.json"),
        ({"response_format": as_format({"$ref": "#"})}, "nothing .* fits"),
        ({"response_format": as_format({"oneOf": [{"type": "integer"}, {"type": "number"}]})}, "Use anyOf"),
        ({"response_format": as_format(nested)}, "recursion"),
        ({"response_format": as_format({"const": "a" * 2**16})}, "limit is 65536"),
        ({"response_format": as_format(chain(1000))}, "objects, but the limit is 500"),
        (
            {"response_format": as_format({"patternProperties": dict.fromkeys(map(str, range(51)), True)})},
            "limit is 50",
        ),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            chat(server, extra_body=options)
        assert re.search(cause, refusal.value.body["message"]), options.keys()
    for prompt, options, cause in [
        ("a", {"logprobs": 21}, "logprobs: .* 20"),
        (["a"] * 3, {"n": 100}, "300 prompts.*holds 256"),
        ("a" * 500, {"n": 128, "logprobs": 20, "echo": True}, "limit is 1048576"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            complete(server, prompt, **options)
    assert server.metric("zoo_prompt_tokens_total") == 0
    assert server.fetch("/health") == (200, '{"status": "ok"}')
