"""The server of the site, on loopback. Pages are made here, so the browser needs no script to show them."""

import asyncio
import signal
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from importlib.resources import files
from urllib.parse import urlencode

import jinja2
from aiohttp import web

from rankstream.features.errors import RankstreamError, Unavailable
from rankstream.models.packages.distributions import THRESHOLD
from rankstream.stream.http.server import AccessControl, Handler, listening
from rankstream.ui import formats
from rankstream.ui.request_source import NotFound
from rankstream.ui.site import PageData, Query, Site

HOST = "127.0.0.1"
_ASSETS = {"style.css": "text/css", "page.js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
    "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def serve(site: Site, port: int, announce: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT. `announce` gets the address."""

    async def run() -> None:
        stopping, loop = asyncio.Event(), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stopping.set)
        async with listening(HOST, port, _routes(site, watching, ranking)) as chosen:
            announce(f"http://{HOST}:{chosen}")
            await stopping.wait()

    # Feature code runs on one thread, and a slow page must not hold up the live one.
    with ThreadPoolExecutor(1) as watching, ThreadPoolExecutor(1) as ranking:
        asyncio.run(run())


def _routes(site: Site, watching: Executor, ranking: Executor) -> list[web.RouteDef]:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        name: getattr(formats, name) for name in ("moment", "percent", "number", "value", "by_weight", "age", "digest")
    }

    templates.globals["drift_threshold"] = THRESHOLD

    def render(name: str, read: Callable[[Query], PageData], query: Query) -> web.Response:
        common = {"site": site, "page": name, "query": query, "link": partial(_link, query)}
        try:
            text, status = templates.get_template(f"{name}.html").render(read(query) | common), 200
        except (RankstreamError, OSError) as error:
            status = 404 if isinstance(error, NotFound) else 503 if isinstance(error, Unavailable) else 400
            text = templates.get_template("trouble.html").render(common, trouble=str(error))
        body = text.encode(errors="backslashreplace")
        return web.Response(body=body, status=status, content_type="text/html", charset="utf-8", headers=_HEADERS)

    def page(name: str, read: Callable[[Query], PageData], thread: Executor = ranking) -> Handler:
        return lambda request: asyncio.wrap_future(thread.submit(render, name, read, dict(request.query)))

    def asset(name: str) -> Handler:
        content = files(__package__).joinpath("pages", name).read_bytes()

        async def send(request: web.Request) -> web.Response:
            return web.Response(body=content, content_type=_ASSETS[name], charset="utf-8", headers=_HEADERS)

        return send

    async def rerun(request: web.Request) -> web.Response:
        form = await request.post()
        text, changes = str(form.get("request", "")), {name: form.get(name) or None for name in ("package", "versus")}
        if formats.digest(text) != form.get("digest"):
            changes["draft"] = site.source.keep_draft(text)
        raise web.HTTPSeeOther("/request" + _link(request.query, **changes))

    requests, access = page("requests", site.requests), AccessControl(HOST, None)
    pages = {
        "/": page("overview", site.overview, watching) if site.live else requests,
        "/requests": requests,
        "/request": page("request", site.request),
        "/features": page("features", site.features),
        "/experiment": page("experiment", site.experiment),
        **{f"/{name}": asset(name) for name in _ASSETS},
    }
    return [*(web.get(path, access(handler)) for path, handler in pages.items()), web.post("/request", access(rerun))]


def _link(query: Query, **changes: object) -> str:
    """The present query, with changes. `None` removes a part."""
    return "?" + urlencode({name: value for name, value in {**query, **changes}.items() if value is not None})
