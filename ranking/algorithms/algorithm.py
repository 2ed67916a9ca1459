"""An algorithm: feature code, models and a reward, under a name and a version."""

import copy
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from rankstream.features.compiler.outputs import Output
from rankstream.features.compiler.plan import Plan
from rankstream.features.compiler.planner import check_graph, compile_plan
from rankstream.features.errors import GraphError, RankstreamError, suggest
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.durations import parse_duration
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.features.graph.functions import PlainCall
from rankstream.features.graph.inclusion import Included, including
from rankstream.features.graph.nodes import Expression
from rankstream.features.graph.tables import LiveTable
from rankstream.ranking.algorithms.blend import blend_expression, blend_of
from rankstream.ranking.algorithms.fallback_order import FallbackOrder
from rankstream.ranking.algorithms.hyperparameters import MAIN_MODEL, Hyperparameters, check_patterns, switches
from rankstream.ranking.algorithms.model import CatBoost, Model, Reward, Trees, Weight, total_value
from rankstream.ranking.messages.feedback import JOIN_WINDOW_MS, join_windows
from rankstream.ranking.slate.policy import Policy
from rankstream.ranking.slate.rules import Rule

_NAME = re.compile(r"\w[\w.+-]{0,99}")


class ResolvedModel(NamedTuple):
    """A declared model, under some hyperparameters."""

    model: Model
    features: list[str]
    options: dict[str, Any]
    reward: Reward
    owner: "Algorithm"


