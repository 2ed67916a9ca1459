"""The materializer, which stages what an algorithm's features read and computes them over a log's chunks."""

import io
import os
import random
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from rankstream.features.compiler.plan import Plan
from rankstream.features.compiler.planner import compile_plan, key_outputs
from rankstream.features.counting import CountedTable
from rankstream.features.errors import RankstreamError
from rankstream.features.graph.tables import DerivedTable, ItemVectors, LiveTable, LogTable, SourceTable
from rankstream.models.packages.manifest import blob_member, table_member
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import WHOLE, Entry, Log, Span, in_chunks
from rankstream.offline.data.logged import with_earning_actions
from rankstream.offline.data.remote import Location, local_copy
from rankstream.offline.data.table_history import TableHistory
from rankstream.offline.data.tables import find_table
from rankstream.offline.materialize.chunks import ChunkEvaluator, Fold, Setup
from rankstream.offline.materialize.dated_tables import history_file, stage_history
from rankstream.offline.materialize.derived_blobs import derive_blob, packaged_cells
from rankstream.offline.materialize.derived_tables import latest_rows, write_versions
from rankstream.offline.materialize.item_vectors import observed_by_user
from rankstream.offline.materialize.log_counting import LogCounting, events_of_chunk
from rankstream.offline.materialize.log_events import Events
from rankstream.offline.materialize.log_tables import History
from rankstream.offline.materialize.observations import Gatherer, Observation, Observations, observed_by_key
from rankstream.offline.materialize.package_builder import PackageBuilder
from rankstream.offline.materialize.package_plans import (
    counted_key_plan,
    counted_keys,
    counted_tables,
    source_keys,
    source_tables,
    tables_learnt_from,
    whole_plan,
)
from rankstream.offline.materialize.run_sample import RunSample
from rankstream.offline.materialize.runners import Job, Runner, open_runner
from rankstream.offline.progress import Progress, no_progress
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.loader import Code
from rankstream.ranking.pipeline.binding import BoundProgram, rebind

R = TypeVar("R")
Source = Algorithm | Code | str | os.PathLike[str]


