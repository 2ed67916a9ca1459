"""The one definition of counting: what an event adds to a counter or a log table, to which key and in which bucket.

Workers, backfills, log tables and training all count through this module, which does no I/O.
"""

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Vocabulary
from rankstream.features.columns.types import Floats, Index
from rankstream.features.graph.counters import ACTION_KEY, RESPONSE, CounterTable
from rankstream.features.graph.tables import LogTable, Sum

CountedTable = LogTable | CounterTable
RequestKeys = dict[str, str | list[str | None] | None]
"""The value that a request gives each part of a key, or its value for each action.

A part is under its own name, and after its table's name too where another table gives that name another value.
"""


class Occurrence(msgspec.Struct, omit_defaults=True, gc=False):
    """One event, with what is known of its request. A response is one occurrence, on all of its actions."""

    event: str
    """The event's name in lower case."""
    actions: list[str]
    time_ms: int
    """The time from which it counts."""
    arrival_ms: int = 0
    """The time by which Kafka had both the event and its response."""
    own_keys: dict[str, str] = {}
    request: str | None = None
    request_keys: RequestKeys | None = None
    """The keys that its response recorded. They are `None` if that is unknown, or outside the join window."""
    request_ms: int = 0
    """The time at which its response arrived."""
    algorithm: str = ""
    failed_keys: list[str] = []
    """The parts that its request should have given, and could not."""
    key_recipes: dict[str, str] = {}
    """The recipe of each part that its request's algorithm declares, by qualified name, where that is known."""
    has_package: bool = True
    """Whether its request was answered with a package. Without one, a key cannot come from a packaged table."""
    is_completion: bool = False
    """Whether it was given before with no request, since it came before its response."""
    value: float = 1.0

    @property
    def origin_ms(self) -> int:
        """The time of what led to it. It counts for no user who was forgotten after that."""
        return min(self.request_ms or self.arrival_ms, self.arrival_ms)


class MissingKey(enum.Enum):
    """The reason that an occurrence has no key in a table."""

    UNKNOWN_REQUEST = "unknown_request"
    UNRECORDED = "unrecorded"
    """Its response has no such part, so the algorithm that answered does not declare it."""
    FAILED = "no_key"
    NOT_CONCERNED = "not_concerned"
    """It has no request, or was counted when it was first given."""


def event_time_ms(event_ms: int | None, request_ms: int) -> int:
    """The time from which an event counts. That is after its request, whatever the client's clock says."""
    return max(event_ms or 0, request_ms + 1)


def lists_actions(table: CountedTable) -> bool:
    """Whether a table lists recent actions, and not counts."""
    return isinstance(table, CounterTable) and bool(table.size)


def counted_events(table: CountedTable) -> Sequence[str]:
    """The event that each column of a table counts. A log table's column with no event counts being shown."""
    if isinstance(table, CounterTable):
        return table.events
    return [column.event.casefold() if column.event else RESPONSE for column in table.aggregates.values()]


def keys_of(table: CountedTable, occurrence: Occurrence) -> Sequence[Key | None] | MissingKey:
    """The key of each action of an occurrence. A key is `None` where a part has no value, as for a guest's user."""
    request_parts = [name for name in table.key if name != ACTION_KEY and name not in occurrence.own_keys]
    if occurrence.is_completion and not request_parts:
        return MissingKey.NOT_CONCERNED
    columns: list[Any] = []
    for name in table.key:
        column = _part(table, name, occurrence)
        if isinstance(column, MissingKey):
            return column
        columns.append(column)
    if len(columns) == 1:
        return list(columns[0])
    return [None if None in key else key for key in zip(*columns, strict=False)]


def _part(table: CountedTable, name: str, occurrence: Occurrence) -> Sequence[str | None] | MissingKey:
    """One part of each action's key: the event's own, or else its request's."""
    size, recorded = len(occurrence.actions), occurrence.request_keys
    if name == ACTION_KEY:
        return occurrence.actions
    if name in occurrence.own_keys:
        return [occurrence.own_keys[name]] * size
    if recorded is None:
        return MissingKey.NOT_CONCERNED if occurrence.request is None else MissingKey.UNKNOWN_REQUEST
    qualified = _recorded_part(table, name, occurrence.key_recipes)
    if qualified is None:
        return MissingKey.UNRECORDED
    if qualified in occurrence.failed_keys:
        return MissingKey.FAILED
    if qualified not in recorded and name not in recorded:
        is_missed = name in occurrence.failed_keys or name not in table.key_nodes
        return MissingKey.FAILED if is_missed else MissingKey.UNRECORDED
    value = recorded[qualified] if qualified in recorded else recorded[name]
    if isinstance(value, list):
        return value if len(value) == size else MissingKey.FAILED
    return [value] * size


def _recorded_part(table: CountedTable, name: str, recipes: Mapping[str, str]) -> str | None:
    """The qualified part that has this part's values: itself, or one of its name that is computed in the same way."""
    own = qualified_part(table.name, name)
    if own in recipes or not (recipes and isinstance(table, CounterTable) and name in table.key_nodes):
        return own
    wanted = table.key_recipes[name]
    return next((part for part, recipe in recipes.items() if recipe == wanted and part.endswith(f" {name}")), None)


def qualified_part(table: str, name: str) -> str:
    """The name of a part of a key that no other table shares."""
    return f"{table} {name}"


