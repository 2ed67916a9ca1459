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
    """A CatBoost model's settings: any of its training parameters, by their own names.

    >>> CatBoost("Logloss", depth=4).options
    {'loss_function': 'Logloss', 'depth': 4}
    """

    def __init__(self, loss_function: str = "QueryRMSE", **options: Any) -> None:
        self.options = {"loss_function": loss_function, **options}


@dataclass(frozen=True)
class Model:
    """One model of an algorithm.

    `scorer` is CatBoost's settings, which `train` fits; or a function of one array for each feature, which returns a
    score for each row; or `None` for a model that is trained elsewhere, and added with `pack`.

    >>> from rankstream import Algorithm
    >>> price = graph.numerical("price", film.price)
    >>> models = {"cheap": Model(lambda price: -price), "clicks": Model(CatBoost("Logloss"))}
    >>> algorithm = Algorithm("shop", version="1", features=graph, models=models, score="clicks")
    """

    scorer: CatBoost | Callable[..., Any] | None = None
    _: KW_ONLY
    features: Sequence[str] | None = None
    """The names or patterns of its features. By default it has all but those that need its own or a later score."""
    reward: Reward | None = None
    """The function that gives the label. By default it is the algorithm's."""
    rows: Callable[[Sequence[Outcome]], bool] | None = None
    """A function that tells from an action's outcomes whether to learn from it."""
    classes: Sequence[str] | None = None
    """The names of the labels 0, 1 and so on, for a model with several classes."""