class Algorithm:
    """A feature graph with its models, reward and rules, under a name and a version.

    `reward` turns one action's outcomes into its label; an action with none earned 0. `weight` gives an example
    its sample weight in training.

    `model` is short for `models={"main": Model(model)}`. `uses` names other algorithms, whose models are trained
    into this one's package, and whose scores are `graph.score(NAME)`. `score` is what actions are ranked by: a
    model, a value, or weights by such names.

    `fallback` orders a degraded response by a numerical field of the action: `"relevance"` for highest
    first, `"-price"` for lowest first. By default it keeps input order. `policies` are the rules of
    `rankstream.policies`, which stand between the scores and the ranking.

    For an hour after a response, its events find their counters' keys in it, and their repeats are dropped.
    `join_window` lengthens that for some events, as in `{"order": "2d"}`.

    Changed feature code needs a new `version`: a worker refuses a package that other code computed.

    >>> from rankstream import Action, Algorithm, FeatureGraph
    >>> graph = FeatureGraph(action=Action)
    >>> item = graph.categorical("item", graph.action.id)
    >>> Algorithm("shop", version="1", features=graph).feature_names
    ['item']
    """

    def __init__(
        self,
        name: str,
        *,
        version: str,
        features: FeatureGraph,
        model: Trees | None = None,
        models: Mapping[str, Model] | None = None,
        uses: Sequence["Algorithm"] = (),
        score: str | Mapping[str, float] | None = None,
        reward: Reward = total_value,
        weight: Weight | None = None,
        fallback: str | None = None,
        policies: Sequence[Rule] = (),
        hyperparameters: Mapping[str, Any] | None = None,
        join_window: Mapping[str, str] | None = None,
    ) -> None:
        for part in (name, version, *(models or ())):
            check_name(part)
        if (model and MAIN_MODEL in (models or ())) or not all(isinstance(m, Model) for m in (models or {}).values()):
            raise RankstreamError(
                '`models` holds a Model for each name, such as {"clicks": Model(CatBoost())}, and `model` is "main"'
            )
        self.name = name
        self.version = version
        self.reward, self.weight = reward, weight
        features = features.as_it_stands()
        self.uses = tuple(uses)
        self.join_windows_ms: dict[str, int] = _join_windows_ms(join_window or {}, uses)
        self.fallback = FallbackOrder(fallback, features.action_type)
        self._models = {
            **(models or {}),
            **({MAIN_MODEL: Model(model or CatBoost())} if model or models is None else {}),
        }
        self._own, self.rules = features, tuple(policies)
        self._changes = ({} if score is None else {"score": score}) | dict(hyperparameters or {})
        self.graph = including(features, [other._as_included() for other in uses]) if uses else features
        # What it is to an algorithm that uses it, and may go on adding to the same graph.
        self._declared = list(self.graph.definitions)

    def __repr__(self) -> str:
        return f"{self.name} version {self.version}"

    @property
    def feature_names(self) -> list[str]:
        """The names of its features, with those of the algorithms that it uses."""
        return [definition.name for definition in self.graph.definitions if definition.is_feature]

    @property
    def counter_tables(self) -> list[CounterTable]:
        """The counters that its graph declares."""
        return [table for table in self.graph.tables.values() if isinstance(table, CounterTable)]

    @property
    def needs_responses(self) -> bool:
        """Whether its counters must hear of each response: to count it, or to join events with it."""
        return any(table.needs_responses or self.join_windows_ms for table in self.counter_tables)

    @property
    def live_tables(self) -> list[LiveTable]:
        """The live tables that its graph declares."""
        return [table for table in self.graph.tables.values() if isinstance(table, LiveTable)]

    def hyperparameters(self, overrides: Mapping[str, Any] | None = None) -> Hyperparameters:
        """The defaults, then the algorithm's own settings, then `overrides`. Checks the graph too."""
        functions, resolved = self._plain_functions(), self._settings(overrides or {})
        check_patterns("features", resolved.features, self.feature_names)
        check_patterns("memoize", resolved.memoize, functions)
        models = self.models(resolved)
        for key in (key for key in resolved.models if key.rpartition(".")[0] not in self._models):
            raise RankstreamError(f"hyperparameter models.{key} is of no model; {suggest(key, self._models)}")
        named = [*(name for model in models.values() for name in model.features)]
        self.plan(
            named,
            resolved,
            extra=self.policy(resolved).inputs,
            models={n: model.features for n, model in models.items()},
        )
        return resolved

    def features_on(self, hyperparameters: Hyperparameters) -> list[str]:
        """The names of its own features that are switched on."""
        declared = [definition.name for definition in self._own.definitions if definition.is_feature]
        settings = switches(hyperparameters.features, declared)
        return [name for name in declared if settings.get(name, True)]

    def features_used(self, hyperparameters: Hyperparameters) -> list[str]:
        """The names of the features that are on, and of those that the algorithms that it uses need."""
        used = (name for model in self.models(hyperparameters).values() for name in model.features)
        return list(dict.fromkeys([*self.features_on(hyperparameters), *used]))

    def models(
        self, hyperparameters: Hyperparameters, known: Collection[str] | None = None
    ) -> dict[str, ResolvedModel]:
        """Its models by name, in an order in which they can be trained. Only features that are `known` count."""
        found = {}
        for other in self.uses:
            declared = {definition.name for definition in other._declared}
            for name, resolved in other.models(other._settings({}), declared).items():
                found[f"{other.name}.{name}"] = resolved._replace(
                    features=[f"{other.name}.{feature}" for feature in resolved.features]
                )
        on = [name for name in self.features_on(hyperparameters) if known is None or name in known]
        for position, (name, model) in enumerate(self._models.items()):
            prefix, has_main = f"{name}.", MAIN_MODEL in self._models
            options = (model.scorer.options if isinstance(model.scorer, Trees) else {}) | (
                hyperparameters.model if name == MAIN_MODEL or not has_main else {}
            )
            options |= {k.removeprefix(prefix): v for k, v in hyperparameters.models.items() if k.startswith(prefix)}
            features = self._features_of(name, model, on, list(self._models)[position:])
            found[name] = ResolvedModel(model, features, options, model.reward or self.reward, self)
        return found

    def without_rules(self) -> "Algorithm":
        """A copy that has none of the rules in the code."""
        algorithm = copy.copy(self)
        algorithm.rules = ()
        return algorithm

    def policy(self, hyperparameters: Hyperparameters) -> Policy:
        """The rules of the code and of the hyperparameters, with the exploration."""
        return Policy(self.graph, (*self.rules, *hyperparameters.policies), hyperparameters.exploration)

    def plan(
        self,
        features: Iterable[str],
        hyperparameters: Hyperparameters,
        volatile: Collection[str] = (),
        extra: Mapping[Output, Expression] | None = None,
        models: Mapping[str, Sequence[str]] | None = None,
    ) -> Plan:
        """The plan of these features and `extra` outputs. `models` gives the features of each model."""
        memoize = hyperparameters.memoize and switches(hyperparameters.memoize, self._plain_functions())
        return compile_plan(self.graph, features, memoize=memoize, volatile=volatile, extra=extra, models=models)

    def _settings(self, overrides: Mapping[str, Any]) -> Hyperparameters:
        reserved = set(self.graph.hyperparameters) & set(Hyperparameters.__struct_fields__)
        if reserved:
            raise RankstreamError(f"the hyperparameter name {reserved.pop()!r} is reserved")
        main = self._models.get(MAIN_MODEL, Model()).scorer
        defaults = Hyperparameters(
            model=main.options if isinstance(main, Trees) else {}, values=self.graph.hyperparameters
        )
        return defaults.override(self._changes).override(overrides)

    def _features_of(self, name: str, model: Model, on: list[str], untrained: Collection[str]) -> list[str]:
        if model.features is None:
            is_stacked = self.graph.scored & set(untrained)
            return [
                feature
                for feature in on
                if not (is_stacked and compile_plan(self.graph, [feature]).models.keys() & untrained)
            ]
        off = {definition.name for definition in self._own.definitions} - set(on)
        return [
            feature for feature in matching_features(name, model.features, self.feature_names) if feature not in off
        ]

    def _as_included(self) -> Included:
        settings = self._settings({})
        if settings.first_stage.score:
            raise GraphError(f"{self} has a first stage, so it does not score every action, and cannot be used")
        names = self.models(settings, {definition.name for definition in self._declared})
        score = blend_expression(self.graph, blend_of(settings, names, self), names)
        return Included(self.name, self.graph, self._declared, settings.values, score)

    def _plain_functions(self) -> list[str]:
        return [step.op.name for step in check_graph(self.graph).steps if isinstance(step.op, PlainCall)]


