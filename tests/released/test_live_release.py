"""The live data that release 0.2.0 stored still opens, whole. `make_live.py` wrote these files with that release."""

import gzip
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgpack
import msgspec
import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import NewTopic

from rankstream import Ranker, train
from rankstream.models.packages.package import Package
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.counters.event_join import read_joinable
from rankstream.ranking.messages.feedback import Served
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.live.counter_writer import CounterWriter
from tests.released.make_live import request
from tests.support.cluster import Cluster
from tests.support.servers import RedisServer, wait_until
from tests.support.stock import ingesting

FILES = Path(__file__).with_name("0.2.0")
ALGORITHM = load_algorithm(Path(__file__).with_name("live_algorithm.py"))
PACKAGE = Package(FILES / "package.zip")
FEATURES = json.loads((FILES / "audit.json").read_text())["features"]
TOPICS = msgpack.unpackb(gzip.decompress((FILES / "topics.msgpack.gz").read_bytes()))


@pytest.fixture
def upgraded(apache_kafka, tmp_path):
    """Its Redis and its topics, as a worker of this release finds them."""
    with (
        RedisServer(tmp_path / "redis", dump=FILES / "dump.rdb") as redis,
        Cluster(apache_kafka.address, redis.url, tmp_path) as cluster,
    ):
        admin, prefix = cluster.admin(), cluster.settings.prefix
        for future in admin.create_topics(
            [NewTopic(cluster.topic(role), 4, 1, config={"retention.ms": -1}) for role in TOPICS]
        ).values():
            future.result()
        for role, records in TOPICS.items():
            for partition, time_ms, key, value in records:
                cluster.producer.produce(cluster.topic(role), value, key, partition, timestamp=time_ms)
        assert not cluster.producer.flush(60)
        passed_on = Consumer({"bootstrap.servers": apache_kafka.address, "group.id": f"{prefix}.counters"})
        ends = [sum(record[0] == partition for record in TOPICS["feedback"]) for partition in range(4)]
        passed_on.commit(
            offsets=[TopicPartition(cluster.topic("feedback"), *place) for place in enumerate(ends)], asynchronous=False
        )
        passed_on.close()
        # The same cluster would have the same prefix, and the same id for the events topic.
        topic_id = Kafka(cluster.settings).identity(cluster.topic("events")).id
        for key in redis.client.keys("rank:view:*:[0-9]*"):
            if redis.client.type(key) == b"hash":
                redis.client.hset(key, "", msgpack.packb([topic_id, *msgpack.unpackb(redis.client.hget(key, ""))[1:]]))
        redis.client.delete(*redis.client.keys("rank:view:*:floor"), "none")
        for key in redis.client.keys("rank:*"):
            redis.client.rename(key, prefix.encode() + key.removeprefix(b"rank"))
        cluster.stores.put(PACKAGE)
        yield cluster


def served(cluster):
    ranker = Ranker(ALGORITHM, PACKAGE, redis=cluster.settings.redis, prefix=cluster.settings.prefix)
    return ranker.rank(request(0)).status == "ok" and ranker.audit(request(0)).features


def test_its_counters_go_on_from_redis_even_where_the_topic_has_lost_their_events(upgraded):
    upgraded.delete_records("events")
    with ingesting(upgraded, ALGORITHM) as live:
        assert served(upgraded) == FEATURES
        live.backfill(PACKAGE.id)
        assert served(upgraded) == FEATURES
        wait_until(lambda: not upgraded.stores.cache.client.keys("*:view:*"))
    assert all(FEATURES["clicks"])


def test_an_old_worker_that_reads_on_during_the_takeover_causes_no_gap(upgraded, monkeypatch):
    """The new worker's first sample is from before the last record of each partition."""
    new_writer, samples = CounterWriter.__init__, []

    def with_earlier_sample(self, counting, leased, sample):
        if leased and counting.knows_packages.is_set() and not samples:
            samples.append(sample := sample._replace(ends=tuple(max(0, end - 1) for end in sample.ends)))
        new_writer(self, counting, leased, sample)

    monkeypatch.setattr(CounterWriter, "__init__", with_earlier_sample)
    with ingesting(upgraded, ALGORITHM):
        assert served(upgraded) == FEATURES
    assert samples


def test_its_topics_and_its_package_give_the_same_counts_with_no_redis(upgraded):
    upgraded.stores.cache.client.flushall()
    with ingesting(upgraded, ALGORITHM) as live:
        live.backfill(PACKAGE.id)
        assert served(upgraded) == FEATURES
        time_ms = max(record[1] for record in TOPICS["events"]) + 1_000
        upgraded.send({"request": 0, "action": "i3", "event": "click"}, topic="feedback", timestamp=time_ms)
        wait_until(lambda: served(upgraded)["brand_clicks"][3] == FEATURES["brand_clicks"][3] + 1)


def test_its_data_directory_is_collected_into_further_and_counts_each_event_once(upgraded, tmp_path):
    folder = shutil.copytree(FILES / "log", tmp_path / "log")
    offers = upgraded.topic("tables.offers")
    with closing(sqlite3.connect(folder / ".collect/state.db")) as state, state:
        state.execute("UPDATE offsets SET topic = ? || substr(topic, 5)", (upgraded.settings.prefix,))
        renamed = f"{offers} {Kafka(upgraded.settings).identity(offers).id}"
        state.execute("UPDATE offsets SET topic = ? WHERE topic LIKE '%offers%'", (renamed,))
        state.execute("UPDATE facts SET value = ? WHERE name = 'tables.offers'", (renamed,))
    assert json.loads(upgraded.run("collect", "--data", folder, "--flush", "--json").stdout)["examples"] == 10
    package = train(ALGORITHM, folder, tmp_path / "new.zip", allow_leaks=True)
    assert package.manifest.training.examples == 60
    assert Ranker(ALGORITHM, package, data=folder).audit(request(0)).features == FEATURES


def test_its_workers_can_read_the_record_of_a_response_in_a_rolling_upgrade():
    """They take an array of exactly four fields, and pass over any other."""
    served = Served("r1", 1_800_000_000_000, ["a"], {"user": "ann"}, "home", ["taste brand"], False, {"order": 9})
    their_form = tuple[str | int, int, list[str], dict[str, str | list[str | None] | None]]
    *fields, keys = msgspec.msgpack.decode(served.to_record(), type=their_form)
    assert (fields, keys["user"]) == (["r1", served.timestamp, ["a"]], "ann")
    assert read_joinable(served.to_record()) == served
