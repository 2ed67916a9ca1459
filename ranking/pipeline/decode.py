"""Stage 1: a message's bytes become a request in its algorithm's types."""

from collections.abc import Sequence

from rankstream.features.errors import brief
from rankstream.ranking.formats.codec import Document
from rankstream.ranking.formats.decoder import load, read_envelope
from rankstream.ranking.formats.registry import codec_of
from rankstream.ranking.formats.request_decoder import RequestDecoder
from rankstream.ranking.formats.schemas.schema import schema_id
from rankstream.ranking.messages.errors import Contradiction, InvalidMessage
from rankstream.ranking.messages.problems import problem
from rankstream.ranking.messages.requests import AnyRequest, Request
from rankstream.ranking.messages.responses import Answer, Record, Response, new_attempt
from rankstream.ranking.pipeline.batch import RequestState
from rankstream.ranking.pipeline.context import Context
from rankstream.ranking.pipeline.routes import Routes

_untyped: RequestDecoder[AnyRequest] = RequestDecoder(Request)


def decode(record: Record, routes: Routes) -> RequestState:
    """The state of one message. An invalid one has no request, and already has its answer."""
    value, arrival_ms = record
    schema_format = None
    try:
        if routes.schemas.definitions and (schema := routes.schemas.get(schema_id(value))):
            value, schema_format = routes.schemas.plain(value, "requests"), schema.definition.format
        document = load(value)
        context = routes.sole_context
        if context is None:
            # A message that names no algorithm may be broken in a way that is more useful to hear of.
            context = _context_named(read_envelope(value).algorithm or _untyped.read(document).algorithm, routes)
        request, unknown = read_request(context, document, arrival_ms)
        if request.algorithm is not None:
            _context_named(request.algorithm, routes)
    except InvalidMessage as error:
        return RequestState(None, answer=_refusal(value, schema_format, error, routes))
    name = context.algorithm.name
    return RequestState(request, False, codec_of(value), document, name, arrival_ms, unknown, schema_format)


def read_request(context: Context, document: Document, arrival_ms: int | None) -> tuple[AnyRequest, Sequence[str]]:
    """A request to this context, and its unknown fields. Its time of arrival is its timestamp, unless it has one."""
    request, unknown = context.decoder.read_for_ranking(document)
    if request.timestamp is None:
        request.timestamp = arrival_ms
    return request, unknown


class _UnknownAlgorithm(InvalidMessage):
    pass


def _context_named(name: object, routes: Routes) -> Context:
    if isinstance(name, str) and name in routes.contexts:
        return routes.contexts[name]
    if not isinstance(name, str) and len(routes.contexts) == 1:
        return next(iter(routes.contexts.values()))
    given = "is missing" if name is None else f"is {brief(name)}"
    raise _UnknownAlgorithm(f"`algorithm` {given}; this worker serves {', '.join(routes.contexts)}")


def _refusal(value: bytes | None, schema_format: str | None, error: InvalidMessage, routes: Routes) -> Answer:
    (request_id, named), name, version = read_envelope(value), None, None
    try:
        algorithm = _context_named(named, routes).algorithm
        name, version = algorithm.name, algorithm.version
    except _UnknownAlgorithm as unknown:
        # A request that is meant for another algorithm has other fields, which is not what is wrong with it.
        error = unknown if named else error
    cause = problem("unknown_algorithm" if isinstance(error, _UnknownAlgorithm) else "invalid_request", error)
    if request_id is None:
        return Answer("error", None, (), cause)
    response = codec_of(value).encode(Response(request_id, new_attempt(), "error", name, version, None, [], cause))
    if schema_format and (schema := routes.schemas.writer(schema_format, "responses")):
        response = schema.framed(response)
    return Answer("error", response, (), cause, name, isinstance(error, Contradiction))
