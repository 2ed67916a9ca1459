"""The shop, plus a title as text, a vector of 384 floats, and its cosine to the clicked items' mean."""

import runpy

from rankstream import Embedding
from rankstream.demo.shop import algorithm as shop
from rankstream.features import cosine_similarity, mean, tokens

algorithm = runpy.run_path(shop.__file__)["algorithm"]
graph = algorithm.graph
content = graph.table("content", title=str, vector=Embedding(384))
candidate = content[graph.action.id]

graph.text("title", tokens(candidate["title"]))
graph.embedding("vector", candidate["vector"])
graph.numerical("taste", cosine_similarity(candidate["vector"], mean(content[graph.shared.clicked]["vector"])))
