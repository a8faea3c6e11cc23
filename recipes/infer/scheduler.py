"""Continuous batching (Yu and others, 2022): decide afresh at every step which tokens the model reads.

    plan()       every request that is decoding gets one token, and prompts share one chunk
    ...          the model reads those tokens, and their keys and values go into the requests' pages
    advance()    notes that they are cached

Requests start in their order of arrival, once there are pages for the whole prompt. When a growing request
finds no page, the youngest is *preempted*: it gives up its pages, keeps its tokens, and waits to read them
again. So the oldest always gets on. This is plain Python, and knows nothing of the model.
"""

import dataclasses
from collections import deque
from typing import NamedTuple

from recipes.infer.pages import PagePool, page_name


@dataclasses.dataclass(eq=False)
class Request:
    """A text on its way through the model.

    Attributes:
        tokens: The prompt, and then each new token as it is chosen.
        reuses_prefix: Whether it may skip the tokens that it finds in the cache.
        pages: Its row of the block table.
        cached: How many of its tokens have their keys and values in those pages.
        leader: An earlier request with the same prompt. This one waits until it can share that one's pages.
    """

    tokens: list[int]
    reuses_prefix: bool = True
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0
    _names: list[bytes] = dataclasses.field(default_factory=list, repr=False)
    leader: "Request | None" = dataclasses.field(default=None, repr=False)

    def page_names(self, page_size: int) -> list[bytes]:
        """The name of each page that its tokens fill."""
        for start in range(len(self._names) * page_size, len(self.tokens) - page_size + 1, page_size):
            self._names.append(page_name(b"".join(self._names[-1:]), self.tokens[start : start + page_size]))
        return self._names


class Piece(NamedTuple):
    """The model is to read `request.tokens[start:stop]`."""

    request: Request
    start: int
    stop: int


class Scheduler:
    """Shares a pool of pages, and each step of the model, among requests.

    Args:
        pages: The size of the pool. Every request must fit in it alone.
        page_size: The tokens in a page.
        chunk: The most tokens of prompts in a step, so that a long prompt does not stall the others.
        max_running: The most requests that hold pages at once.
    """

    def __init__(self, pages: int, page_size: int, chunk: int, max_running: int) -> None:
        self.pool, self.page_size, self.chunk = PagePool(pages), page_size, chunk
        self.max_running = max_running
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.preemptions = self.reused_tokens = 0

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Drop a request, finished or not, and free its pages."""
        (self.running if request in self.running else self.waiting).remove(request)
        for page in reversed(request.pages):  # a text's end is overwritten before its start
            self.pool.release(page)
        request.pages, request.cached = [], 0

    def plan(self) -> list[Piece]:
        """What the model reads in the next step. There are pages for all of it."""
        self._grow()
        pieces, room, n = [], self.chunk, 0
        while n < len(self.running) or (room and self._admit()):
            request, n = self.running[n], n + 1
            size = min(len(request.tokens) - request.cached, self.chunk)
            if size == 1 or size <= room:
                pieces.append(Piece(request, request.cached, request.cached + size))
            if size > 1:
                room = max(room - size, 0)  # if it did not fit, no later prompt overtakes it
        return pieces

    def advance(self, piece: Piece) -> None:
        """Note that the model has read a piece."""
        request, start, stop = piece
        request.cached = stop
        names = request.page_names(self.page_size)
        for n in range(start // self.page_size, stop // self.page_size):
            self.pool.publish(request.pages[n], names[n])

    def reset(self) -> None:
        """Start every request again, on a cache that holds nothing."""
        self.waiting.extendleft(reversed(self.running))
        self.running, self.pool = [], PagePool(len(self.pool.users))
        for request in self.waiting:
            request.pages, request.cached = [], 0

    def _pages_for(self, request: Request) -> int:
        return -(-len(request.tokens) // self.page_size)

    def _grow(self) -> None:
        """Give a page to each request whose newest token needs one."""
        for request in list(self.running):
            while request.pages and len(request.pages) < self._pages_for(request):
                if self.pool.free:
                    request.pages.append(self.pool.take())
                else:
                    youngest = self.running[-1]  # which may be this very request
                    self.remove(youngest)
                    self.waiting.appendleft(youngest)
                    self.preemptions += 1

    def _admit(self) -> bool:
        """Start the request that has waited longest, if there is room."""
        if not self.waiting or len(self.running) >= self.max_running:
            return False
        request = self.waiting[0]
        if (leader := request.leader) and leader.pages and leader.cached < len(leader.tokens) - 1:
            return False
        shared = self._cached_prefix(request) if request.reuses_prefix else []
        fresh = self._pages_for(request) - len(shared)
        if fresh + sum(page in self.pool.free for page in shared) > len(self.pool.free):
            return False
        request.pages = [self.pool.share(page) for page in shared] + [self.pool.take() for _ in range(fresh)]
        request.cached = len(shared) * self.page_size
        self.reused_tokens += request.cached
        self.running.append(self.waiting.popleft())
        return True

    def _cached_prefix(self, request: Request) -> list[int]:
        """The pages that already hold a request's start. The last token is always read, for its logits."""
        pages = []
        for name in request.page_names(self.page_size)[: self._pages_for(request) - 1]:
            if name not in self.pool.by_name:
                break
            pages.append(self.pool.by_name[name])
        return pages
