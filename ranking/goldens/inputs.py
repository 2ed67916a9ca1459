"""The inputs of a golden request, which are only those fields of a request that the code reads."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import msgspec

from rankstream.features.columns.types import DataType, data_type, field_types
from rankstream.features.compiler.outputs import OutputName, describe_output
from rankstream.features.graph.counters import Reading
from rankstream.models.errors import PackageError
from rankstream.ranking.goldens.records import Inputs
from rankstream.ranking.messages.requests import AnyRequest, Example, Slot
from rankstream.ranking.pipeline.binding import BoundProgram

_Reads = dict[str, "_Reads | OutputName"]
"""A tree of field names. A leaf names a feature that reads all of that field."""


def inputs_of(bound: BoundProgram, request: AnyRequest) -> Inputs:
    """The request without any field that no feature reads."""
    whole = SimpleNamespace(
        shared=request.shared, action=tuple(request.actions), slot=request.slots, timestamp=request.timestamp
    )
    inputs: Inputs = _prune(whole, _reads(bound))
    logged = getattr(request, "counters", None)
    if logged:
        read = (table.id for table in bound.program.plan.counter_tables)
        inputs["counters"] = msgspec.to_builtins({name: logged[name] for name in read if name in logged})
    return inputs


def without_unread(bound: BoundProgram, inputs: Inputs) -> Inputs:
    """Another package's golden request, cut down to what this one's features read."""
    return inputs_of(bound, as_requests(bound, [inputs])[0])


def as_requests(bound: BoundProgram, inputs: Sequence[Inputs]) -> list[Any]:
    """The requests that have these inputs. It raises `PackageError` if a field that is read is absent."""
    reads, types = _reads(bound), input_types(bound)
    return [_request(*numbered, reads, types) for numbered in enumerate(inputs)]


def _request(number: int, inputs: Inputs, reads: _Reads, types: Mapping[str, DataType]) -> Any:
    parts = _restore_fields(inputs, reads, types)
    try:
        counters = msgspec.convert(inputs.get("counters"), dict[str, Reading] | None)
    except msgspec.ValidationError as error:
        raise PackageError(f"its golden requests cannot be read: {error}") from None
    for name in ("action", "slot"):  # Rules need these fields, whether or not anything else reads them.
        for position, item in enumerate(parts.get(name) or ()):
            if isinstance(item, SimpleNamespace):
                vars(item).update({"id": position, "allowed": None} | vars(item))
    return Example(
        id=number,
        actions=parts["action"],
        shared=parts.get("shared"),
        timestamp=parts.get("timestamp"),
        slots=parts.get("slot"),
        counters=counters,
    )


def input_types(bound: BoundProgram) -> dict[str, DataType]:
    """The type of each part of a golden request."""
    graph = bound.algorithm.graph
    return {
        "shared": data_type(graph.shared_type),
        "action": data_type(tuple[graph.action_type, ...]),  # type: ignore[name-defined]
        "slot": data_type(tuple[graph.slot_type or Slot, ...]),  # type: ignore[misc]
        "timestamp": data_type(int),
    }


def _reads(bound: BoundProgram) -> _Reads:
    tree: _Reads = {"action": {}}
    # Longer paths first, so that a field that is read whole replaces its parts.
    for path, feature in sorted(bound.program.plan.reads.items(), key=lambda item: -len(item[0])):
        branch: Any = tree
        for name in path[:-1]:
            branch = branch.setdefault(name, {})
        branch[path[-1]] = feature
    return tree


def _prune(value: Any, reads: _Reads | OutputName) -> Any:
    if value is None or not isinstance(reads, dict):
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
            while isinstance(inner, dict):
                inner = next(iter(inner.values()), "?")
            raise PackageError(
                f"{describe_output(inner)} reads the field {name!r}, which the package's golden requests "
                "lack or hold in another type"
            ) from None
    return fields


def _restore(value: Any, reads: _Reads | OutputName, declared: DataType) -> Any:
    """Only what is read is rebuilt, so a field that was left out may be a required one."""
    if value is None:
        return None
    if not isinstance(reads, dict):
        return msgspec.convert(value, declared.annotation)
    if declared.item:
        return tuple(_restore(item, reads, declared.item) for item in value)
    return SimpleNamespace(**_restore_fields(value, reads, field_types(declared.owner)))
