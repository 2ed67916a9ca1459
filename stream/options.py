"""How a worker runs."""

from dataclasses import dataclass, field

from rankstream.stream.kafka import DEFAULT_PARTITIONS


@dataclass(frozen=True)
class Options:
    processes: int | None = None
    """By default one for each CPU of the quota. 0 ranks in the worker's own process."""
    group: str | None = None
    partitions: int = DEFAULT_PARTITIONS
    stall_timeout_s: float = 10.0
    progress_timeout_s: float = 300.0
    http: tuple[str, int] | None = None
    token: str | None = field(default=None, repr=False)
