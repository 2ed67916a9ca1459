"""The algorithm of the released files beside it. It uses only what release 0.1.0 documents."""

from rankstream import Action, Algorithm, CatBoost, Count, FeatureGraph, Struct
from rankstream.features import length, match_count, tokens
from rankstream.ranking.slate.rules import Filter


class Visit(Struct, frozen=True):
    user: str | None = None


class Sku(Action, frozen=True):
    relevance: float | None = None
    banned: bool = False


graph = FeatureGraph(shared=Visit, action=Sku)
item = graph.table("items", brand=str, price=float, title=str)[graph.action.id]
# The keys in the dump expire with the window, so it is a century.
clicks = graph.counter("clicks", window="5200w", n=Count("click"))[graph.action.id]
latest = graph.recent("latest", key="user", event="click", window="5200w")[graph.shared.user]["actions"]

graph.numerical("relevance", graph.action.relevance)
graph.numerical("price", item["price"])
graph.categorical("brand", item["brand"])
graph.numerical("words", length(tokens(item["title"])))
graph.numerical("clicks", clicks["n"])
graph.numerical("clicked_lately", match_count(graph.action.id, latest))

algorithm = Algorithm(
    "released",
    version="1",
    features=graph,
    model=CatBoost("RMSE", iterations=10, learning_rate=0.3),
    policies=[Filter(drop="action.banned")],
)
