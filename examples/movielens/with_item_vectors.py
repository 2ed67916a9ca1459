"""The algorithm that `init` proposes for MovieLens, with each film's likeness to those that the user has liked."""

from algorithm import graph

from rankstream import Algorithm, CatBoost
from rankstream.features import similarity_to_history

alike = graph.item_vectors("alike", user="user", event="like")
film, liked = alike[graph.action.id].vector, alike[graph.shared.liked].vector
for how in ("max", "mean"):
    graph.numerical(("alike", how), similarity_to_history(film, liked, how=how))

model = CatBoost("QueryRMSE", learning_rate=0.05)
algorithm = Algorithm("alike", version="1", features=graph, model=model, hyperparameters={"features.title": False})
