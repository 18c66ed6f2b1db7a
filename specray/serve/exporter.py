"""The page at /metrics: all replicas' metrics, and the Gateway's own."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from specray.api.record import CANCELLED, RequestRecord
from specray.errors import CODES
from specray.serve.metrics import PREFIX, seconds_histogram


class MetricsExporter:
    def __init__(self, model_name: str) -> None:
        self.num_errors = Counter(dict.fromkeys(CODES, 0))  # a rate needs the 0 before a first one
        self._model_name = model_name
        self._total = seconds_histogram("e2e_request_latency", "From arrival to the reply's end.")
        self._queue = seconds_histogram("request_queue_time", "Until an engine began to read it.")
        self._most_replicas = 0  # that one scrape has seen
        self._num_restarts = 0
        self._seen: set[str] = set()
        self._families: dict[str, Metric] = {}

    def count(self, record: RequestRecord) -> None:
        if record.error and record.error != CANCELLED:
            self.num_errors[record.error] += 1
        elif not record.error and record.finish_reasons:
            self._total.labels(record.profile).observe(record.total_s)
        if record.queue_s is not None:
            self._queue.labels(record.profile).observe(record.queue_s)

    def render(
        self, by_replica: Mapping[str, Iterable[Metric]], num_resumed: int, is_config_refused: bool
    ) -> bytes:
        self._seen |= by_replica.keys()
        self._most_replicas = max(self._most_replicas, len(by_replica))
        # The difference falls when a replica that missed a scrape answers again.
        self._num_restarts = max(self._num_restarts, len(self._seen) - self._most_replicas)
        self._families = {}
        for family in self._collect_own(len(by_replica), num_resumed, is_config_refused):
            self._add(family)
        for replica, families in by_replica.items():
            for family in families:
                self._add(family, replica=replica)
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def _collect_own(
        self, num_replicas: int, num_resumed: int, is_config_refused: bool
    ) -> Iterator[Metric]:
        for name, value, meaning in [
            ("num_replicas", num_replicas, "That can serve."),
            ("config_refused", is_config_refused, "1 if the last user_config was refused."),
        ]:
            yield GaugeMetricFamily(PREFIX + name, meaning, value)
        for name, value, meaning in [
            ("replica_restarts", self._num_restarts, "Seen by scrapes."),
            ("requests_resumed", num_resumed, "Times that a request lost its replica and went on."),
        ]:
            yield CounterMetricFamily(PREFIX + name, meaning, value)
        errors = CounterMetricFamily(f"{PREFIX}request_errors", "Failed requests.", labels=["code"])
        for code, count in self.num_errors.items():
            errors.add_metric([code], count)
        yield from (errors, *self._total.collect(), *self._queue.collect())

    def _add(self, family: Metric, **labels: str) -> None:
        empty = Metric(family.name, family.documentation, family.type)
        merged = self._families.setdefault(family.name, empty)
        for name, own, value, *_ in family.samples:
            if not name.endswith("_created"):
                merged.add_sample(name, {"model_name": self._model_name, **labels, **own}, value)
