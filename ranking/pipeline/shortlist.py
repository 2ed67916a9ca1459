"""Stage 4: a cheap score chooses the actions that get the costly features."""

from itertools import repeat

import numpy as np

from rankstream.features.columns.types import Floats, Index
from rankstream.ranking.pipeline.batch import Batch, with_actions
from rankstream.ranking.pipeline.context import FIRST_STAGE
from rankstream.ranking.slate.builder import SlateBuilder


def shortlist(batch: Batch) -> None:
    """Narrow each request to its best actions that may be shown, and those that a pin or a slot needs."""
    if not (shortlister := batch.context.shortlister):
        return
    values = shortlister.scores.evaluate(batch.requests, batch.lookups)
    scores = np.split(values.by_action(FIRST_STAGE).floats(), values.frame.bounds[1:-1])
    batch.kept = list(map(_choose, batch.filtered, scores, repeat(shortlister.size)))
    batch.requests = list(map(with_actions, batch.requests, batch.kept))
    if batch.positions:
        batch.positions = [np.take(*pair).tolist() for pair in zip(batch.positions, batch.kept, strict=True)]


def _choose(builder: SlateBuilder, scores: Floats, size: int) -> Index:
    """The positions, in input order. Where no action has a score, as early in a training log, all that may be pass."""
    if not builder.size:
        return np.arange(0)
    scores = np.fmax.reduce(scores.reshape(-1, builder.size))
    builder.utility += np.nan_to_num(scores, nan=np.finfo(float).min)
    allowed = ~np.isnan(builder.utility).all(axis=0)
    order = (-scores).argsort(kind="stable")
    reserved = np.zeros(builder.size, bool)
    reserved[list(builder.pins().values())] = True
    for fits in map(builder.fits, range(len(builder.request.slots or ()))):
        if (fits != allowed).any():
            reserved[order[(fits & ~reserved)[order]][:1]] = True
    reserved[order[allowed[order]][: None if np.isnan(scores).all() else size]] = True
    return reserved.nonzero()[0]
