"""The objectives of a backtest, each of which judges a ranking by one kind of event."""

from collections.abc import Sequence

import msgspec

from rankstream.features.columns.types import Floats
from rankstream.features.errors import RankstreamError
from rankstream.offline.metrics import Rankings
from rankstream.ranking.messages.requests import Outcome


class Objective(msgspec.Struct, frozen=True):
    """An event such as `order`, which counts once for an action, or with `order:value` by the sum of its values."""

    event: str
    by_value: bool = False

    @staticmethod
    def parse(text: str) -> "Objective":
        """The objective that `EVENT` or `EVENT:value` names."""
        event = text.removesuffix(":value").strip()
        if not event:
            raise RankstreamError(f"{text!r} names no event; an objective is EVENT or EVENT:value, such as order:value")
        return Objective(event.casefold(), text.endswith(":value"))

    def metric(self, k: int) -> str:
        """The name of its metric."""
        return f"{self.event}:value dcg@{k}" if self.by_value else f"{self.event} ndcg@{k}"

    def reward(self, outcomes: Sequence[Outcome]) -> float:
        """What one action earned."""
        values = [outcome.value for outcome in outcomes if outcome.event.casefold() == self.event]
        return sum(values) if self.by_value else float(any(value > 0 for value in values))

    def measure(self, rankings: Rankings, k: int) -> Floats:
        """Its metric for each request. Values are not normalised, so that a large order counts for more."""
        return rankings.dcg(k) if self.by_value else rankings.ndcg(k)
