"""Live data stays up, or comes back by itself, when Kafka, Redis or one of their clients fails."""

import gc
import gzip
import json
import shutil
import subprocess
import sys
import time
import weakref
from collections import Counter

import pytest
import requests
from confluent_kafka import Producer

from rankstream import RankstreamError
from rankstream.offline.data.table_history import TableHistory, write_history
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.reader import Reader
from rankstream.stream.stores.redis import RedisStore
from tests.support import stock, toy
from tests.support.cluster import Cluster
from tests.support.servers import QUICK_CLEANER, KafkaServer, RedisCluster, free_port, wait_until
from tests.support.stock import ROWS, load_rows, upsert

PRICES = [row["price"] for row in ROWS.values()]


def test_a_worker_serves_through_an_outage_of_kafka_that_loses_records(redis_server, stock_package, tmp_path):
    with (
        KafkaServer(tmp_path / "kafka", *QUICK_CLEANER) as kafka,
        Cluster(kafka.address, redis_server.url, tmp_path, 1) as cluster,
    ):
        load_rows(cluster)
        cluster.publish(stock_package)
        port = free_port()
        partitions = [kafka.folder / "log" / f"{cluster.topic(name)}-0" for name in ("tables.stock", "feedback")]
        worker = cluster.worker(stock.SOURCE, "--http", port, "--max-staleness", 2).ready()

        def ranked():
            response = requests.post(f"http://127.0.0.1:{port}/rank", json=stock.request(1)).json()
            return response.get("error", {}).get("code", "ok"), sorted(entry["id"] for entry in response["ranking"])

        for partition in partitions:
            shutil.copytree(partition, tmp_path / "earlier" / partition.name)
        upsert(cluster, "i0", ROWS["i0"] | {"units": 0})
        wait_until(lambda: ranked() == ("ok", ["i1", "i2", "i3"]))
        with kafka.paused():
            wait_until(lambda: ranked()[0] != "ok")
            assert ranked() == ("stale_data", ["i1", "i2", "i3"])
        wait_until(lambda: ranked()[0] == "ok")

        cluster.send({"request": 1, "action": "i1", "event": "click"}, topic="feedback", partition=0)
        cluster.run("collect", "--data", data := tmp_path / "data")
        worker.stop()
        kafka.stop()
        for partition in partitions:
            shutil.rmtree(partition)
            shutil.copytree(tmp_path / "earlier" / partition.name, partition)
        kafka.start()
        cluster.producer = Producer({"bootstrap.servers": kafka.address})  # The loss is fatal to an idempotent one.
        for key in ("i1", "other"):  # The topic grows past where it was.
            upsert(cluster, key, ROWS["i0"] | {"units": 0})
            cluster.send({"request": 1, "action": key, "event": "order"}, topic="feedback", partition=0)
        cluster.worker(stock.SOURCE, "--http", port, "--max-staleness", 2).ready()
        assert ranked() == ("ok", ["i0", "i2", "i3"])

        assert "has lost records that were collected" in cluster.run("collect", "--data", data).stderr
        assert "has lost" not in cluster.run("collect", "--data", data, "--flush").stderr
    write_history(stock.ALGORITHM.graph.tables["stock"], data, data / "history")
    history = TableHistory(stock.ALGORITHM.graph.tables["stock"], data / "history")
    units = {key: history.row(history.versions(key).ids[-1])["units"] for key in ROWS}
    assert units == {key: row["units"] for key, row in ROWS.items()} | {"i1": 0}
    lines = (line for part in data.glob("events/*/part-*") for line in gzip.decompress(part.read_bytes()).splitlines())
    events = Counter(json.loads(line)["event"] for line in lines)
    assert (events["click"], events["order"]) == (1, 2)


def test_a_producer_that_has_had_a_fatal_error_is_replaced(bare, stock_package):
    load_rows(bare)
    bare.publish(stock_package)
    bare.configure("tables.stock", max_message_bytes=1_000)
    port = free_port()
    # With this property, a record that the broker refuses is fatal to its producer.
    properties = ["--kafka", "enable.gapless.guarantee=true", "--kafka", "enable.idempotence=true"]
    bare.worker(stock.SOURCE, "--http", port, *properties).ready()
    url = f"http://127.0.0.1:{port}/tables/stock/i0"
    assert requests.put(url, json={"brand": "b" * 2_000}).status_code == 503
    assert requests.put(url, json=ROWS["i0"]).status_code == 202


def test_no_kafka_client_is_in_a_reference_cycle(apache_kafka, bare):
    gc.disable()
    try:
        kafka = Kafka(bare.settings)
        reader = Reader(kafka, "any")
        references = [weakref.ref(kafka), weakref.ref(reader)]
        del kafka, reader
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


COLLECT_ON_ITS_THREAD = """
import gc, sys, threading
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.settings import Settings
gc.disable()
kafka, dropped, done = Kafka(Settings.resolve(sys.argv[1])), threading.Event(), threading.Event()
kafka.cycle = kafka
future = kafka._admin.list_consumer_groups()
future.add_done_callback(lambda _: (dropped.wait(10), gc.collect(), done.set()))
del kafka, future
dropped.set()
assert done.wait(30)
"""


def test_the_garbage_collector_may_free_a_cluster_on_librdkafka_s_own_thread(apache_kafka):
    subprocess.run([sys.executable, "-P", "-c", COLLECT_ON_ITS_THREAD, apache_kafka.address], check=True)


@pytest.mark.server
def test_a_node_of_a_redis_cluster_that_hangs_holds_a_batch_for_one_timeout(redis_server, tmp_path):
    with RedisCluster(tmp_path) as cluster:
        store, commands = RedisStore(cluster.url, "t"), [("GET", f"key {number}") for number in range(30)]
        assert store.ask(commands, None) == [None] * 30
        with cluster.primary.paused():
            # Only the library's own attempts, which take many seconds, would say anything else.
            with pytest.raises(RankstreamError, match="no answer"):
                store.ask(commands, None)
            with pytest.raises(RankstreamError, match=r"time ran out|no answer|Timeout"):
                store.ask(commands, time.time() + 0.1)

        def is_back():
            try:
                return store.ask(commands, None)
            except RankstreamError:
                return False

        wait_until(is_back)


def test_no_command_has_more_arguments_than_a_hosted_redis_takes(redis_server, redis_store, package):
    redis_store.put(package)
    redis_server.client.config_resetstat()
    rows = redis_store.open(package.id).fetch({"items": [f"i{number}" for number in range(10_000)]})["items"]
    assert sum(row is not None for row in rows) == toy.ITEMS
    assert redis_server.client.info("commandstats")["cmdstat_hmget"]["calls"] >= 10_000 / 3_999
