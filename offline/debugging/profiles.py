"""The profile of an algorithm's features on logged requests, in batches as a worker would have them."""

from collections.abc import Sequence
from itertools import islice
from typing import TypeVar

from rankstream.features.columns.frame import Request
from rankstream.features.runtime.profiler import NodeCost, profile
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import ExampleReader, Log, Logged
from rankstream.offline.materialize.materializer import Materializer
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.context import Context

T = TypeVar("T")

_BATCH = 32


def profile_as_trained(materializer: Materializer, count: int) -> list[NodeCost]:
    """The cost of each node, with the data directory's tables."""
    evaluator = materializer.evaluator()
    batches = _batches(_first(materializer.log, evaluator.read, count))
    inputs = [([logged.example for logged in batch], evaluator.batch_of(batch).lookups) for batch in batches]
    return profile(materializer.algorithm.graph, evaluator.context.features, inputs)


def profile_as_served(context: Context, requests: Sequence[Request]) -> list[NodeCost]:
    """The cost of each node, with the package's tables."""
    batches = [(batch, Batch.of(context, batch).lookups) for batch in _batches(requests)]
    return profile(context.algorithm.graph, context.features, batches)


def first_requests(context: Context, log: Log, count: int) -> list[Request]:
    """The first requests of a log, decoded."""
    return [logged.example for logged in _first(log, ExampleReader(context.algorithm.graph), count)]


def _first(log: Log, read: ExampleReader, count: int) -> list[Logged]:
    examples = list(map(read, islice(log.entries(), count)))
    if not examples:
        raise DataError(f"{log.path} has no request")
    return examples


def _batches(items: Sequence[T]) -> list[Sequence[T]]:
    return [items[start : start + _BATCH] for start in range(0, len(items), _BATCH)]
