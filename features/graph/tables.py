"""Lookup tables as an algorithm declares them, and the keys that a batch asks of them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.keys import Key, combine_keys, encode_keys, join_key
from rankstream.features.columns.layouts import Column, Lists
from rankstream.features.columns.types import DataType, Index, list_of
from rankstream.features.errors import BadValue, GraphError, suggest
from rankstream.features.graph.nodes import Expression, Input, Node, Op, apply, caller, require
from rankstream.features.kernels import Integers, Out, kernel

MAX_KEY_PART = 4_096
BUCKETS_A_WINDOW = 60
LIVE_NAME = r"[A-Za-z0-9._-]{1,40}"
"""The pattern of a live table's name, which is part of its topic's."""


@dataclass(frozen=True)
class Count:
    """A column of a log table or a counter: how often this event happened. With no event: how often shown.

    >>> counts = graph.log_table("counts", key=graph.action.id, shown=Count(), clicks=Count("click"))
    >>> values(smoothed_rate(counts[graph.action.id].clicks, counts[graph.action.id].shown, prior=0.1, weight=20))
    [0.1, 0.1]
    """

    event: str | None = None
    from_responses: bool = field(default=False, kw_only=True)
    """For a counter with no event: whether it counts each entry of each response, and not clients' impressions."""


@dataclass(frozen=True)
class Sum:
    """A column of a log table: the total `value` of the outcomes with this event.

    >>> list(graph.log_table("sales", key=film.genre, revenue=Sum("order")).columns)
    ['revenue']
    """

    event: str


@dataclass(frozen=True, eq=False)
class Table:
    """A lookup table. `table[node]` is the row with that key, or a list of rows where the node is a list of keys."""

    name: str
    columns: Mapping[str, DataType]
    key: tuple[str, ...] | None
    """The names of the key columns. `None` means a file's first column."""
    where: str

    __iter__ = None

    @property
    def key_size(self) -> int:
        """The number of parts in a key."""
        return len(self.key) if self.key else 1

    def __getitem__(self, key: Input | tuple[Input, ...]) -> Node:
        return apply(Lookup(self), *(key if isinstance(key, tuple) else (key,)))

    def column(self, name: str) -> TableColumn:
        """A whole column, such as the vectors that `Nearest` searches."""
        if name not in self.columns:
            raise GraphError(f"{caller()}: table {self.name!r} has no column {name!r}; {suggest(name, self.columns)}")
        return TableColumn(self, name)


class TableColumn(NamedTuple):
    """A whole column of a table."""

    table: Table
    name: str


@dataclass(frozen=True, eq=False)
class LiveTable(Table):
    """A table whose rows come from a topic and change at any time. It is in no package."""

    @cached_property
    def id(self) -> str:
        """A name that changes with the columns, so that each declaration has its own copy of the rows in Redis."""
        columns = sorted((name, str(kind), str(kind.leaf.annotation)) for name, kind in self.columns.items())
        return f"{self.name}:{hashlib.sha256(repr((self.key_size, columns)).encode()).hexdigest()[:8]}"


@dataclass(frozen=True, eq=False)
class DerivedTable(Table):
    """The base of the tables whose rows training computes from the log, and the package holds."""

    event: str
    """The event that it is learnt from."""


@dataclass(frozen=True, eq=False)
class SourceTable(DerivedTable):
    """The base of the tables that training learns for a source of candidates."""

    key_nodes: Mapping[str, Expression]
    """The one node that says under which keys an event counts."""


@dataclass(frozen=True, eq=False)
class ItemVectors(DerivedTable):
    """A table of a vector for each action, which training learns from who had an event on which actions."""

    user: str
    """The shared field that names a user in the log."""


