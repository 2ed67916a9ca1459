"""The ranker for callers in this process."""

import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from rankstream.features.errors import RankstreamError, suggest
from rankstream.features.graph.tables import LiveTable
from rankstream.features.runtime.sources import Sources
from rankstream.models.packages.package import Package
from rankstream.models.packages.reader import PackageReader
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.goldens.replay import verified
from rankstream.ranking.pipeline.binding import BoundProgram, load_package, rebind
from rankstream.ranking.pipeline.program import Program
from rankstream.ranking.ranker import ProgramRanker

_Path = str | os.PathLike[str]


class Ranker(ProgramRanker):
    """A ranker that runs in this process, from a package's file, with no Kafka. Use one for each thread.

    It raises `PackageError` if the code does not compute what the package was trained on.

    >>> from rankstream import Ranker
    >>> ranker = Ranker("algorithm.py", "shop.zip")
    >>> response = ranker.rank({"id": 1, "actions": [{"id": "a", "relevance": 0.1}, {"id": "b", "relevance": 0.9}]})
    >>> response.status, [entry.id for entry in response.ranking]
    ('ok', ['b', 'a'])

    Live tables and counters come from the `redis` URL that workers keep current, under their `prefix`. Or they come
    from files, as of each request's time: from a `data` directory, and from the file that `tables` names for a table.
    """

    def __init__(
        self,
        algorithm: Algorithm | _Path,
        parameters: PackageReader | _Path,
        *,
        redis: str | None = None,
        prefix: str | None = None,
        data: _Path | None = None,
        tables: Mapping[str, _Path] | None = None,
    ) -> None:
        if redis and (data or tables):
            raise RankstreamError("live data comes from Redis or from files, and not from both")
        self.parameters = parameters if isinstance(parameters, PackageReader) else Package(parameters)
        code = algorithm if isinstance(algorithm, Algorithm) else load_algorithm(algorithm)
        bound = verified(load_package(code, self.parameters))
        live: Sources = {}
        if redis:
            live = _from_redis(code, redis, prefix)
        elif data or tables:
            self._scratch = TemporaryDirectory(prefix="rankstream-")
            live = _from_files(bound, Path(data) if data else None, tables or {}, Path(self._scratch.name))
        _check_sources(bound.program, live)
        super().__init__(rebind(bound, live) if live else bound)


def _from_redis(algorithm: Algorithm, url: str, prefix: str | None) -> Sources:
    from rankstream.stream.live.sources import redis_sources
    from rankstream.stream.settings import Settings
    from rankstream.stream.stores.stores import Stores

    stores = Stores(Settings.resolve(redis=url, prefix=prefix))
    return redis_sources(stores, algorithm) if stores.cache else {}


def _from_files(bound: BoundProgram, data: Path | None, files: Mapping[str, _Path], folder: Path) -> Sources:
    from rankstream.offline.data.log import Log, example_files
    from rankstream.offline.data.table_history import write_history
    from rankstream.offline.materialize.dated_tables import history_file, staged_tables
    from rankstream.offline.materialize.log_sources import rebuild_counters

    declared = [table.name for table in bound.algorithm.live_tables]
    for name in files.keys() - declared:
        raise RankstreamError(f"{bound.algorithm} has no live table {name!r}; {suggest(name, declared)}")
    for table in bound.program.tables_read:
        if isinstance(table, LiveTable) and (data or table.name in files):
            file = Path(files[table.name]) if table.name in files else None
            write_history(table, data or folder, history_file(folder, table), file)
    sources = staged_tables(bound.program.tables_read, folder).as_sources()
    if data and bound.algorithm.counter_tables and example_files(data):
        sources |= rebuild_counters(rebind(bound, sources), Log(data), folder)
    return sources


def _check_sources(program: Program, live: Sources) -> None:
    for table in program.tables_read:
        if isinstance(table, LiveTable) and table.name not in live:
            raise RankstreamError(
                f"{program.algorithm} reads the live table {table.name!r}; give it the workers' Redis, a data "
                "directory or the table's file: --redis, --data or --table, or in Python redis=, data= or tables="
            )
    for table in program.counters_read:
        if table.name not in live:
            raise RankstreamError(
                f"{program.algorithm} reads the counter {table.name!r}; give it the workers' Redis, or a data "
                "directory whose examples have timestamps: --redis or --data, or in Python redis= or data="
            )
