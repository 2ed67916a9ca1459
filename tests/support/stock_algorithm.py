"""A small algorithm with live tables, and counters whose keys come from the request."""

from rankstream import Action, Algorithm, CatBoost, Count, FeatureGraph, Struct
from rankstream.features import mean
from rankstream.ranking.slate.rules import Filter


class Visit(Struct, frozen=True):
    user: str | None = None
    seen: tuple[str, ...] = ()


graph = FeatureGraph(shared=Visit, action=Action)
stock = graph.table("stock", live=True, units=int, price=float, brand=str)
item, profile = stock[graph.action.id], graph.table("profiles", live=True, age=float)[graph.shared.user]
hour = graph.counter("hour", window="1h", shown=Count(from_responses=True), clicks=Count("click"))[graph.action.id]
by_brand = (graph.shared.user, item.brand)
taste = graph.counter("taste", key=by_brand, window="30d", clicks=Count("click"))[by_brand]

graph.numerical("price", item.price)
graph.numerical("usual_price", mean(stock[graph.shared.seen].price))
graph.numerical("first_price", stock["i0"].price)
graph.numerical("age", profile.age)
graph.numerical("shown", hour.shown)
graph.numerical("clicks", hour.clicks)
graph.numerical("brand_clicks", taste.clicks)


@graph.numerical(item.price)
def doubled(price):
    return price and 2 * price


algorithm = Algorithm(
    "stock", version="1", features=graph, model=CatBoost("RMSE", iterations=10), policies=[Filter(drop=item.units == 0)]
)
