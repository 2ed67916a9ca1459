"""The feature graph, its batch evaluator and the built-in transformations. No I/O happens here."""

from rankstream.features.datatypes import Embedding, Floats
from rankstream.features.graph import FeatureGraph
from rankstream.features.matching import match_count, match_share
from rankstream.features.nodes import Node
from rankstream.features.numeric import (
    cosine_similarity,
    length,
    maximum,
    mean,
    minimum,
    normalised_in_request,
    rank_in_request,
    ratio,
    smoothed_rate,
    total,
)
from rankstream.features.tables import Count, Sum
from rankstream.features.text import tokens
from rankstream.features.times import age_days, day_of_week, time_of_day

__all__ = [
    "Count",
    "Embedding",
    "FeatureGraph",
    "Floats",
    "Node",
    "Sum",
    "age_days",
    "cosine_similarity",
    "day_of_week",
    "length",
    "match_count",
    "match_share",
    "maximum",
    "mean",
    "minimum",
    "normalised_in_request",
    "rank_in_request",
    "ratio",
    "smoothed_rate",
    "time_of_day",
    "tokens",
    "total",
]
