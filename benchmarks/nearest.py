"""The recall and the CPU of a request for the nearest vectors, in a small catalogue and in a large one."""

import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import pyarrow
import pyarrow.parquet

from benchmarks.measuring import Side, cpu_us, in_batches
from benchmarks.workload import Workload
from rankstream import Action, Algorithm, CatBoost, Embedding, FeatureGraph, Ranker, Struct, train
from rankstream.candidates import Nearest
from rankstream.features import mean

_SIZES, _LENGTH, _NEIGHBOURS = (40_000, 1_000_000), 64, 50
_REQUESTS = 1_024


class Visit(Struct, frozen=True):
    history: tuple[str, ...] = ()


graph = FeatureGraph(shared=Visit, action=Action)
items = graph.table("items", vector=Embedding(_LENGTH))
found = graph.candidates(alike=Nearest(mean(items[graph.shared.history].vector), items.column("vector")))
graph.numerical("likeness", found.alike.score)
graph.numerical("place", found.alike.rank)
algorithm = Algorithm("nearest", version="1", features=graph, model=CatBoost(iterations=100))


def measure(workload: Workload, rounds: int) -> dict[str, Any]:
    """A history is three random items, so its mean is no item's vector. The rows that the requests read are cached."""
    sides, figures = {}, {}
    for size in _SIZES:
        vectors, generator = _vectors(size), np.random.default_rng(1)
        histories = generator.integers(size, size=(_REQUESTS, 3))
        started = time.monotonic()
        ranker = _ranker(workload.folder / f"nearest-{size}", vectors, histories)
        figures[f"training_s_{size}"] = round(time.monotonic() - started)
        requests = [{"id": 1, "shared": {"history": list(map(str, history))}} for history in histories]
        given = ({int(entry.id) for entry in response.ranking} for response in ranker.rank_many(requests))
        nearest = (np.argpartition(-(vectors @ vectors[history].mean(0)), _NEIGHBOURS) for history in histories[:200])
        shares = [
            len(ids.intersection(true[:_NEIGHBOURS])) / _NEIGHBOURS for true, ids in zip(nearest, given, strict=False)
        ]
        figures[f"recall_{size}"] = round(float(np.mean(shares)), 3)
        sides[f"cpu_us_{size}"] = Side(in_batches(ranker.bound, 1), partial(list, list(map(msgpack.packb, requests))))
    return figures | cpu_us(sides, rounds)


def _vectors(size: int) -> Any:
    """Like learnt embeddings, they gather in topics, and vary most along a few directions."""
    generator = np.random.default_rng(0)
    topics, directions = generator.normal(size=(300, _LENGTH)), generator.normal(size=(16, _LENGTH))
    spread = generator.normal(size=(size, 16)) @ directions + generator.normal(size=(size, _LENGTH))
    vectors = (2 * topics[generator.integers(300, size=size)] + 0.7 * spread).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _ranker(folder: Path, vectors: Any, histories: Any) -> Ranker:
    (folder / "tables").mkdir(parents=True)
    cells = pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), _LENGTH).cast(pyarrow.list_(pyarrow.float32()))
    table = pyarrow.table({"item": np.arange(len(vectors)).astype(str), "vector": cells})
    pyarrow.parquet.write_table(table, folder / "tables/items.parquet")
    examples = (
        {"id": number, "shared": {"history": [str(item)]}, "outcomes": [{"action": str(item), "event": "click"}]}
        for number, item in enumerate(histories[:200, 0].tolist())
    )
    (folder / "examples.jsonl").write_text("\n".join(map(json.dumps, examples)))
    return Ranker(algorithm, train(algorithm, folder, folder / "package.zip", allow_leaks=True))
