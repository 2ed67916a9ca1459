"""One batch of requests, and the columns computed for it so far."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from rankstream.features.columns.actions import Actions
from rankstream.features.columns.layouts import Column, Lists, Objects, bounds_of, picked
from rankstream.features.columns.types import Array, DataType, Floats, Index, Scope


class Request(Protocol):
    """What features can read of a request."""

    @property
    def id(self) -> str | int:
        """The request's id."""

    @property
    def shared(self) -> Any:
        """The context that holds for all its actions."""

    @property
    def actions(self) -> Actions:
        """The candidates."""

    @property
    def timestamp(self) -> int | None:
        """The time of the request, in Unix milliseconds."""

    @property
    def slots(self) -> Sequence[Any] | None:
        """The places to fill, if the request lists them."""


class Layers(NamedTuple):
    """The kinds of slot in one request. Where features read slots, its actions are computed once for each kind."""

    kinds: Sequence[Any]
    """One slot of each kind, or a single `None` for a request without slots."""
    of_slots: Sequence[int]


REVISION = 2
"""The revision of the built-ins. A package records it, so they go on computing what its models learnt from."""


@dataclass(frozen=True)
class Constants:
    """What stays the same for as long as a package serves."""

    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    read_blob: Callable[[str], bytes] = dict[str, bytes]().__getitem__
    computed: dict[Any, Column] = field(default_factory=dict)
    """The results of constant steps, such as parsed blobs, which all the evaluators of a package share."""
    revision: int = REVISION


@dataclass(frozen=True)
class Signature:
    """The inputs and the result of a step, with the types and scopes that the compiler has settled."""

    inputs: tuple[int, ...]
    input_types: tuple[DataType, ...]
    input_scopes: tuple[Scope, ...]
    type: DataType
    scope: Scope


