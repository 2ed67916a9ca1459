"""The source of packages that reads files, and loads one again when it changes. It needs no broker."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from rankstream.features.errors import RankstreamError
from rankstream.models.errors import PackageError
from rankstream.models.packages.package import Package
from rankstream.stream.pool.protocol import Swap
from rankstream.stream.server import PackageSource, Server
from rankstream.stream.telemetry.logs import facts
from rankstream.stream.telemetry.metrics import WorkerStatus

log = logging.getLogger(__name__)

_WATCH_S = 0.5


class FilePackages(PackageSource):
    """The part of a server that serves some files. Processes read copies in `folder`, so a file may be replaced."""

    def __init__(self, server: Server, files: Sequence[Path], folder: Path) -> None:
        super().__init__()
        self._server, self._folder = server, folder
        self._stamps: dict[Path, object] = dict.fromkeys(files)
        self._refusals = dict.fromkeys(server.names, 0)

    async def prepare(self, stack: AsyncExitStack) -> None:
        await self._server.live.ready()
        for path in self._stamps:
            await self._load(path)
        idle = set(self._server.names) - self._server.pool.deployment.active.keys()
        if idle:
            raise RankstreamError(f"no --parameters file is a package of {', '.join(sorted(idle))}")
        self.is_loaded.set()

    async def open(self, stack: AsyncExitStack) -> None:
        stack.push_async_callback(self._server.life.task(self._watch))

    async def described(self, status: WorkerStatus) -> WorkerStatus:
        return status._replace(refusals=self._refusals)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_S)
            changed = [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]
            for path in changed:
                try:
                    await self._load(path)
                except (RankstreamError, OSError) as error:
                    log.error("%s is refused: %s", path, error, extra=facts("refused"))

    async def _load(self, path: Path) -> None:
        server, pool = self._server, self._server.pool
        self._stamps[path] = _stamp(path)
        package = Package(path)
        name = package.manifest.algorithm
        await asyncio.to_thread(package.check_members)
        await asyncio.to_thread(server.stores.source.put, package)
        await asyncio.to_thread(server.live.backfill, package.id)
        pool.manifests[package.id] = package.manifest
        refusal = await pool.swap(Swap(name, package.id))
        pool.forget_unused()
        for copied in self._folder.glob("*.zip"):
            if copied.stem not in pool.manifests:
                copied.unlink()
        if refusal:
            self._refusals[name] = self._refusals.get(name, 0) + 1
            raise PackageError(refusal.reason)
        log.info(
            "%s now serves package %s", name, package.id, extra=facts("swapped", algorithm=name, parameters=package.id)
        )


def _stamp(path: Path) -> object:
    """What changes when a file is replaced."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
