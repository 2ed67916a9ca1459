"""The slow work on a counter that no event causes: forgetting, expiry and checkpoints.

Each piece is a generator that yields after every shard, so that its writer can count in between.
"""

import logging
import time
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from rankstream.features.errors import Unavailable
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.rows import decode_row
from rankstream.stream.live.backfills import merge_rows
from rankstream.stream.live.checkpoints import Checkpoint, Checkpoints
from rankstream.stream.live.counter_view import CounterProgress, CounterShards, memory_ms
from rankstream.stream.live.migrations import FIRST_RELEASE, first_release_rows, has_first_release_rows
from rankstream.stream.live.views import SHARDS, Conflict, Shards, View
from rankstream.stream.stores.package_store import read_notes
from rankstream.stream.stores.redis_client import FIELDS_A_COMMAND
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_S = 300.0
_RETRY_S = 10.0
_LEAST_REST = 10
"""After a save, a writer waits this many times as long as it took, so that a large counter is saved less often."""
_LEAST_SWEEP_MS = 60_000
_ACCEPTED = "accepted gaps"


def finish(steps: Iterator[None]) -> None:
    """Do a piece of work with no pause."""
    for _ in steps:
        pass


def accept_gaps(view: View) -> None:
    """Record that an operator takes a counter as it is now. Its writer then drops its gaps."""
    view.store.write_note(_ACCEPTED, view.id, msgspec.msgpack.encode((view.id, unix_ms())))


def drop_closed_gaps(counter: CounterShards) -> None:
    """Drop the gaps that were accepted, or that no longer matter."""
    if not any(progress.gaps for progress in counter.progress):
        return
    accepted_ms = dict(read_notes(counter.counter.view.store.notes(_ACCEPTED), tuple[str, int])).get(
        counter.table.id, 0
    )
    closed_ms = max(accepted_ms, unix_ms() - memory_ms(counter.table))
    counter.change_progress(
        lambda progress: replace(progress, gaps=tuple(gap for gap in progress.gaps if gap.end_ms > closed_ms))
    )


def take_over_first_release(counter: CounterShards) -> None:
    """Raise a counter that has caught up to what 0.1.0 left of it, once."""
    is_done = all(FIRST_RELEASE in progress.backfills for progress in counter.progress)
    if is_done:
        return
    if has_first_release_rows(counter.counter.view, counter.table):
        finish(merge_rows(first_release_rows(counter.counter.view, counter.table), counter))
    counter.change_progress(lambda progress: replace(progress, backfills=progress.backfills | {FIRST_RELEASE: 1}))


def sweep(counter: CounterShards, forgotten_offset: int) -> Iterator[None]:
    """Delete the rows of forgotten users and those that no longer count, in each shard that is due."""
    swept_before_ms = unix_ms() - max(counter.table.life_ms // 4, _LEAST_SWEEP_MS)
    for shard in range(SHARDS):
        progress = counter.progress[shard]
        has_users_to_forget = progress.forgotten < forgotten_offset
        is_overdue = max(progress.generation, progress.swept_ms) < swept_before_ms
        if has_users_to_forget or is_overdue:
            _sweep_shard(counter, shard, forgotten_offset)
            yield


def _sweep_shard(counter: CounterShards, shard: int, forgotten_offset: int) -> None:
    rows = counter.counter.view.rows(shard)
    unwanted = list(dict.fromkeys(field for field, value in rows if not counter.is_wanted(decode_row(value))))
    step = 10 * FIELDS_A_COMMAND
    for start in range(0, len(unwanted), step):
        counter.delete_unwanted(shard, unwanted[start : start + step], lambda _, progress: progress)
    swept_ms = unix_ms()
    counter.delete_unwanted(
        shard,
        (),
        lambda _, progress: replace(progress, forgotten=max(progress.forgotten, forgotten_offset), swept_ms=swept_ms),
    )


class Saver:
    """The saver of one counter's checkpoints. A failure to save is noted, and stops nothing."""

    def __init__(self, counter: CounterShards, checkpoints: Checkpoints) -> None:
        self._counter, self._checkpoints = counter, checkpoints
        self._kept: list[Checkpoint] | None = None
        """The counter's checkpoints, the latest first, once they have been listed."""
        self._resting_until_s = 0.0
        self._warnings = Throttle(log)

    def save_if_due(self, at_once: bool = False) -> Iterator[None]:
        """Save the counter if the time has come, or it has changed in a way that its topic cannot repeat."""
        if time.monotonic() < self._resting_until_s and not at_once:
            return
        started_s = time.monotonic()
        try:
            if self._kept is None:
                self._kept = self._checkpoints.of(self._counter.table.id) or []
            if self._is_due(self._kept, at_once):
                yield from self._save(self._kept)
                self._resting_until_s = time.monotonic() + min(
                    CHECKPOINT_INTERVAL_S, _LEAST_REST * (time.monotonic() - started_s)
                )
            self._counter.counter.checkpoint_error = None
        except Conflict:
            raise
        except Unavailable as error:
            self._counter.counter.checkpoint_error = str(error)
            self._warnings.warning("checkpoint_failed", f"{self._counter.counter.view} cannot be saved: {error}")
            self._kept, self._resting_until_s = None, time.monotonic() + _RETRY_S
            self._checkpoints.create_topic()

    def _is_due(self, kept: Sequence[Checkpoint], at_once: bool) -> bool:
        if not kept:
            return True
        now = self._counter.progress
        saved = [shard.progress for shard in kept[0].shards]
        has_forgotten_user = any(shard.progress.forgotten < now[0].forgotten for one in kept for shard in one.shards)
        if has_forgotten_user or list(map(_unrepeatable, saved)) != list(map(_unrepeatable, now)):
            return True
        has_moved = [progress.offsets for progress in saved] != [progress.offsets for progress in now]
        return has_moved and (at_once or unix_ms() - kept[0].saved_ms > CHECKPOINT_INTERVAL_S * 1000)

    def _save(self, kept: Sequence[Checkpoint]) -> Iterator[None]:
        counter, view = self._counter, self._counter.counter.view
        slot = 1 - kept[0].slot if kept else 0
        checkpoint = Checkpoint(counter.table.id, slot, max(unix_ms(), kept[0].saved_ms + 1 if kept else 0))
        shards = []
        for shard in range(SHARDS):
            progress = counter.progress[shard]
            shards.append(self._checkpoints.save_shard(checkpoint, shard, progress, view.rows(shard)))
            if not Shards(view, CounterProgress).progress[shard].is_at(progress):
                raise Conflict(f"{view} was changed in {view.store} while it was saved")
            yield
        checkpoint = replace(checkpoint, shards=shards)
        self._checkpoints.finish(checkpoint, next((other for other in kept if other.slot == slot), None))
        self._kept = [checkpoint, *kept[:1]]


def _unrepeatable(progress: CounterProgress) -> object:
    """What a shard has that reading the topic again would not give it."""
    return progress.topic_id, progress.backfills, {gap.cause for gap in progress.gaps}
