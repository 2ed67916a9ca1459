"""The profile of an algorithm's features on logged requests, in batches as a worker would have them."""

from collections.abc import Sequence
from itertools import islice
from typing import TypeVar

from rankstream.features.runtime.profiler import NodeCost, profile
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Log
from rankstream.offline.data.logged import ExampleReader, Logged
from rankstream.offline.materialize.materializer import Materializer
from rankstream.ranking.messages.requests import AnyRequest
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import BoundProgram

T = TypeVar("T")

_BATCH = 32


def profile_as_trained(materializer: Materializer, count: int) -> list[NodeCost]:
    """The cost of each node, with the data directory's tables."""
    evaluator = materializer.evaluator()
    batches = _batches(_first(materializer.log, evaluator.read, count))
    inputs = [(batch.requests, batch.reader) for batch in map(evaluator.batch_of, batches)]
    return profile(materializer.algorithm.graph, evaluator.bound.evaluator, inputs)


def profile_as_served(bound: BoundProgram, requests: Sequence[AnyRequest]) -> list[NodeCost]:
    """The cost of each node, with the package's tables."""
    batches = [Batch.of(bound, some) for some in _batches(requests)]
    return profile(bound.algorithm.graph, bound.evaluator, [(batch.requests, batch.reader) for batch in batches])


def first_requests(bound: BoundProgram, log: Log, count: int) -> list[AnyRequest]:
    """The first requests of a log, decoded."""
    return [logged.example for logged in _first(log, ExampleReader(bound.algorithm.graph), count)]


def _first(log: Log, read: ExampleReader, count: int) -> list[Logged]:
    examples = list(map(read, islice(log.entries(), count)))
    if not examples:
        raise DataError(f"{log.path} has no request")
    return examples


def _batches(items: Sequence[T]) -> list[Sequence[T]]:
    return [items[start : start + _BATCH] for start in range(0, len(items), _BATCH)]
