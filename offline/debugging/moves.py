"""What each step after the scores did to each action's rank: a rule, exploration, the slots or `top_k`."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from rankstream.features.compiler.outputs import Output, RuleValue
from rankstream.features.compiler.planner import compile_plan
from rankstream.features.graph.nodes import Expression
from rankstream.features.graph.sources import ModelScore
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.offline.debugging.rule_labels import label_of, operands
from rankstream.ranking.messages.requests import RankedRequest
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.slate.exploration import Exploration
from rankstream.ranking.slate.policy import BoundRule, apply_rules, place
from rankstream.ranking.slate.rules import AtMost, Diversify, Pin


class Move(Struct):
    """What one step did to an action's rank. A rank is `None` outside the ranking."""

    by: str
    before: int | None
    after: int | None
    step: int
    """The step's place in the order of the steps."""
    label: str
    """The step as a person would name it. For a rule, that is its code."""
    values: dict[str, Any] = {}
    """The values that the rule read for this action."""


class _Step(NamedTuple):
    by: str
    label: str
    order: Sequence[int]
    rule: BoundRule | None = None


def slate_moves(ranked: Batch) -> list[list[Move]]:
    """The moves of each action that was scored, in a batch of one request."""
    steps, (request,) = list(_steps(ranked)), ranked.requests
    ranks = [{action: rank for rank, action in enumerate(step.order, 1)} for step in steps]
    moves: list[list[Move]] = [[] for _ in request.actions]
    for number, (step, (old, new)) in enumerate(zip(steps[1:], pairwise(ranks), strict=True), 1):
        values = _values(ranked, request, step.rule)
        for action in (action for action in range(len(moves)) if old.get(action) != new.get(action)):
            moves[action].append(Move(step.by, old.get(action), new.get(action), number, step.label, values[action]))
    return moves


def shortlist_moves(ranked: Batch) -> dict[int, Move]:
    """What removed each action that was never scored, by its position in the whole request."""
    first_stage = ranked.program.first_stage
    if not first_stage or ranked.kept is None:
        return {}
    whole = ranked.restarted()
    (request,) = whole.requests
    is_dropped = np.ones(request.actions.size, bool)
    is_dropped[ranked.kept[0]] = False
    label = f"the first stage, which passes {first_stage.size:,}"
    moves = {at: Move("first stage", at + 1, None, 0, label) for at in np.flatnonzero(is_dropped).tolist()}
    batch = whole.evaluate(first_stage.rule_values)
    for rule in reversed(first_stage.rules):
        (builder,) = apply_rules(batch, np.zeros(batch.frame.size), [rule])
        values = _values(ranked, request, rule)
        for at in np.flatnonzero(is_dropped & np.isnan(builder.utility).all(axis=0)).tolist():
            moves[at] = Move(rule.title, at + 1, None, 0, label_of(rule), values[at])
    return moves


def _steps(ranked: Batch) -> Iterator[_Step]:
    (request,), (slate,), exploration = ranked.requests, ranked.slates, ranked.program.policy.exploration
    unlimited, places = copy(request), request.top_k if request.slots is None else len(request.slots)
    unlimited.top_k = unlimited.slots = None

    def order(rules: Sequence[BoundRule], exploration: Exploration) -> list[int]:
        (builder,) = apply_rules(ranked.features, ranked.scores, rules)
        builder.request = unlimited
        builder.claims = [claim for claim in builder.claims if places is None or claim[0] < places]
        return list(place(builder, exploration, request.id).actions.tolist())

    # Wherever they are listed, rules on positions act on the scores that the others have left.
    rules = sorted(ranked.program.slate_rules, key=lambda rule: isinstance(rule.rule, Pin | AtMost | Diversify))
    yield _Step("", "", order([], Exploration()))
    for count, rule in enumerate(rules, 1):
        yield _Step(rule.title, label_of(rule), order(rules[:count], Exploration()), rule)
    if exploration.is_on:
        yield _Step("exploration", "exploration", order(rules, exploration))
    if request.slots is not None:
        yield _Step("slots", "the request's slots", slate.actions.tolist())
    elif request.top_k is not None:
        yield _Step("top_k", f"top_k={request.top_k}", slate.actions.tolist())


def _values(ranked: Batch, request: RankedRequest, rule: BoundRule | None) -> list[dict[str, Any]]:
    """The plain values that a rule's formulas start from, for each action."""
    values: list[dict[str, Any]] = [{} for _ in range(request.actions.size)]
    if rule is None or rule.plan.has(ModelScore):
        return values
    leaves = operands(rule)
    outputs: dict[Output, Expression] = {RuleValue(rule.title, at): leaf for at, leaf in enumerate(leaves.values())}
    plan = compile_plan(ranked.program.algorithm.graph, (), extra=outputs)
    batch = Evaluator(plan, ranked.bound.parameters.constants).evaluate([request], ranked.restarted().reader)
    for name, output in zip(leaves, outputs, strict=True):
        for of_action, value in zip(values, batch.values(output), strict=False):
            if isinstance(value, str | int | float | None):
                of_action[name] = value
    return values
