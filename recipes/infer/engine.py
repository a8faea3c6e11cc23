"""The engine: the scheduler plans a step, the model reads it, and each request takes what it came for.

It has no thread of its own. Whoever waits for a result calls `step`, and that moves every request on.
"""

import contextlib
import numbers
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence

import jax
import numpy as np

from recipes.infer.code_cache import keep_compiled_code
from recipes.infer.constraint import SchemaError
from recipes.infer.jobs import Generation, Job, Scoring
from recipes.infer.model import Model
from recipes.infer.paged_model import CHUNK, PAGE_SIZE, ROWS, PagedModel, bytes_per_token, pool_dtype
from recipes.infer.scheduler import Piece, Scheduler
from recipes.models.config import Config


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
            elif isinstance(job, Generation):
                if job.is_scoring_prompt:
                    with _failing_alone(job):
                        job.visit(piece.start, self.model.require_finite(self.model.logits(x)))
                if is_read and not job.finish_reason:
                    ready[job] = x[-1]  # the only position that a new token needs logits for
        if ready:
            self._extend(list(ready), self.model.logits(np.stack(list(ready.values()))))

    def _extend(self, jobs: list[Generation], all_logits: np.ndarray) -> None:
        for job, logits in zip(jobs, all_logits, strict=True):
            with _failing_alone(job):
                job.extend(self.model.require_finite(logits))
                self.generated_tokens += 1

    def _sweep(self) -> None:
        """Hand the scheduler the jobs that have come, and take away those that have ended."""
        while self._arrivals:
            self.scheduler.add(self._arrivals.popleft())
        for job in (*self.scheduler.running, *self.scheduler.waiting):
            if isinstance(job, Job) and job.finish_reason:
                self.scheduler.remove(job)


@contextlib.contextmanager
def _failing_alone(job: Job) -> Iterator[None]:
    """An error in one job's logits or schema ends that job, and not the others in its step."""
    try:
        yield
    except (FloatingPointError, SchemaError) as error:
        job.fail(error)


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
