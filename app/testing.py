"""Helpers for testing an algorithm, with no package, Kafka or Redis.

Requests are dicts, as on the wire, in which `id`, `timestamp` and `actions` may be left out. `tables` maps each
table's name to its rows by key, and what is left out of it is missing.
"""

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from rankstream.features.errors import FeatureError, brief
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.offline.debugging.audit_diff import AuditDiff, Features
from rankstream.offline.debugging.literals import Literals, Tables
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.formats.audit_values import AuditValues
from rankstream.ranking.goldens.records import close
from rankstream.ranking.messages.errors import InvalidMessage

__all__ = ["assert_snapshot", "check_algorithm", "feature_values"]

Subject = Algorithm | FeatureGraph | str | os.PathLike[str]
LiteralRequest = Mapping[str, Any]

UPDATE_VARIABLE = "RANKSTREAM_UPDATE_SNAPSHOTS"


def feature_values(
    algorithm: Subject,
    name: str,
    request: LiteralRequest,
    *,
    tables: Tables | None = None,
    blobs: Mapping[str, bytes] | None = None,
    hyperparameters: Mapping[str, Any] | None = None,
) -> list[Any]:
    """One feature or value, for each of the request's actions. Only what it needs is computed.

    >>> feature_values("algorithm.py", "relevance", {"actions": [{"id": "a", "relevance": 0.5}, {"id": "b"}]})
    [0.5, None]
    """
    return Literals(_algorithm(algorithm), [name], tables, blobs, hyperparameters).values(name, request)


def check_algorithm(
    algorithm: Subject,
    requests: Sequence[LiteralRequest],
    *,
    tables: Tables | None = None,
    blobs: Mapping[str, bytes] | None = None,
) -> None:
    """Raise `AssertionError`, naming the feature, unless on these requests every feature

    - gives the same value each time, and whatever requests came before;
    - gives the same value in a batch as alone;
    - copes with each optional field left out, with no actions, and with unknown keys;
    - leaves the request as it was.

    >>> check_algorithm("algorithm.py", [{"actions": [{"id": "a", "relevance": 0.5}]}])
    """
    if not requests:
        raise ValueError("check_algorithm needs at least one request")
    loaded = _algorithm(algorithm)
    literals = Literals(loaded, None, tables, blobs)
    cases = [(f"request {number}", request) for number, request in enumerate(requests, 1)]
    cases += [(f"{what} {lack}", less) for what, request in list(cases) for lack, less in _lacking(request, literals)]
    decoded = [literals.decode(request) for _, request in cases]
    before = copy.deepcopy(decoded)

    def computed(what: str, some: Sequence[Any], engine: Literals = literals) -> dict[str, Sequence[Any]]:
        try:
            batch = engine.evaluate(some)
            return {name: batch.values(name) for name in batch.names}
        except FeatureError as error:
            raise AssertionError(f"on {what}: {error}") from error

    def compare(fault: str, what: str, first: Mapping[str, Any], second: Mapping[str, Any]) -> None:
        for name, values in first.items():
            if not close(values, second[name]):
                raise AssertionError(
                    f"feature {name!r} {fault}: {what} gets {brief(values)}, then {brief(second[name])}"
                )

    alone = []
    for (what, _), request, original in zip(cases, decoded, before, strict=True):
        literals.restart()
        alone.append(computed(what, [request]))
        if msgspec.msgpack.encode(request) != msgspec.msgpack.encode(original):
            raise AssertionError(f"a feature changes {what}")
        literals.restart()
        compare("is not deterministic", what, alone[-1], computed(what, [request]))
    for (what, _), request, values in zip(cases, decoded, alone, strict=True):
        compare("depends on earlier requests", what, values, computed(what, [request]))
    literals.restart()
    together, start = computed("all the requests as one batch", decoded), 0
    for (what, _), values in zip(cases, alone, strict=True):
        rows = slice(start, start := start + max(map(len, values.values()), default=0))
        compare("depends on its batch mates", what, values, {name: column[rows] for name, column in together.items()})
    computed("requests whose keys are in no table", decoded, Literals(loaded, None, None, blobs))


def assert_snapshot(
    path: str | os.PathLike[str],
    algorithm: Subject,
    requests: Sequence[LiteralRequest],
    *,
    tables: Tables | None = None,
    blobs: Mapping[str, bytes] | None = None,
) -> None:
    """Raise `AssertionError` if the requests' audits differ from those in the file.

    With RANKSTREAM_UPDATE_SNAPSHOTS=1 in the environment, it writes the file instead.

    >>> assert_snapshot("snapshot.jsonl", "algorithm.py", [{"actions": [{"id": "a", "relevance": 0.5}]}])
    """
    literals, file = Literals(_algorithm(algorithm), None, tables, blobs), Path(path)
    decoded = list(map(literals.decode, requests))
    batch = literals.evaluate(decoded)
    values = AuditValues(batch)
    audits = [
        Features(
            request.id,
            [action.id for action in request.actions],
            values.shared(i),
            values.features(batch.frame.action_rows(i, {})),
        )
        for i, request in enumerate(decoded)
    ]
    if os.environ.get(UPDATE_VARIABLE, "0") not in ("", "0"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(msgspec.to_builtins(audits), indent=1) + "\n")
        return
    advice = f"to accept the current values, run the test with {UPDATE_VARIABLE}=1"
    if not file.exists():
        raise AssertionError(f"there is no snapshot {file}; {advice}")
    recorded, diff = msgspec.json.decode(file.read_bytes(), type=list[Features]), AuditDiff()
    if [audit.id for audit in recorded] != [audit.id for audit in audits]:
        raise AssertionError(f"{file} is of other requests; {advice}")
    for then, now in zip(recorded, audits, strict=True):
        diff.compare(then, now)
    if diff.differs:
        raise AssertionError("\n".join([f"the features differ from {file}; {advice}", *diff.lines()]))


def _algorithm(subject: Subject) -> Algorithm:
    if isinstance(subject, FeatureGraph):
        return Algorithm("test", version="1", features=subject)
    return subject if isinstance(subject, Algorithm) else load_algorithm(subject)


def _lacking(request: LiteralRequest, literals: Literals) -> Iterator[tuple[str, LiteralRequest]]:
    """The request with one thing less, for each that a valid message can lack."""
    actions = request.get("actions", ())
    shorter: dict[str, Any] = {"with no actions": {"actions": []}}
    shorter |= {f"without shared.{name}": {"shared": less} for name, less in _without(request.get("shared"))}
    for position, action in enumerate(actions):
        for name, less in _without(action):
            shorter.setdefault(
                f"without action.{name}", {"actions": [*actions[:position], less, *actions[position + 1 :]]}
            )
    for lack, change in shorter.items():
        try:
            literals.decode({**request, **change})
        except InvalidMessage:
            continue
        yield lack, {**request, **change}


def _without(fields: Any) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items() if isinstance(fields, Mapping) else ():
        yield name, {other: content for other, content in fields.items() if other != name}
        yield from ((f"{name}.{inner}", {**fields, name: less}) for inner, less in _without(value))
