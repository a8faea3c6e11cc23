"""The engine: the scheduler plans a step, the model reads it, and each request takes what it came for.

It has no thread of its own. Whoever waits for a result calls `step`, and that moves every request on.
"""

import contextlib
import numbers
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from recipes.infer.code_cache import keep_compiled_code
from recipes.infer.model import Model
from recipes.infer.paged_model import CHUNK, PAGE_SIZE, ROWS, PagedModel, bytes_per_token, pool_dtype
from recipes.infer.sampling import Sampling
from recipes.infer.scheduler import Piece, Request, Scheduler
from recipes.infer.text.tokens import StopStrings, TextStream
from recipes.models.config import Config


class Job(Request):
    """A request, and how it ended: `finish_reason` is "stop", "length", "cancelled" or "error"."""

    finish_reason: str | None = None
    error: Exception | None = None

    def fail(self, error: Exception) -> None:
        self.error, self.finish_reason = error, "error"


class Scoring(Job):
    """Wants the logits at every position. After a preemption, `visit` is given some of them again."""

    def __init__(self, tokens: list[int], visit: Callable[[int, np.ndarray], None]) -> None:
        super().__init__(tokens, reuses_prefix=False)
        self.visit = visit


class Generation(Job):
    """Wants new tokens. Their text collects in `pieces`."""

    def __init__(self, prompt: list[int], sampling: Sampling, tokenizer: Any, end_tokens: frozenset) -> None:
        super().__init__(list(prompt))
        self.prompt_length, self.sampling = len(prompt), sampling
        self.pieces: list[str] = []
        self.finish_reason = None if sampling.max_new_tokens else "length"
        self._end_tokens = frozenset() if sampling.ignore_eos else end_tokens
        self._random = np.random.default_rng(sampling.seed)  # its own, so that neighbours cannot change it
        self._text, self._stops = TextStream(tokenizer, prompt), StopStrings(sampling.stop)

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def extend(self, logits: np.ndarray) -> None:
        token = self.sampling.choose(logits, self._random)
        self.tokens.append(token)
        is_end = token in self._end_tokens
        is_last = is_end or len(self.tokens) - self.prompt_length == self.sampling.max_new_tokens
        if piece := self._stops.add(self._text.add(token, is_last=is_last), is_last):
            self.pieces.append(piece)
        if is_last or self._stops.found:
            self.finish_reason = "stop" if is_end or self._stops.found else "length"


