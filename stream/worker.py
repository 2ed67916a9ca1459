"""A worker: wires intake, agents, pool and outlet together, and starts and stops them in order.

intake thread -> channel -> rank agent -> pool -> outlet -> offsets
state thread  -> channel -> reload agent -> pool
"""

import asyncio
import logging
import os
import signal
import socket
import threading
import uuid
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial

import loky
import uvloop

from rankstream.features.errors import RankstreamError
from rankstream.models import codec, responses
from rankstream.models.errors import InvalidMessage, Unavailable
from rankstream.stream import heartbeats
from rankstream.stream.agents import Agents
from rankstream.stream.handler import Job
from rankstream.stream.health import serve_health
from rankstream.stream.intake import Delivery, Intake
from rankstream.stream.kafka import DEFAULT_PARTITIONS, Kafka, Message
from rankstream.stream.logs import Throttle
from rankstream.stream.offsets import OffsetLedger
from rankstream.stream.outlet import Outlet
from rankstream.stream.pool import InlinePool, Pool, ProcessPool
from rankstream.stream.reload import Reloader
from rankstream.stream.states import StateLog
from rankstream.stream.stores import Stores

log = logging.getLogger(__name__)

DRAIN_TIMEOUT_S = 20.0
_UPKEEP_INTERVAL_S = 2.0


@dataclass(frozen=True)
class Options:
    processes: int | None = None
    """By default one for each CPU of the quota. 0 ranks in the worker's own process."""
    group: str | None = None
    partitions: int = DEFAULT_PARTITIONS
    stall_timeout_s: float = 10.0
    http_port: int | None = None


def serve(job: Job, options: Options) -> None:
    """Until SIGTERM or SIGINT. Raises if the worker cannot go on, or leaves a request unanswered."""
    uvloop.run(_serve(job, options))


async def _serve(job: Job, options: Options) -> None:
    await Worker(job, options).run()


