"""The live data with which a package ranks a log: tables from their histories, and counters from its outcomes."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from rankstream.features.compiler.planner import compile_keys
from rankstream.features.graph.tables import LiveTable, LogTable
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.counters import CounterStore
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.features.runtime.row_cache import CachedTables
from rankstream.models.packages.reader import PackageReader
from rankstream.offline.data.log import ExampleReader, Log, Logged
from rankstream.offline.materialize.dated_tables import stage_history, staged_tables
from rankstream.offline.materialize.log_counting import LogCounting, events_of_chunk
from rankstream.offline.materialize.log_tables import RebuiltCounters
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.goldens.replay import verified
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.context import Context, package_context
from rankstream.ranking.pipeline.runner import THROUGH_FEATURES, run


def with_histories(context: Context, log: Log, folder: Path, *, packaged: bool = True) -> Context:
    """A copy that reads each live table as of each request, and with `packaged` any other whose file has dates."""
    scored_by = {name for evaluator in context.model_features.values() for name in evaluator.plan.tables}
    for table in context.tables_read:
        if isinstance(table, LiveTable) or (packaged and not isinstance(table, LogTable)):
            was_absent_in_training = table.name not in scored_by and not context.manifest.expects_rows(table.name)
            stage_history(table, log, folder, may_be_absent=was_absent_in_training)
    return dataclasses.replace(context, live=staged_tables(context.tables_read, folder))


def rebuild_counters(context: Context, log: Log, folder: Path) -> CounterStore | None:
    """The counters for ranking a log with a package. Their files go into `folder`. Training has a pass of its own."""
    if not (context.package and log.timed and (tables := context.algorithm.counter_tables)):
        return None
    plan, read = compile_keys(context.algorithm.graph, tables), ExampleReader(context.algorithm.graph)
    context = context.computing(Evaluator(plan, context.features.constants), tables=CachedTables(plan.packaged_columns))

    def compute_keys(batch: Sequence[Logged]) -> FeatureBatch:
        return run(Batch.of(context, (logged.example for logged in batch)), THROUGH_FEATURES).features

    counting = LogCounting(tables, log.of(context.algorithm.name), folder)
    for chunk in counting.chunks(None):
        counting.add(events_of_chunk(context.algorithm, tables, chunk, read, compute_keys))
    counting.finish()
    return RebuiltCounters(folder)


def context_for_log(
    algorithm: Algorithm, package: PackageReader, log: Log, folder: Path, hyperparameters: Hyperparameters | None = None
) -> Context:
    """A package's verified context, with the live data of each request's time."""
    context = with_histories(
        verified(package_context(algorithm, package, hyperparameters=hyperparameters)), log, folder
    )
    return dataclasses.replace(context, counters=rebuild_counters(context, log, folder))
