"""What each step after the scores did to each action's rank: a rule, exploration, the slots or `top_k`."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from rankstream.features.compiler.planner import compile_plan
from rankstream.features.graph.sources import ModelScore
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.offline.debugging.rule_labels import label_of, operands
from rankstream.ranking.messages.requests import AnyRequest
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


def shortlist_moves(ranked: Batch, request: AnyRequest) -> dict[int, Move]:
    """What removed each action that was never scored, by its position in the whole request."""
    if not (shortlister := ranked.context.shortlister) or ranked.kept is None:
        return {}
    label, dropped = f"the first stage, which passes {shortlister.size:,}", np.ones(len(request.actions), bool)
    dropped[ranked.kept[0]] = False
    moves = {at: Move("first stage", at + 1, None, 0, label) for at in np.flatnonzero(dropped).tolist()}
    batch = shortlister.rule_values.evaluate([request], ranked.restarted().lookups)
    for rule in reversed(shortlister.rules):
        (builder,), values = apply_rules(batch, np.zeros(batch.frame.size), [rule]), _values(ranked, request, rule)
        for at in np.flatnonzero(dropped & np.isnan(builder.utility).all(axis=0)).tolist():
            moves[at] = Move(rule.title, at + 1, None, 0, label_of(rule), values[at])
    return moves


def _steps(ranked: Batch) -> Iterator[_Step]:
    (request,), (slate,), exploration = ranked.requests, ranked.slates, ranked.context.policy.exploration
    unlimited, places = copy(request), request.top_k if request.slots is None else len(request.slots)
    unlimited.top_k = unlimited.slots = None

    def order(rules: Sequence[BoundRule], exploration: Exploration) -> list[int]:
        (builder,) = apply_rules(ranked.features, ranked.scores, rules)
        builder.request = unlimited
        builder.claims = [claim for claim in builder.claims if places is None or claim[0] < places]
        return list(place(builder, exploration, request.id).actions.tolist())

    # Wherever they are listed, rules on positions act on the scores that the others have left.
    rules = sorted(ranked.context.slate_rules, key=lambda bound: isinstance(bound.rule, Pin | AtMost | Diversify))
    yield _Step("", "", order([], Exploration()))
    for count, bound in enumerate(rules, 1):
        yield _Step(bound.title, label_of(bound), order(rules[:count], Exploration()), bound)
    if exploration.is_on:
        yield _Step("exploration", "exploration", order(rules, exploration))
    if request.slots is not None:
        yield _Step("slots", "the request's slots", slate.actions.tolist())
    elif request.top_k is not None:
        yield _Step("top_k", f"top_k={request.top_k}", slate.actions.tolist())


def _values(ranked: Batch, request: AnyRequest, rule: BoundRule | None) -> list[dict[str, Any]]:
    named = (
        {f"<{name}>": leaf for name, leaf in operands(rule).items()} if rule and not rule.plan.has(ModelScore) else {}
    )
    if not named:
        return [{} for _ in request.actions]
    plan = compile_plan(ranked.context.algorithm.graph, (), extra=named)
    batch = Evaluator(plan, ranked.context.features.constants).evaluate([request], ranked.restarted().lookups)
    columns = {name[1:-1]: batch.values(name) for name in named}
    return [
        {name: column[at] for name, column in columns.items() if isinstance(column[at], str | int | float | None)}
        for at in range(len(request.actions))
    ]
