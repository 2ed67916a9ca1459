"""Stage 2: each request gets its variant and its package, and joins the batch of that program."""

import hashlib
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter

from msgspec.structs import replace

from rankstream.features.columns.actions import LEFT_OUT
from rankstream.features.runtime.sources import StoreAccess
from rankstream.features.runtime.stats import BatchStats
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.problems import NO_PARAMETERS, problem
from rankstream.ranking.messages.requests import Id
from rankstream.ranking.messages.responses import Problem
from rankstream.ranking.messages.states import CONTROL
from rankstream.ranking.pipeline.batch import Batch, RequestState
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.decode import read_request
from rankstream.ranking.pipeline.routes import Routes

_ACTIONS_AT_ONCE = 10_000
"""The most action rows that a batch of several requests has, which bounds its memory."""
_deadline = attrgetter("deadline")


def route(
    states: Iterable[RequestState], routes: Routes, stats: BatchStats, failure: Problem | None
) -> Iterator[Batch]:
    """The batches of the valid requests. One that will not be scored is alone in a batch that has the cause."""
    groups: dict[tuple[BoundProgram, bool], list[RequestState]] = {}
    for state in states:
        if state.request is None:
            continue
        bound, cause = _route_one(state, routes)
        if failure or cause:
            yield Batch(bound, [state], StoreAccess(stats, state.deadline), failure or cause)
        else:
            groups.setdefault((bound, state.request.actions is LEFT_OUT), []).append(state)
    for (bound, _), group in groups.items():
        for part in in_parts(group):
            # The latest, so that one request's hurry never degrades another.
            yield Batch(bound, part, StoreAccess(stats, max(map(_deadline, part))))


def _route_one(state: RequestState, routes: Routes) -> tuple[BoundProgram, Problem | None]:
    """Complete a request's state. It returns its program, and the reason that it will not be scored if there is one."""
    bound, request = routes.programs[state.algorithm], state.request
    state.is_audited = _is_sampled(request.id, routes.audit_rate)
    if state.arrival_ms and (request.timeout_ms or routes.timeout_ms):
        timeout_ms = min(request.timeout_ms or math.inf, routes.timeout_ms or math.inf)
        state.deadline = (state.arrival_ms + timeout_ms) / 1000
    if routes.experiments:
        try:
            bound = _assign(state, bound, routes)
        except InvalidMessage as error:
            return bound, problem("variant_failed", error)
    return bound, _why_unscored(state, bound)


def route_to_shadows(state: RequestState, routes: Routes) -> Iterator[tuple[BoundProgram, RequestState]]:
    """A copy of a request for each shadow variant that it is in and that can read it. The audit rate does not apply."""
    experiment = routes.experiments.get(state.algorithm)
    if not (state.document and experiment):
        return
    for variant in filter(attrgetter("shadow"), experiment.assigner.variants_of(state.document) or ()):
        bound = experiment.programs[variant.name]
        with suppress(InvalidMessage):
            request, _ = read_request(bound, state.document, state.arrival_ms, state.schema_format)
            yield bound, replace(state, request=request, is_audited=True, variant=variant.name, is_shadow=True)


def _assign(state: RequestState, control: BoundProgram, routes: Routes) -> BoundProgram:
    """The program of the request's variant, in whose types the request is read again if they are others."""
    assert state.document
    experiment = routes.experiments.get(state.algorithm)
    variants = experiment.assigner.variants_of(state.document) if experiment else None
    if experiment is None or variants is None:
        return control
    state.variant = next((variant.name for variant in variants if not variant.shadow), CONTROL)
    state.split = experiment.assigner.split
    bound = experiment.programs.get(state.variant, control)
    if bound.algorithm is not control.algorithm:
        state.request, _ = read_request(bound, state.document, state.arrival_ms, state.schema_format)
    return bound


def _why_unscored(state: RequestState, bound: BoundProgram) -> Problem | None:
    if bound.parameters.package_id is None:
        return Problem(NO_PARAMETERS, f"no package is published for {bound.algorithm}")
    now = time.time()
    if now <= state.deadline or not state.arrival_ms:
        return None
    waited_ms, timeout_ms = now * 1000 - state.arrival_ms, state.deadline * 1000 - state.arrival_ms
    return Problem("timeout", f"the request waited {waited_ms:.0f} ms; its timeout is {round(timeout_ms, 2):g}")


def _is_sampled(request_id: Id, rate: float) -> bool:
    if rate in (0, 1):
        return bool(rate)
    digest = hashlib.blake2b(str(request_id).encode(), digest_size=8, salt=b"audit").digest()
    return int.from_bytes(digest) < rate * 2**64


def in_parts(states: list[RequestState]) -> list[list[RequestState]]:
    """The states in lists that are small enough for one batch."""
    if len(states) == 1:
        return [states]
    parts: list[list[RequestState]] = [[]]
    total_rows = 0
    for state in states:
        rows = state.request.actions.size * max(1, len(state.request.slots or ()))
        if parts[-1] and total_rows + rows > _ACTIONS_AT_ONCE:
            parts.append([])
            total_rows = 0
        parts[-1].append(state)
        total_rows += rows
    return parts
