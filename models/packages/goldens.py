"""Golden requests: made-up requests, with what the feature code computed for them when the package was built.

A worker replays them before it serves. They are a sample, not a proof.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise, repeat
from types import SimpleNamespace
from typing import Any

import msgspec

from rankstream.features.columns.frame import Request
from rankstream.features.columns.types import Array, DataType, Floats, data_type, field_types
from rankstream.features.errors import BadValue, FeatureError, brief
from rankstream.features.graph.counters import Reading
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.row_cache import Row
from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import GOLDENS
from rankstream.models.packages.reader import PackageReader
from rankstream.models.scoring import Scoring
from rankstream.models.wire.messages import Slot

RELATIVE_TOLERANCE = 1e-6
ABSOLUTE_TOLERANCE = 1e-9
_ONNX_TOLERANCE = 1e-4
_REQUESTS_A_TURN = 4

Turn = Callable[[], AbstractContextManager[object]]
"""Held while feature code runs, which need not be thread-safe."""
Inputs = dict[str, Any]
"""The parts of a request that features read: `shared`, `action` and `slot` (lists), `timestamp`, `counters`."""
_Reads = dict[str, "_Reads | str"]
"""A tree of field names. A leaf names a feature that reads all of that field."""


class MadeUpRow(msgspec.Struct, frozen=True, array_like=True):
    """The row of a key that no table has, such as a made-up user's."""

    table: str
    key: str | tuple[str, ...]
    columns: dict[str, Any]


class Golden(msgspec.Struct, frozen=True):
    """One request, and the results that it must give."""

    inputs: Inputs
    features: dict[str, list[Any]]
    scores: list[float]
    predictions: dict[str, list[Any]] = {}
    rows: list[MadeUpRow] | None = None
    """None if the request is a logged one."""


def read_goldens(parameters: PackageReader) -> list[Golden]:
    try:
        goldens = msgspec.msgpack.decode(parameters.read(GOLDENS), type=list[Golden])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise PackageError(f"its golden requests cannot be read: {error}") from None
    if not goldens:
        raise PackageError("it has no golden requests")
    return goldens


def verify(scoring: Scoring, turn: Turn = nullcontext) -> None:
    """Raises PackageError, naming the features, unless the code computes what the package recorded."""
    goldens = read_goldens(scoring.parameters)
    advice = "retrain, under a new version if the old code still serves"
    try:
        scoring.compute_constants()
        replayed = []
        rows = {(row.table, row.key): row.columns for golden in goldens for row in golden.rows or ()}
        with scoring.completed_by(lambda table, key: _whole(scoring, table, rows.get((table, key)))):
            for start in range(0, len(goldens), _REQUESTS_A_TURN):
                with turn():
                    replayed += compute(scoring, [one.inputs for one in goldens[start : start + _REQUESTS_A_TURN]])
    except (FeatureError, BadValue) as error:
        raise PackageError(f"on the package's golden requests, {error}; {advice}") from error
    # ONNX Runtime computes in single precision, and in another order on another processor.
    slack = _ONNX_TOLERANCE * any(model.info.kind == "onnx" for model in scoring.models.values())
    close_score = partial(close, relative=RELATIVE_TOLERANCE + slack, absolute=ABSOLUTE_TOLERANCE + slack)
    close_feature = close_score if scoring.plan.scores else close
    changed: dict[str, str] = {}
    for then, now in zip(goldens, replayed, strict=True):
        for name, values in now.features.items():
            for recorded, value in zip(then.features.get(name, ()), values, strict=False):
                if not close_feature(recorded, value):
                    changed.setdefault(name, f"{name!r} (was {brief(recorded)}, is {brief(value)})")
    if changed:
        listed = ", ".join([*list(changed.values())[:5], *map(repr, list(changed)[5:])])
        raise PackageError(f"the code computes other values than the package's did for {listed}; {advice}")
    for then, now in zip(goldens, replayed, strict=True):
        for name, values in then.predictions.items():
            if not close_score(values, now.predictions.get(name)):
                raise PackageError(f"the features match the golden requests, but the scores of model {name!r} do not")
        if not close_score(then.scores, now.scores):
            raise PackageError("the features match the golden requests, but the model's scores do not")


def _whole(scoring: Scoring, table: str, row: Row | None) -> Row | None:
    return None if row is None else dict.fromkeys(scoring.parameters.manifest.tables[table].columns) | dict(row)


