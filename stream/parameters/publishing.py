"""Changes what workers serve, and waits for their verdicts: publish, rollback, retire."""

import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from rankstream.features.errors import RankstreamError, suggest
from rankstream.models.errors import PackageError, Unavailable
from rankstream.models.packages.package import Package
from rankstream.models.wire.messages import DesiredState
from rankstream.stream.handler import Refusal
from rankstream.stream.kafka import Kafka
from rankstream.stream.parameters.heartbeats import INTERVAL_S, Serving, needed_packages, read_heartbeats
from rankstream.stream.parameters.states import Event, StateLog, Version
from rankstream.stream.parameters.stores import Stores
from rankstream.stream.settings import Settings

KEPT_FOR_ROLLBACK = 3
_OUTAGE_S = 15.0
"""How long a worker may go on trying, where an outage keeps it from loading a package."""


class Change(NamedTuple):
    state: DesiredState
    workers: list[str]
    """Those that have accepted it: all the live ones that run this algorithm version."""


class Publisher:
    """`timeout_s` bounds the wait for another publisher, and again the wait for the verdicts."""

    def __init__(self, settings: Settings, timeout_s: float = 300.0) -> None:
        self._timeout_s = timeout_s
        self.stores = Stores(settings)
        self._kafka = Kafka(settings)
        self._kafka.ensure_topics([settings.topic("parameters")])

    def serving(self, name: str, version: str) -> Package | None:
        """From the package store."""
        with StateLog(self._kafka) as states:
            package_id = _state(states, (name, version)).parameters
        return self.stores.source.open(package_id) if package_id else None

    def publish(self, package: Package, replacing: str | None = None) -> Change:
        """The package is complete in both stores before any worker hears of it.

        `replacing` is the id of the package that must still be the published one, or empty for none.
        """

        def decide(states: StateLog) -> DesiredState:
            state = _state(states, (package.manifest.algorithm, package.manifest.version))
            if replacing not in (None, state.parameters or ""):
                raise RankstreamError(f"package {state.parameters} was published meanwhile, so this one is not")
            self.stores.put(package)
            return succeeded_by(state, package.id)

        return self._change(decide)

    def rollback(self, name: str, version: str | None = None) -> Change:
        def decide(state: DesiredState) -> DesiredState:
            if not state.previous:
                raise RankstreamError(f"{name} version {state.version} has no earlier package to go back to")
            self.stores.refill(state.previous[0])
            return replace(state, parameters=state.previous[0], previous=state.previous[1:])

        return self.amend(name, version, decide)

    def amend(self, name: str, version: str | None, decide: Callable[[DesiredState], DesiredState]) -> Change:
        """Change the state of an algorithm that has a package."""
        return self._change(lambda states: decide(_state(states, self._find(states, name, version))))

    def retire(self, name: str, version: str) -> Change:
        """Let the packages of a version that no worker runs leave Redis."""

        def decide(states: StateLog) -> DesiredState:
            if workers := self._workers(self._find(states, name, version)):
                raise RankstreamError(f"{name} version {version} still runs on {', '.join(workers)}")
            return DesiredState(name, version, None)

        return self._change(decide)

    def _change(self, decide: Callable[[StateLog], DesiredState]) -> Change:
        with self.stores.serving.lock(self._timeout_s), StateLog(self._kafka) as states:
            published = filter(None, (event.state.parameters for event in states.latest.values()))
            if not all(map(self.stores.serving.has, published)):
                time.sleep(2 * INTERVAL_S)  # What lost a package lost the heartbeats too, and they must be back.
            self._check_heard()
            state = decide(states)
            before = _state(states, (state.algorithm, state.version))
            verdicts = self._verdicts(states.emit(state))
            refusals = {worker: entry for worker, entry in verdicts.items() if not entry.follows(state)}
            if refusals:
                self._verdicts(states.emit(before))
            self.stores.retain(needed_packages(states.latest.values(), self.stores.serving))
        for worker, entry in refusals.items():
            refusal = entry.refusal or Refusal(state.parameters or "", "it gave no reason")
            kept = f"package {before.parameters}" if before.parameters else "no package"
            raise PackageError(
                f"worker {worker} refuses package {refusal.parameters}: {refusal.reason}. "
                f"The state is restored to {kept}"
            )
        return Change(state, list(verdicts))

    def _check_heard(self) -> None:
        """Workers on another Redis would follow the event, and their refusal would go unheard."""
        group, store = self._kafka.settings.default_group, self.stores.serving
        deadline = time.monotonic() + _OUTAGE_S  # Longer than a killed worker stays in its group.
        while not store.heartbeats() and self._kafka.has_members(group):
            if time.monotonic() > deadline:
                raise Unavailable(f"the group {group} has workers, but {store} has no heartbeat; use their --redis")
            time.sleep(0.2)

    def _verdicts(self, event: Event) -> dict[str, Serving]:
        deadline, grace = (time.monotonic() + limit for limit in (self._timeout_s, min(self._timeout_s, _OUTAGE_S)))
        wanted = {event.state.parameters, *(variant.parameters for variant in event.state.variants)}
        while True:
            workers = self._workers((event.state.algorithm, event.state.version))
            silent = [worker for worker, entry in workers.items() if entry.offset < event.offset]
            refusals = (entry.refusal for entry in workers.values() if not entry.follows(event.state))
            retrying = any(one and one.passing and one.parameters in wanted for one in refusals)
            if not silent and not (retrying and time.monotonic() < grace):
                return workers
            if silent and time.monotonic() > deadline:
                raise Unavailable(
                    f"the event is published, but {', '.join(silent)} gave no verdict in {self._timeout_s:g} s; "
                    "see `rankstream status`"
                )
            time.sleep(0.05)

    def _workers(self, version: Version) -> dict[str, Serving]:
        return {
            heartbeat.worker: entry
            for heartbeat in read_heartbeats(self.stores.serving)
            for entry in heartbeat.serving
            if (entry.algorithm, entry.version) == version
        }

    def _find(self, states: StateLog, name: str, version: str | None) -> Version:
        published = [key for key, event in states.latest.items() if event.state.parameters]
        versions = [key for key in published if key[0] == name and version in (None, key[1])]
        if not versions:
            if version and (others := [key[1] for key in published if key[0] == name]):
                raise RankstreamError(f"nothing is published for {name} version {version}; {suggest(version, others)}")
            raise RankstreamError(f"nothing is published for {name}; {suggest(name, {key[0] for key in published})}")
        if len(versions) > 1 and len(live := list(filter(self._workers, versions))) == 1:
            return live[0]
        if len(versions) > 1:
            raise RankstreamError(f"{name} has the versions {', '.join(v for _, v in versions)}; add --version")
        return versions[0]


def _state(states: StateLog, version: Version) -> DesiredState:
    event = states.latest.get(version)
    return event.state if event else DesiredState(*version, None)


def succeeded_by(state: DesiredState, package_id: str) -> DesiredState:
    previous = [earlier for earlier in state.packages if earlier != package_id]
    return replace(state, parameters=package_id, previous=tuple(previous[:KEPT_FOR_ROLLBACK]))
