"""Builds the responses and audits of a batch."""

import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

from rankstream.features.datatypes import Floats
from rankstream.features.evaluator import Batch
from rankstream.models.algorithm import Algorithm
from rankstream.models.audits import AuditValues
from rankstream.models.messages import Audit, Id, Problem, Ranked, Request, Response

AnyRequest = Request[Any, Any]
AuditForm = Literal["plain", "packed"] | None
"""`packed` is only for encoding as MessagePack. `None` is no audit."""
Result = tuple[Response, Audit | None]

_MESSAGE_LENGTH = 1000


def new_attempt() -> str:
    return os.urandom(8).hex()


def problem(code: str, cause: object) -> Problem:
    """The cause is cut to fit, and made valid Unicode: it may quote a user's exception."""
    return Problem(code, str(cause)[:_MESSAGE_LENGTH].encode(errors="backslashreplace").decode())


def ranked(
    algorithm: Algorithm,
    parameters: str,
    requests: Sequence[AnyRequest],
    audited: Sequence[AuditForm],
    batch: Batch,
    scores: Floats,
) -> list[Result]:
    name, version = algorithm.name, algorithm.version
    values = {form: AuditValues(batch, form == "packed") for form in set(audited) if form}
    results: list[Result] = []
    negated = -scores
    for position, (start, end) in enumerate(pairwise(batch.frame.bounds)):
        request, attempt = requests[position], new_attempt()
        ids, own = [action.id for action in request.actions], scores[start:end]
        order = negated[start:end].argsort(kind="stable")[: request.top_k]
        ranking = list(map(Ranked, [ids[row] for row in order.tolist()], own[order].tolist()))
        audit = None
        if form := audited[position]:
            audit = Audit(
                request.id,
                attempt,
                request.timestamp,
                name,
                version,
                parameters,
                ids,
                values[form].shared(position),
                values[form].features(position),
                own.tolist(),
            )
        results.append((Response(request.id, attempt, "ok", name, version, parameters, ranking), audit))
    return results


def degraded(
    algorithm: Algorithm, parameters: str | None, request: AnyRequest, audited: AuditForm, cause: Problem
) -> Result:
    """For a valid request that could not be scored: the fallback order, with no scores."""
    name, version, attempt = algorithm.name, algorithm.version, new_attempt()
    ids = [action.id for action in request.actions]
    ranking = [Ranked(action.id, None) for action in algorithm.fallback.order(request.actions)[: request.top_k]]
    scores: list[float | None] = [None] * len(ids)
    audit = Audit(request.id, attempt, request.timestamp, name, version, parameters, ids, {}, {}, scores)
    response = Response(request.id, attempt, "degraded", name, version, parameters, ranking, cause)
    return response, audit if audited else None


def invalid(request_id: Id, algorithm: Algorithm | None, cause: Problem) -> Response:
    name, version = (algorithm.name, algorithm.version) if algorithm else (None, None)
    return Response(request_id, new_attempt(), "error", name, version, None, [], cause)
