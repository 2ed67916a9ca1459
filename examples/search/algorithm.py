"""A ranker of film searches, on the Movie Search Ranking Dataset. README.md has the commands and the results."""

from rankstream import Action, Algorithm, CatBoost, Count, Embedding, FeatureGraph, Struct
from rankstream.features import (
    bm25,
    cosine_similarity,
    fuzzy_match,
    length,
    normalised_in_request,
    phrase_match,
    prefix_match,
    smoothed_rate,
    terms,
)
from rankstream.models.text.built_ins import sentence_embedding

NUMBERS = ("year", "votes", "rating", "popularity", "budget")
TEXTS, LISTS = ("title", "overview", "director"), ("tags", "genres", "actors", "characters")


class Search(Struct, frozen=True):
    query: str = ""


graph = FeatureGraph(shared=Search, action=Action)
columns = dict.fromkeys(NUMBERS, float) | dict.fromkeys(TEXTS, str) | dict.fromkeys(LISTS, tuple[str, ...])
films = graph.table("films", columns, title_embedding=Embedding(384), overview_embedding=Embedding(384))
query, film = graph.shared.query, films[graph.action.id]


def add_with_standing(name, value):
    """Adds a feature, and another that says how it compares with the other films of the search."""
    graph.numerical(name, value)
    graph.numerical((name, "in_request"), normalised_in_request(value, method="zscore"))


for column in NUMBERS:
    graph.numerical(("film", column), film[column])
graph.numerical("film_votes_in_request", normalised_in_request(film.votes, method="zscore"))

for column in (*TEXTS, *LISTS):
    add_with_standing(("bm25", column), bm25(query, film[column], language="english"))

graph.numerical("match_query_words", length(terms(query)))
graph.numerical("match_title_words", length(terms(film.title)))
graph.numerical("match_phrase", phrase_match(query, film.title, language="english"))
graph.numerical("match_prefix", prefix_match(query, film.title))
add_with_standing("match_fuzzy", fuzzy_match(query, film.title))
add_with_standing("match_covered", fuzzy_match(film.title, query))

meaning = sentence_embedding(query)
for column in ("title", "overview"):
    add_with_standing(("meaning", column), cosine_similarity(meaning, film[f"{column}_embedding"]))

# Many of these queries ask for the same film, so its past grades flatter a ranker. They are off unless you ask.
past = graph.log_table("past", key=graph.action.id, shown=Count(), relevant=Count("grade"))[graph.action.id]
add_with_standing("past_rate", smoothed_rate(past.relevant, past.shown, prior=0.15, weight=10))

trees = CatBoost("QueryRMSE", learning_rate=0.08)
algorithm = Algorithm("search", version="1", features=graph, model=trees, hyperparameters={"features.past_*": False})
