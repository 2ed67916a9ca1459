"""A counter in Redis. `ranking/counters/rows.py` has the form of its rows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

import msgspec
from msgspec.structs import replace

from rankstream.features.graph.counters import CounterTable
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.rows import Forgotten, Row, RowLayout, Rows, decode_row, encode_row
from rankstream.stream.live.views import SHARDS, Conflict, Gap, Progress, Shards, ShardWrite, View, shard_of
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.telemetry.live import CounterFacts, Declaration

_ATTEMPTS = 20
_FADED_HALF_LIVES = 5

_CAUSES = {
    "unmerged": "the package that has them could not be read",
    "unrecorded": "workers with other code did not record what it needs",
}


class CounterProgress(Progress, frozen=True, omit_defaults=True):
    """The progress of a counter's shard. The first shard's also has the facts of the whole counter."""

    deployed_ms: int = 0
    """The time at which the counter was first deployed. What it lacks from before that is no gap."""
    backfilled_until_ms: int = 0
    """Records that arrived by this time are in a backfill, though they may yet come on the topic."""
    direct_writes: dict[str, int] = msgspec.field(default_factory=dict)
    """The time of the last write of each server that has no Kafka, so that trying it again is harmless."""
    outcomes: dict[str, int] = msgspec.field(default_factory=dict)
    uncounted: int = 0
    uncounted_ms: int = 0
    """The arrival of the latest event that could not be counted."""
    unreported_ms: int = 0
    """The last time at which a worker ran that reports no responses."""


Advance = Callable[[int, CounterProgress], CounterProgress | None]
"""A function that gives a shard's progress after a write, or `None` if the shard has had that write."""


@dataclass(eq=False)
class Counter:
    """One counter, as one worker knows it."""

    table: CounterTable
    view: View
    algorithms: Collection[str]
    """The names of the worker's algorithms that declare it."""
    deployed_ms: int = 0
    checkpoint_error: str | None = None

    @cached_property
    def layout(self) -> RowLayout:
        """The operations on its rows."""
        return RowLayout(self.table)

    def facts(self, shards: Sequence[CounterProgress]) -> CounterFacts:
        """What the counter has counted, and what it lacks."""
        first, gaps = shards[0], [gap for shard in shards for gap in shard.gaps]
        uncounted = first.uncounted if first.uncounted_ms > unix_ms() - memory_ms(self.table) else 0
        return CounterFacts(first.outcomes, uncounted, why_incomplete(self.table, gaps), self.checkpoint_error)


def counter_view(store: RedisStore, table: CounterTable) -> View:
    """The view of a counter."""
    return View(store, Declaration(table.id, table.name, "counter", table.key, fields=table.shared_fields))


def memory_ms(table: CounterTable) -> int:
    """How long a missed event matters to a counter."""
    return table.window_ms or _FADED_HALF_LIVES * table.half_life_ms


def with_gap(progress: CounterProgress, gap: Gap) -> CounterProgress:
    """A progress with one more gap. Those of one cause become one."""
    alike = [gap, *(other for other in progress.gaps if other.cause == gap.cause)]
    whole = Gap(gap.cause, min(other.start_ms for other in alike), max(other.end_ms for other in alike))
    return replace(progress, gaps=(*(other for other in progress.gaps if other.cause != gap.cause), whole))


