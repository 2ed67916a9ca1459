"""CPU per request of the RankLens algorithm, for 100 random films and a real visitor's last histories."""

import gzip
import json
import math
import os
import random
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import catboost
import msgpack
import numpy as np
import pyarrow.parquet
import redis

from benchmarks.measuring import Side, check_equal, cpu_us, in_batches, one_by_one
from benchmarks.workload import Workload
from rankstream import train
from rankstream.offline.importers.metarank import import_metarank
from rankstream.ranking.algorithms.loader import load_algorithm

ALGORITHM = Path(__file__).parents[1] / "examples/ranklens/algorithm.py"
UNTIL_MS = 1636994605000
NUMBERS = ("popularity", "vote_avg", "vote_cnt", "budget", "runtime", "release_date")
GENRES = ("action", "animation", "comedy", "drama", "horror", "romance", "science fiction", "family", "thriller")
MATCHED = ("genres", "tags", "actors", "director", "writer")
NAN = float("nan")

Film = dict[str, Any]


class Visitors:
    """Requests that never repeat."""

    def __init__(self, data: Path) -> None:
        with gzip.open(data / "examples.jsonl.gz") as lines:
            latest = {shared["user"]: shared for shared in (json.loads(line)["shared"] for line in lines)}
        self._histories = [{name: shared[name] for name in ("liked", "skipped")} for shared in latest.values()]
        self.films = pyarrow.parquet.read_table(data / "tables/items.parquet").column(0).to_pylist()
        seen = {film for histories in self._histories for history in histories.values() for film in history}
        self.known = sorted({*self.films, *seen})
        """The catalogue, and the few films that only the log has."""
        self._random = random.Random(0)

    def requests(self, count: int) -> list[bytes]:
        return [msgpack.packb(self._request(number)) for number in range(count)]

    def _request(self, number: int) -> dict[str, Any]:
        actions = [{"id": film} for film in self._random.sample(self.films, 100)]
        return {"id": number, "shared": self._random.choice(self._histories), "actions": actions}


def measure(workload: Workload, rounds: int) -> dict[str, float]:
    data = workload.folder / "films"
    import_metarank([Path(os.environ["RANKSTREAM_DATA"], "ranklens/events.jsonl.gz")], data)
    package, visitors = train(ALGORITHM, data, data / "films.zip", until=UNTIL_MS), Visitors(data)
    peer_keys = [(taste, film) for taste in ("true", "false") for film in visitors.known]
    found = package.fetch({"items": visitors.known, "reception": visitors.known, "peers": peer_keys})
    blank = dict.fromkeys((*NUMBERS, *MATCHED))
    peers = dict(zip(peer_keys, found["peers"], strict=True))
    rows = {
        film: {**(item or blank), "reception": reception, "true": peers["true", film], "false": peers["false", film]}
        for film, item, reception in zip(visitors.known, found["items"], found["reception"], strict=True)
    }
    workload.store_for_plain(rows, "film")
    plain = Plain(package.read("models/main.cbm"), workload.redis_url)

    bound = workload.program(load_algorithm(ALGORITHM), package)
    sides = {
        "plain": Side(one_by_one(plain.answer), partial(visitors.requests, 16)),
        "batch_1": Side(in_batches(bound, 1), partial(visitors.requests, 64)),
        "batch_32": Side(in_batches(bound, 32), partial(visitors.requests, 192)),
    }
    check_equal(sides, visitors.requests(256))
    return cpu_us(sides, rounds)


