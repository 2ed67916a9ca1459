"""Stage 1: a message's bytes become a request in its algorithm's types."""

from collections.abc import Sequence

from rankstream.features.columns.actions import LEFT_OUT
from rankstream.features.errors import brief
from rankstream.ranking.formats.codec import Document
from rankstream.ranking.formats.decoder import load, read_envelope
from rankstream.ranking.formats.registry import codec_of
from rankstream.ranking.formats.request_decoder import RequestDecoder
from rankstream.ranking.formats.schemas.schema import schema_id
from rankstream.ranking.messages.errors import Contradiction, InvalidMessage
from rankstream.ranking.messages.problems import problem
from rankstream.ranking.messages.requests import AnyRequest, RankedRequest, Request
from rankstream.ranking.messages.responses import Answer, Record, Response, new_attempt
from rankstream.ranking.pipeline.batch import RequestState
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.routes import Routes

_untyped: RequestDecoder[AnyRequest] = RequestDecoder(Request)


def decode(record: Record, routes: Routes) -> RequestState:
    """The state of one message. An invalid one has no request, and already has its answer."""
    value, arrival_ms = record
    schema = routes.schemas.get(schema_id(value)) if routes.schemas.definitions else None
    schema_format = None
    try:
        if schema:
            value, schema_format = routes.schemas.plain(value, "requests"), schema.definition.format
        document = load(value)
        bound = routes.sole_program or _program_of(value, document, routes)
        request, unknown_fields = read_request(bound, document, arrival_ms, schema_format)
        if request.algorithm is not None:
            _program_named(request.algorithm, routes)  # It refuses a request for another algorithm.
    except InvalidMessage as error:
        return RequestState(None, answer=_refusal(value, schema_format, error, routes))
    return RequestState(
        request,
        codec=codec_of(value),
        document=document,
        algorithm=bound.algorithm.name,
        arrival_ms=arrival_ms,
        unknown_fields=unknown_fields,
        schema_format=schema_format,
    )


def read_request(
    bound: BoundProgram, document: Document, arrival_ms: int | None, schema_format: str | None
) -> tuple[RankedRequest, Sequence[str]]:
    """A request to this program, and its unknown fields. Its time of arrival is its timestamp, unless it has one."""
    decoder = bound.program.decoder
    request, unchecked = decoder.read_for_ranking(document)
    if request.timestamp is None:
        request.timestamp = arrival_ms
    if schema_format == "PROTOBUF" and bound.program.candidates and not request.actions:
        request.actions = LEFT_OUT  # Protobuf cannot tell an empty list from none.
    return request, decoder.unknown_fields(unchecked)


class _UnknownAlgorithm(InvalidMessage):
    """A request names an algorithm that this worker does not serve."""


def _program_of(value: bytes | None, document: Document, routes: Routes) -> BoundProgram:
    """A message that names no algorithm is read first, since it may be broken in a way that is more useful to know."""
    name = read_envelope(value).algorithm or _untyped.read(document).algorithm
    return _program_named(name, routes)


def _program_named(name: object, routes: Routes) -> BoundProgram:
    if isinstance(name, str) and name in routes.programs:
        return routes.programs[name]
    if not isinstance(name, str) and routes.sole_program:
        return routes.sole_program
    given = "is missing" if name is None else f"is {brief(name)}"
    raise _UnknownAlgorithm(f"`algorithm` {given}; this worker serves {', '.join(routes.programs)}")


def _refusal(value: bytes | None, schema_format: str | None, error: InvalidMessage, routes: Routes) -> Answer:
    envelope, name, version = read_envelope(value), None, None
    try:
        algorithm = _program_named(envelope.algorithm, routes).algorithm
        name, version = algorithm.name, algorithm.version
    except _UnknownAlgorithm as unknown:
        # A request that is meant for another algorithm has other fields, which is not what is wrong with it.
        error = unknown if envelope.algorithm else error
    cause = problem("unknown_algorithm" if isinstance(error, _UnknownAlgorithm) else "invalid_request", error)
    if envelope.id is None:
        return Answer("error", response=None, audits=(), problem=cause)
    response = Response(envelope.id, new_attempt(), "error", name, version, parameters=None, ranking=[], error=cause)
    encoded = codec_of(value).encode(response)
    schema = routes.schemas.writer(schema_format, "responses") if schema_format else None
    framed = schema.framed(encoded) if schema else encoded
    return Answer(
        "error", framed, audits=(), problem=cause, algorithm=name, contradicts=isinstance(error, Contradiction)
    )
