"""`/healthz` and `/readyz`, on loopback."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from rankstream.features.errors import RankstreamError


@asynccontextmanager
async def serve_health(port: int, why_not_ready: Callable[[], str | None]) -> AsyncIterator[None]:
    async def alive(request: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def ready(request: web.Request) -> web.Response:
        reason = why_not_ready()
        return web.Response(text=f"{reason or 'ready'}\n", status=503 if reason else 200)

    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
        except OSError as error:
            raise RankstreamError(f"cannot listen on 127.0.0.1:{port}: {error.strerror}") from None
        yield
    finally:
        await runner.cleanup()
