"""The pipeline, which calls the stages in order.

decode -> route -> candidates -> filter -> shortlist -> fetch -> features -> score -> slate -> encode
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

from rankstream.features.runtime.garbage import without_collections
from rankstream.features.runtime.sources import StoreAccess
from rankstream.features.runtime.stats import BatchStats
from rankstream.ranking.messages.problems import cause_of
from rankstream.ranking.messages.responses import Answer, Problem, Record
from rankstream.ranking.pipeline.batch import Batch, RequestState
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.candidates import find_candidates
from rankstream.ranking.pipeline.decode import decode
from rankstream.ranking.pipeline.drift import DriftSampler
from rankstream.ranking.pipeline.encode import encode
from rankstream.ranking.pipeline.fallback import fall_back
from rankstream.ranking.pipeline.features import compute_features
from rankstream.ranking.pipeline.fetch import fetch
from rankstream.ranking.pipeline.filter import apply_filters
from rankstream.ranking.pipeline.route import in_parts, route, route_to_shadows
from rankstream.ranking.pipeline.routes import Routes
from rankstream.ranking.pipeline.score import score
from rankstream.ranking.pipeline.shortlist import shortlist
from rankstream.ranking.pipeline.slate import build_slates

Stages = Sequence[Callable[[Batch], None]]
THROUGH_FEATURES: Stages = (find_candidates, apply_filters, shortlist, fetch, compute_features)
THROUGH_SCORE: Stages = (*THROUGH_FEATURES, score)
THROUGH_SLATE: Stages = (*THROUGH_SCORE, build_slates)


@without_collections
def answer(
    records: Sequence[Record],
    routes: Routes,
    stats: BatchStats | None = None,
    failure: Problem | None = None,
    sampler: DriftSampler | None = None,
) -> list[Answer]:
    """One answer for each message, in order. It never raises. With a `failure`, every request is degraded for it."""
    stats = stats or BatchStats()
    states = [decode(record, routes) for record in records]
    stats.lap("decode")
    for batch in route(states, routes, stats, failure):
        for part in rank(batch):
            encode(part, routes)
            if sampler:
                sampler.offer(part)
    return [state.answer for state in states]  # type: ignore[misc]


def rank(batch: Batch) -> list[Batch]:
    """The batch with its slates, in parts if a request fails. That one is degraded, and the others are unharmed."""
    cause, size = batch.cause, len(batch.states)
    if cause is None:
        try:
            return [run(batch, THROUGH_SLATE)]
        except Exception as error:  # The user's code may raise anything.
            cause = cause_of(error)
    if size > 1:
        first_half, second_half = batch.restarted(slice(size // 2)), batch.restarted(slice(size // 2, size))
        return rank(first_half) + rank(second_half)
    return [run(batch.restarted(cause=cause), (fall_back, build_slates))]


def run(batch: Batch, stages: Stages) -> Batch:
    """The batch after these stages. It raises what a stage raises, as training and debugging want."""
    for stage in stages:
        stage(batch)
    return batch


def answer_for_shadows(records: Sequence[Record], routes: Routes) -> list[Answer]:
    """An answer for each message that holds only the audits of the shadow variants that it is in."""
    copies = [list(route_to_shadows(decode(record, routes), routes)) for record in records]
    groups: dict[BoundProgram, list[RequestState]] = defaultdict(list)
    for bound, state in chain(*copies):
        groups[bound].append(state)
    for bound, states in groups.items():
        for some in in_parts(states):
            for part in rank(Batch(bound, some, StoreAccess(BatchStats()))):
                encode(part, routes)
    answers = []
    for of_record in copies:
        audits = [audit for _, state in of_record if state.answer for audit in state.answer.audits]
        answers.append(Answer("shadow", response=None, audits=audits, problem=None))
    return answers
