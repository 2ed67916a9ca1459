"""CPU per request, from bytes in to bytes out, with no Kafka: audits off, caches warm."""

import statistics
from collections.abc import Sequence
from functools import partial

import catboost
import msgpack
import numpy as np

from benchmarks import plain_functions
from benchmarks.baselines import Pandas, Plain, Tuned
from benchmarks.measuring import Side, check_equal, cpu_us, in_batches, one_by_one
from benchmarks.workload import Workload
from rankstream.demo.shop import algorithm as shop
from rankstream.features.runtime.stats import BatchStats
from rankstream.ranking.pipeline import runner
from rankstream.ranking.pipeline.routes import Routes

_STAGES = ("decode", "features", "score", "encode")


def measure(workload: Workload, rounds: int) -> dict[str, float]:
    model, url = str(workload.model_file), workload.redis_url
    bound, functions = workload.program(shop.algorithm), workload.program(plain_functions.algorithm)
    tuned = Tuned(model, url, workload.catalogue)

    def fresh(count: int) -> partial[list[bytes]]:
        return partial(workload.requests, count)

    sides = {
        "pandas": Side(one_by_one(Pandas(model, url).answer), fresh(8)),
        "plain": Side(one_by_one(Plain(model, url).answer), fresh(32)),
        "tuned": Side(one_by_one(tuned.answer), fresh(64)),
        "batch_1": Side(in_batches(bound, 1), fresh(128)),
        "batch_32": Side(in_batches(bound, 32), fresh(320)),
        "batch_32_audited": Side(in_batches(bound, 32, audit_rate=1), fresh(160)),
        "plain_functions": Side(in_batches(functions, 32), fresh(96)),
    }
    check_equal(sides, workload.requests(64))
    return cpu_us(sides | {"catboost": _scoring_alone(workload, tuned)}, rounds)


def stages(workload: Workload, rounds: int) -> dict[str, dict[str, float]]:
    """Where a request's time goes, by the clocks behind the worker's own metrics."""
    programs = {shop.algorithm.name: workload.program(shop.algorithm)}
    cases = {"batch_1": (1, 0), "batch_32": (32, 0), "batch_32_audited": (32, 1)}
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, (size, audit_rate) in cases.items():
            routes, stats = Routes(programs, audit_rate=audit_rate), BatchStats()
            records = [(value, None) for value in workload.requests(256)]
            for start in range(0, len(records), size):
                stats.lap("other")
                runner.answer(records[start : start + size], routes, stats)
            samples[name].append({stage: seconds / len(records) * 1e6 for stage, seconds in stats.seconds.items()})
    return {
        name: {stage: round(statistics.median(one[stage] for one in rows)) for stage in _STAGES}
        for name, rows in samples.items()
    }


def scaling(workload: Workload, rounds: int) -> dict[str, dict[str, float]]:
    bound = workload.program(shop.algorithm)
    shapes = {"usual": (100, 50), "actions_1000": (1000, 50), "history_500": (100, 500)}
    return {
        f"batch_{size}": cpu_us(
            {
                name: Side(in_batches(bound, size), partial(workload.requests, 64, *shape))
                for name, shape in shapes.items()
            },
            rounds,
        )
        for size in (1, 32)
    }


def _scoring_alone(workload: Workload, tuned: Tuned) -> Side:
    """`predict` on prebuilt pools of 3,200 rows."""
    pools: list[catboost.Pool] = []

    def requests() -> list[bytes]:
        values = workload.requests(128)
        pools.clear()
        for start in range(0, len(values), 32):
            arrays = [tuned.arrays(r["shared"], r["actions"]) for r in map(msgpack.unpackb, values[start : start + 32])]
            numbers, categories = map(np.concatenate, zip(*arrays, strict=True))
            pools.append(catboost.Pool(catboost.FeaturesData(np.asfortranarray(numbers), categories), thread_count=1))
        return values

    def predict(values: Sequence[bytes]) -> list[bytes]:
        for pool in pools:
            tuned.model.predict(pool, "RawFormulaVal", thread_count=1)
        return []

    return Side(predict, requests)
