"""The shop with live prices and stock. `rankstream table load offers DIR/tables/offers.parquet` sends their rows."""

from rankstream import Algorithm, CatBoost, FeatureGraph
from rankstream.demo.shop.algorithm import ATTRIBUTES, BEHAVIOURS, Sku, Visit
from rankstream.features import match_count, mean
from rankstream.ranking.slate.rules import Filter

graph = FeatureGraph(shared=Visit, action=Sku)
catalogue = graph.table("catalogue", dict.fromkeys(ATTRIBUTES, str), click_rate=float, return_rate=float)
offers = graph.table("offers", live=True, price=float, units=int)
candidate, offer = catalogue[graph.action.id], offers[graph.action.id]

graph.numerical("relevance", graph.action.relevance)
graph.categorical("region", graph.shared.region)
graph.categorical("device", graph.shared.device)
graph.numerical("price", offer.price)
graph.numerical("price_ratio", offer.price / mean(offers[graph.shared.clicked].price))

for column in ("click_rate", "return_rate"):
    graph.numerical(column, candidate[column])

for attribute in ("brand", "category", "colour"):
    graph.categorical(("candidate", attribute), candidate[attribute])
    for behaviour in BEHAVIOURS:
        history = catalogue[graph.shared[behaviour]][attribute]
        graph.numerical((behaviour, attribute, "match_count"), match_count(candidate[attribute], history))

algorithm = Algorithm(
    "shop",
    version="live-1",
    features=graph,
    model=CatBoost("Logloss", iterations=500),
    policies=[Filter(keep=offer.units > 0)],
)
