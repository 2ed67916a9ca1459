"""Views: the copies in Redis of live tables and counters, which Kafka can rebuild.

    PREFIX:live:ID:SHARD       hash: some of the rows, and under the empty field the shard's progress
    PREFIX:live:ID:watermark   how far every shard was last confirmed to have come, and for how long that is current
    PREFIX:live:ID:writer      the worker that writes the view, as a lease
    PREFIX:notes:live          hash: the declaration of each view

Redis loses or rewinds a hash as a whole, so a shard's progress always tells what its rows hold. A reader gets both in
one command, and refuses a shard that is below the watermark.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import msgpack
import msgspec
import numpy as np

from rankstream.features.columns.layouts import concatenated, object_array
from rankstream.features.columns.types import Array, Index
from rankstream.features.errors import Stale, Unavailable
from rankstream.ranking.clock import unix_ms
from rankstream.stream.stores.package_store import read_notes
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.stores.redis_client import FIELDS_A_COMMAND, Command, in_commands, put_command
from rankstream.stream.telemetry.live import Declaration

SHARDS = 16
PROGRESS = b""
LEASE_S = 3.0
_NOTES = "live"
_WATERMARK_LIFE_S = 20 * 365 * 86_400
"""A watermark's time to live is this and the time for which it is current, so readers need only Redis's clock."""

_WRITE = """
local key, expected, progress, channel, message = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local clears, deletions, upserts = unpack(cmsgpack.unpack(ARGV[5]))
if (redis.call('HGET', key, '') or '') ~= expected then return 0 end
if clears then redis.call('UNLINK', key) end
for _, fields in ipairs(deletions) do redis.call('HDEL', key, unpack(fields)) end
redis.call('HSET', key, '', progress)
for _, pairs in ipairs(upserts) do redis.call('HSET', key, unpack(pairs)) end
if message ~= '' then redis.call('PUBLISH', channel, message) end
return 1
"""
"""A full Redis refuses only a script's first write, so it makes all of these or none, and it can always delete."""

_CLAIM = """
local key, name, lease_ms, weak_mark = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local holder = redis.call('GET', key)
local can_take_over = holder and holder:sub(1, 1) == weak_mark and name:sub(1, 1) ~= weak_mark
if holder and holder ~= name and not can_take_over then return 0 end
redis.call('DEL', key)
redis.call('SET', key, name, 'PX', lease_ms)
return 1
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"
WEAK_MARK = "~"
"""The start of the name of a writer that gives way to any other, as a server with no Kafka does."""


GapCause = Literal["lost", "expired", "unmerged", "unrecorded"]
"""Why a counter lacks events.

They were `lost` on their way, they have `expired` from the events topic, they are in a backfill that is `unmerged`, or
workers left their keys `unrecorded`.
"""


class Gap(msgspec.Struct, frozen=True):
    """A period in which a counter lacks events."""

    cause: GapCause
    start_ms: int
    end_ms: int


class Position(msgspec.Struct, frozen=True, omit_defaults=True):
    """How much a shard holds, as far as its readers need to know."""

    generation: int = 0
    """A number that changes when offsets start over. It is 0 for a shard that is absent, or half restored."""
    offsets: tuple[int, ...] = ()
    """The next offset of each partition."""
    forgotten: int = 0
    """The next offset of the topic of forgotten users."""
    backfills: dict[str, int] = {}
    """The time of training of the latest backfill that it has from each algorithm."""
    gaps: tuple[Gap, ...] = ()

    def has_read(self, offsets: Sequence[int]) -> bool:
        """Whether it holds all that comes before these offsets."""
        return covers(self.offsets, offsets)

    def has_backfills(self, backfills: Mapping[str, int]) -> bool:
        """Whether it has these backfills, or later ones."""
        return all(self.backfills.get(algorithm, 0) >= time_ms for algorithm, time_ms in backfills.items())

    def is_at(self, other: "Position") -> bool:
        """Whether it holds just as much."""
        return self.reaches(other) and other.reaches(self)

    def reaches(self, other: "Position") -> bool:
        """Whether it holds at least as much."""
        is_comparable = self.generation == other.generation != 0
        is_kept_up = self.forgotten >= other.forgotten and self.has_backfills(other.backfills)
        return is_comparable and is_kept_up and self.has_read(other.offsets)


class Watermark(Position, frozen=True, omit_defaults=True):
    """The position that every shard of a view was confirmed to have."""

    max_staleness_s: float = 0
    is_loaded: bool = True
    """Whether a table's topic has ever had a record."""


class LastRecord(msgspec.Struct, frozen=True, array_like=True):
    """The last record that was read from a partition, by which a reader can tell that the topic is still the same."""

    offset: int
    checksum: int
    time_ms: int = 0


class Progress(Position, frozen=True, omit_defaults=True):
    """All that a shard's writer needs in order to go on."""

    topic_id: str = ""
    last_records: dict[int, LastRecord] = {}
    current_ms: int = 0
    """A time at which the shard had the whole topic. It is 0 until it first has."""
    swept_ms: int = 0
    """The last time at which its old rows were deleted."""


