"""The publisher, which changes what workers serve and waits for their verdicts."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from rankstream.features.errors import RankstreamError, Unavailable, suggest
from rankstream.models.errors import PackageError
from rankstream.models.packages.lineage import check_keeps_model
from rankstream.models.packages.package import Package
from rankstream.ranking.messages.states import DesiredState, Takeover, Variant, leading
from rankstream.stream.deployment.heartbeats import INTERVAL_S, Serving, needed_packages, read_heartbeats
from rankstream.stream.deployment.state_log import Event, StateLog, Version, stateless_packages
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.settings import Settings
from rankstream.stream.stores.stores import Stores

KEPT_FOR_ROLLBACK = 3
_REBUILDS = 5
_OUTAGE_S = 15.0
"""How long a worker may go on trying, where an outage keeps it from loading a package."""


class Change(NamedTuple):
    """A state that the workers have accepted."""

    state: DesiredState
    workers: list[str]
    """The workers that have accepted it, which are all the live ones that run this algorithm version."""
    is_standby: bool = False
    """Whether they all serve another version of the algorithm."""


class Superseded(RankstreamError):
    """The state has changed since the package was built from it."""


class Publisher:
    """A writer of desired states. `timeout_s` bounds the wait for another publisher, and again that for verdicts."""

    def __init__(self, settings: Settings, timeout_s: float = 300.0) -> None:
        self._timeout_s = timeout_s
        self.stores = Stores(settings)
        self._kafka = Kafka(settings)

    def state(self, name: str, version: str) -> DesiredState:
        """The desired state of an algorithm version."""
        with self._states() as states:
            return _state(states, (name, version))

    def check_served(self, name: str, version: str) -> None:
        """Refuse a version on standby, or a job that renews its packages would silently leave the served one to age."""
        if _is_on_standby(self._workers((name, version))):
            raise RankstreamError(f"the workers serve another version of {name} than {version}; give the code of that")

    def package_of(self, state: DesiredState) -> Package | None:
        """The package that a state publishes, from the package store."""
        return self.stores.package(state.parameters) if state.parameters else None

    def publish(
        self,
        package: Package,
        replacing: DesiredState | None = None,
        force: bool = False,
        variants: Mapping[str, Package] | None = None,
    ) -> Change:
        """Make the workers serve a package. It is complete in both stores before any of them hears of it.

        Raises Superseded unless the state is still `replacing`. With `force`, it may undo a retraining. The new
        packages of some `variants` of the experiment are part of the same change.
        """

        def decide(states: StateLog) -> list[DesiredState]:
            state = _state(states, (package.manifest.algorithm, package.manifest.version))
            if replacing not in (None, state):
                raise Superseded(f"package {state.parameters} was published meanwhile, so this one is not")
            if not force and state.parameters and self.stores.serving.has(state.parameters):
                check_keeps_model(package, self.stores.serving.open(state.parameters))
            for new in (package, *(variants or {}).values()):
                self.stores.put(new)
            ids = {name: new.id for name, new in (variants or {}).items()}
            arms = tuple(replace(arm, parameters=ids.get(arm.name, arm.parameters)) for arm in state.variants)
            return [succeeded_by(replace(state, variants=arms), package.id, self._refused(state))]

        return self._change(decide)

    def publish_over(
        self,
        name: str,
        version: str,
        build: Callable[[DesiredState], Package],
        variants: Mapping[str, Package] | None = None,
    ) -> Change:
        """Publish what `build` makes from the present state, and build again if that changes meanwhile."""
        for _ in range(_REBUILDS):
            with suppress(Superseded):
                state = self.state(name, version)
                return self.publish(build(state), replacing=state, variants=variants)
        raise Superseded(f"{name} was published {_REBUILDS} times while this package was built, so this one is not")

    def rollback(self, name: str, version: str | None = None) -> Change:
        """Go back to the latest earlier package that the workers accept, or to the version that this one replaced."""

        def decide(states: StateLog) -> Iterator[DesiredState]:
            state = _state(states, self._find(states, name, version))
            earlier = [package_id for package_id in state.previous if package_id not in self._refused(state)]
            takeover = state.takeover if _leading(states, name) == state else None
            if takeover and (takeover.parameters == state.parameters or not earlier):
                yield self._restored(states, (name, takeover.former_version))
                return
            if not earlier:
                raise RankstreamError(f"{name} version {state.version} has no earlier package to go back to")
            for position, package_id in enumerate(earlier, 1):
                self.stores.refill(package_id)
                yield replace(state, parameters=package_id, previous=tuple(earlier[position:]))

        return self._change(decide)

    def _restored(self, states: StateLog, version: Version) -> DesiredState:
        """The state in which a version that was replaced serves again."""
        state = _state(states, version)
        if not state.parameters:
            raise RankstreamError(f"{version[0]} version {version[1]} is retired, so publish a package of it first")
        leader = version[0], _leading(states, version[0]).version
        for worker in self._workers(leader).keys() - self._workers(version):
            raise RankstreamError(
                f"worker {worker} lacks the code of {version[0]} version {version[1]}; deploy it first"
            )
        self.stores.refill(state.parameters)
        return _as_leader(states, replace(state, variants=(), experiment=""))

    def promote(self, name: str, former_version: str, variant: Variant) -> Change:
        """Publish a variant's package under its own version, and make that serve in place of the former one."""

        def decide(states: StateLog) -> list[DesiredState]:
            state = succeeded_by(_state(states, (name, variant.version)), variant.parameters)
            takeover = Takeover(former_version, variant.parameters)
            return [_as_leader(states, replace(state, takeover=takeover, variants=(), experiment=""))]

        return self._change(decide)

    def find(self, name: str, version: str | None) -> DesiredState:
        """The state of an algorithm that has a package: in this version, or else in the one that serves."""
        with self._states() as states:
            return _state(states, self._find(states, name, version))

    def amend(self, name: str, version: str | None, decide: Callable[[DesiredState], DesiredState]) -> Change:
        """Change the state of an algorithm that has a package."""
        return self._change(lambda states: [decide(_state(states, self._find(states, name, version)))])

    def retire(self, name: str, version: str) -> Change:
        """Let the packages of a version that no worker runs leave Redis."""

        def decide(states: StateLog) -> list[DesiredState]:
            workers = self._workers(self._find(states, name, version))
            if workers:
                raise RankstreamError(f"{name} version {version} still runs on {', '.join(workers)}")
            return [DesiredState(name, version, None)]

        return self._change(decide)

    @contextmanager
    def _states(self) -> Iterator[StateLog]:
        with StateLog(self._kafka, self.stores.serving) as states:
            if states.outage:
                raise Unavailable(states.outage)
            yield states

    def _change(self, decide: Callable[[StateLog], Iterable[DesiredState]]) -> Change:
        """Try the states that `decide` gives, until one is accepted. If none is, the old one is restored."""
        with self.stores.serving.lock(self._timeout_s) as confirm_lock, self._states() as states:
            published = filter(None, (event.state.parameters for event in states.latest.values()))
            if not all(map(self.stores.serving.has, published)):
                time.sleep(2 * INTERVAL_S)  # What lost a package lost the heartbeats too, and they must be back.
            self._check_heard()

            def attempt(state: DesiredState) -> dict[str, Serving]:
                return self._verdicts(states, states.emit(state, confirm_lock), confirm_lock)

            # A variant's package may be of a version with no state, and must not count as such once it is dropped.
            stateless = stateless_packages(self.stores, states).keys()
            before, objection, change = None, None, None
            for state in decide(states):
                before = before or _state(states, (state.algorithm, state.version))
                for lost in (event for event in states.lost if event.state != before):
                    states.emit(lost.state, confirm_lock)
                verdicts = attempt(state)
                objection = _objection(before, state, verdicts)
                if not objection:
                    change = Change(state, list(verdicts), _is_on_standby(verdicts))
                    break
                attempt(before)
            needed = needed_packages(states.latest.values(), self.stores.serving)
            needed |= stateless & stateless_packages(self.stores, states).keys()
            confirm_lock()
            self.stores.retain(needed)
        if change is None:
            kept = f"package {before.parameters}" if before and before.parameters else "no package"
            raise PackageError(f"{objection}. The state is restored to {kept}")
        return change

    def _check_heard(self) -> None:
        """Workers on another Redis would follow the event, and their refusal would go unheard."""
        group, store = self._kafka.settings.default_group, self.stores.serving
        deadline = time.monotonic() + _OUTAGE_S  # Longer than a killed worker stays in its group.
        while not store.heartbeats() and self._kafka.has_members(group):
            if time.monotonic() > deadline:
                raise Unavailable(f"the group {group} has workers, but {store} has no heartbeat; use their --redis")
            time.sleep(0.2)

    def _verdicts(self, states: StateLog, event: Event, confirm_lock: Callable[[], None]) -> dict[str, Serving]:
        deadline, grace = (time.monotonic() + limit for limit in (self._timeout_s, min(self._timeout_s, _OUTAGE_S)))
        while True:
            workers = self._workers(event.version)
            confirm_lock()
            event = states.latest[event.version] if states.latest[event.version].state == event.state else event
            silent = [worker for worker, entry in workers.items() if not entry.has_judged(event)]
            refusals = (entry.refusal for entry in workers.values() if not entry.follows(event.state))
            retrying = any(
                refusal and refusal.is_retryable and refusal.parameters in event.state.wanted for refusal in refusals
            )
            if not silent and not (retrying and time.monotonic() < grace):
                return workers
            if states.latest[event.version] != event:
                raise Superseded("the event is published, but a later one has replaced it; see `rankstream status`")
            if silent and time.monotonic() > deadline:
                raise Unavailable(
                    f"the event is published, but {', '.join(silent)} gave no verdict in {self._timeout_s:g} s; "
                    "see `rankstream status`"
                )
            states.poll(0.05)

    def _workers(self, version: Version) -> dict[str, Serving]:
        return {
            heartbeat.worker: entry
            for heartbeat in read_heartbeats(self.stores.serving)
            for entry in heartbeat.serving
            if (entry.algorithm, entry.version) == version
        }

    def _refused(self, state: DesiredState) -> set[str]:
        """The packages that every live worker has refused for good."""
        refusals = [
            {refusal.parameters for refusal in entry.refusals if not refusal.is_retryable} - {entry.parameters or ""}
            for entry in self._workers((state.algorithm, state.version)).values()
        ]
        return set.intersection(*refusals) if refusals else set()

    def _find(self, states: StateLog, name: str, version: str | None) -> Version:
        published = [key for key, event in states.latest.items() if event.state.parameters]
        of_name = [key for key in published if key[0] == name]
        if not of_name:
            raise RankstreamError(f"nothing is published for {name}; {suggest(name, {key[0] for key in published})}")
        numbers = [number for _, number in of_name]
        if version:
            if version not in numbers:
                raise RankstreamError(f"nothing is published for {name} version {version}; {suggest(version, numbers)}")
            return name, version
        served = [key for key in of_name if not all(entry.is_standby for entry in self._workers(key).values())]
        served = [key for key in served if states.latest[key].state.running] or served
        if len(served or of_name) == 1:
            return (served or of_name)[0]
        if not served and _leading(states, name).precedence:
            return name, _leading(states, name).version
        raise RankstreamError(f"{name} has the versions {', '.join(numbers)}; add --version")


