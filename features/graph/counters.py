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
    """A table of event counts per key, over a sliding window that ends at the request's time.

    `key` names the feedback's keys.
    """

    key: tuple[str, ...]
    key_nodes: Mapping[str, Expression]
    """The node that gives each of those keys in a logged request, for rebuilding the table from a log."""
    events: tuple[str, ...]
    """The event that each column counts, in lower case."""
    window_ms: int
    size: int | None
    """The number of latest actions that the one column lists, or `None` for a table of counts."""

    @cached_property
    def id(self) -> str:
        """A name that changes with the meaning of a row, so that a logged row is never taken for another counter's."""
        meaning = msgspec.msgpack.encode((self.key, self.events, self.window_ms, self.size))
        return f"{self.name}:{hashlib.sha256(meaning).hexdigest()[:8]}"

    @property
    def empty(self) -> CounterRow:
        """The row of a key that has had no event."""
        return () if self.size else (0,) * len(self.events)


class Reading(msgspec.Struct, frozen=True):
    """What one request read of one live table."""

    keys: list[str | tuple[str, ...]]
    rows: list[list[int | str]]

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.rows):
            raise ValueError("a counter needs one row for each key")
