"""The count of rankings that were returned over HTTP and never reached Kafka. It outlives a worker that is killed.

A response does not wait for the broker. Instead the worker keeps a note in Redis of how many may be unconfirmed,
which it raises ahead of the traffic and lowers twice a second. Only the first request after a quiet spell, or a sudden
burst, waits for that.
"""

import asyncio
from collections.abc import Iterable, Iterator

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.ranking.clock import unix_ms
from rankstream.stream.deployment.heartbeats import Heartbeat
from rankstream.stream.stores.package_store import ServingStore, read_notes

_KIND = "losses"
_KEPT_MS = 7 * 86_400_000
_WAIT_S = 0.05
_SPARE = 32
"""A note covers twice as many rankings as are unconfirmed, and this many more."""


class Loss(msgspec.Struct, frozen=True):
    """One worker's note."""

    worker: str
    time_ms: int
    lost: int
    unconfirmed: int
    """The most that may be lost beside those, if the worker has ended."""


class LossCounter:
    """The keeper of one worker's note. Use it on the event loop."""

    def __init__(self, store: ServingStore, worker: str) -> None:
        self.lost = 0
        self._store, self._worker = store, worker
        self._peak = self._earlier_peak = self._covered = 0
        self._has_note = self._is_behind = False
        self._writing = asyncio.Lock()
        self._raising: asyncio.Task[None] | None = None

    async def cover(self, unconfirmed: int) -> None:
        """Make the note cover this many. A Redis that is slow is not waited for again until it has answered."""
        self._peak = max(self._peak, unconfirmed)
        if self._is_behind:
            return
        is_nearly_used_up = unconfirmed + _SPARE // 2 > self._covered
        is_raising = self._raising is not None and not self._raising.done()
        if unconfirmed > self._covered:
            done, _ = await asyncio.wait([asyncio.create_task(self._write())], timeout=_WAIT_S)
            self._is_behind |= not done
        elif is_nearly_used_up and not is_raising:
            self._raising = asyncio.create_task(self._write())

    async def settle(self, unconfirmed: int, *, at_once: bool = False) -> None:
        """Lower the note to cover the most that were unconfirmed since the last call, or else to just this many."""
        self._earlier_peak, self._peak = 0 if at_once else self._peak, unconfirmed
        if self._has_note or self._earlier_peak or self._peak or self.lost:
            await self._write(is_exact=at_once)

    async def _write(self, is_exact: bool = False) -> None:
        async with self._writing:
            peak = max(self._earlier_peak, self._peak)
            covered = peak if is_exact or not peak else 2 * peak + _SPARE
            loss = Loss(self._worker, unix_ms(), self.lost, covered)
            content = msgspec.msgpack.encode(loss) if loss.lost or loss.unconfirmed else None
            self._covered = min(self._covered, loss.unconfirmed)
            try:
                await asyncio.to_thread(self._store.write_note, _KIND, self._worker, content)
                self._covered, self._has_note, self._is_behind = loss.unconfirmed, content is not None, False
            except (RankstreamError, OSError):
                self._is_behind = True


def losses(store: ServingStore, workers: Iterable[Heartbeat]) -> Iterator[str]:
    """A sentence for each loss of the last seven days."""
    running, consequence = {heartbeat.worker for heartbeat in workers}, "so `collect` has no example of them"
    for loss in (loss for loss in _read(store) if loss.time_ms > unix_ms() - _KEPT_MS):
        if loss.lost:
            yield f"worker {loss.worker} could not record {loss.lost:,} of its HTTP rankings, {consequence}"
        if loss.unconfirmed and loss.worker not in running:
            yield f"worker {loss.worker} ended with up to {loss.unconfirmed:,} HTTP rankings unrecorded, {consequence}"


def remove_old_losses(store: ServingStore) -> None:
    """Delete the notes that are over seven days old."""
    for loss in _read(store):
        if loss.time_ms <= unix_ms() - _KEPT_MS:
            store.write_note(_KIND, loss.worker, None)


def _read(store: ServingStore) -> list[Loss]:
    return sorted(read_notes(store.notes(_KIND), Loss), key=lambda loss: loss.time_ms)
