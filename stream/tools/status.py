"""What should be served, and who serves what."""

from contextlib import ExitStack, closing, suppress
from functools import cache

import msgspec
from msgspec.structs import replace

from rankstream.features.errors import RankstreamError
from rankstream.models.errors import Unavailable
from rankstream.models.wire.messages import DesiredState, Experiment
from rankstream.stream.kafka import TIMEOUT_S, Kafka
from rankstream.stream.parameters.heartbeats import Heartbeat, read_heartbeats
from rankstream.stream.parameters.states import StateLog
from rankstream.stream.parameters.stores import Stores
from rankstream.stream.settings import Settings
from rankstream.stream.tools.backlog import Backlog


class Published(msgspec.Struct, frozen=True):
    algorithm: str
    version: str
    parameters: str
    label: str | None
    previous: tuple[str, ...]
    trouble: str | None
    experiment: Experiment | None


class Status(msgspec.Struct, frozen=True):
    published: list[Published]
    workers: list[Heartbeat]
    lag: dict[str, int]
    """By consumer group, with the partitions that no worker has."""
    trouble: str | None
    """Why the workers are unknown."""


def read_status(settings: Settings) -> Status:
    stores = Stores(settings)
    try:
        kafka = Kafka(settings)
    except Unavailable as error:
        raise Unavailable("; ".join(filter(None, (_workers(stores)[1], str(error))))) from None
    with closing(Watch(kafka, stores)) as watch:
        return watch.read()


class Watch:
    """Keeps its connections, for reading the status again and again. It writes nothing."""

    def __init__(self, kafka: Kafka, stores: Stores) -> None:
        self._kafka, self._stores, self._stack = kafka, stores, ExitStack()
        self.states = self._stack.enter_context(StateLog(kafka))
        self._backlog = cache(lambda group: self._stack.enter_context(closing(Backlog(kafka, group, TIMEOUT_S))))

    def read(self) -> Status:
        settings, (workers, outage) = self._kafka.settings, _workers(self._stores)
        self.states.catch_up()
        states = (event.state for _, event in sorted(self.states.latest.items()))
        published = [self._published(state, state.parameters, bool(outage)) for state in states if state.parameters]
        partitions = self._kafka.partitions(settings.topic("requests"))
        groups = sorted({worker.group for worker in workers}) or [settings.default_group]
        lags = {group: self._backlog(group).read(partitions) for group in groups}
        workers = [replace(w, lag=sum(lags[w.group].get(partition, 0) for partition in w.partitions)) for w in workers]
        return Status(published, workers, {group: sum(lag.values()) for group, lag in lags.items()}, outage)

    def close(self) -> None:
        self._stack.close()

    def _published(self, state: DesiredState, package_id: str, is_away: bool) -> Published:
        store, label, trouble = self._stores.serving, None, None
        if not is_away:
            with suppress(RankstreamError):
                label = store.open(package_id).manifest.label
            if not store.has(package_id):
                trouble = (
                    f"not in {store}; a worker that can read the package store refills it, "
                    "or run `rankstream publish` on the package's file"
                )
        return Published(state.algorithm, state.version, package_id, label, state.previous, trouble, state.running)


def _workers(stores: Stores) -> tuple[list[Heartbeat], str | None]:
    try:
        return read_heartbeats(stores.serving), None
    except Unavailable as error:
        return [], str(error)
