"""An HTTP server, who may use it, and `/healthz`, `/readyz` and `/metrics`."""

import hmac
import ipaddress
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any

from aiohttp import web
from yarl import URL

from rankstream.features.errors import RankstreamError
from rankstream.ranking.formats.json_codec import JSON
from rankstream.ranking.messages.limits import MAX_MESSAGE_BYTES
from rankstream.ranking.messages.problems import problem
from rankstream.stream.telemetry.metrics import CONTENT_TYPE

TOKEN_VARIABLE = "RANKSTREAM_HTTP_TOKEN"
_SHUTDOWN_S = 10

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def parse_address(text: str) -> tuple[str, int]:
    """The host and the port in `HOST:PORT`. A `PORT` alone is on loopback."""
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise RankstreamError(f"--http takes PORT or HOST:PORT, not {text!r}")
    return host.strip("[]") or "127.0.0.1", int(port)


def is_loopback(host: str | None) -> bool:
    """Whether a host is this machine's loopback address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def failure(status: int, code: str, message: str) -> web.Response:
    """An error response, whose body is JSON."""
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    body = JSON.encode({"error": problem(code, message)})
    return web.Response(status=status, body=body, content_type="application/json", headers=headers)


class AccessControl:
    """A decorator of handlers. Beyond loopback a request needs the token, and on it no other site's page is let in."""

    def __init__(self, host: str, token: str | None) -> None:
        self.needs_token = bool(token) or not is_loopback(host)
        self._expected = token and token.encode(errors="surrogateescape")

    def __call__(self, handler: Handler) -> Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            refusal = self._unauthorised(request) if self.needs_token else _foreign(request)
            return await handler(request) if refusal is None else refusal

        return guarded

    def _unauthorised(self, request: web.Request) -> web.Response | None:
        if not self._expected:
            return failure(401, "unauthorised", f"beyond loopback, the server needs a bearer token in {TOKEN_VARIABLE}")
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.encode(errors="surrogateescape"), self._expected):
            return None
        return failure(401, "unauthorised", "send the header Authorization: Bearer TOKEN")


def _foreign(request: web.Request) -> web.Response | None:
    host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
    is_own = _names_loopback(host) and origin in (None, f"http://{host}")
    return None if is_own else failure(403, "foreign", "the Host or Origin header is not this machine's")


@lru_cache(16)
def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(URL(f"http://{host_header}").host)
    except ValueError:
        return False


def health_routes(
    why_not_ready: Callable[[], str | None], scrape: Callable[[], Awaitable[bytes]]
) -> list[web.RouteDef]:
    """The routes `/healthz`, `/readyz` and `/metrics`."""

    async def alive(request: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def ready(request: web.Request) -> web.Response:
        reason = why_not_ready()
        return web.Response(text=f"{reason or 'ready'}\n", status=503 if reason else 200)

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=await scrape(), headers={"Content-Type": CONTENT_TYPE})

    return [web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", metrics)]


@web.middleware
async def _as_json(request: web.Request, handler: Any) -> Any:
    try:
        return await handler(request)
    except web.HTTPClientError as error:
        response = failure(error.status, error.reason.lower().replace(" ", "_"), error.text or error.reason)
        response.headers.update({name: error.headers[name] for name in ("Allow",) if name in error.headers})
        return response
    except web.RequestPayloadError:
        return failure(400, "invalid_request", "the body is not what its headers say")


@asynccontextmanager
async def listening(host: str, port: int, routes: Iterable[web.RouteDef]) -> AsyncIterator[int]:
    """A running server, which gives its port. The system chooses the port if it is 0."""
    app = web.Application(client_max_size=MAX_MESSAGE_BYTES + 1, middlewares=[_as_json])
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_S)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
        except OSError as error:
            raise RankstreamError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
