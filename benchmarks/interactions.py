"""The quality of `init`'s algorithm on public logs of interactions, over the whole catalogue.

Each data set is imported, proposed, trained and asked as a user would, with no code written. Beauty also has an
algorithm that was written by hand.
"""

import argparse
import gzip
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas
from scipy import sparse

from rankstream import Ranker, import_log, train
from rankstream.offline.scaffold.project import write_project

_GLOBO_TEST_MS = 1_507_161_600_000
_LIKED = 4

Figures = dict[str, float]


class Case(NamedTuple):
    """The fields of a request, and the item that came next."""

    request: dict[str, Any]
    following: str


def public_data() -> Path:
    return Path(os.environ["RANKSTREAM_DATA"])


def trained(
    folder: Path, rows: Any, until: int | None = None, edit: Callable[[str], str] = str, **importing: Any
) -> tuple[Ranker, Figures]:
    """The ranker that `import interactions`, `init` and `train` give."""
    data, algorithm = folder / "data", folder / "algorithm.py"
    import_log(rows, data, format="interactions", **importing)
    write_project(folder, data)
    algorithm.write_text(edit(algorithm.read_text()))
    started = time.monotonic()
    package = train(algorithm, data, folder / "package.zip", until=until)
    figures = {"training_s": round(time.monotonic() - started)}
    return Ranker(algorithm, package, data=data if until else None), figures


def quality(rankings: Iterable[Sequence[str]], cases: Sequence[Case], k: int) -> Figures:
    pairs = zip(rankings, cases, strict=True)
    ranks = np.array([ids.index(case.following) + 1 if case.following in ids[:k] else np.inf for ids, case in pairs])
    means = {f"hr@{k}": ranks <= k, f"ndcg@{k}": 1 / np.log2(ranks + 1), f"mrr@{k}": 1 / ranks}
    return {name: round(float(values.mean()), 4) for name, values in means.items()} | {"cases": len(cases)}


def rankings_of(ranker: Ranker, cases: Sequence[Case], k: int) -> Iterable[list[str]]:
    requests = ({"id": number, "top_k": k} | case.request for number, case in enumerate(cases))
    while some := list(islice(requests, 32)):
        for response in ranker.rank_many(some):
            assert response.status == "ok", response.error
            yield [str(entry.id) for entry in response.ranking]


def beauty(folder: Path, edit: Callable[[str], str] = str) -> Figures:
    rows = pandas.read_csv(public_data() / "beauty/interactions.csv.gz", dtype=str)
    earlier = rows[rows.duplicated("user_id", keep="last")]
    ranker, figures = trained(folder, earlier, edit=edit, tables={"items": public_data() / "beauty/items.csv.gz"})
    by_user = rows.groupby("user_id")["item_id"].agg(list)
    cases = [Case({"shared": {"user": user, "history": items[:-1]}}, items[-1]) for user, items in by_user.items()]
    return quality(rankings_of(ranker, cases, 10), cases, 10) | figures


def beauty_by_hand(folder: Path) -> Figures:
    written = Path(__file__).with_name("beauty_algorithm.py").read_text()
    return beauty(folder, edit=lambda proposed: written)


def diginetica_ranker(folder: Path, edit: Callable[[str], str] = str) -> tuple[Ranker, Figures]:
    return trained(folder, public_data() / "diginetica/train.csv.gz", edit=edit)


def diginetica_cases() -> list[Case]:
    with gzip.open(public_data() / "diginetica/test.jsonl.gz") as lines:
        tests = list(map(json.loads, lines))
    return [Case({"shared": {"history": list(map(str, test["history"]))}}, str(test["next"])) for test in tests]


def diginetica(folder: Path) -> Figures:
    (ranker, figures), cases = diginetica_ranker(folder), diginetica_cases()
    return quality(rankings_of(ranker, cases, 20), cases, 20) | figures


