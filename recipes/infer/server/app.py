"""The HTTP server. One task steps the engine in a thread, and the requests' handlers wait for it."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator, Collection, Coroutine, Sequence
from typing import Any

import prometheus_client
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from recipes.infer.constraint import SchemaError
from recipes.infer.engine import Engine, Generation
from recipes.infer.intake import Intake, TooLong
from recipes.infer.server.answer import Answer
from recipes.infer.server.metrics import Metrics
from recipes.infer.server.origins import is_allowed
from recipes.infer.server.protocol import Body, ChatBody, Json, Refusal, TextBody, parse

MAX_BODY_BYTES = 2**20
UPLOAD_SECONDS = 30


class Service:
    """The engine, as the handlers share it. All methods run on the event loop."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine, self.max_queue, self.metrics = engine, max_queue, Metrics(engine)
        self._jobs: list[Generation] = []
        self._stepped = asyncio.Event()
        self._driver: asyncio.Task | None = None
        self._tasks: set[asyncio.Task] = set()  # the loop itself keeps no task alive
        self._uploads: set[asyncio.Timeout] = set()

    async def receive(self, request: Request) -> bytes:
        """The request's body, if it comes in time."""
        try:
            async with asyncio.timeout(UPLOAD_SECONDS) as deadline:
                self._uploads.add(deadline)
                return await _read_body(request)
        except TimeoutError:
            raise Refusal(408, "The body did not arrive in time. Send the request again.") from None
        finally:
            self._uploads.discard(deadline)

    def hurry_uploads(self) -> None:
        """The server is closing, so a body that is still on its way gets one more second."""
        for deadline in self._uploads:
            if not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time() + 1)

    def require_room(self, count: int) -> None:
        if count > self.max_queue:
            message = f"Got {count} prompts, counting each n times, but the queue holds {self.max_queue}."
            raise Refusal(400, message, "prompt")
        if len(self._jobs) + count > self.max_queue:
            message = f"The queue is full: it holds {self.max_queue} prompts. Try again soon."
            raise Refusal(429, message, code="rate_limit_exceeded")

    def submit(self, jobs: Sequence[Generation], request: Request) -> None:
        """Run the jobs, for as long as their client stays."""
        self.require_room(len(jobs))
        self._jobs += jobs
        for job in jobs:
            self.metrics.arrived(job)
        self.engine.submit(jobs)
        self._start(self._cancel_on_hang_up(jobs, request))
        if self._driver is None or self._driver.done():
            self._driver = self._start(self._drive())

    async def progress(self, jobs: Sequence[Generation]) -> AsyncIterator[tuple[int, str, str | None]]:
        """For each job with news: its number, its new text, and its finish reason if it has ended."""
        # An echo begins with the prompt's scores, so no choice can begin before they are there.
        while any(job.is_scoring_prompt and not job.finish_reason for job in jobs):
            await self._stepped.wait()
        shown = dict.fromkeys(range(len(jobs)), 0)
        while shown:
            stepped = self._stepped
            for n in list(shown):
                reason = jobs[n].finish_reason  # first, since the engine's thread may still add text
                new = jobs[n].pieces[shown[n] :]
                shown[n] += len(new)
                if isinstance(error := jobs[n].error, SchemaError):
                    raise Refusal(400, str(error), "response_format")
                if error:
                    raise Refusal(500, str(error))
                if reason:
                    del shown[n]
                if new or reason:
                    yield n, "".join(new), reason
            if shown:
                await stepped.wait()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _cancel_on_hang_up(self, jobs: Sequence[Generation], request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":  # which also follows a whole answer
            pass
        self.engine.cancel(jobs)

    async def _drive(self) -> None:
        while self._jobs or not self.engine.is_idle:
            try:
                await asyncio.to_thread(self.engine.step)
            except Exception as error:
                logging.getLogger("uvicorn.error").exception("A step of the model failed.")
                for job in self._jobs:
                    if not job.finish_reason:
                        job.fail(error)
            for job in self._jobs:
                self.metrics.look_at(job)
            self._jobs = [job for job in self._jobs if not job.finish_reason]
            self._stepped.set()
            self._stepped = asyncio.Event()


def create_app(
    name: str, engine: Engine, intake: Intake, max_queue: int, origins: Collection[str] = ()
) -> FastAPI:
    """The routes. `origins` are the sites, besides this machine's, whose pages may use them."""

    async def require_origin(request: Request) -> None:
        origin = request.headers.get("origin")
        if origin is not None and not is_allowed(origin, origins, request.scope["server"][0]):
            message = (
                f"Pages from {origin!r} may not use this server. To let them, start it with --allow-origin."
            )
            raise Refusal(403, message, code="origin_not_allowed")

    app = FastAPI(openapi_url=None, dependencies=[Depends(require_origin)])
    service = app.state.service = Service(engine, max_queue)
    if origins:  # without these headers, a browser keeps the answer from the page
        app.add_middleware(
            CORSMiddleware, allow_origins=list(origins), allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "pallas-zoo"}

    def require_model(asked: str | None) -> None:
        if asked not in (None, name):
            raise Refusal(
                404, f"This server has the model {name!r}, not {asked!r}.", "model", "model_not_found"
            )

    async def answer(kind: type[Body], request: Request) -> Response:
        body = parse(kind, await service.receive(request))
        require_model(body.model)
        service.require_room(body.size)  # before the work of tokenizing
        try:
            jobs = await asyncio.to_thread(body.jobs, intake)
        except SchemaError as error:
            raise Refusal(400, str(error), "response_format") from None
        except (ValueError, TypeError) as error:
            code = "context_length_exceeded" if isinstance(error, TooLong) else None
            raise Refusal(400, str(error), code=code) from None
        writer = await asyncio.to_thread(Answer, body, name, jobs, intake.tokenizer)
        service.submit(jobs, request)
        if body.stream:
            lines = _events(service, writer, body.stream_options.include_usage)
            return StreamingResponse(lines, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        async for _ in service.progress(jobs):
            pass
        return await asyncio.to_thread(lambda: _json(writer.whole()))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(TextBody, request)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(ChatBody, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> Response:
        require_model(asked)
        return _json(card)

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        return _json(refusal.body, refusal.status)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        routes = "POST /v1/completions and /v1/chat/completions, and GET /v1/models, /health and /metrics"
        message = f"There is no {request.method} {request.url.path}. The routes are {routes}."
        return _json(Refusal(error.status_code, message).body, error.status_code, error.headers)

    return app


async def _read_body(request: Request) -> bytes:
    """The body, counted as it comes, because a chunked one does not declare its size."""
    data, declared = bytearray(), int(request.headers.get("content-length", 0))
    with contextlib.suppress(ClientDisconnect):
        if declared <= MAX_BODY_BYTES:
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    break
    if max(declared, len(data)) > MAX_BODY_BYTES:
        raise Refusal(413, f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.")
    return bytes(data)


async def _events(service: Service, writer: Answer, with_usage: bool) -> AsyncIterator[str]:
    """The answer as server-sent events."""

    def event(data: Json) -> str:
        return f"data: {json.dumps(data)}\n\n"

    try:
        async for index, text, reason in service.progress(writer.jobs):
            for chunk in writer.chunks(index, text, reason):
                yield event(chunk | ({"usage": None} if with_usage else {}))
        if with_usage:
            yield event(writer.usage())
    except Refusal as refusal:  # too late for a status
        yield event(refusal.body)
    yield "data: [DONE]\n\n"


def _json(content: Json, status: int = 200, headers: Any = None) -> Response:
    # Unlike JSONResponse this escapes all but ASCII, so it can quote even a name that is not valid Unicode.
    return Response(json.dumps(content), status, headers, "application/json")