class Worker:
    def __init__(self, job: Job, options: Options) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
        self._options = options
        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        self._failure: BaseException | None = None
        self._warnings = Throttle(log)
        self._announcing = asyncio.Lock()
        self._reading_states = True

        responder, settings = job.responder(), job.settings
        algorithms = responder.algorithms.values()
        self._stores = Stores(settings)
        self._stores.serving.heartbeats()  # Fails now if Redis is out of reach.
        self._kafka = Kafka(settings)
        topics = ("requests", "responses", "audits", "parameters", "dead-letters")
        self._kafka.ensure_topics(map(settings.topic, topics), options.partitions)

        size = options.processes
        if size is None:
            size = loky.cpu_count() if all(a.hyperparameters().parallel for a in algorithms) else 0
        self._pool: Pool = ProcessPool(job, responder, size, options.stall_timeout_s) if size else InlinePool(job)
        self._outlet = Outlet(self._kafka)
        self._ledger = OffsetLedger()
        self._states = StateLog(self._kafka, self._reject_event)
        self._reloader = Reloader(algorithms, self._states, self._stores, self._pool)

        self._agents = Agents(self._fail)
        put_batch = self._agents.agent("rank", self._rank, self._pool.size)
        self._wake_reload = self._agents.agent("reload", self._reload)
        self._agents.timer(heartbeats.INTERVAL_S, self._announce)
        self._agents.timer(_UPKEEP_INTERVAL_S, self._upkeep)
        group = options.group or f"{settings.prefix}.workers"
        self._intake = Intake(self._kafka, group, self._ledger, self._pool.size, put_batch)

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._stopping.set)
        # What starts last stops first: no new requests, then the drain, then what the drain needs.
        async with AsyncExitStack() as stack:
            if self._options.http_port is not None:
                await stack.enter_async_context(serve_health(self._options.http_port, self._why_not_ready))
            stack.push_async_callback(self._announce, 0)
            stack.push_async_callback(self._task(self._pool.run))
            stack.push_async_callback(self._thread(self._outlet.run, self._outlet.stop))
            if await self._unless_stopped(self._pool.started()):
                await stack.enter_async_context(self._agents)
                stack.push_async_callback(self._thread(self._follow_states, self._leave_states))
                self._wake_reload("start")
            if await self._unless_stopped(self._reloader.ready.wait()):
                log.info("worker %s is starting to serve", self.name)
                stack.push_async_callback(self._drain)
                stack.push_async_callback(self._thread(self._intake.run, self._intake.stop))
                await self._stopping.wait()
        if self._failure:
            raise self._failure

    async def _rank(self, batch: list[Delivery]) -> None:
        # A record has no time if its producer gave it none: -1.
        answers = await self._pool.answer([(m.value(), max(m.timestamp()[1], 0) or None) for m, _ in batch])
        self._intake.batch_done()
        for (message, ticket), answer in zip(batch, answers, strict=True):
            self._outlet.send(message, answer, partial(self._ledger.confirm, ticket))
            if answer.problem:
                self._warnings.warning(answer.problem.code, answer.problem.message)

    async def _reload(self, cause: str) -> None:
        await self._reloader.reconcile()
        await self._announce()

    def _follow_states(self) -> None:
        with self._states:
            while self._reading_states:
                if self._states.poll(0.2):
                    self._wake_reload("event")

    def _leave_states(self) -> None:
        self._reading_states = False

    def _reject_event(self, message: Message, error: InvalidMessage) -> None:
        self._warnings.warning("invalid_event", f"{message.topic()} offset {message.offset()}: {error}")
        self._outlet.reject(message, responses.problem("invalid_event", error))

    def _why_not_ready(self) -> str | None:
        if self._stopping.is_set():
            return "stopping"
        if not self._reloader.ready.is_set():
            return "no verified package yet"
        return self._outlet.trouble or (None if self._intake.joined else "not in the consumer group yet")

    async def _announce(self, ttl_s: float = heartbeats.TTL_S) -> None:
        # One at a time, or an older heartbeat could land on top of a verdict.
        async with self._announcing:
            reason, serving = self._why_not_ready(), list(self._reloader.serving.values())
            heartbeat = heartbeats.Heartbeat(self.name, not reason, sorted(self._intake.partitions), serving, reason)
            await self._tolerating(self._stores.serving.announce, self.name, codec.encode(heartbeat), ttl_s)

    async def _upkeep(self) -> None:
        self._wake_reload("upkeep")
        for package_id in list(self._pool.active.values()):
            await self._tolerating(self._reloader.refill, package_id, 0)
        await self._tolerating(self._clean_up)

    def _clean_up(self) -> None:
        store = self._stores.serving
        if self._stores.holds_more_than(heartbeats.needed_packages(self._states.latest.values(), store)):
            # Our view of the topic may lag behind a publish, so it is read afresh under the lock.
            with suppress(Unavailable), store.lock(0), StateLog(self._kafka) as states:
                self._stores.retain(heartbeats.needed_packages(states.latest.values(), store))

    async def _tolerating(self, chore: Callable[..., None], *arguments: object) -> None:
        try:
            await asyncio.to_thread(chore, *arguments)
        except (RankstreamError, OSError) as error:
            self._warnings.warning("upkeep", str(error))

    async def _drain(self) -> None:
        if not await asyncio.to_thread(self._ledger.wait, None, 0 if self._failure else DRAIN_TIMEOUT_S):
            self._fail(Unavailable(f"stopped with {self._ledger.unconfirmed} requests unanswered; they stay queued"))
        await asyncio.to_thread(self._intake.close)

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._stopping.set()

    async def _unless_stopped(self, step: Awaitable[object]) -> bool:
        waits = [asyncio.ensure_future(step), asyncio.ensure_future(self._stopping.wait())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        return not self._stopping.is_set()

    def _task(self, work: Callable[[], Awaitable[None]]) -> Callable[[], Awaitable[None]]:
        """Start it, and return the function that ends it. If it fails, so does the worker."""

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                self._fail(error)

        task = asyncio.create_task(run())

        async def end() -> None:
            task.cancel()
            await asyncio.wait([task])

        return end

    def _thread(self, work: Callable[[], None], stop: Callable[[], None]) -> Callable[[], Awaitable[None]]:
        """The same, on a thread."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self._loop.call_soon_threadsafe(self._fail, error)

        thread = threading.Thread(target=run, name=work.__qualname__, daemon=True)
        thread.start()

        async def end() -> None:
            stop()
            await asyncio.to_thread(thread.join)

        return end
