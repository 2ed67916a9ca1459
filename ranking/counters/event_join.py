"""The join of events with their responses, which drops repeats and finds each event's keys.

Workers and `collect` both run it, each on a SQLite database of its own. It is bounded by time alone:

- A response or an event is a repeat if one like it arrived within the join window.
- An event gets the keys of a response that arrived within the join window, before or after it.

A record that is given again from the same place gets the same result, so a reader may go back.
"""

import hashlib
import sqlite3
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from rankstream.features.columns.values import as_text
from rankstream.features.counting import Occurrence, RequestKeys, event_time_ms
from rankstream.features.graph.counters import RESPONSE
from rankstream.ranking.counters.rows import Forgotten, user_hash
from rankstream.ranking.messages.feedback import CLOCK_SKEW_MS, Feedback, Served, Windows

_OFFSET_BITS = 44
_CACHED_ACTIONS = 100_000
_ROWS_A_STEP, _USERS_A_STEP = 100_000, 10
_SCHEMA = """
CREATE TABLE IF NOT EXISTS joined_responses (
    place INTEGER PRIMARY KEY, request INTEGER, arrival INTEGER, users TEXT, value BLOB
);
CREATE INDEX IF NOT EXISTS joined_responses_by_request ON joined_responses (request);
CREATE TABLE IF NOT EXISTS joined_events (
    place INTEGER PRIMARY KEY, identity INTEGER, arrival INTEGER, response INTEGER
);
CREATE INDEX IF NOT EXISTS joined_events_by_identity ON joined_events (identity);
CREATE TABLE IF NOT EXISTS waiting_events (
    place INTEGER PRIMARY KEY, request INTEGER, arrival INTEGER, users TEXT, value BLOB
);
CREATE INDEX IF NOT EXISTS waiting_events_by_request ON waiting_events (request);
"""
_TABLES = ("joined_responses", "joined_events", "waiting_events")
_FIND_RESPONSE = "SELECT place FROM joined_responses WHERE request = ? AND arrival BETWEEN ? AND ? LIMIT 1"
_FIND_EVENT = "SELECT place, response FROM joined_events WHERE identity = ? AND arrival BETWEEN ? AND ? LIMIT 1"

_encode = msgspec.msgpack.Encoder().encode
_decode_feedback = msgspec.msgpack.Decoder(Feedback).decode


def read_joinable(value: bytes | None) -> Served | Feedback | None:
    """The response or the event in a record of the events topic, if it holds one."""
    try:
        is_array = bool(value) and 0x90 <= (value or b"")[0] <= 0x9F
        return Served.from_record(value or b"") if is_array else _decode_feedback(value or b"")
    except (msgspec.DecodeError, UnicodeError):
        return None


class _Response(NamedTuple):
    served: Served
    arrival_ms: int
    positions: Mapping[str, int]
    """The position of each action, so that an event costs the same in a response of any size."""


