"""Views: the copies in Redis of live tables and counters, which Kafka can always rebuild.

    PREFIX:view:ID:SHARD   hash: some of the rows, and under the empty field the shard's progress
    PREFIX:view:ID:floor   how far every shard is known to have come. It expires once that was too long ago
    PREFIX:notes:views     hash: the declaration of each view

Redis loses or rewinds a hash as a whole, so a shard's progress always tells what its rows hold. A reader gets both in
one command, and refuses a shard that is below the floor.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from operator import ge
from typing import Any, Literal

import msgpack
import msgspec
import numpy as np

from rankstream.features.columns.types import Index
from rankstream.models.clock import unix_ms
from rankstream.models.errors import Stale
from rankstream.models.stores.package_store import read_notes
from rankstream.models.stores.redis import RedisStore
from rankstream.models.stores.redis_client import Command, put_command

SHARDS = 16
PROGRESS = b""
_FIELDS_A_COMMAND = 250
"""Redis runs one command at a time, so a small one lets other workers' reads in between."""
_NOTES = "views"

SCRIPT_START = """
local key = KEYS[1]
local _, _, origin, partition, from, to, now, settings, changes = unpack(cmsgpack.unpack(ARGV[1]))
local stored = redis.call('HGET', key, '')
local progress = stored and cmsgpack.unpack(stored) or {origin, {}, 0, 0, 0, now, now}
local offsets = progress[2]
progress[8] = progress[8] or {'', 0}  -- The former topic, and when it ended. A worker may not know that yet.
if origin ~= '' and origin == progress[8][1] and now - progress[8][2] < 60000 then return -1 end
local function advance()
    if partition >= 0 then
        for at = #offsets + 1, partition + 1 do offsets[at] = 0 end
        if offsets[partition + 1] ~= from then return false end
        offsets[partition + 1] = to
    end
    progress[7] = now
    redis.call('HSET', key, '', cmsgpack.pack(progress))  -- The first write, so that a full Redis refuses all of them.
    return true
end
"""
"""The start of each view's script, which applies `changes` only if `advance()` finds the shard at the offset `from`."""


class Progress(msgspec.Struct, frozen=True, array_like=True):
    """How much a shard holds. As a floor, it is how much every shard must hold."""

    origin: str = ""
    """The id of the topic, which changes if that is made anew."""
    offsets: tuple[int, ...] = ()
    """The next offset of each partition."""
    forgotten: int = 0
    """The next offset of the topic of forgotten users."""
    backfilled: int = 0
    """The time of the latest backfill."""
    swept: int = 0
    created: int = 0
    updated: int = 0

    def offset(self, origin: str, partition: int) -> int:
        """The next offset of one partition of this topic."""
        return self.offsets[partition] if origin == self.origin and partition < len(self.offsets) else 0

    def has_read(self, origin: str, offsets: Sequence[int]) -> bool:
        """Whether it holds all that comes before these offsets of this topic, and nothing of another topic."""
        is_comparable = origin == self.origin or not (origin and self.origin)
        return is_comparable and all(map(ge, self.offsets, offsets)) and not any(offsets[len(self.offsets) :])

    def reaches(self, floor: "Progress") -> bool:
        """Whether it holds at least as much."""
        is_kept_up = self.forgotten >= floor.forgotten and self.backfilled >= floor.backfilled
        return is_kept_up and self.has_read(floor.origin, floor.offsets)


_progress = msgspec.msgpack.Decoder(Progress).decode


def read_progress(content: bytes | None) -> Progress:
    """A shard's progress, which is none at all if Redis lacks the shard."""
    return _progress(content) if content else Progress()


class Declaration(msgspec.Struct, frozen=True):
    """What commands need to know of a view, without its algorithm's code."""

    id: str
    name: str
    kind: Literal["table", "counter"]
    key: tuple[str, ...]
    """The name of each part of the key. A table's are its key columns, where it declares them."""
    columns: dict[str, str] = {}
    fields: tuple[tuple[str, ...], ...] = ()
    """The shared fields that each part of the key comes from."""
    renewed: int = 0


