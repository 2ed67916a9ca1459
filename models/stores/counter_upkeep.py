"""The work on a counter's rows that no event causes: backfills, expiry and forgetting."""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import msgpack
import msgspec

from rankstream.features.graph.counters import CounterTable
from rankstream.models.clock import unix_ms
from rankstream.models.errors import PackageError
from rankstream.models.stores.counters import CounterView, hashed, is_forgotten, row_of
from rankstream.models.stores.package_store import read_notes
from rankstream.models.stores.redis import RedisStore
from rankstream.models.stores.views import SHARDS, Progress, View, shard_of
from rankstream.models.wire.feedback import IDENTITY_BYTES

Rows = Iterable[tuple[bytes, Sequence[Any]]]
"""Rows of a counter, each after its field."""
RELEASED = 1
"""The time that stands for the backfill from the keys of release 0.1.0, which comes before any package's."""
_ROWS_A_COMMAND = 100
_FORGOTTEN = "forgotten"

_MARK = """
local stored, created, now = redis.call('HGET', KEYS[1], ''), tonumber(ARGV[1]), tonumber(ARGV[2])
local progress = stored and cmsgpack.unpack(stored) or {'', {}, 0, 0, 0, now, now}
if stored and progress[6] ~= created or not stored and created > 0 then return 0 end
for at = 3, 5 do progress[at] = math.max(progress[at], tonumber(ARGV[at])) end
redis.call('HDEL', KEYS[1], '')  -- So that a full Redis lets the next write pass.
redis.call('HSET', KEYS[1], '', cmsgpack.pack(progress))
if not stored then redis.call('PEXPIRE', KEYS[1], ARGV[6]) end
return progress[6]
"""
_DELETE_UNCHANGED = "if redis.call('HGET', KEYS[1], ARGV[1]) == ARGV[2] then redis.call('HDEL', KEYS[1], ARGV[1]) end"


class _Backfill(CounterView):
    def combined(self, changes: Any) -> Any:
        return changes


def mark(
    view: CounterView, shard: int, seen: Progress, *, forgotten: int = 0, backfilled: int = 0, swept: int = 0
) -> int:
    """Raise a shard's progress, and return when it was created. That is 0 if Redis has lost it since it was `seen`."""
    arguments = (seen.created, unix_ms(), forgotten, backfilled, swept, 2 * view.table.life_ms + 86_400_000)
    return int(view.store.run([("EVAL", _MARK, 1, view.keys[shard], *arguments)])[0])


def backfill(
    view: CounterView, shards: Mapping[int, Progress], rows: Rows, time_ms: int, forgotten: Mapping[str, int]
) -> None:
    """Raise the counts of some shards to those of these rows. They must have read the topic to a recent end.

    A bucket gets the greater count and not the sum, since the rows and the topic may hold the same events.
    """
    writer, by_shard = _Backfill(view.store, view.table), defaultdict[int, list[Any]](list)
    oldest_ms = unix_ms() - view.table.life_ms
    for field, row in rows:
        if row[-view.width] >= oldest_ms and not is_forgotten(row[0], row[1], forgotten):
            by_shard[shard_of(field)].append((field, row))
    for shard, seen in shards.items():
        created, left = mark(view, shard, seen), iter(by_shard[shard])
        while created and (some := list(islice(left, _ROWS_A_COMMAND))):
            view.store.run([writer.command(shard, "", -1, range(0), some, created)])
        if created:
            mark(view, shard, msgspec.structs.replace(seen, created=created), backfilled=time_ms)


def sweep(view: View, shard: int, forgotten: Mapping[str, int], width: int = 0, oldest_ms: int = 0) -> int:
    """Delete the rows of forgotten users, and return how many there were. Rows with only older entries go too."""
    count, commands = 0, list[tuple[Any, ...]]()
    for field, value in view.rows(shard):
        row = msgspec.msgpack.decode(value)
        if forgotten and is_forgotten(row[0], row[1], forgotten):
            commands.append(("HDEL", view.keys[shard], field))
            count += 1
        elif width and row[-width] < oldest_ms:
            commands.append(("EVAL", _DELETE_UNCHANGED, 1, view.keys[shard], field, value))
        if len(commands) == _ROWS_A_COMMAND:
            view.store.run(commands)
            commands = []
    view.store.run(commands)
    return count