def globo(folder: Path) -> Figures:
    rows = pandas.read_parquet(public_data() / "globo/clicks.parquet", columns=["session_id", "item_id", "timestamp"])
    ranker, figures = trained(folder, rows, until=_GLOBO_TEST_MS)
    histories: dict[int, list[str]] = {}
    cases = []
    for session, item, time_ms in rows.sort_values("timestamp", kind="stable").itertuples(index=False):
        history = histories.get(session, [])
        if history and time_ms >= _GLOBO_TEST_MS:
            cases.append(Case({"timestamp": time_ms, "shared": {"history": history}}, str(item)))
        histories[session] = [*history, str(item)]
    return quality(rankings_of(ranker, cases, 10), cases, 10) | figures


def movielens(folder: Path) -> dict[str, Any]:
    ratings = pandas.read_csv(public_data() / "ml-latest-small/ratings.csv", dtype={"userId": str, "movieId": str})
    earlier, cases = _without_last_likes(ratings.sort_values(["userId", "timestamp"], kind="stable"))
    # The protocol orders each user's ratings, and not the users, so the times are left out.
    ranker, figures = trained(folder, earlier, ignore="timestamp")
    ours = quality(rankings_of(ranker, cases, 10), cases, 10) | figures

    for_tuning, validation = _without_last_likes(earlier)
    grid = product((32, 64, 128, 256), (1.0, 10.0, 50.0, 200.0), (1.0, 4.0, 16.0, 64.0))
    best = max(grid, key=lambda settings: quality(_als(for_tuning, validation, *settings), validation, 10)["ndcg@10"])
    likes = earlier[earlier["rating"] >= _LIKED]["movieId"].value_counts().index.tolist()
    popular = ([film for film in likes[:3_000] if film not in rated][:10] for rated in map(_rated, cases))
    return {
        "ours": ours,
        "als": quality(_als(earlier, cases, *best), cases, 10) | {"factors, regularization, alpha": best},
        "popularity": quality(popular, cases, 10),
    }


def _without_last_likes(ratings: Any) -> tuple[Any, list[Case]]:
    parts, cases = [], []
    for user, of_user in ratings.groupby("userId"):
        likes = np.flatnonzero(of_user["rating"] >= _LIKED)
        before = of_user.iloc[: likes[-1]] if len(likes) else of_user
        parts.append(before)
        if len(likes):
            films, is_liked = before["movieId"], before["rating"] >= _LIKED
            shared = {"user": user, "history": films[is_liked].tolist(), "disliked": films[~is_liked].tolist()}
            cases.append(Case({"shared": shared}, of_user["movieId"].iloc[likes[-1]]))
    return pandas.concat(parts), cases


def _rated(case: Case) -> set[str]:
    return {*case.request["shared"]["history"], *case.request["shared"]["disliked"]}


def liked_matrix(users: Any, items: Any) -> tuple[Any, Any, Any]:
    """A matrix of users by items, with the users and the items."""
    (rows, user_ids), (columns, item_ids) = pandas.factorize(users), pandas.factorize(items)
    return sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, columns))), user_ids, item_ids


def _als(ratings: Any, cases: Sequence[Case], factors: int, regularization: float, alpha: float) -> Iterable[list[str]]:
    from implicit.cpu.als import AlternatingLeastSquares

    likes = ratings[ratings["rating"] >= _LIKED]
    matrix, users, films = liked_matrix(likes["userId"], likes["movieId"])
    model = AlternatingLeastSquares(factors, regularization, alpha, random_state=0, num_threads=1)
    model.fit(matrix, show_progress=False)
    for case in cases:
        (row,) = users.get_indexer([case.request["shared"]["user"]])
        scores = np.where(films.isin(_rated(case)), -np.inf, model.item_factors @ model.user_factors[row])
        yield films[np.argsort(-scores)[:10]].tolist() if row >= 0 else []


DATA_SETS = {measure.__name__: measure for measure in (beauty, beauty_by_hand, diginetica, globo, movielens)}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/check-candidates", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(DATA_SETS)}; by default all")
    for name in parser.parse_args().names or DATA_SETS:
        print(f"measuring {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({name: DATA_SETS[name](Path(folder))}), flush=True)


if __name__ == "__main__":
    main()
