"""The fallback, which stands in for stages 3 to 8 where a valid request cannot be scored, and joins at `slate`."""

from contextlib import suppress

import numpy as np

from rankstream.features.columns.actions import LEFT_OUT
from rankstream.features.columns.layouts import Objects, object_array
from rankstream.features.columns.types import Array, Index
from rankstream.features.errors import RankstreamError
from rankstream.features.graph.nodes import RequestWide
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.features.runtime.sources import TableReader
from rankstream.ranking.messages.requests import with_actions
from rankstream.ranking.messages.responses import Problem
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.candidates import adopt, judge, selection_of
from rankstream.ranking.slate.builder import SlateBuilder
from rankstream.ranking.slate.policy import BoundRule
from rankstream.ranking.slate.rules import Filter

_STEP = 1e-9
"""The gap between neighbours in the fallback order: any boost outweighs it, and to a softmax they are equals."""
_ATTEMPTS = 16
"""How often a filter's value is computed, each time without the actions that made it fail."""


def fall_back(batch: Batch) -> None:
    """Order one request by the algorithm's fallback, under each rule that can be applied, and name the others."""
    if batch.requests[0].actions is LEFT_OUT:
        _find_some_candidates(batch)
    (request,), program = batch.requests, batch.program
    scores = np.empty(request.actions.size)
    scores[program.algorithm.fallback.order(request.actions)] = -_STEP * np.arange(len(scores))
    evaluators = {rule.title: batch.bound.evaluator_of(rule.plan) for rule in program.fallback_rules}
    reads_slots = any(evaluator.reads_slots for evaluator in evaluators.values())
    layers = range(len(request.slots or ()) if reads_slots else 0)
    builder = SlateBuilder(request, np.tile(scores, len(layers) or 1), layers)
    batch.builders = [builder]
    if not request.actions:
        return
    notes = []
    for rule in program.policy.rules:
        failed_count = _apply(rule, evaluators.get(rule.title), builder, batch)
        if failed_count:
            notes.append(_note(rule, failed_count))
    if batch.cause and notes:
        batch.cause = Problem(batch.cause.code, "; ".join([batch.cause.message, *notes]))


def _find_some_candidates(batch: Batch) -> None:
    """Take the candidates of those sources that work. There are none unless it is known what to exclude."""
    plans, evaluated = batch.program.candidates, []
    if plans is None:
        return
    for plan in plans.each_source:
        with suppress(Exception):  # The user's code may raise anything.
            evaluated.append(batch.bound.evaluator_of(plan).evaluate(batch.requests, _fresh_reader(batch)))
    with suppress(RankstreamError):
        selections = {0: selection_of(plans, evaluated, 0)}
        with suppress(Exception):  # The rules that follow say what a filter could not judge.
            judge(batch.restarted(), plans, selections)
        adopt(batch, selections)


def _fresh_reader(batch: Batch) -> TableReader:
    """A reader that has recorded nothing, under the request's deadline."""
    return batch.restarted().reader


def _apply(rule: BoundRule, evaluator: Evaluator | None, builder: SlateBuilder, batch: Batch) -> int:
    """Apply as much of a rule as can be, and return the number of actions to which it could not be applied."""
    stand_in = rule.rule.stand_in
    stand_ins = np.full((len(rule.inputs), *builder.utility.shape), stand_in, object)
    can_skip_actions = stand_in is not None and not rule.plan.has(RequestWide)
    remaining = np.arange(builder.size)
    for _ in range(_ATTEMPTS if evaluator else 0):
        assert evaluator
        features = evaluator.start([with_actions(builder.request, builder.request.actions.take(remaining))])
        features.frame.finds_all_failures = True
        try:
            evaluator.fetch(features, _fresh_reader(batch))
            evaluator.compute(features)
            _apply_values(rule, builder, _with_computed(stand_ins, rule, features, remaining))
            return builder.size - len(remaining)
        except Exception:  # The user's code may raise anything.
            failed = np.array(features.frame.failed_rows, int) % len(remaining)
            remaining = np.delete(remaining, failed)
            if not (can_skip_actions and len(failed) and len(remaining)):
                break
    if stand_in is not None:
        _apply_values(rule, builder, stand_ins)
    return builder.size


def _with_computed(stand_ins: Array, rule: BoundRule, features: FeatureBatch, actions: Index) -> Array:
    """A rule's values by input, layer and action, in which these actions have the computed ones."""
    values = stand_ins.copy()
    layers = features.frame.layers_of_slots(0) or [0] * values.shape[1]
    for number, name in enumerate(rule.inputs):
        by_layer = object_array(features.objects(name)).reshape(-1, len(actions))
        values[number][:, actions] = by_layer[layers]
    return values


def _apply_values(rule: BoundRule, builder: SlateBuilder, values: Array) -> None:
    columns = (Objects(of_input.ravel().tolist()) for of_input in values)
    rule.apply(builder, rule.convert(columns, [builder.request]))


def _note(rule: BoundRule, failed_count: int) -> str:
    if not isinstance(rule.rule, Filter):
        return f"{rule.title} could not be applied"
    outcome = "kept" if rule.rule.on_failure == "keep" else "left out"
    return f"{rule.title} could not be applied to {failed_count:,} of the actions, so they are {outcome}"
