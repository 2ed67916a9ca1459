"""The work on one chunk of a log, with each example seeing the past alone. Any process can do it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from rankstream.features.columns.frame import Constants
from rankstream.features.columns.types import Floats
from rankstream.features.compiler.plan import Plan
from rankstream.features.errors import FeatureError
from rankstream.features.graph.nodes import Expression
from rankstream.features.graph.sources import ModelScore
from rankstream.features.graph.tables import Key, LogTable
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.features.runtime.row_cache import CachedLookups, Row, RowCache
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.algorithms.hyperparameters import Hyperparameters
from rankstream.models.backends.scorer import Scorer
from rankstream.models.packages.manifest import ModelInfo, TableInfo, blob_member, model_member, table_member
from rankstream.models.packages.table_file import LoadedTable
from rankstream.offline.data.log import Entry, ExampleReader, Logged
from rankstream.offline.data.shown import shown_positions
from rankstream.offline.materialize.code import Code
from rankstream.offline.materialize.log_tables import History, LookupsAsOf, RebuiltCounters

R = TypeVar("R")


class Fold(NamedTuple):
    """A model that may score the examples from a moment on."""

    since: int
    info: ModelInfo
    file: str | None


@dataclass(frozen=True)
class Setup:
    """All that a process needs beside the folder of staged files."""

    source: Code | Algorithm
    hyperparameters: Hyperparameters
    tables: Mapping[str, TableInfo]
    files: Mapping[str, str]
    """Each member's name in the folder."""
    known_by: int | None
    folds: Mapping[str, Sequence[Fold]]

    def job(
        self, plan: Callable[[Algorithm, Hyperparameters], Plan], work: Callable[["ChunkEvaluator", Sequence[Entry]], R]
    ) -> Callable[[Path], Callable[[Sequence[Entry]], R]]:
        return lambda folder: partial(work, ChunkEvaluator(self, plan, folder))


def model_plan(
    model: str | None,
    algorithm: Algorithm,
    hyperparameters: Hyperparameters,
    extra: Mapping[str, Expression] | None = None,
) -> Plan:
    """A model's features, or with no model all that are on. Only the first stage's own models see every action."""
    models = {name: own.features for name, own in algorithm.models(hyperparameters).items()}
    names = algorithm.features_on(hyperparameters) if model is None else models[model]
    volatile = [name for name, table in algorithm.graph.tables.items() if isinstance(table, LogTable)]
    plan = algorithm.plan(names, hyperparameters, volatile, extra, models, staged=True)
    return replace(plan, first=None) if plan.first and model in plan.first.models else plan


class ChunkEvaluator:
    def __init__(self, setup: Setup, plan: Callable[[Algorithm, Hyperparameters], Plan], folder: Path) -> None:
        self.algorithm = setup.source.load() if isinstance(setup.source, Code) else setup.source
        self.hyperparameters = setup.hyperparameters
        self.plan = plan(self.algorithm, setup.hyperparameters)
        self.models = self.algorithm.models(setup.hyperparameters)
        self.read = ExampleReader(self.algorithm.graph, setup.known_by)
        self.unmatched: dict[str, Key | None] = {}
        """For each table that was asked: `None` once it has had a key, and until then one that it lacked."""
        self._setup, self._folder = setup, folder
        self.constants = Constants(
            setup.hyperparameters.values, lambda name: self._member(blob_member(name)), self._score
        )
        self._scorers: dict[tuple[str, int], Scorer] = {}
        self._clocks = np.empty(0, int)
        self.evaluator = Evaluator(self.plan, self.constants, RebuiltCounters(folder))
        self._histories = {n: History(t, folder) for n, t in self.plan.tables.items() if isinstance(t, LogTable)}
        columns = {name: read for name, read in self.plan.columns.items() if name not in self._histories}
        self._fixed = CachedLookups(self, columns, {name: name for name in columns}, RowCache())
        self._loaded: dict[str, LoadedTable] = {}

    def lookups(self, batch: Sequence[Logged]) -> LookupsAsOf:
        return LookupsAsOf(self._fixed, self._histories, batch)

    def evaluate(self, batch: Sequence[Logged]) -> FeatureBatch:
        def work(some: Sequence[Logged]) -> FeatureBatch:
            self._clocks = np.array([one.clock for one in some])
            positions = list(map(shown_positions, some)) if self.plan.reads_position else None
            return self.evaluator.evaluate([one.example for one in some], self.lookups(some), positions)

        return located(work, batch)

    def fetch(self, wanted: Mapping[str, Sequence[Key]]) -> Mapping[str, Sequence[Row | None]]:
        for name in wanted.keys() - self._loaded.keys():
            self._loaded[name] = LoadedTable(self._member(table_member(name)), self._setup.tables[name])
        tables = {name: self._loaded[name].rows(keys) for name, keys in wanted.items()}
        for name, rows in tables.items():
            if any(row is not None for row in rows):
                self.unmatched[name] = None
            elif rows:
                self.unmatched.setdefault(name, wanted[name][0])
        return tables

    def _score(self, op: ModelScore, batch: FeatureBatch) -> Floats:
        folds, scores = self._setup.folds.get(op.model, ()), np.full(len(batch.frame.owner), np.nan)
        chosen = np.searchsorted([fold.since for fold in folds], self._clocks[batch.frame.owner], "right") - 1
        for number in np.unique(chosen[chosen >= 0]).tolist():
            if (op.model, number) not in self._scorers:
                _, info, file = folds[number]
                function = self.models[op.model].model.scorer
                content = (self._folder / file).read_bytes() if file else b""
                self._scorers[op.model, number] = Scorer(
                    op.model, info, {model_member(op.model): content}.__getitem__, function, flat=False
                )
            scorer = self._scorers[op.model, number]
            # An early part of the log may not have had the class yet.
            if op.class_name is None or op.class_name in (scorer.info.classes or ()):
                scores = np.where(chosen == number, scorer.score(batch, op.class_name), scores)
        return scores

    def _member(self, member: str) -> bytes:
        return (self._folder / self._setup.files[member]).read_bytes()


def located(work: Callable[[Sequence[Logged]], R], batch: Sequence[Logged]) -> R:
    """`work(batch)`. If a feature fails, the error names the example's place in the log."""
    try:
        return work(batch)
    except FeatureError as error:
        if len(batch) == 1:
            raise FeatureError(f"{batch[0].place}: {error}") from error.__cause__
        for logged in batch:
            located(work, [logged])
        raise
