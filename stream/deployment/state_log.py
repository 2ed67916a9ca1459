"""The desired state of each algorithm version: events on the parameters topic, and a copy of the latest in Redis.

The topic is the truth, and offsets order it. The copy shows when the topic has lost a state, and stands in for it.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, Self

from rankstream.features.errors import Denied, Unavailable
from rankstream.models.errors import PackageError
from rankstream.ranking.formats.decoder import Decoder
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.states import DesiredState
from rankstream.stream.kafka.cluster import TIMEOUT_S, Kafka
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.kafka.records import Message, arrival_ms
from rankstream.stream.stores.package_store import ServingStore, read_notes
from rankstream.stream.stores.stores import Stores

Version = tuple[str, str]
"""An algorithm's name and version."""

_HISTORY = 100
_COPIES = "states"
_ATTEMPT_MS, _ATTEMPTS = 5_000, 6
"""An attempt to write ends well before the lock could expire."""
_states = Decoder(DesiredState)


class Event(NamedTuple):
    """A state, with the offset and the time of its record."""

    offset: int
    time_ms: int
    state: DesiredState

    @property
    def version(self) -> Version:
        """The algorithm version that the state is of."""
        return self.state.algorithm, self.state.version

    def precedes(self, other: "Event") -> bool:
        """Whether this event is older. Offsets start again on a topic that was emptied, which the time reveals."""
        return self.offset < other.offset and self.time_ms <= other.time_ms


