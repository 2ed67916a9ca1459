"""A counter's rows, as Redis, checkpoints and a package's backfill hold them.

A row is under its field, which is a hash of its key. It is one MessagePack array: the hashes of the users that the key
names, the time of what led to its first event, and then the entries that `features/counting.py` defines.
"""

import hashlib
import io
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import msgpack
import msgspec
import numpy as np

from rankstream.features.candidates.popularity import EVERYONE
from rankstream.features.columns.keys import Key
from rankstream.features.columns.message_pack import ARRAY, as_float, read_value, skip_value
from rankstream.features.columns.types import Floats, Index
from rankstream.features.counting import Increments, entries_by_code
from rankstream.features.graph.counters import ACTION_KEY, CounterTable, Leaderboard
from rankstream.features.kernels import DoubleMatrix, Integers, Out, kernel
from rankstream.models.errors import PackageError

Row = list[Any]
Rows = Iterable[tuple[bytes, Row]]
"""Rows of a counter, each after its field."""

HASH_LENGTH = 24
_USERS, _ORIGIN, _FIRST_ENTRY = 0, 1, 2
_SPARE_ACTIONS = 20
"""How many actions a list keeps beyond its size, for requests that are answered late."""
_NEW_DIGEST = hashlib.blake2b(digest_size=HASH_LENGTH // 2)

encode_row = msgspec.msgpack.Encoder().encode
decode_row = msgspec.msgpack.Decoder(Row).decode


def hashed(value: Any) -> str:
    """The name in Redis of a key, or of a field with one of its values."""
    try:
        content = encode_row(value)
    except UnicodeError:
        content = msgpack.packb(value, unicode_errors="surrogatepass")
    digest = _NEW_DIGEST.copy()  # That is quicker than making one.
    digest.update(content)
    return digest.hexdigest()


def field_of(key: Key) -> bytes:
    """The field of a key's row."""
    return hashed(key).encode()


def stored_field(table: CounterTable, key: Key) -> bytes:
    """The field of a key's row. A leaderboard's is its group's field and then its action, which a scan can read."""
    if not isinstance(table, Leaderboard):
        return field_of(key)
    group, action = (EVERYONE, key) if isinstance(key, str) else key
    return field_of(group) + action.encode(errors="replace")


@lru_cache(2**12)
def user_hash(name: str, value: str) -> str:
    """The hash by which `forget NAME=VALUE` is known."""
    return hashed((name, value))


def users_of(table: CounterTable, key: Key) -> str:
    """The hash of each part of a key but the action, under each name by which `forget` may ask for it."""
    parts = (key,) if isinstance(key, str) else key
    return "".join([user_hash(name, parts[position]) for position, name in _user_names(table)])


@lru_cache(256)
def _user_names(table: CounterTable) -> list[tuple[int, str]]:
    parts = enumerate(zip(table.key, table.shared_fields, strict=True))
    names = ((position, name) for position, (part, fields) in parts if part != ACTION_KEY for name in (part, *fields))
    return list(dict.fromkeys(names))


class Forgotten(dict[str, int]):
    """The time at which each user was last forgotten, by their hash."""

    def time_ms(self, users: str) -> int:
        """The latest time at which one of these users was forgotten, or -1. Their hashes stand end to end."""
        hashes = (users[start : start + HASH_LENGTH] for start in range(0, len(users), HASH_LENGTH))
        return max((self.get(user, -1) for user in hashes), default=-1)

    def covers(self, row: Row) -> bool:
        """Whether a row has an event from before one of its users was forgotten."""
        return bool(self and row[_USERS]) and self.time_ms(row[_USERS]) >= row[_ORIGIN]


def rows_of(table: CounterTable, increments: Increments, origins_ms: Index, forgotten: Forgotten) -> Rows:
    """The rows of some increments, without what a user did before they were forgotten."""
    users = ["", *(users_of(table, key) for key in increments.keys[1:])] if _user_names(table) else None
    if users and forgotten:
        forgotten_ms = np.array([forgotten.time_ms(of_key) for of_key in users])
        is_kept = origins_ms > forgotten_ms[increments.codes]
        increments, origins_ms = increments.where(is_kept), origins_ms[is_kept]
    first_origins = np.full(len(increments.keys), np.iinfo(np.int64).max)
    np.minimum.at(first_origins, increments.codes, origins_ms)
    origin_of = first_origins.tolist()
    for code, entries in entries_by_code(table, increments):
        yield stored_field(table, increments.keys[code]), [users[code] if users else "", origin_of[code], *entries]


class RowLayout:
    """The operations on one counter's rows."""

    def __init__(self, table: CounterTable) -> None:
        self._table = table
        self._width = 1 + len(table.columns)
        self._life_ms = table.life_ms

    def latest_ms(self, row: Row) -> int:
        """The time of a row's last entry."""
        return int(row[-self._width])

    def added(self, row: Row, other: Row) -> Row:
        """A row with the events of another added. It may change the first."""
        row[_ORIGIN] = min(row[_ORIGIN], other[_ORIGIN])
        width, first_ms = self._width, other[_FIRST_ENTRY]
        if first_ms > row[-width]:
            row += other[_FIRST_ENTRY:]
            return row
        if first_ms == row[-width] and not self._table.size:
            for column in range(1, width):
                row[column - width] += other[_FIRST_ENTRY + column]
            row += other[_FIRST_ENTRY + width :]
            return row
        return self._merged(row, other, operator.add, operator.add)

    def greater(self, row: Row, other: Row) -> Row:
        """A row with the greater count of each bucket, for two rows that may hold the same events."""
        row[_ORIGIN] = min(row[_ORIGIN], other[_ORIGIN])
        return self._merged(row, other, operator.or_, max)

    def trimmed(self, row: Row, now_ms: int) -> Row:
        """A row without the entries that no request can need. Its last entry stays."""
        width, first = self._width, _FIRST_ENTRY
        oldest_ms = min(row[-width], now_ms) - self._life_ms
        while row[first] < oldest_ms:
            first += width
        if self._table.size:
            first = max(first, len(row) - width * (self._table.size + _SPARE_ACTIONS))
        if first > _FIRST_ENTRY:
            del row[_FIRST_ENTRY:first]
        return row

    def _merged(
        self, row: Row, other: Row, of_lists: Callable[..., Counter[Any]], of_counts: Callable[..., float]
    ) -> Row:
        if self._table.size:
            entries = sorted(of_lists(Counter(self._entries(row)), Counter(self._entries(other))).elements())
        else:
            buckets = {start_ms: counts for start_ms, *counts in self._entries(row)}
            for start_ms, *counts in self._entries(other):
                buckets[start_ms] = list(map(of_counts, buckets[start_ms], counts)) if start_ms in buckets else counts
            entries = [(start_ms, *buckets[start_ms]) for start_ms in sorted(buckets)]
        return [*row[:_FIRST_ENTRY], *(value for entry in entries for value in entry)]

    def _entries(self, row: Row) -> Iterator[tuple[Any, ...]]:
        return zip(*(row[_FIRST_ENTRY + column :: self._width] for column in range(self._width)), strict=True)

    def is_valid(self, row: Any) -> bool:
        """Whether a value from outside is a row of this counter."""
        if not isinstance(row, list) or len(row) <= _FIRST_ENTRY or (len(row) - _FIRST_ENTRY) % self._width:
            return False
        if type(row[_USERS]) is not str or type(row[_ORIGIN]) is not int:
            return False
        kinds = (str,) if self._table.size else (int, float)
        return all(
            type(time_ms) is int and all(type(value) in kinds for value in values)
            for time_ms, *values in self._entries(row)
        )


def recent_actions(row: Sequence[Any], start_ms: int, end_ms: int) -> list[str]:
    """The actions that a row of recent ones has between two times, oldest first."""
    entries = sorted(zip(row[_FIRST_ENTRY::2], row[_FIRST_ENTRY + 1 :: 2], strict=True))
    return [action for time_ms, action in entries if start_ms <= time_ms <= end_ms]


def totals_of(table: CounterTable, rows: Sequence[bytes | None], times_ms: Index) -> Floats:
    """The counts that each stored row has at that row's time."""
    totals = np.zeros((len(rows), len(table.events)))
    content = b"".join([row or b"\x90" for row in rows])
    _add_up(content, table.window_starts(times_ms), times_ms, table.half_life_ms, totals)
    return totals


@kernel
def _add_up(rows: bytes, starts: Integers, ends: Integers, half_life: int, totals: Out[DoubleMatrix]) -> None:
    """`rows` stand end to end. Each gives the total of its entries in its window, or else decays to its end."""
    at, columns = 0, totals.shape[1]
    for row in range(len(totals)):
        kind, count, at = read_value(rows, at)
        if kind != ARRAY or not count:
            continue
        at = skip_value(rows, skip_value(rows, at))
        for _ in range(min(count - 2, len(rows)) // (columns + 1)):
            _, time, at = read_value(rows, at)
            weight = 1.0 * (starts[row] <= time <= ends[row])
            if weight and half_life:
                weight = 2.0 ** ((time - ends[row]) / half_life)
            for column in range(columns):
                kind, number, at = read_value(rows, at)
                totals[row, column] += weight * as_float(kind, number)


def read_backfill(content: bytes, table: CounterTable) -> Rows:
    """The rows in a package's member, which holds them end to end, each after its field."""
    layout = RowLayout(table)
    try:
        for field, row in msgpack.Unpacker(io.BytesIO(content)):
            if not layout.is_valid(row):
                raise ValueError("a row has other values than its counter's")
            yield str(field).encode(), row
    except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
        raise PackageError(f"the rows that it has for a counter are damaged: {error}") from None
