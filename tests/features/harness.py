from itertools import pairwise

from rankstream import Action, FeatureGraph, Struct
from rankstream.features.columns.frame import Constants
from rankstream.features.compiler.planner import check_graph, compile_plan
from rankstream.features.runtime.cached_tables import LiteralTables
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.features.runtime.row_cache import RowCache
from rankstream.features.runtime.sources import StoreAccess, TableReader
from rankstream.features.runtime.stats import BatchStats
from rankstream.ranking.formats.request_decoder import RequestDecoder
from rankstream.ranking.messages.requests import Request, with_columns


class Visit(Struct, frozen=True):
    region: str | None = None
    budget: float | None = None
    clicked: tuple[str | None, ...] | None = ()
    query: str | None = None


class Sku(Action, frozen=True):
    brand: str | None = None
    relevance: float | None = None
    tags: tuple[str, ...] | None = None


def new_graph():
    return FeatureGraph(shared=Visit, action=Sku)


def request(*actions, id="r", timestamp=None, **shared):
    listed = [action if isinstance(action, dict) else {"id": action} for action in actions]
    return {"id": id, "timestamp": timestamp, "shared": shared, "actions": listed}


class RecordingTables(LiteralTables):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.fetches = []

    def fetch(self, wanted, deadline=None):
        self.fetches.append({name: set(keys) for name, keys in wanted.items()})
        return super().fetch(wanted)


class Engine:
    """Evaluates a graph over tables that are dicts, and records each round trip to them."""

    def __init__(self, graph, outputs=None, *, tables=None, blobs=None, values=None, cache_mb=64, **options):
        check_graph(graph)
        self.plan = compile_plan(graph, outputs or [definition.name for definition in graph.definitions], **options)
        self.tables, self.cache = tables or {}, RowCache(cache_mb)
        self._evaluator = Evaluator(self.plan, Constants(values or {}, (blobs or {}).__getitem__))
        source = RecordingTables(self.plan.columns, self.tables, self.cache)
        self._sources, self.fetches = source.as_sources(), source.fetches
        self._decoder = RequestDecoder(Request, graph)

    def batch(self, *requests):
        decoded = [with_columns(self._decoder.convert(request)) for request in requests]
        return self._evaluator.evaluate(decoded, TableReader(self._sources, decoded, StoreAccess(BatchStats())))

    def each(self, *requests):
        """For each request, each output's value for each action."""
        batch = self.batch(*requests)
        values = {name: list(batch.values(name)) for name in batch.names}
        return [{name: values[name][start:end] for name in values} for start, end in pairwise(batch.frame.bounds)]

    def one(self, request):
        return self.each(request)[0]


def values_of(graph, node, request, **options):
    graph.value("result", node)
    return Engine(graph, ["result"], **options).one(request)["result"]
