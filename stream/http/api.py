"""The HTTP routes that rank, predict, and take feedback and rows. None of them changes a package."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import msgspec
from aiohttp import web

from rankstream.features.errors import Unavailable, brief, suggest
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.formats.json_codec import JSON
from rankstream.ranking.formats.registry import codec_of
from rankstream.ranking.formats.row_keys import read_key
from rankstream.ranking.formats.rows import RowDecoder, read_row
from rankstream.ranking.formats.schemas.schema import schema_id
from rankstream.ranking.messages.errors import Contradiction, InvalidMessage
from rankstream.ranking.messages.limits import MAX_MESSAGE_BYTES
from rankstream.ranking.messages.responses import Answer, Problem
from rankstream.stream.http.batcher import Overloaded, RequestBatcher
from rankstream.stream.http.openapi import ServedModel, describe
from rankstream.stream.http.server import AccessControl, failure
from rankstream.stream.pool.protocol import Task

_WAITING_A_PROCESS, _WAITING_BYTES = 256, 256 * 2**20
_BODY_TIMEOUT_S = 10

Route = Callable[[web.Request, bytes], Awaitable[web.Response]]


class Api:
    """The handlers of the HTTP API, with the limits on what may wait."""

    def __init__(
        self,
        batcher: RequestBatcher,
        algorithms: Sequence[Algorithm],
        access: AccessControl,
    ) -> None:
        self._batcher, self._algorithms, self._access = batcher, algorithms, access
        self._count = self._bytes = 0
        self._tables = [(table, RowDecoder(table)) for algorithm in algorithms for table in algorithm.live_tables]

    def routes(self) -> list[web.RouteDef]:
        """The routes, each behind the access control."""
        posts = {"/rank": self._rank, "/feedback": self._feedback, "/predict/{model}": self._predict}
        return [
            *(web.post(path, self._access(self._admitting(route))) for path, route in posts.items()),
            *(
                add("/tables/{table}/{key:.+}", self._access(self._admitting(self._upsert, needs_package=False)))
                for add in (web.put, web.delete)
            ),
            web.get("/models", self._access(self._models)),
            web.get("/openapi.json", self._access(self._schema)),
        ]

    def _admitting(self, route: Route, needs_package: bool = True) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def admit(request: web.Request) -> web.Response:
            is_sized = request.content_length is not None and "Content-Encoding" not in request.headers
            size = (request.content_length or 0) if is_sized else MAX_MESSAGE_BYTES
            if size > MAX_MESSAGE_BYTES:
                return failure(413, "too_large", f"the body has {size} bytes; the limit is {MAX_MESSAGE_BYTES}")
            if self._count >= _WAITING_A_PROCESS * self._batcher.pool.size or self._bytes + size > _WAITING_BYTES:
                return self._shed("too many requests are waiting")
            self._count, self._bytes = self._count + 1, self._bytes + size
            try:
                async with asyncio.timeout(None if request.content.is_eof() else _BODY_TIMEOUT_S):
                    body = await request.read()
                self._bytes, size = self._bytes - size + len(body), len(body)
                if needs_package:  # A worker that waits for a table to be loaded takes its rows.
                    self._batcher.check_open()
                return await route(request, body)
            except (TimeoutError, ConnectionResetError):
                return failure(408, "timeout", f"the body did not arrive in {_BODY_TIMEOUT_S} s")
            except Overloaded as error:
                return self._shed(str(error))
            except Unavailable as error:
                return failure(503, "unavailable", str(error))
            finally:
                self._count, self._bytes = self._count - 1, self._bytes - size

        return admit

    def _shed(self, cause: str) -> web.Response:
        self._batcher.metrics.http_requests["shed"] += 1
        return failure(503, "overloaded", cause)

    async def _rank(self, request: web.Request, body: bytes) -> web.Response:
        if schema_id(body) is not None:
            return failure(
                400, "invalid_request", "a message with a schema goes through Kafka; send JSON or MessagePack"
            )
        return _sent(await self._batcher.answer(body, partial(_is_connected, request), headers=request.headers))

    async def _feedback(self, request: web.Request, body: bytes) -> web.Response:
        try:
            await self._batcher.sink.feedback(body)
        except InvalidMessage as error:
            return failure(409 if isinstance(error, Contradiction) else 400, "invalid_feedback", str(error))
        return web.Response(status=202)

    async def _upsert(self, request: web.Request, body: bytes) -> web.Response:
        name, spelling = request.match_info["table"], request.match_info["key"].encode(errors="surrogateescape")
        declared = [(table, decoder) for table, decoder in self._tables if table.name == name]
        if not declared:
            known = [table.name for table, _ in self._tables]
            return failure(404, "unknown_table", f"there is no live table {brief(name)}; {suggest(name[:100], known)}")
        try:
            value = body if request.method == "PUT" else None
            row = read_row(value)
            for table, decoder in declared:
                key = read_key(spelling, table.key)
                if row is not None:
                    decoder.cells(row)
            await self._batcher.sink.upsert(table, key, value)
        except InvalidMessage as error:
            return failure(409 if isinstance(error, Contradiction) else 400, "invalid_row", str(error))
        return web.Response(status=202)

    async def _predict(self, request: web.Request, body: bytes) -> web.Response:
        model, named = request.match_info["model"], request.query.get("algorithm")
        served = [package for package in self._batcher.pool.packages.values() if named in (None, package.algorithm)]
        owners = [manifest.algorithm for manifest in served if model in manifest.models]
        if len(owners) > 1:
            return failure(409, "ambiguous_model", f"add ?algorithm= one of {', '.join(owners)}")
        if not owners:
            known = [name for manifest in served for name in manifest.models]
            return failure(404, "unknown_model", f"there is no model {brief(model)}; {suggest(model[:100], known)}")
        return _sent(
            await self._batcher.answer(body, partial(_is_connected, request), Task("predict", owners[0], model))
        )

    async def _models(self, request: web.Request) -> web.Response:
        models = [
            ServedModel(
                name,
                manifest.algorithm,
                manifest.version,
                package,
                manifest.label,
                info.kind,
                info.score,
                info.classes,
                [feature.name for feature in info.features],
            )
            for package, manifest in self._batcher.pool.packages.items()
            for name, info in manifest.models.items()
        ]
        return web.Response(body=JSON.encode(models), content_type=JSON.content_type)

    async def _schema(self, request: web.Request) -> web.Response:
        models = sorted({name for package in self._batcher.pool.packages.values() for name in package.models})
        schema = describe(self._algorithms, models, self._access.needs_token)
        return web.Response(body=msgspec.json.encode(schema), content_type=JSON.content_type)


def _is_connected(request: web.Request) -> bool:
    return request.transport is not None and not request.transport.is_closing()


_STATUSES: dict[str, int] = {"unknown_algorithm": 404, "unknown_model": 404, "lookup_failed": 503, "timeout": 503}


def _sent(answer: Answer) -> web.Response:
    """A degraded ranking can be used, so it is a 200. A prediction that failed is not."""
    cause = answer.problem or Problem("", "")
    if answer.status == "error":
        status = _STATUSES.get(cause.code, 409 if answer.contradicts else 400)
    else:
        status = 200 if answer.response else _STATUSES.get(cause.code, 409 if cause.code == "feature_failed" else 500)
    if answer.response is None:
        return failure(status, cause.code, cause.message)
    return web.Response(status=status, body=answer.response, content_type=codec_of(answer.response).content_type)
