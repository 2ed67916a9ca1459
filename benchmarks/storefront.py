"""CPU per request of the shop as a team would run it, with Redis's own.

It has a live catalogue, a counter by action and one by user and brand, `Filter` and `AtMost`, 500 LightGBM trees, JSON,
the top 20, and an audit of every request.
"""

import json
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import lightgbm
import msgpack
import numpy as np
import redis

from benchmarks import baselines
from benchmarks.measuring import Side, check_equal, cpu_us, in_batches, one_by_one, redis_clock
from benchmarks.workload import Workload
from rankstream import train
from rankstream.demo.shop import algorithm as shop
from rankstream.features.runtime.row_cache import RowCache
from rankstream.features.runtime.sources import from_source
from rankstream.models.backends.info import model_member
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.formats.feedback import read_feedback
from rankstream.stream.live.counter_reader import RedisCounters
from rankstream.stream.live.table_reader import RedisLiveTables
from rankstream.stream.stores.redis import RedisStore
from tests.support import stock

_TOP, _MOST_OF_A_BRAND = 20, 3
_CATEGORIES = ("region", "device", "candidate_brand", "candidate_category", "candidate_colour")
_CHANGES = {
    "    region: str | None = None\n": "    user: str | None = None\n    region: str | None = None\n",
    "*RATES), float))": "*RATES), float), live=True)",
    'model=CatBoost("Logloss", iterations=500))': 'model=LightGBM("binary", num_iterations=500), policies=RULES)',
    "\nalgorithm = ": f"""
from rankstream import Count, LightGBM
from rankstream.policies import AtMost, Filter

activity = graph.counter("activity", window="1h", shown=Count(), clicks=Count("click"))[graph.action.id]
graph.numerical("recent_showings", activity["shown"])
graph.numerical("recent_clicks", activity["clicks"])
key = {{"user": graph.shared.user, "brand": candidate["brand"]}}
taste = graph.counter("taste", key=key, window="1d", clicks=Count("click"))
graph.numerical("brand_clicks", taste[graph.shared.user, candidate["brand"]]["clicks"])
RULES = [Filter(candidate["price"] > 10), AtMost({_MOST_OF_A_BRAND}, of=candidate["brand"])]
algorithm = """,
}


def measure(workload: Workload, rounds: int) -> dict[str, float]:
    source, text = workload.folder / "storefront.py", Path(shop.__file__).read_text()
    for old, new in _CHANGES.items():
        text = text.replace(old, new)
    source.write_text(text)
    package = train(source, workload.folder, workload.folder / "storefront.zip", hyperparameters={"validation": 0})
    algorithm, store = load_algorithm(source), RedisStore(workload.redis_url, "rank")
    stock.fill_table(store, algorithm.live_tables[0], workload.catalogue)
    _count_some_visits(workload, store, algorithm.counter_tables)
    live = RedisLiveTables(store, algorithm.live_tables, RowCache()).as_sources()
    bound = workload.program(
        algorithm, package, live=live | from_source(RedisCounters(store), algorithm.counter_tables)
    )

    def requests(count: int) -> list[bytes]:
        visits = (workload.shop.request() | {"top_k": _TOP, "timestamp": unix_ms()} for _ in range(count))
        return [json.dumps(visit).encode() for visit in visits]

    plain = Plain(package.read(model_member("main", "lightgbm")).decode(), workload)
    sides = {
        "plain": Side(one_by_one(plain.answer), partial(requests, 16)),
        "batch_1": Side(in_batches(bound, 1, audit_rate=1), partial(requests, 64)),
        "batch_32": Side(in_batches(bound, 32, audit_rate=1), partial(requests, 128)),
    }
    check_equal(sides, requests(64))
    return cpu_us(sides, rounds, redis_clock(workload.redis_url))


def _count_some_visits(workload: Workload, store: RedisStore, tables: Sequence[Any]) -> None:
    """Both sides get the same counts: ours through feedback, and `plain` as ready totals."""
    counting, totals = stock.direct_counting(store, tables), Counter[str]()
    for visit in (workload.shop.example(20) for _ in range(300)):
        user, clicked = visit["shared"]["user"], {outcome["action"] for outcome in visit["outcomes"]}
        for item in (action["id"] for action in visit["actions"]):
            brand = workload.catalogue[item]["brand"]
            for event in ["impression", "click"] if item in clicked else ["impression"]:
                feedback = {
                    "request": visit["id"],
                    "action": item,
                    "event": event,
                    "keys": {"user": user, "brand": brand},
                }
                counting.add(read_feedback(msgpack.packb(feedback), unix_ms()))
                totals[f"{event}:{item}"] += 1
            totals[f"taste:{user}:{brand}"] += item in clicked
    with redis.Redis.from_url(workload.redis_url) as client:
        client.mset({key: total for key, total in totals.items() if total})


class Plain(baselines.Plain):
    """One MGET for the items and one for the counts, features row by row, `predict` on an array, and two rules."""

    def __init__(self, model: str, workload: Workload) -> None:
        super().__init__(str(workload.model_file), workload.redis_url)
        self.booster = lightgbm.Booster(model_str=model)
        numbers = [name for name in self.model.feature_names_ if name not in _CATEGORIES]
        self.names = [*numbers, "recent_showings", "recent_clicks", "brand_clicks", *_CATEGORIES]
        self.order = list(map(self.names.index, self.booster.feature_name()))
        lists = self.booster.pandas_categorical or []
        self.codes = [{word: code for code, word in enumerate(words)} for words in lists]

    def answer(self, value: bytes) -> bytes:
        request = json.loads(value)
        shared, actions = request["shared"], request["actions"]
        ids = [action["id"] for action in actions]
        items = self.lookup(list({*ids, *(item for name in baselines.BEHAVIOURS for item in shared[name])}))
        context, counts, rows, coded = self.context(shared, items), self.counts(shared["user"], ids, items), [], []
        for number, action in enumerate(actions):
            item = items[action["id"]]
            numbers = self.numbers(shared, action, item, context) + counts[3 * number : 3 * number + 3]
            words = self.categories(shared, item)
            rows.append(numbers + words)
            coded.append(numbers + [codes.get(word, np.nan) for codes, word in zip(self.codes, words, strict=True)])
        scores = self.booster.predict(np.array(coded)[:, self.order], num_threads=1).tolist()
        features = dict(zip(self.names, zip(*rows, strict=True), strict=True))
        self.audit = json.dumps({"id": request["id"], "actions": ids, "features": features, "scores": scores}).encode()

        ranking, brands = [], Counter[str]()
        for position in sorted(range(len(ids)), key=scores.__getitem__, reverse=True):
            item = items[ids[position]]
            if item["price"] > 10 and brands[item["brand"]] < _MOST_OF_A_BRAND:
                brands[item["brand"]] += 1
                ranking.append({"id": ids[position], "score": scores[position]})
            if len(ranking) == _TOP:
                break
        return json.dumps({"id": request["id"], "status": "ok", "ranking": ranking}).encode()

    def counts(self, user: str, ids: Sequence[str], items: Any) -> list[int]:
        """Three for each action."""
        keys = [(f"impression:{item}", f"click:{item}", f"taste:{user}:{items[item]['brand']}") for item in ids]
        stored: Any = self.redis.mget([key for of_action in keys for key in of_action])
        return [int(count or 0) for count in stored]
