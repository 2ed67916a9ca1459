"""The objectives of a backtest or an experiment, each of which judges by one kind of event."""

from collections.abc import Iterable, Mapping, Sequence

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

    def __str__(self) -> str:
        return f"{self.event}:value" if self.by_value else self.event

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


def parse_guards(guards: Iterable[str] | Mapping[str, float]) -> dict[Objective, float]:
    """Each guard with the drop that it is allowed, which by default is none."""
    drops = (
        guards if isinstance(guards, Mapping) else dict.fromkeys([guards] if isinstance(guards, str) else guards, 0.0)
    )
    return {Objective.parse(guard): drop for guard, drop in drops.items()}
