"""CPU per request, from bytes in to bytes out, with no Kafka: audits off, caches warm."""

from collections.abc import Sequence
from functools import partial

import catboost
import msgpack
import numpy as np

from benchmarks.baselines import Pandas, Plain, Tuned
from benchmarks.measuring import Side, check_equal, cpu_us, in_batches, one_by_one
from benchmarks.workload import Workload
from rankstream.demo.shop import algorithm as shop
from rankstream.models.ranker import Ranker
from rankstream.models.stores.redis import RedisStore


def measure(workload: Workload, rounds: int) -> dict[str, float]:
    model, url = str(workload.model_file), workload.redis_url
    ranker = Ranker(shop.algorithm, RedisStore(url, "rank").open(workload.package.id))
    in_batches(ranker, 1)(workload.every_item())
    tuned = Tuned(model, url, workload.catalogue)

    def fresh(count: int) -> partial[list[bytes]]:
        return partial(workload.requests, count)

    sides = {
        "pandas": Side(one_by_one(Pandas(model, url).answer), fresh(8)),
        "plain": Side(one_by_one(Plain(model, url).answer), fresh(32)),
        "tuned": Side(one_by_one(tuned.answer), fresh(64)),
        "batch_1": Side(in_batches(ranker, 1), fresh(128)),
        "batch_32": Side(in_batches(ranker, 32), fresh(320)),
        "batch_32_audited": Side(in_batches(ranker, 32, audit_rate=1), fresh(160)),
    }
    sample = workload.requests(64)
    expected = sides["plain"].answer(sample)
    for name, side in sides.items():
        check_equal(name, side.answer(sample), expected)
    return cpu_us(sides | {"catboost": _scoring_alone(workload, tuned)}, rounds)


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
