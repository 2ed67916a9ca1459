"""Stage 10: each slate becomes a response and an audit, in the format that the request came in."""

from collections.abc import Iterable

from rankstream.features.columns.types import Index
from rankstream.ranking.formats.audit_values import AuditValues
from rankstream.ranking.formats.audits import encode_audit
from rankstream.ranking.formats.writers import PLAIN_WRITER, ColumnWriter
from rankstream.ranking.messages.responses import Answer, Audit, Response, new_attempt
from rankstream.ranking.pipeline.batch import Batch, RequestState
from rankstream.ranking.pipeline.routes import Routes
from rankstream.ranking.pipeline.served import served_records
from rankstream.ranking.slate.policy import Slate

Result = tuple[Response, Audit | None]

_MOST_GROWTH = 4
"""How many times larger than its MessagePack an audit can be in Avro or Protobuf."""


def encode(batch: Batch, routes: Routes) -> None:
    """Set each request's answer."""
    served: Iterable[tuple[bytes, bytes] | None] = [None] * len(batch.states)
    if routes.reports_responses:
        served = served_records(batch, routes.other_versions(batch.program.algorithm))
    # Only an audit records the live data that a request has read, or the candidates that it got. `collect` needs both.
    needs_audits = bool(batch.reader.counts or batch.reader.versioned_rows or batch.selections)
    for state, (response, audit), record in zip(batch.states, results(batch, needs_audits), served, strict=True):
        state.answer = Answer(
            response.status,
            _encoded_response(response, state, routes),
            _encoded_audit(audit, state, routes) if audit else (),
            response.error,
            response.algorithm,
            unknown_fields=state.unknown_fields,
            served=record,
        )
    batch.stats.lap("encode")


def _encoded_response(response: Response, state: RequestState, routes: Routes) -> bytes:
    assert state.codec
    encoded = state.codec.encode(response)
    schema = routes.schemas.writer(state.schema_format, "responses") if state.schema_format else None
    return schema.framed(encoded) if schema else encoded


def _encoded_audit(audit: Audit, state: RequestState, routes: Routes) -> list[bytes]:
    assert state.codec
    schema = routes.schemas.writer(state.schema_format, "audits") if state.schema_format else None
    if schema is None:
        return encode_audit(audit, state.codec, routes.max_audit_bytes)
    return list(map(schema.framed, encode_audit(audit, state.codec, routes.max_audit_bytes // _MOST_GROWTH)))


def results(batch: Batch, needs_audits: bool = False) -> list[Result]:
    """Each request's response, with its audit if it is sampled. With `needs_audits`, others get one with no features.

    Their columns are as the writer of the request's format has made them.
    """
    algorithm, package_id = batch.program.algorithm, batch.bound.parameters.package_id
    audits, found = None, list[Result]()
    for number, state in enumerate(batch.states):
        request, slate, problem = batch.requests[number], batch.slates[number], batch.problem(number)
        writer = state.codec.writer if state.codec else PLAIN_WRITER
        rows = None if batch.cause else _rows(batch, number, slate)
        response = Response(
            request.id,
            new_attempt(),
            "degraded" if problem else "ok",
            algorithm.name,
            algorithm.version,
            package_id,
            writer.ranking(request.actions.column("id"), slate, None if rows is None else batch.scores[rows]),
            error=problem,
            variant=state.variant,
            experiment=state.split,
        )
        if state.is_audited or needs_audits:
            audits = audits or _Audits(batch)
            found.append((response, audits.of(number, response, writer, rows)))
        else:
            found.append((response, None))
    return found


class _Audits:
    """The maker of one batch's audits."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._table_readings = batch.reader.table_readings() if batch.reader.versioned_rows else None
        self._values: dict[ColumnWriter, AuditValues] = {}

    def of(self, number: int, response: Response, writer: ColumnWriter, rows: slice | Index | None) -> Audit:
        """The audit of one request. `rows` are its action rows, if it was scored."""
        batch = self._batch
        state, request = batch.states[number], batch.requests[number]
        shared, features = {}, {}
        if state.is_audited and rows is not None:
            if writer not in self._values:
                self._values[writer] = writer.features(batch.features)
            shared, features = self._values[writer].shared(number), self._values[writer].features(rows)
        return Audit(
            id=request.id,
            attempt=response.attempt,
            timestamp=request.timestamp,
            algorithm=batch.program.algorithm.name,
            version=batch.program.algorithm.version,
            parameters=response.parameters,
            actions=writer.values(request.actions.column("id")),
            shared=shared,
            features=features,
            scores=[None] * request.actions.size if rows is None else writer.numbers(batch.scores[rows]),
            counters=batch.reader.counter_readings(number, writer.counts),
            variant=state.variant,
            shadow=state.is_shadow,
            tables=self._table_readings[number] if self._table_readings else None,
        )


def _rows(batch: Batch, number: int, slate: Slate) -> slice | Index:
    """Each action's row: where actions are scored for several kinds of slot, that of the slot that it has."""
    frame = batch.features.frame
    if frame.layers:
        return frame.action_rows(number, dict(zip(slate.actions.tolist(), slate.layers, strict=False)))
    return slice(frame.bounds[number], frame.bounds[number + 1])
