"""What actions are ranked by: a weighted sum of terms. A term is a model, `MODEL:CLASS`, or a value of the graph."""

from collections.abc import Collection, Mapping

from rankstream.features.columns.types import Floats
from rankstream.features.errors import GraphError, suggest
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.features.graph.nodes import Expression, Node, apply, expression_of
from rankstream.features.graph.sources import ModelScore
from rankstream.features.transforms.arithmetic import Elementwise
from rankstream.ranking.algorithms.hyperparameters import MAIN_MODEL, Hyperparameters


def blend_of(hyperparameters: Hyperparameters, models: Collection[str], needed_by: object = None) -> dict[str, float]:
    """The weight of each term. By default the model `main`, or the only model, has it all."""
    score = hyperparameters.score
    if score:
        return {score: 1.0} if isinstance(score, str) else score
    if MAIN_MODEL in models or len(models) == 1:
        return {MAIN_MODEL if MAIN_MODEL in models else next(iter(models)): 1.0}
    if needed_by:
        raise GraphError(
            f"{needed_by} has the models {', '.join(models) or '(none)'}; say with `score` what it ranks by"
        )
    return {}


def model_term(name: str, models: Collection[str]) -> ModelScore | None:
    """The op for a term that names a model, or `None` for one that names a value."""
    model, _, class_name = name.partition(":")
    return ModelScore(model, class_name or None) if model in models else None


def score_expression(graph: FeatureGraph, name: str, models: Collection[str]) -> Expression:
    """The expression of one term."""
    op = model_term(name, models)
    if op:
        return Expression(op, where="the score")
    known = [*models, *graph.aliases, *(definition.name for definition in graph.definitions)]
    if name not in known:
        raise GraphError(f"the score names {name!r}, which is no model or value; {suggest(name, known)}")
    return graph.aliases.get(name) or Expression(name, where="the score")


def blend_expression(graph: FeatureGraph, weights: Mapping[str, float], models: Collection[str]) -> Expression:
    """The expression of the weighted sum of some terms."""
    pairs = (part for name, weight in weights.items() for part in (Node(score_expression(graph, name, models)), weight))
    return expression_of(apply(Elementwise("the score", _weighted_sum), *pairs))


def _weighted_sum(*arrays: Floats) -> None:
    *pairs, result = arrays
    result[:] = sum(values * weight for values, weight in zip(pairs[::2], pairs[1::2], strict=True))
