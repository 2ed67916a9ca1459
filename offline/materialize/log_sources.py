"""The live data with which a package ranks a log: tables from their histories, and counters from its outcomes."""

import dataclasses
from pathlib import Path

from rankstream.features.compiler.planner import compile_keys
from rankstream.features.graph.tables import LiveTable, LogTable
from rankstream.features.runtime.counters import CounterStore
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.features.runtime.row_cache import CachedTables
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.algorithms.hyperparameters import Hyperparameters
from rankstream.models.goldens.replay import verified
from rankstream.models.packages.reader import PackageReader
from rankstream.models.pipeline.batch import Batch
from rankstream.models.pipeline.context import Context, package_context
from rankstream.models.pipeline.runner import THROUGH_FEATURES, run
from rankstream.offline.data.log import ExampleReader, Log
from rankstream.offline.materialize.dated_tables import stage_history, staged_tables
from rankstream.offline.materialize.log_events import events_of
from rankstream.offline.materialize.log_tables import HistoryWriter, RebuiltCounters


def with_histories(context: Context, log: Log, folder: Path, *, packaged: bool = True) -> Context:
    """A copy that reads each live table as of each request, and with `packaged` any other whose file has dates."""
    for table in context.tables_read:
        if isinstance(table, LiveTable) or (packaged and not isinstance(table, LogTable)):
            stage_history(table, log, folder)
    return dataclasses.replace(context, live=staged_tables(context.tables_read, folder))


def rebuild_counters(context: Context, log: Log, folder: Path) -> CounterStore | None:
    """The counters for ranking a log with a package. Their files go into `folder`. Training has a pass of its own."""
    if not (context.package and log.timed and (tables := context.algorithm.counter_tables)):
        return None
    plan, read = compile_keys(context.algorithm.graph, tables), ExampleReader(context.algorithm.graph)
    context = context.computing(Evaluator(plan, context.features.constants), tables=CachedTables(plan.packaged_columns))
    writers = [HistoryWriter(table, folder) for table in tables]
    for chunk in log.chunks():
        batch = list(map(read, chunk))
        keys = run(Batch.of(context, (logged.example for logged in batch)), THROUGH_FEATURES).features
        for table, writer in zip(tables, writers, strict=True):
            writer.add(events_of(table, batch, keys))
    for writer in writers:
        writer.finish()
    return RebuiltCounters(folder)


def context_for_log(
    algorithm: Algorithm, package: PackageReader, log: Log, folder: Path, hyperparameters: Hyperparameters | None = None
) -> Context:
    """A package's verified context, with the live data of each request's time."""
    context = with_histories(
        verified(package_context(algorithm, package, hyperparameters=hyperparameters)), log, folder
    )
    return dataclasses.replace(context, counters=rebuild_counters(context, log, folder))
