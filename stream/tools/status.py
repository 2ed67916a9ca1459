"""What should be served, and who serves what."""

from contextlib import closing, suppress

import msgspec
from msgspec.structs import replace

from rankstream.features.errors import RankstreamError
from rankstream.models.errors import Unavailable
from rankstream.models.wire.messages import Experiment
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
        workers, outage = read_heartbeats(stores.serving), None
    except Unavailable as error:
        workers, outage = [], str(error)
    try:
        kafka = Kafka(settings)
    except Unavailable as error:
        raise Unavailable("; ".join(filter(None, (outage, str(error))))) from None
    with StateLog(kafka) as states:
        events = sorted(states.latest.items())
    published = []
    for (name, version), (_, state) in events:
        if state.parameters and outage:
            published.append(Published(name, version, state.parameters, None, state.previous, None, state.running))
        elif state.parameters:
            label = trouble = None
            with suppress(RankstreamError):
                label = stores.serving.open(state.parameters).manifest.label
            if not stores.serving.has(state.parameters):
                trouble = (
                    f"not in {stores.serving}; a worker that can read the package store refills it, "
                    "or run `rankstream publish` on the package's file"
                )
            published.append(Published(name, version, state.parameters, label, state.previous, trouble, state.running))
    lags = {}
    for group in sorted({worker.group for worker in workers}) or [settings.default_group]:
        with closing(Backlog(kafka, group, TIMEOUT_S)) as backlog:
            lags[group] = backlog.read(kafka.partitions(settings.topic("requests")))
    workers = [replace(w, lag=sum(lags[w.group].get(partition, 0) for partition in w.partitions)) for w in workers]
    return Status(published, workers, {group: sum(lag.values()) for group, lag in lags.items()}, outage)
