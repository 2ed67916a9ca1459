"""Stage 7: each feature is computed as one column over the batch."""

from rankstream.ranking.pipeline.batch import Batch


def compute_features(batch: Batch) -> None:
    """Compute the features, and the values that the score and the rules read."""
    batch.bound.evaluator.compute(batch.features)
