"""Ranks films for a visitor, from how others took to them and what the visitor liked and skipped.

README.md, beside this file, has the data and the commands.
"""

from rankstream import Action as Film
from rankstream import Algorithm, CatBoost, Count, FeatureGraph, Floats, Struct
from rankstream.features import length, match_count, match_share, mean, normalised_in_request, smoothed_rate

NUMBERS = ("popularity", "vote_avg", "vote_cnt", "budget", "runtime", "release_date")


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
)
film = films[graph.action.id]

# Each training example sees these counts as they stood before it.
reception = graph.log_table("reception", key=graph.action.id, shown=Count(), clicks=Count("click"))
so_far = reception[graph.action.id]
smoothing = graph.hyperparameter("smoothing", 10)
click_rate = graph.numerical(
    "click_rate", smoothed_rate(so_far["clicks"], so_far["shown"], prior=0.2, weight=smoothing)
)
graph.numerical("click_rate_in_request", normalised_in_request(click_rate, method="zscore"))

for column in NUMBERS:
    graph.numerical(column, film[column])


def difference(left: Floats, right: Floats) -> Floats:
    return left - right


for reaction in ("liked", "skipped"):
    seen = graph.shared[reaction]
    graph.numerical((reaction, "count"), length(seen))
    graph.numerical((reaction, "before"), match_count(graph.action.id, seen))
    for column in ("genres", "tags", "actors", "director"):
        graph.numerical((reaction, column, "share"), match_share(film[column], films[seen][column]))
    for column in ("release_date", "vote_avg", "vote_cnt"):
        usual = mean(films[seen][column])
        graph.numerical(film[column], usual, name=(reaction, column, "gap"), vectorized=True)(difference)

for column in ("genres", "tags"):
    shares = graph["liked", column, "share"], graph["skipped", column, "share"]
    graph.numerical(*shares, name=(column, "preference"), vectorized=True)(difference)

algorithm = Algorithm("ranklens", version="1", features=graph, model=CatBoost("QueryRMSE", learning_rate=0.05))
