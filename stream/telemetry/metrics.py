"""A worker's Prometheus metrics. Each pool process sends its counts with a batch's answers."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise, repeat
from operator import add, attrgetter
from typing import NamedTuple

import prometheus_client
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rankstream.features.runtime.stats import BatchStats
from rankstream.models.packages.manifest import Manifest
from rankstream.ranking.messages.responses import Answer
from rankstream.ranking.pipeline.drift import Histograms
from rankstream.stream.telemetry.drift import DriftWindow
from rankstream.stream.telemetry.live import OUTCOMES, ViewStatus, worst_reports
from rankstream.stream.telemetry.traffic import RecentCauses, Traffic, TrafficWindow

CONTENT_TYPE = prometheus_client.CONTENT_TYPE_LATEST
_MOST_UNKNOWN_FIELDS = 100
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class WorkerStatus(NamedTuple):
    """What is read off the worker when Prometheus asks."""

    ready: bool
    packages: Mapping[str, Manifest]
    restarts: int
    lag: Mapping[int, int] = {}
    refusals: Mapping[str, int] = {}
    unrecorded: int = 0
    has_state_trouble: bool = False
    live: Sequence[ViewStatus] = ()
    awaiting_schema: int = 0
    manifests: Mapping[str, Manifest] = {}
    """Those of `packages`, and of the variants."""


class Metrics:
    """The metrics of one worker, for use on one thread.

    Counts are plain numbers, which cost less than the library's.
    """

    def __init__(self, algorithms: Sequence[str]) -> None:
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        stages = Histogram(
            "rankstream_stage_seconds",
            "A batch's time in a stage.",
            ["stage"],
            registry=self._registry,
            buckets=_SECONDS,
        )
        self._stage: Callable[[str], Histogram] = cache(stages.labels)
        self._batch_size = Histogram(
            "rankstream_batch_size", "Requests in a batch.", registry=self._registry, buckets=(1, 2, 4, 8, 16, 31, 32)
        )
        self._latency = Histogram(
            "rankstream_request_seconds",
            "From a request's Kafka time until its response is handed to the producer.",
            registry=self._registry,
            buckets=_SECONDS,
        )
        self._requests = Counter({(algorithm, "ok", ""): 0 for algorithm in algorithms})
        self.shadows = Counter[str]()
        self.http_requests = Counter({"shed": 0, "abandoned": 0})
        self._keys_asked = self._keys_missed = 0
        self._actions = Counter[str]()
        self._unknown_fields = Counter[tuple[str, str]]()
        self._missing: dict[tuple[str, tuple[str, ...]], list[int]] = {}
        self._status = WorkerStatus(ready=False, packages={}, restarts=0)
        self._window, self._drift = TrafficWindow(), DriftWindow()
        self.causes = RecentCauses()

    def count(
        self,
        arrivals_ms: Sequence[int | None],
        started: float,
        answers: Sequence[Answer],
        stats: BatchStats,
        histograms: Sequence[Histograms] = (),
    ) -> None:
        """Count one batch, which was taken up at `started`, by `time.time`."""
        now, arrivals = time.time(), [arrival / 1000 for arrival in arrivals_ms if arrival]
        for arrival in arrivals:
            self._latency.observe(max(0, now - arrival))
        self._requests.update((a.algorithm or "", a.status, a.problem.code if a.problem else "") for a in answers)
        for key in ((answer.algorithm or "", name) for answer in answers for name in answer.unknown_fields):
            has_room = key in self._unknown_fields or len(self._unknown_fields) < _MOST_UNKNOWN_FIELDS
            self._unknown_fields[key if has_room else (key[0], "(other)")] += 1
        self.causes.add(answers)
        self._batch_size.observe(len(answers))
        self.time("queue", max(0, started - min(arrivals, default=started)))
        for stage, seconds in stats.seconds.items():
            self.time(stage, seconds)
        for sampled in histograms:
            self._drift.add(sampled)
        self._keys_asked += stats.keys_asked
        self._keys_missed += stats.keys_missed
        for algorithm, actions, names, missing in stats.values:
            self._actions[algorithm] += actions
            self._missing[algorithm, names] = list(map(add, missing, self._missing.get((algorithm, names), repeat(0))))

    def time(self, stage: str, seconds: float) -> None:
        """Record the time of a stage. This method may be called from any thread."""
        self._stage(stage).observe(seconds)

    def traffic(self) -> Traffic:
        """The traffic of the last minute."""
        statuses = Counter[str]()
        for (_, status, _), count in self._requests.items():
            statuses[status] += count
        (family,) = self._latency.collect()
        within = [0, *(int(sample.value) for sample in family.samples if "le" in sample.labels)]
        counts = (high - low for low, high in pairwise(within))
        return self._window.advance(statuses, {limit * 1000: next(counts) for limit in _SECONDS})

    def drift(self, manifests: Mapping[str, Manifest]) -> dict[str, dict[str, float]]:
        """The distance of each feature from its training, by package, for those that have had enough requests."""
        distances: dict[str, dict[str, float]] = {}
        for _, package, name, distance in self._drift.distances(manifests):
            distances.setdefault(package, {})[name] = round(distance, 3)
        return distances

    def render(self, status: WorkerStatus) -> bytes:
        """The text of `/metrics`."""
        self._status = status
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The metrics that are kept as plain numbers, for the library's registry."""
        now, packages = self._status, self._status.packages
        missing = Counter[tuple[str, str]]()
        for (algorithm, names), counts in self._missing.items():  # A feature that two models read is named twice.
            missing.update({(algorithm, name): count for name, count in zip(names, counts, strict=True)})
        yield _counter("requests", "Requests answered.", "algorithm status cause", self._requests)
        yield _counter(
            "unknown_fields", "Requests with this undeclared field.", "algorithm field", self._unknown_fields
        )
        yield _counter("cache_keys", "Table keys looked up.", "", {(): self._keys_asked})
        yield _counter("cache_misses", "Table keys that had to be fetched.", "", {(): self._keys_missed})
        yield _counter("actions", "Actions scored.", "algorithm", {(name,): n for name, n in self._actions.items()})
        yield _counter("missing_values", "Actions scored with this feature missing.", "algorithm feature", missing)
        yield _counter(
            "shadow_requests",
            "Requests that came while shadows ran.",
            "fate",
            {(k,): n for k, n in self.shadows.items()},
        )
        fates = {(fate,): n for fate, n in (*self.http_requests.items(), ("unrecorded", now.unrecorded))}
        yield _counter("http_requests", "HTTP requests that were not both answered and recorded.", "fate", fates)
        yield _gauge(
            "state_trouble", "Whether the parameters topic is away or lacks a state.", "", {(): now.has_state_trouble}
        )
        yield _counter("refusals", "Packages refused.", "algorithm", {(name,): n for name, n in now.refusals.items()})
        yield _counter("process_restarts", "Pool processes replaced.", "", {(): now.restarts})
        yield _gauge("awaiting_schema", "Requests that wait for the schema registry.", "", {(): now.awaiting_schema})
        yield _gauge("ready", "Whether it is ready, and Kafka is not away.", "", {(): now.ready})
        yield _gauge(
            "lag", "Requests past the committed offset.", "partition", {(str(p),): n for p, n in now.lag.items()}
        )
        yield from _live_metrics(worst_reports(now.live))
        distances = {
            (manifest.algorithm, package, name): distance
            for manifest, package, name, distance in self._drift.distances({**packages, **now.manifests})
        }
        meaning = "The distance of a feature's latest values, or of the scores, from those of training."
        yield _gauge("drift", meaning, "algorithm parameters feature", distances)
        serving = {
            (manifest.algorithm, manifest.version, package, manifest.label): 1 for package, manifest in packages.items()
        }
        yield _gauge("package_info", "The package that serves.", "algorithm version parameters label", serving)
        ages = {(package.algorithm,): time.time() - package.created / 1000 for package in packages.values()}
        yield _gauge("package_age_seconds", "Since the package that serves was built.", "algorithm", ages)


