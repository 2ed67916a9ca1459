"""Live counters: tables that feedback keeps current. A row holds for one request, so it is never cached."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from rankstream.features.graph.nodes import Expression
from rankstream.features.graph.tables import Table

ACTION_KEY, IMPRESSION = "action", "impression"

CounterRow = Sequence[Any]
"""A count for each column, or else the recent actions, oldest first."""


@dataclass(frozen=True, eq=False)
class CounterTable(Table):
    """It counts the events in the window that ends at the request's time. `key` names the feedback's keys."""

    key: tuple[str, ...]
    key_nodes: Mapping[str, Expression]
    """Where a logged request has those keys, for rebuilding the table from a log."""
    events: tuple[str, ...]
    """Of each column, in lower case."""
    window_ms: int
    size: int | None
    """If it is set, the one column lists this many of the latest actions."""

    @cached_property
    def id(self) -> str:
        """Changes with the meaning of a row, so that a logged row is never taken for another counter's."""
        meaning = msgspec.msgpack.encode((self.key, self.events, self.window_ms, self.size))
        return f"{self.name}:{hashlib.sha256(meaning).hexdigest()[:8]}"

    @property
    def empty(self) -> CounterRow:
        return () if self.size else (0,) * len(self.events)


class Reading(msgspec.Struct, frozen=True):
    """What one request read of one live table."""

    keys: list[str | tuple[str, ...]]
    rows: list[list[int | str]]

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.rows):
            raise ValueError("a counter needs one row for each key")
