"""Live counters: tables that feedback keeps current. A row holds for one request, so it is never cached."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from rankstream.features.graph.nodes import Expression, Field
from rankstream.features.graph.recipes import recipe
from rankstream.features.graph.sources import ActionSource, SharedSource
from rankstream.features.graph.tables import EventTable

ACTION_KEY, IMPRESSION = "action", "impression"
RESPONSE = " response"
"""The event of being in a response. No client can send it, since the spaces around an event's name are removed."""

_LATE_MS = 3_600_000
_HALF_LIVES, _BUCKETS_A_HALF_LIFE = 30, 4

CounterRow = Sequence[Any]
"""A count for each column, or else the recent actions, oldest first."""


@dataclass(frozen=True, eq=False)
class CounterTable(EventTable):
    """A table of event counts per key, as of the request's time. `key` names the feedback's keys."""

    events: tuple[str, ...]
    """The event that each column counts, in lower case."""
    size: int | None
    """The number of latest actions that the one column lists, or `None` for a table of counts."""

    @cached_property
    def id(self) -> str:
        """A name that changes with the meaning of a row, so that a logged row is never taken for another counter's."""
        meaning = msgspec.msgpack.encode((self.key, self.events, self.window_ms or -self.half_life_ms, self.size))
        return f"{self.name}:{hashlib.sha256(meaning).hexdigest()[:8]}"

    @cached_property
    def key_recipes(self) -> dict[str, str]:
        """A hash of how each part of the key is computed. Counters that agree on one can share its values."""
        # A name may stand for something else in another program, so a part that refers to one is this counter's alone.
        recipes = {part: recipe(node, lambda name: (self.name, name)) for part, node in self.key_nodes.items()}
        return {part: hashlib.sha256(repr(of_part).encode()).hexdigest()[:8] for part, of_part in recipes.items()}

    @property
    def shared_fields(self) -> tuple[tuple[str, ...], ...]:
        """For each part of the key, the shared field that it is, if it is one."""
        return tuple(tuple(_shared_field(self.key_nodes.get(name))) for name in self.key)

    @property
    def needs_responses(self) -> bool:
        """Whether it counts responses, or takes a part of its key from them."""
        return RESPONSE in self.events or any(part != ACTION_KEY for part in self.key_nodes)

    @cached_property
    def resolution_ms(self) -> int:
        return 1 if self.size else self.half_life_ms // _BUCKETS_A_HALF_LIFE or super().resolution_ms

    @cached_property
    def life_ms(self) -> int:
        """How long an event is kept. That is a little longer than it counts, for requests that are answered late."""
        return self.window_ms + min(self.window_ms, _LATE_MS) + _HALF_LIVES * self.half_life_ms

    @property
    def lateness_ms(self) -> int:
        """How late a request may be answered, and still find every event that counts for it."""
        return self.life_ms - self.window_ms - _HALF_LIVES // 2 * self.half_life_ms

    @property
    def gives_lists(self) -> bool:
        """Whether a request reads a list from it, and not counts."""
        return bool(self.size)

    @property
    def empty(self) -> CounterRow:
        """The row of a key that has had no event."""
        return () if self.gives_lists else (0,) * len(self.events)


@dataclass(frozen=True, eq=False)
class Leaderboard(CounterTable):
    """A counter by action, or by group and action, of which a request reads a group's leaders.

    Such a row has the actions with the greatest counts, and then those counts.
    """

    @cached_property
    def id(self) -> str:
        return f"{super().id}:leaders"

    @property
    def key_size(self) -> int:
        return 1

    @property
    def gives_lists(self) -> bool:
        return True


def field_name(expression: Expression) -> str:
    """The name of the field or the column that a node is, if it is one. An action's id is called `action`."""
    op = expression.op
    if not isinstance(op, Field):
        return ""
    if op.name == "id" and isinstance(expression.inputs[0].op, ActionSource):
        return ACTION_KEY
    return "" if op.name == ACTION_KEY else op.name


def _shared_field(expression: Expression | None) -> Iterator[str]:
    path = list[str]()
    while expression and isinstance(expression.op, Field):
        path, expression = [expression.op.name, *path], expression.inputs[0]
    if expression and isinstance(expression.op, SharedSource):
        yield ".".join(path)


class Reading(msgspec.Struct, frozen=True):
    """What one request read of one counter."""

    keys: list[str | tuple[str, ...]]
    rows: list[list[int | float | str]]
    """A row for each key. In an audit that is being written, they may be ready bytes."""

    def __post_init__(self) -> None:
        if isinstance(self.rows, list) and len(self.keys) != len(self.rows):
            raise ValueError("a counter needs one row for each key")
