"""Fisher's irises: the features live here, and the models are trained elsewhere."""

from rankstream import Action, Algorithm, FeatureGraph, Floats

MEASUREMENTS = ("sepal_length", "sepal_width", "petal_length", "petal_width")


class Flower(Action, frozen=True):
    sepal_length: float | None = None
    sepal_width: float | None = None
    petal_length: float | None = None
    petal_width: float | None = None


graph = FeatureGraph(action=Flower)
for name in MEASUREMENTS:
    graph.numerical(name, graph.action[name])


@graph.numerical(graph.action.petal_length, graph.action.sepal_length, vectorized=True)
def length_sum(petal: Floats, sepal: Floats) -> Floats:
    return petal + sepal


algorithm = Algorithm("iris", version="1", features=graph, models={})
