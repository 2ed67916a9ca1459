"""A small algorithm with live counters."""

from rankstream import Action, Algorithm, CatBoost, Count, FeatureGraph, Struct
from rankstream.features import match_count, smoothed_rate


class Visit(Struct, frozen=True):
    user: str | None = None


graph = FeatureGraph(shared=Visit, action=Action)
item = graph.table("items", brand=str, price=float)[graph.action.id]
activity = graph.counter("activity", window="60s", shown=Count(), clicks=Count("click"))[graph.action.id]
taste = graph.counter("taste", key={"user": graph.shared.user, "brand": item["brand"]}, window="1h", n=Count("click"))
latest = graph.recent("latest", key="user", event="click", size=3)[graph.shared.user]["actions"]

graph.numerical("clicks", activity["clicks"])
graph.numerical("rate", smoothed_rate(activity["clicks"], activity["shown"], prior=0.2, weight=5))
graph.numerical("brand_clicks", taste[graph.shared.user, item["brand"]]["n"])
graph.numerical("clicked_lately", match_count(graph.action.id, latest))


@graph.categorical(latest)
def last_click(actions):
    return actions[-1] if actions else None


algorithm = Algorithm("live", version="1", features=graph, model=CatBoost("RMSE", iterations=30, learning_rate=0.3))
