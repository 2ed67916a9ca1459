"""CPU per request of the search example without its text models, for 100 random films and a real query."""

import gzip
import json
import math
import os
import random
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import catboost
import msgpack
import numpy as np
import pyarrow
import pyarrow.json
import redis
import Stemmer
from rapidfuzz.distance import OSA
from rapidfuzz.process import extractOne

from benchmarks.measuring import Side, check_equal, cpu_us, in_batches, one_by_one
from benchmarks.workload import Workload
from rankstream import import_log, train
from rankstream.features.columns.frame import REVISION
from rankstream.features.transforms.search import Statistics
from rankstream.features.transforms.terms import Terms
from rankstream.ranking.algorithms.loader import load_algorithm

EXAMPLE = Path(__file__).parents[1] / "examples/search"
NUMBERS = ("year", "votes", "rating", "popularity", "budget")
TEXTS = ("title", "overview", "director", "tags", "genres", "actors", "characters")
STEMS, WORDS = Terms("english", stems=True), Terms(None, stems=False)
NAN = float("nan")


def measure(workload: Workload, rounds: int) -> dict[str, float]:
    source, folder = Path(os.environ["RANKSTREAM_DATA"], "msrd"), workload.folder / "search"
    folder.mkdir()
    subprocess.run([sys.executable, EXAMPLE / "prepare.py", source, folder / "log.csv"], check=True, stdout=sys.stderr)
    films = pyarrow.json.read_json(source / "movies-corpus.jsonl.gz")
    for name in ("title_embedding", "overview_embedding"):
        films = films.append_column(name, pyarrow.nulls(len(films), pyarrow.list_(pyarrow.float32())))
    import_log(folder / "log.csv", folder, tables={"films": films})
    changes = {"features.meaning_*": False, "model.iterations": 500, "validation": 0}
    package = train(EXAMPLE / "algorithm.py", folder, folder / "search.zip", hyperparameters=changes)

    ids, generator = list(map(str, films["id"].to_pylist())), random.Random(0)
    with gzip.open(folder / "examples.jsonl.gz") as lines:
        queries = [json.loads(line)["shared"] for line in lines]

    def requests(count: int) -> list[bytes]:
        lists = ([{"id": film} for film in generator.sample(ids, 100)] for _ in range(count))
        return [msgpack.packb({"id": 1, "shared": generator.choice(queries), "actions": some}) for some in lists]

    rows = dict(zip(ids, package.fetch({"films": ids})["films"], strict=True))
    workload.store_for_plain({film: analysed(row) for film, row in rows.items()}, "searched")
    blobs = {name: package.read(f"blobs/terms.films.{name}.english") for name in TEXTS}
    statistics = {name: Statistics(**msgpack.unpackb(blob)) for name, blob in blobs.items()}
    plain = Plain(package.read("models/main.cbm"), workload.redis_url, statistics)
    bound = workload.program(load_algorithm(EXAMPLE / "algorithm.py"), package)
    sides = {
        "plain": Side(one_by_one(plain.answer), partial(requests, 16)),
        "batch_1": Side(in_batches(bound, 1), partial(requests, 32)),
        "batch_32": Side(in_batches(bound, 32), partial(requests, 64)),
    }
    check_equal(sides, requests(512))
    return cpu_us(sides, rounds)


def analysed(row: Any) -> dict[str, Any]:
    """A film with its texts split and stemmed beforehand, as a careful service would store it."""
    stems = {name: STEMS.analyse(row[name], REVISION) for name in TEXTS}
    texts = {**stems, "words": WORDS.analyse(row["title"], REVISION)}
    return {name: row[name] for name in NUMBERS} | {name: text and list(text) for name, text in texts.items()}


class Plain:
    """One Redis MGET, the query analysed once, features film by film, and `predict` on an array."""

    def __init__(self, model: bytes, redis_url: str, statistics: dict[str, Statistics]) -> None:
        self.model, self.redis = catboost.CatBoost().load_model(blob=model), redis.Redis.from_url(redis_url)
        self.statistics, self.stemmer = statistics, Stemmer.Stemmer("english")

    def answer(self, value: bytes) -> bytes:
        request = msgpack.unpackb(value)
        ids = [action["id"] for action in request["actions"]]
        stored: Any = self.redis.mget([f"searched:{film}" for film in ids])
        films, words = (
            list(map(msgpack.unpackb, stored)),
            list(WORDS.analyse(request["shared"].get("query", ""), REVISION) or ()),
        )
        stems = self.stemmer.stemWords(words)
        columns = [[NAN if film[name] is None else film[name] for film in films] for name in NUMBERS]
        columns.append(standing(columns[1]))
        for name in TEXTS:
            columns += [scores := self.bm25(stems, name, films), standing(scores)]
        titles = [film["words"] for film in films]
        columns += [[len(words)] * len(films), [NAN if title is None else len(title) for title in titles]]
        columns.append([phrase(stems, film["title"]) if stems and film["title"] is not None else NAN for film in films])
        columns.append([prefixes(words, title) if words and title is not None else NAN for title in titles])
        columns += [scores := [likeness(words, title) for title in titles], standing(scores)]
        columns += [scores := [likeness(title, words) for title in titles], standing(scores)]
        scores = self.model.predict(np.array(columns, np.float32).T, "RawFormulaVal", thread_count=1).tolist()
        order = sorted(range(len(ids)), key=scores.__getitem__, reverse=True)
        ranking = [{"id": ids[position], "score": scores[position]} for position in order]
        return bytes(msgpack.packb({"id": request["id"], "status": "ok", "ranking": ranking}))

    def bm25(self, stems: Sequence[str], name: str, films: Sequence[dict[str, Any]]) -> list[float]:
        known, scores = self.statistics[name], []
        holders = [(stem, known.frequencies.get(stem, 1)) for stem in stems]
        weights = [(stem, math.log(1 + (known.texts - count + 0.5) / (count + 0.5))) for stem, count in holders]
        for text in (film[name] for film in films):
            score = NAN if text is None or not stems else 0.0
            for stem, weight in weights if text else ():
                if count := text.count(stem):
                    score += weight * count / (count + 1.2 * 0.25 + 1.2 * 0.75 / known.mean_length * len(text))
            scores.append(score)
        return scores


def phrase(query: Sequence[str], text: Sequence[str]) -> float:
    longest = 0
    for start, place in (
        (start, place) for start, word in enumerate(query) if word in text for place in range(len(text))
    ):
        pairs = zip(query[start:], text[place:], strict=False)
        longest = max(longest, [*(a == b for a, b in pairs), False].index(False))
    return longest / len(query)


def prefixes(query: Sequence[str], text: Sequence[str]) -> float:
    joined = " " + " ".join(text)
    return sum(f" {word}" in joined for word in query) / len(query)


def likeness(query: Sequence[str] | None, text: Sequence[str] | None) -> float:
    if not query or text is None:
        return NAN
    nearest = (extractOne(word, text, scorer=OSA.normalized_similarity) for word in query)
    return round(sum(found[1] for found in nearest if found) / len(query), 9)


def standing(values: list[float]) -> list[float]:
    array = np.array(values)
    if np.isnan(array).all():
        return values
    return list(((array - np.nanmean(array)) / (np.nanstd(array) or 1)).tolist())
