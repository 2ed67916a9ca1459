"""The reloader, which brings a worker to the desired state of each algorithm that it serves."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from rankstream.features.errors import RankstreamError, Unavailable
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.messages.states import DesiredState, Experiment, leading
from rankstream.stream.deployment.heartbeats import Serving
from rankstream.stream.deployment.state_log import Event, StateLog, Version, missing_state
from rankstream.stream.pool.protocol import Deployment, Refusal, Swap
from rankstream.stream.pool.supervisor import Pool
from rankstream.stream.stores.stores import Stores
from rankstream.stream.telemetry.logs import Throttle, facts

log = logging.getLogger(__name__)

_LOCK_WAIT_S = 3.0


class _Choice(NamedTuple):
    """A package to serve, with the experiment that runs beside it."""

    package_id: str | None
    experiment: Experiment | None


def _package_ids(name: str, choice: _Choice) -> list[str]:
    return Deployment({}, {}).changed(name, *choice).ids


class Reloader:
    """One worker's record of what it serves, which swaps the pool's packages when the desired state changes."""

    def __init__(
        self,
        algorithms: Iterable[Algorithm],
        states: StateLog,
        stores: Stores,
        pool: Pool,
        backfill: Callable[[str], None],
    ) -> None:
        self.serving = {(one.name, one.version): Serving(one.name, one.version) for one in algorithms}
        """What it serves of each version, or has verified of one that is on standby."""
        self.ready = asyncio.Event()
        """An event that is set once each algorithm has a verified package, or none that it should have."""
        self.refusals = {name: 0 for name, _ in self.serving}
        self.doubt: str | None = None
        """The reason that it cannot tell whether an algorithm should have a package."""
        self._applied: dict[Version, tuple[Event, bool]] = {}
        """The last event that it has acted on for each version, and whether that version was to serve."""
        self._warnings = Throttle(log)
        self._states, self._stores, self._pool, self._backfill = states, stores, pool, backfill
        self._waiting = set(self.refusals)
        self._retry: set[Version] = set()
        self._reported: set[tuple[Version, int, str | None]] = set()
        """A refusal counts once for each event, however often it is tried again."""
        self._lock = asyncio.Lock()

    async def reconcile(self) -> None:
        """Act on the latest events, and try again what an outage held up."""
        async with self._lock:
            for name in self.refusals:
                await self._reconcile(name)
            self._pool.forget_unused()
            if not self._waiting:
                self.ready.set()

    async def check_store(self) -> None:
        """Note whether the packages that serve could be put back into Redis."""
        async with self._lock:
            for version, serving in self.serving.items():
                self.serving[version] = replace(serving, store_trouble=await self._store_trouble(serving))

    async def _reconcile(self, name: str) -> None:
        """The version that is to serve comes first. The others' packages are only verified."""
        latest, versions = self._states.latest, [version for version in self.serving if version[0] == name]
        states = [latest[version].state if version in latest else DesiredState(*version, None) for version in versions]
        leader = name, leading(states).version
        for version in dict.fromkeys([leader, *versions]):
            event = latest.get(version)
            # Where the leader's package has been refused, the version that still serves follows its own events.
            is_leader = version == leader or bool(event and event.state.parameters and version == self._served(leader))
            if event is None and is_leader and name in self._waiting:
                await self._start_without_package(*version)
            elif event and (self._applied.get(version) != (event, is_leader) or version in self._retry):
                await self._apply(event, is_leader)
            for other in versions:
                self.serving[other] = replace(self.serving[other], is_standby=other != self._served(leader))

    def _served(self, leader: Version) -> Version:
        """The version whose package the pool serves, or with none the leader."""
        package_id = self._pool.deployment.active.get(leader[0])
        return (leader[0], self._pool.version_of(package_id)) if package_id else leader

    async def _store_trouble(self, serving: Serving) -> str | None:
        package_ids = _package_ids(serving.algorithm, _Choice(serving.parameters, serving.experiment))
        return await asyncio.to_thread(self._stores.why_no_refill, package_ids)

    async def _start_without_package(self, name: str, version: str) -> None:
        """Only if it is certain that none was ever published."""
        try:
            unexplained = partial(missing_state, self._stores, self._states, (name, version))
            self.doubt = self._states.outage or await asyncio.to_thread(unexplained)
        except Unavailable as error:
            self.doubt = str(error)
        if self.doubt:
            self._warnings.warning("states", self.doubt)
        else:
            message = "no package is published for %s version %s: answering degraded"
            log.warning(message, name, version, extra=facts("no_parameters", algorithm=name))
            self._waiting.discard(name)

    async def _apply(self, event: Event, is_leader: bool) -> None:
        version, state = event.version, event.state
        self._retry.discard(version)
        self._applied[version] = event, is_leader
        current = self._current(version, is_leader)
        if is_leader:
            self.doubt = None
        # A worker that serves keeps its package after a refusal. One that does not tries the earlier ones.
        choices = [_Choice(state.parameters, state.running)]
        if is_leader and state.algorithm not in self._pool.deployment.active:
            choices = list(dict.fromkeys([*choices, *(_Choice(package_id, None) for package_id in state.packages)]))
        for choice in choices:
            refusal = None if choice == current else await self._swap(version, choice, is_leader)
            if refusal is None:
                self._accept(version, choice, current, is_leader)
                current = choice
                break
            self._refuse(event, choice, refusal)
        serving = replace(self.serving[version], parameters=current.package_id, experiment=current.experiment)
        self.serving[version] = replace(serving, offset=event.offset, store_trouble=await self._store_trouble(serving))

    def _current(self, version: Version, is_leader: bool) -> _Choice:
        """What the pool serves of a version that is to serve, or what has been verified of another."""
        name, deployment = version[0], self._pool.deployment
        if not is_leader:
            return _Choice(self.serving[version].parameters, self.serving[version].experiment)
        package_id = deployment.active.get(name)
        if package_id and self._pool.version_of(package_id) != version[1]:
            return _Choice(None, None)
        return _Choice(package_id, deployment.experiments.get(name))

    def _accept(self, version: Version, choice: _Choice, former: _Choice, is_leader: bool) -> None:
        name, package_id = version[0], choice.package_id
        if package_id != former.package_id:
            self.serving[version] = self.serving[version].accepting(package_id)
            if is_leader:
                served = f"package {package_id}" if package_id else "no package"
                log.info(
                    "%s now serves %s", name, served, extra=facts("swapped", algorithm=name, parameters=package_id)
                )
        if is_leader:
            self._waiting.discard(name)

    def _refuse(self, event: Event, choice: _Choice, refusal: Refusal) -> None:
        version, name = event.version, event.state.algorithm
        if (version, event.offset, choice.package_id) not in self._reported:
            self._reported = {entry for entry in self._reported if entry[0] != version or entry[1] == event.offset}
            self._reported.add((version, event.offset, choice.package_id))
            self.refusals[name] += 1
            known = facts("refused", algorithm=name, parameters=refusal.parameters)
            log.error("%s refuses package %s: %s", name, refusal.parameters, refusal.reason, extra=known)
        if refusal.is_retryable:
            self._retry.add(version)
        if choice.package_id == event.state.parameters:
            self.serving[version] = self.serving[version].refusing(refusal)

    async def _swap(self, version: Version, choice: _Choice, is_leader: bool) -> Refusal | None:
        name = version[0]
        for needed in _package_ids(name, choice):
            try:
                await asyncio.to_thread(self.refill, needed, _LOCK_WAIT_S)
                await asyncio.to_thread(self._backfill, needed)
                self._pool.manifests[needed] = (await asyncio.to_thread(self._stores.serving.open, needed)).manifest
            except (RankstreamError, OSError) as error:
                return Refusal.because(needed, error, isinstance(error, Unavailable | OSError))
        has_other_versions = sum(other == name for other, _ in self.serving) > 1
        return await self._pool.swap(Swap(name, *choice, version[1] if has_other_versions else None, not is_leader))

    def refill(self, package_id: str, wait_s: float) -> None:
        """Put a package back into Redis if it is lost. The lock lets one worker do so while the others go on."""
        if not self._stores.serving.has(package_id):
            with self._stores.serving.lock(wait_s):
                if self._stores.refill(package_id):
                    log.info(
                        "refilled %s with package %s",
                        self._stores.serving,
                        package_id,
                        extra=facts("refilled", parameters=package_id),
                    )
