"""The fallback, which stands in for stages 3 to 7 where a valid request cannot be scored, and joins at `slate`."""

from typing import Any

import numpy as np

from rankstream.features.columns.layouts import Objects, object_array
from rankstream.features.columns.types import Array
from rankstream.features.graph.nodes import RequestWide
from rankstream.ranking.messages.responses import Problem
from rankstream.ranking.pipeline.batch import Batch, with_actions
from rankstream.ranking.slate.builder import SlateBuilder
from rankstream.ranking.slate.policy import BoundRule
from rankstream.ranking.slate.rules import Filter

_STEP = 1e-9
"""The gap between neighbours in the fallback order: any boost outweighs it, and to a softmax they are equals."""
_ATTEMPTS = 16
"""How often a filter's value is computed, each time without the actions that made it fail."""


def fall_back(batch: Batch) -> None:
    """Order one request by the algorithm's fallback, under each rule that can be applied, and name the others."""
    (request,), context = batch.requests, batch.context
    scores = np.empty(len(request.actions))
    scores[context.algorithm.fallback.order(request.actions)] = -_STEP * np.arange(len(scores))
    by_slot = any(evaluator.reads_slots for evaluator in context.fallback_values.values())
    layers = range(len(request.slots or ()) if by_slot else 0)
    builder = SlateBuilder(request, np.tile(scores, len(layers) or 1), layers)
    batch.builders = [builder]
    notes = [note for rule in context.policy.rules if request.actions and (note := _apply(rule, builder, batch))]
    if batch.cause and notes:
        batch.cause = Problem(batch.cause.code, "; ".join([batch.cause.message, *notes]))


def _apply(bound: BoundRule, builder: SlateBuilder, batch: Batch) -> str | None:
    """Apply as much of a rule as can be, and say so if that is not all."""
    stand_in, known = bound.rule.stand_in, np.arange(builder.size)
    values = np.full((len(bound.inputs), *builder.utility.shape), stand_in, object)
    evaluator = batch.context.fallback_values.get(bound.title)
    is_by_action = stand_in is not None and not bound.plan.has(RequestWide)
    for _ in range(_ATTEMPTS):
        if evaluator is None:
            break
        features = evaluator.start([with_actions(builder.request, known)])
        features.frame.finds_all_failures = True
        try:
            evaluator.fetch(features, batch.restarted().lookups)
            evaluator.compute(features)
            layers, found = features.frame.layers_of_slots(0) or [0] * len(builder.utility), values.copy()
            for number, name in enumerate(bound.inputs):
                found[number][:, known] = object_array(features.objects(name)).reshape(-1, len(known))[layers]
            bound.apply(builder, _converted(bound, found, builder))
            return _note(bound, builder.size - len(known))
        except Exception:
            failed = np.array(features.frame.failed_rows, int) % len(known)
            if not (is_by_action and len(failed) and len(known := np.delete(known, failed))):
                break
    if stand_in is not None:
        bound.apply(builder, _converted(bound, values, builder))
    return _note(bound, builder.size)


def _converted(bound: BoundRule, values: Array, builder: SlateBuilder) -> list[Any]:
    return bound.convert((Objects(column.ravel().tolist()) for column in values), [builder.request])


def _note(bound: BoundRule, count: int) -> str | None:
    if not isinstance(bound.rule, Filter):
        return f"{bound.title} could not be applied" if count else None
    fate = "kept" if bound.rule.on_failure == "keep" else "left out"
    return f"{bound.title} could not be applied to {count:,} of the actions, so they are {fate}" if count else None
