"""Why a request was ranked as it was: each feature's value, and its SHAP contribution to each score."""

import time
from typing import Any

from msgspec import Struct

from rankstream.features.errors import RankstreamError, brief, suggest
from rankstream.models.messages import Id
from rankstream.models.ranker import Ranker
from rankstream.offline.files import DataError
from rankstream.offline.log import Entry, ExampleReader, Log


class Explained(Struct):
    id: Id
    rank: int
    input_rank: int
    score: float
    features: dict[str, Any]
    contributions: dict[str, float]
    """With `baseline`, they add up to the raw score. For a probability, that is its log-odds."""


class Reason(Struct):
    feature: str
    higher: Any
    lower: Any
    """The two actions' values."""
    contribution: float
    """To the gap between their scores."""


class Contrast(Struct):
    higher: Id
    lower: Id
    gap: float
    reasons: list[Reason]
    """The weightiest first."""


class Explanation(Struct):
    id: Id
    parameters: str
    baseline: float
    actions: list[Explained]
    """Best first."""

    def action(self, action_id: Id) -> Explained:
        name, by_id = str(action_id), {str(action.id): action for action in self.actions}
        if name not in by_id:
            raise RankstreamError(f"request {brief(self.id)} has no action {name!r}; {suggest(name, by_id)}")
        return by_id[name]

    def contrast(self, first: Id, second: Id) -> Contrast:
        higher, lower = sorted(map(self.action, (first, second)), key=lambda action: action.rank)
        reasons = [
            Reason(name, higher.features.get(name), lower.features.get(name), own - lower.contributions[name])
            for name, own in higher.contributions.items()
        ]
        reasons.sort(key=lambda reason: -abs(reason.contribution))
        return Contrast(higher.id, lower.id, sum(reason.contribution for reason in reasons), reasons)


def find_entry(log: Log, request_id: str | None) -> Entry:
    """With no id, the first."""
    for entry in log.entries():
        if request_id in (None, str(entry.id)):
            return entry
    raise DataError(f"{log.path} has no request" + ("" if request_id is None else f" with the id {request_id!r}"))


def explain(ranker: Ranker, entry: Entry) -> Explanation:
    request = ExampleReader(ranker.algorithm.graph)(entry).example
    if request.timestamp is None:
        request.timestamp = time.time_ns() // 1_000_000
    if not request.actions:
        raise DataError(f"{entry.place}: the request has no actions")
    batch, scores = ranker.scoring.score([request])
    baseline, contributions = ranker.scoring.contributions(batch)
    values = {name: batch.values(name) for name in batch.names}
    actions = [
        Explained(
            request.actions[row].id,
            rank,
            row + 1,
            float(scores[row]),
            {name: own[row] for name, own in values.items()},
            {name: float(own[row]) for name, own in contributions.items()},
        )
        for rank, row in enumerate((-scores).argsort(kind="stable").tolist(), 1)
    ]
    return Explanation(request.id, ranker.parameters.id, baseline, actions)
