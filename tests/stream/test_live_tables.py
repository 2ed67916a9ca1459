"""Live tables on Apache Kafka and Redis."""

import gc
import json
import re
import shutil
import weakref
from contextlib import ExitStack
from functools import partial

import pytest
import requests
from confluent_kafka import KafkaException

from rankstream import Client, Ranker, RankstreamError
from rankstream.offline.data.table_history import TableHistory, write_history
from rankstream.offline.learning.collector import collect
from rankstream.ranking.messages.feedback import Windows
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.runner import THROUGH_SLATE, run
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.live.table_topic import TableTopic
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.tools.learning_topics import read_new
from tests.support import stock
from tests.support.cluster import Cluster, json_lines
from tests.support.servers import ROOT, RedisCluster, RedisSentinel, RedisServer, free_port, wait_until
from tests.support.stock import ROWS, Probe, ingesting, load_rows, upsert

PRICES = [row["price"] for row in ROWS.values()]


def test_a_worker_serves_each_change_and_offline_computes_what_it_served(bare, stock_package, tmp_path):
    port, data = free_port(), tmp_path / "data"
    file = stock_package.parent / "tables/stock.jsonl"
    assert json.loads(bare.run("table", "load", "stock", file, "--json").stdout)["sent"] == 4
    (tmp_path / "nobody.csv").write_text("user,age\n")
    bare.run("table", "load", "profiles", tmp_path / "nobody.csv")
    bare.publish(stock_package)
    worker = bare.worker(stock.SOURCE, "--http", port).ready()
    numbers = iter(range(10_000))

    def ranked(user="ann"):
        response = client.rank(stock.request(next(numbers), user))
        assert response.status == "ok", response.error
        return response

    def features(user="ann"):
        (audit,) = bare.reader("audits").wait_for([ranked(user).id])
        return audit["shared"] | audit["features"]

    with Client(bare.settings.brokers, prefix=bare.settings.prefix) as client:
        first = ranked()
        assert features()["price"] == PRICES
        client.feedback({"request": first.id, "action": "i1", "event": "click"})
        client.upsert("stock", "i0", ROWS["i0"] | {"price": 1.5})
        client.upsert("stock", "i1", {"price": "free"})
        wait_until(lambda: client.rank(stock.request(next(numbers))).status == "degraded")
        client.upsert("stock", "i1", ROWS["i1"])
        wait_until(lambda: client.rank(stock.request(next(numbers))).status == "ok")
        client.upsert("stock", "i3", None)
        client.upsert("profiles", "bo", {"age": 41})
        url = f"http://127.0.0.1:{port}/tables/stock/i2"
        assert "$.units" in requests.put(url, json={"units": "few"}).json()["error"]["message"]
        assert requests.put(url.replace("stock", "stok"), json={}).status_code == 404
        assert requests.put(url, json=ROWS["i2"] | {"units": 0}).status_code == 202
        wait_until(lambda: "i2" not in [entry.id for entry in ranked().ranking])
        wait_until(lambda: features()["brand_clicks"] == [0, 1, 0, None] and features("bo")["age"] == 41)
        found = features()
    assert (found["price"], found["doubled"][0], found["first_price"]) == ([1.5, 11, 12, None], 3, 1.5)
    assert found["shown"][1] > 2
    (letter,) = bare.reader("dead-letters").wait_for_count(1)
    assert (letter.key(), dict(letter.headers())["rankstream.code"]) == (b"i1", b"invalid_row")
    assert dict(letter.headers())["rankstream.message"].startswith(b"row 'i1' of stock: ")
    assert json.loads(bare.run("table", "get", "stock", "i1").stdout) == ROWS["i1"]
    assert (
        'rankstream_live_current{kind="table",name="stock"} 1'
        in requests.get(url.partition("tables")[0] + "metrics").text
    )
    listed = {table["name"]: table["rows"] for table in json.loads(bare.run("table", "list", "--json").stdout)}
    assert listed == {"profiles": 1, "stock": 3}

    audits = bare.reader("audits").wait_for(range(next(numbers)))
    bare.run("collect", "--data", data, "--flush")
    (tmp_path / "live").write_text("".join(json.dumps(audit) + "\n" for audit in audits))
    bare.run("audit", stock.SOURCE, "--data", data, "-o", tmp_path / "offline")
    assert "No feature differs." in bare.run("compare-audit", tmp_path / "live", tmp_path / "offline").stdout
    assert "every feature is as it was" in bare.run("explain", stock.SOURCE, "--data", data, "--id", first.id).stdout

    deleted = json.loads(bare.run("forget", "user=bo", "--data", data, "--json").stdout)
    assert (deleted["rows of profiles"], deleted["versions of rows"]) == (1, 1)
    ranking = ["rank", stock.SOURCE, "--parameters", stock_package, "--audit"]
    wait_until(
        lambda: (
            json_lines(bare.run(*ranking, stdin=json.dumps(stock.request(1, "bo"))).stdout)[0]["shared"]["age"] is None
        )
    )
    assert worker.stop() == 0