class Frame:
    """One batch's columns. A constant has one row, a shared value one for each request, and others one an action."""

    reader: Any = None
    """The `TableReader` that has fetched its rows, until its outputs are computed."""

    def __init__(
        self,
        requests: Sequence[Request],
        constants: Constants,
        columns: list[Column | None],
        compute: Callable[[Frame, Sequence[int]], None],
        layers: Sequence[Layers] | None = None,
        positions: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.layers, self.positions = layers, positions
        self.requests = requests
        self.constants = constants
        self.columns = columns
        self._compute = compute
        self.failed_rows: list[int] = []
        """The action rows that an error has been traced to, so that a caller can go on without them."""
        self.missing_counts: list[tuple[tuple[str, ...], list[int]]] = []
        """The features of each model that has scored it, and for how many action rows each was missing."""
        self.finds_all_failures = False
        """Whether a function that raises is still called for the remaining rows, to complete `failed_rows`."""
        counts = [request.actions.size for request in requests]
        if layers:
            counts = [count * len(of_request.kinds) for count, of_request in zip(counts, layers, strict=True)]
        self.counts = counts
        """The number of action rows of each request."""
        self.bounds = bounds = [0, *accumulate(counts)]
        """Request `i` has the action rows from `bounds[i]` up to `bounds[i + 1]`."""
        self.row_bounds: Index = np.array(bounds)
        """The same bounds as an array, for kernels."""
        self.size = bounds[-1]
        """The number of action rows."""
        self.sizes = (1, len(requests), self.size, self.size)
        """The number of rows, by scope."""

    @cached_property
    def owner(self) -> Index:
        """The request of each action row."""
        return np.arange(len(self.requests)).repeat(self.counts)

    def column(self, step_id: int) -> Column:
        """A step's column, which is computed when it is first asked for."""
        if self.columns[step_id] is None:
            self._compute(self, (step_id,))
        return self.columns[step_id]  # type: ignore[return-value]

    def arguments(self, step: Signature, rows: Index | None = None) -> Arguments:
        """The inputs of a step, for all its rows or only for these."""
        return Arguments(self, step, self.sizes[step.scope] if rows is None else len(rows), step.input_types, rows)

    def layer_bounds(self) -> Index:
        """The bounds of the action rows of each layer of each request."""
        if not self.layers:
            return self.row_bounds
        sizes = [len(request.actions) for request in self.requests]
        return bounds_of(np.repeat(sizes, [len(of_request.kinds) for of_request in self.layers]))

    def layers_of_slots(self, request: int) -> Sequence[int]:
        """The layer of each slot of one request. It is empty where no feature reads slots."""
        return self.layers[request].of_slots if self.layers else ()

    def action_rows(self, request: int, layers: Mapping[int, int]) -> Index:
        """A row for each of the request's actions: in the layer that is given for it, or else in the first."""
        size = len(self.requests[request].actions)
        rows = self.bounds[request] + np.arange(size)
        for action, layer in layers.items():
            rows[action] += layer * size
        return rows

    def by_row(self, values: Sequence[Sequence[Any]]) -> Sequence[Sequence[Any]]:
        """Each request's values for its actions, repeated for each of its layers."""
        return (
            [
                [*request_layers] * len(of_actions.kinds)
                for request_layers, of_actions in zip(values, self.layers, strict=True)
            ]
            if self.layers
            else values
        )

    def requests_of(self, scope: Scope) -> Index:
        """The request of each row of a scope."""
        return self.owner if scope.per_action else np.arange(self.sizes[scope])

    def spread(self, source: Scope, target: Scope) -> Index | None:
        """The row in `source` of each row of `target`, or `None` where the rows are the same."""
        if source is target or source.per_action:
            return None
        return self.owner if source else np.zeros(self.sizes[target], np.intp)


class Arguments(Struct, eq=False):
    """A step's inputs, each computed when it is first read. `rows` limits the step to those rows."""

    frame: Frame
    step: Signature
    size: int
    """The number of rows of the result."""
    types: tuple[DataType, ...]
    rows: Index | None = None

    def blame(self, rows: Sequence[int] | Index) -> None:
        """Record that these rows of the result are the cause of the error that is about to be raised."""
        if self.step.scope.per_action:
            self.frame.failed_rows.extend(rows if self.rows is None else self.rows[rows])

    def column(self, position: int) -> Column:
        """The input with the rows of its own scope."""
        step_id = self.step.inputs[position]
        return self.frame.columns[step_id] or self.frame.column(step_id)

    def index(self, position: int) -> Index | None:
        """The row in `column(position)` of each row of the result, or `None` where they are the same."""
        index = self.frame.spread(self.step.input_scopes[position], self.step.scope)
        if self.rows is None:
            return index
        return self.rows if index is None else index[self.rows]

    def rows_of(self, position: int) -> Index:
        """The row in `column(position)` of each row of the result, always as an array."""
        index = self.index(position)
        return np.arange(self.size) if index is None else index

    def aligned(self, position: int, values: Array) -> Array:
        """An array that has the rows of an input, spread to the rows of the result."""
        if len(values) == 1:
            return values if self.size == 1 else values.repeat(self.size, 0)
        if self.rows is None and self.step.input_scopes[position].per_action:
            return values
        index = self.index(position)
        return values if index is None else values.take(index, 0)

    def floats(self, position: int) -> Floats:
        """An input as numbers, with the rows of the result."""
        return self.aligned(position, self.column(position).floats())

    def lists(self, position: int) -> Lists:
        """An input as lists, with the rows of the result."""
        lists, index = self.column(position).lists(), self.index(position)
        return lists if index is None else lists.take(index)

    def texts(self, position: int) -> Sequence[str | None]:
        """An input as the text of keys, with the rows of the result."""
        column = self.column(position)
        if self.index(position) is None:
            return column.texts()
        return self.objects(position, Objects(column.texts()))

    def objects(self, position: int, column: Column | None = None) -> Sequence[Any]:
        """An input as Python values, with the rows of the result. `column` stands in for the input's own."""
        column = column or self.column(position)
        if self.frame.sizes[self.step.input_scopes[position]] == 1:
            return [column.objects()[0]] * self.size
        index = self.index(position)
        if index is None:
            return column.objects()
        if self.rows is not None:
            return column.take(index).objects()
        return picked(column.objects(), index)