def _state(states: StateLog, version: Version) -> DesiredState:
    event = states.latest.get(version)
    return event.state if event else DesiredState(*version, None)


def _is_on_standby(workers: Mapping[str, Serving]) -> bool:
    return bool(workers) and all(entry.is_standby for entry in workers.values())


def _leading(states: StateLog, name: str) -> DesiredState:
    return leading([event.state for event in states.latest.values() if event.state.algorithm == name])


def _as_leader(states: StateLog, state: DesiredState) -> DesiredState:
    return replace(state, precedence=_leading(states, state.algorithm).precedence + 1)


def _objection(before: DesiredState, state: DesiredState, verdicts: Mapping[str, Serving]) -> str | None:
    """Why the state may not stand. A lost package store stops only new packages, and never a rollback."""
    for worker, entry in verdicts.items():
        if entry.refusal and not entry.follows(state):
            return f"worker {worker} refuses package {entry.refusal.parameters}: {entry.refusal.reason}"
    troubles = [entry.store_trouble for entry in verdicts.values()]
    if troubles and all(troubles) and state.wanted - {*before.wanted, *before.previous}:
        return (
            f"no worker could put the package back if Redis lost it: for them, {troubles[0]}. "
            "Give the workers and this command one --packages, which all can read"
        )
    return None


def succeeded_by(state: DesiredState, package_id: str, refused: Set[str] = frozenset()) -> DesiredState:
    """The state in which a package takes the published one's place, which is kept for a rollback."""
    previous = [earlier for earlier in state.packages if earlier != package_id and earlier not in refused]
    return replace(state, parameters=package_id, previous=tuple(previous[:KEPT_FOR_ROLLBACK]))