class Increments(NamedTuple):
    """What some occurrences add to one table, as arrays with an entry for each action of each."""

    keys: Sequence[Key]
    """The key of each code. Code 0 is no key's."""
    codes: Index
    times_ms: Index
    amounts: Floats
    """A row of amounts for each entry. In a list of recent actions, its one amount is a code of `actions`."""
    actions: Sequence[str]

    def where(self, is_kept: Any) -> "Increments":
        """Some of the entries."""
        return self._replace(codes=self.codes[is_kept], times_ms=self.times_ms[is_kept], amounts=self.amounts[is_kept])


class Tally:
    """The gatherer of one table's increments."""

    def __init__(self, table: CountedTable) -> None:
        self.table = table
        events = counted_events(table)
        self._counts = {event: [float(event == counted) for counted in events] for event in events}
        columns = table.aggregates.values() if isinstance(table, LogTable) else ()
        self._summed_columns = [position for position, column in enumerate(columns) if isinstance(column, Sum)]
        self._keys, self._actions = Vocabulary(), Vocabulary()
        self._codes: list[int] = []
        self._action_codes: list[int] = []
        self._sizes: list[int] = []
        self._times_ms: list[int] = []
        self._amounts: list[Sequence[float]] = []

    @property
    def size(self) -> int:
        """The number of increments."""
        return len(self._codes)

    @property
    def key_count(self) -> int:
        """The number of distinct keys."""
        return len(self._keys) - 1

    def counts(self, event: str) -> bool:
        """Whether a column of the table counts this event."""
        return event in self._counts

    def add(self, occurrence: Occurrence, keys: Sequence[Key | None]) -> None:
        """Add an occurrence of an event that the table counts, under the result of `keys_of`."""
        self._codes += map(self._keys.__getitem__, keys)
        self._sizes.append(len(keys))
        self._times_ms.append(occurrence.time_ms)
        self._amounts.append(self._amounts_of(occurrence.event, occurrence.value))
        if lists_actions(self.table):
            self._action_codes += map(self._actions.__getitem__, occurrence.actions)

    def add_columns(
        self,
        events: Iterable[str],
        values: Iterable[float],
        times_ms: Iterable[int],
        sizes: Iterable[int],
        keys: Iterable[Key | None],
    ) -> None:
        """Add many occurrences to a table of counts. Each has so many of the `keys`, which stand end to end."""
        self._codes += map(self._keys.__getitem__, keys)
        self._sizes += sizes
        self._times_ms += times_ms
        self._amounts += map(self._amounts_of, events, values)

    def _amounts_of(self, event: str, value: float) -> Sequence[float]:
        amounts = self._counts[event]
        if not self._summed_columns:
            return amounts
        return [amount * value if column in self._summed_columns else amount for column, amount in enumerate(amounts)]

    def spread(self, values: Sequence[Any]) -> Any:
        """An array that repeats each occurrence's value for each of its increments."""
        return np.repeat(np.array(values), np.array(self._sizes, np.intp), axis=0)

    def increments(self) -> Increments:
        """All that was added, with the entries that have no key."""
        amounts = np.array(self._action_codes, float) if lists_actions(self.table) else self.spread(self._amounts)
        return Increments(
            keys=self._keys.words,
            codes=np.array(self._codes, np.intp),
            times_ms=self.spread(self._times_ms).astype(np.int64),
            amounts=amounts.reshape(self.size, len(self.table.columns)),
            actions=self._actions.words,
        )


def entries_by_code(table: CounterTable, increments: Increments) -> Iterator[tuple[int, list[Any]]]:
    """Each key's code with its entries end to end, oldest first. An entry is a time, and then

    - with a window: the counts of the bucket that starts at that time;
    - with a half-life: the same, with each event weighted as of the bucket's start;
    - in a list of recent actions: one action.
    """
    increments = increments.where(increments.codes > 0)
    if not len(increments.codes):
        return iter(())
    codes, entries = _listed(increments) if table.size else _bucketed(table, increments)
    flat = entries.ravel().tolist()
    firsts = np.flatnonzero(np.diff(codes, prepend=-1))
    bounds = [*(firsts * entries.shape[1]).tolist(), len(flat)]
    return zip(codes[firsts].tolist(), (flat[start:end] for start, end in pairwise(bounds)), strict=True)


def _listed(increments: Increments) -> tuple[Index, Any]:
    names = np.array(increments.actions, object)
    action_codes = increments.amounts[:, 0].astype(np.intp)
    ranks = np.zeros(len(names), np.intp)
    ranks[1 + names[1:].argsort()] = np.arange(1, len(names))
    order = np.lexsort((ranks[action_codes], increments.times_ms, increments.codes))
    entries = np.column_stack([increments.times_ms[order].astype(object), names[action_codes[order]]])
    return increments.codes[order], entries


def _bucketed(table: CounterTable, increments: Increments) -> tuple[Index, Any]:
    buckets, late_ms = np.divmod(increments.times_ms, table.resolution_ms)
    amounts = increments.amounts
    if table.half_life_ms:
        amounts = amounts * np.exp2(late_ms / table.half_life_ms)[:, None]
    order = np.lexsort((buckets, increments.codes))
    codes, buckets = increments.codes[order], buckets[order]
    is_first = (np.diff(codes, prepend=-1) != 0) | (np.diff(buckets, prepend=-1) != 0)
    firsts = np.flatnonzero(is_first)
    totals = np.add.reduceat(amounts[order], firsts)
    starts_ms = buckets[firsts] * table.resolution_ms
    if table.half_life_ms:
        return codes[firsts], np.column_stack([starts_ms.astype(object), totals.astype(object)])
    return codes[firsts], np.column_stack([starts_ms, totals.astype(np.int64)])
