"""The sources from which a process reads an algorithm's live data in Redis."""

from collections import defaultdict

from rankstream.features.candidates.nearest import VectorSearch
from rankstream.features.compiler.planner import check_graph
from rankstream.features.runtime.row_cache import RowCache
from rankstream.features.runtime.sources import TableSource, from_source
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.stream.live.counter_reader import RedisCounters
from rankstream.stream.live.table_reader import RedisLiveTables
from rankstream.stream.stores.stores import Stores


def redis_sources(stores: Stores, algorithm: Algorithm, cache: RowCache | None = None) -> dict[str, TableSource]:
    """The sources of an algorithm's live tables and counters, for one thread. It raises if they need a Redis."""
    sources: dict[str, TableSource] = {}
    if algorithm.live_tables:
        store = stores.redis_for(algorithm.live_tables[0])
        sources |= RedisLiveTables(store, algorithm.live_tables, cache, _searched_columns(algorithm)).as_sources()
    if algorithm.counter_tables:
        store = stores.redis_for(algorithm.counter_tables[0])
        sources |= from_source(RedisCounters(store), algorithm.counter_tables)
    return sources


def _searched_columns(algorithm: Algorithm) -> dict[str, set[str]]:
    columns = defaultdict(set)
    for step in check_graph(algorithm.graph).steps:
        if isinstance(step.op, VectorSearch):
            columns[step.op.table_name].add(step.op.column)
    return columns
