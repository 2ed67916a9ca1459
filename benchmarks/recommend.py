"""CPU for a request with no actions, on Diginetica. `plain` is the `implicit` library's ALS, for a new user."""

import random

import msgpack
import numpy as np
import pandas
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.interactions import diginetica_cases, diginetica_ranker, liked_matrix, public_data
from benchmarks.measuring import Side, cpu_us, in_batches, one_by_one
from benchmarks.workload import Workload

_TOP = 20


def measure(workload: Workload, rounds: int) -> dict[str, float]:
    """ALS is given each history as its sparse row, so it pays for no decoding and no encoding."""
    folder = workload.folder / "recommend"
    ranker, _ = diginetica_ranker(folder, _sized_for_candidates)
    cases, generator = diginetica_cases(), random.Random(0)
    clicks = pandas.read_csv(public_data() / "diginetica/train.csv.gz", dtype=str)
    matrix, _, items = liked_matrix(clicks["session_id"], clicks["item_id"])

    def requests() -> list[bytes]:
        return [msgpack.packb({"id": 1, "top_k": _TOP} | case.request) for case in generator.sample(cases, 256)]

    def rows() -> list[sparse.csr_matrix]:
        histories = (items.get_indexer(case.request["shared"]["history"]) for case in generator.sample(cases, 256))
        return [sparse.csr_matrix((np.ones(len(at), np.float32), (0 * at, at)), (1, len(items))) for at in histories]

    def recommend(row: sparse.csr_matrix) -> bytes:
        ids, _ = model.recommend(0, row, _TOP, filter_already_liked_items=False, recalculate_user=True)
        return bytes(ids)

    ranker.rank_many([{"id": 1} | case.request for case in cases[:: len(cases) // 64]])
    counts = [len(ranker.audit({"id": 1} | case.request).actions) for case in generator.sample(cases, 256)]
    in_batches(ranker.bound, 32)(
        [msgpack.packb({"id": 1} | case.request) for case in cases[::3]]
    )  # It fills the cache.
    with threadpool_limits(1):
        model = AlternatingLeastSquares(128, iterations=3, random_state=0, num_threads=1)
        model.fit(matrix, show_progress=False)
        sides = {"plain": Side(one_by_one(recommend), rows)}
        sides |= {f"batch_{size}": Side(in_batches(ranker.bound, size), requests) for size in (1, 32)}
        return cpu_us(sides, rounds) | {"candidates": round(float(np.mean(counts)))}


def _sized_for_candidates(source: str) -> str:
    """The sources overlap, so `init`'s sizes give fewer candidates than the workload's 200."""
    return source.replace("size=100", "size=200").replace("size=20)", "size=45)", 1)
