"""The live data that earlier releases left in Redis and in packages.

    0.2.0   PREFIX:view:ID:SHARD      hash: rows, and under the empty field an array that starts with the topic's id and
                                      the offsets. A counter's rows have today's form
            PREFIX:view:ID:floor      exists while a worker of that release keeps the view
            PREFIX:notes:views        hash: the declaration of each view
    0.1.0   PREFIX:count:COLUMN:KEY   sorted set: each event, scored by its time
            PREFIX:counted:USER       sorted set: the keys above that one user is part of
            PREFIX:counting           exists as long as any of those does

A counter takes over its rows. A table is built again from its topic, since that release misread some records.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgpack

from rankstream.features.counting import Occurrence, Tally, entries_by_code
from rankstream.features.graph.counters import CounterTable
from rankstream.models.packages.manifest import Coverage, Manifest, backfill_member
from rankstream.ranking.counters.rows import Rows, hashed
from rankstream.ranking.messages.feedback import IDENTITY_BYTES
from rankstream.stream.live.counter_view import CounterProgress
from rankstream.stream.live.views import PROGRESS, SHARDS, View, scan, shard_of
from rankstream.stream.stores.package_store import read_notes
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.telemetry.live import Declaration

_NOTES = "views"


def coverage_of(manifest: Manifest, table: CounterTable) -> Coverage | None:
    """What a package's backfill of a counter covers. A package of 0.2.0 does not say, so it fills no gap."""
    if table.id in manifest.backfills or backfill_member(table.id) not in manifest.members:
        return manifest.backfills.get(table.id)
    trained_ms = manifest.trained or manifest.created
    return Coverage(since_ms=trained_ms, until_ms=trained_ms, examples_until_ms=0)


class FormerShard(NamedTuple):
    """A counter's shard of 0.2.0."""

    progress: CounterProgress
    rows: list[tuple[bytes, bytes]]


def former_shard(view: View, shard: int) -> FormerShard | None:
    """A counter's shard of 0.2.0, if Redis has it. One command reads it, since old workers may still write to it."""
    (fields,) = view.store.run([("HGETALL", view.store.key("view", view.id, str(shard)))])
    if PROGRESS not in fields:
        return None
    topic_id, offsets, _, _, _, created_ms, updated_ms, *_ = msgpack.unpackb(fields.pop(PROGRESS))
    progress = CounterProgress(topic_id=topic_id, offsets=tuple(offsets), current_ms=updated_ms, deployed_ms=created_ms)
    return FormerShard(progress, list(fields.items()))


def former_declarations(store: RedisStore) -> list[Declaration]:
    """The views that workers of 0.2.0 have kept."""
    return read_notes(store.notes(_NOTES), Declaration)


def delete_former_view(store: RedisStore, view_id: str) -> None:
    """Delete a view of 0.2.0, unless a worker of that release still keeps it."""
    if not store.run([("EXISTS", store.key("view", view_id, "floor"))])[0]:
        store.run([("UNLINK", store.key("view", view_id, str(shard))) for shard in range(SHARDS)])
        store.write_note(_NOTES, view_id, None)


def delete_former_rows(store: RedisStore, table: str, keys: Iterable[Sequence[str]]) -> None:
    """Delete the rows of some keys, each given as its parts, from a table of 0.2.0."""
    fields = [msgpack.packb(parts[0] if len(parts) == 1 else list(parts)) for parts in keys]
    for declaration in former_declarations(store):
        if (declaration.kind, declaration.name) == ("table", table):
            store.run([("HDEL", store.key("view", declaration.id, str(shard_of(field))), field) for field in fields])


def delete_former_counts(store: RedisStore, user: str) -> int:
    """Delete the counters' rows that name a user's hash, and return how many there were."""
    counters = [declaration.id for declaration in former_declarations(store) if declaration.kind == "counter"]
    keys = [store.key("view", view_id, str(shard)) for view_id in counters for shard in range(SHARDS)]
    count = sum(
        store.run([("HDEL", key, field) for key in keys for field, row in scan(store, key) if user.encode() in row])
    )
    index = store.key("counted", user)
    (first_release_keys,) = store.run([("ZRANGE", index, 0, -1)])
    deleted = store.run([("UNLINK", key) for key in (*first_release_keys, index)])
    return int(max(count, sum(deleted[:-1])))


FIRST_RELEASE = " 0.1.0"
"""The name under which a counter notes that it has the rows of that release, as it would an algorithm's backfill."""


def has_first_release_rows(view: View, table: CounterTable) -> bool:
    """Whether Redis may have a counter's events in the keys of 0.1.0, which expire by themselves."""
    return bool(table.window_ms and view.store.run([("EXISTS", view.store.key("counting"))])[0])


def first_release_rows(view: View, table: CounterTable) -> Rows:
    """A counter's rows in the keys of 0.1.0."""
    store = view.store
    users: dict[bytes, set[bytes]] = defaultdict(set)
    keys_by_field: dict[bytes, dict[str, bytes]] = defaultdict(dict)
    with store.reaching():
        for index in store.client.scan_iter(store.key("counted", "*"), 1_000):
            for key in store.client.zrange(index, 0, -1):
                users[key].add(index.rpartition(b":")[2])
        for event in table.events:
            column = hashed((table.key, event, table.window_ms, table.size))
            for key in store.client.scan_iter(store.key("count", column, "*"), 1_000):
                keys_by_field[key.rpartition(b":")[2]][event] = key
        for field, keys in keys_by_field.items():
            owners = b"".join(sorted({user for key in keys.values() for user in users[key]})).decode()
            tally = Tally(table)
            for occurrence in _first_release_events(store, keys, bool(table.size)):
                tally.add(occurrence, [field.decode()])
            for _, entries in entries_by_code(table, tally.increments()):
                yield field, [owners, 0, *entries]


def _first_release_events(store: RedisStore, keys: Mapping[str, bytes], has_actions: bool) -> Iterator[Occurrence]:
    for event, key in keys.items():
        for member, time_ms in dict(store.client.zscan_iter(key, count=1_000)).items():
            action = member[: -1 - IDENTITY_BYTES].decode() if has_actions else ""
            yield Occurrence(event, [action], int(time_ms))