class Materializer:
    """One algorithm's passes over one log. An `Algorithm` object cannot be sent, so it runs in this process."""

    def __init__(
        self,
        source: Source,
        log: Log,
        folder: Path,
        *,
        span: Span = WHOLE,
        overrides: Mapping[str, Any] | None = None,
        runner: Runner | None = None,
        progress: Progress = no_progress,
    ) -> None:
        self._source = source if isinstance(source, Algorithm | Code) else Code.of(source)
        self.algorithm = self._source.load() if isinstance(self._source, Code) else self._source
        self.hyperparameters = self.algorithm.hyperparameters(overrides)
        if not self.algorithm.features_used(self.hyperparameters):
            raise RankstreamError(f"{self.algorithm} has no feature that is switched on")
        self.folds: dict[str, list[Fold]] = {}
        """The folds of each model whose score features read. Any other model's score is missing."""
        self.log, self.span, self.builder = log.of(self.algorithm.name), span, PackageBuilder(folder)
        self._runner = (
            runner
            if runner and isinstance(self._source, Code) and self._source.is_portable and self.hyperparameters.parallel
            else Runner()
        )
        self._folder, self.progress = folder, progress
        self._prepared = False
        self._sample: RunSample | None = None

    def run(
        self,
        stage: str,
        work: Callable[[ChunkEvaluator, Sequence[Entry]], R],
        model: str | None = None,
        most_open: int | None = None,
    ) -> Iterator[tuple[list[Entry], R]]:
        """Each chunk of the span, with what `work` made of it, from a model's features or from all.

        Of the examples that have left out their actions, it takes a sample of about `most_open`.
        """
        self.prepare()
        return self._pass(stage, self._setup().job(work, model, None), self._sampled_chunks(most_open))

    def evaluator(self, model: str | None = None) -> ChunkEvaluator:
        """An evaluator in this process, of a model's features or of all."""
        self.prepare()
        return ChunkEvaluator(self._setup(), self._folder, model)

    def with_live_data(self, bound: BoundProgram) -> BoundProgram:
        """A package's program that reads live tables and counters as of each example."""
        return rebind(bound, self.evaluator().live_sources)

    def sample(self) -> list[list[Entry]]:
        """Some runs of the span's examples. It reads the log only if no pass has done so."""
        if self._sample is None:
            self._sample = RunSample()
            self._sample.offer(self.log.entries(self.span))
        return self._sample.runs

    def prepare(self) -> None:
        """Stages the tables and blobs."""
        if self._prepared:
            return
        self._prepared = True
        whole = whole_plan(self.algorithm, self.hyperparameters)
        if whole.counter_tables and not self.log.timed:
            raise DataError(f"the counter {whole.counter_tables[0].name!r} needs examples with a timestamp")
        for table in () if self.log.timed else whole.tables.values():
            if isinstance(table, LogTable) and (table.window_ms or table.half_life_ms):
                raise DataError(f"the window or half-life of table {table.name!r} needs examples with a timestamp")
        self._stage(whole)
        tables = counted_tables(self.algorithm, self.hyperparameters)
        if tables:
            self._stage(counted_key_plan(self.algorithm, self.hyperparameters))
            self._count(tables)
        learnt_sources = source_tables(self.algorithm, self.hyperparameters)
        if learnt_sources:
            self._learn_sources(learnt_sources)

    def _learn_sources(self, tables: Sequence[SourceTable]) -> None:
        self._stage(compile_plan(self.algorithm.graph, (), extra=key_outputs(tables)))
        job = self._setup().job(_observations, None, source_keys)
        chunks = in_chunks(self.log.entries(Span(None, self.span.until)), finds_candidates=False)
        gatherers = [Gatherer() for _ in tables]
        for _, by_table in self._pass("reading the sources' events", job, chunks):
            for gatherer, observations in zip(gatherers, by_table, strict=True):
                gatherer.add(observations)
        for table, gatherer in zip(tables, gatherers, strict=True):
            self._learn(table, gatherer.observations())

    def _learn(self, table: DerivedTable, events: Observations) -> None:
        self.progress(f"learning {table.name}", 0, None)
        if self.span.until is not None:
            events = events.where(events.times_ms <= self.span.until)
        if not len(events.contexts):
            context = f"shared.{table.user}" if isinstance(table, ItemVectors) else "its history or its group"
            raise DataError(f"{table.name!r} has nothing to learn from: no example has {context} and {table.event!r}")
        write_versions(table, events, self.log, self._folder)
        self.builder.add_table(table, latest_rows(table, events))

    def _count(self, tables: Sequence[CountedTable]) -> None:
        """Compute the log tables and the counters, and add what the package holds of them."""
        counting = LogCounting(tables, self.log, self._folder, with_backfills=True)
        job = self._setup().job(_events, None, counted_keys)
        for _, events in self._pass("computing tables from the log", job, counting.chunks(self.span.until)):
            counting.add(events)
        counting.finish()
        for table in tables:
            if isinstance(table, LogTable):
                self.builder.add_table(table, History(table, self._folder).latest(self.span.until))
        for table, backfill in counting.backfills.items():
            self.builder.add_backfill(table, backfill.rows(), backfill.coverage)

    def _stage(self, plan: Plan) -> None:
        data, learnt_from = self.log.folder, tables_learnt_from(self.algorithm, self.hyperparameters)
        for name, table in plan.tables.items():
            if isinstance(table, LogTable | SourceTable) or name in self.builder.tables:
                continue
            if isinstance(table, ItemVectors):
                gatherer = Gatherer()
                gatherer.add(observed_by_user(table, self.log, self.span))
                self._learn(table, gatherer.observations())
                continue
            stage_history(table, self.log, self._folder, may_be_absent=name not in learnt_from)
            if isinstance(table, LiveTable):
                history = TableHistory(table, history_file(self._folder, table))
                self.builder.live_samples[name], self.builder.live_rows[name] = history.sample(), history.size()
            else:
                self.builder.add_table_file(table, find_table(data, name), self.span.until)
        for op in (op for op in plan.blob_ops if blob_member(op.name) not in self.builder):
            content = derive_blob(op, self._cells)
            if content is None:
                self.builder.add_blob(op.name, data / "blobs" / op.name)
            else:
                self.builder.add_member(blob_member(op.name), io.BytesIO(content))

    def _cells(self, table: str, column: str) -> Iterator[tuple[Any, Any]]:
        if table in self.builder.tables:
            return packaged_cells(self.builder.open(table_member(table)), column)
        declared = self.algorithm.graph.tables[table]
        return TableHistory(declared, history_file(self._folder, declared)).cells(column)

    def _setup(self) -> Setup:
        builder = self.builder
        return Setup(
            self._source,
            self.hyperparameters,
            dict(builder.tables),
            builder.file_names,
            self.span.known_by,
            dict(self.folds),
        )

    def _entries(self, most_open: int | None) -> Iterator[Entry]:
        entries = self.log.entries(self.span)
        if not (most_open and self.algorithm.graph.declared_candidates):
            return entries
        open_count = sum(entry.is_open for entry in self.log.entries(self.span))
        draw = random.Random(0).random
        return (entry for entry in entries if not entry.is_open or draw() * open_count < most_open)

    def _sampled_chunks(self, most_open: int | None) -> Iterator[list[Entry]]:
        """The span's examples, of which a sample is kept."""
        sample = RunSample()
        for chunk in in_chunks(self._entries(most_open)):
            sample.offer(chunk)
            yield chunk
        self._sample = sample

    def _pass(
        self, stage: str, job: Job[Sequence[Entry], R], chunks: Iterator[list[Entry]]
    ) -> Iterator[tuple[list[Entry], R]]:
        sent: deque[list[Entry]] = deque()

        def noted_chunks() -> Iterator[list[Entry]]:
            for chunk in chunks:
                sent.append(chunk)
                yield chunk

        done = 0
        for result in self._runner.map(job, noted_chunks(), self._folder, light=True):
            done += len(sent[0])
            self.progress(stage, done, None)
            yield sent.popleft(), result


