"""What every source of packaged rows must do."""

import time

import numpy as np
import pyarrow.parquet
import pytest

from rankstream import Action, Algorithm, CatBoost, Embedding, FeatureGraph, train
from rankstream.features import length
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import Log
from rankstream.offline.debugging.literals import Literals
from rankstream.offline.materialize.materializer import Materializer
from tests.support import toy

ITEMS = {
    "i1": {"name": "é", "count": 2**60 + 1, "price": 0.1, "new": True, "tags": ["a", "b"], "vector": [1.0, 2.0]},
    "7": dict.fromkeys(("name", "count", "price", "new", "tags", "vector")),
}
PAIRS = {("i1", "7"): {"units": 3}}
GRAPH = FeatureGraph(action=Action)
COLUMNS = {"name": str, "count": int, "price": float, "new": bool, "tags": tuple[str, ...], "vector": Embedding(2)}
GRAPH.numerical("tags", length(GRAPH.table("items", COLUMNS)[GRAPH.action.id].tags))
GRAPH.numerical("units", GRAPH.table("pairs", key=("a", "b"), units=int)[GRAPH.action.id, 7].units)
ALGORITHM = Algorithm("rows", version="1", features=GRAPH, model=CatBoost(iterations=2))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = toy.write_data(tmp_path_factory.mktemp("rows"))
    (folder / "tables/items.csv").unlink()
    rows = pyarrow.Table.from_pylist([{"id": key, **row} for key, row in ITEMS.items()])
    pyarrow.parquet.write_table(rows, folder / "tables/items.parquet")
    (folder / "tables/pairs.csv").write_text("a,b,units\ni1,7,3\n")
    train(ALGORITHM, folder, folder / "p.zip")
    return folder


@pytest.fixture(params=["package", pytest.param("redis", marks=pytest.mark.server), "data directory", "literals"])
def store(request, data, tmp_path):
    package = Package(data / "p.zip")
    if request.param == "redis":
        (redis := request.getfixturevalue("redis_store")).put(package)
        return redis.open(package.id)
    if request.param == "data directory":
        return Materializer(ALGORITHM, Log(data), tmp_path).evaluator().bound.sources["items"]
    return (
        package
        if request.param == "package"
        else Literals(ALGORITHM, tables={"items": ITEMS, "pairs": PAIRS}).bound.sources["items"]
    )


def plain(row):
    return row and {name: list(value) if isinstance(value, np.ndarray) else value for name, value in row.items()}


def test_rows_come_in_the_order_of_their_keys_with_every_type_as_it_was(store):
    found = store.fetch({"items": ["7", "i1", "7"]})
    assert list(map(plain, found["items"])) == [ITEMS["7"], ITEMS["i1"], ITEMS["7"]]


def test_an_unknown_key_has_no_row(store):
    assert store.fetch({"items": ["", "07", "I1"]}) == {"items": [None] * 3}


def test_several_tables_and_composite_keys_come_at_once(store):
    found = store.fetch({"pairs": [("7", "i1"), ("i1", "7")], "items": []}, time.time() + 60)
    assert found == {"pairs": [None, {"units": 3}], "items": []}
