"""The step from feedback and responses to increments of counters, which drops repeats and finds missing keys."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from rankstream.features.columns.values import as_text
from rankstream.features.graph.counters import ACTION_KEY, IMPRESSION, RESPONSE, CounterTable
from rankstream.models.stores.counters import Increment, field_of, is_forgotten, users_of
from rankstream.models.wire.feedback import CLOCK_SKEW_MS, Feedback, Served

REMEMBERED, REMEMBERED_BYTES = 50_000, 16 * 2**20
"""How many of a partition's latest records are remembered, and how many bytes of responses and waiting events."""

_feedback, _served = msgspec.msgpack.Decoder(Feedback).decode, msgspec.msgpack.Decoder(Served).decode


class _Start(msgspec.Struct, array_like=True):
    request: Any
    timestamp: int


_start = msgspec.msgpack.Decoder(_Start).decode


class EventJoiner:
    """The memory of one partition of the events topic, which has all the records of a request.

    What it gives for a record depends only on the `REMEMBERED` records before it, so any worker that starts that far
    back gives the same. `fates` counts the events by counter and by what became of them.
    """

    def __init__(
        self, tables: Sequence[CounterTable], forgotten: Mapping[str, int], fates: Counter[tuple[str, str]]
    ) -> None:
        self._tables, self._forgotten, self.fates = tables, forgotten, fates
        self._memory: OrderedDict[Any, tuple[int, bytes]] = OrderedDict()
        """The offset and the bytes of each event by its identity, and of each response by its request's id."""
        self._waiting: dict[str, dict[bytes, tuple[int, list[int]]]] = {}
        """The events that came before their response, with their arrival and the tables that lack their key."""
        self._bytes = 0

    def increments(self, offset: int, arrival_ms: int, value: bytes) -> list[tuple[int, Increment]]:
        """What a record adds, each increment after the number of its table."""
        self._expire(offset)
        try:
            record = _served(value) if value[:1] == b"\x94" else _feedback(value)
        except (msgspec.DecodeError, UnicodeError):
            return []
        if isinstance(record, Served):
            return list(self._of_response(record, offset, arrival_ms, value))
        if self._remember(identity := record.identity, offset, None):
            return []
        name, results, lacking = record.event.casefold(), [], []
        remembered = self._memory.get(str(record.request))
        # As in a log, an event comes after its request, whatever the client's clock says.
        time_ms = max(record.timestamp or 0, _start(remembered[1]).timestamp + 1 if remembered else 0)
        for number, table in enumerate(self._tables):
            if name in table.events:
                key = _key(table, record, None) or (remembered and _key(table, record, _served(remembered[1])))
                self.fates[table.name, "counted" if key else "no_key" if remembered else "unknown_request"] += 1
                if IMPRESSION in table.events:
                    self.fates[table.name, IMPRESSION] += name == IMPRESSION
                results += self._increment(number, key, arrival_ms, time_ms, name, str(record.action))
                lacking += [] if key or remembered else [number]
        if lacking:
            self._remember(identity, offset, value)
            self._waiting.setdefault(str(record.request), {})[identity] = arrival_ms, lacking
        return results

    def _of_response(
        self, served: Served, offset: int, arrival_ms: int, value: bytes
    ) -> Iterator[tuple[int, Increment]]:
        is_in_future = 0 < arrival_ms < served.timestamp - CLOCK_SKEW_MS  # `collect` leaves it out too.
        if is_in_future or self._remember(str(served.request), offset, value):
            return
        for number, table in enumerate(self._tables):
            for at, action in enumerate(served.actions if RESPONSE in table.events else ()):
                key = _joined(
                    [action if name == ACTION_KEY else _served_part(table, name, served, at) for name in table.key]
                )
                yield from self._increment(number, key, arrival_ms, served.timestamp + 1, RESPONSE, action)
        for identity, (arrival_ms, lacking) in self._waiting.pop(str(served.request), {}).items():
            event = _feedback(self._memory[identity][1])
            for number in lacking:
                key = _key(self._tables[number], event, served)
                yield from self._increment(
                    number,
                    key,
                    arrival_ms,
                    max(event.timestamp or 0, served.timestamp + 1),
                    event.event.casefold(),
                    str(event.action),
                )

    def _increment(
        self, number: int, key: Any, arrival_ms: int, time_ms: int, event: str, action: str
    ) -> list[tuple[int, Increment]]:
        if not key:
            return []
        table, key = self._tables[number], key[0] if len(key) == 1 else key
        users = "" if table.key == (ACTION_KEY,) else users_of(table, key)
        if users and self._forgotten and is_forgotten(users, arrival_ms, self._forgotten):
            return []
        return [(number, Increment(field_of(key), users, arrival_ms, time_ms, event, action))]

    def _remember(self, name: Any, offset: int, value: bytes | None) -> bool:
        """Whether it was remembered already. With no value, it keeps the one that it has."""
        before = self._memory.pop(name, None)
        old = before[1] if before else b""
        self._memory[name] = offset, old if value is None else value
        self._bytes += 0 if value is None else len(value) - len(old)
        return before is not None

    def _expire(self, offset: int) -> None:
        memory = self._memory
        while memory and (memory[next(iter(memory))][0] < offset - REMEMBERED or self._bytes > REMEMBERED_BYTES):
            name, (_, value) = memory.popitem(last=False)
            self._bytes -= len(value)
            if value and isinstance(name, bytes) and (request := str(_feedback(value).request)) in self._waiting:
                self._waiting[request].pop(name, None)
                if not self._waiting[request]:
                    del self._waiting[request]


def _key(table: CounterTable, event: Feedback, served: Served | None) -> tuple[str, ...] | None:
    """The parts of an event's key. Those that the event lacks come from its response."""
    action = str(event.action)
    parts = [action if name == ACTION_KEY else as_text(event.keys.get(name)) for name in table.key]
    if served:
        at = served.actions.index(action) if action in served.actions else None
        parts = [
            _served_part(table, name, served, at) if part is None else part
            for name, part in zip(table.key, parts, strict=True)
        ]
    return _joined(parts)


def _served_part(table: CounterTable, name: str, served: Served, at: int | None) -> str | None:
    value = served.keys.get(f"{table.name} {name}", served.keys.get(name))
    return (None if at is None or at >= len(value) else value[at]) if isinstance(value, list) else value


def _joined(parts: Sequence[Any]) -> tuple[str, ...] | None:
    return None if None in parts else tuple(parts)
