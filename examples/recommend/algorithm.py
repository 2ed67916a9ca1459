"""A recommender of films, which finds its own candidates."""

from rankstream import Action, Algorithm, CatBoost, FeatureGraph, Struct
from rankstream.candidates import CoVisited, Nearest, Popular
from rankstream.features import latest, length, match_share, mean, normalised_in_request


class Viewer(Struct, frozen=True):
    user: str | None = None
    history: tuple[str, ...] = ()
    disliked: tuple[str, ...] = ()


graph = FeatureGraph(shared=Viewer, action=Action)
history = graph.shared.history
vectors = graph.item_vectors("vectors", user="user", event="like")
taste = mean(vectors[latest(history, 50)].vector)

found = graph.candidates(
    also=CoVisited(history, event="like", size=80),
    alike=Nearest(taste, vectors.column("vector"), size=40),
    best=Popular(event="like", size=30),
    exclude=(history, graph.shared.disliked),
)
for source in ("also", "alike", "best"):
    graph.numerical((source, "rank"), found[source].rank)
    graph.numerical((source, "score"), normalised_in_request(found[source].score, method="zscore"))

films = graph.table("films", genres=str)
graph.numerical("same_genres", match_share(films[graph.action.id].genres, films[latest(history, 10)].genres))
graph.numerical("history_length", length(history))

algorithm = Algorithm("films", version="1", features=graph, model=CatBoost(iterations=300, learning_rate=0.1))
