"""A model as an algorithm declares it: what learns or computes it, from which features, for which label."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from rankstream.features.graph.counters import IMPRESSION
from rankstream.models.wire.messages import Outcome

Reward = Callable[[Sequence[Outcome]], float]


def total_value(outcomes: Sequence[Outcome]) -> float:
    """The default reward: the sum of the outcomes' values, impressions apart."""
    return sum(outcome.value for outcome in outcomes if outcome.event.casefold() != IMPRESSION)


class CatBoost:
    """A CatBoost model's settings: any of its training parameters, by their own names."""

    def __init__(self, loss_function: str = "QueryRMSE", **options: Any) -> None:
        self.options = {"loss_function": loss_function, **options}


@dataclass(frozen=True)
class Model:
    """`scorer` is CatBoost's settings, which `train` fits; or a function of one array for each feature, which
    returns a score for each row; or `None` for a model that is trained elsewhere, and added with `pack`.
    """

    scorer: CatBoost | Callable[..., Any] | None = None
    _: KW_ONLY
    features: Sequence[str] | None = None
    """Names or patterns. By default all, but for those that need this model's score or a later one's."""
    reward: Reward | None = None
    """Gives the label. By default the algorithm's."""
    rows: Callable[[Sequence[Outcome]], bool] | None = None
    """From an action's outcomes: whether to learn from it."""
    classes: Sequence[str] | None = None
    """For a multi-class model: the names of the labels 0, 1, ..."""