def test_load_sends_what_differs_and_asks_before_it_deletes_most(bare, tmp_path):
    def load(text, *options, ok=True):
        (tmp_path / "stock.csv").write_text(text)
        done = bare.run("table", "load", "stock", tmp_path / "stock.csv", "--json", *options, ok=ok)
        return json.loads(done.stdout) if ok else done.stderr

    with ingesting(bare):
        for key, row in ROWS.items():
            upsert(bare, key, json.dumps(row).encode())
        text = "Stock\nID;Brand;Units;Price\ni0;b0;5;10,0\ni1;007;5;11,5\ni2;b0;5;12\n"
        assert load(text, "--replace") == {"sent": 1, "unchanged": 2, "deleted": 1}
        assert "lacks 2 of the 3 rows" in load("id,brand,units,price\ni1,007,5,11.5\n", "--replace", ok=False)
        assert "did you mean 'stock'" in bare.run("table", "load", "stok", tmp_path / "stock.csv", ok=False).stderr
        assert "stock.csv:3: " in load("id,brand,units,price\ni1,a,1,1\ni2,a,many,1\n", ok=False)
        assert json.loads(bare.run("table", "get", "stock", "i1").stdout) == {"brand": "007", "price": 11.5, "units": 5}


def test_load_knows_a_composite_key_in_any_spelling(bare):
    bare.create("tables.pairs")
    for key in ('["u", 1]', '["u", 2]'):
        upsert(bare, key, {"n": 1}, "pairs")
    counts = TableTopic(Kafka(bare.settings), "pairs").load(lambda: [(("u", "1"), {"n": 2})], True, lambda *sizes: None)
    assert counts == {"sent": 1, "unchanged": 0, "deleted": 1}
    records = bare.reader("tables.pairs").wait_for_count(4)[2:]
    assert [(record.key(), record.value() is None) for record in records] == [(b'["u", 1]', False), (b'["u", 2]', True)]


def test_no_reading_is_older_than_an_earlier_one_when_redis_goes_back(bare, redis_server, stock_package):
    load_rows(bare)
    with ingesting(bare):
        probe = Probe(bare, stock_package)
        probe.wait_for("price", PRICES)
        redis_server.snapshot()
        for price in range(50):
            upsert(bare, "i0", ROWS["i0"] | {"price": price})
        upsert(bare, "i3", None)
        probe.wait_for("price", latest := [49, 11, 12, None])
        for fault in ("restart", "flush", "evict"):
            if fault == "restart":
                redis_server.stop()
                redis_server.start()
            else:
                redis_server.client.delete(
                    *redis_server.client.keys("*:live:stock*:[0-9]" if fault == "evict" else "*")
                )
            upsert(bare, "i1", ROWS["i1"] | {"price": (price := latest[1] + 1)})
            before, latest = latest, [49, price, 12, None]
            for reader in (probe, Probe(bare, stock_package)):
                assert all(isinstance(seen, str) or seen == before for seen in reader.wait_for("price", latest))


def test_rows_are_stale_and_still_used_once_nobody_keeps_them_current(bare, stock_package):
    load_rows(bare)
    upsert(bare, "i2", ROWS["i2"] | {"units": 0})
    with ingesting(bare, max_staleness_s=2):
        (probe := Probe(bare, stock_package)).wait_for("price", PRICES)
        current = probe.ranker.rank(stock.request(1))
    wait_until(lambda: "is stale" in probe.read("price"))
    for ranker in (probe.ranker, Probe(bare, stock_package).ranker):
        response = ranker.rank(stock.request(1))
        assert (response.status, response.error.code) == ("degraded", "stale_data")
        assert "is stale: no worker has confirmed it for 2 s" in response.error.message
        assert response.ranking == current.ranking
        assert len(response.ranking) == 3


