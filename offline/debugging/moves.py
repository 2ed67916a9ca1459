"""What each step after the scores did to each action's rank: a rule, exploration, the slots or `top_k`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.compiler.outputs import Output, RuleValue
from rankstream.features.compiler.planner import compile_plan
from rankstream.features.graph.nodes import Expression
from rankstream.features.graph.sources import ModelScore
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.offline.debugging.rule_labels import label_of, operands
from rankstream.ranking.messages.requests import Id, RankedRequest
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.slate.builder import SlateBuilder
from rankstream.ranking.slate.exploration import Exploration
from rankstream.ranking.slate.policy import BoundRule, apply_rules, place
from rankstream.ranking.slate.rules import AtMost, Diversify, Pin

_TURNS: dict[type, int] = {Pin: 1, AtMost: 2, Diversify: 2}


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
    is_own: bool = True
    """Whether the step acted on this action. Otherwise the action only made room for others, or closed a gap."""
    barred_slots: list[Id] = []
    """The slots that the step took from this action."""

    def __str__(self) -> str:
        if self.before == self.after:
            return f"not in {', '.join(map(str, self.barred_slots))}"
        return f"{self.before or 'out'} → {self.after or 'out'}"


class _Step(NamedTuple):
    """The slate after some of the steps, with the builder that made it."""

    by: str
    label: str
    ranks: dict[int, int]
    builder: SlateBuilder
    rule: BoundRule | None = None

    def ranks_of_all(self) -> Floats:
        """Each action's rank, which is infinite outside the ranking."""
        return np.array([self.ranks.get(action, np.inf) for action in range(self.builder.size)])

    def fits(self) -> Array:
        """Whether each action may stand in each slot, with a row for each slot."""
        slots = range(len(self.builder.request.slots or ()))
        return np.array(list(map(self.builder.fits, slots)), bool).reshape(len(slots), self.builder.size)


def slate_moves(ranked: Batch) -> list[list[Move]]:
    """The moves of each action that was scored, in a batch of one request."""
    (request,) = ranked.requests
    slot_ids = [number if slot.id is None else slot.id for number, slot in enumerate(request.slots or ())]
    moves: list[list[Move]] = [[] for _ in request.actions]
    for number, (old, new) in enumerate(pairwise(_steps(ranked)), 1):
        is_barred, is_own = old.fits() & ~new.fits(), _acted_on(old, new)
        first_barred = {action: slot for slot, action in np.argwhere(is_barred)[::-1].tolist()}
        values = _values(ranked, request, new.rule, first_barred)
        for action, of_action in enumerate(moves):
            before, after = old.ranks.get(action), new.ranks.get(action)
            if before != after or action in first_barred:
                barred = list(compress(slot_ids, is_barred[:, action]))
                move = Move(new.by, before, after, number, new.label, values[action], bool(is_own[action]), barred)
                of_action.append(move)
    return moves


def _acted_on(old: _Step, new: _Step) -> Array:
    """Whether a step did something to each action itself."""
    rule, before, after = new.rule and new.rule.rule, old.ranks_of_all(), new.ranks_of_all()
    is_acted_on: Array
    if isinstance(rule, Pin):
        newly_pinned = set(new.builder.pins().values()) - set(old.builder.pins().values())
        is_acted_on = np.isin(np.arange(len(after)), list(newly_pinned))
    elif isinstance(rule, AtMost | Diversify):
        is_acted_on = after > before
    elif rule:
        is_same = np.isclose(old.builder.utility, new.builder.utility, rtol=0, atol=0, equal_nan=True)
        is_acted_on = is_same.sum(axis=0) < len(is_same)
    else:
        is_acted_on = after < before
    return is_acted_on | np.isinf(after)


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
        values = _values(ranked, request, rule, {})
        for at in np.flatnonzero(is_dropped & np.isnan(builder.utility).all(axis=0)).tolist():
            moves[at] = Move(rule.title, at + 1, None, 0, label_of(rule), values[at])
    return moves


def _steps(ranked: Batch) -> Iterator[_Step]:
    (request,), (slate,), exploration = ranked.requests, ranked.slates, ranked.program.policy.exploration
    unlimited = copy(request)
    unlimited.top_k = None

    def build(rules: Sequence[BoundRule], exploration: Exploration) -> tuple[dict[int, int], SlateBuilder]:
        (builder,) = apply_rules(ranked.features, ranked.scores, rules)
        if request.slots is None and request.top_k is not None:
            builder.claims = [claim for claim in builder.claims if claim[0] < request.top_k]
        builder.request = unlimited
        placed = _ranks(place(builder, exploration, request.id).actions)
        return placed | _ranks_behind_slots(builder, placed), builder

    # Wherever they are listed, rules on positions act on the scores that the others have left, and pins come first.
    rules = sorted(ranked.program.slate_rules, key=lambda rule: _TURNS.get(type(rule.rule), 0))
    ranks, builder = build([], Exploration())
    yield _Step("", "", ranks, builder)
    for count, rule in enumerate(rules, 1):
        ranks, builder = build(rules[:count], Exploration())
        yield _Step(rule.title, label_of(rule), ranks, builder, rule)
    if exploration.is_on:
        yield _Step("exploration", "exploration", *build(rules, exploration))
    if request.slots is not None:
        yield _Step("slots", "the request's slots", _ranks(slate.actions), builder)
    elif request.top_k is not None:
        yield _Step("top_k", f"top_k={request.top_k}", _ranks(slate.actions), builder)


def _ranks(actions: Index, first: int = 1) -> dict[int, int]:
    return {action: rank for rank, action in enumerate(actions.tolist(), first)}


def _ranks_behind_slots(builder: SlateBuilder, placed: Collection[int]) -> dict[int, int]:
    """The ranks of the actions that got no slot and that no rule has removed, by their best score."""
    if builder.request.slots is None:
        return {}
    best = np.fmax.reduce(builder.utility)
    best[list(placed)] = np.nan
    waiting = np.argsort(-best, kind="stable")[: np.count_nonzero(~np.isnan(best))]
    return _ranks(waiting, len(builder.request.slots) + 1)


def _values(
    ranked: Batch, request: RankedRequest, rule: BoundRule | None, slots: Mapping[int, int]
) -> list[dict[str, Any]]:
    """The plain values that a rule's formulas start from, for each action: in its one of `slots`, or in the first."""
    values: list[dict[str, Any]] = [{} for _ in range(request.actions.size)]
    if rule is None or rule.plan.has(ModelScore):
        return values
    leaves = operands(rule)
    outputs: dict[Output, Expression] = {RuleValue(rule.title, at): leaf for at, leaf in enumerate(leaves.values())}
    plan = compile_plan(ranked.program.algorithm.graph, (), extra=outputs)
    batch = Evaluator(plan, ranked.bound.parameters.constants).evaluate([request], ranked.restarted().reader)
    layers = batch.frame.layers_of_slots(0)
    rows = batch.frame.action_rows(0, {action: layers[slot] for action, slot in slots.items() if layers})
    for name, output in zip(leaves, outputs, strict=True):
        column = batch.values(output)
        for of_action, row in zip(values, rows.tolist(), strict=True):
            if isinstance(column[row], str | int | float | None):
                of_action[name] = column[row]
    return values
