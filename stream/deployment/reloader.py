"""The reloader, which brings a worker to the desired state of each algorithm that it serves."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from rankstream.features.errors import RankstreamError, Unavailable
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.messages.states import Experiment
from rankstream.stream.deployment.heartbeats import Serving
from rankstream.stream.deployment.state_log import Event, StateLog, missing_state
from rankstream.stream.pool.protocol import Deployment, Refusal
from rankstream.stream.pool.supervisor import Pool
from rankstream.stream.stores.stores import Stores
from rankstream.stream.telemetry.logs import Throttle, facts

log = logging.getLogger(__name__)

_LOCK_WAIT_S = 3.0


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
        self.serving = {algorithm.name: Serving(algorithm.name, algorithm.version) for algorithm in algorithms}
        self.ready = asyncio.Event()
        """An event that is set once each algorithm has a verified package, or none that it should have."""
        self.refusals = dict.fromkeys(self.serving, 0)
        self.doubt: str | None = None
        """The reason that it cannot tell whether an algorithm should have a package."""
        self._applied: dict[str, Event] = {}
        self._warnings = Throttle(log)
        self._states, self._stores, self._pool, self._backfill = states, stores, pool, backfill
        self._waiting = set(self.serving)
        self._retry: set[str] = set()
        self._reported: set[tuple[str, int, str | None]] = set()
        """A refusal counts once for each event, however often it is tried again."""
        self._lock = asyncio.Lock()

    async def reconcile(self) -> None:
        """Act on the latest events, and try again what an outage held up."""
        async with self._lock:
            for name, serving in self.serving.items():
                event = self._states.latest.get((name, serving.version))
                if event is None and name in self._waiting:
                    await self._start_without_package(name, serving.version)
                elif event and (event != self._applied.get(name) or name in self._retry):
                    await self._apply(name, event)
            self._pool.forget_unused()
            if not self._waiting:
                self.ready.set()

    async def check_store(self) -> None:
        """Note whether the packages that serve could be put back into Redis."""
        async with self._lock:
            for name, serving in self.serving.items():
                self.serving[name] = replace(serving, store_trouble=await self._store_trouble(name))

    async def _store_trouble(self, name: str) -> str | None:
        deployment = self._pool.deployment
        package_ids = (
            Deployment({}, {}).changed(name, deployment.active.get(name), deployment.experiments.get(name)).ids
        )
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

    async def _apply(self, name: str, event: Event) -> None:
        self._retry.discard(name)
        self._applied[name], self.doubt = event, None
        current, running = self._pool.deployment.active.get(name), self._pool.deployment.experiments.get(name)
        # A worker that serves keeps its package after a refusal. One that does not tries the earlier ones.
        candidates: list[tuple[str | None, Experiment | None]] = [(event.state.parameters, event.state.running)]
        if not current:
            candidates = list(dict.fromkeys([*candidates, *((package, None) for package in event.state.packages)]))
        for package_id, experiment in candidates:
            is_served = (package_id, experiment) == (current, running)
            refusal = None if is_served else await self._swap(name, package_id, experiment)
            if refusal is None:
                if package_id != current:
                    log.info(
                        "%s now serves %s",
                        name,
                        f"package {package_id}" if package_id else "no package",
                        extra=facts("swapped", algorithm=name, parameters=package_id),
                    )
                    self.serving[name] = self.serving[name].accepting(package_id)
                self._waiting.discard(name)
                break
            if (name, event.offset, package_id) not in self._reported:
                self._reported = {entry for entry in self._reported if entry[0] != name or entry[1] == event.offset}
                self._reported.add((name, event.offset, package_id))
                self.refusals[name] += 1
                log.error(
                    "%s refuses package %s: %s",
                    name,
                    refusal.parameters,
                    refusal.reason,
                    extra=facts("refused", algorithm=name, parameters=refusal.parameters),
                )
            if refusal.is_retryable:
                self._retry.add(name)
            if package_id == event.state.parameters:
                self.serving[name] = self.serving[name].refusing(refusal)
        current, running = self._pool.deployment.active.get(name), self._pool.deployment.experiments.get(name)
        trouble = await self._store_trouble(name)
        self.serving[name] = replace(
            self.serving[name], parameters=current, experiment=running, offset=event.offset, store_trouble=trouble
        )

    async def _swap(self, name: str, package_id: str | None, experiment: Experiment | None) -> Refusal | None:
        for needed in Deployment({}, {}).changed(name, package_id, experiment).ids:
            try:
                await asyncio.to_thread(self.refill, needed, _LOCK_WAIT_S)
                await asyncio.to_thread(self._backfill, needed)
                self._pool.manifests[needed] = (await asyncio.to_thread(self._stores.serving.open, needed)).manifest
            except (RankstreamError, OSError) as error:
                return Refusal.because(needed, error, isinstance(error, Unavailable | OSError))
        return await self._pool.swap(name, package_id, experiment)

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
