"""A live table in Redis.

A key's value is its latest record from each partition that has one, the winner first. Offsets order the records of one
partition. Among partitions the latest timestamp wins, and a delete wins a tie. So the result does not depend on the
order in which the partitions are read.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from rankstream.features.columns.keys import Key
from rankstream.features.graph.tables import LiveTable
from rankstream.features.runtime.versions import version_of
from rankstream.models.packages.table_file import type_name
from rankstream.ranking.counters.rows import hashed
from rankstream.ranking.formats.rows import Cells, as_row
from rankstream.stream.live.views import Progress, View, read_position
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.telemetry.live import Declaration, TableFacts

_UNKNOWN_VALUE = (
    "the connector left out the unchanged value of {column!r}, and no earlier record has it; run ALTER TABLE ... "
    "REPLICA IDENTITY FULL in the database, and have the row sent again"
)


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False, omit_defaults=True):
    """The latest record of a key in one partition."""

    partition: int
    time_ms: int
    cells: list[Any] | None
    """The last known row, with its version first, or `None` if there is none."""
    rejection: str | None = None
    """The reason that the record could not be applied, which makes the row stale."""
    key: str | None = None
    """The key of a row that has a vector, for an index that reads the whole table."""

    @property
    def is_delete(self) -> bool:
        """Whether the record deletes its key."""
        return self.cells is None and self.rejection is None


class Change(NamedTuple):
    """A record in a table's types."""

    key: Key | None
    """The key, or `None` if that cannot be read."""
    field: bytes
    partition: int
    offset: int
    time_ms: int
    cells: Cells | None
    rejection: str | None


class Census(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The number of keys of each kind that a shard has."""

    rows: int = 0
    deletes: int = 0
    rejected: int = 0
    scattered: int = 0


class TableProgress(Progress, frozen=True, omit_defaults=True):
    """The progress of a table's shard, with what it holds."""

    census: Census = Census()
    has_had_key: bool = False
    """Whether it has had a record whose key could be read."""
    last_rejection: str = ""


class Announcement(msgspec.Struct, frozen=True, array_like=True):
    """One write to a shard, as it is published to the processes that cache rows."""

    view: str
    shard: int
    generation: int
    offsets_before: tuple[int, ...]
    offsets: tuple[int, ...]
    winners: list[tuple[str | tuple[str, ...], Entry]]


encode_entries = msgspec.msgpack.Encoder().encode
decode_entries = msgspec.msgpack.Decoder(list[Entry]).decode


def row_field(key: Key | bytes | None) -> bytes:
    """The field of a key, or of the bytes of one that cannot be read. It is a hash, since a delete is remembered."""
    return hashed(key).encode()


def with_change(entries: Sequence[Entry], change: Change, columns: Sequence[str]) -> list[Entry]:
    """A key's entries after one more record. `columns` are the names of its cells."""
    entry = _entry_of(change, entries, columns)
    if isinstance(change.key, str) and bytes in map(type, entry.cells or ()):
        entry = msgspec.structs.replace(entry, key=change.key)
    others = [other for other in entries if other.partition != change.partition]
    return sorted([entry, *others], key=precedence, reverse=True) if others else [entry]


def precedence(entry: Entry) -> tuple[int, bool, int]:
    """What decides among a key's records from several partitions. The greatest wins."""
    return entry.time_ms, entry.is_delete, entry.partition


def _entry_of(change: Change, entries: Sequence[Entry], columns: Sequence[str]) -> Entry:
    if change.rejection:
        return Entry(change.partition, change.time_ms, entries[0].cells if entries else None, change.rejection)
    if change.cells is None:
        return Entry(change.partition, change.time_ms, None)
    entry = Entry(change.partition, change.time_ms, [version_of(change.partition, change.offset), *change.cells.values])
    return _with_unchanged(entry, change.cells.unchanged, entries, columns) if change.cells.unchanged else entry


def _with_unchanged(entry: Entry, positions: Sequence[int], entries: Sequence[Entry], columns: Sequence[str]) -> Entry:
    """Fill in the cells that a record leaves as they were. Only a row of its own partition surely came before it."""
    assert entry.cells
    before = entries[0] if entries else None
    if before and before.cells:
        for position in positions:
            entry.cells[1 + position] = before.cells[1 + position]
    is_known = before and before.cells and before.partition == entry.partition and not before.rejection
    return entry if is_known else replace(entry, rejection=_UNKNOWN_VALUE.format(column=columns[positions[0]]))


def kinds_of(entries: Sequence[Entry]) -> tuple[bool, bool, bool, bool]:
    """Whether a key counts under each field of `Census`."""
    if not entries:
        return False, False, False, False
    winner = entries[0]
    is_scattered = len(entries) > 1 and not all(entry.is_delete for entry in entries[1:])
    return winner.cells is not None, winner.is_delete and not is_scattered, winner.rejection is not None, is_scattered


def table_facts(shards: Sequence[TableProgress]) -> TableFacts:
    """What a table holds. A topic whose every key is unreadable does not count as loaded."""
    rejected_keys = sum(shard.census.rejected for shard in shards)
    has_had_record = any(any(shard.offsets) for shard in shards)
    return TableFacts(
        rows=sum(shard.census.rows for shard in shards),
        is_loaded=any(shard.has_had_key for shard in shards) or (has_had_record and not rejected_keys),
        rejected_keys=rejected_keys,
        last_rejection=max((shard.last_rejection for shard in shards), key=len),
        scattered_keys=sum(shard.census.scattered for shard in shards),
    )


def table_view(store: RedisStore, table: LiveTable, fields: tuple[tuple[str, ...], ...] = ()) -> View:
    """The view of a live table. `fields` are the shared fields that each part of its key is looked up with."""
    columns = {name: type_name(kind) for name, kind in table.columns.items()}
    return View(store, Declaration(table.id, table.name, "table", table.key or (), columns, fields))


def stored_row(view: View, key: Key) -> dict[str, Any] | None:
    """One row of a live table. It raises `Stale` unless the view is current."""
    confirmation = view.confirmation()
    ((progress, value),) = view.store.run(view.read_of([row_field(key)]).commands)
    is_current = confirmation is not None and confirmation.current_for_s > 0
    if not (confirmation and is_current and read_position(progress).reaches(confirmation.watermark)):
        raise view.unknown_error()
    cells = decode_entries(value)[0].cells if value else None
    return as_row(sorted(view.declaration.columns), cells[1:]) if cells else None