class Engine:
    """Runs jobs on one model and one cache. Any thread may call any method.

    Args:
        model: From `load`.
        cache_tokens: The room in the cache, which is rounded up to whole pages.
        quantize_cache: "int8" keeps keys and values in 8 bits.
    """

    def __init__(self, model: Model, cache_tokens: int | None = None, quantize_cache: str | None = None):
        keep_compiled_code()
        dtype = pool_dtype(model.dtype, quantize_cache)
        pages = -(-_cache_tokens(cache_tokens, model.config, dtype) // PAGE_SIZE)
        self.model = PagedModel(model, pages, dtype)
        self.scheduler = Scheduler(pages, PAGE_SIZE, CHUNK, max_running=ROWS[-1])
        self.capacity = pages * PAGE_SIZE
        self.generated_tokens = 0
        self._arrivals: deque[Job] = deque()
        self._stepping = threading.Lock()

    @property
    def is_idle(self) -> bool:
        return not (self._arrivals or self.scheduler.waiting or self.scheduler.running)

    def submit(self, jobs: Sequence[Job]) -> None:
        """Each job must fit in the model's context and in `capacity`."""
        self._arrivals.extend(jobs)

    def cancel(self, jobs: Sequence[Job]) -> None:
        """End jobs and free their pages: at once, or else as soon as the present step is over."""
        for job in jobs:
            job.finish_reason = job.finish_reason or "cancelled"
        if self._stepping.acquire(blocking=False):
            try:
                self._sweep()
            finally:
                self._stepping.release()

    def step(self) -> list[Piece]:
        """Run the model once. Gives the pieces that it read."""
        with self._stepping:
            try:
                self._sweep()
                pieces = self.scheduler.plan()
                self._read(pieces)
                self._sweep()
            except BaseException:  # such as Ctrl-C in a notebook, perhaps while a pool was donated
                self.model.pools = []
                self.scheduler.reset()
                raise
        return pieces

    def run(self, jobs: Sequence[Job]) -> Generator[None, None, None]:
        """Step until the jobs are done, and pause after each step. Giving up cancels them."""
        try:
            self.submit(jobs)
            for job in jobs:
                while not job.finish_reason:
                    self.step()
                    yield
                if job.error:
                    raise job.error
        finally:
            self.cancel(jobs)

    def complete(self, jobs: Sequence[Generation]) -> Iterator[Generation]:
        """Run the jobs together, and give each as soon as it and those before it are done."""
        with contextlib.closing(self.run(jobs)) as steps:
            for job in jobs:
                while not job.finish_reason:
                    next(steps, None)
                if job.error:
                    raise job.error
                yield job

    def stream(self, job: Generation) -> Iterator[str]:
        """Run a job, and give its text as it is written."""
        shown = 0
        with contextlib.closing(self.run([job])) as steps:
            for _ in steps:
                while shown < len(job.pieces):
                    yield job.pieces[shown]
                    shown += 1
        yield from job.pieces[shown:]  # what another caller's steps added

    def score(self, tokens: list[int], visit: Callable[[int, np.ndarray], None]) -> None:
        """Call `visit(start, logits)` for each chunk of the tokens, so that no more are in memory at once."""
        for _ in self.run([Scoring(tokens, visit)] if tokens else []):
            pass

    def _read(self, pieces: list[Piece]) -> None:
        jobs = [
            job for job, start, _ in pieces if isinstance(job, Generation) and start == len(job.tokens) - 1
        ]
        if jobs and len(jobs) == len(pieces):  # the usual step: all are decoding
            logits = self.model.decode(pieces)
            for piece in pieces:
                self.scheduler.advance(piece)
            self._extend(jobs, logits)
            return
        ready = {}
        for piece, x in zip(pieces, self.model.read(pieces), strict=True):
            self.scheduler.advance(piece)
            job, is_read = piece.request, piece.stop == len(piece.request.tokens)
            if isinstance(job, Scoring):
                job.visit(piece.start, self.model.logits(x))
                if is_read:
                    job.finish_reason = "length"
            elif isinstance(job, Generation) and is_read:
                ready[job] = x[-1]  # the only position that needs logits
        if ready:
            self._extend(list(ready), self.model.logits(np.stack(list(ready.values()))))

    def _extend(self, jobs: list[Generation], all_logits: np.ndarray) -> None:
        for job, logits in zip(jobs, all_logits, strict=True):
            if np.isfinite(logits).all():
                job.extend(logits)
                self.generated_tokens += 1
            else:
                cause = f"its weights are damaged, or overflow {self.model.dtype}"
                job.fail(FloatingPointError(f"The model's logits are not finite: {cause}."))

    def _sweep(self) -> None:
        """Hand the scheduler the jobs that have come, and take away those that have ended."""
        while self._arrivals:
            self.scheduler.add(self._arrivals.popleft())
        for job in (*self.scheduler.running, *self.scheduler.waiting):
            if isinstance(job, Job) and job.finish_reason:
                self.scheduler.remove(job)


def _cache_tokens(asked: int | None, config: Config, dtype: str) -> int:
    each = bytes_per_token(config, dtype)
    if asked is None:  # the whole context, unless that is very long and takes over 1 GiB
        return min(max(config.max_position_embeddings, 4096), max(8192, 2**30 // each))
    if not isinstance(asked, numbers.Integral) or asked < 1:
        raise ValueError(f"cache_tokens must be a whole number of at least 1, but got {asked!r}.")
    if jax.default_backend() == "cpu" and hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if int(asked) * each > memory:
            raise ValueError(
                f"cache_tokens={asked} needs {int(asked) * each // 2**20} MiB, but this machine has "
                f"{memory // 2**20} MiB. Ask for fewer."
            )
    return int(asked)
