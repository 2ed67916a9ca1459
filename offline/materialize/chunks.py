"""The work on one chunk of a log, with each example seeing the past alone. Any process can do it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from rankstream.features.columns.frame import Constants
from rankstream.features.columns.keys import Key
from rankstream.features.columns.types import DataType, Floats
from rankstream.features.compiler.plan import Plan
from rankstream.features.errors import FeatureError
from rankstream.features.graph.nodes import Expression
from rankstream.features.graph.sources import ModelScore, Position
from rankstream.features.graph.tables import LogTable
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.features.runtime.row_cache import CachedTables, Row
from rankstream.models.backends.info import ModelInfo, model_member
from rankstream.models.backends.scorer import Scorer
from rankstream.models.packages.manifest import TableInfo, blob_member, table_member
from rankstream.models.packages.table_file import LoadedTable
from rankstream.offline.data.log import Entry, ExampleReader, Logged
from rankstream.offline.data.shown import shown_positions
from rankstream.offline.materialize.dated_tables import staged_tables
from rankstream.offline.materialize.log_tables import History, LookupsAsOf, RebuiltCounters
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.algorithms.loader import Code
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.context import Context, bare_context, shortlister_of
from rankstream.ranking.pipeline.runner import THROUGH_FEATURES, THROUGH_SCORE, run

R = TypeVar("R")
PlanOf = Callable[[Algorithm, Hyperparameters], Plan]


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
        self, work: Callable[["ChunkEvaluator", Sequence[Entry]], R], model: str | None, plan: PlanOf | None
    ) -> Callable[[Path], Callable[[Sequence[Entry]], R]]:
        """A runner's job, which does `work` on each chunk."""
        return lambda folder: partial(work, ChunkEvaluator(self, folder, model, plan))


def training_plan(
    algorithm: Algorithm,
    hyperparameters: Hyperparameters,
    names: Iterable[str],
    extra: Mapping[str, Expression],
    dated: Iterable[str] = (),
) -> Plan:
    """The plan of these features and outputs, in which the rows of log tables and `dated` ones differ by example."""
    models = {name: model.features for name, model in algorithm.models(hyperparameters).items()}
    volatile = [name for name, table in algorithm.graph.tables.items() if isinstance(table, LogTable)]
    return algorithm.plan(names, hyperparameters, [*volatile, *dated], extra, models)


def features_of(algorithm: Algorithm, hyperparameters: Hyperparameters, model: str | None) -> list[str]:
    """The features of a model, or with no model all that are on."""
    return (
        algorithm.features_on(hyperparameters) if model is None else algorithm.models(hyperparameters)[model].features
    )


class ChunkEvaluator:
    """The pipeline's first stages, on chunks of a log. It computes `plan`, or else the features of `model`."""

    def __init__(self, setup: Setup, folder: Path, model: str | None, plan: PlanOf | None = None) -> None:
        algorithm = self.algorithm = setup.source.load() if isinstance(setup.source, Code) else setup.source
        settings = self.hyperparameters = setup.hyperparameters
        self.models = algorithm.models(settings)
        self.read = ExampleReader(algorithm.graph, setup.known_by)
        self.unmatched: dict[str, Key | None] = {}
        """A key that each table has lacked, or `None` once the table has had one that it was asked for."""
        self._setup, self._folder = setup, folder
        self._scorers: dict[tuple[str, int], Scorer] = {}
        self._loaded: dict[str, LoadedTable] = {}
        self._clocks = np.empty(0, int)
        constants = Constants(settings.values, lambda name: self._member(blob_member(name)))

        live = staged_tables(algorithm.graph.tables.values(), folder)
        dated = [name for name in (live.names if live else ()) if name in setup.tables]

        def evaluator(extra: Mapping[str, Expression], names: Iterable[str] = ()) -> Evaluator:
            return Evaluator(training_plan(algorithm, settings, names, extra, dated), constants, self._score)

        context = bare_context(algorithm, settings, RebuiltCounters(folder), live=live)
        if live:
            live.unmatched = self.unmatched
        shortlister = None if plan else shortlister_of(context, self.models, evaluator)
        if shortlister and model in shortlister.scores.plan.models:  # The first stage's own models see every action.
            shortlister = None
        features = (
            evaluator({}, features_of(algorithm, settings, model))
            if plan is None
            else Evaluator(plan(algorithm, settings), constants)
        )
        plans = [features.plan, *((shortlister.scores.plan, shortlister.rule_values.plan) if shortlister else ())]
        tables = {name: table for part in plans for name, table in part.tables.items()}
        self._histories = {name: History(t, folder) for name, t in tables.items() if isinstance(t, LogTable)}
        columns: dict[str, dict[str, DataType]] = {
            name: {} for name in tables.keys() - {*self._histories, *(live.names if live else ())}
        }
        for name, read in (pair for part in plans for pair in part.columns.items()):
            columns.get(name, {}).update(read)
        self.plan, self.needed_models = features.plan, [name for part in plans[::-1] for name in part.models]
        self.context = context.computing(features, shortlister=shortlister, tables=CachedTables(columns), rows=self)

    def batch_of(self, examples: Sequence[Logged]) -> Batch:
        """A batch in which each example sees the log tables as they stood at its time."""
        self._clocks = np.array([logged.clock for logged in examples])
        batch = Batch.of(self.context, (logged.example for logged in examples))
        batch.lookups = LookupsAsOf(batch.lookups, self._histories, examples)
        batch.positions = list(map(shown_positions, examples)) if self.plan.has(Position) else None
        return batch

    def evaluate(self, examples: Sequence[Logged]) -> Batch:
        """The examples with their features."""
        return located(lambda some: run(self.batch_of(some), THROUGH_FEATURES), examples)

    def fetch(
        self, wanted: Mapping[str, Sequence[Key]], deadline: float | None = None
    ) -> Mapping[str, Sequence[Row | None]]:
        """The rows of the staged tables, as a `RowStore` gives them."""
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
        folds, scores = self._setup.folds.get(op.model, ()), np.full(batch.frame.size, np.nan)
        chosen = np.searchsorted([fold.since for fold in folds], self._clocks[batch.frame.owner], "right") - 1
        for number in np.unique(chosen[chosen >= 0]).tolist():
            if (op.model, number) not in self._scorers:
                _, info, file = folds[number]
                read = {
                    model_member(op.model, info.kind): (self._folder / file).read_bytes() if file else b""
                }.__getitem__
                self._scorers[op.model, number] = Scorer(op.model, info, read, self.models[op.model].model.scorer)
            scorer = self._scorers[op.model, number]
            # An early part of the log may not have had the class yet.
            if op.class_name is None or op.class_name in (scorer.info.classes or ()):
                scores = np.where(chosen == number, scorer.score(batch, op.class_name), scores)
        return scores

    def _member(self, member: str) -> bytes:
        return (self._folder / self._setup.files[member]).read_bytes()


def scored(context: Context, examples: Sequence[Logged]) -> Batch:
    """The examples with the scores that a worker would give them."""
    return located(lambda some: run(Batch.of(context, (logged.example for logged in some)), THROUGH_SCORE), examples)


def located(work: Callable[[Sequence[Logged]], R], batch: Sequence[Logged]) -> R:
    """The result of `work(batch)`. If a feature fails, the error names the example's place in the log."""
    try:
        return work(batch)
    except FeatureError as error:
        if len(batch) == 1:
            raise FeatureError(f"{batch[0].place}: {error}") from error.__cause__
        for logged in batch:
            located(work, [logged])
        raise
