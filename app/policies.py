"""Business rules, for `Algorithm(..., policies=[...])`.

The rules' examples use this function, which ranks three actions by their relevance under some rules.
It needs any data directory at `data`, for the package's golden requests.

>>> import tempfile
>>> from rankstream import Action, Algorithm, FeatureGraph, Model, Ranker, train
>>> class Sku(Action, frozen=True):
...     relevance: float = 0
...     brand: str = ""
...     flagged: bool = False
>>> actions = [Sku("a", 0.9, "x"), Sku("b", 0.8, "x"), Sku("c", 0.1, "y", True)]
>>> def ranking(*rules):
...     graph = FeatureGraph(action=Sku)
...     graph.numerical("relevance", graph.action.relevance)
...     algorithm = Algorithm("a", version="1", features=graph, models={"m": Model(lambda x: x)}, policies=rules)
...     with tempfile.NamedTemporaryFile() as file:
...         ranker = Ranker(algorithm, train(algorithm, "data", file.name))
...     return [entry.id for entry in ranker.rank({"id": 1, "actions": actions}).ranking]
>>> ranking()
['a', 'b', 'c']
"""

from rankstream.ranking.slate.rules import Adjust, AtMost, Boost, Diversify, Filter, Pin

__all__ = ["Adjust", "AtMost", "Boost", "Diversify", "Filter", "Pin"]
