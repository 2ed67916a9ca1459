"""What a worker has answered in the last minute. It travels in the heartbeat, so that seeing it needs no Prometheus."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

import msgspec

_WINDOW_S = 60


class Traffic(msgspec.Struct, frozen=True):
    """The rate, the statuses and the latencies of the last minute's requests."""

    per_s: float = 0
    statuses: dict[str, int] = {}
    latencies: tuple[tuple[float, int], ...] = ()
    """A limit in milliseconds, and how many took at most that but more than the limit before."""
    rates: tuple[float, ...] = ()
    """The requests a second from one heartbeat to the next, the latest first."""

    @staticmethod
    def total(parts: Iterable["Traffic"]) -> "Traffic":
        """The traffic of several workers together."""
        parts, statuses, latencies = list(parts), Counter[str](), Counter[float]()
        for part in parts:
            statuses.update(part.statuses)
            latencies.update(dict(part.latencies))
        rates = tuple(map(sum, zip_longest(*(part.rates for part in parts), fillvalue=0)))
        return Traffic(sum(part.per_s for part in parts), dict(statuses), tuple(sorted(latencies.items())), rates)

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

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._seen = deque([_Totals(clock(), Counter(), Counter())])

    def advance(self, statuses: Mapping[str, int], latencies: Mapping[float, int]) -> Traffic:
        """The traffic of the last minute, given the totals since the worker's start."""
        now, seen = _Totals(self._clock(), Counter(statuses), Counter(latencies)), self._seen
        # A verdict is announced between two beats, and so short a time would make a spike.
        if now.time_s - seen[-1].time_s > 0.9:
            seen.append(now)
        while len(seen) > 2 and now.time_s - seen[1].time_s >= _WINDOW_S:
            seen.popleft()
        rates = [(b.statuses.total() - a.statuses.total()) / (b.time_s - a.time_s) for a, b in pairwise(seen)]
        answered = now.statuses - seen[0].statuses
        return Traffic(
            answered.total() / max(1, now.time_s - seen[0].time_s),
            dict(answered),
            tuple(sorted((now.latencies - seen[0].latencies).items())),
            tuple(round(rate, 1) for rate in reversed(rates)),
        )