class StateLog:
    """The latest state of each version. It uses `assign()`, so every reader sees every event. One thread reads."""

    def __init__(
        self, kafka: Kafka, store: ServingStore, on_invalid: Callable[[Message, InvalidMessage], None] | None = None
    ) -> None:
        self.latest: dict[Version, Event] = {}
        self.history: deque[tuple[int | None, DesiredState]] = deque(maxlen=_HISTORY)
        """The latest states with their times, oldest first. Compaction takes old ones from the topic."""
        self.lost: list[Event] = []
        """The latest events that the topic no longer has."""
        self.outage: str | None = None
        """The reason that the topic could not be read the last time."""
        self._kafka, self._store, self._on_invalid = kafka, store, on_invalid
        self._place = PartitionId(kafka.settings.topic("parameters"), 0)
        self._on_topic: dict[Version, Event] = {}
        self._copies: dict[Version, Event] = {}
        self._reported_offset = -1
        self._reader = Reader(kafka, self._place.topic, bounded=True)
        try:
            self.catch_up()
        except BaseException:
            self._reader.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._reader.close()

    @property
    def troubles(self) -> list[str]:
        """What an operator should know, and do."""
        if self.outage:
            return [self.outage]
        return [
            f"{self._place.topic} has lost the state of {state.algorithm} version {state.version}, and its copy in "
            f"{self._store} stands in; `rankstream publish` the file of package {state.parameters} to write it again"
            for _, _, state in self.lost
        ]

    def catch_up(self) -> None:
        """Read to the topic's end. If it is away, `outage` says so, and the copies stand in."""
        earlier = self._copies
        with suppress(Unavailable):  # Before the topic, so that no copy is ahead of what is read.
            self._copies = {event.version: event for event in read_notes(self._store.notes(_COPIES), Event)}
        try:
            self._read_to_end()
            # A topic that was emptied and has grown again may look as if it had nothing new.
            if any(event not in (earlier.get(key), self._on_topic.get(key)) for key, event in self._copies.items()):
                self._read_to_end(afresh=True)
            self.outage = None
        except Denied:
            raise
        except Unavailable as error:
            self.outage = str(error)
        self._learn(self._copies.values(), self._on_topic.values())

    def poll(self, timeout_s: float) -> None:
        """Read the events that arrive within this time."""
        self._take(timeout_s)
        self._learn(self._on_topic.values())

    def emit(self, state: DesiredState, confirm_lock: Callable[[], None]) -> Event:
        """Write an event, and its copy. Nothing is written once the lock is lost."""
        self._kafka.ensure_topics([self._place.topic])
        version, end = (state.algorithm, state.version), self._reader.positions.get(self._place, 0)
        event = self._produce(state, confirm_lock)
        if event.offset != end:
            # A pause between the lock's check and the write lets another publisher go first. Its event must stand.
            self._restore_overwritten(range(end, event.offset), state, confirm_lock)
        self.catch_up()
        self.latest = self.latest | {version: event}
        self.write_copies()
        return event

    def write_copies(self) -> None:
        """Write the copies that are missing or out of date. A version that serves nothing has none."""
        for version, event in self.latest.items():
            copy = event if event.state.parameters else None
            if self._copies.get(version) != copy:
                self._store.write_note(_COPIES, "/".join(version), copy and MSGPACK.encode(copy))

    def _restore_overwritten(self, between: range, state: DesiredState, confirm_lock: Callable[[], None]) -> None:
        try:
            confirm_lock()
        except Unavailable:
            with Reader(self._kafka, self._place.topic, bounded=True) as reader:
                events = filter(None, map(self._event_of, reader.read({self._place: between})))
                others = [event.state for event in events if event.version == (state.algorithm, state.version)]
            if others:
                self._produce(others[-1], lambda: None)
            raise

    def _produce(self, state: DesiredState, confirm_lock: Callable[[], None]) -> Event:
        results: list[tuple[Any, Message]] = []
        producer = self._kafka.producer(**{"message.timeout.ms": _ATTEMPT_MS})
        key = f"{state.algorithm}/{state.version}"
        for _ in range(_ATTEMPTS):
            confirm_lock()
            producer.produce(self._place.topic, MSGPACK.encode(state), key, 0, lambda *result: results.append(result))
            producer.flush()
            error, message = results.pop()
            if not error:
                return Event(message.offset(), arrival_ms(message) or 0, state)
        raise Unavailable(f"cannot write to {self._place.topic}: {error.str()}")

    def _read_to_end(self, afresh: bool = False) -> None:
        span = self._reader.span(self._place) if self._kafka.partitions(self._place.topic) else None
        if afresh or span is None or not 0 <= self._reader.positions.get(self._place, -1) <= span.stop:
            self._on_topic = {}
            self.history.clear()
            self._reader.assign({} if span is None else {self._place: span.start})
        deadline = time.monotonic() + 2 * TIMEOUT_S
        while span and self._reader.positions[self._place] < span.stop:
            if time.monotonic() > deadline:
                raise Unavailable(f"cannot read {self._place.topic} to its end")
            self._take(0.2)

    def _take(self, timeout_s: float) -> None:
        for event in filter(None, map(self._event_of, self._reader.take(timeout_s))):
            self.history.append((event.time_ms or None, event.state))
            self._on_topic[event.version] = event

    def _event_of(self, message: Message) -> Event | None:
        try:
            return Event(message.offset(), arrival_ms(message) or 0, _states.decode(message.value()))
        except InvalidMessage as error:
            if self._on_invalid and message.offset() > self._reported_offset:
                self._reported_offset = message.offset()
                self._on_invalid(message, error)
            return None

    def _learn(self, *sources: Iterable[Event]) -> None:
        """Other threads read the results, so each is replaced in one step."""
        latest = dict(self.latest)
        for event in chain(*sources):
            if not event.precedes(latest.get(event.version, event)):
                latest[event.version] = event
        self.latest = latest
        events = () if self.outage else latest.values()
        self.lost = [event for event in events if event.state.parameters and self._on_topic.get(event.version) != event]


def stateless_packages(stores: Stores, states: StateLog) -> dict[str, Version]:
    """The packages in Redis whose algorithm version has no known state. They were published, so that is lost."""
    versions = {}
    named = ({*event.state.packages, *event.state.wanted} for event in states.latest.values())
    unnamed = stores.cached().difference(*named)
    for package_id in filter(stores.serving.has, unnamed):
        with suppress(PackageError):  # A damaged one could not serve anyway.
            manifest = stores.serving.open(package_id).manifest
            versions[package_id] = manifest.algorithm, manifest.version
    return {package_id: version for package_id, version in versions.items() if version not in states.latest}


def missing_state(stores: Stores, states: StateLog, version: Version | None = None) -> str | None:
    """A message, if there are such packages, of this version or else of any."""
    found = sorted(
        package_id
        for package_id, of_version in stateless_packages(stores, states).items()
        if version in (None, of_version)
    )
    if states.outage or not found:
        return None
    return (
        f"{stores.cache} has the packages {', '.join(found)}, but no state of their algorithm is published: the "
        "parameters topic was emptied, or a first publish has not finished; `rankstream publish` the one to serve"
    )
