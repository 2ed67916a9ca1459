"""Tables with a history, as training, packages and a ranker see them."""

import gzip
import json

import msgpack
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankstream import (
    Action,
    Algorithm,
    CatBoost,
    Embedding,
    FeatureGraph,
    InvalidMessage,
    Ranker,
    RankstreamError,
    pack,
    train,
)
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import Log
from rankstream.offline.debugging.audits import audits_as_trained
from rankstream.offline.importers.metarank import import_metarank
from rankstream.offline.materialize.materializer import Materializer
from rankstream.ranking.formats.row_keys import read_key, write_key
from rankstream.ranking.formats.rows import RowDecoder, read_row
from tests.support import stock
from tests.support.cluster import run
from tests.support.toy import START_MS, write_lines


def priced(live):
    graph = FeatureGraph(action=Action)
    prices = graph.table("prices", live=live, price=float)
    graph.numerical("price", prices[graph.action.id].price)
    graph.numerical("of_a", prices["a"].price)
    graph.numerical(prices[graph.action.id].price, name="again")(lambda price: price)
    return Algorithm("priced", version="1", features=graph, model=CatBoost("RMSE", iterations=3))


def write(folder, table, examples):
    (folder / "tables").mkdir(parents=True, exist_ok=True)
    (folder / "tables/prices.csv").write_text(table)
    usual = {"actions": [{"id": "a"}, {"id": "b"}], "outcomes": [{"action": "a", "event": "click"}]}
    lines = (json.dumps({"id": number} | usual | example) + "\n" for number, example in enumerate(examples))
    (folder / "examples.jsonl").write_text("".join(lines))
    return folder


def as_trained(algorithm, data, scratch):
    audits = b"".join(audits_as_trained(Materializer(algorithm, Log(data), scratch))).splitlines()
    return [audit["shared"] | audit["features"] for audit in map(json.loads, audits)]


@settings(max_examples=12)
@given(
    st.dictionaries(st.tuples(st.sampled_from("ab"), st.integers(0, 4)), st.none() | st.integers(1, 99), max_size=6),
    st.booleans(),
)
def test_each_example_sees_the_latest_version_from_before_its_time(tmp_path_factory, versions, live):
    rows = [f"{key},{price or ''},{START_MS + at},{price is None}\n" for (key, at), price in versions.items()]
    table = "id,price,valid_from,deleted\nc,1,,\n" + "".join(rows)
    data = write(tmp_path_factory.mktemp("data"), table, [{"timestamp": START_MS + at} for at in range(6)])
    for now, found in enumerate(as_trained(priced(live), data, tmp_path_factory.mktemp("scratch"))):
        known = {key: price for (key, at), price in sorted(versions.items()) if at < now}
        assert found["price"] == found["again"] == [known.get("a"), known.get("b")]
        assert found["of_a"] == known.get("a")


HISTORY = "Prices\nValid From;SKU;Price\n2023-06-01;a;1,5\n2023-06-01;b;2\n2023-11-14 22:13:50;a;3\n2024-06-01;a;4\n"
EXAMPLES = [{"timestamp": START_MS + 1000 * number} for number in range(80)]
ASKED = {"id": 1, "actions": [{"id": "a"}, {"id": "b"}]}


def test_a_package_holds_the_versions_of_the_end_of_its_training(tmp_path):
    data, algorithm = write(tmp_path, HISTORY, EXAMPLES), priced(live=False)
    for until, price in ((None, 4), (START_MS + 70_000, 3)):
        package = train(algorithm, data, tmp_path / "p.zip", until=until, allow_leaks=True)
        assert Ranker(algorithm, package).audit(ASKED).features["price"] == [price, 2]
    # The same package serves once its table is declared live.
    assert Ranker(priced(live=True), package, data=data).audit(ASKED).features["price"] == [4, 2]


def test_a_live_table_is_in_no_package_and_a_ranker_must_be_given_it(tmp_path):
    data, algorithm = write(tmp_path, HISTORY, EXAMPLES), priced(live=True)
    package = train(algorithm, data, tmp_path / "p.zip", allow_leaks=True)
    assert (package.manifest.tables, list(package.manifest.live_tables)) == ({}, ["prices"])
    with pytest.raises(RankstreamError, match="reads the live table 'prices'; give it"):
        Ranker(algorithm, package)
    with pytest.raises(RankstreamError, match="is live, and so in no package"):
        pack(algorithm, package, tmp_path / "q.zip", tables={"prices": data / "tables/prices.csv"})
    packed = pack(algorithm, package, tmp_path / "q.zip")
    ranker = Ranker(algorithm, packed, tables={"prices": data / "tables/prices.csv"})
    assert [ranker.audit(ASKED | {"timestamp": at}).features["price"][0] for at in (START_MS, None)] == [1.5, 4]


