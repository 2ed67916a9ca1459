"""Stage 7: the models score each action, and their weighted sum is what it is ranked by."""

import numpy as np

from rankstream.features.columns.types import Floats
from rankstream.features.errors import FeatureError, brief
from rankstream.models.backends.scorer import Scorer
from rankstream.models.errors import PackageError
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.context import Context


def score(batch: Batch) -> None:
    """Set a score for each action row."""
    if not batch.context.terms:
        raise PackageError(f"package {batch.context.package_id} has nothing to rank by: set the hyperparameter `score`")
    first, *others = weighted_terms(batch).values()
    batch.scores = sum(others, first)


def weighted_terms(batch: Batch) -> dict[str, Floats]:
    """Each term's part of the scores, by the term's name."""
    context, features, stats = batch.context, batch.features, batch.stats
    if not features.frame.size:
        return {term.name: np.empty(0) for term in context.terms}
    parts = {}
    for name, weight, op in context.terms:
        if op:
            model = context.models[op.model]
            inputs = model.encoder.encode(features)
            stats.lap("features")
            values = model.score(features, op.class_name, inputs)
        elif not np.isfinite(values := features.by_action(f"<{name}>").floats()).all():
            action = features.action_id(int(np.isfinite(values).argmin()))
            raise FeatureError(f"{name!r} is part of the score, and is missing for an action, {brief(action)}")
        parts[name] = values if weight == 1 else values * weight
        stats.lap("score")
    names, counts = context.formula_features, []
    for name in names:
        counts.append(int(np.count_nonzero(features.by_action(name).missing())))
    for of_model, missing in features.frame.missing_counts:
        names, counts = names + of_model, counts + missing
    stats.values.append((context.algorithm.name, features.frame.size, names, counts))
    return parts


def sole_model(context: Context) -> Scorer | None:
    """The model whose prediction is the whole score, if there is one."""
    (_, weight, op), *others = context.terms
    return context.models[op.model] if op and weight == 1 and not others else None
