"""Live counters for a log that did not record them, rebuilt from its outcomes as of each request."""

from pathlib import Path

from rankstream.features.columns.frame import Constants
from rankstream.features.compiler.planner import compile_keys
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.features.runtime.row_cache import CachedLookups, RowCache
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.packages.manifest import blob_member
from rankstream.models.packages.reader import PackageReader
from rankstream.models.scoring import ReadCounters
from rankstream.offline.data.log import ExampleReader, Log
from rankstream.offline.materialize.log_events import events_of
from rankstream.offline.materialize.log_tables import HistoryWriter, RebuiltCounters


def rebuild_counters(
    algorithm: Algorithm, package: PackageReader | None, log: Log, folder: Path
) -> ReadCounters | None:
    """For ranking the log's requests with a package. Its files go into `folder`. Training has a pass of its own."""
    if not (package and log.timed and (tables := algorithm.counter_tables)):
        return None
    manifest, plan = package.manifest, compile_keys(algorithm.graph, tables)
    constants = Constants(
        manifest.hyperparameters.values, lambda name: package.read(blob_member(name)), revision=manifest.revision
    )
    lookups = CachedLookups(package, plan.columns, {name: name for name in plan.tables}, RowCache())
    evaluator, read = Evaluator(plan, constants), ExampleReader(algorithm.graph)
    writers = [HistoryWriter(table, folder) for table in tables]
    for chunk in log.chunks():
        batch = list(map(read, chunk))
        keys = evaluator.evaluate([logged.example for logged in batch], lookups)
        for table, writer in zip(tables, writers, strict=True):
            writer.add(events_of(table, batch, keys))
    for writer in writers:
        writer.finish()
    return RebuiltCounters(folder).read
