"""The slow work on one counter, which a worker does on a thread of its own: backfills, forgetting and expiry."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from rankstream.models.clock import unix_ms
from rankstream.models.errors import Locked, PackageError
from rankstream.models.stores.counter_upkeep import RELEASED, Rows, backfill, mark, released_rows, sweep
from rankstream.models.stores.counters import CounterView
from rankstream.models.stores.views import Progress
from rankstream.stream.ingest.freshness import Freshness

_LEAST_SWEEP_MS = 60_000
_BACKFILLS_KEPT = 5


class CounterKeeper:
    """The upkeep of one counter. `forgotten` gives the time at which each user was forgotten, by their hash."""

    def __init__(self, view: CounterView, freshness: Freshness, forgotten: Callable[[], Mapping[str, int]]) -> None:
        self.view, self._freshness, self._forgotten = view, freshness, forgotten
        self._backfills: dict[int, Callable[[], Rows]] = {}
        self._asked_s, self._failure = 0.0, ""
        self.ask_for(RELEASED, partial(released_rows, view))

    def ask_for(self, time_ms: int, rows: Callable[[], Rows]) -> None:
        """Make a backfill part of the counter, unless a later one is. A few earlier ones can stand in for it."""
        backfills = self._backfills | {time_ms: rows}
        self._backfills = {at: backfills[at] for at in (RELEASED, *sorted(backfills)[-_BACKFILLS_KEPT:])}
        if time_ms > self._freshness.wanted_backfill:
            self._asked_s, self._freshness.wanted_backfill = time.time(), time_ms

    def has(self, time_ms: int) -> bool:
        """Whether readers require that backfill, or a later one. It raises `PackageError` if that cannot be read."""
        if time_ms > self._freshness.wanted_backfill:
            raise PackageError(self._failure)
        return bool(self._freshness.floor and self._freshness.floor.backfilled >= time_ms)

    def work(self) -> None:
        """Do whatever is due, unless another worker is doing so."""
        if not (confirmed := self._freshness.confirmed):
            return

        def due(is_due: Callable[[Progress], bool]) -> dict[int, Progress]:
            shards = enumerate(self.view.progress())
            return {
                at: shard
                for at, shard in shards
                if is_due(shard) and shard.has_read(confirmed.origin, confirmed.offsets)
            }

        life_ms, backfills = self.view.table.life_ms, self._backfills if confirmed.time_s >= self._asked_s else {}
        swept_before = unix_ms() - max(life_ms // 4, _LEAST_SWEEP_MS)

        def needs_sweep(shard: Progress) -> bool:
            return shard.forgotten < confirmed.forgotten or 0 < shard.created < swept_before > shard.swept

        if not due(lambda shard: shard.backfilled < max(backfills, default=0) or needs_sweep(shard)):
            return
        with suppress(Locked), self.view.store.lock(0, self.view.id):
            for time_ms in sorted({RELEASED, max(backfills)} if backfills else ()):
                if shards := due(lambda shard, time_ms=time_ms: shard.backfilled < time_ms):  # type: ignore[misc]
                    self._backfill(shards, time_ms, backfills[time_ms])
            for at, shard in due(needs_sweep).items():
                sweep(self.view, at, self._forgotten(), self.view.width, (now_ms := unix_ms()) - life_ms)
                mark(self.view, at, shard, forgotten=confirmed.forgotten, swept=now_ms)

    def _backfill(self, shards: Mapping[int, Progress], time_ms: int, rows: Callable[[], Rows]) -> None:
        try:
            backfill(self.view, shards, rows(), time_ms, self._forgotten())
        except PackageError as error:
            self._backfills = {at: other for at, other in self._backfills.items() if at != time_ms}
            self._failure, self._freshness.wanted_backfill = str(error), max(self._backfills)
            raise
