"""The parts of a server that keep its algorithms' live tables and counters current, wired together.

rank.tables.NAME                                  -> view writer -> Redis
rank.feedback -> feedback consumer -> rank.events -> view writer -> Redis
"""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from rankstream.features.compiler.planner import check_graph
from rankstream.features.errors import RankstreamError
from rankstream.features.graph.tables import LiveTable, Lookup
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.clock import unix_ms
from rankstream.models.counting import REMEMBERED
from rankstream.models.errors import Denied, PackageError, Unavailable
from rankstream.models.packages.manifest import backfill_member
from rankstream.models.packages.reader import PackageReader
from rankstream.models.stores.counter_upkeep import Rows, noted_forgotten, read_backfill
from rankstream.models.stores.counters import CounterView
from rankstream.models.stores.live_tables import TableView
from rankstream.models.stores.views import View, declared_views
from rankstream.models.wire.messages import TABLES
from rankstream.stream.ingest.changes import event_changes, row_changes
from rankstream.stream.ingest.counter_keeper import CounterKeeper
from rankstream.stream.ingest.direct_counting import DirectCounting
from rankstream.stream.ingest.feedback_consumer import FeedbackConsumer
from rankstream.stream.ingest.freshness import Freshness
from rankstream.stream.ingest.topic_ends import Ends, EventEnds, TopicEnds
from rankstream.stream.ingest.view_writer import ViewWriter
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.producer import OutputProducer
from rankstream.stream.settings import EVENTS, FORGOTTEN
from rankstream.stream.stores import Stores
from rankstream.stream.telemetry.live import ViewStatus
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_CHECK_S, _HURRIED_S = 1.0, 0.1
_BACKFILL_S = 240.0
_UNUSED_MS = 86_400_000
"""A view that no worker has kept for this long is deleted."""


class Loop(Protocol):
    """Work that runs on a thread until it is stopped."""

    def run(self) -> None:
        """Work until `stop` is called."""

    def stop(self) -> None:
        """Make `run` return."""


class _Repeated:
    def __init__(self, work: Callable[[], None], interval_s: Callable[[], float], stopping: threading.Event) -> None:
        self._work, self._interval_s, self._stopping = work, interval_s, stopping

    def run(self) -> None:
        while not self._stopping.is_set():
            self._work()
            started = time.monotonic()
            while time.monotonic() - started < self._interval_s() and not self._stopping.wait(_HURRIED_S):
                pass

    def stop(self) -> None:
        self._stopping.set()


def live_topics(algorithms: Sequence[Algorithm]) -> list[str]:
    """The roles of the topics that these algorithms' live data is read from."""
    tables = {TABLES + table.name for algorithm in algorithms for table in algorithm.live_tables}
    return [*sorted(tables), *(("feedback", EVENTS, FORGOTTEN) if any(a.counter_tables for a in algorithms) else ())]


