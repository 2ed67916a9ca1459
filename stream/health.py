"""`/healthz`, `/readyz` and `/metrics`."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from rankstream.features.errors import RankstreamError
from rankstream.stream.metrics import CONTENT_TYPE


def parse_address(text: str) -> tuple[str, int]:
    """`PORT` is on loopback; `HOST:PORT` is wherever it says."""
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise RankstreamError(f"--http takes PORT or HOST:PORT, not {text!r}")
    return host.strip("[]") or "127.0.0.1", int(port)


@asynccontextmanager
async def serve_health(
    host: str, port: int, why_not_ready: Callable[[], str | None], scrape: Callable[[], Awaitable[bytes]]
) -> AsyncIterator[None]:
    async def alive(request: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def ready(request: web.Request) -> web.Response:
        reason = why_not_ready()
        return web.Response(text=f"{reason or 'ready'}\n", status=503 if reason else 200)

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=await scrape(), headers={"Content-Type": CONTENT_TYPE})

    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise RankstreamError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        yield
    finally:
        await runner.cleanup()