@dataclass(frozen=True, eq=False)
class EventTable(Table):
    """The base of the tables that add up events: all of them, those of a window, or with weights that decay."""

    key: tuple[str, ...]
    key_nodes: Mapping[str, Expression]
    """The node that gives each part of an event's key, from the event's request."""
    window_ms: int
    half_life_ms: int
    """The time in which an event loses half its weight. It and the window are 0 where they do not apply."""

    @cached_property
    def resolution_ms(self) -> int:
        """The length of the buckets, counted from 1970, in which events leave the window together."""
        return max(1, -(-self.window_ms // BUCKETS_A_WINDOW))

    def window_starts(self, ends_ms: Index) -> Index:
        """The first moment that counts for each end: the start of the first bucket that is wholly in the window."""
        starts = np.zeros(len(ends_ms), np.int64)
        if self.window_ms:
            _find_window_starts(ends_ms, self.window_ms, self.resolution_ms, starts)
        return starts


@kernel
def _find_window_starts(ends: Integers, window: int, resolution: int, starts: Out[Integers]) -> None:
    for row, end in enumerate(ends):
        first_bucket = (end - window) // resolution + 1
        starts[row] = max(0, first_bucket * resolution)


@dataclass(frozen=True, eq=False)
class LogTable(EventTable):
    """A table that training computes from the log."""

    aggregates: Mapping[str, Count | Sum]


def event_name(event: str) -> str:
    """An event's name as tables compare it."""
    return event.strip().casefold()


class Query(Struct, eq=False):
    """The keys that one lookup needs for a batch."""

    table: Table
    arguments: Arguments
    size: int
    encoded: bytes
    """The keys in the form of `encode_keys`."""
    lists: Lists | None = None
    """The lists that the keys came from, where each row has several."""
    _keys: Sequence[Key | None] | None = None

    @property
    def keys(self) -> Sequence[Key | None]:
        """The keys as Python values."""
        if self._keys is None:
            self._keys = _key_texts(self.arguments) if self.lists is None else self.lists.items.texts()
        return self._keys

    def requests(self) -> Index:
        """The position in the batch of the request that asks for each key."""
        requests = self.arguments.frame.requests_of(self.arguments.step.scope)
        # Stacked lists have several rows for each request.
        return requests if self.lists is None else requests.take(self.lists.owner, mode="wrap")

    def blame(self, positions: Sequence[int]) -> None:
        """Record that the rows of these keys cannot be had."""
        self.arguments.blame(positions if self.lists is None else self.lists.owner[positions])


@dataclass(frozen=True)
class Lookup(Op):
    """An op that gives a table's rows. The evaluator runs these itself, a level at a time."""

    table: Table

    def result_type(self, *inputs: DataType) -> DataType:
        name = f"table {self.table.name!r}"
        if len(inputs) != self.table.key_size:
            raise GraphError(f"{name} has a key of {self.table.key_size} parts, but is given {len(inputs)}")
        row = DataType("row", owner=self.table)
        if len(inputs) == 1 and inputs[0].item:
            require(name, inputs[0].item, ("str", "int", "float"), "a list of strings or integers")
            return list_of(row)
        for given in inputs:
            require(name, given, ("str", "int", "float"), "a string or an integer as its key")
        return row

    def query(self, arguments: Arguments) -> Query:
        """The keys that a batch needs."""
        if arguments.step.type.item:
            lists = arguments.column(0).lists() if arguments.step.input_scopes[0] else arguments.lists(0)
            return Query(self.table, arguments, lists.bounds.item(-1), lists.items.encoded_keys(), lists)
        encoded: bytes | None = arguments.column(0).encoded_keys()
        for part in range(1, len(arguments.types)):
            rows = arguments.rows_of(0) if part == 1 else np.arange(arguments.size)
            if encoded is not None:
                encoded = combine_keys(encoded, rows, arguments.column(part).encoded_keys(), arguments.rows_of(part))
        if encoded is None:  # A part is long.
            for part in range(len(arguments.types)):
                _check_part_length(arguments.texts(part))
        if encoded is None or (len(arguments.types) == 1 and not arguments.step.input_scopes[0]):
            encoded = encode_keys(_key_texts(arguments))
        return Query(self.table, arguments, arguments.size, encoded)

    def run(self, arguments: Arguments) -> Column:
        raise AssertionError("lookups are resolved before anything reads them")


def _key_texts(arguments: Arguments) -> Sequence[Key | None]:
    return join_key(list(map(arguments.texts, range(len(arguments.types)))))


def _check_part_length(texts: Sequence[str | None]) -> None:
    """A part has a limit, since a shared one is repeated in the key of every action."""
    longest = max(filter(None, texts), key=len, default="")
    if len(longest) > MAX_KEY_PART:
        raise BadValue(longest, f"at most {MAX_KEY_PART} characters in a part of a key")
