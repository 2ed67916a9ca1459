"""What the `table` commands do beyond one topic: they go by what the running workers declare."""

from collections.abc import Iterable, Iterator, Mapping

import msgspec

from rankstream.features.errors import RankstreamError, suggest
from rankstream.ranking.clock import unix_ms
from rankstream.stream.deployment.heartbeats import Heartbeat, read_heartbeats
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.reader import offset_reader
from rankstream.stream.kafka.records import arrival_ms
from rankstream.stream.live.migrations import delete_former_view, former_declarations
from rankstream.stream.live.table_topic import TableTopic
from rankstream.stream.live.table_view import TableProgress, table_facts
from rankstream.stream.live.views import Shards, View, declared_views, furthest
from rankstream.stream.stores.stores import Stores
from rankstream.stream.telemetry.live import Declaration

_LAST_RECORDS = 10


class TableSummary(msgspec.Struct, frozen=True):
    """One line of `table list`. What only Redis can tell is `None` until a worker has kept the table."""

    name: str
    topic: str
    rows: int | None
    age_s: float | None
    """The time since its topic's last record."""
    lag: int | None


def running_declarations(workers: Iterable[Heartbeat]) -> dict[str, list[Declaration]]:
    """Each way in which these workers declare each live table, by the table's name."""
    by_name: dict[str, list[Declaration]] = {}
    for report in (report for worker in workers for report in worker.live if report.kind == "table"):
        of_table = by_name.setdefault(report.name, [])
        if report.declaration and report.declaration not in of_table:
            of_table.append(report.declaration)
    return by_name


def table_views(stores: Stores) -> dict[str, View]:
    """The view of each live table, by name: one that a running worker keeps, or else the one that was kept last."""
    if not stores.cache:
        return {}
    kept = [view for view in declared_views(stores.cache) if view.declaration.kind == "table"]
    running = running_declarations(read_heartbeats(stores.serving))
    views = {view.declaration.name: view for view in reversed(kept)}
    return views | {name: View(stores.cache, declarations[0]) for name, declarations in running.items() if declarations}


def summaries(kafka: Kafka, views: Mapping[str, View]) -> Iterator[TableSummary]:
    """A summary of each live table's topic."""
    for name, topic in kafka.table_topics().items():
        last_records = TableTopic(kafka, name).records(_LAST_RECORDS)
        newest_ms = max((arrival_ms(message) or 0 for message in last_records), default=0)
        age_s = round((unix_ms() - newest_ms) / 1000, 1) if newest_ms else None
        rows, lag = _rows_and_lag(kafka, topic, views[name]) if name in views else (None, None)
        yield TableSummary(name, topic, rows, age_s, lag)


def _rows_and_lag(kafka: Kafka, topic: str, view: View) -> tuple[int, int]:
    shards, identity = Shards(view, TableProgress), kafka.identity(topic)
    with offset_reader(kafka, topic) as reader:
        ends = reader.ends(topic, range(identity.partitions))
    offsets = shards.offsets if all(shard.topic_id == identity.id for shard in shards.progress) else ()
    return table_facts(shards.progress).rows, sum(furthest(ends, offsets)) - sum(offsets)


def unread_tables(kafka: Kafka, workers: Iterable[Heartbeat]) -> list[str]:
    """The live tables that have had records, and that none of these workers declares."""
    declared = running_declarations(workers)
    return [name for name in kafka.table_topics() if name not in declared and TableTopic(kafka, name).has_records()]


def drop_table(kafka: Kafka, stores: Stores, name: str) -> list[str]:
    """Remove a live table that no running worker declares, and return what went. Another team's topic stays."""
    redis = stores.cache
    if not redis:
        raise RankstreamError("live tables are kept in Redis, so --redis cannot be none")
    readers = [worker.worker for worker in read_heartbeats(redis) if name in running_declarations([worker])]
    if readers:
        raise RankstreamError(f"live table {name!r} is declared by {', '.join(readers)}; deploy code without it first")
    topics = kafka.table_topics()
    views = [
        view for view in declared_views(redis) if (view.declaration.kind, view.declaration.name) == ("table", name)
    ]
    former = [declared for declared in former_declarations(redis) if (declared.kind, declared.name) == ("table", name)]
    if not (name in topics or views or former):
        raise RankstreamError(f"there is no live table {name!r}; {suggest(name, topics)}")
    removed = []
    if name in topics and topics[name] not in kafka.settings.topics.values():
        kafka.delete_topic(topics[name])
        removed.append(f"the topic {topics[name]}")
    for view in views:
        view.delete()
    for declared in former:
        delete_former_view(redis, declared.id)
    return [*removed, f"its rows in {redis}"] if views or former else removed