def _live_metrics(views: Sequence[ViewStatus]) -> Iterator[Metric]:
    for name, meaning, value in (
        ("live_lag", "Records of a live table or a counter that Redis lacks.", attrgetter("lag")),
        ("live_staleness_seconds", "Since the last moment whose records Redis has.", attrgetter("staleness_s")),
        ("live_current", "Whether it is within the staleness bound.", attrgetter("is_current")),
    ):
        yield _gauge(name, meaning, "kind name", {(view.kind, view.name): value(view) for view in views})
    tables = {(view.name,): view.table for view in views if view.table}
    for name, meaning in (
        ("rows", "Rows of a live table."),
        ("rejected_keys", "Keys whose latest record could not be applied."),
        ("scattered_keys", "Keys that have an outdated row in another partition."),
    ):
        yield _gauge(
            f"table_{name}", meaning, "name", {labels: getattr(facts, name) for labels, facts in tables.items()}
        )
    counters = {view.name: view.counter for view in views if view.counter}
    events = {
        (name, outcome): facts.outcomes.get(outcome, 0) for name, facts in counters.items() for outcome in OUTCOMES
    }
    yield _counter("counter_events", "Feedback for a counter, by what became of it.", "name fate", events)
    gaps = {(name,): bool(facts.gap) for name, facts in counters.items()}
    yield _gauge("counter_gap", "Whether a counter lacks events that still matter.", "name", gaps)
    failures = {(name,): bool(facts.checkpoint_error) for name, facts in counters.items()}
    yield _gauge("counter_unsaved", "Whether a counter's last checkpoint failed.", "name", failures)


def _family(kind: type[CounterMetricFamily | GaugeMetricFamily]) -> Callable[..., Metric]:
    def build(name: str, meaning: str, labels: str, values: Mapping[tuple[str, ...], float]) -> Metric:
        family = kind(f"rankstream_{name}", meaning, labels=labels.split())
        for key, value in values.items():
            family.add_metric(key, value)
        return family

    return build


_counter, _gauge = _family(CounterMetricFamily), _family(GaugeMetricFamily)
