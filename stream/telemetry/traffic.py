"""What a worker has answered in the last minute. It travels through Redis, so that seeing it needs no Prometheus."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

import msgspec
import numpy as np

from rankstream.ranking.clock import unix_ms
from rankstream.ranking.formats.decoder import read_envelope
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.messages.requests import Id
from rankstream.ranking.messages.responses import Answer, Problem
from rankstream.stream.stores.package_store import ServingStore, read_notes

_WINDOW_S = 60
_KIND, _KEPT_MS, _BEAT_MS = "traffic", 300_000, 2_000


class Cause(msgspec.Struct, frozen=True):
    """The latest request that was degraded or refused for one reason."""

    time_ms: int
    status: str
    problem: Problem
    request: Id | None


class RecentCauses:
    """The latest answer for each reason that requests were degraded or refused."""

    def __init__(self) -> None:
        self._answers: dict[str, tuple[int, str, Problem, bytes | None]] = {}

    def add(self, answers: Iterable[Answer]) -> None:
        """Take note of a batch's answers."""
        for answer in answers:
            if answer.problem:
                self._answers[answer.problem.code] = (unix_ms(), answer.status, answer.problem, answer.response)

    def of_last_minute(self) -> list[Cause]:
        """The causes that the shares of `Traffic` can have."""
        since_ms = unix_ms() - 1000 * (_WINDOW_S + 2)
        return [
            Cause(time_ms, status, problem, read_envelope(response).id)
            for time_ms, status, problem, response in self._answers.values()
            if time_ms > since_ms
        ]


class Traffic(msgspec.Struct, frozen=True):
    """The rate, the statuses and the latencies of the last minute's requests."""

    per_s: float = 0
    statuses: dict[str, int] = {}
    latencies: tuple[tuple[float, int], ...] = ()
    """A limit in milliseconds, and how many took at most that but more than the limit before."""
    answered: tuple[tuple[int, float], ...] = ()
    """The time of each heartbeat in Unix milliseconds, with the number of requests that were answered by then."""

    @staticmethod
    def total(running: Iterable["Traffic"], stopped: Iterable["Traffic"] = ()) -> "Traffic":
        """The traffic of all workers over one common period, so that it does not change as workers come and go."""
        running = [part for part in running if part.answered]
        latest = max((part.until_ms for part in running), default=unix_ms())
        end = min((part.until_ms for part in running if part.until_ms > latest - _BEAT_MS), default=latest)
        parts = [*running, *(part for part in stopped if part.until_ms > end - 1000 * _WINDOW_S)]
        start = max(end - 1000 * _WINDOW_S, min((part.answered[0][0] for part in parts), default=end))
        times, statuses, latencies = (
            np.linspace(start, end, 2 + (end - start) // 3000),
            Counter[str](),
            Counter[float](),
        )
        counts = np.zeros(len(times))
        for part in parts:
            statuses.update(part.statuses)
            latencies.update(dict(part.latencies))
            counts += np.interp(times, *np.transpose(part.answered))
        answered = tuple(zip(map(int, times), counts.tolist(), strict=True))
        per_s = 1000 * float(counts[-1] - counts[0]) / max(1000, end - start)
        return Traffic(per_s, dict(statuses), tuple(sorted(latencies.items())), answered)

    @property
    def until_ms(self) -> int:
        """The time of the last heartbeat."""
        return self.answered[-1][0] if self.answered else 0

    @property
    def rates(self) -> tuple[float, ...]:
        """The requests a second from one heartbeat to the next, the latest first."""
        times, counts = np.diff(np.reshape(self.answered, (-1, 2)), axis=0)[::-1].T
        return tuple((1000 * counts / times.clip(1)).round(1).tolist())

    def share(self, status: str) -> float | None:
        """The share of the requests that had this status, or `None` if there were no requests."""
        total = sum(self.statuses.values())
        return self.statuses.get(status, 0) / total if total else None

    def latency_limit_ms(self, share: float) -> float | None:
        """The lowest limit that this share of the requests kept to. `None` if they kept to none, or there were none."""
        wanted, counts = share * sum(self.statuses.values()), accumulate(count for _, count in self.latencies)
        return next((limit for (limit, _), count in zip(self.latencies, counts, strict=True) if count >= wanted), None)


class _Totals(NamedTuple):
    time_s: float
    statuses: Counter[str]
    latencies: Counter[float]


class TrafficWindow:
    """The totals of the last minute's heartbeats."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._seen = deque([_Totals(clock(), Counter(), Counter())])

    def advance(self, statuses: Mapping[str, int], latencies: Mapping[float, int]) -> Traffic:
        """The traffic of the last minute, given the totals since the worker's start."""
        now, seen = _Totals(self._clock(), Counter(statuses), Counter(latencies)), self._seen
        if now.time_s < seen[-1].time_s:  # The clock was set back.
            seen.clear()
        # A verdict is announced between two beats, and so short a time would make a spike.
        if not seen or now.time_s - seen[-1].time_s > 0.9:
            seen.append(now)
        while len(seen) > 2 and now.time_s - seen[1].time_s >= _WINDOW_S:
            seen.popleft()
        answered = now.statuses - seen[0].statuses
        return Traffic(
            answered.total() / max(1, now.time_s - seen[0].time_s),
            dict(answered),
            tuple(sorted((now.latencies - seen[0].latencies).items())),
            tuple((round(1000 * totals.time_s), totals.statuses.total()) for totals in seen),
        )


def keep_traffic(store: ServingStore, worker: str, traffic: Traffic) -> None:
    """Store a worker's traffic apart from its heartbeat, which ends when the worker does."""
    store.write_note(_KIND, worker, MSGPACK.encode((worker, traffic)))


def kept_traffic(store: ServingStore) -> dict[str, Traffic]:
    """The last traffic of each worker that has answered lately, whether it still runs or not."""
    return dict(read_notes(store.notes(_KIND), tuple[str, Traffic]))


def remove_old_traffic(store: ServingStore) -> None:
    """Delete what is over five minutes old."""
    for worker, traffic in kept_traffic(store).items():
        if traffic.until_ms < unix_ms() - _KEPT_MS:
            store.write_note(_KIND, worker, None)
