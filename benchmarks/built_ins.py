"""CPU that each built-in and each kind of table adds to one request through `Ranker`, at 10, 100 and 1,000 actions."""

import json
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import pyarrow
import pyarrow.parquet

from benchmarks.measuring import Side, cpu_us, one_by_one
from benchmarks.workload import Workload
from rankstream import Action, Algorithm, CatBoost, Count, Embedding, FeatureGraph, Ranker, Struct, train
from rankstream import features as built_ins

SIZES, _ITEMS = (10, 100, 1_000), 3_000
_WORDS = [f"{start}{end}" for start in ("red", "blue", "tall", "soft", "warm") for end in range(200)]


class Visit(Struct, frozen=True):
    user: str = ""
    query: str = ""
    seen: tuple[str, ...] = ()


class Item(Action, frozen=True):
    relevance: float = 0


def _cases(graph: FeatureGraph) -> dict[str, Callable[[], Any]]:
    """A function that declares each case's one feature."""
    columns = {"brand": str, "price": float, "title": str, "tags": tuple[str, ...], "sizes": tuple[float, ...]}
    items, shared, f = graph.table("items", columns, vector=Embedding(64)), graph.shared, built_ins
    item, seen, relevance = items[graph.action.id], items[shared.seen], graph.action.relevance
    by_brand = {"user": shared.user, "brand": item.brand}
    return {
        "nothing": lambda: relevance,
        "table": lambda: item.price,
        "live_table": lambda: graph.table("stock", left=float, live=True)[graph.action.id].left,
        "log_table": lambda: graph.log_table("past", key=graph.action.id, shown=Count())[graph.action.id].shown,
        "log_table_by_two": lambda: graph.log_table("past", key=by_brand, shown=Count())[shared.user, item.brand].shown,
        "counter": lambda: graph.counter("now", window="1h", n=Count("click"))[graph.action.id].n,
        "counter_by_two": lambda: (
            graph.counter("now", key=by_brand, window="1h", n=Count("click"))[shared.user, item.brand].n
        ),
        "operators": lambda: (item.price + 1) * relevance,
        "ratio": lambda: f.ratio(item.price, relevance),
        "smoothed_rate": lambda: f.smoothed_rate(relevance, item.price, prior=0.1, weight=10),
        "length": lambda: f.length(item.tags),
        "mean": lambda: f.mean(item.sizes),
        "rank_in_request": lambda: f.rank_in_request(item.price),
        "normalised_in_request": lambda: f.normalised_in_request(item.price, method="zscore"),
        "match_count": lambda: f.match_count(item.brand, seen.brand),
        "match_count_of_lists": lambda: f.match_count(item.tags, seen.tags),
        "match_count_of_ids": lambda: f.match_count(graph.action.id, shared.seen),
        "match_count_of_tokens": lambda: f.match_count(f.tokens(shared.query), f.tokens(item.title)),
        "match_count_of_terms": lambda: f.match_count(f.terms(item.title), f.terms(shared.query)),
        "length_of_terms": lambda: f.length(f.terms(item.title)),
        "cosine_similarity": lambda: f.cosine_similarity(item.vector, f.mean(seen.vector)),
        "bm25": lambda: f.bm25(shared.query, item.title),
        "phrase_match": lambda: f.phrase_match(shared.query, item.title),
        "prefix_match": lambda: f.prefix_match(shared.query, item.title),
        "fuzzy_match": lambda: f.fuzzy_match(shared.query, item.title),
    }


def measure(workload: Workload, rounds: int) -> dict[str, dict[str, float]]:
    """The case `nothing` has its whole cost, and each of the others what it adds. Live data is read from files."""
    folder, generator = workload.folder / "built_ins", random.Random(0)
    _write_data(folder, generator)
    rankers = {name: _ranker(name, folder) for name in _cases(FeatureGraph(shared=Visit, action=Item))}

    def requests(count: int, size: int) -> list[bytes]:
        return [msgpack.packb(_request(generator, size) | {"top_k": 1}) for _ in range(count)]

    results = {}
    for size in SIZES:
        sides = {name: Side(one_by_one(ranker.rank), partial(requests, 8, size)) for name, ranker in rankers.items()}
        for side in sides.values():
            side.answer(requests(1, _ITEMS))
        costs = cpu_us(sides, rounds)
        added = {name: round(cost - costs["nothing"]) for name, cost in costs.items()}
        results[f"actions_{size}"] = added | {"nothing": round(costs["nothing"])}
    return results


def _ranker(name: str, folder: Path) -> Ranker:
    graph = FeatureGraph(shared=Visit, action=Item)
    graph.numerical("relevance", graph.action.relevance)
    graph.numerical("case", _cases(graph)[name]())
    algorithm = Algorithm("case", version="1", features=graph, model=CatBoost(iterations=1))
    package = train(algorithm, folder, folder / f"{name}.zip", hyperparameters={"validation": 0}, allow_leaks=True)
    return Ranker(algorithm, package, data=folder if algorithm.live_tables or algorithm.counter_tables else None)


def _request(generator: random.Random, size: int) -> dict[str, Any]:
    ids, seen = generator.sample(range(_ITEMS), size), generator.sample(range(_ITEMS), 30)
    query = " ".join(generator.sample(_WORDS, 3))
    return {
        "id": generator.getrandbits(60),
        "shared": {"user": f"u{generator.randrange(1_000)}", "query": query, "seen": [f"i{item}" for item in seen]},
        "actions": [{"id": f"i{item}", "relevance": generator.random()} for item in ids],
    }


def _write_data(folder: Path, generator: random.Random) -> None:
    (folder / "tables").mkdir(parents=True)
    rows = [
        {
            "id": f"i{item}",
            "brand": f"b{generator.randrange(300)}",
            "price": generator.uniform(1, 100),
            "title": " ".join(generator.sample(_WORDS, 8)),
            "tags": generator.sample(_WORDS[:50], 4),
            "sizes": [generator.random() for _ in range(5)],
            "vector": [generator.random() for _ in range(64)],
            "left": generator.random(),
        }
        for item in range(_ITEMS)
    ]
    for table in ("items", "stock"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"tables/{table}.parquet")
    with (folder / "examples.jsonl").open("w") as file:
        for number in range(100):
            example = _request(generator, 20) | {"timestamp": 1_700_000_000_000 + number}
            print(
                json.dumps(example | {"outcomes": [{"action": example["actions"][0]["id"], "event": "click"}]}),
                file=file,
            )
