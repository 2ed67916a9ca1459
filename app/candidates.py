"""Sources of candidates, for `graph.candidates(...)`.

The sources' examples use this graph, and this function, which gives the candidates of a user who has seen `a` and `b`.

>>> import json, pathlib, tempfile
>>> from rankstream import Action, Algorithm, Embedding, FeatureGraph, Model, Ranker, Struct, train
>>> from rankstream.features import mean
>>> class Visit(Struct, frozen=True):
...     seen: tuple[str, ...] = ()
>>> graph = FeatureGraph(shared=Visit, action=Action)
>>> films = graph.table("films", vector=Embedding(2))
>>> seen = films[graph.shared.seen]
>>> def candidates(**sources):
...     graph.candidates(**sources)
...     graph.numerical("one", 1)
...     algorithm = Algorithm("a", version="1", features=graph, models={"m": Model(lambda one: one)})
...     example = {"id": 1, "shared": {"user": 1, "seen": ["a"]}, "outcomes": [{"action": "c", "event": "click"}]}
...     with tempfile.TemporaryDirectory() as folder:
...         data = pathlib.Path(folder)
...         (data / "examples.jsonl").write_text(json.dumps(example))
...         (data / "tables").mkdir()
...         (data / "tables/films.csv").write_text('id,vector\\na,"[1, 0]"\\nb,"[0, 1]"\\nc,"[1, 1]"')
...         ranker = Ranker(algorithm, train(algorithm, data, data / "a.zip"))
...         return [entry.id for entry in ranker.rank({"id": 1, "shared": {"seen": ["a", "b"]}}).ranking]
"""

from rankstream.features.candidates.co_visitation import CoVisited
from rankstream.features.candidates.listed import Listed
from rankstream.features.candidates.nearest import Nearest
from rankstream.features.candidates.popularity import Popular

__all__ = ["CoVisited", "Listed", "Nearest", "Popular"]
