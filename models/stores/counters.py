"""Live counters in Redis.

    PREFIX:count:COLUMN:KEY   sorted set: each event, scored by its time. COLUMN and KEY are hashes
    PREFIX:counted:VALUE      sorted set: the counts that one key's value is part of, for deleting them
    PREFIX:counting           a random name for this Redis's counters, which a flush takes with it

An event is a member, so writing it again changes nothing, and a window can end at any time.
"""

import hashlib
import uuid
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import msgpack

from rankstream.features.columns.values import as_text
from rankstream.features.graph.counters import ACTION_KEY, CounterRow, CounterTable
from rankstream.features.runtime.counters import CounterKeys, CounterStore
from rankstream.models.clock import unix_ms
from rankstream.models.stores.redis import RedisStore
from rankstream.models.wire.feedback import IDENTITY_BYTES, Feedback

GRACE_MS = 3_600_000
"""An event is kept for this long after its window, for requests that are answered late."""
_SPARE_ACTIONS = 100
"""Beyond a list's size, for the same reason."""

_WRITE = """
local now = tonumber(ARGV[2])
for _, entry in ipairs(cmsgpack.unpack(ARGV[1])) do
    local key, time, member, life, most, indexes = unpack(entry)
    redis.call('ZADD', key, 'LT', time, member)
    redis.call('ZREMRANGEBYSCORE', key, '-inf', math.min(time, now) - life)
    if most > 0 then redis.call('ZREMRANGEBYRANK', key, 0, -most - 1) end
    redis.call('PEXPIRE', key, life)
    for _, index in ipairs(indexes) do
        redis.call('ZADD', index, now + life, key)
        redis.call('ZREMRANGEBYSCORE', index, '-inf', now - 60000)
        if redis.call('PTTL', index) < life then redis.call('PEXPIRE', index, life) end
    end
end
"""
_READ = """
local tables = {}
for number, wanted in ipairs(cmsgpack.unpack(ARGV[1])) do
    local columns, window, size, keys, times = unpack(wanted)
    local found = {}
    for at, key in ipairs(keys) do
        local first, last = times[at] - window + 1, times[at]
        for _, column in ipairs(columns) do
            if size > 0 then
                found[#found + 1] = redis.call('ZREVRANGEBYSCORE', column .. key, last, first, 'LIMIT', 0, size)
            else
                found[#found + 1] = redis.call('ZCOUNT', column .. key, first, last)
            end
        end
    end
    tables[number] = found
end
return tables
"""
_FORGET = """
local deleted = 0
for _, key in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do deleted = deleted + redis.call('UNLINK', key) end
redis.call('UNLINK', KEYS[1])
return deleted
"""


@lru_cache(2**14, typed=True)
def _hashed(value: Any) -> str:
    return hashlib.blake2b(msgpack.packb(value), digest_size=12).hexdigest()


class RedisCounters(CounterStore):
    """The `CounterStore` in Redis."""

    def __init__(self, store: RedisStore) -> None:
        self._store = store

    def epoch(self) -> str:
        """A random name for this Redis's counters, which changes when it loses them all."""
        key = self._store.key("counting")
        _, name = self._store.run([("SET", key, uuid.uuid4().hex[:8], "NX"), ("GET", key)])
        return str((name or b"").decode())

    def add(self, tables: Iterable[CounterTable], events: Sequence[Feedback]) -> None:
        """Count these events. One that lacks one of a table's keys does not count for that table."""
        entries = []
        for table in tables:
            columns = dict(zip(table.events, self._columns(table), strict=True))
            life_ms, most = table.window_ms + GRACE_MS, table.size + _SPARE_ACTIONS if table.size else 0
            for event in (event for event in events if event.event.casefold() in columns):
                parts = [as_text(event.action if name == ACTION_KEY else event.keys.get(name)) for name in table.key]
                if None not in parts:
                    key = columns[event.event.casefold()] + _hashed(parts[0] if len(parts) == 1 else tuple(parts))
                    # Events of one moment sort by their members, and so by action, as in a rebuilt list.
                    member = (f"{event.action}\0".encode() if table.size else b"") + event.identity
                    indexes = [
                        self._index(*pair) for pair in zip(table.key, parts, strict=True) if pair[0] != ACTION_KEY
                    ]
                    entries.append((key, event.timestamp, member, life_ms, most, indexes))
        if entries:
            self._store.run([("EVAL", _WRITE, 0, _for_lua(entries), unix_ms())])

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[Sequence[CounterRow]]:
        asked = [
            (
                self._columns(table),
                table.window_ms,
                table.size or 0,
                [_hashed(key) for key, _ in pairs],
                [at for _, at in pairs],
            )
            for table, pairs in wanted.items()
        ]
        (replies,) = self._store.ask([("EVAL", _READ, 0, _for_lua(asked))], deadline)
        return list(map(_rows, wanted, replies))

    def forget(self, name: str, value: str) -> int:
        """Deletes every count and list whose key has this value under this name, and says how many there were."""
        return int(self._store.run([("EVAL", _FORGET, 1, self._index(name, value))])[0])

    def _columns(self, table: CounterTable) -> list[str]:
        """By what they count, so that algorithms and versions share them."""
        return [
            self._store.key("count", _hashed((table.key, event, table.window_ms, table.size)), "")
            for event in table.events
        ]

    def _index(self, name: str, value: str | None) -> str:
        return self._store.key("counted", _hashed((name, value)))


def _rows(table: CounterTable, found: list[Any]) -> Sequence[CounterRow]:
    if table.size:
        return [[member[: -1 - IDENTITY_BYTES].decode() for member in reversed(members)] for members in found]
    return list(zip(*[iter(found)] * len(table.events), strict=True))


def _for_lua(value: Any) -> bytes:
    return bytes(msgpack.packb(value, use_bin_type=False))  # Redis's decoder knows no `bin`.
