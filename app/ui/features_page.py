"""The page of an algorithm's features: the graph, and each one's cost, importance and missing rate."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rankstream.features.compiler.diagram import draw
from rankstream.features.compiler.outline import Entry, list_definitions
from rankstream.features.errors import RankstreamError, isolating
from rankstream.features.runtime.profiler import NodeCost
from rankstream.offline.debugging.profiles import profile_as_served
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.formats.decoder import decode_map
from rankstream.ranking.formats.request_decoder import RequestDecoder
from rankstream.ranking.messages.requests import Example
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.runner import THROUGH_FEATURES, THROUGH_SCORE, run
from rankstream.ui.request_source import Sampled

_REQUEST = re.compile(r" (?:on|in|for) request |[\[:]")
"""What follows the part of an error's message that other requests would share."""


class Row(NamedTuple):
    """One feature or value in the page's table."""

    entry: Entry
    cost: NodeCost | None = None
    importances: Mapping[str, float] = {}
    """The feature's importance to each model, in percent."""
    missing_in_training: float | None = None
    missing: float | None = None
    drift: float | None = None

    @property
    def importance(self) -> float | None:
        """The feature's importance to the model that it matters most to."""
        return max(self.importances.values(), default=None)

    @property
    def note(self) -> str:
        """The figures that stand beside the node in the graph."""
        parts = (
            f"{self.cost.us_per_request:.1f} µs" if self.cost else None,
            None if self.importance is None else f"importance {self.importance:.1f}%",
            f"{share:.0%} missing"
            if (share := self.missing_in_training if self.missing is None else self.missing)
            else None,
        )
        return " · ".join(filter(None, parts))


class Failure(NamedTuple):
    """The requests that fail for one reason, with the message and the query of the latest."""

    requests: int
    message: str
    query: dict[str, str]


def of_code(algorithm: Algorithm) -> dict[str, Any]:
    """The page's data for an algorithm that has no package."""
    entries = list_definitions(algorithm.graph, algorithm.features_used(algorithm.hyperparameters()))
    unmeasured = {"models": [], "others": [], "sampled": 0, "failures": [], "has_drift": False}
    return {"algorithm": algorithm, "rows": list(map(Row, entries)), "graph": draw(entries)} | unmeasured


def of_package(bound: BoundProgram, sample: Sequence[Sampled], drift: Mapping[str, float]) -> dict[str, Any]:
    """The page's data for a package, with costs and missing rates from these requests, and the workers' drift."""
    manifest, decoder = bound.parameters.manifest, RequestDecoder(Example, bound.algorithm.graph)
    ours = [sampled for sampled in sample if _is_for(bound, sampled.record)]
    counted = isolating(lambda batch: _count_missing(bound, [_decoded(decoder, s.record) for s in batch]), ours)
    scored, failed = [], defaultdict[str, list[tuple[str, dict[str, str]]]](list)
    for sampled, counts in zip(ours, counted, strict=True):
        if isinstance(counts, Exception):
            failed[_REQUEST.split(str(counts))[0]].append((str(counts), sampled.query))
        elif (request := _decoded(decoder, sampled.record)).actions or bound.program.candidates:
            scored.append(request)
    absent = sum((counts for counts in counted if not isinstance(counts, Exception)), Counter[str | None]())
    costs = {cost.name: cost for cost in profile_as_served(bound, scored)} if scored else {}
    importances = manifest.metrics.get("importance", {})
    used = [feature.name for model in manifest.models.values() for feature in model.features]
    entries, computed = list_definitions(bound.algorithm.graph, used), bound.program.plan.names
    rows = [
        Row(
            entry,
            costs.pop(entry.name, None),
            {model: shares[entry.name] for model, shares in importances.items() if entry.name in shares},
            manifest.metrics.get("missing", {}).get(entry.name),
            absent[entry.name] / absent[None] if absent[None] and entry.name in computed else None,
            drift.get(entry.name),
        )
        for entry in entries
    ]
    return {
        "algorithm": bound.algorithm,
        "rows": sorted(rows, key=lambda row: -(row.importance or 0)),
        "graph": draw(entries, {row.entry.name: row.note for row in rows}),
        "models": list(importances),
        "others": list(costs.values()),
        "sampled": len(scored),
        "failures": [Failure(len(alike), *alike[0]) for alike in failed.values()],
        "has_drift": bool(drift),
    }


def _is_for(bound: BoundProgram, record: bytes | dict[str, Any]) -> bool:
    with suppress(RankstreamError):
        named = (decode_map(record) if isinstance(record, bytes) else record).get("algorithm")
        return named in (None, bound.algorithm.name)
    return True


def _decoded(decoder: RequestDecoder[Any], record: bytes | dict[str, Any]) -> Any:
    request = decoder.decode(record) if isinstance(record, bytes) else decoder.convert(record)
    request.timestamp = request.timestamp or unix_ms()
    return request


def _count_missing(bound: BoundProgram, requests: Any) -> list[Counter[str | None]]:
    """The batch's counts go with its first request. `None` counts the actions."""
    batch = run(Batch.of(bound, requests), THROUGH_SCORE if bound.program.terms else THROUGH_FEATURES).features
    counts = Counter[str | None]({name: list(batch.values(name)).count(None) for name in batch.names})
    counts[None] = batch.frame.size
    return [counts, *(Counter() for _ in requests[1:])]
