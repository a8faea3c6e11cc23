"""`serve`, on the loopback address, driven by the `openai` client and by plain HTTP."""

import concurrent.futures
import contextlib
import json
import re
import socket

import openai
import pytest
import uvicorn
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatCreateParams
from openai.types.completion_create_params import CompletionCreateParamsBase
from typer.testing import CliRunner

from recipes.infer import LLM
from recipes.infer.__main__ import app
from recipes.infer.server import protocol
from recipes.infer.server.app import MAX_BODY_BYTES
from recipes.infer.server.origins import check_origin, is_allowed
from tests.recipes.serving import serving, wait_until

# The client calls /v1/completions deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "Hello", "max_tokens": 250, "ignore_eos": True}


@pytest.fixture
def server(chat_folder):
    with serving(chat_folder) as server:
        yield server


@pytest.fixture(scope="module")
def alone(chat_folder):
    return LLM(chat_folder, cache_tokens=256)


def test_sixteen_clients_on_a_small_pool(server, alone):
    def ask(n):
        """Chat or not, streamed or not, greedy or seeded. Every fourth hangs up early."""
        prompt, is_chat, streams, leaves = f"Question {n}" + "?" * n, n % 3 == 0, n % 2 == 1, n % 4 == 3
        options = {"model": "tiny", "max_tokens": 200 if leaves else 60, "temperature": n % 5 / 4, "seed": n}
        options |= {"stream": streams, "extra_body": {"ignore_eos": True}}
        messages = [{"role": "user", "content": prompt}]
        if is_chat:
            reply = server.client.chat.completions.create(messages=messages, **options)
        else:
            reply = server.client.completions.create(prompt=prompt, **options)
        text = ""
        for chunk in reply if streams else [reply]:
            (choice,) = chunk.choices
            text += (choice.delta if streams else choice.message).content if is_chat else choice.text
            if leaves:
                reply.close()
                break
        return messages if is_chat else prompt, text

    with concurrent.futures.ThreadPoolExecutor(16) as clients:
        replies = clients.map(ask, range(16))
        wait_until(lambda: server.metric("zoo_prompt_tokens_total") and len(server.engine._arrivals) == 16)
        server.run_freely()
        replies = list(replies)
    for n, (prompt, text) in enumerate(replies):
        expected = "".join(alone.stream(prompt, 200 if n % 4 == 3 else 60, n % 5 / 4, True, seed=n))
        assert text and (expected.startswith(text) if n % 4 == 3 else text == expected)
    wait_until(lambda: server.metric("zoo_first_token_seconds_count") == 16 and server.engine.is_idle)
    assert server.metric("zoo_kv_pages_used") == 0
    assert server.metric("zoo_preemptions_total") > 0
    assert server.metric("zoo_requests_finished_total", reason="cancelled") > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_its_pages(server, stream):
    connection = server.send("/v1/completions", ENDLESS | {"stream": stream})
    server.steps.release(2)
    wait_until(lambda: server.metric("zoo_generated_tokens_total") == 2)
    assert server.metric("zoo_kv_pages_used") == server.metric("zoo_requests_running") == 1
    connection.close()
    wait_until(lambda: server.metric("zoo_kv_pages_used") == 0)  # with no further step


def test_a_full_queue(server):
    first = server.send("/v1/completions", {"prompt": ["a"] * 16, "max_tokens": 1})
    wait_until(lambda: server.metric("zoo_prompt_tokens_total") == 16)
    with pytest.raises(openai.RateLimitError, match="holds 16"):
        server.client.completions.create(model="tiny", prompt="a")
    server.run_freely()
    with contextlib.closing(first):
        assert len(json.load(first.getresponse())["choices"]) == 16
    assert server.client.completions.create(model="tiny", prompt="a", max_tokens=1).usage.total_tokens == 2


