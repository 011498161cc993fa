"""Prometheus metrics."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from polyport.remote.client import EngineClient
from polyport.remote.job import Job

_SECONDS = [float(f"{digit}e{power}") for power in range(-4, 3) for digit in (1, 2, 5)]


class Metrics:
    def __init__(self, engine: EngineClient) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._first_token = self._histogram("time_to_first_token", "From a request's arrival to its first token.")
        self._per_token = self._histogram("time_per_output_token", "A request's mean time for each later token.")
        self._latency = self._histogram("e2e_request_latency", "From a request's arrival until it was sent.")
        self._prompt = self._counter("prompt_tokens", "Tokens in the prompts that ran.")
        self._cached = self._counter("prefix_cache_hit_tokens", "Those among them that came from the cache.")
        self._finished = self._counter("answers", "Answers, by how they ended.", "finish_reason")
        self._refused = self._counter("errors", "Errors returned, by status.", "status")
        self.queue_length = 0

    def count_job(self, job: Job, arrived_at: float) -> None:
        for answer in job.answers:
            self._finished.labels(answer.output.finish_reason or "abort").inc()
        if job.first_token_at:
            self._first_token.observe(job.first_token_at - arrived_at)
            self._latency.observe(time.monotonic() - arrived_at)
            prompt, cached = job.prompt_usage()
            self._prompt.inc(prompt)
            self._cached.inc(cached)
        if (later := max(len(answer.output.token_ids) for answer in job.answers) - 1) > 0:
            self._per_token.observe((job.last_token_at - job.first_token_at) / later)

    def count_error(self, status: int) -> None:
        self._refused.labels(status).inc()

    def collect(self) -> Iterator[Metric]:
        now = self._engine.statistics
        for name, help, value in (
            ("num_requests_running", "Answers that hold pages.", now.running),
            ("num_requests_waiting", "Answers that wait in the engine.", now.waiting),
            ("queue_length", "What counts towards --max-queue-length.", self.queue_length),
            ("kv_cache_pages", "The size of the cache.", now.pages),
            ("kv_cache_used_pages", "Pages that running answers hold.", now.used_pages),
            ("kv_cache_usage_ratio", "Their share of the cache.", now.used_pages / now.pages),
        ):
            yield GaugeMetricFamily(f"polyport_{name}", help, value)
        for name, help, value in (
            ("generation_tokens", "Tokens in answers.", self._engine.generated_tokens),
            ("preemptions", "Times that an answer gave up its pages.", now.preemptions),
            ("draft_tokens", "Drafts that were verified.", now.verified_drafts),
            ("accepted_draft_tokens", "Those among them that were right.", now.accepted_drafts),
        ):
            yield CounterMetricFamily(f"polyport_{name}", help, value)

    def _histogram(self, name: str, help: str) -> Histogram:
        return Histogram(f"polyport_{name}_seconds", help, buckets=_SECONDS, registry=self.registry)

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"polyport_{name}", help, labels, registry=self.registry)
