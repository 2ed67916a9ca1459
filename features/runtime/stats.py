"""What ranking one batch took and saw, for the worker's metrics."""

import time

import msgspec


class BatchStats(msgspec.Struct, array_like=True, gc=False):
    """The times and counts of one batch."""

    seconds: dict[str, float] = {}
    """The time of each stage: decode, fetch, features, score and encode."""
    keys_asked: int = 0
    keys_missed: int = 0
    """The number of keys that the cache did not have."""
    values: list[tuple[str, int, tuple[str, ...], list[int]]] = []
    """An algorithm, a number of actions, its models' features, and for how many actions each was missing."""
    since: float = msgspec.field(default_factory=time.perf_counter)

    def lap(self, stage: str) -> None:
        """Add the time since the last lap to this stage."""
        now = time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0) + now - self.since
        self.since = now
