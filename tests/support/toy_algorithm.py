"""A small algorithm, which a request can make fail through `shared.trouble`."""

import os
import time

from rankstream import Action, Algorithm, CatBoost, FeatureGraph, Struct
from rankstream.features import match_count


class Visit(Struct, frozen=True):
    region: str | None = None
    clicked: tuple[str, ...] = ()
    trouble: str | None = None
    email: str | None = None


class Sku(Action, frozen=True):
    relevance: float | None = None


graph = FeatureGraph(shared=Visit, action=Sku)
items = graph.table("items", brand=str, price=float)
item = items[graph.action.id]

graph.numerical("relevance", graph.action.relevance)
graph.numerical("price", item["price"])
graph.categorical("brand", item["brand"])
graph.categorical("region", graph.shared.region)
graph.numerical("brand_clicks", match_count(item["brand"], items[graph.shared.clicked]["brand"]))


@graph.numerical(item["price"])
def half_price(price):
    return None if price is None else price / 2


@graph.numerical(graph.shared.trouble)
def fragile(trouble):
    if trouble == "divide":
        return 1 / 0
    if trouble == "crash":
        os.abort()
    if trouble == "spin":
        sum(range(10**18))  # It never lets go of the GIL.
    if trouble and os.path.exists(trouble):
        open(f"{trouble}.reached", "w").close()
    while trouble and (trouble == "hang" or os.path.exists(trouble)):
        time.sleep(0.01)
    return 1


algorithm = Algorithm("toy", version="1", features=graph, model=CatBoost("RMSE", iterations=30, learning_rate=0.3))
