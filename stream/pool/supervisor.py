"""The processes that rank, and the swap that moves them all to a new package between two batches."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import starmap

import loky

from rankstream.features.errors import RankstreamError
from rankstream.models.pipeline.stats import BatchStats
from rankstream.models.responder import Responder
from rankstream.models.wire.messages import Experiment, Problem, Record
from rankstream.stream.pool.executor import RANK, Executor, ProcessConfig, Refusal, Reply, Task
from rankstream.stream.pool.handle import Process, ProcessDied
from rankstream.stream.pool.protocol import Deployment
from rankstream.stream.settings import WorkerOptions
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_LOAD_TIMEOUT_S = 300.0
_RETRY_S = 1.0
_START_ATTEMPTS = 3

Deliver = Callable[[int, Reply], None]
"""Gets the answers to some of a batch's records, from this position on."""


class ProcessPool:
    """A process that dies or stalls is replaced, and its batch is tried again one request at a time."""

    def __init__(self, config: ProcessConfig, responder: Responder, size: int, stall_timeout_s: float) -> None:
        self.size = size
        self.restarts = 0
        self.deployment = Deployment({}, {})
        self._config, self._responder, self._stall_timeout_s = config, responder, stall_timeout_s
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
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._ready) == self.size)

    async def answer(self, records: Sequence[Record], deliver: Deliver) -> None:
        result = await self.attempt(records)
        if isinstance(result, Reply):
            deliver(0, result)
            return
        for position, record in enumerate(records):
            result = await self.attempt([record])
            if isinstance(result, Problem):
                result = Reply([self._responder.give_up(record, result, *self.deployment)], BatchStats())
            deliver(position, result)

    async def swap(
        self, algorithm: str, package_id: str | None, experiment: Experiment | None = None
    ) -> Refusal | None:
        """Serve this from the next batch on, if every process can verify its packages."""
        while True:
            async with self._loading:
                if self._ready or package_id is None:
                    return await self._swap(self.deployment.changed(algorithm, package_id, experiment))
                if self._outage:
                    # Nothing can load the old package, so the next process may as well start without it.
                    self.deployment = self.deployment.changed(algorithm, None)
            await asyncio.sleep(0.05)

    async def _swap(self, wanted: Deployment) -> Refusal | None:
        processes, refusal = list(self._ready), None
        for entry in wanted.packages:
            if entry not in self.deployment.packages:
                refusal = refusal or await self._verdict(processes, *entry)
        if refusal is None:
            self.deployment = wanted
        for process in processes:
            with suppress(ProcessDied):
                await process.retain(self.deployment.ids)
        return refusal

    async def attempt(self, records: Sequence[Record], task: Task = RANK) -> Reply | Problem:
        """Once. A shadow that crashes its process so harms no request."""
        while not self._idle:
            if self._outage and not self._ready:
                return Problem("lookup_failed", self._outage)
            async with self._changed:
                await self._changed.wait_for(lambda: self._idle or (self._outage and not self._ready))
        process = self._idle.pop()
        try:
            async with asyncio.timeout(self._stall_timeout_s):
                reply = await process.answer(self.deployment.work(records, task))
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
                if refusal and not refusal.passing:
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
        if refusal := next((verdict for verdict in verdicts if isinstance(verdict, Refusal)), None):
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


class InlinePool:
    """Ranks on the worker's main thread, where a debugger or a profiler sees it."""

    size = 1
    restarts = 0

    def __init__(self, config: ProcessConfig) -> None:
        self.deployment = Deployment({}, {})
        self._executor = Executor(config)

    async def run(self) -> None:
        await asyncio.Future()

    async def started(self) -> None:
        pass

    async def answer(self, records: Sequence[Record], deliver: Deliver) -> None:
        deliver(0, self._executor.answer(records, *self.deployment))

    async def attempt(self, records: Sequence[Record], task: Task) -> Reply | Problem:
        return self._executor.answer(records, *self.deployment, task)

    async def swap(
        self, algorithm: str, package_id: str | None, experiment: Experiment | None = None
    ) -> Refusal | None:
        wanted = self.deployment.changed(algorithm, package_id, experiment)
        if not (refusal := next(filter(None, starmap(self._executor.prepare, wanted.packages)), None)):
            self.deployment = wanted
        self._executor.retain(self.deployment.ids)
        return refusal


Pool = ProcessPool | InlinePool


def new_pool(config: ProcessConfig, responder: Responder, options: WorkerOptions) -> Pool:
    size = options.processes
    if size is None:
        size = loky.cpu_count() if all(one.hyperparameters().parallel for one in responder.algorithms.values()) else 0
    return ProcessPool(config, responder, size, options.stall_timeout_s) if size else InlinePool(config)
