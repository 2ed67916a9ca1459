"""The transport that answers requests over HTTP, and serves the health checks and the metrics."""

import asyncio
import time
from contextlib import AsyncExitStack

from rankstream.features.errors import Unavailable
from rankstream.stream.http.api import Api
from rankstream.stream.http.batcher import AuditSink, RequestBatcher
from rankstream.stream.http.server import AccessControl, health_routes, listening
from rankstream.stream.server import Part, Server
from rankstream.stream.telemetry.metrics import WorkerStatus

_FLUSH_S = 0.5


class HttpTransport(Part):
    """The part of a server that listens. `sink` records what comes over HTTP."""

    def __init__(self, server: Server, access: AccessControl, sink: AuditSink) -> None:
        self._server, self._access, self._sink = server, access, sink
        self._batcher = RequestBatcher(
            server.pool, server.metrics, sink, server.why_not_serving, lambda: server.packages.catch_up(), server.tracer
        )

    async def start(self, stack: AsyncExitStack) -> None:
        server = self._server
        assert server.options.http
        api = Api(self._batcher, server.algorithms, self._access)
        routes = [*health_routes(server.why_not_ready, server.scrape), *api.routes()]
        await stack.enter_async_context(listening(*server.options.http, routes))
        stack.push_async_callback(server.life.task(self._flush_often))

    async def drain(self, deadline_s: float) -> None:
        await self._batcher.finish()
        try:
            await self._sink.finish(deadline_s - time.monotonic())
        except Unavailable as error:
            self._server.life.fail(error)

    def why_not_ready(self) -> str | None:
        return self._sink.trouble

    async def described(self, status: WorkerStatus) -> WorkerStatus:
        return status._replace(unrecorded=self._sink.lost)

    async def _flush_often(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_S)
            await self._sink.flush()
