"""Stage 8: the models score each action, and their weighted sum is what it is ranked by."""

import numpy as np

from rankstream.features.columns.types import Floats
from rankstream.features.compiler.outputs import ScoreTerm
from rankstream.features.errors import FeatureError, brief
from rankstream.features.graph.sources import ModelScore
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.models.backends.scorer import Scorer
from rankstream.models.errors import PackageError
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import BoundProgram


def score(batch: Batch) -> None:
    """Set a score for each action row."""
    if not batch.program.terms:
        raise PackageError(
            f"package {batch.bound.parameters.package_id} has nothing to rank by: set the hyperparameter `score`"
        )
    first, *others = weighted_terms(batch).values()
    batch.scores = sum(others, first)


def weighted_terms(batch: Batch) -> dict[str, Floats]:
    """Each term's part of the scores, by the term's name."""
    if not batch.features.frame.size:
        return {term.name: np.empty(0) for term in batch.program.terms}
    parts = {}
    for term in batch.program.terms:
        values = _model_scores(batch, term.model) if term.model else _formula_values(batch.features, term.name)
        parts[term.name] = values if term.weight == 1 else values * term.weight
        batch.stats.lap("score")
    _count_missing(batch)
    return parts


def sole_model(bound: BoundProgram) -> Scorer | None:
    """The model whose prediction is the whole score, if there is one."""
    first, *others = bound.program.terms
    return bound.parameters.models[first.model.model] if first.model and first.weight == 1 and not others else None


def _model_scores(batch: Batch, op: ModelScore) -> Floats:
    model = batch.bound.parameters.models[op.model]
    inputs = model.encoder.encode(batch.features)
    batch.stats.lap("features")
    return model.score(batch.features, op.class_name, inputs)


def _formula_values(features: FeatureBatch, name: str) -> Floats:
    values = features.by_action(ScoreTerm(name)).floats()
    is_finite = np.isfinite(values)
    if not is_finite.all():
        action = features.action_id(int(is_finite.argmin()))
        raise FeatureError(f"{name!r} is part of the score, and is missing for an action, {brief(action)}")
    return values


def _count_missing(batch: Batch) -> None:
    """Add to the statistics for how many actions each feature of the score was missing."""
    features, names = batch.features, batch.program.formula_features
    counts = [int(np.count_nonzero(features.by_action(name).missing())) for name in names]
    for of_model, missing in features.frame.missing_counts:
        names, counts = names + of_model, counts + missing
    batch.stats.values.append((batch.program.algorithm.name, features.frame.size, names, counts))
