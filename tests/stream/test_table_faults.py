"""Live tables on Apache Kafka and Redis, when producers, brokers and workers do what they really do."""

import json
import random
import shutil
import time
from contextlib import ExitStack

import msgpack
import requests
from confluent_kafka import Producer
from hypothesis import given, settings
from hypothesis import strategies as st

from rankstream import Ranker, train
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.stream.telemetry.live import warnings_of
from tests.support import stock, toy
from tests.support.cluster import Cluster
from tests.support.servers import free_port, wait_until
from tests.support.stock import ROWS, Probe, ingesting, load_rows, upsert, variant

PRICES = [row["price"] for row in ROWS.values()]


def catch_up(live):
    """Wait until every view has all that was sent before now."""
    asked_s = time.time()
    wait_until(
        lambda: all(
            status.is_current and status.staleness_s + 0.01 < time.time() - asked_s for status in live.statuses()
        )
    )


def transactional(cluster):
    producer = Producer(
        {"bootstrap.servers": cluster.settings.brokers, "transactional.id": cluster.settings.prefix, "log_level": 0}
    )
    producer.init_transactions(60)
    return producer


STEPS = (
    ["row"] * 6
    + ["delete"] * 2
    + ["bad", "committed", "aborted", "add partition", "compact", "flush", "evict", "restart"]
)


@settings(max_examples=3)
@given(st.integers())
def test_every_ok_response_is_what_a_plain_dictionary_gives(apache_kafka, redis_server, stock_package, tmp_path, seed):
    generator, prices, stale, partitions = random.Random(seed), {}, set(), 1
    with Cluster(apache_kafka.address, redis_server.url, tmp_path) as cluster, ExitStack() as running:
        load_rows(cluster)
        prices |= dict(zip(ROWS, PRICES, strict=True))
        options = {"bootstrap.servers": apache_kafka.address, "topic.metadata.refresh.interval.ms": 100, "log_level": 0}
        producers = [Producer(options | {"partitioner": name}) for name in ("consistent", "murmur2", "fnv1a", "random")]
        in_transaction, topic = transactional(cluster), cluster.topic("tables.stock")
        live = running.enter_context(ingesting(cluster, max_staleness_s=2))
        probe, time_ms = Probe(cluster, stock_package), round(time.time() * 1000)
        for number, step in enumerate(generator.sample(STEPS * 2, 2 * len(STEPS))):
            key, price = generator.choice(list(ROWS)), 100.0 + number
            value = {"delete": None, "bad": b'{"price": "free"}'}.get(step, msgpack.packb({"price": price}))
            if step in ("row", "delete", "bad"):
                generator.choice(producers).produce(topic, value, key, timestamp=time_ms + number)
                assert not any(producer.flush(60) for producer in producers)
            elif step in ("committed", "aborted"):
                in_transaction.begin_transaction()
                in_transaction.produce(topic, value, key, timestamp=time_ms + number)
                in_transaction.flush(60)
                (in_transaction.commit_transaction if step == "committed" else in_transaction.abort_transaction)(60)
            elif step == "add partition":
                cluster.add_partitions("tables.stock", partitions := partitions + 2)
            elif step == "compact":
                cluster.compact("tables.stock")
            elif step == "restart":
                running.close()
                live = running.enter_context(ingesting(cluster, max_staleness_s=2))
            if step in ("row", "delete", "committed"):
                prices[key], stale = None if step == "delete" else price, stale - {key}
            stale |= {key} if step == "bad" else set()
            if step in ("flush", "evict"):
                assert_serves(probe, live, prices, stale)
                keys = redis_server.client.keys(f"{cluster.settings.prefix}:*stock*")
                redis_server.client.delete(*(keys if step == "flush" else generator.sample(keys, 5)))
                for reader in (probe, Probe(cluster, stock_package)):
                    seen = reader.read("price")
                    assert isinstance(seen, str) or (seen == list(prices.values()) and not stale)
        assert_serves(probe, live, prices, stale)
        for key in stale:
            upsert(cluster, key, {"price": prices[key]}, timestamp=time_ms + 10**6)
        assert_serves(probe, live, prices, set())


def assert_serves(probe, live, prices, stale):
    catch_up(live)
    if stale:
        wait_until(
            lambda: any(f"row {key!r}" in str(probe.read("price")) for key in stale), what=lambda: probe.read("price")
        )
    else:
        probe.wait_for("price", list(prices.values()))


