"""The shop's 47 features with no built-in and no NumPy: each is a plain Python function."""

from rankstream import Algorithm, FeatureGraph
from rankstream.demo.shop.algorithm import ATTRIBUTES, BEHAVIOURS, RATES, Sku, Visit

graph = FeatureGraph(shared=Visit, action=Sku)
catalogue = graph.table("catalogue", dict.fromkeys(ATTRIBUTES, str) | dict.fromkeys(("price", *RATES), float))
candidate = catalogue[graph.action.id]


def same(value):
    return value


def count(probe, gallery):
    return gallery.count(probe) if gallery and probe is not None else None


def share(matches, gallery):
    return None if matches is None else matches / len(gallery)


graph.numerical(graph.action.relevance, name="relevance")(same)
graph.numerical(graph.shared.hour, name="hour")(same)
for name in ("region", "device"):
    graph.categorical(graph.shared[name], name=name)(same)
for name in ("price", *RATES):
    graph.numerical(candidate[name], name=name)(same)
for name in ("brand", "category", "colour"):
    graph.categorical(candidate[name], name=("candidate", name))(same)
for behaviour in BEHAVIOURS:
    graph.numerical(graph.shared[behaviour], name=(behaviour, "length"))(len)
    for name in ATTRIBUTES:
        history = catalogue[graph.shared[behaviour]][name]
        matches = graph.numerical(candidate[name], history, name=(behaviour, name, "match_count"))(count)
        graph.numerical(matches, history, name=(behaviour, name, "match_share"))(share)


@graph.value(catalogue[graph.shared.clicked]["price"])
def usual_price(prices):
    return sum(prices) / len(prices) if prices else None


@graph.numerical(candidate["price"], usual_price)
def price_ratio(price, usual):
    return price / usual if price is not None and usual else None


algorithm = Algorithm("shop", version="1", features=graph)
