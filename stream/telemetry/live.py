"""What a worker reports on its live tables and counters, in its heartbeat and its metrics."""

from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from rankstream.features.graph.counters import IMPRESSION

COUNTED, FOUND_LATER = "counted", "found_later"
OUTCOMES = (COUNTED, "no_key", "unrecorded", "unknown_request", FOUND_LATER)
"""What can become of an event in a counter. One that is found later was first of an unknown request."""
_MANY_EVENTS = 100


class Declaration(msgspec.Struct, frozen=True):
    """What commands need to know of a live table or a counter, without its algorithm's code."""

    id: str
    name: str
    kind: Literal["table", "counter"]
    key: tuple[str, ...]
    """The name of each part of the key. A table's are its key columns, where it declares them."""
    columns: dict[str, str] = {}
    fields: tuple[tuple[str, ...], ...] = ()
    """The shared fields that each part of the key comes from."""
    renewed_ms: int = 0


class TableFacts(msgspec.Struct, frozen=True):
    """What a live table holds."""

    rows: int = 0
    is_loaded: bool = False
    """Whether its topic has ever had a record."""
    rejected_keys: int = 0
    """The number of keys whose latest record could not be applied."""
    last_rejection: str = ""
    scattered_keys: int = 0
    """The number of keys that have an outdated row in another partition than their latest record's."""


class CounterFacts(msgspec.Struct, frozen=True):
    """What a counter has counted, and what it lacks."""

    outcomes: dict[str, int] = {}
    """The number of events by what became of them, and the number of impressions if it counts those."""
    uncounted: int = 0
    """The number of events that it should have counted lately, and could not."""
    gap: str | None = None
    """The reason that its counts are too low, if they are."""
    checkpoint_error: str | None = None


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
    declaration: Declaration | None = None
    table: TableFacts | None = None
    counter: CounterFacts | None = None

    @property
    def state(self) -> str:
        """Its state in a word or two."""
        if not self.is_current:
            return "behind"
        if self.table and not self.table.is_loaded:
            return "never loaded"
        if self.table and self.table.rejected_keys:
            return "partly stale"
        return "incomplete" if self.counter and self.counter.gap else "current"


def worst_reports(reports: Iterable[ViewStatus]) -> list[ViewStatus]:
    """Of all the workers' reports, the least favourable one on each live table and counter."""

    def severity(report: ViewStatus) -> tuple[bool, bool, int, float]:
        cannot_save = bool(report.counter and report.counter.checkpoint_error)
        rejected_keys = report.table.rejected_keys if report.table else 0
        return not report.is_current, cannot_save, rejected_keys, report.staleness_s

    worst: dict[tuple[str, str], ViewStatus] = {}
    for report in reports:
        name = (report.kind, report.name)
        worst[name] = max(worst.get(name, report), report, key=severity)
    return [worst[name] for name in sorted(worst)]


def warnings_of(reports: Iterable[ViewStatus]) -> Iterator[str]:
    """What an operator should know, from all the workers' reports."""
    for report in worst_reports(reports):
        subject = f"{report.kind} {report.name!r}"
        if not report.is_current:
            cause = f": {report.trouble}" if report.trouble else ""
            yield f"{subject} is not current, with a lag of {report.lag:,}, so its readers are degraded{cause}"
        if report.table:
            yield from _table_warnings(report, report.table)
        if report.counter:
            yield from _counter_warnings(subject, report.counter)


def _table_warnings(report: ViewStatus, facts: TableFacts) -> Iterator[str]:
    subject = f"live table {report.name!r}"
    if report.is_current and not facts.rows:
        advice = f", and was never loaded; run `rankstream table load {report.name} FILE`"
        yield f"{subject} is empty{'' if facts.is_loaded else advice}"
    if facts.rejected_keys:
        yield (
            f"{subject} has {_keys(facts.rejected_keys)} whose latest record could not be applied, so their readers "
            f"get stale_data; see `rankstream dead-letters`. One cause: {facts.last_rejection}"
        )
    if facts.scattered_keys:
        yield (
            f"{subject} has {_keys(facts.scattered_keys)} in several partitions, where the latest timestamp wins; "
            "give all of its producers one partitioner"
        )


def _counter_warnings(subject: str, facts: CounterFacts) -> Iterator[str]:
    if facts.gap:
        yield facts.gap
    if facts.uncounted:
        yield (
            f"{subject} could not count {facts.uncounted:,} of its events: they have no `keys` for it, and their "
            "request is unknown, is outside the join window or did not record that key"
        )
    counted = facts.outcomes.get(COUNTED, 0)
    if facts.outcomes.get(IMPRESSION) == 0 and counted >= _MANY_EVENTS:
        yield (
            f"{subject} counts impressions, and has had {counted:,} events but no impression; send them, or declare "
            "Count(from_responses=True)"
        )
    if facts.checkpoint_error:
        yield f"{subject} cannot be saved, so it would be stale if Redis lost it: {facts.checkpoint_error}"


def _keys(count: int) -> str:
    return "1 key" if count == 1 else f"{count:,} keys"
