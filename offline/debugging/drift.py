"""The drift of served features from those of training, and their skew from what the same code computes offline."""

import heapq
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rankstream.features.columns.types import Floats
from rankstream.features.compiler.planner import check_graph
from rankstream.models.errors import PackageError
from rankstream.models.packages.distributions import LEAST_REQUESTS, SCORE, THRESHOLD, Distribution, as_numbers
from rankstream.models.packages.package import Package
from rankstream.offline.data.files import DataError, read_lines
from rankstream.offline.data.log import WHOLE, Log, Span
from rankstream.offline.data.logged import ExampleReader
from rankstream.offline.debugging.audit_diff import AuditDiff, Example, Features
from rankstream.offline.debugging.audits import audits_of
from rankstream.offline.materialize.chunks import scored
from rankstream.offline.materialize.log_sources import load_for_log
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.formats.decoder import Decoder
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.requests import Id
from rankstream.ranking.messages.responses import Audit

SKEW_THRESHOLD = 0.01
_SHOWN_CATEGORIES = 1_000


class ServedRange(msgspec.Struct, frozen=True):
    """The size of a number's served values. The median is that of the requests' own medians."""

    least: float
    median: float
    most: float


class FeatureDrift(msgspec.Struct, frozen=True):
    """How one feature, or the score, was served."""

    name: str
    distance: float
    missing: float
    missing_in_training: float
    skew: float | None
    """The share of its values that differ offline, or `None` if there are no examples to compute them from."""
    skew_examples: Sequence[Example]
    varies_with_time: bool
    bins: list[str]
    shares: list[float]
    shares_in_training: Sequence[float]
    served: ServedRange | None


class DriftReport(msgspec.Struct, frozen=True):
    """The drift and the skew of each feature, with the worst first."""

    algorithm: str
    parameters: str
    requests: int
    first_timestamp: int | None
    last_timestamp: int | None
    recomputed: int
    """The number of those requests that this package served, and that were computed again."""
    threshold: float
    skew_threshold: float
    drifted: list[str]
    skewed: list[str]
    features: list[FeatureDrift]


class _Stamp(msgspec.Struct):
    id: Id
    algorithm: str
    version: str
    timestamp: int | None = None
    shadow: bool = False
    shared: msgspec.Raw = msgspec.Raw(b"{}")
    features: msgspec.Raw = msgspec.Raw(b"{}")


def audit_files(data: Path) -> list[Path]:
    """The files of audits that `collect` has written into a data directory."""
    files = sorted(data.glob("audits/day=*/part-*.jsonl.gz"))
    if not files:
        raise DataError(f"{data} has no audits; `rankstream collect` writes them, or give a file from `tail audits`")
    return files


def drift_report(
    algorithm: Algorithm,
    package: Package,
    files: Sequence[Path],
    log: Log | None,
    *,
    last: int,
    span: Span = WHOLE,
    threshold: float = THRESHOLD,
    skew_threshold: float = SKEW_THRESHOLD,
) -> DriftReport:
    """The report on the `last` audits of the package's version in these files. `log` holds their requests."""
    recorded = package.manifest.distributions
    if not recorded:
        raise PackageError(f"package {package.id} has recorded no distributions; train it again with this release")
    lines = _latest(files, package, last, span)
    if len(lines) < LEAST_REQUESTS:
        raise DataError(
            f"only {len(lines)} audits of {package.manifest.algorithm} version {package.manifest.version} have "
            f"features, and drift needs {LEAST_REQUESTS}"
        )
    bins, ours, times = _Bins(recorded.features), {}, []
    for place, line in lines:
        audit = _decoded(_audits, place, line)
        bins.add(audit, place, with_scores=audit.parameters == package.id)
        times += [audit.timestamp] if audit.timestamp else []
        if audit.parameters == package.id:
            ours[audit.attempt] = line
    period = Span(min(times), max(times) + 1) if times else WHOLE
    diff = AuditDiff(check_graph(algorithm.graph).tolerance or None)
    if log and ours:
        _compare_offline(algorithm, package, log, period, ours, diff)
    features = []
    for name, counts in bins.counts.items():
        trained, requests = recorded.features[name], round(counts.sum())
        if requests >= LEAST_REQUESTS:
            change, shares = diff.scores if name == SCORE else diff.change(name), counts / counts.sum()
            features.append(
                FeatureDrift(
                    name,
                    round(trained.distance(counts, requests, recorded.requests), 4),
                    round(float(shares[-1]), 4),
                    trained.shares[-1],
                    change.share,
                    change.examples,
                    trained.varies_with_time,
                    bins.bin_names(name),
                    shares.round(4).tolist(),
                    trained.shares,
                    bins.served_range(name),
                )
            )
    features.sort(key=lambda feature: (-feature.distance, -(feature.skew or 0), feature.name))
    return DriftReport(
        package.manifest.algorithm,
        package.id,
        len(lines),
        min(times, default=None),
        max(times, default=None),
        diff.requests["compared"],
        threshold,
        skew_threshold,
        [feature.name for feature in features if feature.distance > threshold],
        [feature.name for feature in features if (feature.skew or 0) > skew_threshold],
        features,
    )


