"""What should be served, and who serves what."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import cache

import msgspec
from msgspec.structs import replace

from rankstream.features.errors import Denied, RankstreamError, Unavailable
from rankstream.ranking.messages.states import DesiredState, Experiment
from rankstream.stream.deployment.heartbeats import Heartbeat, read_heartbeats
from rankstream.stream.deployment.state_log import StateLog, missing_state
from rankstream.stream.http.loss_counter import losses
from rankstream.stream.kafka.cluster import REPLICAS, TIMEOUT_S, Kafka
from rankstream.stream.kafka.lag import LagReader
from rankstream.stream.settings import TOPICS, Settings
from rankstream.stream.stores.stores import Stores
from rankstream.stream.telemetry.live import warnings_of
from rankstream.stream.tools.tables import unread_tables


class Published(msgspec.Struct, frozen=True):
    """The package that one algorithm version should serve."""

    algorithm: str
    version: str
    parameters: str
    label: str | None
    previous: tuple[str, ...]
    trouble: str | None
    experiment: Experiment | None


class Status(msgspec.Struct, frozen=True):
    """All that `rankstream status` shows."""

    published: list[Published]
    workers: list[Heartbeat]
    lag: dict[str, int]
    """The lag of each consumer group, with that of the partitions that no worker has."""
    trouble: str | None
    """The reason that the workers are unknown, if they are."""
    warnings: list[str]
    """What is lost or at risk, although the workers may serve."""
    kafka_trouble: str | None = None
    """The reason that the lag is unknown, and that what is published may be out of date."""


def read_status(settings: Settings) -> Status:
    """The status of a cluster, read once."""
    with closing(StatusReader(settings, Stores(settings))) as reader:
        status = reader.read()
    if status.kafka_trouble and status.kafka_trouble not in status.warnings:
        raise Unavailable("; ".join(filter(None, (status.trouble, status.kafka_trouble))))
    return status


class StatusReader:
    """A reader of the status that keeps its connections while all is well. It writes nothing."""

    def __init__(self, settings: Settings, stores: Stores) -> None:
        self._settings, self._stores = settings, stores
        self._connection: _Connection | None = None
        self.history: list[tuple[int | None, DesiredState]] = []
        """The latest states on the topic with their times, the oldest first."""

    def read(self) -> Status:
        """The status now. An outage of Kafka or Redis is part of it, and each is told whatever the other does."""
        workers, outage = _workers(self._stores)
        status = Status([], workers, {}, outage, list(warnings_of([view for w in workers for view in w.live])))
        try:
            if self._connection and not self._connection.catch_up():
                self.close()  # It may hold what an emptied Kafka no longer has.
            self._connection = self._connection or _Connection(Kafka(self._settings), self._stores)
            status, self.history = self._connection.completed(status), list(self._connection.states.history)
        except Denied:
            raise
        except Unavailable as error:
            status = replace(status, kafka_trouble=str(error))
        if status.kafka_trouble:
            self.close()
        return status

    def close(self) -> None:
        """Close its connections."""
        if self._connection:
            self._connection.stack.close()
        self._connection = None


class _Connection:
    """The readers of one Kafka cluster."""

    def __init__(self, kafka: Kafka, stores: Stores) -> None:
        self._kafka, self._stores, self.stack = kafka, stores, ExitStack()
        self.states = self.stack.enter_context(StateLog(kafka, stores.serving))
        self._lag_reader = cache(lambda group: self.stack.enter_context(closing(LagReader(kafka, group, TIMEOUT_S))))

    def catch_up(self) -> bool:
        """Read the new states, and say whether the topic still has all that were known."""
        self.states.catch_up()
        return not self.states.lost

    def completed(self, status: Status) -> Status:
        """The status, with what Kafka knows."""
        settings, workers, is_away = self._kafka.settings, status.workers, bool(status.trouble)
        states = (event.state for _, event in sorted(self.states.latest.items()))
        published = [self._published(state, workers, is_away) for state in states if state.parameters]
        warnings, lags, trouble = (
            [*self.states.troubles, *self._topic_warnings(), *status.warnings],
            {},
            self.states.outage,
        )
        if not is_away:
            warnings += [
                *filter(None, [missing_state(self._stores, self.states)]),
                *losses(self._stores.serving, workers),
                *self._unread_table_warnings(workers),
                *_outside_experiments(published, workers),
            ]
        for group in sorted({worker.group for worker in workers}) or [settings.default_group]:
            try:
                lags[group] = self._lag_reader(group).read(self._kafka.available_partitions(settings.topic("requests")))
            except Unavailable as error:
                trouble = str(error)
                warnings.append(trouble)
        workers = [
            replace(w, lag=sum(lags[w.group].get(partition, 0) for partition in w.partitions)) if w.group in lags else w
            for w in workers
        ]
        totals = {group: sum(lag.values()) for group, lag in lags.items()}
        return Status(published, workers, totals, status.trouble, warnings, trouble)

    def _published(self, state: DesiredState, workers: list[Heartbeat], is_away: bool) -> Published:
        store, package_id, label, trouble = self._stores.serving, state.parameters or "", None, None
        entries = (entry for worker in workers for entry in worker.serving if entry.parameters == package_id)
        causes = [entry.store_trouble for entry in entries]
        if causes and all(causes):
            trouble = f"in no package store that a worker can read: for them, {causes[0]}"
        if not is_away:
            with suppress(RankstreamError):
                label = store.open(package_id).manifest.label
            if not store.has(package_id):
                trouble = f"not in {store}, and " + (trouble or "waits for a worker to put it back")
        advice = "; run `rankstream publish` on the package's file, with the workers' --packages"
        return Published(
            state.algorithm,
            state.version,
            package_id,
            label,
            state.previous,
            trouble and trouble + advice,
            state.running,
        )

    def _unread_table_warnings(self, workers: list[Heartbeat]) -> Iterator[str]:
        with suppress(Unavailable):
            for name in unread_tables(self._kafka, workers) if workers else ():
                yield (
                    f"live table {name!r} has rows, and no running worker reads it; check the name in the algorithm, "
                    f"or run `rankstream table drop {name}`"
                )

    def _topic_warnings(self) -> Iterator[str]:
        kafka = self._kafka
        wanted = min(REPLICAS, kafka.broker_count())
        for topic in dict.fromkeys([*map(kafka.settings.topic, TOPICS), *kafka.kinds()]):
            try:
                layout = kafka.layout(topic)
            except Denied:
                continue  # Reading the status takes no right to every topic.
            away = [str(number) for number, partition in layout.items() if not partition.has_leader]
            if away:
                yield f"no running broker has these partitions of {topic}: {', '.join(away)}"
            replicas = min((partition.replicas for partition in layout.values()), default=wanted)
            if replicas < wanted:
                yield (
                    f"{topic} has {replicas} replica{'s' * (replicas > 1)} where the cluster could hold {wanted}; "
                    "add more with kafka-reassign-partitions, or a broker's failure can stop or lose it"
                )


def _outside_experiments(published: list[Published], workers: list[Heartbeat]) -> Iterator[str]:
    controls = {entry.algorithm: entry.version for entry in published if entry.experiment}
    for worker in workers:
        versions = {(entry.algorithm, entry.version) for entry in worker.serving}
        for name in {name for name, _ in versions if name in controls and (name, controls[name]) not in versions}:
            yield f"worker {worker.worker} lacks {name} version {controls[name]}, so it ignores that one's experiment"


def _workers(stores: Stores) -> tuple[list[Heartbeat], str | None]:
    try:
        return read_heartbeats(stores.serving), None
    except Unavailable as error:
        return [], str(error)