@lru_cache(1)
def _learnt_by(evaluator: ChunkEvaluator) -> list[SourceTable]:
    return source_tables(evaluator.algorithm, evaluator.hyperparameters)


def _observations(evaluator: ChunkEvaluator, chunk: Sequence[Entry]) -> list[list[Observation]]:
    action_type = evaluator.algorithm.graph.action_type
    batch = [with_earning_actions(evaluator.read(entry), action_type) for entry in chunk]
    keys = evaluator.evaluate(batch).features
    return [list(observed_by_key(table, batch, keys)) for table in _learnt_by(evaluator)]


@lru_cache(1)
def _counted_by(evaluator: ChunkEvaluator) -> list[CountedTable]:
    return counted_tables(evaluator.algorithm, evaluator.hyperparameters)


def _events(evaluator: ChunkEvaluator, chunk: Sequence[Entry]) -> list[Events]:
    return events_of_chunk(
        evaluator.algorithm,
        _counted_by(evaluator),
        chunk,
        evaluator.read,
        lambda batch: evaluator.evaluate(batch).features,
    )


@contextmanager
def open_materializer(
    source: Source,
    data: Location,
    span: Span,
    overrides: Mapping[str, Any] | None,
    processes: int | None,
    cluster: str | None,
    progress: Progress,
) -> Iterator[Materializer]:
    """A materializer with a local copy of the data, a scratch folder and processes of its own."""
    with local_copy(data) as path, tempfile.TemporaryDirectory() as folder, open_runner(processes, cluster) as runner:
        log = Log(path)
        log.require_times(since=span.since, until=span.until)
        yield Materializer(source, log, Path(folder), span=span, overrides=overrides, runner=runner, progress=progress)
