"""A request's actions as columns, which is how every stage reads them, whatever format they came in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from rankstream.features.columns.layouts import Column, Objects, concatenated, picked
from rankstream.features.columns.types import Index
from rankstream.features.columns.values import as_text
from rankstream.features.errors import BadValue


def id_text(action_id: Any) -> str:
    """An action's id as messages name it. An algorithm may have given its ids a type of its own, such as `UUID`."""
    if type(action_id) in (str, int):
        return str(action_id)
    try:
        return str(as_text(action_id))
    except BadValue:  # It cannot be a table's key, as a date cannot.
        return str(msgspec.to_builtins(action_id))


def plain_id(action_id: Any) -> str | int:
    """An action's id as a string or an integer."""
    return action_id if type(action_id) is int else id_text(action_id)


def id_texts(ids: Iterable[Any]) -> list[str]:
    """The result of `id_text` for each id."""
    return [action_id if type(action_id) is str else id_text(action_id) for action_id in ids]


def positions_by_id(records: Iterable[Any]) -> dict[str, int]:
    """The position of each of these actions, by the text of its id."""
    texts = id_texts([record.id for record in records])
    return {text: position for position, text in enumerate(texts)}


class Actions(Sequence[Any]):
    """One request's actions: a column for each field. It is also the sequence of their records, for users' functions.

    A reader of a format gives it the columns that it has, and a function that makes the records. Any other column is
    made from the records when it is first read.
    """

    __slots__ = ("_columns", "_make_records", "_records", "size")

    def __init__(self, size: int, columns: dict[str, Column], make_records: Callable[[], Sequence[Any]]) -> None:
        self.size, self._columns, self._make_records = size, columns, make_records
        self._records: Sequence[Any] | None = None

    @staticmethod
    def of(records: Sequence[Any]) -> Actions:
        """The actions that these records are."""
        return records if type(records) is Actions else Actions(len(records), {}, lambda: records)

    @property
    def ids(self) -> Sequence[Any]:
        """The id of each action."""
        return self.column("id").objects()

    def column(self, name: str) -> Column:
        """One field of each action."""
        if name not in self._columns:
            self._columns[name] = Objects(list(map(attrgetter(name), self.records())))
        return self._columns[name]

    def has_column(self, name: str) -> bool:
        """Whether a column is there without the records."""
        return name in self._columns

    def records(self) -> Sequence[Any]:
        """The actions as Python objects."""
        if self._records is None:
            self._records = self._make_records()
        return self._records

    def take(self, positions: Index) -> Actions:
        """Only the actions at these positions."""
        columns = {name: column.take(positions) for name, column in self._columns.items()}
        return Actions(len(positions), columns, lambda: picked(self.records(), positions))

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Any]:
        return iter(self.records())

    def __getitem__(self, position: Any) -> Any:
        return self.records()[position]


LEFT_OUT = Actions(0, {}, tuple)
"""The actions of a request that has left them out, until its candidates are found."""


class ActionRows(Column):
    """A column of the actions of several requests, one after another."""

    parts: Sequence[Actions]

    def take(self, rows: Index) -> Column:
        return Objects(self.objects()).take(rows)

    def objects(self) -> Sequence[Any]:
        return concatenated(part.records() for part in self.parts)

    def field(self, name: str) -> Column:
        if len(self.parts) == 1:
            return self.parts[0].column(name)
        if not any(part.has_column(name) for part in self.parts):
            return Column.field(self, name)
        columns = [part.column(name) for part in self.parts]
        layouts = {type(column) for column in columns}
        layout = layouts.pop() if len(layouts) == 1 else Column
        return layout.joined(columns)