P = TypeVar("P", bound=Progress)
_decode_position = msgspec.msgpack.Decoder(Position).decode
_decode_watermark = msgspec.msgpack.Decoder(Watermark).decode


def covers(offsets: Sequence[int], others: Sequence[int]) -> bool:
    """Whether each partition's offset is at least the other's. A partition that is not listed is at 0."""
    return offsets == others or all(own >= other for own, other in zip_longest(offsets, others, fillvalue=0))


def furthest(*offsets: Sequence[int]) -> tuple[int, ...]:
    """The greatest offset of each partition."""
    return tuple(map(max, zip_longest(*offsets, fillvalue=0)))


def earliest(*offsets: Sequence[int]) -> tuple[int, ...]:
    """The least offset of each partition."""
    return tuple(map(min, zip_longest(*offsets, fillvalue=0)))


def new_generation(shards: Iterable[Position]) -> int:
    """A generation that is later than those of these shards, and than any that Redis has lost."""
    return max(unix_ms(), *(shard.generation + 1 for shard in shards))


def read_position(content: bytes | None) -> Position:
    """The position in a shard's progress, which is none at all if Redis lacks the shard."""
    return _decode_position(content) if content else Position()


def shard_of(field: bytes) -> int:
    """The shard that holds a row."""
    return zlib.crc32(field) % SHARDS


def shards_of(fields: Sequence[bytes]) -> Array:
    """The shard that holds each row."""
    return np.fromiter(map(shard_of, fields), np.uint8, len(fields))


class Confirmation(NamedTuple):
    """A view's watermark, as Redis has it."""

    watermark: Watermark
    current_for_s: float
    """The time until the view is stale, which is negative once it is."""

    @staticmethod
    def of(left_ms: int, content: bytes | None) -> "Confirmation | None":
        """The confirmation in the replies to `View.watermark_commands`, if there is one."""
        if not content or left_ms < 0:
            return None
        return Confirmation(_decode_watermark(content), left_ms / 1000 - _WATERMARK_LIFE_S)


class RowsRead(NamedTuple):
    """The commands that read some rows of a view. The reply to each has its shard's progress, and then its rows."""

    commands: list[Command]
    shards: list[int]
    """The shard of each command."""
    order: Index
    """The position among the wanted rows of each row in the replies."""

    def values(self, replies: Iterable[list[Any]]) -> Array:
        """The stored value of each wanted row, or `None`."""
        values = np.empty(len(self.order), object)
        values[self.order] = object_array(concatenated([reply[1:] for reply in replies]))
        return values


class View:
    """The keys of one live table or counter."""

    def __init__(self, store: RedisStore, declaration: Declaration) -> None:
        self.store, self.declaration, self.id = store, declaration, declaration.id
        self.keys = [store.key("live", self.id, str(shard)) for shard in range(SHARDS)]
        self.channel = store.key("live", self.id, "changes")
        self.leaders_key = store.key("live", self.id, "leaders")
        self._watermark_key = store.key("live", self.id, "watermark")
        self._lease_key = store.key("live", self.id, "writer")

    def __str__(self) -> str:
        return f"{'live table' if self.declaration.kind == 'table' else 'counter'} {self.declaration.name!r}"

    def read_of(self, fields: Sequence[bytes]) -> RowsRead:
        """The read of the rows that have these fields."""
        return self.read_in_shards(object_array(fields), shards_of(fields))

    def read_in_shards(self, fields: Array, shards: Array) -> RowsRead:
        """The same, where the shard of each field is known."""
        order = shards.argsort(kind="stable")
        in_order, read, start = fields.take(order).tolist(), RowsRead([], [], order), 0
        for shard, shard_end in enumerate(np.bincount(shards).cumsum().tolist()):
            while start < shard_end:
                end = min(shard_end, start + FIELDS_A_COMMAND)
                read.shards.append(shard)
                read.commands.append(("HMGET", self.keys[shard], PROGRESS, *in_order[start:end]))
                start = end
        return read

    def rows(self, shard: int) -> Iterator[tuple[bytes, bytes]]:
        """The fields and values of a shard, read a few at a time."""
        return scan(self.store, self.keys[shard])

    def watermark_commands(self) -> list[Command]:
        """The commands whose replies `Confirmation.of` takes. In this order, no watermark gets a later one's time."""
        return [("PTTL", self._watermark_key), ("GET", self._watermark_key)]

    def confirmation(self) -> Confirmation | None:
        """The watermark, if Redis has one."""
        return Confirmation.of(*self.store.run(self.watermark_commands()))

    def publish_watermark(self, watermark: Watermark, current_for_s: float) -> None:
        """Tell readers that a shard that reaches this watermark is current for so much longer, and then stale."""
        content = msgspec.msgpack.encode(watermark)
        self.store.run([put_command(self._watermark_key, content, _WATERMARK_LIFE_S + current_for_s)])

    def claim(self, writer: str) -> bool:
        """Take or renew the lease on writing the view, and say whether this writer has it. It only saves work."""
        (is_held,) = self.store.run([("EVAL", _CLAIM, 1, self._lease_key, writer, round(LEASE_S * 1000), WEAK_MARK)])
        return bool(is_held)

    def release(self, writer: str) -> None:
        """Give up the lease, if this writer has it."""
        self.store.run([("EVAL", _RELEASE, 1, self._lease_key, writer)])

    def declare(self) -> None:
        """Record that a worker keeps this view."""
        renewed = msgspec.structs.replace(self.declaration, renewed_ms=unix_ms())
        self.store.write_note(_NOTES, self.id, msgspec.msgpack.encode(renewed))

    def delete(self) -> None:
        """Remove it from Redis."""
        self.store.run([("UNLINK", key) for key in (self._watermark_key, self.leaders_key, *self.keys)])
        self.store.write_note(_NOTES, self.id, None)

    def why_stale(self, watermark: Watermark) -> str:
        """The message for a view whose watermark is too old."""
        return f"{self} is stale: no worker has confirmed it for {watermark.max_staleness_s:g} s"

    def unknown_error(self) -> Stale:
        """The error for a view that has no watermark, or a shard that is below it."""
        return Stale(f"{self.store} does not have all of {self} until a worker has built it; see `rankstream status`")


