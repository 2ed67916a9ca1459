"""Builds the responses and audits of a batch."""

import os
from collections.abc import Sequence
from itertools import pairwise, repeat
from typing import Any, Literal, cast

from rankstream.features.columns.types import Floats
from rankstream.features.errors import FeatureError, RankstreamError
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.errors import Late, Unavailable
from rankstream.models.slate.policy import Policy, Slate, place
from rankstream.models.wire.audits import AuditValues
from rankstream.models.wire.messages import AnyRequest, Audit, Id, Problem, Ranked, Response

AuditForm = Literal["plain", "packed"] | None
"""`packed` is only for encoding as MessagePack. `None` is no audit, unless counters were read."""
Result = tuple[Response, Audit | None]

_MESSAGE_LENGTH = 1000


def new_attempt() -> str:
    return os.urandom(8).hex()


def problem(code: str, cause: object) -> Problem:
    """The cause is cut to fit, and made valid Unicode: it may quote a user's exception."""
    return Problem(code, str(cause)[:_MESSAGE_LENGTH].encode(errors="backslashreplace").decode())


def cause_of(error: Exception) -> Problem:
    if isinstance(error, FeatureError):
        return problem("feature_failed", error)
    if isinstance(error, Unavailable):
        return problem("timeout" if isinstance(error, Late) else "lookup_failed", error)
    return problem(
        "scoring_failed", error if isinstance(error, RankstreamError) else f"{type(error).__name__}: {error}"
    )


def ranked(
    algorithm: Algorithm,
    parameters: str,
    audited: Sequence[AuditForm],
    batch: FeatureBatch,
    scores: Floats,
    policy: Policy,
) -> list[Result]:
    name, version = algorithm.name, algorithm.version
    requests = cast(Sequence[AnyRequest], batch.frame.requests)
    values = {form: AuditValues(batch, form == "packed") for form in set(audited) if form}
    simple = policy.is_plain and all(request.slots is None for request in requests)
    builders, negated = None if simple else policy.builders(batch, scores), -scores
    results: list[Result] = []
    for position, (start, end) in enumerate(pairwise(batch.frame.bounds)):
        request, attempt = requests[position], new_attempt()
        ids = [action.id for action in request.actions]
        rows: Any = slice(start, end)
        if builders is None:
            own = scores[rows]
            order = negated[rows].argsort(kind="stable")[: request.top_k]
            ranking = list(map(Ranked, [ids[row] for row in order.tolist()], own[order].tolist()))
        else:
            slate = place(next(builders), policy.exploration, request.id)
            if end - start > len(ids):
                rows = batch.frame.action_rows(position, dict(zip(slate.actions, slate.layers, strict=True)))
            own = scores[rows]
            ranking = _entries(ids, slate, own[slate.actions].tolist())
        audit, form = None, audited[position]
        if form or batch.is_live:
            audit = Audit(
                request.id,
                attempt,
                request.timestamp,
                name,
                version,
                parameters,
                ids,
                values[form].shared(position) if form else {},
                values[form].features(rows) if form else {},
                own.tolist(),
                batch.readings(position),
            )
        results.append((Response(request.id, attempt, "ok", name, version, parameters, ranking), audit))
    return results


def _entries(ids: Sequence[Id], slate: Slate, scores: Any) -> list[Ranked]:
    return list(map(Ranked, map(ids.__getitem__, slate.actions), scores, slate.probabilities, slate.slots))


def degraded(
    algorithm: Algorithm,
    parameters: str | None,
    request: AnyRequest,
    audited: AuditForm,
    cause: Problem,
    slate: Slate,
) -> Result:
    """For a valid request that could not be scored."""
    name, version, attempt = algorithm.name, algorithm.version, new_attempt()
    ids = [action.id for action in request.actions]
    scores: list[float | None] = [None] * len(ids)
    audit = Audit(request.id, attempt, request.timestamp, name, version, parameters, ids, {}, {}, scores)
    response = Response(
        request.id, attempt, "degraded", name, version, parameters, _entries(ids, slate, repeat(None)), cause
    )
    return response, audit if audited else None


def invalid(request_id: Id, algorithm: Algorithm | None, cause: Problem) -> Response:
    name, version = (algorithm.name, algorithm.version) if algorithm else (None, None)
    return Response(request_id, new_attempt(), "error", name, version, None, [], cause)