class EventJoin:
    """The state of one join. A record's `source` numbers its partition, among all those that the caller reads."""

    def __init__(self, database: sqlite3.Connection, windows: Windows, forgotten: Forgotten) -> None:
        database.executescript(_SCHEMA)
        self.windows, self._forgotten = windows, forgotten
        self._execute = database.cursor().execute
        self._responses: OrderedDict[int, _Response] = OrderedDict()
        self._cached_actions = 0

    def add(self, source: int, offset: int, arrival_ms: int, record: Served | Feedback) -> list[Occurrence]:
        """What a record adds to the counters. That is nothing for a repeat."""
        place = source << _OFFSET_BITS | offset
        if isinstance(record, Served):
            return self._add_response(place, arrival_ms, record)
        return self._add_event(place, arrival_ms, record)

    def expire(self, source: int, before_ms: int) -> None:
        """Drop a source's records, up to the first that arrived at this time or later."""
        first, last = source << _OFFSET_BITS, (source + 1 << _OFFSET_BITS) - 1
        for table in _TABLES:
            query = f"SELECT place FROM {table} WHERE place BETWEEN ? AND ? AND arrival >= ? ORDER BY place LIMIT 1"
            (first_kept,) = self._execute(query, (first, last, before_ms)).fetchone() or (last,)
            self._execute(f"DELETE FROM {table} WHERE place >= ? AND place < ?", (first, first_kept))

    def forget(self, users: Collection[str]) -> Iterator[None]:
        """Remove the keys that name these forgotten users, and yield after each short step."""
        listed = list(users)
        for start in range(0, len(listed), _USERS_A_STEP):
            some = listed[start : start + _USERS_A_STEP]
            yield from self._forget_in("joined_responses", some)
            yield from self._forget_in("waiting_events", some)

    def _add_response(self, place: int, arrival_ms: int, served: Served) -> list[Occurrence]:
        if arrival_ms < served.timestamp - CLOCK_SKEW_MS:  # `collect` makes no example of it either.
            return []
        request, window_ms = _number(str(served.request).encode()), self.windows.default_ms
        earlier = self._execute(_FIND_RESPONSE, (request, arrival_ms - window_ms, arrival_ms + window_ms)).fetchone()
        if earlier and earlier[0] != place:
            return []
        if not earlier:
            self._keep("joined_responses", place, request, arrival_ms, served)
        occurrences = [_response_occurrence(served, arrival_ms)]
        waiting = self._execute("SELECT arrival, value FROM waiting_events WHERE request = ?", (request,)).fetchall()
        for event_arrival_ms, value in waiting:
            event = _decode_feedback(value)
            if abs(arrival_ms - event_arrival_ms) <= self.windows.of(event.event):
                occurrence = _event_occurrence(event, max(arrival_ms, event_arrival_ms), self._response(place))
                occurrence.is_completion = True
                occurrences.append(occurrence)
        return occurrences

    def _add_event(self, place: int, arrival_ms: int, event: Feedback) -> list[Occurrence]:
        identity, window_ms = _number(event.identity), self.windows.of(event.event)
        window = (arrival_ms - window_ms, arrival_ms + window_ms)
        earlier = self._execute(_FIND_EVENT, (identity, *window)).fetchone()
        if earlier and earlier[0] != place:
            return []
        if earlier:
            response_place = earlier[1]
        else:
            response_place = self._find_response(place, arrival_ms, event, window)
            self._execute(
                "REPLACE INTO joined_events VALUES (?, ?, ?, ?)", (place, identity, arrival_ms, response_place)
            )
        response = None if response_place is None else self._response(response_place)
        return [_event_occurrence(event, arrival_ms, response)]

    def _find_response(self, place: int, arrival_ms: int, event: Feedback, window: tuple[int, int]) -> int | None:
        """The place of an event's response. If there is none yet, the event waits for it."""
        if event.request is None:
            return None
        request = _number(str(event.request).encode())
        found = self._execute(_FIND_RESPONSE, (request, *window)).fetchone()
        if found:
            return int(found[0])
        self._keep("waiting_events", place, request, arrival_ms, event)
        return None

    def _keep(self, table: str, place: int, request: int, arrival_ms: int, record: Served | Feedback) -> None:
        users = _users(record.keys) if record.keys else ""
        if users and self._forgotten and self._forgotten.time_ms(users) >= arrival_ms:
            record = self._without_forgotten(record, arrival_ms)
            users = _users(record.keys)
        self._execute(
            f"REPLACE INTO {table} VALUES (?, ?, ?, ?, ?)", (place, request, arrival_ms, users, _encode(record))
        )

    def _without_forgotten(self, record: Served | Feedback, arrival_ms: int) -> Served | Feedback:
        """A record keeps its place, so that its later events are known to come from before the user was forgotten."""
        is_forgotten = {
            name: self._forgotten.time_ms(_users({name: key})) >= arrival_ms for name, key in record.keys.items()
        }
        forgotten_values = [key for name, key in record.keys.items() if is_forgotten[name]]
        keys = {name: None if key in forgotten_values else key for name, key in record.keys.items()}
        return msgspec.structs.replace(record, keys=keys)

    def _forget_in(self, table: str, users: list[str]) -> Iterator[None]:
        names_a_user = " OR ".join(["instr(users, ?)"] * len(users))
        select = (
            f"SELECT place, request, arrival, value FROM {table} WHERE place > ? AND place <= ? AND ({names_a_user})"
        )
        step_end = f"SELECT max(place) FROM (SELECT place FROM {table} WHERE place > ? ORDER BY place LIMIT ?)"
        done = -1
        while (last := self._execute(step_end, (done, _ROWS_A_STEP)).fetchone()[0]) is not None:
            for place, request, arrival_ms, value in self._execute(select, (done, last, *users)).fetchall():
                record = read_joinable(value)
                assert record
                self._keep(table, place, request, arrival_ms, record)
            self._responses.clear()
            self._cached_actions, done = 0, last
            yield

    def _response(self, place: int) -> _Response | None:
        """A response, through a cache of those that have had events lately."""
        if place in self._responses:
            self._responses.move_to_end(place)
            return self._responses[place]
        found = self._execute("SELECT arrival, value FROM joined_responses WHERE place = ?", (place,)).fetchone()
        if not found:
            return None
        served = Served.from_record(found[1])
        positions = dict(zip(served.actions, range(len(served.actions)), strict=True))
        self._responses[place] = response = _Response(served, found[0], positions)
        self._cached_actions += 1 + len(served.actions)
        while self._cached_actions > _CACHED_ACTIONS:
            _, oldest = self._responses.popitem(last=False)
            self._cached_actions -= 1 + len(oldest.served.actions)
        return response