def test_load_and_forget_reach_a_key_in_whichever_partition(bare, redis_server, stock_package, tmp_path):
    bare.create("tables.stock", "tables.profiles")
    users = [f"u{number}" for number in range(6)]
    for table in ("stock", "profiles"):
        bare.add_partitions(f"tables.{table}", 6)
    for key, row in ROWS.items():
        for partition in range(6):  # As producers with different partitioners and fast clocks would leave it.
            upsert(bare, key, row, partition=partition, timestamp=round(time.time() * 1000) + 60_000)
    for user in users:
        upsert(bare, user, {"age": 30}, "profiles")
    (tmp_path / "stock.csv").write_text("id,units,price,brand\n" + "".join(f"{key},0,1,b\n" for key in ROWS))
    with ingesting(bare) as live:
        assert "'stock' has 4 keys in several partitions" in next(warnings_of(live.statuses()))
        bare.run("table", "load", "stock", tmp_path / "stock.csv")
        for user in users:
            bare.run("forget", f"user={user}", "--no-log")
    for table in ("stock", "profiles"):
        bare.compact(f"tables.{table}", drops_deletes=True)
    redis_server.client.flushall()
    with ingesting(bare):
        probe = Probe(bare, stock_package)
        assert probe.read("price") == [1] * 4
        assert [probe.read("age", user) for user in users] == [None] * 6


def test_load_follows_the_dates_and_the_deletes_of_a_file(bare, tmp_path):
    load_rows(bare)
    rows = "i0,1,2020-01-01,2999-01-01\ni0,2,2999-01-01,\ni1,3,2020-01-01,2022-01-01\n"
    for number, text in enumerate([f"id,price,valid_from,valid_to\n{rows}", "id,price,is_deleted\ni2,1,true\n"]):
        (tmp_path / f"{number}.csv").write_text(text)
        bare.run("table", "load", "stock", tmp_path / f"{number}.csv")
    found = [bare.run("table", "get", "stock", key, ok=None).stdout for key in ROWS]
    assert [text and json.loads(text)["price"] for text in found] == [1, "", "", ROWS["i3"]["price"]]


def test_a_record_behind_an_open_transaction_makes_its_table_stale(bare, stock_package):
    load_rows(bare)
    with ingesting(bare, max_staleness_s=2) as live:
        (probe := Probe(bare, stock_package)).wait_for("price", PRICES)
        other = transactional(bare)
        other.begin_transaction()
        other.produce(bare.topic("tables.stock"), b"{}", "other")
        other.flush(60)
        upsert(bare, "i0", ROWS["i0"] | {"price": 1})
        wait_until(lambda: "is stale" in probe.read("price"), 20)
        assert [status.lag for status in live.statuses() if status.name == "stock"] == [2]
        other.abort_transaction(60)
        probe.wait_for("price", [1, *PRICES[1:]])


def test_a_bad_row_keeps_its_readers_stale_through_compaction_and_a_rebuild(bare, redis_server, stock_package):
    load_rows(bare)
    with ingesting(bare) as live:
        probe = Probe(bare, stock_package)
        upsert(bare, "i3", {"price": "free"})
        upsert(bare, b"\0\0\0\0\1x", ROWS["i0"])
        bare.send(b"\x02", topic="tables.stock", key=b"\x04i0", headers={"__key_schema_id": b"\1" + bytes(16)})
        wait_until(lambda: "row 'i3' of live table 'stock' is stale" in probe.read("price"))
        response = probe.ranker.rank(stock.request(1))
        assert (response.error.code, len(response.ranking)) == ("stale_data", 4)
        assert probe.ranker.rank(stock.request(1) | {"actions": [{"id": "i2"}]}).status == "ok"
        bare.compact("tables.stock")
        redis_server.client.flushall()
        wait_until(lambda: "row 'i3'" in Probe(bare, stock_package).read("price"))
        wait_until(
            lambda: any("'stock' has 3 keys whose latest" in warning for warning in warnings_of(live.statuses()))
        )
        upsert(bare, "i3", ROWS["i3"])
        probe.wait_for("price", PRICES)
    causes = sorted({dict(letter.headers())["rankstream.message"].decode() for letter in bare.records("dead-letters")})
    assert len(causes) == 3
    assert "is binary" in causes[0]
    assert "row 'i3'" in causes[1]
    assert "in the header __key_schema_id" in causes[2]


def test_deletes_that_a_topic_drops_while_no_worker_runs_are_not_missed(bare, stock_package):
    load_rows(bare)
    upsert(bare, "last", ROWS["i0"])
    with ingesting(bare):
        stopped_s = time.time()
    upsert(bare, "i3", None)
    bare.compact("tables.stock", drops_deletes=True)
    wait_until(lambda: time.time() > stopped_s + 3)  # A shorter absence never counts.
    with ingesting(bare):
        assert Probe(bare, stock_package).read("price") == [*PRICES[:3], None]


