"""Stage 9: each slate becomes a response and an audit, in the format that the request came in."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

from msgspec import Raw

from rankstream.features.columns.types import Floats, Index
from rankstream.ranking.formats.audits import AuditValues, encode_audit
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.formats.packing import packed_ids, packed_numbers, packed_ranking
from rankstream.ranking.messages.requests import Id
from rankstream.ranking.messages.responses import Answer, Audit, Ranked, Response, new_attempt
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.routes import Routes
from rankstream.ranking.pipeline.served import served_records
from rankstream.ranking.slate.policy import Slate

Result = tuple[Response, Audit | None]

_MOST_GROWTH = 4
"""How many times larger than its MessagePack an audit can be in Avro or Protobuf."""


def encode(batch: Batch, routes: Routes) -> None:
    """Set each request's answer."""
    served = list(served_records(batch)) if routes.reports_responses else repeat(None)
    for state, (response, audit), record in zip(batch.states, results(batch), served):  # noqa: B905
        assert state.codec
        encoded, audit_schema = state.codec.encode(response), None
        if state.schema_format and (schema := routes.schemas.writer(state.schema_format, "responses")):
            encoded, audit_schema = schema.framed(encoded), routes.schemas.writer(state.schema_format, "audits")
        if audit and audit_schema:
            parts = encode_audit(audit, state.codec, routes.max_audit_bytes // _MOST_GROWTH)
            audits: Sequence[bytes] = list(map(audit_schema.framed, parts))
        else:
            audits = encode_audit(audit, state.codec, routes.max_audit_bytes) if audit else ()
        state.answer = Answer(
            response.status, encoded, audits, response.error, response.algorithm, False, state.unknown_fields, record
        )
    batch.stats.lap("encode")


def results(batch: Batch) -> Iterator[Result]:
    """Each request's response, with its audit if it is sampled or has read live data.

    For a request that came as MessagePack, the ranking and the features are that already.
    """
    context, cause = batch.context, batch.cause
    name, version, package_id = context.algorithm.name, context.algorithm.version, context.package_id
    values: dict[bool, AuditValues] = {}
    versions = batch.table_readings() if context.live else ()
    for number, state in enumerate(batch.states):
        request, slate, attempt = batch.requests[number], batch.slates[number], new_attempt()
        rows = slice(0) if cause else _rows(batch, number, slate)
        scores = None if cause else batch.scores[rows]
        ranking: Any
        ids: Any
        listed: Any
        if (packed := state.codec is MSGPACK) and scores is not None and not slate.slots:
            ranking = packed_ranking(ids := packed_ids(request.actions), slate.actions, scores, slate.probabilities)
        else:
            ranking = _ranking(ids := [action.id for action in request.actions], slate, scores)
        audit, readings = None, batch.readings(number) if context.reads_counters else None
        tables = versions[number] or None if versions else None
        if state.is_audited or readings or tables:
            shared, features = {}, {}
            if state.is_audited and not cause:
                if packed not in values:
                    values[packed] = AuditValues(batch.features, packed)
                shared, features = values[packed].shared(number), values[packed].features(rows)
            if scores is None or type(ids) is list:
                listed = [None] * len(ids) if scores is None else scores.tolist()
            else:
                ids, listed = Raw(ids), packed_numbers(scores)
            content = (ids, shared, features, listed, readings, state.variant, state.is_shadow, tables)
            audit = Audit(request.id, attempt, request.timestamp, name, version, package_id, *content)
        problem = batch.problem(number)
        ending = (ranking, problem, state.variant, state.split)
        yield Response(request.id, attempt, "degraded" if problem else "ok", name, version, package_id, *ending), audit


def _ranking(ids: Sequence[Id], slate: Slate, scores: Floats | None) -> list[Ranked]:
    ordered = (
        map(ids.__getitem__, slate.actions.tolist()),
        repeat(None) if scores is None else scores[slate.actions].tolist(),
    )
    extras = (
        (slate.probabilities or repeat(None), slate.slots or repeat(None)) if slate.probabilities or slate.slots else ()
    )
    return list(map(Ranked, *ordered, *extras))


def _rows(batch: Batch, number: int, slate: Slate) -> slice | Index:
    """Each action's row: where actions are scored for several kinds of slot, that of the slot that it has."""
    frame = batch.features.frame
    if frame.layers:
        return frame.action_rows(number, dict(zip(slate.actions.tolist(), slate.layers, strict=False)))
    return slice(frame.bounds[number], frame.bounds[number + 1])
