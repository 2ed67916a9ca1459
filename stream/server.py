"""The server, which owns the pool, the live data, the metrics and readiness.

Transports bring it requests, and a package source tells it what to serve. `worker.py` chooses those parts.
"""

import asyncio
import gc
import logging
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack

from rankstream.features.errors import RankstreamError
from rankstream.stream.lifecycle import DRAIN_TIMEOUT_S, Lifecycle
from rankstream.stream.live.live_data import LiveData
from rankstream.stream.pool.allocator import keep_freed_memory
from rankstream.stream.pool.protocol import ProcessConfig
from rankstream.stream.pool.supervisor import new_pool
from rankstream.stream.settings import WorkerOptions
from rankstream.stream.stores.stores import Stores
from rankstream.stream.telemetry.logs import Throttle, facts
from rankstream.stream.telemetry.metrics import Metrics, WorkerStatus
from rankstream.stream.telemetry.tracing import Tracer

log = logging.getLogger(__name__)


class Part:
    """The base of a server's parts. What a step puts on the `stack` is undone in reverse when the server stops."""

    async def start(self, stack: AsyncExitStack) -> None:
        """Start what must run before the pool does."""

    async def prepare(self, stack: AsyncExitStack) -> None:
        """Start what needs the pool."""

    async def open(self, stack: AsyncExitStack) -> None:
        """Start what needs the packages and the live data, such as taking requests."""

    async def drain(self, deadline_s: float) -> None:
        """Finish the requests that it has taken, by this `time.monotonic`."""

    def why_not_ready(self) -> str | None:
        """The reason that it makes the server unfit for requests, if there is one."""
        return None

    def outage(self) -> str | None:
        """An outage that it waits out. A load balancer must not drop every server for that."""
        return None

    async def described(self, status: WorkerStatus) -> WorkerStatus:
        """A status for the metrics, with what this part knows."""
        return status


class PackageSource(Part):
    """The base of the parts that give the pool its packages."""

    def __init__(self) -> None:
        self.is_loaded = asyncio.Event()
        """An event that is set once each algorithm has a verified package, or none that it should have."""
        self.resumed_s = 0.0
        """The `time.monotonic` at which it last caught up after a pause of the process."""

    def why_not_loaded(self) -> str | None:
        """The reason that `is_loaded` is not set."""
        return None if self.is_loaded.is_set() else "no verified package yet"

    async def catch_up(self) -> None:
        """Make sure that the pool has the packages that it should. It is called before each batch."""


class Server:
    """One process that serves. Give it its `packages` and its `transports`, and then `run` it."""

    packages: PackageSource
    transports: Sequence[Part]

    def __init__(self, config: ProcessConfig, options: WorkerOptions, stores: Stores, live: LiveData) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
        self.options, self.stores, self.live = options, stores, live
        self.algorithms = config.algorithms()
        self.names = list(dict.fromkeys(algorithm.name for algorithm in self.algorithms))
        """The names that it answers to. Several of its algorithms may be versions of one."""
        self.life, self.metrics = Lifecycle(), Metrics(self.names)
        self.pool = new_pool(config, options)
        self.tracer = Tracer() if options.tracing else None
        self.warnings = Throttle(log)

    async def run(self) -> None:
        """Serve until a signal or a failure. It raises if it cannot go on, or leaves a request unanswered."""
        keep_freed_memory()
        life = self.life
        life.stop_on_signals()
        async with AsyncExitStack() as stack:
            await self._start(stack)
            if await life.unless_stopped(self.pool.started()):
                await life.unless_stopped(self._prepare(stack))
            if await life.unless_stopped(self._await_packages_and_live_data()):
                await self._open(stack)
                await life.stopping.wait()
        if life.failure:
            raise life.failure

    def why_not_serving(self) -> str | None:
        """The reason that no request can be answered now."""
        if self.life.stopping.is_set():
            return "stopping"
        return self.live.why_not_ready(self.pool.packages.values()) or self.packages.why_not_loaded()

    def why_not_ready(self) -> str | None:
        """The reason that `/readyz` gives."""
        return self.why_not_serving() or _first(part.why_not_ready() for part in self._parts)

    def why_not_healthy(self) -> str | None:
        """The same, or else an outage that it waits out."""
        return self.why_not_ready() or _first(part.outage() for part in self._parts)

    async def scrape(self) -> bytes:
        """The metrics, for Prometheus."""
        status = WorkerStatus(
            ready=not self.why_not_healthy(),
            packages=self.pool.packages,
            restarts=self.pool.restarts,
            live=self.live.statuses(),
            manifests=self.pool.manifests,
        )
        for part in self._parts:
            status = await part.described(status)
        return self.metrics.render(status)

    async def tolerating(self, chore: Callable[..., None], *arguments: object) -> None:
        """Do a chore on a thread. An outage is only logged, since the chore will be due again."""
        try:
            await asyncio.to_thread(chore, *arguments)
        except (RankstreamError, OSError) as error:
            self.warnings.warning("upkeep", str(error))

    @property
    def _parts(self) -> list[Part]:
        return [*self.transports, self.packages]

    async def _start(self, stack: AsyncExitStack) -> None:
        if self.tracer:
            stack.callback(self.tracer.close)
        for part in self._parts:
            await part.start(stack)
        stack.push_async_callback(self.life.task(self.pool.run))
        for loop in self.live.loops:
            stack.push_async_callback(self.life.thread(loop.run, loop.stop))

    async def _prepare(self, stack: AsyncExitStack) -> None:
        for part in self._parts:
            await part.prepare(stack)

    async def _await_packages_and_live_data(self) -> None:
        await self.packages.is_loaded.wait()
        await self.live.ready(lambda: self.pool.packages.values())

    async def _open(self, stack: AsyncExitStack) -> None:
        address = " on http://{}:{}".format(*self.options.http) if self.options.http else ""
        log.info("worker %s is starting to serve%s", self.name, address, extra=facts("started", worker=self.name))
        # What start-up made is not garbage, and scanning it would make each full collection a long pause.
        gc.freeze()
        self.life.owes_answers = True
        stack.push_async_callback(self._drain)
        for part in self._parts:
            await part.open(stack)

    async def _drain(self) -> None:
        deadline_s = time.monotonic() + (0 if self.life.failure else DRAIN_TIMEOUT_S)
        await asyncio.gather(*(part.drain(deadline_s) for part in self._parts))
        self.life.owes_answers = False


def _first(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)
