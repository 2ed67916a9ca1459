"""The leaders of a leaderboard's groups, which its writer finds in the counts and publishes for requests to read.

They are one hash in Redis, with a row for each group, and with the `Publication` in place of a shard's progress.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import msgpack
import msgspec
import numpy as np

from rankstream.features.candidates.popularity import leaderboard_row
from rankstream.features.columns.layouts import object_array
from rankstream.features.graph.counters import Leaderboard
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.rows import HASH_LENGTH, encode_row, totals_of
from rankstream.stream.live.counter_view import CounterShards
from rankstream.stream.live.views import PROGRESS, SHARDS, View
from rankstream.stream.stores.redis_client import Command, in_commands

_REST, _LONGEST_REST_S = 10, 5.0
"""After a scan, a writer waits this many times as long as it took, and no longer than this."""
_REPLACE = """
redis.call('UNLINK', KEYS[1])
for _, pairs in ipairs(cmsgpack.unpack(ARGV[1])) do redis.call('HSET', KEYS[1], unpack(pairs)) end
"""


class Publication(msgspec.Struct, frozen=True, array_like=True):
    """What some leaders were found in: the counter's generation, at a time."""

    generation: int
    time_ms: int


def read_command(view: View, groups: Sequence[bytes]) -> Command:
    """The command whose reply has the publication, and then the rows of some groups' fields."""
    return "HMGET", view.leaders_key, PROGRESS, *groups


class LeaderPublisher:
    """The publisher of one counter's leaders. For a counter that is no leaderboard, it does nothing."""

    def __init__(self, counter: CounterShards) -> None:
        self._counter, self._view = counter, counter.counter.view
        self._published: object = None
        self._resting_until_s = 0.0

    def publish_if_changed(self) -> Iterator[None]:
        """Publish if the counter was rebuilt or backfilled, which a reader must not miss even for a moment."""
        if self._published != self._origin:
            yield from self._publish()

    def publish_if_due(self) -> Iterator[None]:
        """Publish unless it is resting. It yields after each shard."""
        if time.monotonic() > self._resting_until_s:
            yield from self._publish()

    @property
    def _origin(self) -> object:
        return [(progress.generation, progress.backfills) for progress in self._counter.progress]

    def _publish(self) -> Iterator[None]:
        table, origin, started_s = self._counter.table, self._origin, time.monotonic()
        if not isinstance(table, Leaderboard):
            return
        publication = Publication(self._counter.shards.generation, unix_ms())
        counts: dict[bytes, dict[str, float]] = defaultdict(dict)
        for shard in range(SHARDS):
            rows = dict(self._view.rows(shard))
            totals = totals_of(table, list(rows.values()), np.full(len(rows), publication.time_ms))
            for field, count in zip(rows, totals[:, 0].tolist(), strict=True):
                if count:
                    counts[field[:HASH_LENGTH]][field[HASH_LENGTH:].decode()] = count
            yield
        fields = {PROGRESS: encode_row(publication)} | {group: _row(of_group) for group, of_group in counts.items()}
        # Redis's decoder knows no `bin`.
        packed: Any = msgpack.packb(in_commands(list(chain.from_iterable(fields.items()))), use_bin_type=False)
        self._view.store.run([("EVAL", _REPLACE, 1, self._view.leaders_key, packed)])
        self._published = origin
        self._resting_until_s = time.monotonic() + min(_REST * (time.monotonic() - started_s), _LONGEST_REST_S)


def _row(counts: dict[str, float]) -> bytes:
    actions = sorted(counts)
    return encode_row(leaderboard_row(object_array(actions), np.array([counts[action] for action in actions])))
