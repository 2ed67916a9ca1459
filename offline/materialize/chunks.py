"""The work on one chunk of a log, with each example seeing the past alone. Any process can do it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from rankstream.features.columns.frame import Constants
from rankstream.features.columns.keys import Key
from rankstream.features.columns.types import DataType, Floats
from rankstream.features.compiler.outputs import Output
from rankstream.features.errors import FeatureError
from rankstream.features.graph.nodes import Expression
from rankstream.features.graph.sources import ModelScore, Position
from rankstream.features.graph.tables import DerivedTable, LogTable
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.cached_tables import CachedTables, FetchedRows, WantedRows
from rankstream.features.runtime.garbage import without_collections
from rankstream.features.runtime.sources import from_source
from rankstream.models.backends.info import ModelInfo, model_member
from rankstream.models.backends.scorer import Scorer
from rankstream.models.packages.manifest import TableInfo, blob_member, table_member
from rankstream.models.packages.table_file import LoadedTable
from rankstream.offline.data.log import Entry
from rankstream.offline.data.logged import ExampleReader, Logged
from rankstream.offline.data.shown import narrowed, shown_positions
from rankstream.offline.materialize.dated_tables import staged_tables
from rankstream.offline.materialize.derived_tables import DerivedTables
from rankstream.offline.materialize.log_tables import LogTables, RebuiltCounters
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.algorithms.loader import Code
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import BoundProgram, Parameters, bind
from rankstream.ranking.pipeline.candidates import find_candidates
from rankstream.ranking.pipeline.program import Program, compile_features
from rankstream.ranking.pipeline.runner import THROUGH_FEATURES, THROUGH_SCORE, run

R = TypeVar("R")
KeysOf = Callable[[Algorithm, Hyperparameters], Mapping[Output, Expression]]
"""A function that gives the outputs for the keys of an algorithm's log tables and counters."""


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

    def read(self, folder: Path, member: str) -> bytes:
        """A staged member."""
        return (folder / self.files[member]).read_bytes()

    def job(
        self, work: Callable[["ChunkEvaluator", Sequence[Entry]], R], model: str | None, keys_of: KeysOf | None
    ) -> Callable[[Path], Callable[[Sequence[Entry]], R]]:
        """A runner's job, which does `work` on each chunk."""
        return lambda folder: without_collections(partial(work, ChunkEvaluator(self, folder, model, keys_of)))


def training_program(
    algorithm: Algorithm,
    settings: Hyperparameters,
    features: Iterable[str],
    outputs: Mapping[Output, Expression] | None = None,
    *,
    dated: Iterable[str] = (),
    with_first_stage: bool = False,
) -> Program:
    """The program of these features and outputs. Rows differ by example if they are `dated`, or from the log."""
    models = {name: model.features for name, model in algorithm.models(settings).items()}
    log_tables = [name for name, table in algorithm.graph.tables.items() if isinstance(table, LogTable | DerivedTable)]
    return compile_features(
        algorithm,
        settings,
        features,
        outputs,
        models=models,
        volatile=[*log_tables, *dated],
        with_first_stage=with_first_stage,
        with_sources=True,
    )


def features_of(algorithm: Algorithm, hyperparameters: Hyperparameters, model: str | None) -> list[str]:
    """The features of a model, or with no model all that are on."""
    return (
        algorithm.features_on(hyperparameters) if model is None else algorithm.models(hyperparameters)[model].features
    )


class StagedTables(CachedTables):
    """The source of the tables that are staged for a package."""

    def __init__(self, setup: Setup, folder: Path, columns: Mapping[str, Mapping[str, DataType]]) -> None:
        super().__init__(columns)
        self.unmatched: dict[str, Key | None] = {}
        """A key that each table has lacked, or `None` once the table has had one that it was asked for."""
        self._setup, self._folder = setup, folder
        self._loaded: dict[str, LoadedTable] = {}

    def fetch(self, wanted: WantedRows, deadline: float | None = None) -> FetchedRows:
        for name in wanted.keys() - self._loaded.keys():
            content = self._setup.read(self._folder, table_member(name))
            self._loaded[name] = LoadedTable(content, self._setup.tables[name])
        tables = {name: self._loaded[name].rows(keys) for name, keys in wanted.items()}
        for name, rows in tables.items():
            if any(row is not None for row in rows):
                self.unmatched[name] = None
            elif rows:
                self.unmatched.setdefault(name, wanted[name][0])
        return tables