def close(left: Any, right: Any, relative: float = RELATIVE_TOLERANCE, absolute: float = ABSOLUTE_TOLERANCE) -> bool:
    """Two integers may be ids, so they must be equal."""
    if isinstance(left, int | float) and isinstance(right, int | float) and isinstance(left + right, float):
        return math.isclose(left, right, rel_tol=relative, abs_tol=absolute)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(close, left, right, repeat(relative), repeat(absolute)))
    return bool(left == right)


def inputs_of(scoring: Scoring, request: Request) -> Inputs:
    """The request without any field that no feature reads."""
    whole = SimpleNamespace(
        shared=request.shared, action=tuple(request.actions), slot=request.slots, timestamp=request.timestamp
    )
    inputs: Inputs = _prune(whole, _reads(scoring))
    if logged := getattr(request, "counters", None):
        read = (table.id for table in scoring.plan.counter_tables)
        inputs["counters"] = msgspec.to_builtins({name: logged[name] for name in read if name in logged})
    return inputs


def without_unread(scoring: Scoring, inputs: Inputs) -> Inputs:
    """Another package's golden request, cut down to what this one's features read."""
    return inputs_of(scoring, _request(0, inputs, _reads(scoring), input_types(scoring)))


def replay(scoring: Scoring, requests: Sequence[Inputs]) -> tuple[FeatureBatch, Floats, dict[str, Array]]:
    reads, types = _reads(scoring), input_types(scoring)
    return scoring.replay([_request(*numbered, reads, types) for numbered in enumerate(requests)])


def compute(scoring: Scoring, requests: Sequence[Inputs]) -> list[Golden]:
    batch, scores, predictions = replay(scoring, requests)
    values = {name: list(batch.values(name)) for name in batch.names}
    return [
        Golden(
            inputs,
            {name: column[start:end] for name, column in values.items()},
            scores[start:end].tolist(),
            {name: own[start:end].tolist() for name, own in predictions.items()},
        )
        for inputs, (start, end) in zip(requests, pairwise(batch.frame.bounds), strict=True)
    ]


def _request(number: int, inputs: Inputs, reads: _Reads, types: Mapping[str, DataType]) -> Any:
    parts = _restore_fields(inputs, reads, types)
    try:
        counters = msgspec.convert(inputs.get("counters"), dict[str, Reading] | None)
    except msgspec.ValidationError as error:
        raise PackageError(f"its golden requests cannot be read: {error}") from None
    rest = {"shared": parts.get("shared"), "timestamp": parts.get("timestamp"), "slots": parts.get("slot")}
    return SimpleNamespace(id=number, actions=parts["action"], counters=counters, **rest)


def input_types(scoring: Scoring) -> dict[str, DataType]:
    graph = scoring.algorithm.graph
    return {
        "shared": data_type(graph.shared_type),
        "action": data_type(tuple[graph.action_type, ...]),  # type: ignore[name-defined]
        "slot": data_type(tuple[graph.slot_type or Slot, ...]),  # type: ignore[misc]
        "timestamp": data_type(int),
    }


def _reads(scoring: Scoring) -> _Reads:
    tree: _Reads = {"action": {}}
    # Longer paths first, so that a field that is read whole replaces its parts.
    for path, feature in sorted(scoring.plan.reads.items(), key=lambda item: -len(item[0])):
        branch: Any = tree
        for name in path[:-1]:
            branch = branch.setdefault(name, {})
        branch[path[-1]] = feature
    return tree


def _prune(value: Any, reads: _Reads | str) -> Any:
    if value is None or isinstance(reads, str):
        return msgspec.to_builtins(value)
    if isinstance(value, tuple | frozenset):
        return [_prune(item, reads) for item in value]
    return {name: _prune(getattr(value, name), inner) for name, inner in reads.items()}


def _restore_fields(value: Any, reads: _Reads, types: Mapping[str, DataType]) -> dict[str, Any]:
    fields = {}
    for name, inner in reads.items():
        try:
            fields[name] = _restore(value[name], inner, types[name])
        except (KeyError, TypeError, msgspec.ValidationError):
            while not isinstance(inner, str):
                inner = next(iter(inner.values()), "?")
            raise PackageError(
                f"feature {inner!r} reads the field {name!r}, which the package's golden requests "
                "lack or hold in another type"
            ) from None
    return fields


def _restore(value: Any, reads: _Reads | str, declared: DataType) -> Any:
    """Only what is read is rebuilt, so a field that was left out may be a required one."""
    if value is None:
        return None
    if isinstance(reads, str):
        return msgspec.convert(value, declared.annotation)
    if declared.item:
        return tuple(_restore(item, reads, declared.item) for item in value)
    return SimpleNamespace(**_restore_fields(value, reads, field_types(declared.owner)))
