"""The work on one chunk of a log, with each example seeing the past alone. Any process can do it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from rankstream.features.cache import CachedLookups, Row, RowCache
from rankstream.features.errors import FeatureError
from rankstream.features.evaluator import Batch, Evaluator
from rankstream.features.frame import Constants
from rankstream.features.nodes import Expression
from rankstream.features.plan import Plan
from rankstream.features.tables import Key, LogTable
from rankstream.models.algorithm import Algorithm
from rankstream.models.hyperparameters import Hyperparameters
from rankstream.models.manifest import TableInfo, blob_member, table_member
from rankstream.models.table_file import LoadedTable
from rankstream.offline.code import Code
from rankstream.offline.log import Entry, ExampleReader, Logged, shown_positions
from rankstream.offline.log_tables import History, LookupsAsOf, RebuiltCounters

R = TypeVar("R")


@dataclass(frozen=True)
class Setup:
    """All that a process needs beside the folder of staged files."""

    source: Code | Algorithm
    hyperparameters: Hyperparameters
    tables: Mapping[str, TableInfo]
    files: Mapping[str, str]
    """Each member's name in the folder."""
    known_by: int | None

    def job(
        self, plan: Callable[[Algorithm, Hyperparameters], Plan], work: Callable[["Computer", Sequence[Entry]], R]
    ) -> Callable[[Path], Callable[[Sequence[Entry]], R]]:
        return lambda folder: partial(work, Computer(self, plan, folder))


def feature_plan(
    algorithm: Algorithm, hyperparameters: Hyperparameters, extra: Mapping[str, Expression] | None = None
) -> Plan:
    volatile = [name for name, table in algorithm.graph.tables.items() if isinstance(table, LogTable)]
    return algorithm.plan(algorithm.features_on(hyperparameters), hyperparameters, volatile, extra)


class Computer:
    def __init__(self, setup: Setup, plan: Callable[[Algorithm, Hyperparameters], Plan], folder: Path) -> None:
        self.algorithm = setup.source.load() if isinstance(setup.source, Code) else setup.source
        self.hyperparameters = setup.hyperparameters
        self.plan = plan(self.algorithm, setup.hyperparameters)
        self.read = ExampleReader(self.algorithm.graph, setup.known_by)
        self.unmatched: dict[str, Key | None] = {}
        """For each table that was asked: `None` once it has had a key, and until then one that it lacked."""
        self._setup, self._folder = setup, folder
        self.constants = Constants(setup.hyperparameters.values, lambda name: self._member(blob_member(name)))
        self.evaluator = Evaluator(self.plan, self.constants, RebuiltCounters(folder))
        self._histories = {n: History(t, folder) for n, t in self.plan.tables.items() if isinstance(t, LogTable)}
        columns = {name: read for name, read in self.plan.columns.items() if name not in self._histories}
        self._fixed = CachedLookups(self, columns, {name: name for name in columns}, RowCache())
        self._loaded: dict[str, LoadedTable] = {}

    def lookups(self, batch: Sequence[Logged]) -> LookupsAsOf:
        return LookupsAsOf(self._fixed, self._histories, batch)

    def evaluate(self, batch: Sequence[Logged]) -> Batch:
        def work(some: Sequence[Logged]) -> Batch:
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