class ChunkEvaluator:
    """The pipeline's first stages, on chunks of a log. It computes what `keys_of` gives, or a model's features."""

    def __init__(self, setup: Setup, folder: Path, model: str | None, keys_of: KeysOf | None = None) -> None:
        algorithm = self.algorithm = setup.source.load() if isinstance(setup.source, Code) else setup.source
        settings = self.hyperparameters = setup.hyperparameters
        self.models = algorithm.models(settings)
        self.read = ExampleReader(algorithm.graph, setup.known_by)
        self._setup, self._folder = setup, folder
        self._scorers: dict[tuple[str, int], Scorer] = {}
        self._clocks = np.empty(0, int)

        self._dated = staged_tables(algorithm.graph.tables.values(), folder)
        self.live_sources = self._dated.as_sources() | from_source(RebuiltCounters(folder), algorithm.counter_tables)
        """The sources that give tables that change, and counters, as of each example."""
        program = self._key_program(keys_of) if keys_of else self._program(model)
        self._staged = StagedTables(setup, folder, program.packaged_columns)
        log_tables = [table for table in program.tables_read if isinstance(table, LogTable)]
        sources = self._staged.as_sources() | from_source(LogTables(log_tables, folder), log_tables) | self.live_sources
        derived = DerivedTables((table for table in program.tables_read if isinstance(table, DerivedTable)), folder)
        sources |= dict.fromkeys(derived.versions, derived)
        constants = Constants(settings.values, lambda name: setup.read(folder, blob_member(name)))
        self.bound = bind(program, sources, Parameters(constants, self._score))
        plans = (plan for plan in program.plans if not (program.candidates and plan is program.candidates.sources))
        read_otherwise = {name for plan in plans for name in plan.tables}
        self._only_for_sources = {table.name for table in algorithm.live_tables} - read_otherwise
        """The live tables that nothing but a source reads. They may well have been empty, as the editors' pins are."""
        self.plan, self.needed_models = program.plan, [name for plan in program.plans[::-1] for name in plan.models]

    @property
    def unmatched(self) -> dict[str, Key | None]:
        """A key that each table has lacked, or `None` once the table has had one that it was asked for."""
        dated = {name: key for name, key in self._dated.unmatched.items() if name not in self._only_for_sources}
        return self._staged.unmatched | dated

    def batch_of(self, examples: Sequence[Logged]) -> Batch:
        """A batch in which each example sees the log tables as they stood at its time."""
        batch = Batch.of(self.bound, (logged.example for logged in examples))
        self._clocks = batch.reader.clocks = np.array([logged.clock for logged in examples], np.int64)
        find_candidates(batch)
        batch.positions = list(map(shown_positions, narrowed(examples, batch))) if self.plan.has(Position) else None
        return batch

    def evaluate(self, examples: Sequence[Logged]) -> Batch:
        """The examples with their features."""
        return located(lambda some: run(self.batch_of(some), THROUGH_FEATURES), examples)

    def _key_program(self, keys_of: KeysOf) -> Program:
        algorithm, settings = self.algorithm, self.hyperparameters
        program = training_program(algorithm, settings, (), keys_of(algorithm, settings), dated=self._dated.histories)
        return replace(program, candidates=None)

    def _program(self, model: str | None) -> Program:
        """The first stage's own models see every action, and the others only those that it passes."""
        features = features_of(self.algorithm, self.hyperparameters, model)
        dated = self._dated.histories.keys() & self._setup.tables.keys()
        program_of = partial(training_program, self.algorithm, self.hyperparameters, features, dated=dated)
        program = program_of(with_first_stage=True)
        return program_of() if program.first_stage and model in program.first_stage.scores.models else program

    def _score(self, op: ModelScore, batch: FeatureBatch) -> Floats:
        """Each example's score from the latest fold that has not seen it."""
        starts = [fold.since for fold in self._setup.folds.get(op.model, ())]
        fold_of_row = np.searchsorted(starts, self._clocks[batch.frame.owner], "right") - 1
        scores = np.full(batch.frame.size, np.nan)
        for number in np.unique(fold_of_row[fold_of_row >= 0]).tolist():
            scorer = self._scorer(op.model, number)
            # An early part of the log may not have had the class yet.
            if op.class_name is None or op.class_name in (scorer.info.classes or ()):
                scores = np.where(fold_of_row == number, scorer.score(batch, op.class_name), scores)
        return scores

    def _scorer(self, model: str, number: int) -> Scorer:
        if (model, number) not in self._scorers:
            fold = self._setup.folds[model][number]
            members = {
                model_member(model, fold.info.kind): (self._folder / fold.file).read_bytes() if fold.file else b""
            }
            self._scorers[model, number] = Scorer(
                model, fold.info, members.__getitem__, self.models[model].model.scorer
            )
        return self._scorers[model, number]


def scored(bound: BoundProgram, examples: Sequence[Logged]) -> Batch:
    """The examples with the scores that a worker would give them."""
    return located(lambda some: run(unfiltered_batch(bound, some), THROUGH_SCORE), examples)


def unfiltered_batch(bound: BoundProgram, examples: Iterable[Logged]) -> Batch:
    """A batch whose candidates were found with no filter, since a log seldom knows what was in stock."""
    batch = Batch.of(bound, (logged.example for logged in examples))
    find_candidates(batch, heeds_filters=False)
    return batch


def with_found_actions(bound: BoundProgram, examples: Sequence[Logged]) -> Sequence[Logged]:
    """The examples, with their candidates where they have left out their actions."""
    return narrowed(examples, unfiltered_batch(bound, examples))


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
