"""The ranker for callers in this process."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rankstream.features.errors import RankstreamError, suggest
from rankstream.features.graph.tables import LiveTable
from rankstream.models.packages.package import Package
from rankstream.models.packages.reader import PackageReader
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.goldens.replay import verified
from rankstream.ranking.pipeline.context import Context, package_context
from rankstream.ranking.ranker import ContextRanker

_Path = str | os.PathLike[str]


class Ranker(ContextRanker):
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
        context = verified(package_context(code, self.parameters))
        if redis:
            context = _on_redis(context, redis, prefix)
        elif data or tables:
            self._scratch = TemporaryDirectory(prefix="rankstream-")
            context = _on_files(context, Path(data) if data else None, tables or {}, Path(self._scratch.name))
        _check_sources(context)
        super().__init__(context)


def _on_redis(context: Context, url: str, prefix: str | None) -> Context:
    from rankstream.stream.settings import Settings
    from rankstream.stream.stores.stores import Stores

    if not (stores := Stores(Settings.resolve(redis=url, prefix=prefix))).cache:
        return context
    return replace(context, counters=stores.counters, live=stores.live_tables(context.algorithm))


def _on_files(context: Context, data: Path | None, files: Mapping[str, _Path], folder: Path) -> Context:
    from rankstream.offline.data.log import Log, example_files
    from rankstream.offline.data.table_history import write_history
    from rankstream.offline.materialize.dated_tables import history_file, staged_tables
    from rankstream.offline.materialize.log_sources import rebuild_counters

    declared = [table.name for table in context.algorithm.live_tables]
    for name in files.keys() - declared:
        raise RankstreamError(f"{context.algorithm} has no live table {name!r}; {suggest(name, declared)}")
    for table in context.tables_read:
        if isinstance(table, LiveTable) and (data or table.name in files):
            file = Path(files[table.name]) if table.name in files else None
            write_history(table, data or folder, history_file(folder, table), file)
    context = replace(context, live=staged_tables(context.tables_read, folder))
    has_log = data is not None and context.reads_counters and example_files(data)
    return replace(context, counters=rebuild_counters(context, Log(data), folder)) if data and has_log else context


def _check_sources(context: Context) -> None:
    for table in context.tables_read:
        if isinstance(table, LiveTable) and not (context.live and table.name in context.live.names):
            raise RankstreamError(
                f"{context.algorithm} reads the live table {table.name!r}; give it the workers' Redis, a data "
                "directory or the table's file: --redis, --data or --table, or in Python redis=, data= or tables="
            )
    for table in () if context.counters else context.counters_read:
        raise RankstreamError(
            f"{context.algorithm} reads the counter {table.name!r}; give it the workers' Redis, or a data directory "
            "whose examples have timestamps: --redis or --data, or in Python redis= or data="
        )