def scan(store: RedisStore, key: str) -> Iterator[tuple[bytes, bytes]]:
    """The fields and values of a hash, without its progress."""
    with store.reaching():
        yield from (row for row in store.client.hscan_iter(key, count=FIELDS_A_COMMAND) if row[0] != PROGRESS)


def declared_views(store: RedisStore) -> list[View]:
    """The views that workers have kept, the one that was renewed last first."""
    declarations = read_notes(store.notes(_NOTES), Declaration)
    return [View(store, declared) for declared in sorted(declarations, key=lambda declared: -declared.renewed_ms)]


class Conflict(Unavailable):
    """A shard is not as its writer left it: Redis has lost it, or another writer has changed it."""


class ShardWrite(NamedTuple, Generic[P]):
    """One change to a shard, which Redis makes whole or not at all."""

    progress: P
    upserts: Mapping[bytes, bytes] = {}
    deletions: Sequence[bytes] = ()
    clears: bool = False
    """Whether all its rows are deleted first."""
    message: bytes = b""
    """What is published on the view's channel."""


class Shards(Generic[P]):
    """The shards of a view, as one writer last saw them. A write takes effect only on a shard that is still so."""

    def __init__(self, view: View, progress_type: type[P]) -> None:
        self.view, self._progress_type = view, progress_type
        self.reload()

    def reload(self) -> None:
        """Read each shard's progress again."""
        stored = self.view.store.run([("HGET", key, PROGRESS) for key in self.view.keys])
        self._stored = [content or b"" for content in stored]
        self.progress = [msgspec.msgpack.decode(content or b"\x80", type=self._progress_type) for content in stored]

    @property
    def generation(self) -> int:
        """The latest generation that a shard has."""
        return max(progress.generation for progress in self.progress)

    @property
    def offsets(self) -> tuple[int, ...]:
        """The offsets that every shard has reached."""
        generation = self.generation
        return earliest(*(shard.offsets if shard.generation == generation else () for shard in self.progress))

    def read(self, fields: Sequence[bytes]) -> dict[bytes, bytes | None]:
        """The values of some rows."""
        read = self.view.read_of(fields)
        values = read.values(self.view.store.run(read.commands))
        return dict(zip(fields, values.tolist(), strict=True))

    def try_write(self, writes: Mapping[int, ShardWrite[P]]) -> list[int]:
        """Make some writes, and return the shards that refused theirs."""
        contents = {shard: msgspec.msgpack.encode(write.progress) for shard, write in writes.items()}
        replies = self.view.store.run([self._command(shard, writes[shard], contents[shard]) for shard in writes])
        for shard, is_written in zip(writes, replies, strict=True):
            if is_written:
                self._stored[shard], self.progress[shard] = contents[shard], writes[shard].progress
        return [shard for shard, is_written in zip(writes, replies, strict=True) if not is_written]

    def write(self, writes: Mapping[int, ShardWrite[P]]) -> None:
        """Make some writes. It raises `Conflict` if a shard refuses."""
        if self.try_write(writes):
            raise Conflict(f"{self.view} was changed in {self.view.store} while it was written")

    def _command(self, shard: int, write: ShardWrite[P], progress: bytes) -> Command:
        upserts = in_commands(list(chain.from_iterable(write.upserts.items())))
        changes = (write.clears, in_commands(write.deletions), upserts)
        packed: Any = msgpack.packb(changes, use_bin_type=False)  # Redis's decoder knows no `bin`.
        view = self.view
        return "EVAL", _WRITE, 1, view.keys[shard], self._stored[shard], progress, view.channel, write.message, packed


def never_loaded(table: str) -> str:
    """The message for a table that had rows in training, and whose topic has never had a record."""
    return (
        f"live table {table!r} had rows in training, and its topic has never had one; run `rankstream table load "
        f"{table} FILE`, with a file that has no rows if it is meant to be empty"
    )
