"""A replica's metrics. Names follow vLLM's where it has one.

Labels come only from the server's config, never from a request's text.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from specray.engine.engine import Engine
from specray.protocol.jobs import Job, Output

PREFIX = "specray:"
_SECONDS = (0.001, 0.0025, 0.005, *(0.01 * 2**power for power in range(17)))
_BY_DRAFT = ("profile", "proposer")
# Counted from the outputs: each name's labels and meaning.
_COUNTERS = {
    "prompt_tokens": (("profile",), "Tokens of prompts."),
    "generation_tokens": (("profile",), "Tokens generated."),
    "request_success": (("profile", "finished_reason"), "Answers that ended."),
    "prefix_cache_queries": (("profile",), "Prompt tokens looked up in the prefix cache."),
    "prefix_cache_hits": (("profile",), "Prompt tokens found there."),
    "spec_decode_num_drafts": (_BY_DRAFT, "Drafts that the target verified."),
    "spec_decode_num_proposed_tokens": (_BY_DRAFT, "Tokens drafted, before the planner's cut."),
    "spec_decode_num_draft_tokens": (_BY_DRAFT, "Draft tokens that the target verified."),
    "spec_decode_num_accepted_tokens": (_BY_DRAFT, "Draft tokens accepted."),
    "spec_decode_num_accepted_tokens_per_pos": ((*_BY_DRAFT, "position"), "The same, by position."),
}


def seconds_histogram(name: str, meaning: str) -> Histogram:
    return Histogram(
        f"{PREFIX}{name}_seconds", meaning, ["profile"], registry=None, buckets=_SECONDS
    )


@dataclass(slots=True)
class _JobTimes:
    job: Job
    arrived: float
    first_at: float = 0.0
    last_at: float = 0.0
    num_later_tokens: int = 0  # after those of the first step


class ReplicaMetrics:
    """Counts on the Router's event loop, not the engine's thread, so it slows no step."""

    def __init__(self) -> None:
        self._jobs: dict[str, _JobTimes] = {}  # by job id
        self._counts: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
        self._first_token = seconds_histogram(
            "time_to_first_token", "From a request's arrival at its replica."
        )
        self._per_token = seconds_histogram(
            "request_time_per_output_token", "An answer's mean, after its first token."
        )

    def begin(self, job: Job) -> None:
        self._jobs[job.id] = _JobTimes(job, time.monotonic())

    def record(self, output: Output) -> None:
        times, counts = self._jobs[output.id], self._counts
        profile, times.last_at = times.job.speculation.profile, time.monotonic()
        if times.first_at:
            times.num_later_tokens += len(output.token_ids)
        else:
            times.first_at = times.last_at
            if not times.job.output_ids:
                self._first_token.labels(profile).observe(times.first_at - times.arrived)
            for name in ("prompt_tokens", "prefix_cache_queries"):
                counts[name][profile,] += len(times.job.prompt_ids)
            counts["prefix_cache_hits"][profile,] += output.num_cached
        counts["generation_tokens"][profile,] += len(output.token_ids)
        proposers = output.node_proposers
        for proposer in set(proposers):
            counts["spec_decode_num_drafts"][profile, proposer] += 1
            counts["spec_decode_num_draft_tokens"][profile, proposer] += proposers.count(proposer)
            counts["spec_decode_num_accepted_tokens"][profile, proposer] += 0  # so that it shows
        for position, proposer in enumerate(proposers[: output.num_accepted]):
            counts["spec_decode_num_accepted_tokens"][profile, proposer] += 1
            counts["spec_decode_num_accepted_tokens_per_pos"][profile, proposer, str(position)] += 1

    def end(self, job_id: str, reason: str) -> None:
        times = self._jobs.pop(job_id)
        profile = times.job.speculation.profile
        self._counts["request_success"][profile, reason] += 1
        if times.num_later_tokens:
            seconds = (times.last_at - times.first_at) / times.num_later_tokens
            self._per_token.labels(profile).observe(seconds)

    def collect(
        self, engine: Engine, counters: Mapping[str, tuple[float, str]]
    ) -> Iterator[Metric]:
        """`counters` are the Router's own: each name's value and meaning."""
        counts: dict[str, Mapping[Any, int]] = {
            **self._counts,
            "spec_decode_num_proposed_tokens": dict(engine.speculator.totals.num_proposed),
        }
        for name, (labels, meaning) in _COUNTERS.items():
            family = CounterMetricFamily(PREFIX + name, meaning, labels=labels)
            for values, count in counts.get(name, {}).items():
                family.add_metric(values, count)
            yield family
        yield from (*self._first_token.collect(), *self._per_token.collect())

        scheduler, totals = engine.scheduler, engine.speculator.totals
        for name, (value, meaning) in {
            "target_passes": (totals.num_passes, "Steps of the target."),
            "verify_seconds": (totals.verify_s, "Time in the target's steps, prompts included."),
            "draft_seconds": (totals.draft_s, "Time that steps waited for a draft model or head."),
            "num_preemptions": (scheduler.num_preemptions, "Requests preempted for memory."),
            **counters,
        }.items():
            yield CounterMetricFamily(PREFIX + name, meaning, value)
        for name, (value, meaning) in {
            "num_requests_running": (len(scheduler.running), "Answers in the batch."),
            "num_requests_waiting": (engine.num_waiting, "Answers in the queue."),
            "kv_cache_usage_perc": (scheduler.cache.usage, "From 0 to 1."),
            "spec_decode_estimated_speedup": (totals.speed_up, "Over plain decoding, lately."),
        }.items():
            yield GaugeMetricFamily(PREFIX + name, meaning, value)