class Plain:
    """One Redis MGET, each history's values counted once, then features row by row, and `predict` on lists."""

    def __init__(self, model: bytes, redis_url: str) -> None:
        self.model, self.redis = catboost.CatBoost().load_model(blob=model), redis.Redis.from_url(redis_url)

    def answer(self, value: bytes) -> bytes:
        request = msgpack.unpackb(value)
        ids, liked, skipped = [action["id"] for action in request["actions"]], *request["shared"].values()
        wanted = list({*ids, *liked, *skipped})
        stored: Any = self.redis.mget([f"film:{film}" for film in wanted])
        films = {film: msgpack.unpackb(row) for film, row in zip(wanted, stored, strict=True) if row}
        rows = self.rows(ids, [films[film] for film in ids], [History(seen, films) for seen in (liked, skipped)])
        scores = self.model.predict(rows, "RawFormulaVal", thread_count=1).tolist()
        order = sorted(range(len(ids)), key=scores.__getitem__, reverse=True)
        ranking = [{"id": ids[position], "score": scores[position]} for position in order]
        return bytes(msgpack.packb({"id": request["id"], "status": "ok", "ranking": ranking}))

    def rows(self, ids: Sequence[str], films: Sequence[Film], histories: Sequence["History"]) -> list[list[float]]:
        liked, skipped = histories
        fames = standard_scores([math.log1p(number(film["vote_cnt"])) for film in films])
        rates = [smoothed(film["reception"], 0.2, 10) for film in films]
        date, usual = liked.usual["release_date"], (len(liked.ids) + 1) / (len(liked.ids) + len(skipped.ids) + 5)
        taste = None if math.isnan(date) else "true" if date > 1.05e9 else "false"
        rows = []
        for film_id, film, fame, rate, standard in zip(ids, films, fames, rates, standard_scores(rates), strict=True):
            row = [number(film[name]) for name in NUMBERS]
            row += [film["genres"].count(genre) if film["genres"] else NAN for genre in GENRES]
            shown = film["reception"]["shown"] if film["reception"] else NAN
            row += (fame, rate, standard, shown, smoothed(film.get(taste), rate, 20))
            matches = [{name: history.matches(name, film[name]) for name in MATCHED} for history in histories]
            shares = []
            for history, counts in zip(histories, matches, strict=True):
                shares.append([counts[name] / (history.sizes[name] or NAN) for name in MATCHED[:4]])
                row += (len(history.ids), history.ids.count(film_id) if history.ids else NAN, history.rate)
                row += (*shares[-1], *history.usual.values())
                row += [number(film[name]) - history.usual[name] for name in ("release_date", "vote_avg", "vote_cnt")]
            row += (shares[0][0] - shares[1][0], shares[0][1] - shares[1][1])
            for name in MATCHED:
                likes, skips = (0 if math.isnan(counts[name]) else counts[name] for counts in matches)
                row.append(math.log((likes + 5 * usual) / (likes + skips + 5) / usual))
            rows.append(row)
        return rows


class History:
    """What is gathered once from the films that a visitor has liked, or skipped."""

    def __init__(self, ids: list[str], films: dict[str, Film]) -> None:
        self.ids, seen = ids, [films[film] for film in ids if film in films]
        self.counts = {name: Counter(value for film in seen for value in listed(film[name])) for name in MATCHED}
        self.sizes = {name: counts.total() for name, counts in self.counts.items()}
        receptions = [film["reception"] for film in seen if film["reception"]]
        self.rate = sum(row["clicks"] for row in receptions) / (sum(row["shown"] for row in receptions) or NAN)
        self.usual = {}
        for name in ("release_date", "vote_avg", "vote_cnt", "budget"):
            values = [film[name] for film in seen if film[name] is not None]
            self.usual[name] = sum(values) / len(values) if values else NAN

    def matches(self, name: str, value: Any) -> float:
        if value is None or not self.sizes[name]:
            return NAN
        counts = self.counts[name]
        return sum(counts.get(item, 0) for item in set(listed(value)))


def listed(value: Any) -> Sequence[str]:
    return value if isinstance(value, list) else () if value is None else (value,)


def number(value: float | None) -> float:
    return NAN if value is None else value


def smoothed(counts: dict[str, float] | None, prior: float, weight: float) -> float:
    clicks, shown = (counts["clicks"], counts["shown"]) if counts else (0, 0)
    return (clicks + prior * weight) / (shown + weight)


def standard_scores(values: list[float]) -> list[float]:
    array = np.array(values)
    return list(((array - np.nanmean(array)) / np.nanstd(array)).tolist())