def test_a_worker_waits_for_a_table_that_had_rows_in_training(bare, stock_package, tmp_path):
    port = free_port()
    bare.publish(stock_package)
    bare.create("tables.offers")
    upsert(bare, "i0", ROWS["i0"], "offers")
    worker = bare.worker(stock.SOURCE, "--http", port)
    worker.wait_for(lambda heartbeat: "live table 'stock' had rows in training" in (heartbeat.trouble or ""))
    assert requests.get(f"http://127.0.0.1:{port}/readyz").status_code == 503
    assert "warning: live table 'stock'" in bare.run("publish", stock_package).stderr
    response = Ranker(stock.ALGORITHM, stock_package, redis=bare.settings.redis, prefix=bare.settings.prefix).rank(
        stock.request(1)
    )
    assert (response.error.code, response.ranking) == ("lookup_failed", [])
    assert requests.put(f"http://127.0.0.1:{port}/tables/stock/i0", json=ROWS["i0"]).status_code == 202
    assert requests.put(f"http://127.0.0.1:{port}/tables/stock/%00%00%00%00%01x", json={}).status_code == 400
    (tmp_path / "nobody.csv").write_text("user,age\n")
    bare.run("table", "load", "profiles", tmp_path / "nobody.csv")
    worker.ready()
    printed = bare.run("status").stdout
    assert "live table 'profiles' is empty" in printed
    assert "live table 'offers' has rows, and no running worker reads it" in printed
    (tmp_path / "nothing.csv").write_text("id,units,price,brand\n")
    assert "add --replace" in bare.run("table", "load", "stock", tmp_path / "nothing.csv", ok=False).stderr

    assert "is declared by" in bare.run("table", "drop", "stock", ok=False).stderr
    assert worker.stop() == 0
    for name in ("offers", "stock"):
        bare.run("table", "drop", name)
    assert [table["name"] for table in json.loads(bare.run("table", "list", "--json").stdout)] == ["profiles"]
    assert not bare.stores.cache.client.keys("*:live:stock*")


def test_a_file_is_checked_against_every_running_worker_and_no_other(bare, tmp_path):
    old, new = (
        load_algorithm(variant(tmp_path, name, ("brand=str", f"brand=str, {name}=int")))
        for name in ("votes", "vote_count")
    )

    def load(column, ok=True):
        (tmp_path / "stock.csv").write_text(f"id,units,price,brand,{column}\ni0,1,1,b,1\n")
        return bare.run("table", "load", "stock", tmp_path / "stock.csv", ok=ok).stderr

    with ingesting(bare, old, name="old"):
        with ingesting(bare, new, name="new"):
            assert "has no column 'votes'" in load("vote_count", ok=False)
            assert "has no column 'vote_count'" in load("votes", ok=False)
        load("votes")


def test_collect_reports_what_was_compacted_away_and_passes_over_junk(bare, stock_package, tmp_path):
    load_rows(bare)
    bare.publish(stock_package)
    bare.worker(stock.SOURCE).ready()
    data, numbers = tmp_path / "data", iter(range(10_000))
    bare.run("collect", "--data", data)
    upsert(bare, "i0", ROWS["i0"] | {"price": 1})

    def ask_for_new_price():
        (response,) = bare.ask(stock.request(next(numbers)))
        (audit,) = bare.reader("audits").wait_for([response["id"]])
        return audit["features"]["price"][0] == 1 and [audit["id"]]

    (request_id,) = wait_until(ask_for_new_price)
    upsert(bare, "i0", ROWS["i0"] | {"price": 2})
    bare.compact("tables.stock")
    bare.send(b"\0\0\0\0\1x")
    bare.send(b"\0\0\0\0\1x", topic="feedback")
    done = bare.run("collect", "--data", data, "--flush", "--json")
    counts = json.loads(done.stdout)
    assert "the history of live table 'stock' has a gap" in done.stderr
    assert counts["changes that Kafka had compacted away"] >= 1
    assert (
        counts["examples whose live rows are lost"],
        counts["unreadable requests"],
        counts["unreadable feedback"],
    ) == (1, 1, 1)
    assert "has a gap" in bare.run("explain", stock.SOURCE, "--data", data, "--id", request_id).stderr
    shutil.copy(stock_package.parent / "examples.jsonl", data)
    options = ["--data", data, "-o", tmp_path / "new.zip", "--allow-leaks", "--allow-unmatched"]
    assert "1 examples are left out" in bare.run("train", stock.SOURCE, *options).stderr


def test_training_needs_no_file_for_a_table_that_only_a_rule_reads(tmp_path):
    rule = 'policies=[Filter(drop=graph.table("bans", live=True, banned=bool)[graph.action.id].banned)], model='
    source = toy.variant(
        tmp_path,
        ("model=", rule),
        ("from rankstream.features", "from rankstream.policies import Filter\nfrom rankstream.features"),
    )
    package = train(source, toy.write_data(tmp_path / "data"), tmp_path / "p.zip")
    (tmp_path / "bans.csv").write_text("id,banned\ni1,true\n")
    ranker = Ranker(source, package, tables={"bans": tmp_path / "bans.csv"})
    assert [entry.id for entry in ranker.rank({"id": 1, "actions": [{"id": "i1"}, {"id": "i2"}]}).ranking] == ["i2"]
