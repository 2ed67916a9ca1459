"""Ranks news articles by a blend of two models on the embeddings of their url, title and content."""

from collections.abc import Sequence

from rankstream import Action, Algorithm, Embedding, FeatureGraph, Model, Outcome
from rankstream.features import concatenate, l2_normalised

PARTS = ("url_embedding", "title_embedding", "content_embedding")

graph = FeatureGraph(action=Action)
article = graph.table("articles", dict.fromkeys(PARTS, Embedding(384)))[graph.action.id]
graph.embedding("vector", l2_normalised(concatenate(*(article[part] for part in PARTS))))


def clicked(outcomes: Sequence[Outcome]) -> bool:
    return any(outcome.event == "click" for outcome in outcomes)


def favoured(outcomes: Sequence[Outcome]) -> bool:
    return any(outcome.event == "favour" for outcome in outcomes)


algorithm = Algorithm(
    "articles",
    version="1",
    features=graph,
    models={
        "clicked": Model(reward=clicked),
        "favoured": Model(reward=favoured, rows=lambda outcomes: clicked(outcomes) or favoured(outcomes)),
    },
    score={"clicked": 0.6, "favoured": 0.4},
)
