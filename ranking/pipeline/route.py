"""Stage 2: each request gets its variant and its package, and joins the batch of that context."""

import hashlib
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter

from msgspec.structs import replace

from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.problems import NO_PARAMETERS, problem
from rankstream.ranking.messages.requests import Id
from rankstream.ranking.messages.responses import Problem
from rankstream.ranking.messages.states import CONTROL
from rankstream.ranking.pipeline.batch import Batch, RequestState
from rankstream.ranking.pipeline.context import Context
from rankstream.ranking.pipeline.decode import read_request
from rankstream.ranking.pipeline.routes import Routes
from rankstream.ranking.pipeline.stats import BatchStats
from rankstream.ranking.pipeline.store_access import StoreAccess

_ACTIONS_AT_ONCE = 10_000
"""The most action rows that a batch of several requests has, which bounds its memory."""
_deadline = attrgetter("deadline")


def route(
    states: Iterable[RequestState], routes: Routes, stats: BatchStats, failure: Problem | None
) -> Iterator[Batch]:
    """The batches of the valid requests. One that will not be scored is alone in a batch that has the cause."""
    groups: dict[Context, list[RequestState]] = {}
    for state in states:
        if state.request is None:
            continue
        context, cause, rate = routes.contexts[state.algorithm], failure, routes.audit_rate
        state.is_audited = rate == 1 or (rate > 0 and _is_sampled(state.request.id, rate))
        if state.arrival_ms and (timeouts := [*filter(None, (state.request.timeout_ms, routes.timeout_ms))]):
            state.deadline = (state.arrival_ms + min(timeouts)) / 1000
        if routes.experiments:
            try:
                context = _assign(state, context, routes)
            except InvalidMessage as error:
                cause = cause or problem("variant_failed", error)
        if context.package_id is None or state.deadline < math.inf:
            cause = cause or _why_unscored(state, context)
        if cause:
            yield Batch(context, [state], StoreAccess(context, stats, state.deadline), cause)
        else:
            groups.setdefault(context, []).append(state)
    for context, group in groups.items():
        for part in in_parts(group) if len(group) > 1 else [group]:
            # The latest, so that one request's hurry never degrades another.
            yield Batch(context, part, StoreAccess(context, stats, max(map(_deadline, part))))


def route_to_shadows(state: RequestState, routes: Routes) -> Iterator[tuple[Context, RequestState]]:
    """A copy of a request for each shadow variant that it is in and that can read it. The audit rate does not apply."""
    if state.document and (experiment := routes.experiments.get(state.algorithm)):
        for variant in filter(attrgetter("shadow"), experiment.assigner.variants_of(state.document) or ()):
            with suppress(InvalidMessage):
                request, _ = read_request(
                    context := experiment.contexts[variant.name], state.document, state.arrival_ms
                )
                yield context, replace(state, request=request, is_audited=True, variant=variant.name, is_shadow=True)


def _assign(state: RequestState, control: Context, routes: Routes) -> Context:
    """The context of the request's variant, in whose types the request is read again if they are others."""
    assert state.document
    experiment = routes.experiments.get(state.algorithm)
    if not experiment or (variants := experiment.assigner.variants_of(state.document)) is None:
        return control
    state.variant = next((variant.name for variant in variants if not variant.shadow), CONTROL)
    state.split, context = experiment.assigner.split, experiment.contexts.get(state.variant, control)
    if context.algorithm is not control.algorithm:
        state.request, _ = read_request(context, state.document, state.arrival_ms)
    return context


def _why_unscored(state: RequestState, context: Context) -> Problem | None:
    if context.package_id is None:
        return Problem(NO_PARAMETERS, f"no package is published for {context.algorithm}")
    if state.arrival_ms and (now := time.time()) > state.deadline:
        waited_ms, timeout_ms = (moment * 1000 - state.arrival_ms for moment in (now, state.deadline))
        return Problem("timeout", f"the request waited {waited_ms:.0f} ms; its timeout is {round(timeout_ms, 2):g}")
    return None


def _is_sampled(request_id: Id, rate: float) -> bool:
    digest = hashlib.blake2b(str(request_id).encode(), digest_size=8, salt=b"audit").digest()
    return int.from_bytes(digest) < rate * 2**64


def in_parts(states: Iterable[RequestState]) -> Iterator[list[RequestState]]:
    """The states in lists that are small enough for one batch."""
    part, total = list[RequestState](), 0
    for state in states:
        total += (rows := len(state.request.actions) * (len(state.request.slots or ()) or 1))
        if part and total > _ACTIONS_AT_ONCE:
            yield part
            part, total = [], rows
        part.append(state)
    yield part
