"""The explanation of a ranking: each feature's value, and its SHAP contribution to each score."""

import math
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from rankstream.features.columns.actions import LEFT_OUT, id_text, plain_id
from rankstream.features.errors import RankstreamError, brief, suggest
from rankstream.models.backends.backend import sigmoid
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Entry, Log
from rankstream.offline.data.logged import ExampleReader
from rankstream.offline.debugging.moves import Move, shortlist_moves, slate_moves
from rankstream.offline.debugging.provenance import Provenance, provenance_of
from rankstream.offline.learning.replay import Replay, compare
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.messages.requests import Id
from rankstream.ranking.messages.responses import Audit
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.candidates import find_candidates
from rankstream.ranking.pipeline.encode import results
from rankstream.ranking.pipeline.runner import THROUGH_SLATE, run
from rankstream.ranking.pipeline.score import sole_model, weighted_terms

_LINKS: dict[str, Any] = {"identity": np.asarray, "logistic": sigmoid}


class Explained(Struct):
    """One action's rank, score and features. One that the first stage did not pass has no score and no features."""

    id: Id
    rank: int | None
    input_rank: int
    score: float | None
    features: dict[str, Any]
    contributions: dict[str, float]
    """Each feature's part. With `baseline` they add up to the raw score, which for a probability is its log-odds."""
    moves: list[Move]
    slot: Id | None = None

    @property
    def own_moves(self) -> list[Move]:
        """The moves by steps that acted on it, and not only on its neighbours."""
        return [move for move in self.moves if move.is_own]

    @property
    def removal(self) -> str | None:
        """A sentence on why it is not in the ranking, or `None` if it is."""
        if self.rank or not self.moves:
            return None
        *earlier, last = self.moves
        bars = [move for move in self.moves if move.barred_slots]
        if last.by not in ("top_k", "slots") and (bars == [last] or not last.barred_slots):
            return f"it was removed by {last.label}.{_reading(last)}"
        causes = [f"{bar.label} kept it out of {', '.join(map(str, bar.barred_slots))}.{_reading(bar)}" for bar in bars]
        if last.barred_slots:
            return " ".join(["no slot was left for it.", *causes])
        lowered = (move for move in earlier if (move.after or 0) > (move.before or 0) and not move.barred_slots)
        causes += [f"{move.label} had moved it down from {move.before} to {move.after}." for move in lowered]
        return " ".join([f"it stood at rank {last.before}, and {last.label} left no room for it.", *causes])


def _reading(move: Move) -> str:
    read = " and ".join(f"{name} is {_plain(value)}" for name, value in move.values.items())
    return f" For this action, {read}." if read else ""


def _plain(value: Any) -> str:
    return "missing" if value is None else f"{value:g}" if isinstance(value, float) else brief(value)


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
    """The weightiest first. There are none if either action has no score."""
    decided_by: str | None
    """The label of the rule or the other step that put the two in this order, or `None` if their scores did."""


class Explanation(Struct):
    """The explanation of one request's ranking."""

    id: Id
    parameters: str
    baseline: float
    actions: list[Explained]
    """The actions in the order of the ranking, and then those that are not in it."""
    replay: Replay | None
    link: Literal["identity", "logistic", "other"] = "identity"
    """The function that turns a raw score into the score."""
    provenance: Provenance | None = None
    """Where the actions came from, unless the caller sent them."""

    def action(self, action_id: Id) -> Explained:
        """The action with this id."""
        name, by_id = id_text(action_id), {str(action.id): action for action in self.actions}
        if name not in by_id and self.provenance:
            raise RankstreamError(self.provenance.why_missing(name))
        if name not in by_id:
            raise RankstreamError(f"request {brief(self.id)} has no action {name!r}; {suggest(name, by_id)}")
        return by_id[name]

    def contrast(self, first: Id, second: Id) -> Contrast:
        """The reasons that the higher of two actions ranks above the other."""
        higher, lower = sorted(map(self.action, (first, second)), key=self.actions.index)
        reasons = [
            Reason(name, higher.features.get(name), lower.features.get(name), share - lower.contributions[name])
            for name, share in higher.contributions.items()
            if name in lower.contributions
        ]
        reasons.sort(key=lambda reason: -abs(reason.contribution))
        gap = sum(reason.contribution for reason in reasons)
        return Contrast(higher.id, lower.id, gap, reasons, _decider(higher, lower))


