"""The parts of a server that keep its algorithms' live tables and counters current, wired together.

rank.tables.NAME                                  -> table writer   -> Redis
rank.feedback -> feedback consumer -> rank.events -> counter writer -> Redis, rank.checkpoints
"""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from rankstream.features.compiler.planner import check_graph
from rankstream.features.errors import Unavailable
from rankstream.features.graph.tables import LiveTable, Lookup, Table
from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import Manifest
from rankstream.models.packages.reader import PackageReader
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.counters.rows import Forgotten
from rankstream.ranking.messages.arrivals import TABLES
from rankstream.ranking.messages.feedback import join_windows
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.output_producer import OutputProducer
from rankstream.stream.live.backfills import Backfill, Backfills, backfill_in
from rankstream.stream.live.checkpoints import Checkpoints
from rankstream.stream.live.counter_view import Counter, CounterProgress, counter_view
from rankstream.stream.live.counter_writer import CounterWriter, Counting, SilentWorkers
from rankstream.stream.live.direct_counting import DirectCounting, DirectWriter
from rankstream.stream.live.feedback_consumer import FeedbackConsumer
from rankstream.stream.live.follower import Follower, IdleWriter, Writer
from rankstream.stream.live.forgotten import ForgottenReader
from rankstream.stream.live.freshness import Freshness
from rankstream.stream.live.housekeeping import Housekeeping
from rankstream.stream.live.join_store import JoinStore
from rankstream.stream.live.table_view import TableProgress, table_facts, table_view
from rankstream.stream.live.table_writer import TableWriter
from rankstream.stream.live.topic_ends import Ends, EventEnds, Sample, TopicEnds
from rankstream.stream.live.views import WEAK_MARK, Shards, never_loaded
from rankstream.stream.settings import EVENTS, FORGOTTEN
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.telemetry.live import ViewStatus

_POLL_S = 0.05
_BACKFILL_S = 240.0


class Loop(Protocol):
    """Work that runs on a thread until it is stopped."""

    def run(self) -> None:
        """Work until `stop` is called."""

    def stop(self) -> None:
        """Make `run` return."""


class LiveStores(Protocol):
    """What live data needs of a server's stores."""

    def redis_for(self, table: Table) -> RedisStore:
        """The Redis that holds a live table or a counter. It raises if there is none."""

    def open_anywhere(self, package_id: str) -> PackageReader:
        """A package from whichever store has it. It raises `PackageError` if none has."""


def live_topics(algorithms: Sequence[Algorithm]) -> list[str]:
    """The roles of the topics that these algorithms' live data must be able to read."""
    tables = sorted({TABLES + table.name for algorithm in algorithms for table in algorithm.live_tables})
    has_counters = any(algorithm.counter_tables for algorithm in algorithms)
    return [*tables, "feedback", EVENTS, FORGOTTEN] if has_counters else tables