def check_name(name: object) -> None:
    """Refuse a name or a version that could not be part of a file's name or a key."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise RankstreamError(f"a name or version is a string of letters, digits and _.+-, not {name!r}")


def matching_features(model: str, patterns: Sequence[str], known: Sequence[str]) -> list[str]:
    """The features that a model's patterns match. It raises `GraphError` for a pattern that matches none."""
    if isinstance(patterns, str) or not patterns:
        raise GraphError(f"model {model!r} names no list of features; {suggest('', known)}")
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in known):
            raise GraphError(f"model {model!r} names {pattern!r}, which is no feature; {suggest(pattern, known)}")
    return list(dict.fromkeys(name for pattern in patterns for name in known if fnmatchcase(name, pattern)))


def _join_windows_ms(given: Mapping[str, str], uses: Iterable[Algorithm]) -> dict[str, int]:
    """The longest join window of each event that has its own, here or in the algorithms that this one uses."""
    try:
        own = {event.strip().casefold(): parse_duration(length) for event, length in given.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise RankstreamError(
            f'join_window takes a duration for each event, as in {{"order": "2d"}}: {error}'
        ) from None
    for event, window_ms in own.items():
        if window_ms < JOIN_WINDOW_MS:
            raise RankstreamError(f"the join window of {event!r} is an hour at least")
    return dict(join_windows([own, *(other.join_windows_ms for other in uses)]).by_event)