def test_goldens_notice_changed_code_on_a_live_table(stock_package, tmp_path):
    (tmp_path / "other.py").write_text(stock.SOURCE.read_text().replace("2 * price", "3 * price"))
    with pytest.raises(RankstreamError, match="'doubled'"):
        Ranker(tmp_path / "other.py", Package(stock_package), data=stock_package.parent)


def test_the_version_that_a_request_logged_wins_and_a_bad_row_is_passed_over(tmp_path):
    changes = [("a", 10, {"price": 2}), ("a", 20, {"price": "x"}), ("a", 30, {"price": 3}), ("b", 30, {"price": 7})]
    lines = [
        {"key": key, "valid_from": START_MS + at, "version": n, "row": row} for n, (key, at, row) in enumerate(changes)
    ]
    late = {"timestamp": START_MS + 31, "tables": {"prices": {"versions": [0], "unknown": ["b"]}}}
    data = write(tmp_path / "data", "id,price\na,1\n", [{"timestamp": START_MS + at} for at in (5, 25, 31)] + [late])
    (data / "tables/prices.collected").mkdir()
    (data / "tables/prices.collected/part-0.jsonl.gz").write_bytes(
        gzip.compress(msgspec.json.Encoder().encode_lines(lines))
    )
    assert [found["price"] for found in as_trained(priced(live=True), data, tmp_path)] == [
        [1, None],
        [2, None],
        [3, 7],
        [2, None],
    ]


@pytest.mark.parametrize(
    ("table", "examples", "message"),
    [
        ("id,price,valid_from\na,1,17\n", EXAMPLES, "prices.csv:2.*no date or Unix time"),
        ("id,price,valid_from\na,1,2025-01-01\n", [{}], "needs examples with a timestamp"),
        ("id,price\na,1\na,2\n", EXAMPLES, "prices.csv:3: the key 'a' is in several rows"),
    ],
)
def test_a_history_that_could_be_misread_is_refused(tmp_path, table, examples, message):
    with pytest.raises(RankstreamError, match=message):
        as_trained(priced(live=True), write(tmp_path, table, examples), tmp_path)


TABLE = FeatureGraph(action=Action).table("t", live=True, n=int, s=str, tags=tuple[str, ...], v=Embedding(2))


def test_a_row_is_read_in_its_declared_types():
    assert RowDecoder(TABLE).cells({"n": 3.0, "s": 7, "tags": [1, "a"], "other": {}}).values == [
        3,
        "7",
        ["1", "a"],
        None,
    ]


@pytest.mark.parametrize(
    "row", [[1], {"n": 1.5}, {"n": 2**63}, {"v": [1]}, {"v": [1, float("nan")]}, {"tags": "a"}, {"after": {"n": 1}}]
)
def test_a_bad_row_is_refused(row):
    with pytest.raises(InvalidMessage):
        RowDecoder(TABLE).cells(read_row(msgpack.packb(row)))


@given(st.lists(st.text() | st.integers(0, 99), min_size=1, max_size=3))
def test_a_key_comes_back_as_text(parts):
    texts = tuple(map(str, parts))
    assert read_key(write_key(tuple(parts)), [""] * len(parts)) == (texts if len(parts) > 1 else texts[0])


def test_an_example_of_metarank_s_does_not_see_a_later_item_event(tmp_path):
    def item(at, price):
        return {
            "event": "item",
            "id": f"e{at}",
            "timestamp": START_MS + at,
            "item": "a",
            "fields": [{"name": "price", "value": price}],
        }

    def ranking(at):
        return {"event": "ranking", "id": f"r{at}", "timestamp": START_MS + at, "user": "u", "items": [{"id": "a"}]}

    events = write_lines(tmp_path / "events.jsonl", [item(0, 1), ranking(10), item(20, 2), ranking(30)])
    import_metarank([events], data := tmp_path / "data")
    (data / "tables/items.parquet").rename(data / "tables/prices.parquet")
    assert [found["price"] for found in as_trained(priced(live=False), data, tmp_path)] == [[1], [2]]


@pytest.mark.slow
def test_a_backtest_runs_on_a_live_table(tmp_path):
    data = stock.write_data(tmp_path / "data", count=300)
    options = ("--windows", 1, "--processes", 1, "--json")
    report = json.loads(run("backtest", stock.SOURCE, "--data", data, *options).stdout)
    assert report["requests"] > 0
    assert report["results"][-1]["metrics"]["ndcg@10"] > report["results"][0]["metrics"]["ndcg@10"]