class LiveData:
    """One server's live tables and counters. Call either `connect` or `stand_alone`, and then run its `loops`."""

    def __init__(self, algorithms: Sequence[Algorithm], stores: Stores, max_staleness_s: float) -> None:
        self._stores, self._algorithms, self._max_staleness_s = stores, algorithms, max_staleness_s
        tables = {table.id: table for algorithm in algorithms for table in algorithm.counter_tables}
        for table in (table for algorithm in algorithms for table in algorithm.live_tables):
            stores.redis_for(table)
        self._counters = [CounterView(stores.redis_for(table), table) for table in tables.values()]
        self._forgotten: dict[str, int] = {}
        self._fates = Counter[tuple[str, str]]()
        self._watched: dict[Ends, list[Freshness]] = {}
        self._writers: dict[Ends, ViewWriter] = {}
        self._keepers: list[CounterKeeper] = []
        self._troubles: dict[object, str | None] = {}
        self._was_current = False
        self._started_ms = unix_ms()
        self._stopping, self._warnings = threading.Event(), Throttle(log)
        self.loops: list[Loop] = []
        """What the server must run, each on a thread."""

    def connect(self, kafka: Kafka, producer: OutputProducer, name: str) -> None:
        """Take the rows and the events from Kafka."""
        tables = {table.id: table for algorithm in self._algorithms for table in algorithm.live_tables}
        for table in tables.values():
            view = TableView(self._stores.redis_for(table), table, _fields_of(table, self._algorithms))
            ends = TopicEnds(kafka, kafka.settings.topic(TABLES + table.name))
            new_reader = partial(row_changes, table, producer, kafka.schemas.catalog)
            self._writers[ends] = ViewWriter(kafka, ends, [view], new_reader, name)
            self._watch(ends, [view])
        if self._counters:
            ends = EventEnds(kafka, self._forgotten)
            new_reader = partial(event_changes, [view.table for view in self._counters], self._forgotten, self._fates)
            self._writers[ends] = ViewWriter(kafka, ends, self._counters, new_reader, name, REMEMBERED)
            self._watch(ends, self._counters)
            self.loops.append(FeedbackConsumer(kafka, producer))
        self.loops += self._writers.values()

    def stand_alone(self) -> DirectCounting | None:
        """Keep the counters with no Kafka, so that Redis has their only copy."""
        if not self._counters:
            return None
        self._watch(Ends(), self._counters)
        return DirectCounting(self._counters, self._fates)

    def backfill(self, package_id: str) -> None:
        """Wait until the counters hold the rows that a package has for them."""
        manifest = self._open(package_id).manifest if self._keepers else None
        for keeper in self._keepers:
            if manifest and backfill_member(keeper.view.id) in manifest.members:
                keeper.ask_for(
                    time_ms := manifest.trained or manifest.created, partial(self._rows, package_id, keeper.view)
                )
                deadline = time.monotonic() + _BACKFILL_S
                while not keeper.has(time_ms):
                    trouble = next(filter(None, (status.trouble for status in self.statuses())), None)
                    if self._stopping.wait(_HURRIED_S / 2) or trouble or time.monotonic() > deadline:
                        raise Unavailable(f"{keeper.view} is not backfilled: {trouble or 'it has not caught up'}")

    def statuses(self) -> list[ViewStatus]:
        """A report on each view."""
        fates, reports = self._fates.copy(), []
        for ends, of_topic in self._watched.items():
            trouble = self._troubles.get(ends) or (self._writers[ends].trouble if ends in self._writers else None)
            for freshness in of_topic:
                events = {fate: n for (name, fate), n in fates.items() if name == freshness.view.declaration.name}
                reports.append(freshness.status(trouble or self._troubles.get(freshness.view), events))
        return reports

    def why_not_ready(self) -> str | None:
        """The view that has not caught up since the start, if there is one."""
        for status in () if self._was_current else self.statuses():
            if not status.is_current:
                return f"{status.kind} {status.name!r} is catching up, {status.lag:,} records behind" + (
                    f": {status.trouble}" if status.trouble else ""
                )
        self._was_current = True
        return None

    async def caught_up(self) -> None:
        """Wait until every view is current."""
        while self.why_not_ready():
            await asyncio.sleep(_HURRIED_S / 2)

    def close(self) -> None:
        """Close its connections, once its loops have ended."""
        for ends in self._watched:
            ends.close()

    def _watch(self, ends: Ends, views: Sequence[View]) -> None:
        self._watched[ends] = watched = [Freshness(view, self._max_staleness_s) for view in views]
        keepers = [CounterKeeper(f.view, f, self._all_forgotten) for f in watched if isinstance(f.view, CounterView)]
        self._keepers += keepers

        def interval_s() -> float:
            is_settled = all(f.is_current and f.floor and f.floor.backfilled >= f.wanted_backfill for f in watched)
            return min(_CHECK_S, self._max_staleness_s / 8) if is_settled else _HURRIED_S

        self.loops.append(_Repeated(partial(self._tolerating, ends, self._check, ends), interval_s, self._stopping))
        self.loops += [
            _Repeated(partial(self._tolerating, k.view, k.work), interval_s, self._stopping) for k in keepers
        ]

    def _check(self, ends: Ends) -> None:
        watched = self._watched[ends]
        progress = [freshness.view.progress() for freshness in watched]
        sample = ends.sample()
        for freshness, shards in zip(watched, progress, strict=True):
            freshness.check(shards, sample)
        self._declare([freshness.view for freshness in watched])

    def _declare(self, views: Sequence[View]) -> None:
        """Renew these views' declarations now and then, and delete the views whose own nobody has renewed."""
        declared, now_ms = {view.id: view for view in declared_views(views[0].store)}, unix_ms()
        for view in views:
            if view.id not in declared or declared[view.id].declaration.renewed < now_ms - _UNUSED_MS // 100:
                with suppress(Unavailable):  # A full Redis shows in the writes.
                    view.declare()
        ours = {freshness.view.id for watched in self._watched.values() for freshness in watched}
        for view in declared.values() if now_ms - self._started_ms > _UNUSED_MS // 24 else ():
            if view.id not in ours and view.declaration.renewed < now_ms - _UNUSED_MS:
                view.delete()

    def _tolerating(self, subject: object, work: Callable[..., None], *arguments: Any) -> None:
        try:
            work(*arguments)
            self._troubles[subject] = None
        except Denied:
            raise
        except (RankstreamError, OSError) as error:
            self._troubles[subject] = str(error)
            self._warnings.warning("live_data", str(error))

    def _all_forgotten(self) -> Mapping[str, int]:
        return {**noted_forgotten(self._counters[0].store), **self._forgotten.copy()}

    def _open(self, package_id: str) -> PackageReader:
        stores = self._stores
        return (stores.serving if stores.serving.has(package_id) else stores.source).open(package_id)

    def _rows(self, package_id: str, view: CounterView) -> Rows:
        if not (self._stores.serving.has(package_id) or self._stores.source.has(package_id)):
            raise PackageError(f"package {package_id}, which has the backfill of {view}, is in no store")
        return read_backfill(self._open(package_id).read(backfill_member(view.id)), view.table)


def _fields_of(table: LiveTable, algorithms: Iterable[Algorithm]) -> tuple[tuple[str, ...], ...]:
    """The shared fields that each part of a table's key is looked up with, by which `forget` finds a user's rows."""
    fields = [{name} for name in table.key] if table.key else [set[str]()]
    for steps in (check_graph(algorithm.graph).steps for algorithm in algorithms):
        for step in steps:
            if isinstance(step.op, Lookup) and step.op.table.name == table.name and not step.type.item:
                for names, given in zip(fields, step.inputs, strict=False):
                    if (path := steps[given].path) and path[0] == "shared":
                        names.add(".".join(path[1:]))
    return tuple(tuple(sorted(names)) for names in fields)
