"""A hand-written algorithm for Beauty. A product's attributes are its brand, if it has one, and then its categories."""

from collections.abc import Sequence

from rankstream import Action, Algorithm, CatBoost, FeatureGraph, Struct
from rankstream.candidates import CoVisited, Popular
from rankstream.features import latest, length, match_share, normalised_in_request

Attributes = Sequence[str] | None


class Reviewer(Struct, frozen=True):
    user: str | None = None
    history: tuple[str, ...] = ()


graph = FeatureGraph(shared=Reviewer, action=Action)
history = graph.shared.history
items = graph.table("items", attributes=tuple[str, ...])
attributes = items[graph.action.id].attributes


@graph.value(attributes)
def brand(attributes: Attributes) -> str:
    return attributes[0] if attributes else ""


@graph.value(attributes)
def product_line(attributes: Attributes) -> str:
    return " ".join(attributes or ())


@graph.value(items[history].attributes)
def brands(products: Sequence[Attributes]) -> list[str]:
    return list(map(brand, products))


@graph.value(items[history].attributes)
def product_lines(products: Sequence[Attributes]) -> list[str]:
    return list(map(product_line, products))


@graph.value(brands)
def last_brand(brands: Sequence[str]) -> str:
    return brands[-1] if brands else ""


sources = {
    "also": CoVisited(history, event="click", size=100),
    "next": CoVisited(history, event="click", latest=1, size=30),
    "recent": CoVisited(history, event="click", latest=3, size=30),
    "of_brand": Popular(event="click", by=brand, within=last_brand, size=20),
    "best": Popular(event="click", size=20),
}
found = graph.candidates(**sources, exclude=history)
for name in sources:
    graph.numerical((name, "score"), found[name].score)
    graph.numerical((name, "rank"), found[name].rank)
    graph.numerical((name, "in_request"), normalised_in_request(found[name].score, method="zscore"))

graph.numerical("history_length", length(history))
graph.numerical("attribute_count", length(attributes))
for count in (1, 3, 10):
    graph.numerical(("same_attributes", count), match_share(attributes, items[latest(history, count)].attributes))
    graph.numerical(("same_brand", count), match_share(brand, latest(brands, count)))
    graph.numerical(("same_line", count), match_share(product_line, latest(product_lines, count)))

algorithm = Algorithm("beauty", version="1", features=graph, model=CatBoost(iterations=300, learning_rate=0.15))
