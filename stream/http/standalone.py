"""A server with no broker: HTTP in front of the pool, on package files, which are loaded again when they change."""

import asyncio
import gc
import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import uvloop

from rankstream.features.errors import RankstreamError
from rankstream.models.errors import PackageError
from rankstream.models.packages.package import Package
from rankstream.stream.http.api import Api
from rankstream.stream.http.audit_file import AuditFile
from rankstream.stream.http.audit_sinks import FileSink
from rankstream.stream.http.batcher import RequestBatcher
from rankstream.stream.http.server import TOKEN_VARIABLE, AccessControl, health_routes, listening
from rankstream.stream.lifecycle import Lifecycle
from rankstream.stream.live.live_data import LiveData
from rankstream.stream.pool.protocol import ProcessConfig
from rankstream.stream.pool.supervisor import new_pool
from rankstream.stream.settings import WorkerOptions
from rankstream.stream.stores.stores import Stores
from rankstream.stream.telemetry.logs import facts
from rankstream.stream.telemetry.metrics import Metrics, WorkerStatus
from rankstream.stream.telemetry.tracing import Tracer

log = logging.getLogger(__name__)

_WATCH_S = 0.5


def serve(config: ProcessConfig, options: WorkerOptions, files: Sequence[Path], audit_file: Path | None) -> None:
    """Serve until SIGTERM or SIGINT. It raises if a package is refused at the start."""

    async def run(folder: str) -> None:
        # Processes read copies, so that a file can be replaced under them.
        local = msgspec.structs.replace(config, settings=replace(config.settings, packages=folder), from_redis=False)
        await _Server(local, options, files).run(audit_file)

    with tempfile.TemporaryDirectory(prefix="rankstream-") as folder:
        uvloop.run(run(folder))


class _Server:
    def __init__(self, config: ProcessConfig, options: WorkerOptions, files: Sequence[Path]) -> None:
        assert options.http
        self._address, self._access = options.http, AccessControl(options.http[0], options.token)
        if self._access.needs_token and not options.token:
            raise RankstreamError(f"--http beyond loopback needs a bearer token in {TOKEN_VARIABLE}")
        self._algorithms, self._stores = config.algorithms(), Stores(config.settings)
        self._folder = Path(config.settings.packages)
        self._live = LiveData(list(self._algorithms.values()), self._stores, options.max_staleness_s)
        self._life, self._metrics = Lifecycle(), Metrics(list(self._algorithms))
        self._pool = new_pool(config, options)
        self._stamps: dict[Path, object] = dict.fromkeys(files)
        self._refusals = dict.fromkeys(self._algorithms, 0)
        self._loaded, self._tracer = False, Tracer() if options.tracing else None

    async def run(self, audit_file: Path | None) -> None:
        life, algorithms = self._life, list(self._algorithms.values())
        life.stop_on_signals()
        async with AsyncExitStack() as stack:
            if self._tracer:
                stack.callback(self._tracer.close)
            file = stack.enter_context(closing(AuditFile(audit_file))) if audit_file else None
            sink = FileSink(file, self._live.stand_alone())
            for loop in self._live.loops:
                stack.push_async_callback(life.thread(loop.run, loop.stop))
            stack.push_async_callback(life.task(self._pool.run))
            api = Api(
                RequestBatcher(self._pool, self._metrics, sink, self._why_not_ready, tracer=self._tracer),
                algorithms,
                self._access,
            )

            def why_not_ready() -> str | None:
                return self._why_not_ready() or sink.trouble

            routes = [*health_routes(why_not_ready, partial(self._scrape, why_not_ready)), *api.routes()]
            await stack.enter_async_context(listening(*self._address, routes))
            if await life.unless_stopped(asyncio.gather(self._pool.started(), self._live.ready())):
                for path in self._stamps:
                    await self._load(path)
                if idle := self._algorithms.keys() - self._pool.deployment.active.keys():
                    raise RankstreamError(f"no --parameters file is a package of {', '.join(sorted(idle))}")
                self._loaded = True
                gc.freeze()
                log.info("serving on http://%s:%d", *self._address, extra=facts("started"))
                stack.push_async_callback(life.task(partial(self._watch, file)))
                await life.stopping.wait()
        if life.failure:
            raise life.failure

    async def _watch(self, audit_file: AuditFile | None) -> None:
        while True:
            await asyncio.sleep(_WATCH_S)
            if audit_file:
                audit_file.flush()
            for path in (path for path, stamp in self._stamps.items() if _stamp(path) != stamp):
                try:
                    await self._load(path)
                except (RankstreamError, OSError) as error:
                    log.error("%s is refused: %s", path, error, extra=facts("refused"))

    async def _load(self, path: Path) -> None:
        self._stamps[path] = _stamp(path)
        package = Package(path)
        await asyncio.to_thread(package.check_members)
        await asyncio.to_thread(self._stores.source.put, package)
        await asyncio.to_thread(self._live.backfill, package.id)
        name = package.manifest.algorithm
        self._pool.manifests[package.id] = package.manifest
        refusal = await self._pool.swap(name, package.id)
        self._pool.forget_unused()
        for copy in (copy for copy in self._folder.glob("*.zip") if copy.stem not in self._pool.manifests):
            copy.unlink()
        if refusal:
            self._refusals[name] = self._refusals.get(name, 0) + 1
            raise PackageError(refusal.reason)
        log.info(
            "%s now serves package %s", name, package.id, extra=facts("swapped", algorithm=name, parameters=package.id)
        )

    def _why_not_ready(self) -> str | None:
        if self._life.stopping.is_set():
            return "stopping"
        return None if self._loaded else self._live.why_not_ready() or "no verified package yet"

    async def _scrape(self, why_not_ready: Callable[[], str | None]) -> bytes:
        return self._metrics.render(
            WorkerStatus(
                not why_not_ready(),
                {},
                self._pool.packages,
                self._refusals,
                self._pool.restarts,
                live=self._live.statuses(),
            )
        )


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
