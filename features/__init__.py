"""The feature graph, its batch evaluator and the built-in transformations. No I/O happens here.

The built-ins' examples use this graph, and this function, which gives a node's value for each of two actions.

>>> from rankstream import Action, Struct
>>> from rankstream.testing import feature_values
>>> class Visit(Struct, frozen=True):
...     seen: tuple[str, ...] = ()
>>> graph = FeatureGraph(shared=Visit, action=Action)
>>> films = graph.table("films", title=str, genre=str, price=float, vector=Embedding(2))
>>> film, seen = films[graph.action.id], films[graph.shared.seen]
>>> rows = {
...     "a": {"title": "Big Sleep", "genre": "noir", "price": 2.0, "vector": [1, 0]},
...     "b": {"title": "Up", "genre": "comedy", "price": 6.0, "vector": [0, 2]},
... }
>>> request = {"timestamp": 48_600_000,
...            "shared": {"seen": ["a", "a", "b", "b"]}, "actions": [{"id": "a"}, {"id": "b"}]}
>>> def values(node):
...     graph.value(name := f"value_{len(graph.definitions)}", node)
...     return feature_values(graph, name, request, tables={"films": rows})
>>> values(film.price * 2)
[4.0, 12.0]
"""

from rankstream.features.columns.types import Embedding, Floats
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.features.graph.nodes import Node
from rankstream.features.graph.tables import Count, Sum
from rankstream.features.transforms.aggregates import (
    length,
    maximum,
    mean,
    minimum,
    normalised_in_request,
    rank_in_request,
    total,
)
from rankstream.features.transforms.arithmetic import ratio, smoothed_rate
from rankstream.features.transforms.histories import latest
from rankstream.features.transforms.matches import match_count, match_share
from rankstream.features.transforms.search import bm25, fuzzy_match, phrase_match, prefix_match
from rankstream.features.transforms.terms import query_key, terms
from rankstream.features.transforms.text import tokens
from rankstream.features.transforms.times import age_days, day_of_week, time_of_day
from rankstream.features.transforms.vectors import concatenate, cosine_similarity, l2_normalised, similarity_to_history

__all__ = [
    "Count",
    "Embedding",
    "FeatureGraph",
    "Floats",
    "Node",
    "Sum",
    "age_days",
    "bm25",
    "concatenate",
    "cosine_similarity",
    "day_of_week",
    "fuzzy_match",
    "l2_normalised",
    "latest",
    "length",
    "match_count",
    "match_share",
    "maximum",
    "mean",
    "minimum",
    "normalised_in_request",
    "phrase_match",
    "prefix_match",
    "query_key",
    "rank_in_request",
    "ratio",
    "similarity_to_history",
    "smoothed_rate",
    "terms",
    "time_of_day",
    "tokens",
    "total",
]