def key_names(views: Iterable[View], field: str) -> set[str]:
    """The names under which counters' keys hold a field: its own, and those of the parts that come from it."""
    counters = (view.declaration for view in views if view.declaration.kind == "counter")
    return {field, *(name for c in counters for name, fields in zip(c.key, c.fields, strict=False) if field in fields)}


def forget(store: RedisStore, views: Iterable[View], name: str, value: str) -> int:
    """Delete every row whose key has this value under this name, and return how many there were."""
    user = hashed((name, value))
    keyed = [view for view in views if view.declaration.kind == "counter" and name in view.declaration.key]
    count = sum(sweep(view, shard, {user: 2**62}) for view in keyed for shard in range(SHARDS))
    (released,) = store.run([("ZRANGE", index := store.key("counted", user), 0, -1)])
    deleted = sum(store.run([("UNLINK", key) for key in (*released, index)])[:-1])
    return max(count, int(deleted))


def note_forgotten(store: RedisStore, name: str, value: str) -> None:
    """Record in Redis that a user is forgotten, where there is no Kafka to hold that."""
    store.write_note(_FORGOTTEN, user := hashed((name, value)), msgspec.msgpack.encode((user, unix_ms())))


def noted_forgotten(store: RedisStore) -> dict[str, int]:
    """The time at which each of those users was forgotten, by their hash."""
    return dict(read_notes(store.notes(_FORGOTTEN), tuple[str, int]))


def read_backfill(content: bytes, table: CounterTable) -> Rows:
    """The rows in a package's member, which holds them end to end, each with its field."""
    width, kinds = 1 + len(table.columns), {str} if table.size else {int, float}
    try:
        for field, row in msgpack.Unpacker(io.BytesIO(content)):
            is_whole = len(row) > 2 and not (len(row) - 2) % width and type(row[0]) is str
            has_times = set(map(type, (row[1], *row[2::width]))) == {int}
            if not (
                is_whole and has_times and all(set(map(type, row[2 + at :: width])) <= kinds for at in range(1, width))
            ):
                raise ValueError("a row has other values than its counter's")
            yield str(field).encode(), row
    except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
        raise PackageError(f"the rows that it has for a counter are damaged: {error}") from None


def released_rows(view: CounterView) -> Rows:
    """A counter's rows in the keys of release 0.1.0, which expire by themselves.

    PREFIX:count:COLUMN:KEY   sorted set: each event, scored by its time
    PREFIX:counted:USER       sorted set: the keys above that one user is part of
    """
    store, table = view.store, view.table
    if not (table.window_ms and store.run([("EXISTS", store.key("counting"))])[0]):
        return
    users, events_of = defaultdict[bytes, set[bytes]](set), defaultdict[bytes, dict[str, bytes]](dict)
    with store.reaching():
        for index in store.client.scan_iter(store.key("counted", "*"), 1_000):
            for key in store.client.zrange(index, 0, -1):
                users[key].add(index.rpartition(b":")[2])
        for event in table.events:
            column = hashed((table.key, event, table.window_ms, table.size))
            for key in store.client.scan_iter(store.key("count", column, "*"), 1_000):
                events_of[key.rpartition(b":")[2]][event] = key
        for field, keys in events_of.items():
            owners = b"".join(sorted(set().union(*(users[key] for key in keys.values())))).decode()
            if events := list(_released_events(store, keys, bool(table.size))):
                yield field, row_of(table, owners, 0, events)


def _released_events(store: RedisStore, keys: Mapping[str, bytes], has_actions: bool) -> Iterator[tuple[int, str, str]]:
    for event, key in keys.items():
        for member, time_ms in dict(store.client.zscan_iter(key, count=1_000)).items():
            yield int(time_ms), event, member[: -1 - IDENTITY_BYTES].decode() if has_actions else ""
