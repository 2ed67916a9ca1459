"""Backfills: the counts that packages bring from their training logs.

A counter takes the latest backfill of each algorithm, and each bucket gets the greatest count among them. So one
algorithm's backfill never replaces another's. Workers tell each other in Redis which are wanted, since the worker that
writes a counter may not be the one that serves a package.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import msgspec
from msgspec.structs import replace

from rankstream.features.graph.counters import CounterTable
from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import Coverage, Manifest, backfill_member
from rankstream.models.packages.reader import PackageReader
from rankstream.ranking.counters.rows import Rows, read_backfill
from rankstream.stream.live.counter_view import CounterProgress, CounterShards
from rankstream.stream.live.migrations import coverage_of
from rankstream.stream.live.views import Gap
from rankstream.stream.stores.package_store import read_notes
from rankstream.stream.stores.redis import RedisStore

_NOTES = "backfills"
_ROWS_A_WRITE = 8_000


class Backfill(msgspec.Struct, frozen=True):
    """One counter's backfill in one package."""

    counter: str
    algorithm: str
    package_id: str
    trained_ms: int
    coverage: Coverage
    error: str | None = None
    """The reason that it cannot be read, once the counter's writer has tried."""


def backfill_in(package_id: str, manifest: Manifest, table: CounterTable) -> Backfill | None:
    """The backfill that a package has for a counter, if it has one."""
    coverage = coverage_of(manifest, table)
    if coverage is None:
        return None
    return Backfill(table.id, manifest.algorithm, package_id, manifest.trained or manifest.created, coverage)


class Backfills:
    """The backfills that are wanted. `open_package` raises `PackageError` for a package that no store has."""

    def __init__(self, store: RedisStore, open_package: Callable[[str], PackageReader]) -> None:
        self._store, self._open_package = store, open_package
        self._own: dict[tuple[str, str], Backfill] = {}

    def want(self, backfill: Backfill) -> None:
        """Ask for a backfill, unless a later one of its algorithm is wanted."""
        known = self._latest(backfill.counter).get(backfill.algorithm)
        if known is None or known.error or known.trained_ms < backfill.trained_ms:
            self._note(backfill)
        own = self._own.get((backfill.counter, backfill.algorithm), backfill)
        if own.error or own.trained_ms <= backfill.trained_ms:
            self._own = self._own | {(backfill.counter, backfill.algorithm): backfill}

    def error_of(self, backfill: Backfill) -> str | None:
        """The reason that a wanted backfill cannot be read, if the counter's writer has found one."""
        known = self._latest(backfill.counter).get(backfill.algorithm)
        return known.error if known and known.package_id == backfill.package_id else None

    def wanted(self, counter_id: str) -> list[Backfill]:
        """The backfills that a counter must have, the one that ends first first."""
        readable = (backfill for backfill in self._latest(counter_id).values() if not backfill.error)
        return sorted(readable, key=lambda backfill: backfill.coverage.until_ms)

    def renew(self) -> None:
        """Ask again for this worker's backfills, if Redis has lost that."""
        noted = {(backfill.counter, backfill.algorithm) for backfill in self._noted()} if self._own else set()
        for name, backfill in self._own.items():
            if name not in noted:
                self._note(backfill)

    def merge(self, backfill: Backfill, counter: CounterShards) -> Iterator[None]:
        """Raise a counter to a backfill, in steps, and close the gaps that it fills. A failure to read it is noted."""
        try:
            yield from merge_rows(self._rows(backfill, counter.table), counter)
        except PackageError as error:
            self._note(replace(backfill, error=str(error)))
            return
        counter.change_progress(lambda progress: _with_backfill(progress, backfill, counter.table))

    def _rows(self, backfill: Backfill, table: CounterTable) -> Rows:
        package, member = self._open_package(backfill.package_id), backfill_member(table.id)
        return read_backfill(package.read(member), table) if member in package.manifest.members else ()

    def _latest(self, counter_id: str) -> dict[str, Backfill]:
        """Of two that are as recent, the one in Redis knows whether it can be read."""
        known = (backfill for backfill in (*self._own.values(), *self._noted()) if backfill.counter == counter_id)
        return {backfill.algorithm: backfill for backfill in sorted(known, key=lambda backfill: backfill.trained_ms)}

    def _noted(self) -> list[Backfill]:
        return read_notes(self._store.notes(_NOTES), Backfill)

    def _note(self, backfill: Backfill) -> None:
        self._store.write_note(_NOTES, f"{backfill.counter} {backfill.algorithm}", msgspec.msgpack.encode(backfill))


def lacking_backfills(counter: CounterShards, wanted: Iterable[Backfill]) -> list[Backfill]:
    """The wanted backfills that some shard of a counter lacks."""
    return [
        backfill
        for backfill in wanted
        if not all(progress.has_backfills({backfill.algorithm: backfill.trained_ms}) for progress in counter.progress)
    ]


def merge_rows(rows: Rows, counter: CounterShards) -> Iterator[None]:
    """Raise a counter to some rows, in steps, without those that are too old or of forgotten users."""
    wanted = ((field, row) for field, row in rows if counter.is_wanted(row))
    while some := list(islice(wanted, _ROWS_A_WRITE)):
        counter.raise_to(some)
        yield


def covers_gap(coverage: Coverage, gap: Gap) -> bool:
    """Whether a backfill has every event of a gap."""
    until_ms = coverage.examples_until_ms if gap.cause == "unrecorded" else coverage.until_ms
    return coverage.since_ms <= gap.start_ms and gap.end_ms <= until_ms


def _with_backfill(progress: CounterProgress, backfill: Backfill, table: CounterTable) -> CounterProgress:
    coverage = backfill.coverage

    def is_filled(gap: Gap) -> bool:
        """In the bucket in which a collected log ends, neither count may be whole, so the greater one is not."""
        ends_in_later_bucket = gap.end_ms // table.resolution_ms < coverage.until_ms // table.resolution_ms
        return covers_gap(coverage, gap) and (
            ends_in_later_bucket or gap.cause == "unmerged" or not coverage.is_collected
        )

    return replace(
        progress,
        backfills=progress.backfills | {backfill.algorithm: backfill.trained_ms},
        backfilled_until_ms=max(progress.backfilled_until_ms, coverage.until_ms if coverage.is_collected else 0),
        gaps=tuple(gap for gap in progress.gaps if not is_filled(gap)),
    )
