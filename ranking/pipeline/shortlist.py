"""Stage 5: a cheap score chooses the actions that get the costly features."""

from itertools import repeat

import numpy as np

from rankstream.features.columns.types import Floats, Index
from rankstream.features.compiler.outputs import FirstStageScore
from rankstream.ranking.messages.requests import with_actions
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.slate.builder import SlateBuilder


def shortlist(batch: Batch) -> None:
    """Narrow each request to its best actions that may be shown, and those that a pin or a slot needs."""
    first_stage = batch.program.first_stage
    if not first_stage:
        return
    values = batch.evaluate(first_stage.scores)
    scores = np.split(values.by_action(FirstStageScore()).floats(), values.frame.bounds[1:-1])
    batch.kept = list(map(_choose, batch.filtered, scores, repeat(first_stage.size)))
    pairs = zip(batch.requests, batch.kept, strict=True)
    batch.requests = [with_actions(request, request.actions.take(kept)) for request, kept in pairs]
    if batch.positions:
        batch.positions = [
            np.take(shown, kept).tolist() for shown, kept in zip(batch.positions, batch.kept, strict=True)
        ]


def _choose(builder: SlateBuilder, scores: Floats, size: int) -> Index:
    """The positions, in input order. Where no action has a score, as early in a training log, all that may be pass."""
    if not builder.size:
        return np.arange(0)
    best_scores = np.fmax.reduce(scores.reshape(-1, builder.size))
    builder.utility += np.nan_to_num(best_scores, nan=np.finfo(float).min)
    is_allowed = ~np.isnan(builder.utility).all(axis=0)
    order = (-best_scores).argsort(kind="stable")

    is_kept = np.zeros(builder.size, bool)
    is_kept[list(builder.pins().values())] = True
    for slot in range(len(builder.request.slots or ())):
        fits = builder.fits(slot)
        if (fits != is_allowed).any():
            spare = order[(fits & ~is_kept)[order]]
            is_kept[spare[:1]] = True
    allowed_in_order = order[is_allowed[order]]
    is_kept[allowed_in_order if np.isnan(best_scores).all() else allowed_in_order[:size]] = True
    return is_kept.nonzero()[0]
