"""The same ranker as a first stage, after which a cross-encoder reads the ten best films."""

import os

from algorithm import add_with_standing, film, graph, query, trees

from rankstream import Algorithm, Model
from rankstream.models.text.built_ins import cross_encoder

MODEL = os.environ.get("CROSS_ENCODER", "cross-encoder/ms-marco-MiniLM-L6-v2")

add_with_standing("cross_title", cross_encoder(query, film.title, model=MODEL))

algorithm = Algorithm(
    "search",
    version="2",
    features=graph,
    models={"first": Model(trees, features=["film_*", "bm25_*", "match_*", "meaning_*"]), "main": Model(trees)},
    hyperparameters={"features.past_*": False, "first_stage": {"score": "first", "top": 10}},
)
