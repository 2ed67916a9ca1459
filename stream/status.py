"""What should be served, and who serves what."""

from contextlib import suppress

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.stream.heartbeats import Heartbeat, read_heartbeats
from rankstream.stream.kafka import Kafka
from rankstream.stream.settings import Settings
from rankstream.stream.states import StateLog
from rankstream.stream.stores import Stores


class Published(msgspec.Struct, frozen=True):
    algorithm: str
    version: str
    parameters: str
    label: str | None
    previous: tuple[str, ...]
    trouble: str | None


class Status(msgspec.Struct, frozen=True):
    published: list[Published]
    workers: list[Heartbeat]


def read_status(settings: Settings) -> Status:
    stores = Stores(settings)
    workers = read_heartbeats(stores.serving)
    with StateLog(Kafka(settings)) as states:
        events = sorted(states.latest.items())
    published = []
    for (name, version), (_, state) in events:
        if state.parameters:
            label = trouble = None
            with suppress(RankstreamError):
                label = stores.serving.open(state.parameters).manifest.label
            if not stores.serving.has(state.parameters):
                trouble = (
                    f"not in {stores.serving}; a worker that can read the package store refills it, "
                    "or run `rankstream publish` on the package's file"
                )
            published.append(Published(name, version, state.parameters, label, state.previous, trouble))
    return Status(published, workers)
