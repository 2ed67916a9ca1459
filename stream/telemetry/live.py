"""What a worker reports on its live tables and counters, in its heartbeat and its metrics."""

from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from rankstream.features.graph.counters import IMPRESSION

_MANY_EVENTS = 100


class ViewStatus(msgspec.Struct, frozen=True):
    """One worker's report on one live table or counter."""

    name: str
    kind: str
    lag: int
    """The number of records in its topics that Redis lacks."""
    staleness_s: float
    """The time since the last moment whose records Redis is known to have had."""
    is_current: bool
    trouble: str | None = None
    events: dict[str, int] = {}
    """The number of a counter's events that this worker has seen, by what became of them."""
    is_truncated: bool = False
    """Whether its topic has lost records that Redis had."""


def warnings_of(reports: Sequence[ViewStatus]) -> Iterator[str]:
    """What an operator should know, from all the workers' reports."""
    for name, kind in dict.fromkeys((report.name, report.kind) for report in reports):
        own = [report for report in reports if (report.name, report.kind) == (name, kind)]
        if not (worst := max(own, key=lambda report: (not report.is_current, report.staleness_s))).is_current:
            cause = f": {worst.trouble}" if worst.trouble else ""
            yield f"{kind} {name!r} is not current, with a lag of {worst.lag:,}, so its readers are degraded{cause}"
        if any(report.is_truncated for report in own):
            yield f"the topic of {kind} {name!r} has lost records, so others were passed over; make it anew"
        events = sum((Counter(report.events) for report in own), Counter[str]())
        if lost := events["no_key"] + events["unknown_request"]:
            yield (
                f"counter {name!r} could not count {lost:,} events: they have no `keys` for it, and their request is "
                "unknown, too old or has no such key either"
            )
        if (
            any(IMPRESSION in report.events for report in own)
            and not events[IMPRESSION]
            and events["counted"] >= _MANY_EVENTS
        ):
            yield (
                f"counter {name!r} counts impressions, and has had {events['counted']:,} events but no impression; "
                "send them, or declare Count(from_responses=True)"
            )
