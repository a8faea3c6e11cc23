"""A server on the loopback address, with the `openai` client and plain HTTP to drive it."""

import contextlib
import http.client
import json
import socket
import threading
import time

import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from recipes.infer.commands.loading import load_engine
from recipes.infer.server.app import create_app


def client_for(port):
    url, direct = f"http://127.0.0.1:{port}/v1", openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct)


class Server:
    """By default with a pool of 8 pages, and a queue of 16. Each step needs a permit from `steps`."""

    def __init__(self, folder, port, cache_tokens=256, max_queue=16):
        self.engine, intake = load_engine(str(folder), "float32", None, None, cache_tokens)
        self.port, self.steps, step = port, threading.Semaphore(0), self.engine.step
        self.engine.step = lambda: self.steps.acquire(timeout=120) and step()
        self.app = create_app("tiny", self.engine, intake, max_queue, origins=["https://friend.example"])
        self.client = client_for(port)

    def run_freely(self):
        self.steps.release(100_000)

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def fetch(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        return sum(s.value for f in families for s in f.samples if (s.name, s.labels) == (name, labels))


@contextlib.contextmanager
def serving(folder, **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(folder, listener.getsockname()[1], **options)
        running = uvicorn.Server(uvicorn.Config(server.app, log_config=None))
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        try:
            with server.client:
                yield server
        finally:
            server.run_freely()
            running.should_exit = True
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
