"""Ranks films for a visitor, from how others took to them and what the visitor liked and skipped.

README.md, beside this file, has the data and the commands.
"""

import numpy as np

from rankstream import Action as Film
from rankstream import Algorithm, CatBoost, Count, FeatureGraph, Floats, Struct
from rankstream.features import (
    length,
    match_count,
    match_share,
    mean,
    normalised_in_request,
    ratio,
    smoothed_rate,
    total,
)

NUMBERS = ("popularity", "vote_avg", "vote_cnt", "budget", "runtime", "release_date")
GENRES = ("action", "animation", "comedy", "drama", "horror", "romance", "science fiction", "family", "thriller")
REACTIONS = ("liked", "skipped")


class Visitor(Struct, frozen=True):
    liked: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()


graph = FeatureGraph(shared=Visitor, action=Film)
films = graph.table(
    "items",
    dict.fromkeys(NUMBERS, float),
    genres=tuple[str, ...],
    tags=tuple[str, ...],
    actors=tuple[str, ...],
    director=str,
    writer=str,
)
film = films[graph.action.id]

for column in NUMBERS:
    graph.numerical(column, film[column])
for genre in GENRES:
    graph.numerical(("is", genre.replace(" ", "_")), match_count(genre, film["genres"]))
fame = graph.value(film["vote_cnt"], name="fame", vectorized=True)(lambda votes: np.log1p(votes))
graph.numerical("fame_in_request", normalised_in_request(fame, method="zscore"))

# Each training example sees these counts as they stood before it.
reception = graph.log_table("reception", key=graph.action.id, shown=Count(), clicks=Count("click"))
so_far = reception[graph.action.id]
smoothing = graph.hyperparameter("smoothing", 10)
click_rate = graph.numerical(
    "click_rate", smoothed_rate(so_far["clicks"], so_far["shown"], prior=0.2, weight=smoothing)
)
graph.numerical("click_rate_in_request", normalised_in_request(click_rate, method="zscore"))
graph.numerical("times_shown", so_far["shown"])


@graph.value(mean(films[graph.shared.liked]["release_date"]))
def likes_new_films(usual_date: float | None) -> bool | None:
    return None if usual_date is None else usual_date > 1.05e9  # 2003, in seconds.


by_taste = (likes_new_films, graph.action.id)
peers = graph.log_table("peers", key=by_taste, shown=Count(), clicks=Count("click"))[by_taste]
graph.numerical("peer_rate", smoothed_rate(peers["clicks"], peers["shown"], prior=click_rate, weight=20))


def difference(left: Floats, right: Floats) -> Floats:
    return left - right


def lift(liked: Floats, skipped: Floats, likes: Floats, skips: Floats) -> Floats:
    """The log of how much more than usual the visitor liked the films that have something in common with this one."""
    liked, skipped, usual = np.nan_to_num(liked), np.nan_to_num(skipped), (likes + 1) / (likes + skips + 5)
    return np.log((liked + 5 * usual) / (liked + skipped + 5) / usual)


for reaction in REACTIONS:
    seen = graph.shared[reaction]
    graph.numerical((reaction, "count"), length(seen))
    graph.numerical((reaction, "before"), match_count(graph.action.id, seen))
    graph.numerical((reaction, "usual_rate"), ratio(total(reception[seen]["clicks"]), total(reception[seen]["shown"])))
    for column in ("genres", "tags", "actors", "director"):
        graph.numerical((reaction, column, "share"), match_share(film[column], films[seen][column]))
    for column in ("release_date", "vote_avg", "vote_cnt", "budget"):
        graph.numerical((reaction, "usual", column), mean(films[seen][column]))
    for column in ("release_date", "vote_avg", "vote_cnt"):
        usual = graph[reaction, "usual", column]
        graph.numerical(film[column], usual, name=(reaction, column, "gap"), vectorized=True)(difference)

for column in ("genres", "tags"):
    shares = graph["liked", column, "share"], graph["skipped", column, "share"]
    graph.numerical(*shares, name=(column, "preference"), vectorized=True)(difference)

for column in ("genres", "tags", "actors", "director", "writer"):
    matches = (match_count(film[column], films[graph.shared[reaction]][column]) for reaction in REACTIONS)
    counts = graph["liked_count"], graph["skipped_count"]
    graph.numerical(*matches, *counts, name=(column, "lift"), vectorized=True)(lift)

algorithm = Algorithm("ranklens", version="2", features=graph, model=CatBoost("QueryRMSE", learning_rate=0.05))