def why_incomplete(table: CounterTable, gaps: Iterable[Gap]) -> str | None:
    """The message for a counter that has a gap that still matters, if it has one."""
    latest = max(gaps, key=lambda gap: gap.end_ms, default=None)
    if latest is None or latest.end_ms < unix_ms() - memory_ms(table):
        return None
    until = datetime.fromtimestamp(latest.end_ms / 1000, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    cause = _CAUSES.get(latest.cause, "they were lost")
    return (
        f"counter {table.name!r} is stale: it lacks events from before {until}, since {cause}; publish a package that "
        f"was trained on a log that has them, or run `rankstream counter accept {table.name}`"
    )


class CounterShards:
    """The changes that a writer makes to one counter's shards."""

    def __init__(self, counter: Counter, shards: Shards[CounterProgress], forgotten: Forgotten) -> None:
        self.counter, self.table, self.shards, self.forgotten = counter, counter.table, shards, forgotten

    @property
    def progress(self) -> Sequence[CounterProgress]:
        """The progress of each shard."""
        return self.shards.progress

    def add(self, rows: Rows, advance: Advance, also: Iterable[int] = ()) -> None:
        """Add the events of some rows. Their shards advance, and so do those that `also` names."""
        self._combine(rows, self.counter.layout.added, advance, also)

    def raise_to(self, rows: Rows) -> None:
        """Give each bucket at least its count in some rows. That is right where both may hold the same events."""
        self._combine(rows, self.counter.layout.greater, lambda shard, progress: progress, ())

    def change_progress(self, change: Callable[[CounterProgress], CounterProgress]) -> None:
        """Change the progress of each shard for which that makes a difference."""
        changed = [shard for shard, progress in enumerate(self.progress) if change(progress) != progress]
        self._update(dict.fromkeys(changed, ()), lambda field, row: row, lambda shard, progress: change(progress))

    def delete_unwanted(self, shard: int, fields: Sequence[bytes], advance: Advance) -> None:
        """Delete those of these rows that are still not wanted."""
        self._update({shard: fields}, lambda field, row: row if row and self.is_wanted(row) else None, advance)

    def is_wanted(self, row: Row) -> bool:
        """Whether a row has an event that can still count, and is of no forgotten user."""
        is_recent = self.counter.layout.latest_ms(row) >= unix_ms() - self.table.life_ms
        return is_recent and not self.forgotten.covers(row)

    def _combine(self, rows: Rows, combine: Callable[[Row, Row], Row], advance: Advance, also: Iterable[int]) -> None:
        new_rows, trimmed, now_ms = dict(rows), self.counter.layout.trimmed, unix_ms()
        fields: dict[int, list[bytes]] = defaultdict(list, {shard: [] for shard in also})
        for field in new_rows:
            fields[shard_of(field)].append(field)

        def combined(field: bytes, row: Row | None) -> Row:
            if row is None or self.forgotten.covers(row):
                return trimmed(new_rows[field], now_ms)
            return trimmed(combine(row, new_rows[field]), now_ms)

        self._update(fields, combined, advance)

    def _update(
        self,
        fields: Mapping[int, Sequence[bytes]],
        new_row: Callable[[bytes, Row | None], Row | None],
        advance: Advance,
    ) -> None:
        """Read, change and write some rows. A server with no Kafka may write in between, so that is tried again."""
        for _ in range(_ATTEMPTS):
            stored = self.shards.read([field for of_shard in fields.values() for field in of_shard])
            writes = {}
            for shard, of_shard in fields.items():
                progress = advance(shard, self.progress[shard])
                if progress:
                    rows = {field: new_row(field, _decoded(stored[field])) for field in of_shard}
                    upserts = {field: encode_row(row) for field, row in rows.items() if row}
                    writes[shard] = ShardWrite(progress, upserts, [field for field, row in rows.items() if not row])
            refused = self.shards.try_write(writes)
            if not refused:
                return
            fields = {shard: fields[shard] for shard in refused}
            if not self._has_same_positions_after_reload():
                break
        raise Conflict(f"{self.counter.view} was changed in {self.counter.view.store} while it was written")

    def _has_same_positions_after_reload(self) -> bool:
        known = self.progress
        self.shards.reload()
        return all(self.progress[shard].is_at(known[shard]) for shard in range(SHARDS))


def _decoded(value: bytes | None) -> Row | None:
    return decode_row(value) if value else None


def delete_user(view: View, user: str) -> int:
    """Delete at once every row that names a user's hash, and return how many there were."""
    count = 0
    for shard in range(SHARDS):
        fields = [field for field, value in view.rows(shard) if user.encode() in value]
        count += sum(view.store.run([("HDEL", view.keys[shard], field) for field in fields]))
    return count
