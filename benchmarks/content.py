"""CPU per request with text and embedding features."""

import shutil
from functools import partial

import numpy as np
import pyarrow
import pyarrow.parquet

from benchmarks import content_algorithm
from benchmarks.baselines import PlainWithContent
from benchmarks.measuring import Side, check_equal, cpu_us, in_batches, one_by_one
from benchmarks.workload import ALL_TREES, Workload
from rankstream import train
from rankstream.models.backends.info import model_member
from rankstream.ranking.algorithms.hyperparameters import MAIN_MODEL


def measure(workload: Workload, rounds: int) -> dict[str, float]:
    folder = workload.folder / "content"
    shutil.copytree(workload.folder / "tables", folder / "tables")
    shutil.copy(workload.folder / "examples.jsonl.gz", folder)
    titles, vectors = _content(workload)
    table = pyarrow.table({"id": list(workload.catalogue), "title": titles, "vector": list(vectors)})
    pyarrow.parquet.write_table(table, folder / "tables/content.parquet")
    package = train(content_algorithm.algorithm, folder, folder / "content.zip", hyperparameters=ALL_TREES)

    rows = zip(workload.catalogue.items(), titles, vectors, strict=True)
    rows = {item: row | {"title": title, "vector": vector.tobytes()} for (item, row), title, vector in rows}
    workload.store_for_plain(rows, PlainWithContent.key_prefix)
    (folder / "model.cbm").write_bytes(package.read(model_member(MAIN_MODEL)))
    plain = PlainWithContent(str(folder / "model.cbm"), workload.redis_url)

    bound = workload.program(content_algorithm.algorithm, package)
    sides = {
        "plain": Side(one_by_one(plain.answer), partial(workload.requests, 32)),
        "batch_1": Side(in_batches(bound, 1), partial(workload.requests, 32)),
        "batch_32": Side(in_batches(bound, 32), partial(workload.requests, 128)),
    }
    check_equal(sides, workload.requests(64))
    return cpu_us(sides, rounds)


def _content(workload: Workload) -> tuple[list[str], np.ndarray]:
    """Both follow the brand and the category, as clicks do, so that the model uses them."""
    random, rows = np.random.default_rng(0), list(workload.catalogue.values())
    words = (random.zipf(1.3, (len(rows), 4)) % 2_000).tolist()
    titles = [
        " ".join([row["brand"].replace("-", ""), row["category"].replace("-", ""), *(f"Word{n}" for n in own)])
        for row, own in zip(rows, words, strict=True)
    ]
    vectors = random.normal(size=(len(rows), 384))
    for attribute in ("brand", "category"):
        values, codes = np.unique([row[attribute] for row in rows], return_inverse=True)
        vectors += random.normal(size=(len(values), 384))[codes]
    return titles, vectors.astype(np.float32)
