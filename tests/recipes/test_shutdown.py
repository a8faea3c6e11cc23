"""No client can keep `serve` alive. Each test starts its own server, on the loopback address."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# A model that takes a step only when it is given a line, and limits that a test can choose.
PROGRAM = """if True:
    import runpy, sys
    from recipes.infer import engine
    from recipes.infer.server import app as server
    from recipes.infer.server import shutdown
    def step(self, real=engine.Engine.step):
        print("waiting", file=sys.stderr, flush=True)
        sys.stdin.readline()
        return real(self)
    engine.Engine.step = step
    server.UPLOAD_SECONDS, shutdown.GRACE_SECONDS = {upload}, {grace}
    runpy.run_module("recipes.infer", run_name="__main__")
"""
BODY = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
NEVER, PATIENCE = 10_000, 120  # seconds


def read_until(process, pattern):
    return next(found for line in process.stderr if (found := re.search(pattern, line)))


@pytest.fixture
def start(folder):
    """Gives a server, and a client whose request it has begun to read."""
    with contextlib.ExitStack() as cleanup:

        def start(body, upload=NEVER, grace=NEVER):
            program = PROGRAM.format(upload=upload, grace=grace)
            command = [sys.executable, "-c", program, "serve", f"--model={folder}", "--port=0"]
            pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = cleanup.enter_context(subprocess.Popen(command, **pipes))
            cleanup.callback(process.kill)
            port = int(read_until(process, r"127\.0\.0\.1:(\d+)/v1")[1])
            client = cleanup.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
            head = f"Host: localhost\r\nExpect: 100-continue\r\nContent-Length: {len(BODY)}"
            client.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n".encode())
            assert b"100 Continue" in client.recv(1000)
            client.sendall(body)
            if body == BODY:
                read_until(process, "waiting")
            return process, client

        yield start


def assert_ends_quietly(process, number):
    assert process.wait(PATIENCE) in (-number, 128 + number)
    assert "Traceback" not in process.stderr.read()


def test_a_stalled_upload_is_dropped_in_time(start):
    assert b"408" in start(BODY[:5], upload=1)[1].recv(1000)


def test_a_stalled_upload_does_not_outlast_a_signal(start):
    process, client = start(BODY[:5])
    process.terminate()
    assert b"408" in client.recv(1000)
    assert_ends_quietly(process, signal.SIGTERM)


def test_an_answer_that_has_begun_is_finished(start):
    process, client = start(BODY)
    process.terminate()
    read_until(process, "Waiting for connections")
    process.stdin.close()
    assert b"200 OK" in client.recv(1000)
    assert_ends_quietly(process, signal.SIGTERM)


def test_an_answer_that_takes_too_long_is_dropped(start):
    process, _ = start(BODY, grace=1)
    process.terminate()
    assert_ends_quietly(process, signal.SIGTERM)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_ends_it_at_once(start, number):
    process, _ = start(BODY)
    process.send_signal(number)
    read_until(process, "Waiting for connections")
    process.send_signal(number)
    assert_ends_quietly(process, number)
