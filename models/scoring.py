"""One algorithm's code bound to one package: requests in, features and scores out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from rankstream.features.cache import CachedLookups, Row, RowCache
from rankstream.features.datatypes import Floats
from rankstream.features.encoder import Encoder
from rankstream.features.evaluator import Batch, Evaluator
from rankstream.features.frame import Constants, Request
from rankstream.features.live import LiveRow, Wanted
from rankstream.features.plan import Plan
from rankstream.features.tables import Key
from rankstream.models.algorithm import Algorithm
from rankstream.models.catboost import CatBoostScorer
from rankstream.models.errors import PackageError, Unavailable
from rankstream.models.hyperparameters import Hyperparameters
from rankstream.models.manifest import MAIN_MODEL, blob_member, flat_model_member, model_member
from rankstream.models.parameters import Parameters
from rankstream.models.table_file import type_name
from rankstream.models.tally import Tally

T = TypeVar("T")
R = TypeVar("R")
ReadCounters = Callable[[Wanted, float | None], Sequence[Sequence[LiveRow]]]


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
    """Raises PackageError where the package's features, tables or blobs do not fit the code."""

    def __init__(
        self,
        algorithm: Algorithm,
        parameters: Parameters,
        *,
        flat: bool = True,
        rules: bool = True,
        counters: ReadCounters | None = None,
        hyperparameters: Hyperparameters | None = None,
    ) -> None:
        """`hyperparameters` replace the package's rules and exploration."""
        self.algorithm = algorithm
        self.parameters = parameters
        manifest = parameters.manifest
        self.features = manifest.models[MAIN_MODEL].features
        self.plan = _matching_plan(algorithm, parameters)
        self.constants = Constants(manifest.hyperparameters.values, lambda name: parameters.read(blob_member(name)))
        self.policy = algorithm.policy(hyperparameters or manifest.hyperparameters)
        self._counters = counters
        self.counters = self if counters else None
        self._plain = Evaluator(self.plan, self.constants)
        whole = algorithm.plan(self.plan.outputs, manifest.hyperparameters, extra=self.policy.inputs if rules else None)
        if lacking := _lacking(whole, parameters):
            raise PackageError(f"a rule reads {lacking}, which the package lacks; `rankstream pack` can add it")
        self._evaluator = (
            Evaluator(whole, self.constants, self.counters) if self.policy.inputs or whole.live_tables else self._plain
        )
        columns = manifest.models[MAIN_MODEL].flat_columns if flat else None
        rewritten = None if columns is None else (parameters.read(flat_model_member(MAIN_MODEL)), columns)
        self._scorer = scorer = CatBoostScorer(parameters.read(model_member(MAIN_MODEL)))
        self._encoder, self._score = scorer.scoring(self.features, rewritten)
        self.patience = Patience()
        self.use_cache(RowCache())

    def use_cache(self, cache: RowCache) -> None:
        """Start again with these cached rows, and nothing memoized but the constants."""
        plan = self._evaluator.plan
        digests = {name: self.parameters.manifest.digest(name) for name in plan.tables}
        self.lookups = CachedLookups(self, plan.columns, digests, cache)
        self._evaluator.forget_rows()
        self._plain.forget_rows()

    def fetch(self, wanted: Mapping[str, Sequence[Key]]) -> Mapping[str, Sequence[Row | None]]:
        return self.patience.wait_for(self.parameters.fetch, wanted)

    def read(self, wanted: Wanted) -> Sequence[Sequence[LiveRow]]:
        assert self._counters
        return self.patience.wait_for(self._counters, wanted)

    def compute_constants(self) -> None:
        """Parse the blobs now. Raises FeatureError."""
        self._evaluator.compute_constants()

    def score(
        self,
        requests: Sequence[Request],
        tally: Tally | None = None,
        patience: Patience | None = None,
        *,
        plain: bool = False,
    ) -> tuple[Batch, Floats]:
        """A score for each row of the batch. With `plain`, rules and live counters are left out."""
        tally, self.patience = tally or Tally(), patience or Patience()
        try:
            batch = (self._plain if plain else self._evaluator).evaluate(requests, self.lookups)
        finally:
            asked, missed, fetch_s = self.lookups.take_counts()
            tally.keys_asked += asked
            tally.keys_missed += missed
            tally.add("fetch", fetch_s)
            tally.add("features", -fetch_s)
            tally.lap("features")
        if not len(batch.frame.owner):
            return batch, np.empty(0)
        inputs = self._encoder.encode(batch)
        missing = self._encoder.count_missing(batch, inputs)
        tally.lap("features")
        scores = self._score(inputs)
        tally.values.append((self.algorithm.name, len(scores), missing))
        tally.lap("score")
        return batch, scores

    def contributions(self, batch: Batch) -> tuple[float, dict[str, Floats]]:
        """What every raw score starts from, and what each feature adds for each action."""
        encoder = Encoder(self.features)
        return self._scorer.contributions(encoder, encoder.encode(batch))


def _matching_plan(algorithm: Algorithm, parameters: Parameters) -> Plan:
    manifest = parameters.manifest
    if (manifest.algorithm, manifest.version) != (algorithm.name, algorithm.version):
        raise PackageError(
            f"the package is for {manifest.algorithm} version {manifest.version}, but the code is {algorithm}"
        )
    features = manifest.models[MAIN_MODEL].features
    if gone := [feature.name for feature in features if feature.name not in algorithm.feature_names]:
        raise PackageError(f"the model needs features that the code does not define: {', '.join(gone)}")
    plan = algorithm.plan([feature.name for feature in features], manifest.hyperparameters)
    for feature in features:
        if (now := plan.spec(feature.name)) != feature:
            raise PackageError(
                f"feature {feature.name!r} is {feature.type_name} in the package, but {now.type_name} in the code"
            )
    if lacking := _lacking(plan, parameters):
        needs = (
            f.name
            for f in features
            if _lacking(algorithm.plan([f.name], manifest.hyperparameters), parameters) == lacking
        )
        raise PackageError(f"feature {next(needs, features[0].name)!r} reads {lacking}, which the package lacks")
    return plan


def _lacking(plan: Plan, parameters: Parameters) -> str | None:
    manifest = parameters.manifest
    for name, columns in plan.columns.items():
        stored = manifest.tables.get(name)
        if stored is None or stored.key_size != plan.tables[name].key_size:
            return f"a table {name!r} with a key of {plan.tables[name].key_size} parts"
        for column, kind in columns.items():
            if stored.columns.get(column) != type_name(kind):
                return f"a column {name}.{column} of {type_name(kind)}"
    return next((f"a blob {name!r}" for name in plan.blobs if blob_member(name) not in manifest.members), None)