def _number(name: bytes) -> int:
    """A 64-bit hash, which keeps an index small."""
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), signed=True)


def _users(keys: Mapping[str, Any]) -> str:
    """The hashes of the keys that hold for a whole request. A part may stand after its table's name."""
    scalars = ((name, as_text(value)) for name, value in keys.items() if not isinstance(value, list))
    return "".join([user_hash(name.rpartition(" ")[2], value) for name, value in scalars if value is not None])


def _response_occurrence(served: Served, arrival_ms: int) -> Occurrence:
    return Occurrence(
        event=RESPONSE,
        actions=served.actions,
        time_ms=event_time_ms(None, served.timestamp),
        arrival_ms=arrival_ms,
        request=str(served.request),
        request_keys=served.keys,
        request_ms=arrival_ms,
        algorithm=served.algorithm,
        failed_keys=served.failed_keys,
        key_recipes=served.key_recipes,
        has_package=served.has_package,
    )


def _event_occurrence(event: Feedback, arrival_ms: int, response: _Response | None) -> Occurrence:
    action = str(event.action)
    own_keys = {name: text for name, value in event.keys.items() if (text := as_text(value)) is not None}
    occurrence = Occurrence(
        event=event.event.casefold(),
        actions=[action],
        time_ms=event.timestamp or arrival_ms,
        arrival_ms=arrival_ms,
        own_keys=own_keys,
        request=as_text(event.request),
        value=event.value,
    )
    if response:
        served = response.served
        occurrence.time_ms = event_time_ms(occurrence.time_ms, served.timestamp)
        occurrence.request_keys, lacking = _keys_at(served.keys, response.positions.get(action))
        occurrence.failed_keys = served.failed_keys + lacking
        occurrence.key_recipes = served.key_recipes
        occurrence.request_ms = response.arrival_ms
        occurrence.algorithm, occurrence.has_package = served.algorithm, served.has_package
    return occurrence


def _keys_at(keys: RequestKeys, position: int | None) -> tuple[RequestKeys, list[str]]:
    """The keys of one action, and the names of those that it lacks because it was not in the response."""
    found: RequestKeys = {}
    lacking = []
    for name, value in keys.items():
        if not isinstance(value, list):
            found[name] = value
        elif position is not None and position < len(value):
            found[name] = [value[position]]
        else:
            lacking.append(name)
    return found, lacking
