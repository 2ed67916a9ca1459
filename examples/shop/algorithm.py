"""A fashion shop: 42 numerical and 5 categorical features. `rankstream simulate DIR` writes its data."""

from rankstream import Action, Algorithm, CatBoost, FeatureGraph, Floats, Struct
from rankstream.features import length, match_count, match_share, mean

ATTRIBUTES = ("brand", "category", "colour", "material")
BEHAVIOURS = ("clicked", "carted", "ordered")
RATES = (
    "click_rate",
    "cart_rate",
    "order_rate",
    "return_rate",
    "view_rate",
    "wishlist_rate",
    "share_rate",
    "review_rate",
    "discount_rate",
    "stock_rate",
    "repeat_rate",
)


class Visit(Struct, frozen=True):
    region: str | None = None
    device: str | None = None
    hour: int | None = None
    clicked: tuple[str, ...] = ()
    carted: tuple[str, ...] = ()
    ordered: tuple[str, ...] = ()


class Sku(Action, frozen=True):
    relevance: float | None = None


graph = FeatureGraph(shared=Visit, action=Sku)
catalogue = graph.table("catalogue", dict.fromkeys(ATTRIBUTES, str) | dict.fromkeys(("price", *RATES), float))
candidate = catalogue[graph.action.id]

graph.numerical("relevance", graph.action.relevance)
graph.numerical("hour", graph.shared.hour)
graph.categorical("region", graph.shared.region)
graph.categorical("device", graph.shared.device)

for column in ("price", *RATES):
    graph.numerical(column, candidate[column])

for attribute in ("brand", "category", "colour"):
    graph.categorical(("candidate", attribute), candidate[attribute])

for behaviour in BEHAVIOURS:
    graph.numerical((behaviour, "length"), length(graph.shared[behaviour]))
    for attribute in ATTRIBUTES:
        history = catalogue[graph.shared[behaviour]][attribute]
        graph.numerical((behaviour, attribute, "match_count"), match_count(candidate[attribute], history))
        graph.numerical((behaviour, attribute, "match_share"), match_share(candidate[attribute], history))

usual_price = graph.value("usual_price", mean(catalogue[graph.shared.clicked]["price"]))


@graph.numerical(candidate["price"], usual_price, vectorized=True)
def price_ratio(price: Floats, usual: Floats) -> Floats:
    return price / usual


algorithm = Algorithm("shop", version="1", features=graph, model=CatBoost("Logloss", iterations=500))