class View:
    """The shards of one live table or counter. A subclass has the `script` that writes to one."""

    script = ""

    def __init__(self, store: RedisStore, declaration: Declaration) -> None:
        self.store, self.declaration, self.id = store, declaration, declaration.id
        self.keys = [store.key("view", self.id, str(shard)) for shard in range(SHARDS)]
        self.floor_key = store.key("view", self.id, "floor")

    def __str__(self) -> str:
        return f"{'live table' if self.declaration.kind == 'table' else 'counter'} {self.declaration.name!r}"

    def progress(self) -> list[Progress]:
        """The progress of each shard."""
        return list(map(read_progress, self.store.run([("HGET", key, PROGRESS) for key in self.keys])))

    def write(
        self, origin: str, partition: int, spans: Mapping[int, range], changes: Mapping[int, Any]
    ) -> dict[int, int]:
        """Apply each shard's changes, if it is at the start of its span of offsets. It returns where the others are."""
        commands = [
            self.command(shard, origin, partition, span, changes.get(shard, ())) for shard, span in spans.items()
        ]
        return {shard: offset for shard, offset in zip(spans, self.store.run(commands), strict=True) if offset >= 0}

    def command(self, shard: int, origin: str, partition: int, span: range, changes: Any, *settings: Any) -> Command:
        """A call of the script."""
        content = (
            self.id,
            shard,
            origin,
            partition,
            span.start,
            span.stop,
            unix_ms(),
            (*self.settings, *settings),
            self.combined(changes),
        )
        # Redis's decoder knows no `bin`.
        return "EVAL", self.script, 1, self.keys[shard], msgpack.packb(content, use_bin_type=False)

    @property
    def settings(self) -> Sequence[Any]:
        """What the script needs to know of this view."""
        return ()

    def combined(self, changes: Any) -> Any:
        """One shard's changes in the form that the script takes, with one entry for each row."""
        return changes

    def reads(self, fields: Sequence[bytes]) -> tuple[Index, list[tuple[int, Command]]]:
        """The order in which some rows are read, and the commands, each after its shard.

        A reply starts with the shard's progress, and then has the next rows in that order.
        """
        shards = (np.fromiter(map(zlib.crc32, fields), np.int64, len(fields)) % SHARDS).astype(np.uint8)
        order, ends = shards.argsort(kind="stable"), np.bincount(shards, minlength=SHARDS).cumsum().tolist()
        ordered = list(map(fields.__getitem__, order.tolist()))
        return order, [
            (shard, ("HMGET", self.keys[shard], PROGRESS, *ordered[start : min(end, start + _FIELDS_A_COMMAND)]))
            for shard, (first, end) in enumerate(pairwise([0, *ends]))
            for start in range(first, end, _FIELDS_A_COMMAND)
        ]

    def rows(self, shard: int) -> Iterator[tuple[bytes, bytes]]:
        """The fields and values of a shard, read a few at a time."""
        with self.store.reaching():
            yield from (
                row for row in self.store.client.hscan_iter(self.keys[shard], count=_FIELDS_A_COMMAND) if row[0]
            )

    def size(self) -> int:
        """The number of rows."""
        return sum(max(0, count - 1) for count in self.store.run([("HLEN", key) for key in self.keys]))

    def vouch(self, floor: Progress, valid_s: float) -> None:
        """Tell readers that a shard that reaches this floor is current enough, for so much longer."""
        self.store.run([put_command(self.floor_key, msgspec.msgpack.encode(floor), valid_s)])

    def declare(self) -> None:
        """Record that a worker keeps this view."""
        renewed = msgspec.structs.replace(self.declaration, renewed=unix_ms())
        self.store.write_note(_NOTES, self.id, msgspec.msgpack.encode(renewed))

    def delete(self) -> None:
        """Remove it from Redis."""
        self.store.run([("UNLINK", key) for key in (self.floor_key, *self.keys)])
        self.store.write_note(_NOTES, self.id, None)

    def unvouched(self) -> Stale:
        """The error for a view that has no floor."""
        return Stale(f"no worker has found {self} current lately; see `rankstream status`")

    def rewound(self) -> Stale:
        """The error for a shard that is below the floor."""
        return Stale(f"{self.store} has lost part of {self}, which is being rebuilt")


def shard_of(field: bytes) -> int:
    """The shard that holds a row."""
    return zlib.crc32(field) % SHARDS


def declared_views(store: RedisStore) -> list[View]:
    """The views that workers have kept, the one that was renewed last first."""
    declarations = sorted(read_notes(store.notes(_NOTES), Declaration), key=lambda declared: -declared.renewed)
    return [View(store, declaration) for declaration in declarations]
