"""Stage 6: the rows that the features read come from the cache, and from the stores where it lacks them."""

from rankstream.ranking.pipeline.batch import Batch


def fetch(batch: Batch) -> None:
    """Start the batch's features, and look up their tables and counters."""
    evaluator = batch.bound.evaluator
    batch.features = evaluator.start(batch.requests, batch.positions, batch.known)
    evaluator.fetch(batch.features, batch.reader)
