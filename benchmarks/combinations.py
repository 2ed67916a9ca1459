"""What CatBoost's combinations of categories (`max_ctr_complexity`) gain, and what they cost."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.measuring import Side, cpu_us, in_batches
from benchmarks.workload import Workload
from rankstream import Ranker, train
from rankstream.demo.shop import algorithm as shop
from rankstream.offline.metrics import ndcg


def measure(workload: Workload, rounds: int) -> dict[str, Any]:
    """The simulated clicks do depend on pairs: region with category, and device with colour."""
    folder = workload.folder / "combinations"
    workload.shop.write(folder, examples=8_000)
    later = [example for _ in range(4_000) if (example := workload.shop.example())["outcomes"]]
    sides, qualities = {}, {}
    for size in ("1", "2", "4"):
        settings = {"model.max_ctr_complexity": int(size)}
        package = train(shop.algorithm, folder, folder / f"{size}.zip", hyperparameters=settings)
        ranker = Ranker(shop.algorithm, package)
        qualities[size] = np.array([_quality(ranker, example) for example in later])
        sides[size] = Side(in_batches(workload.program(shop.algorithm, package), 32), partial(workload.requests, 256))
    return {
        size: {
            "cpu_us": cpu,
            "ndcg@10": round(qualities[size].mean(), 4),
            "gain_standard_error": round((qualities[size] - qualities["1"]).std() / len(later) ** 0.5, 4),
        }
        for size, cpu in cpu_us(sides, rounds).items()
    }


def _quality(ranker: Ranker, example: dict[str, Any]) -> float | None:
    clicked = {outcome["action"] for outcome in example["outcomes"]}
    gains = np.array([entry.id in clicked for entry in ranker.rank(example).ranking], float)
    return ndcg(gains, -np.arange(len(gains)), np.zeros(len(gains))).value
