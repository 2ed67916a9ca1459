"""An algorithm: feature code, a model's settings and a reward, under a name and a version."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from rankstream.features.errors import RankstreamError
from rankstream.features.functions import PlainCall
from rankstream.features.graph import FeatureGraph
from rankstream.features.live import IMPRESSION, LiveTable
from rankstream.features.nodes import Expression
from rankstream.features.plan import Plan, check_graph, compile_plan
from rankstream.models.fallback import Fallback
from rankstream.models.hyperparameters import Hyperparameters, check_patterns, switches
from rankstream.models.messages import Outcome
from rankstream.models.policies.policy import Policy
from rankstream.models.policies.rules import Rule

Reward = Callable[[Sequence[Outcome]], float]


def total_value(outcomes: Sequence[Outcome]) -> float:
    """The default reward: the sum of the outcomes' values, impressions apart."""
    return sum(outcome.value for outcome in outcomes if outcome.event.casefold() != IMPRESSION)


class CatBoost:
    """A CatBoost model's settings: any of its training parameters, by their own names."""

    def __init__(self, loss_function: str = "QueryRMSE", **parameters: Any) -> None:
        self.parameters = {"loss_function": loss_function, **parameters}


class Algorithm:
    """`reward` turns one action's outcomes into its label; an action with none earned 0.

    `fallback` orders a degraded response by a numerical field of the action: `"relevance"` for highest
    first, `"-price"` for lowest first. By default it keeps input order. `policies` are the rules of
    `rankstream.policies`, which stand between the scores and the ranking.

    Changed feature code needs a new `version`: a worker refuses a package that other code computed.
    """

    def __init__(
        self,
        name: str,
        *,
        version: str,
        features: FeatureGraph,
        model: CatBoost | None = None,
        reward: Reward = total_value,
        fallback: str | None = None,
        policies: Sequence[Rule] = (),
        hyperparameters: Mapping[str, Any] | None = None,
    ) -> None:
        for part in (name, version):
            if not (isinstance(part, str) and re.fullmatch(r"\w[\w.+-]{0,99}", part)):
                raise RankstreamError(f"a name or version is a string of letters, digits and _.+-, not {part!r}")
        self.name = name
        self.version = version
        self.graph = features
        self.reward = reward
        self.fallback = Fallback(fallback, features.action_type)
        self._model = model or CatBoost()
        self._rules = tuple(policies)
        self._changes = dict(hyperparameters or {})

    def __repr__(self) -> str:
        return f"{self.name} version {self.version}"

    @property
    def feature_names(self) -> list[str]:
        return [definition.name for definition in self.graph.definitions if definition.is_feature]

    def hyperparameters(self, overrides: Mapping[str, Any] | None = None) -> Hyperparameters:
        """The defaults, then the algorithm's own settings, then `overrides`. Checks the graph too."""
        functions = self._plain_functions()
        if reserved := set(self.graph.hyperparameters) & set(Hyperparameters.__struct_fields__):
            raise RankstreamError(f"the hyperparameter name {reserved.pop()!r} is reserved")
        defaults = Hyperparameters(model=self._model.parameters, values=self.graph.hyperparameters)
        resolved = defaults.override(self._changes).override(overrides or {})
        check_patterns("features", resolved.features, self.feature_names)
        check_patterns("memoize", resolved.memoize, functions)
        self.plan((), resolved, extra=self.policy(resolved).inputs)
        return resolved

    def policy(self, hyperparameters: Hyperparameters) -> Policy:
        return Policy(self.graph, (*self._rules, *hyperparameters.policies), hyperparameters.exploration)

    @property
    def live_tables(self) -> list[LiveTable]:
        return [table for table in self.graph.tables.values() if isinstance(table, LiveTable)]

    def features_on(self, hyperparameters: Hyperparameters) -> list[str]:
        settings = switches(hyperparameters.features, self.feature_names)
        return [name for name in self.feature_names if settings.get(name, True)]

    def plan(
        self,
        features: Iterable[str],
        hyperparameters: Hyperparameters,
        volatile: Collection[str] = (),
        extra: Mapping[str, Expression] | None = None,
    ) -> Plan:
        memoize = switches(hyperparameters.memoize, self._plain_functions())
        return compile_plan(self.graph, features, memoize=memoize, volatile=volatile, extra=extra)

    def _plain_functions(self) -> list[str]:
        return [step.op.name for step in check_graph(self.graph).steps if isinstance(step.op, PlainCall)]