def test_a_topic_that_is_made_anew_replaces_the_rows(bare, apache_kafka, stock_package):
    bare.create("requests", "responses", "audits")
    load_rows(bare)
    with ingesting(bare):
        (probe := Probe(bare, stock_package)).wait_for("price", PRICES)
    collect(data := bare.folder / "data", read := partial(read_new, Kafka(bare.settings)), Windows(0))
    admin, topic = apache_kafka.admin(), bare.topic("tables.stock")
    admin.delete_topics([topic])[topic].result()

    def is_made():
        try:
            return not Kafka(bare.settings).partitions(topic) and bare.create("tables.stock") is None
        except (RankstreamError, KafkaException):
            return False

    wait_until(is_made)
    with Cluster(bare.settings.brokers, None, bare.folder) as other:
        other.topic = bare.topic
        for price in range(9):
            upsert(other, "i2", {"price": price})
    with ingesting(bare):
        probe.wait_for("price", [None, None, 8, None])
    collect(data, read, Windows(0))
    table = next(table for table in stock.ALGORITHM.live_tables if table.name == "stock")
    write_history(table, data, data / "history")
    history = TableHistory(table, data / "history")
    prices = [[row and history.row(row)["price"] for row in history.versions(key).ids] for key in ("i0", "i2")]
    assert prices == [[10, None], [12, None, *range(9)]]


def test_the_manual_s_redis_permissions_are_enough(apache_kafka, redis_server, stock_package, tmp_path):
    (rules,) = re.findall(r"ACL SETUSER rankstream on >PASSWORD (.*)", (ROOT / "docs/operations.md").read_text())
    redis_server.client.execute_command(
        "ACL", "SETUSER", "u", "on", ">p", *rules.replace("rank:", "t????????:").split()
    )
    with (
        Cluster(apache_kafka.address, redis_server.url.replace("//", "//u:p@"), tmp_path) as cluster,
        ingesting(cluster),
    ):
        load_rows(cluster)
        cluster.send({"request": 1, "action": "i0", "event": "click"}, topic="feedback")
        (probe := Probe(cluster, stock_package)).wait_for("clicks", [1, 0, 0, 0])
        probe.wait_for("price", PRICES)
    assert not redis_server.client.acl_log()


@pytest.mark.parametrize("kind", ["cluster", "sentinel", "valkey"])
def test_all_that_is_kept_in_redis_works_on(kind, apache_kafka, redis_server, stock_package, toy_package, tmp_path):
    if kind == "valkey" and not shutil.which("valkey-server"):
        pytest.skip("needs valkey-server")
    kinds = {
        "cluster": RedisCluster,
        "sentinel": RedisSentinel,
        "valkey": lambda f: RedisServer(f, program="valkey-server"),
    }
    with ExitStack() as stack:
        redis = stack.enter_context(kinds[kind](tmp_path / kind))
        cluster = stack.enter_context(Cluster(apache_kafka.address, redis.url, tmp_path))
        package_id, store = cluster.publish(toy_package).state.parameters, cluster.stores.cache
        assert store.open(package_id).fetch({"items": ["i1", "none"]})["items"][1] is None
        store.announce("w", b"beat", 60)
        assert store.heartbeats() == [b"beat"]
        load_rows(cluster)
        for name in ("one", "two"):
            stack.enter_context(ingesting(cluster, name=name))
        (probe := Probe(cluster, stock_package)).wait_for("price", PRICES)
        for number in (1, 2):
            cluster.send(
                {"request": number, "action": "i0", "event": "click", "keys": {"user": "ann", "brand": "b0"}},
                topic="feedback",
            )
            upsert(cluster, "i0", ROWS["i0"] | {"price": number})
            probe.wait_for("brand_clicks", [number, 0, number, 0])
            probe.wait_for("first_price", number)
            if number == 1 and kind != "valkey":
                redis.fail_over()
        assert json.loads(cluster.run("forget", "user=ann", "--no-log", "--json").stdout)["counters"] == 1
        store.retain([])
        assert not store.has(package_id)
        if kind == "cluster":
            with pytest.raises(RankstreamError, match=r"redis[+]cluster://"):
                type(store)(redis.primary.url, "x").run([("GET", key) for key in "abcdef"])


def test_a_batch_that_has_read_live_data_is_freed_without_the_garbage_collector(redis_server, stock_package):
    store = RedisStore(redis_server.url, "freed")
    rows = {"stock": ROWS, "profiles": {"ann": {"age": 30.0}}}
    for table in stock.ALGORITHM.live_tables:
        stock.fill_table(store, table, rows[table.name])
    stock.direct_counting(store, stock.ALGORITHM.counter_tables)
    ranker = Ranker(stock.ALGORITHM, stock_package, redis=redis_server.url, prefix="freed")
    gc.disable()
    try:
        for _ in range(2):  # Compiling a kernel leaves garbage of its own.
            batch = run(Batch.of(ranker.bound, [ranker.decode(stock.request(1))]), THROUGH_SLATE)
        frame = weakref.ref(batch.features.frame)
        del batch
        assert frame() is None
    finally:
        gc.enable()
