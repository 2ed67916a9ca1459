"""The processes that rank, and the swap that moves them all to a new package between two batches."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import starmap

import loky

from rankstream.features.errors import RankstreamError
from rankstream.features.kernels import load_kernels
from rankstream.features.runtime.stats import BatchStats
from rankstream.models.packages.manifest import Manifest
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.formats.schemas.catalog import Catalog
from rankstream.ranking.messages.responses import Problem, Record
from rankstream.ranking.pipeline.binding import BoundProgram, crash_safe
from rankstream.ranking.pipeline.routes import Routes
from rankstream.ranking.pipeline.runner import answer
from rankstream.stream.pool.executor import Executor
from rankstream.stream.pool.handle import Process, ProcessDied
from rankstream.stream.pool.protocol import RANK, Deployment, ProcessConfig, Refusal, Reply, Swap, Task, Work
from rankstream.stream.settings import WorkerOptions
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_LOAD_TIMEOUT_S = 300.0
_RETRY_S = 1.0
_START_ATTEMPTS = 3

Deliver = Callable[[int, Reply], None]
"""A function that takes the answers to some of a batch's records, from this position on."""


class _Pool:
    size, restarts = 1, 0

    def __init__(self) -> None:
        self.deployment = Deployment({}, {})
        self.schemas = Catalog()
        """The schemas of framed requests. Each process is sent those that it lacks with its next batch."""
        self.manifests: dict[str, Manifest] = {}
        """The manifests of the deployment's packages by id. Add a package's before `swap`."""

    @property
    def packages(self) -> dict[str, Manifest]:
        """The manifest of each algorithm's published package, by id."""
        return {package_id: self.manifests[package_id] for package_id in self.deployment.active.values()}

    def version_of(self, package_id: str) -> str:
        """The algorithm version of one of the deployment's packages."""
        return self.manifests[package_id].version

    def forget_unused(self) -> None:
        """Drop the manifests of packages that do not serve."""
        self.manifests = {package_id: self.manifests[package_id] for package_id in self.deployment.ids}


