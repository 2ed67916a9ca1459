"""Lookup tables as an algorithm declares them, and the interface through which their rows arrive."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Lists, Rows
from rankstream.features.columns.types import DataType, Index, list_of
from rankstream.features.errors import BadValue, GraphError
from rankstream.features.graph.nodes import Expression, Input, Node, Op, apply, require

MAX_KEY_PART = 4_096

Key = str | tuple[str, ...]
"""The key of a row. Keys are compared as text, so a table keyed by `42` answers to `"42"` too."""


@dataclass(frozen=True)
class Count:
    """A column of a log table or a counter: how often this event happened. With no event: how often shown.

    >>> counts = graph.log_table("counts", key=graph.action.id, shown=Count(), clicks=Count("click"))
    >>> values(smoothed_rate(counts[graph.action.id].clicks, counts[graph.action.id].shown, prior=0.1, weight=20))
    [0.1, 0.1]
    """

    event: str | None = None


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


@dataclass(frozen=True, eq=False)
class LogTable(Table):
    """A table that training computes from the log."""

    key_nodes: Mapping[str, Expression]
    aggregates: Mapping[str, Count | Sum]


class Query(NamedTuple):
    """The keys that one lookup needs for a batch."""

    table: Table
    keys: Sequence[Key | None]
    arguments: Arguments
    lists: Lists | None = None
    """The lists that the keys came from, where each row has several."""

    def requests(self) -> Index:
        """The position in the batch of the request that asks for each key."""
        requests = self.arguments.frame.requests_of(self.arguments.step.scope)
        return requests if self.lists is None else requests[self.lists.owner]

    def blame(self, positions: Sequence[int]) -> None:
        """Record that the rows of these keys cannot be had."""
        self.arguments.blame(positions if self.lists is None else self.lists.owner[positions])


class Lookups(Protocol):
    """A source of rows for an evaluator."""

    def resolve(self, queries: Sequence[Query]) -> Sequence[Rows]:
        """Answer all the queries of one dependency level at once."""


def join_key(parts: Sequence[Sequence[str | None]]) -> Sequence[Key | None]:
    """One key a row from its parts' columns. A key with a missing part is missing."""
    if len(parts) == 1:
        return parts[0]
    keys: list[Any] = list(zip(*parts, strict=True))
    return keys if all(map(all, parts)) else [None if None in key else key for key in keys]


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
            lists = arguments.lists(0)
            return Query(self.table, lists.items.texts(), arguments, lists)
        if len(arguments.types) == 1:
            return Query(self.table, arguments.texts(0), arguments)
        # A shared part is repeated in the key of every action.
        for position in range(len(arguments.types)):
            texts = arguments.column(position).texts()
            if max(map(len, filter(None, texts)), default=0) > MAX_KEY_PART and arguments.size:
                longest = max(filter(None, texts), key=len)
                raise BadValue(longest, f"at most {MAX_KEY_PART} characters in a part of a key")
        return Query(self.table, join_key(list(map(arguments.texts, range(len(arguments.types))))), arguments)

    def run(self, arguments: Arguments) -> Column:
        raise AssertionError("lookups are resolved before anything reads them")