class LiveData:
    """One server's live tables and counters. Call either `connect` or `stand_alone`, and then run its `loops`."""

    def __init__(self, algorithms: Sequence[Algorithm], stores: LiveStores, max_staleness_s: float) -> None:
        self.loops: list[Loop] = []
        """What the server must run, each on a thread."""
        self.knows_packages = threading.Event()
        """An event that the server sets once it has prepared the packages that it starts with, or has none."""
        self._algorithms, self._stores, self._max_staleness_s = algorithms, stores, max_staleness_s
        self._tables = {table.id: table for algorithm in algorithms for table in algorithm.live_tables}
        self._counters = _counters_of(algorithms, stores)
        declared = [*self._tables.values(), *(counter.table for counter in self._counters.values())]
        self._store = stores.redis_for(declared[0]) if declared else None
        self._backfills = Backfills(self._store, stores.open_anywhere) if self._store else None
        self._windows = join_windows(algorithm.join_windows_ms for algorithm in algorithms)
        self._followers: list[Follower] = []
        self._was_current = False

    def connect(
        self,
        kafka: Kafka,
        producer: OutputProducer,
        name: str,
        silent_workers: Callable[[], SilentWorkers] = SilentWorkers,
    ) -> None:
        """Take the rows and the events from Kafka."""
        if not (self._store and self._backfills):
            return
        for table in self._tables.values():
            view = table_view(self._store, table, _fields_of(table, self._algorithms))
            new_ends = partial(TopicEnds, kafka, kafka.settings.topic(TABLES + table.name))
            new_writer = partial(_new_table_writer, kafka, producer, table)
            self._followers.append(Follower(name, [view], TableProgress, self._max_staleness_s, new_ends, new_writer))
        checkpoints = Checkpoints(kafka)
        if self._counters:
            checkpoints.create_topic()
            forgotten = Forgotten()
            counting = Counting(
                kafka=kafka,
                counters=self._counters,
                forgotten=forgotten,
                join_store=JoinStore(self._windows, forgotten),
                checkpoints=checkpoints,
                backfills=self._backfills,
                silent_workers=silent_workers,
                knows_packages=self.knows_packages,
            )
            self._follow_counters(
                name, partial(EventEnds, kafka, ForgottenReader(kafka, forgotten)), partial(CounterWriter, counting)
            )
            self.loops.append(FeedbackConsumer(kafka, producer))
        self.loops += [*self._followers, Housekeeping(self._store, self._all_freshness(), self._backfills, checkpoints)]

    def stand_alone(self) -> DirectCounting | None:
        """Keep the counters with no Kafka, so that Redis has their only copy."""
        if not (self._counters and self._store and self._backfills):
            return None
        forgotten = Forgotten()
        counting = DirectCounting(list(self._counters.values()), self._windows, forgotten)
        new_writer = partial(DirectWriter, self._counters, counting, self._backfills, forgotten)
        self._follow_counters(WEAK_MARK + counting.name, Ends, new_writer)
        self.loops += [*self._followers, Housekeeping(self._store, self._all_freshness(), self._backfills, None)]
        return counting

    def backfill(self, package_id: str) -> None:
        """Wait until the counters hold the rows that a package has for them."""
        if not (self._counters and self._backfills):
            return
        manifest = self._stores.open_anywhere(package_id).manifest
        found = (backfill_in(package_id, manifest, counter.table) for counter in self._counters.values())
        backfills = list(filter(None, found))
        for backfill in backfills:
            self._backfills.want(backfill)
        self.knows_packages.set()
        self._followers[-1].hurry()
        for backfill in backfills:
            self._await(self._backfills, backfill)

    def statuses(self) -> list[ViewStatus]:
        """A report on each view."""
        return [self._status(freshness, one.last_error) for one in self._followers for freshness in one.freshness]

    def why_not_ready(self, manifests: Iterable[Manifest] = ()) -> str | None:
        """The view that has not caught up since the start, or a table that these packages need and nobody loaded."""
        if not self._was_current:
            for status in self.statuses():
                if not status.is_current:
                    cause = f": {status.trouble}" if status.trouble else ""
                    return f"{status.kind} {status.name!r} is catching up, {status.lag:,} records behind{cause}"
            self._was_current = True
        watermarks = ((freshness.view.declaration.name, freshness.watermark) for freshness in self._all_freshness())
        for name in (name for name, watermark in watermarks if watermark and not watermark.is_loaded):
            if any(manifest.expects_rows(name) for manifest in manifests):
                return never_loaded(name)
        return None

    async def ready(self, manifests: Callable[[], Iterable[Manifest]] = tuple) -> None:
        """Wait until `why_not_ready` has no reason."""
        while self.why_not_ready(list(manifests())):
            await asyncio.sleep(_POLL_S)

    def _follow_counters(self, name: str, new_ends: Callable[[], Ends], new_writer: Callable[..., Writer]) -> None:
        views = [counter.view for counter in self._counters.values()]
        self._followers.append(Follower(name, views, CounterProgress, self._max_staleness_s, new_ends, new_writer))

    def _all_freshness(self) -> list[Freshness]:
        return [freshness for follower in self._followers for freshness in follower.freshness]

    def _status(self, freshness: Freshness, last_error: str | None) -> ViewStatus:
        declaration, shards = freshness.view.declaration, freshness.shards
        counter = self._counters.get(declaration.id) if declaration.kind == "counter" else None
        return ViewStatus(
            name=declaration.name,
            kind=declaration.kind,
            lag=freshness.lag,
            staleness_s=round(freshness.staleness_s, 2),
            is_current=freshness.is_current,
            trouble=last_error,
            declaration=declaration,
            table=table_facts(shards.progress) if shards and not counter else None,
            counter=counter.facts(shards.progress) if shards and counter else None,
        )

    def _await(self, backfills: Backfills, backfill: Backfill) -> None:
        follower, deadline_s = self._followers[-1], time.monotonic() + _BACKFILL_S
        view = self._counters[backfill.counter].view
        while True:
            confirmation = view.confirmation()
            if confirmation and confirmation.watermark.has_backfills({backfill.algorithm: backfill.trained_ms}):
                return
            error = backfills.error_of(backfill)
            if error:
                raise PackageError(error)
            if follower.last_error or follower.is_stopping or time.monotonic() > deadline_s:
                raise Unavailable(f"{view} is not backfilled: {follower.last_error or 'it has not caught up'}")
            time.sleep(_POLL_S)


def _new_table_writer(
    kafka: Kafka, producer: OutputProducer, table: LiveTable, leased: Mapping[Freshness, Shards[Any]], sample: Sample
) -> Writer:
    for freshness, shards in leased.items():
        return TableWriter(kafka, producer, table, freshness, shards, sample)
    return IdleWriter()


def _counters_of(algorithms: Sequence[Algorithm], stores: LiveStores) -> dict[str, Counter]:
    counters = {}
    for table in (table for algorithm in algorithms for table in algorithm.counter_tables):
        owners = [one.name for one in algorithms if any(other.id == table.id for other in one.counter_tables)]
        counters[table.id] = Counter(table, counter_view(stores.redis_for(table), table), owners)
    return counters


def _fields_of(table: LiveTable, algorithms: Iterable[Algorithm]) -> tuple[tuple[str, ...], ...]:
    """The shared fields that each part of a table's key is looked up with, by which `forget` finds a user's rows."""
    fields = [{name} for name in table.key] if table.key else [set[str]()]
    for steps in (check_graph(algorithm.graph).steps for algorithm in algorithms):
        lookups = (step for step in steps if isinstance(step.op, Lookup) and step.op.table.name == table.name)
        for step in (step for step in lookups if not step.type.item):
            for names, given in zip(fields, step.inputs, strict=False):
                path = steps[given].path
                if path and path[0] == "shared":
                    names.add(".".join(path[1:]))
    return tuple(tuple(sorted(names)) for names in fields)