def _decider(higher: Explained, lower: Explained) -> str | None:
    """The last step that put `higher` in front."""
    ranks = [(action.moves[0].before if action.moves else action.rank) or math.inf for action in (higher, lower)]
    decider = lower.moves[0].label if lower.score is None else None
    steps = {move.step: move.label for action in (higher, lower) for move in action.moves if move.step}
    for step, label in sorted(steps.items()) if lower.score is not None else ():
        was_behind = ranks[0] > ranks[1]
        for side, action in enumerate((higher, lower)):
            ranks[side] = next((move.after or math.inf for move in action.moves if move.step == step), ranks[side])
        decider = label if was_behind and ranks[0] < ranks[1] else decider
    return decider


def find_entry(log: Log, request_id: str | None) -> Entry:
    """The example with this id, or with no id the first."""
    for entry in log.entries(failures=True):
        if request_id is None or str(entry.id) in (request_id, request_id.strip()):
            return entry
    raise DataError(f"{log.path} has no request" + ("" if request_id is None else f" with the id {request_id!r}"))


def explain(bound: BoundProgram, entry: Entry, logged_audit: Audit | None) -> Explanation:
    """The explanation of a request. A collected example that this package answered is compared with the log."""
    example = ExampleReader(bound.algorithm.graph)(entry).example
    if example.timestamp is None:
        example.timestamp = unix_ms()
    provenance = provenance_of(bound, example)
    if example.actions is LEFT_OUT:  # type: ignore[comparison-overlap]
        found = Batch.of(bound, [example])
        find_candidates(found)
        example.actions = tuple(found.requests[0].actions)
    if not example.actions:
        cause = f", and {provenance.why_none}" if provenance else ""
        raise DataError(f"{entry.place}: the request has no actions{cause}")
    ranked = run(Batch.of(bound, [example], is_audited=True), THROUGH_SLATE)
    batch, scores, (slate,), model = ranked.features, ranked.scores, ranked.slates, sole_model(bound)
    slots = dict(zip(slate.actions.tolist(), slate.slots, strict=False))
    was = {action.id: rank for rank, action in enumerate(example.actions, 1)}
    passed = batch.frame.requests[0].actions
    baseline, contributions = (
        model.contributions(batch) if model and model.contributions and passed else (0.0, weighted_terms(ranked))
    )
    moves = slate_moves(ranked)
    rows = batch.frame.action_rows(0, dict(zip(slate.actions.tolist(), slate.layers, strict=False))).tolist()
    values = {name: batch.values(name) for name in batch.names}
    ranks = {action: rank for rank, action in enumerate(slate.actions.tolist(), 1)}
    order = sorted(range(len(rows)), key=lambda action: (ranks.get(action, len(rows) + 1), -scores[rows[action]]))
    actions = [
        Explained(
            plain_id(passed[action].id),
            ranks.get(action),
            was[passed[action].id],
            float(scores[rows[action]]),
            {name: column[rows[action]] for name, column in values.items()},
            {name: float(shares[rows[action]]) for name, shares in contributions.items()},
            moves[action],
            slots.get(action),
        )
        for action in order
    ]
    raw = baseline + sum(contributions.values(), np.zeros(len(scores)))
    link: Any = next((name for name, turn in _LINKS.items() if np.allclose(turn(raw), scores, 1e-4, 1e-4)), "other")
    actions += [
        Explained(example.actions[at].id, None, at + 1, None, {}, {}, [move])
        for at, move in sorted(shortlist_moves(ranked).items())
    ]
    replay = None
    if (example.parameters, example.status) == (bound.parameters.package_id, "ok"):
        ((response, audit),) = results(ranked)
        assert audit
        replay = compare(example, logged_audit, response, audit)
    return Explanation(example.id, str(bound.parameters.package_id), baseline, actions, replay, link, provenance)