_stamps, _audits, _features = Decoder(_Stamp), Decoder(Audit), Decoder(Features)


def _decoded(decoder: Decoder[Any], place: str, line: bytes) -> Any:
    try:
        return decoder.decode(b" " + line)
    except InvalidMessage as error:
        raise DataError(f"{place}: not an audit: {error}") from None


def _latest(files: Sequence[Path], package: Package, count: int, span: Span) -> list[tuple[str, bytes]]:
    """The latest lines, with their places. It stops at the first day that cannot hold a later one."""
    kept: list[tuple[int, int, str, bytes]] = []
    wanted, day, number = (package.manifest.algorithm, package.manifest.version), None, 0
    for file in reversed(files):
        if len(kept) == count and file.parent != day:
            break
        day = file.parent
        for number, (place, line) in enumerate(read_lines(file), number + 1):  # noqa: B020
            stamp = _decoded(_stamps, place, line)
            time_ms, has_features = stamp.timestamp or 0, len(stamp.shared) + len(stamp.features) > len("{}{}")
            is_within = (span.since or 0) <= time_ms and (span.until is None or time_ms < span.until)
            if (stamp.algorithm, stamp.version) == wanted and has_features and is_within and not stamp.shadow:
                (heapq.heappush if len(kept) < count else heapq.heappushpop)(kept, (time_ms, number, place, line))
    return [(place, line) for _, _, place, line in sorted(kept)]


class _Bins:
    """The bins of each feature over some audits, in which each request weighs 1."""

    def __init__(self, distributions: dict[str, Distribution]) -> None:
        self._distributions = distributions
        self.counts: dict[str, Any] = defaultdict(float)
        self._categories: dict[str, dict[float, str]] = defaultdict(dict)
        self._ranges: dict[str, list[Floats]] = defaultdict(list)

    def add(self, audit: Audit, place: str, with_scores: bool) -> None:
        columns: dict[str, Any] = {name: [value] for name, value in audit.shared.items()} | audit.features
        for name, values in (columns | ({SCORE: audit.scores} if with_scores else {})).items():
            if audit.actions and (distribution := self._distributions.get(name)):
                try:
                    numbers = as_numbers(values)
                    self.counts[name] += distribution.count(numbers, np.full(len(numbers), 1 / len(numbers)))
                except (TypeError, ValueError, LookupError, ArithmeticError):
                    raise DataError(f"{place}: not an audit: {name!r} has no feature's values") from None
                if distribution.is_categorical and len(self._categories[name]) < _SHOWN_CATEGORIES:
                    self._categories[name].update(zip(numbers.tolist(), map(str, values), strict=True))
                known = np.sort(numbers[np.isfinite(numbers)])
                if len(known) and not distribution.is_categorical:
                    self._ranges[name].append(known[[0, len(known) // 2, -1]])

    def served_range(self, name: str) -> ServedRange | None:
        """There is none for a category, or for a number that was always missing."""
        if name not in self._ranges:
            return None
        least, medians, most = np.transpose(self._ranges[name])
        return ServedRange(float(least.min()), float(np.median(medians)), float(most.max()))

    def bin_names(self, name: str) -> list[str]:
        """A package has only the hashes of categories, so one that is no longer served has no name."""
        distribution = self._distributions[name]
        if distribution.is_categorical:
            return [
                *(self._categories[name].get(edge, "(not seen)") for edge in distribution.edges),
                *["rare"] * bool(distribution.rare),
                "other",
                "missing",
            ]
        edges = [f"{0 if abs(edge) < 1e-30 else edge:.4g}" for edge in distribution.edges]
        inner = [f"< {edges[0]}", *(f"≤ {edge}" for edge in edges[1:]), f"> {edges[-1]}"] if edges else ["any"]
        return [*inner, "missing"]


def _compare_offline(
    algorithm: Algorithm, package: Package, log: Log, period: Span, served: dict[str, bytes], diff: AuditDiff
) -> None:
    def examples() -> Iterator[list[Any]]:
        read = ExampleReader(algorithm.graph)
        for chunk in log.chunks(period):
            yield [logged for logged in map(read, chunk) if logged.example.attempt in served]

    with tempfile.TemporaryDirectory() as folder:
        bound = load_for_log(algorithm, package, log, Path(folder))
        for some in filter(None, examples()):
            for logged, offline in zip(some, audits_of(some, scored(bound, some)), strict=True):
                live = _features.decode(served[logged.example.attempt])
                diff.compare(live, _features.decode(msgspec.json.encode(offline)))
