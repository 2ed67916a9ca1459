"""The live data with which a package ranks a log: tables from their histories, and counters from its outcomes."""

from collections.abc import Sequence
from pathlib import Path

from rankstream.features.compiler.planner import key_outputs
from rankstream.features.graph.tables import LiveTable, LogTable
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.sources import TableSource, from_source
from rankstream.models.packages.reader import PackagedTables, PackageReader
from rankstream.offline.data.log import Log
from rankstream.offline.data.logged import ExampleReader, Logged
from rankstream.offline.materialize.dated_tables import DatedTables, stage_history, staged_tables
from rankstream.offline.materialize.log_counting import LogCounting, events_of_chunk
from rankstream.offline.materialize.log_tables import RebuiltCounters
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.goldens.replay import verified
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import BoundProgram, bind, load_package, rebind
from rankstream.ranking.pipeline.program import compile_features
from rankstream.ranking.pipeline.runner import THROUGH_FEATURES, run


def with_histories(bound: BoundProgram, log: Log, folder: Path, *, packaged: bool = True) -> BoundProgram:
    """The same program, bound to what `stage_histories` gives."""
    return rebind(bound, stage_histories(bound, log, folder, packaged=packaged).as_sources())


def rebuild_counters(bound: BoundProgram, log: Log, folder: Path) -> dict[str, TableSource]:
    """The counters' sources for ranking a log with a package, if it has times. Their files go into `folder`."""
    algorithm, tables = bound.algorithm, bound.algorithm.counter_tables
    if not (bound.parameters.package and log.timed and tables):
        return {}
    program = compile_features(algorithm, bound.program.settings, (), key_outputs(tables))
    packaged = PackagedTables(bound.parameters.package, program.packaged_columns).as_sources()
    live = {name: source for name, source in bound.sources.items() if not isinstance(source, PackagedTables)}
    keys, read = bind(program, packaged | live, bound.parameters), ExampleReader(algorithm.graph)

    def compute_keys(batch: Sequence[Logged]) -> FeatureBatch:
        return run(Batch.of(keys, (logged.example for logged in batch)), THROUGH_FEATURES).features

    counting = LogCounting(tables, log.of(algorithm.name), folder)
    for chunk in counting.chunks(None):
        counting.add(events_of_chunk(algorithm, tables, chunk, read, compute_keys))
    counting.finish()
    return from_source(RebuiltCounters(folder), tables)


def load_for_log(
    algorithm: Algorithm, package: PackageReader, log: Log, folder: Path, hyperparameters: Hyperparameters | None = None
) -> BoundProgram:
    """A package's verified program, with the live data of each request's time."""
    bound = verified(load_package(algorithm, package, hyperparameters=hyperparameters))
    bound = with_histories(bound, log, folder)
    return rebind(bound, rebuild_counters(bound, log, folder))


def stage_histories(bound: BoundProgram, log: Log, folder: Path, *, packaged: bool = True) -> DatedTables:
    """Each live table as of each request, and with `packaged` any other whose file has dates."""
    program, package = bound.program, bound.parameters.package
    scored_by = {name for plan in program.model_plans.values() for name in plan.tables}
    for table in program.tables_read:
        if isinstance(table, LiveTable) or (packaged and not isinstance(table, LogTable)):
            had_rows = package is not None and package.manifest.expects_rows(table.name)
            stage_history(table, log, folder, may_be_absent=table.name not in scored_by and not had_rows)
    return staged_tables(program.tables_read, folder)
