"""The algorithm of the files of release 0.2.0. Its windows are a century, so that they never close."""

from rankstream import Action, Algorithm, CatBoost, Count, FeatureGraph, Struct
from rankstream.features import match_count


class Visit(Struct, frozen=True):
    user: str | None = None


graph = FeatureGraph(shared=Visit, action=Action)
offer = graph.table("offers", live=True, brand=str, price=float)[graph.action.id]
seen = graph.counter("seen", window="5200w", shown=Count(from_responses=True), clicks=Count("click"))[graph.action.id]
by_brand = (graph.shared.user, offer.brand)
taste = graph.counter("taste", key=by_brand, window="5200w", clicks=Count("click"))[by_brand]
latest = graph.recent("latest", key="user", event="click", window="5200w")[graph.shared.user].actions

graph.numerical("price", offer.price)
graph.numerical("shown", seen.shown)
graph.numerical("clicks", seen.clicks)
graph.numerical("brand_clicks", taste.clicks)
graph.numerical("clicked_lately", match_count(graph.action.id, latest))

algorithm = Algorithm("live", version="1", features=graph, model=CatBoost("RMSE", iterations=10))