def test_what_an_answer_holds(server, alone, tokenizer):
    server.run_freely()
    client, options = server.client, {"model": "tiny", "temperature": 0}
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]

    prompts = ["Hello", tokenizer.encode("Bye").ids]
    reply = client.completions.create(prompt=prompts, n=1, echo=False, presence_penalty=0, **options)
    expected = alone.generate(["Hello", "Bye"], 16)
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (n, completion.text, "length") for n, completion in enumerate(expected)
    ]
    assert (reply.object, reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        "text_completion",
        8,
        32,
    )

    whole = alone.chat(HELLO, 40).text
    stop = re.search(r"[ -~]", whole[2:])[0]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    options |= {"messages": parts, "stop": stop, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**options) as stream:
        reply = stream.get_final_completion()
    (choice,) = reply.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert choice.message.content == whole.partition(stop)[0]
    assert reply.usage.completion_tokens == len(alone.chat(HELLO, stop=stop).token_ids)

    events = server.fetch("/v1/completions", {"prompt": "a", "max_tokens": 0, "stream": True})[1]
    assert re.fullmatch(r'data: {.*"finish_reason": "length".*}\n\ndata: \[DONE\]\n\n', events)


def test_bad_requests_name_their_cause(server):
    text, chat, large = "/v1/completions", "/v1/chat/completions", b" " * (MAX_BODY_BYTES + 1)
    for path, body, status, cause in [
        (text, b"{", 400, "not JSON"),
        (text, b"\xff\xfe\xfd", 400, "not JSON"),
        (text, b"[" * 100_000, 400, "not JSON"),
        (text, b"[]", 400, "JSON object"),
        (text, large, 413, "limit of 1048576"),
        (text, iter([large[:9], large[9:]]), 413, "limit of 1048576"),  # chunked
        (text, {}, 400, "prompt: Field required"),
        (text, {"prompt": ""}, 400, "empty"),
        (text, {"prompt": []}, 400, "no token"),
        (text, {"prompt": 5}, 400, "prompt: it must be a string"),
        (text, {"prompt": [999]}, 400, "0 to 256, but got 999"),
        (text, {"prompt": [10**30]}, 400, "token_ids must be"),
        (text, {"prompt": "\ud800"}, 400, "UTF-8"),
        (text, {"prompt": ["a"] * 17}, 400, "17 prompts.*holds 16"),
        (text, {"prompt": "a" * 257}, 400, "257 tokens.*holds 256"),
        (text, {"prompt": "a", "max_tokens": 10**30}, 400, "at most 255"),
        (text, {"prompt": "a", "max_tokens": "9"}, 400, "max_tokens"),
        (text, {"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        (text, {"prompt": "a", "temperature": 10**400}, 400, "temperature"),
        (text, {"prompt": "a", "stop": ["a"] * 17}, 400, "stop.*16"),
        (text, {"prompt": "a", "best_of": 2}, 400, "best_of is not supported.*set it to 1"),
        (text, {"prompt": "a", "top_logprobs": 1}, 400, "top_logprobs is not supported"),
        (text, {"prompt": "a", "\ud800": 1}, 400, "string|not supported"),
        (text, {"prompt": "a", "model": "gpt-4"}, 404, "'tiny', not 'gpt-4'"),
        (chat, {"messages": []}, 400, "messages"),
        (chat, {"messages": ["Hello"]}, 400, r"messages\.0: it must be a JSON object"),
        (chat, {"messages": [{"role": "tool", "content": "a"}]}, 400, r"messages\.0\.role"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "type.*'text'"),
        (chat, {"messages": HELLO, "tools": [{}]}, 400, "tools is not supported"),
        (chat, {"messages": HELLO, "modalities": ["text", "audio"]}, 400, "modalities is not supported"),
        (chat, {"messages": HELLO, "reasoning_effort": "high"}, 400, "reasoning_effort is not supported"),
        (chat, {"messages": HELLO, "top_k": -2}, 400, "top_k"),
        (chat, None, 405, "POST /v1/completions"),
        ("/v1/embeddings", {}, 404, "no POST /v1/embeddings"),
    ]:
        got, reply = server.fetch(path, body)
        assert got == status, reply
        assert re.search(cause, json.loads(reply)["error"]["message"])
    assert server.engine.is_idle


def test_fields_that_ask_for_nothing_change_nothing(server):
    server.run_freely()
    options = {"model": "tiny", "max_tokens": 8, "seed": 1}
    plain = server.client.chat.completions.create(messages=HELLO, **options)
    part = {"type": "text", "text": "Hello", "prompt_cache_breakpoint": {"mode": "explicit"}}
    reply = server.client.chat.completions.create(
        messages=[{"role": "user", "content": [part], "name": "ada"}],
        metadata={"run": "7"},
        parallel_tool_calls=False,
        service_tier="auto",
        modalities=["text"],
        functions=[],
        function_call="none",
        safety_identifier="a",
        prompt_cache_key="b",
        prompt_cache_retention="in_memory",
        prompt_cache_options={"mode": "implicit"},
        prediction={"type": "content", "content": "Hi"},
        reasoning_effort="none",
        verbosity="medium",
        stream_options={"include_obfuscation": False},
        extra_body={"top_k": -1, "min_p": 0.0, "repetition_penalty": 1},
        **options,
    )
    assert reply.choices == plain.choices
    again = [*HELLO, plain.choices[0].message.model_dump(), *HELLO]
    assert server.client.chat.completions.create(messages=again, **options).choices


def test_every_field_of_the_client_is_taken_or_known_to_ask_for_something():
    theirs = {*CompletionCreateParamsBase.__annotations__, *ChatCreateParams.__annotations__}
    ours = {*protocol.TextBody.model_fields, *protocol.ChatBody.model_fields}
    assert theirs - ours - {*protocol._NOT_BUILT, *protocol._UNUSED} == {
        "audio",
        "moderation",
        "web_search_options",
    }


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize("include_usage", [True, False])
def test_usage_is_null_until_the_last_chunk(server, path, include_usage):
    server.run_freely()
    body = {"max_tokens": 3, "stream": True, "stream_options": {"include_usage": include_usage}}
    events = server.fetch(path, body | ({"messages": HELLO} if "chat" in path else {"prompt": "a"}))[1]
    chunks = [json.loads(chunk) for chunk in re.findall(r"data: ({.*})", events)]
    if include_usage:
        assert chunks.pop()["usage"]["total_tokens"] > 1
    assert {chunk.get("usage", "absent") for chunk in chunks} == {None if include_usage else "absent"}


def test_pages_of_other_sites_are_refused(server):
    """Only the header names these sites. Every request goes to the test's own server."""
    server.run_freely()
    body, plain = {"prompt": "a", "max_tokens": 1}, {"Content-Type": "text/plain"}
    for origin in [
        "http://page.example",
        "null",
        "http://localhost.example",
        "http://friend.example",
        "http://[",
    ]:
        status, reply = server.fetch("/v1/completions", body, Origin=origin, **plain)
        assert status == 403 and "--allow-origin" in json.loads(reply)["error"]["message"]
        assert server.fetch("/metrics", Origin=origin)[0] == 403
    assert server.metric("zoo_prompt_tokens_total") == 0
    for origin in ["http://localhost:3000", "http://app.localhost", "http://127.0.0.1:1", "http://[::1]:8"]:
        assert server.fetch("/v1/completions", body, Origin=origin, **plain)[0] == 200
    with contextlib.closing(server.send("/v1/completions", body, Origin="https://friend.example")) as sent:
        reply = sent.getresponse()
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, "https://friend.example")


def test_a_site_to_allow_is_written_as_browsers_do():
    assert check_origin("HTTPS://Friend.example:443/") == "https://friend.example"
    assert is_allowed("null", [check_origin("*")], "127.0.0.1")
    for text in ("friend.example", "https://friend.example/chat", ""):
        result = CliRunner().invoke(app, ["serve", "--model=.", f"--allow-origin={text}"])
        assert result.exit_code == 1 and "--allow-origin must be" in result.stderr


def test_the_server_outlives_a_failed_step(server, monkeypatch):
    server.run_freely()
    with monkeypatch.context() as patch:
        patch.setattr(server.engine.model, "_run", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="division by zero"):
            server.client.completions.create(model="tiny", prompt="a")
        with pytest.raises(openai.APIError, match="division by zero"):
            list(server.client.completions.create(model="tiny", prompt="a", stream=True))
    assert server.client.completions.create(model="tiny", prompt="a", max_tokens=1).usage.total_tokens == 2


def test_the_command_listens_on_loopback_and_names_a_busy_port(folder, monkeypatch):
    # Setting up logging closes the old handlers, and absl's would take pytest's standard error with it.
    monkeypatch.setattr(uvicorn.Config, "configure_logging", lambda _: None)
    monkeypatch.setattr(uvicorn.Server, "run", lambda _, sockets: print(sockets[0].getsockname()[0]))
    assert CliRunner().invoke(app, ["serve", f"--model={folder}", "--port=0"]).stdout == "127.0.0.1\n"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(app, ["serve", f"--model={folder}", f"--port={port}"])
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert f"127.0.0.1:{port}: Address already in use. Choose another --port" in line
