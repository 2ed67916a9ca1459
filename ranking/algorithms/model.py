"""A model as an algorithm declares it: what learns or computes it, from which features, for which label."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from rankstream.features.graph.counters import IMPRESSION
from rankstream.ranking.messages.requests import Outcome

Reward = Callable[[Sequence[Outcome]], float]
Weight = Callable[[Any], float]
"""A function from an example, which has `shared`, `actions`, `timestamp` and `outcomes`, to how much it counts."""


def total_value(outcomes: Sequence[Outcome]) -> float:
    """The default reward: the sum of the outcomes' values, impressions apart."""
    return sum(outcome.value for outcome in outcomes if outcome.event.casefold() != IMPRESSION)


class Trees:
    """The settings of a model that `train` fits."""

    kind: ClassVar[str]
    """The name of its backend."""
    options: dict[str, Any]


class CatBoost(Trees):
    """A CatBoost model's settings: any of its training parameters, by their own names.

    >>> CatBoost("Logloss", depth=4).options
    {'loss_function': 'Logloss', 'depth': 4}
    """

    kind = "catboost"

    def __init__(self, loss_function: str = "QueryRMSE", **options: Any) -> None:
        self.options = {"loss_function": loss_function, **options}


class LightGBM(Trees):
    """A LightGBM model's settings, by their own names. It needs `pip install 'rankstream[lightgbm]'`.

    >>> LightGBM(num_leaves=15).options
    {'objective': 'lambdarank', 'num_leaves': 15}
    """

    kind = "lightgbm"

    def __init__(self, objective: str = "lambdarank", **options: Any) -> None:
        self.options = {"objective": objective, **options}


class XGBoost(Trees):
    """An XGBoost model's settings, by their own names. It needs `pip install 'rankstream[xgboost]'`.

    >>> XGBoost(max_depth=4).options
    {'objective': 'rank:ndcg', 'max_depth': 4}
    """

    kind = "xgboost"

    def __init__(self, objective: str = "rank:ndcg", **options: Any) -> None:
        self.options = {"objective": objective, **options}


@dataclass(frozen=True)
class Model:
    """One model of an algorithm.

    `scorer` is a `CatBoost`, a `LightGBM` or an `XGBoost`, which `train` fits; or a function of one array for each
    feature, which returns a score for each row; or `None` for a model that is trained elsewhere, and added with `pack`.

    >>> from rankstream import Algorithm
    >>> price = graph.numerical("price", film.price)
    >>> models = {"cheap": Model(lambda price: -price), "clicks": Model(CatBoost("Logloss"))}
    >>> algorithm = Algorithm("shop", version="1", features=graph, models=models, score="clicks")
    """

    scorer: Trees | Callable[..., Any] | None = None
    _: KW_ONLY
    features: Sequence[str] | None = None
    """The names or patterns of its features. By default it has all but those that need its own or a later score."""
    reward: Reward | None = None
    """The function that gives the label. By default it is the algorithm's."""
    rows: Callable[[Sequence[Outcome]], bool] | None = None
    """A function that tells from an action's outcomes whether to learn from it."""
    classes: Sequence[str] | None = None
    """The names of the labels 0, 1 and so on, for a model with several classes."""
