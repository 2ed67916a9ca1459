"""Profiles an algorithm's features on logged requests, in batches as a worker would have them."""

from collections.abc import Sequence
from itertools import islice

from rankstream.features.frame import Request
from rankstream.features.profiling import NodeCost, profile
from rankstream.models.ranker import Ranker
from rankstream.offline.compute.passes import Passes
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import ExampleReader, Log, Logged

_BATCH = 32


def profile_as_trained(passes: Passes, count: int) -> list[NodeCost]:
    """With the data directory's tables."""
    computer = passes.computer()
    batches = [(_requests(batch), computer.lookups(batch)) for batch in _batches(passes.log, computer.read, count)]
    return profile(passes.algorithm.graph, computer.plan, computer.constants, batches)


def profile_as_served(ranker: Ranker, log: Log, count: int) -> list[NodeCost]:
    """With the package's tables."""
    graph, scoring = ranker.algorithm.graph, ranker.scoring
    batches = [(_requests(batch), scoring.lookups) for batch in _batches(log, ExampleReader(graph), count)]
    return profile(graph, scoring.ranking_plan, scoring.constants, batches)


def _batches(log: Log, read: ExampleReader, count: int) -> list[list[Logged]]:
    examples = list(map(read, islice(log.entries(), count)))
    if not examples:
        raise DataError(f"{log.path} has no request")
    return [examples[start : start + _BATCH] for start in range(0, len(examples), _BATCH)]


def _requests(batch: Sequence[Logged]) -> list[Request]:
    return [logged.example for logged in batch]
