"""Builds the responses and audits of a batch."""

import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import msgspec

from rankstream.features.datatypes import Floats, Scope
from rankstream.features.evaluator import Batch
from rankstream.models.algorithm import Algorithm
from rankstream.models.codec import action_id, encode
from rankstream.models.messages import Audit, Id, Problem, Ranked, Request, Response

AnyRequest = Request[Any, Any]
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
    audited: Sequence[bool],
    batch: Batch,
    scores: Floats,
) -> list[Result]:
    name, version = algorithm.name, algorithm.version
    shared: dict[str, Sequence[Any]] = {}
    features: dict[str, Sequence[Any]] = {}
    for feature in batch.columns if any(audited) else ():
        if batch.scope(feature).per_action:
            features[feature] = batch.values(feature)
        else:
            shared[feature] = batch.values(feature, Scope.SHARED)

    results: list[Result] = []
    negated = -scores
    for position, (start, end) in enumerate(pairwise(batch.frame.bounds)):
        request, attempt = requests[position], new_attempt()
        ids, own = list(map(action_id, request.actions)), scores[start:end]
        order = negated[start:end].argsort(kind="stable")[: request.top_k]
        ranking = list(map(Ranked, map(ids.__getitem__, order.tolist()), own[order].tolist()))
        audit = None
        if audited[position]:
            audit = Audit(
                request.id,
                attempt,
                request.timestamp,
                name,
                version,
                parameters,
                ids,
                {feature: values[position] for feature, values in shared.items()},
                {feature: values[start:end] for feature, values in features.items()},
                own.tolist(),
            )
        results.append((Response(request.id, attempt, "ok", name, version, parameters, ranking), audit))
    return results


def degraded(
    algorithm: Algorithm, parameters: str | None, request: AnyRequest, audited: bool, cause: Problem
) -> Result:
    """For a valid request that could not be scored: its own order, with no scores."""
    name, version, attempt = algorithm.name, algorithm.version, new_attempt()
    ids = list(map(action_id, request.actions))
    ranking = [Ranked(action, None) for action in ids[: request.top_k]]
    scores: list[float | None] = [None] * len(ids)
    audit = Audit(request.id, attempt, request.timestamp, name, version, parameters, ids, {}, {}, scores)
    response = Response(request.id, attempt, "degraded", name, version, parameters, ranking, cause)
    return response, audit if audited else None


def invalid(request_id: Id, algorithm: Algorithm | None, cause: Problem) -> Response:
    name, version = (algorithm.name, algorithm.version) if algorithm else (None, None)
    return Response(request_id, new_attempt(), "error", name, version, None, [], cause)


def encode_audit(audit: Audit, as_json: bool, max_bytes: int) -> list[bytes]:
    """One message, or numbered parts that each hold some of the actions."""
    encoded = [encode(audit, as_json)]
    count = len(audit.actions)
    while (largest := max(map(len, encoded))) > max_bytes and len(encoded) < count:
        parts = min(count, len(encoded) * (largest // max_bytes + 1))
        bounds = pairwise(count * part // parts for part in range(parts + 1))
        encoded = [
            encode(
                msgspec.structs.replace(
                    audit,
                    actions=audit.actions[start:end],
                    shared={} if part else audit.shared,
                    features={name: values[start:end] for name, values in audit.features.items()},
                    scores=audit.scores[start:end],
                    part=part,
                    parts=parts,
                ),
                as_json,
            )
            for part, (start, end) in enumerate(bounds)
        ]
    return encoded


def join_audit(parts: Sequence[Audit]) -> Audit:
    """The inverse of `encode_audit`'s split, from all the parts in any order."""
    parts = sorted(parts, key=lambda audit: audit.part or 0)
    return msgspec.structs.replace(
        parts[0],
        actions=[action for part in parts for action in part.actions],
        features={name: [value for part in parts for value in part.features[name]] for name in parts[0].features},
        scores=[score for part in parts for score in part.scores],
        part=None,
        parts=None,
    )
