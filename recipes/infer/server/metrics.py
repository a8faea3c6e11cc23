"""The server's figures, in Prometheus's format."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from recipes.infer.engine import Engine, Generation

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self._unanswered: dict[Generation, float] = {}
        self._prompt_tokens = Counter("zoo_prompt_tokens", "Tokens of prompts.", registry=self.registry)
        self._finished = Counter(
            "zoo_requests_finished", "Prompts ended.", ["reason"], registry=self.registry
        )
        self._wait = Histogram(
            "zoo_first_token_seconds",
            "From arrival to first token.",
            buckets=_SECONDS,
            registry=self.registry,
        )
        self.registry.register(self)

    def arrived(self, job: Generation) -> None:
        self._unanswered[job] = time.monotonic()
        self._prompt_tokens.inc(job.prompt_length)

    def look_at(self, job: Generation) -> None:
        """Call this after each step, until the job has ended."""
        if job in self._unanswered and job.new_tokens:
            self._wait.observe(time.monotonic() - self._unanswered.pop(job))
        if job.finish_reason:
            self._unanswered.pop(job, None)
            self._finished.labels(job.finish_reason).inc()

    def collect(self) -> Iterator[Metric]:
        now = self._engine.scheduler
        yield GaugeMetricFamily("zoo_requests_running", "Prompts that hold pages.", len(now.running))
        yield GaugeMetricFamily("zoo_requests_waiting", "Prompts that wait for their turn.", len(now.waiting))
        yield GaugeMetricFamily("zoo_kv_pages", "Pages in the KV cache.", len(now.pool.users))
        yield GaugeMetricFamily("zoo_kv_pages_used", "Pages that a request holds.", now.pool.in_use)
        yield CounterMetricFamily("zoo_preemptions", "Times that a request lost its pages.", now.preemptions)
        yield CounterMetricFamily("zoo_reused_tokens", "Tokens found in the cache.", now.reused_tokens)
        yield CounterMetricFamily("zoo_generated_tokens", "New tokens.", self._engine.generated_tokens)
