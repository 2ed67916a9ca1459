"""One algorithm's code bound to one package: requests in, features and scores out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from rankstream.features.columns.frame import Constants, Request
from rankstream.features.columns.types import Array, Floats
from rankstream.features.compiler.plan import Plan
from rankstream.features.errors import FeatureError
from rankstream.features.graph.counters import CounterRow
from rankstream.features.graph.nodes import Expression
from rankstream.features.graph.tables import Key
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.counters import CounterKeys
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.features.runtime.row_cache import CachedLookups, Row, RowCache
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.algorithms.blend import blend_of, model_term, term
from rankstream.models.algorithms.hyperparameters import Hyperparameters
from rankstream.models.backends.scorer import Scorer
from rankstream.models.errors import PackageError, Unavailable
from rankstream.models.packages.compatibility import check_package, lacking
from rankstream.models.packages.manifest import blob_member
from rankstream.models.packages.reader import PackageReader
from rankstream.models.pipeline.stats import BatchStats

T = TypeVar("T")
R = TypeVar("R")
ReadCounters = Callable[[CounterKeys, float | None], Sequence[Sequence[CounterRow]]]


@dataclass
class Patience:
    """How long a batch waits for table rows. Its parts share it when they are tried again apart."""

    deadline: float | None = None
    """By `time.time`."""
    failure: Unavailable | None = None

    def wait_for(self, ask: Callable[[T, float | None], R], wanted: T) -> R:
        if self.failure:
            raise type(self.failure)(*self.failure.args)
        try:
            return ask(wanted, self.deadline)
        except Unavailable as error:
            self.failure = error
            raise


class Scoring:
    """Raises PackageError where the package's models, features, tables or blobs do not fit the code.

    `hyperparameters` replace the package's rules and exploration. Without `rules`, their tables may be lacking.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        parameters: PackageReader,
        *,
        flat: bool = True,
        rules: bool = True,
        counters: ReadCounters | None = None,
        hyperparameters: Hyperparameters | None = None,
    ) -> None:
        self.algorithm, self.parameters = algorithm, parameters
        manifest, self.patience = parameters.manifest, Patience()
        self._settings = settings = hyperparameters or manifest.hyperparameters
        self._counters, self.counters = counters, self if counters else None
        self._complete: Callable[[str, Key], Row | None] | None = None
        self._features = check_package(algorithm, manifest)
        declared = {name: own.model.scorer for name, own in algorithm.models(settings).items()}
        self.models = {
            name: Scorer(name, info, parameters.read, declared.get(name), flat)
            for name, info in manifest.models.items()
        }
        self.constants = Constants(
            settings.values,
            lambda name: parameters.read(blob_member(name)),
            lambda op, batch: self.models[op.model].score(batch, op.class_name),
            revision=manifest.revision,
        )
        self.policy = algorithm.policy(settings)
        self._blend = blend_of(settings, self.models)
        self._terms = {name: model_term(name, self.models) for name in self._blend}
        if not settings.score and any(len(self.models[name].info.classes or ()) > 2 for name in self._blend):
            self._blend = self._terms = {}  # type: ignore[assignment]
        values = {f"<{name}>": term(algorithm.graph, name, self.models) for name, op in self._terms.items() if not op}

        self.plan = self._plan(self.models, values)
        """Of all the models."""
        ranked_by = [op.model for op in self._terms.values() if op]
        ranking = self._plan(ranked_by, values | (self.policy.inputs if rules else {}), staged=True)
        if lack := lacking(ranking, manifest):
            raise PackageError(
                f"a rule or the score reads {lack}, which the package lacks; `rankstream pack` can add it"
            )
        for op in filter(None, (*self._terms.values(), *self.plan.scores, *ranking.scores)):
            self.models[op.model].column(op.class_name)
        self._replaying = self._ranking = Evaluator(self.plan, self.constants)
        if ranking.outputs.keys() != self.plan.outputs.keys() or ranking.counter_tables or ranking.first:
            self._ranking = Evaluator(ranking, self.constants, self.counters)
        self.use_cache(RowCache())

    @property
    def gives_probabilities(self) -> bool:
        """Whether an action's score is its chance of a reward."""
        ops = [op for name, op in self._terms.items() if op and self._blend[name] == 1]
        is_one = len(ops) == len(self._terms) == 1 and not self._ranking.plan.first
        return is_one and self.models[ops[0].model].info.score in ("probability", "classes")

    @property
    def ranks(self) -> bool:
        """Otherwise its models only predict."""
        return bool(self._blend)

    @property
    def ranking_plan(self) -> Plan:
        """Of all the models, if it does not rank."""
        return self._ranking.plan if self.ranks else self.plan

    def use_cache(self, cache: RowCache) -> None:
        """Start again with these cached rows, and nothing memoized but the constants."""
        plans = (self.plan.columns, self._ranking.plan.columns)
        columns = {name: {**plans[0].get(name, {}), **plans[1].get(name, {})} for name in {*plans[0], *plans[1]}}
        digests = {name: self.parameters.manifest.digest(name) for name in columns}
        self.lookups = CachedLookups(self, columns, digests, cache)
        self._predicting: dict[str, Evaluator] = {}
        self._ranking.forget_rows()
        self._replaying.forget_rows()

    def fetch(self, wanted: Mapping[str, Sequence[Key]]) -> Mapping[str, Sequence[Row | None]]:
        found = self.patience.wait_for(self.parameters.fetch, wanted)
        if (complete := self._complete) is None:
            return found
        return {
            name: [complete(name, key) if row is None else row for key, row in zip(wanted[name], rows, strict=True)]
            for name, rows in found.items()
        }

    @contextmanager
    def completed_by(self, complete: Callable[[str, Key], Row | None]) -> Iterator[None]:
        """Meanwhile this gives the row of a key that its table lacks. No cached row enters or leaves that time."""
        self._complete = complete
        self.use_cache(RowCache())
        try:
            yield
        finally:
            self._complete = None
            self.use_cache(RowCache())

    def read(self, wanted: CounterKeys) -> Sequence[Sequence[CounterRow]]:
        assert self._counters
        return self.patience.wait_for(self._counters, wanted)

    def compute_constants(self) -> None:
        """Parse the blobs now. Raises FeatureError."""
        self._replaying.compute_constants()
        self._ranking.compute_constants()

    def score(
        self, requests: Sequence[Request], stats: BatchStats | None = None, patience: Patience | None = None
    ) -> tuple[FeatureBatch, Floats]:
        """A score for each row of the batch, whose requests have only the actions that passed the first stage."""
        if not self._blend:
            raise PackageError(f"package {self.parameters.id} has nothing to rank by: set the hyperparameter `score`")
        stats, self.patience = stats or BatchStats(), patience or Patience()
        try:
            batch = self._ranking.evaluate(requests, self.lookups)
        finally:
            asked, missed, fetch_s = self.lookups.take_counts()
            stats.keys_asked += asked
            stats.keys_missed += missed
            stats.add("fetch", fetch_s)
            stats.add("features", -fetch_s)
            stats.lap("features")
        return batch, self._total(self._weighted(batch, stats)) if len(batch.frame.owner) else np.empty(0)

    def predict(self, model: str, requests: Sequence[Request]) -> Array:
        return self.models[model].predict(self.features_for(model, requests))

    def features_for(self, model: str, requests: Sequence[Request]) -> FeatureBatch:
        """One model's alone."""
        if model not in self._predicting:
            self._predicting[model] = Evaluator(self._plan([model], {}), self.constants, self.counters)
        self.patience = Patience()
        return self._predicting[model].evaluate(requests, self.lookups)

    def replay(self, requests: Sequence[Request]) -> tuple[FeatureBatch, Floats, dict[str, Array]]:
        """Every model's features and predictions, and the scores, with no stage, rule or live counter."""
        self.patience = Patience()
        batch = self._replaying.evaluate(requests, self.lookups)
        self.lookups.take_counts()
        scores = (
            self._total(self._weighted(batch, BatchStats())) if self._blend and len(batch.frame.owner) else np.empty(0)
        )
        return batch, scores, {name: model.predict(batch) for name, model in self.models.items()}

    def contributions(self, batch: FeatureBatch) -> tuple[float, Mapping[str, Floats]]:
        """What every raw score starts from, and what each feature adds for each action; or else each term."""
        (name, op), *others = self._terms.items()
        found = self.models[op.model].contributions(batch) if op and not others and self._blend[name] == 1 else None
        return found or (0.0, self._weighted(batch, BatchStats()))

    def _plan(self, models: Iterable[str], extra: Mapping[str, Expression], staged: bool = False) -> Plan:
        names = dict.fromkeys(name for model in models for name in self._features[model])
        return self.algorithm.plan(names, self._settings, extra=extra, models=self._features, staged=staged)

    def _weighted(self, batch: FeatureBatch, stats: BatchStats) -> dict[str, Floats]:
        terms, missing = {}, dict[str, int]()
        for name, op in self._terms.items():
            if op:
                model = self.models[op.model]
                inputs = model.encoder.encode(batch)
                missing |= model.encoder.count_missing(batch, inputs)
                stats.lap("features")
                values = model.score(batch, op.class_name, inputs)
            elif not np.isfinite(values := batch.by_action(f"<{name}>").floats()).all():
                raise FeatureError(f"{name!r} is part of the score, and is missing for an action")
            terms[name] = values if self._blend[name] == 1 else values * self._blend[name]
            stats.lap("score")
        stats.values.append((self.algorithm.name, len(batch.frame.owner), missing))
        return terms

    @staticmethod
    def _total(terms: Mapping[str, Floats]) -> Floats:
        first, *others = terms.values()
        return sum(others, first)