class ProcessPool(_Pool):
    """A pool of processes. One that dies or stalls is replaced, and its batch is tried one request at a time."""

    def __init__(self, config: ProcessConfig, size: int, stall_timeout_s: float) -> None:
        super().__init__()
        self.size = size
        self._config, self._stall_timeout_s, self._algorithms = config, stall_timeout_s, config.algorithms()
        self._crash_safe: tuple[Deployment, Routes] | None = None
        self._ready: set[Process] = set()
        self._idle: list[Process] = []
        self._changed = asyncio.Condition()
        self._loading = asyncio.Lock()
        self._warnings = Throttle(log)
        self._outage: str | None = None
        """Why a new process cannot load the active packages."""

    async def run(self) -> None:
        """Keeps the pool full until it is cancelled. Raises if the code or a package no longer loads."""
        keepers = [asyncio.create_task(self._keep_one()) for _ in range(self.size)]
        try:
            await asyncio.gather(*keepers)
        finally:
            for keeper in keepers:
                keeper.cancel()
            await asyncio.wait(keepers)

    async def started(self) -> None:
        """Wait until every process is ready."""
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._ready) == self.size)

    async def answer(self, records: Sequence[Record], deliver: Deliver) -> None:
        """Deliver an answer to each record, even if a process dies."""
        result = await self.attempt(records)
        if isinstance(result, Reply):
            deliver(0, result)
            return
        for position, record in enumerate(records):
            result = await self.attempt([record])
            if isinstance(result, Problem):
                await asyncio.to_thread(load_kernels)  # From the cache. Only this rare path needs them here.
                result = Reply(answer([record], self._crash_safe_routes(), failure=result), BatchStats())
            deliver(position, result)

    async def swap(self, swap: Swap) -> Refusal | None:
        """Serve this from the next batch on, if every process can verify its packages."""
        while True:
            async with self._loading:
                if self._ready or swap.package_id is None:
                    return await self._swap(swap)
                if self._outage and swap.is_standby:
                    return Refusal.because(swap.package_id, self._outage, is_retryable=True)
                if self._outage:
                    # Nothing can load the old package, so the next process may as well start without it.
                    self.deployment = Swap(swap.algorithm, None).applied_to(self.deployment)
            await asyncio.sleep(0.05)

    def _crash_safe_routes(self) -> Routes:
        """The routes on which this process itself answers a request that no pool process could."""

        def program_of(algorithm: Algorithm, package_id: str | None) -> BoundProgram:
            settings = Hyperparameters.of(self.manifests[package_id]) if package_id else None
            return crash_safe(algorithm, package_id, settings)

        if self._crash_safe is None or self._crash_safe[0] != self.deployment:
            routes = self._config.routes(self.deployment, self._algorithms, program_of, self.version_of, self.schemas)
            self._crash_safe = self.deployment, routes
        return self._crash_safe[1]

    async def _swap(self, swap: Swap) -> Refusal | None:
        processes, refusal = list(self._ready), None
        for entry in swap.to_verify(self.deployment):
            refusal = refusal or await self._verdict(processes, *entry)
        if not refusal:
            self.deployment = swap.applied_to(self.deployment)
        for process in processes:
            with suppress(ProcessDied):
                await process.retain(self.deployment.ids)
        return refusal

    async def attempt(self, records: Sequence[Record], task: Task = RANK) -> Reply | Problem:
        """The reply to one try at a batch, or the reason that there is none."""
        while not self._idle:
            if self._outage and not self._ready:
                return Problem("lookup_failed", self._outage)
            async with self._changed:
                await self._changed.wait_for(lambda: self._idle or (self._outage and not self._ready))
        process = self._idle.pop()
        schemas = self.schemas.definitions[process.schema_count :]
        process.schema_count += len(schemas)
        try:
            async with asyncio.timeout(self._stall_timeout_s):
                reply = await process.answer(Work(list(records), self.deployment, task, schemas))
        except (ProcessDied, TimeoutError) as error:
            self._ready.discard(process)
            if isinstance(error, TimeoutError):
                process.kill()
                return Problem("stalled", f"ranking the request took more than {self._stall_timeout_s:g} s")
            return Problem("crashed", f"the process that ranked the request ended: {await process.cause_of_death()}")
        if process in self._ready:
            self._idle.append(process)
            await self._notify()
        return reply

    async def _keep_one(self) -> None:
        failures = 0
        while True:
            process = await Process.spawn()
            try:
                failures += 1
                with suppress(ProcessDied):
                    await process.load(self._config)
                    await self._enlist(process)
                    failures = 0
                ending = await process.ended()
            finally:
                self._ready.discard(process)
                self._idle = [other for other in self._idle if other is not process]
                process.kill()
                await process.ended()
            if failures == _START_ATTEMPTS:
                raise RankstreamError(f"pool processes keep ending as they start: {ending}")
            self.restarts += 1
            self._warnings.warning("process_ended", f"pool process {process.pid} ended ({ending}); starting another")

    async def _enlist(self, process: Process) -> None:
        while True:
            async with self._loading:
                verdicts = [await _prepare(process, *entry) for entry in self.deployment.packages]
                refusal = next(filter(None, verdicts), None)
                if isinstance(refusal, ProcessDied):
                    raise refusal
                if refusal and not refusal.is_retryable:
                    raise RankstreamError(f"a new process refuses package {refusal.parameters}: {refusal.reason}")
                self._outage = refusal.reason if refusal else None
                if refusal is None:
                    self._ready.add(process)
                    self._idle.append(process)
            await self._notify()
            if refusal is None:
                return
            await asyncio.sleep(_RETRY_S)

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    async def _verdict(self, processes: Sequence[Process], algorithm: str, package_id: str) -> Refusal | None:
        verdicts = await asyncio.gather(*(_prepare(process, algorithm, package_id) for process in processes))
        refusal = next((verdict for verdict in verdicts if isinstance(verdict, Refusal)), None)
        if refusal:
            return refusal
        if not any(verdicts):
            return None
        # A request may have ended that process, or the package may have. One that serves nothing can tell.
        trial = await Process.spawn()
        try:
            with suppress(ProcessDied):
                await trial.load(self._config)
            verdict = await _prepare(trial, algorithm, package_id)
            if isinstance(verdict, ProcessDied):
                return Refusal(package_id, f"a process ended while it loaded it: {await trial.cause_of_death()}")
            return verdict
        except RankstreamError as error:
            return Refusal.because(package_id, error)
        finally:
            trial.kill()
            await trial.ended()


async def _prepare(process: Process, algorithm: str, package_id: str) -> Refusal | ProcessDied | None:
    try:
        async with asyncio.timeout(_LOAD_TIMEOUT_S):
            return await process.prepare(algorithm, package_id)
    except TimeoutError:
        process.kill()
        return Refusal(package_id, f"loading it took more than {_LOAD_TIMEOUT_S:g} s")
    except ProcessDied as death:
        return death


class InlinePool(_Pool):
    """A pool that ranks on the worker's main thread, where a debugger or a profiler sees it."""

    def __init__(self, config: ProcessConfig) -> None:
        super().__init__()
        self._executor = Executor(config)

    async def run(self) -> None:
        """Wait until it is cancelled."""
        await asyncio.Future()

    async def started(self) -> None:
        """Return at once."""

    async def answer(self, records: Sequence[Record], deliver: Deliver) -> None:
        """Deliver an answer to each record."""
        deliver(0, await self.attempt(records, RANK))

    async def attempt(self, records: Sequence[Record], task: Task) -> Reply:
        """The reply to a batch."""
        schemas = self.schemas.definitions[len(self._executor.schemas.definitions) :]
        return self._executor.execute(Work(list(records), self.deployment, task, schemas))

    async def swap(self, swap: Swap) -> Refusal | None:
        """Serve this from the next batch on, if its packages can be verified."""
        refusal = next(filter(None, starmap(self._executor.prepare, swap.to_verify(self.deployment))), None)
        if not refusal:
            self.deployment = swap.applied_to(self.deployment)
        self._executor.retain(self.deployment.ids)
        return refusal


Pool = ProcessPool | InlinePool


def new_pool(config: ProcessConfig, options: WorkerOptions) -> Pool:
    """The pool that the options ask for."""
    size = options.processes
    if size is None:
        size = loky.cpu_count() if all(algorithm.hyperparameters().parallel for algorithm in config.algorithms()) else 0
    return ProcessPool(config, size, options.stall_timeout_s) if size else InlinePool(config)
