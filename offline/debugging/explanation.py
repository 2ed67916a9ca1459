"""The explanation of a ranking: each feature's value, and its SHAP contribution to each score."""

from itertools import pairwise
from typing import Any

from msgspec import Struct

from rankstream.features.columns.types import Floats
from rankstream.features.errors import RankstreamError, brief, suggest
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.models.clock import unix_ms
from rankstream.models.pipeline.batch import Batch
from rankstream.models.pipeline.context import Context
from rankstream.models.pipeline.encode import results
from rankstream.models.pipeline.runner import THROUGH_SLATE, run
from rankstream.models.pipeline.score import sole_model, weighted_terms
from rankstream.models.slate.exploration import Exploration
from rankstream.models.slate.policy import apply_rules, place
from rankstream.models.slate.rules import AtMost, Diversify, Pin
from rankstream.models.wire.messages import Audit, Id
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Entry, ExampleReader, Log
from rankstream.offline.learning.replay import Replay, compare


class Move(Struct):
    """What one rule did to an action's rank. A rank is `None` outside the ranking."""

    by: str
    before: int | None
    after: int | None


class Explained(Struct):
    """One action's rank, score and features."""

    id: Id
    rank: int | None
    input_rank: int
    score: float
    features: dict[str, Any]
    contributions: dict[str, float]
    """Each feature's part. With `baseline` they add up to the raw score, which for a chance is its log-odds."""
    moves: list[Move]


class Reason(Struct):
    """One feature's part in why an action ranks above another."""

    feature: str
    higher: Any
    lower: Any
    """The two actions' values."""
    contribution: float
    """The feature's part of the gap between their scores."""


class Contrast(Struct):
    """The reasons that one action ranks above another."""

    higher: Id
    lower: Id
    gap: float
    reasons: list[Reason]
    """The weightiest first."""


class Explanation(Struct):
    """The explanation of one request's ranking."""

    id: Id
    parameters: str
    baseline: float
    actions: list[Explained]
    """The actions in the order of the ranking, and then those that are not in it."""
    replay: Replay | None

    def action(self, action_id: Id) -> Explained:
        """The action with this id."""
        name, by_id = str(action_id), {str(action.id): action for action in self.actions}
        if name not in by_id:
            raise RankstreamError(f"request {brief(self.id)} has no action {name!r}; {suggest(name, by_id)}")
        return by_id[name]

    def contrast(self, first: Id, second: Id) -> Contrast:
        """The reasons that the higher of two actions ranks above the other."""
        higher, lower = sorted(map(self.action, (first, second)), key=self.actions.index)
        reasons = [
            Reason(name, higher.features.get(name), lower.features.get(name), share - lower.contributions[name])
            for name, share in higher.contributions.items()
        ]
        reasons.sort(key=lambda reason: -abs(reason.contribution))
        return Contrast(higher.id, lower.id, sum(reason.contribution for reason in reasons), reasons)


def find_entry(log: Log, request_id: str | None) -> Entry:
    """The example with this id, or with no id the first."""
    for entry in log.entries(failures=True):
        if request_id in (None, str(entry.id)):
            return entry
    raise DataError(f"{log.path} has no request" + ("" if request_id is None else f" with the id {request_id!r}"))


def explain(context: Context, entry: Entry, logged_audit: Audit | None) -> Explanation:
    """The explanation of a request. A collected example that this package answered is compared with the log."""
    example = ExampleReader(context.algorithm.graph)(entry).example
    if example.timestamp is None:
        example.timestamp = unix_ms()
    if not example.actions:
        raise DataError(f"{entry.place}: the request has no actions")
    ranked = run(Batch.of(context, [example], is_audited=True), THROUGH_SLATE)
    batch, scores, (slate,), model = ranked.features, ranked.scores, ranked.slates, sole_model(context)
    was = {action.id: rank for rank, action in enumerate(example.actions, 1)}
    passed = batch.frame.requests[0].actions
    baseline, contributions = (
        model.contributions(batch) if model and model.contributions else (0.0, weighted_terms(ranked))
    )
    moves = _moves(context, batch, scores)
    rows = batch.frame.action_rows(0, dict(zip(slate.actions.tolist(), slate.layers, strict=False))).tolist()
    values = {name: batch.values(name) for name in batch.names}
    ranks = {action: rank for rank, action in enumerate(slate.actions.tolist(), 1)}
    order = sorted(range(len(rows)), key=lambda action: (ranks.get(action, len(rows) + 1), -scores[rows[action]]))
    actions = [
        Explained(
            passed[action].id,
            ranks.get(action),
            was[passed[action].id],
            float(scores[rows[action]]),
            {name: column[rows[action]] for name, column in values.items()},
            {name: float(shares[rows[action]]) for name, shares in contributions.items()},
            moves[action],
        )
        for action in order
    ]
    replay = None
    if (example.parameters, example.status) == (context.package_id, "ok"):
        ((response, audit),) = results(ranked)
        assert audit
        replay = compare(example, logged_audit, response, audit)
    return Explanation(example.id, str(context.package_id), baseline, actions, replay)


def _moves(context: Context, batch: FeatureBatch, scores: Floats) -> list[list[Move]]:
    """For each action, what every rule in turn, and then exploration, did to its rank."""
    request, none, policy = batch.frame.requests[0], Exploration(), context.policy
    # Wherever they are listed, rules on positions act on the scores that the others have left.
    rules = sorted(context.slate_rules, key=lambda bound: isinstance(bound.rule, Pin | AtMost | Diversify))
    steps = [("", [], none), *((bound.title, rules[:count], none) for count, bound in enumerate(rules, 1))]
    steps += [("exploration", rules, policy.exploration)] * policy.exploration.is_on
    slates = [place(next(apply_rules(batch, scores, some)), exploration, request.id) for _, some, exploration in steps]
    ranks = [{action: rank for rank, action in enumerate(slate.actions.tolist(), 1)} for slate in slates]
    changes = [(title, *pair) for (title, _, _), pair in zip(steps[1:], pairwise(ranks), strict=True)]
    return [
        [
            Move(title, old.get(action), new.get(action))
            for title, old, new in changes
            if old.get(action) != new.get(action)
        ]
        for action in range(len(request.actions))
    ]
