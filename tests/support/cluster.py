"""One test's own topics, Redis keys and workers, with a client that uses none of our code."""

import json
import os
import subprocess
import sys
import uuid

import msgpack
import psutil
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions

from rankstream.models.packages.package import Package
from rankstream.stream.deployment.heartbeats import read_heartbeats
from rankstream.stream.deployment.publisher import Publisher
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.reader import Reader as TopicReader
from rankstream.stream.live.counter_reader import RedisCounters
from rankstream.stream.settings import Settings
from rankstream.stream.stores.stores import Stores
from tests.support import forks
from tests.support.servers import wait_until

COMMAND = [sys.executable, "-P", "-m", "rankstream"]


def run(*arguments, env=None, stdin="", ok=True, cwd=None, is_fresh=False):
    """The command line, in a process of its own. No failure may show a traceback.

    The process is a fork of one that has done the imports, unless it `is_fresh`.
    """
    arguments, environment = list(map(str, arguments)), os.environ | (env or {})
    if is_fresh:
        done = subprocess.run(
            [*COMMAND, *arguments], env=environment, input=stdin, capture_output=True, text=True, cwd=cwd
        )
    else:
        done = forks.run(arguments, environment, stdin, cwd)
    assert "Traceback" not in done.stderr, done.stderr
    assert ok is None or (done.returncode == 0) == ok, done.stdout + done.stderr
    return done


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def decoded(message):
    value = message.value()
    return json.loads(value) if value.startswith(b"{") else msgpack.unpackb(value)


class Reader:
    """Everything that a topic has received so far."""

    def __init__(self, brokers, topic):
        self._messages = []
        self._first = {}
        self._indexed = 0
        settings = {"group.id": "tests", "enable.auto.commit": False, "fetch.wait.max.ms": 20, "log_level": 0}
        self._consumer = Consumer({"bootstrap.servers": brokers, "reconnect.backoff.max.ms": 500} | settings)
        partitions = self._consumer.list_topics(topic, 30).topics[topic].partitions
        self._consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in partitions])

    def messages(self):
        self._messages += [message for message in self._consumer.consume(10_000, 0.02) if not message.error()]
        return self._messages

    def by_id(self):
        """The first record of each id, which is the one that counts."""
        for record in map(decoded, self.messages()[self._indexed :]):
            self._first.setdefault(record["id"], record)
        self._indexed = len(self._messages)
        return self._first

    def wait_for(self, ids, timeout_s=90):
        ids = list(ids)
        wanted = set(ids)
        wait_until(lambda: wanted <= self.by_id().keys(), timeout_s, lambda: f"{len(wanted - self._first.keys())} ids")
        return [self._first[one] for one in ids]

    def wait_for_count(self, count):
        wait_until(lambda: len(self.messages()) >= count, what=lambda: f"{count} messages, not {len(self._messages)}")
        return self._messages

    def close(self):
        self._consumer.close()


class Worker:
    def __init__(self, cluster, arguments, environment):
        self._cluster = cluster
        self._log = cluster.folder / f"worker-{len(cluster.workers)}.log"
        command = ["serve", *map(str, arguments)]
        self.process = forks.Running(command, os.environ | cluster.env | environment, self._log)

    @property
    def log(self):
        return self._log.read_text()

    def heartbeat(self):
        assert self.process.poll() is None, self.log
        own = (beat for beat in read_heartbeats(self._cluster.stores.serving) if f"-{self.process.pid}-" in beat.worker)
        return next(own, None)

    def wait_for(self, condition):
        return wait_until(lambda: (beat := self.heartbeat()) and condition(beat) and beat, what=lambda: self.log)

    def ready(self):
        self.wait_for(lambda heartbeat: heartbeat.ready)
        return self

    def children(self):
        return psutil.Process(self.process.pid).children()

    def events(self, name):
        """The log's records of one kind."""
        records = (json.loads(line) for line in self.log.splitlines() if line.startswith("{"))
        return [record for record in records if record.get("event") == name]

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Cluster:
    def __init__(
        self, brokers, redis_url, folder, partitions=4, packages=None, topics=None, registry=None, processes=1
    ):
        self.folder, self.partitions, self._processes = folder, partitions, processes
        prefix = f"t{uuid.uuid4().hex[:8]}"
        self.settings = Settings.resolve(
            brokers,
            redis_url or "none",
            packages or str(folder / "packages"),
            prefix,
            topic=topics,
            schema_registry=registry,
        )
        self.env = {
            "RANKSTREAM_BROKERS": brokers,
            "RANKSTREAM_REDIS": redis_url or "none",
            "RANKSTREAM_PACKAGES": self.settings.packages,
            "RANKSTREAM_PREFIX": prefix,
        }
        if topics:
            self.env["RANKSTREAM_TOPIC"] = " ".join(map("=".join, topics.items()))
        if registry:
            self.env["RANKSTREAM_SCHEMA_REGISTRY"] = registry
        self.stores = Stores(self.settings)
        self.counters = self.stores.cache and RedisCounters(self.stores.cache)
        self.topic = self.settings.topic
        self.producer = Producer(
            {"bootstrap.servers": brokers, "enable.idempotence": True, "log_level": 0, "reconnect.backoff.max.ms": 500}
        )
        self.workers = []
        self._readers = {}

    def create(self, *names):
        Kafka(self.settings).ensure_topics(map(self.topic, names), self.partitions)

    def worker(self, *arguments, env=None):
        defaults = {"RANKSTREAM_PROCESSES": str(self._processes), "RANKSTREAM_PARTITIONS": str(self.partitions)}
        self.workers.append(Worker(self, arguments, defaults | (env or {})))
        return self.workers[-1]

    def publish(self, path):
        return Publisher(self.settings, 60).publish(Package(path))

    def run(self, *arguments, **options):
        return run(*arguments, env=self.env, **options)

    def send(self, *requests, topic="requests", flush=True, **options):
        for request in requests:
            if isinstance(request, dict):
                keyed = {"key": str(request.get("id"))} | options
                self.producer.produce(self.topic(topic), msgpack.packb(request), **keyed)
            else:
                self.producer.produce(self.topic(topic), request, **options)
        assert not (flush and self.producer.flush(60))

    def emit(self, *packages, **options):
        """An event for the toy, with none of the checks of `publish`."""
        state = {"algorithm": "toy", "version": "1", "parameters": packages[0], "previous": packages[1:]}
        errors = []  # A flush would wait for a pause in whatever else is being sent.
        options |= {"key": "toy/1", "partition": 0, "on_delivery": lambda error, _: errors.append(error)}
        self.send(msgpack.packb(state), topic="parameters", flush=False, **options)
        wait_until(lambda: self.producer.poll(0) is not None and errors)
        assert errors == [None]

    def configure(self, name, **settings):
        """Change a topic's settings: `max_message_bytes=1000`."""
        admin = self.admin()
        wanted = {key.replace("_", "."): str(value) for key, value in settings.items()}
        entries = [ConfigEntry(*entry, incremental_operation=AlterConfigOpType.SET) for entry in wanted.items()]
        topic = ConfigResource("topic", self.topic(name), incremental_configs=entries)
        admin.incremental_alter_configs([topic])[topic].result()
        wait_until(
            lambda: all(admin.describe_configs([topic])[topic].result()[k].value == v for k, v in wanted.items())
        )

    def admin(self):
        return AdminClient({"bootstrap.servers": self.settings.brokers})

    def add_partitions(self, name, total):
        admin, topic = self.admin(), self.topic(name)
        admin.create_partitions([NewPartitions(topic, total)])[topic].result()
        wait_until(lambda: len(self.producer.list_topics(topic, 10).topics[topic].partitions) == total)

    def records(self, name):
        """What a topic holds now."""
        with TopicReader(Kafka(self.settings), name, bounded=True, fetch_wait_ms=5) as reader:
            return list(reader.read(reader.spans([self.topic(name)])))

    def delete_records(self, name, before_ms=None):
        """As a short retention would. By default all are deleted."""
        admin, topic = self.admin(), self.topic(name)
        with TopicReader(Kafka(self.settings), name, bounded=True) as reader:
            ends = [span.stop for _, span in sorted(reader.spans([topic]).items())]
            offsets = reader.offsets_at(topic, [before_ms] * len(ends), ends) if before_ms else ends
        places = [TopicPartition(topic, number, offset) for number, offset in enumerate(offsets)]
        for future in admin.delete_records(places).values():
            future.result()

    def compact(self, name, drops_deletes=False):
        """Have Kafka compact all that a table's topic holds now. Each partition gets deletes of a spare key."""
        retention_ms = 0 if drops_deletes else 86_400_000
        self.configure(
            name, segment_ms=1, min_compaction_lag_ms=0, min_cleanable_dirty_ratio=0.0, delete_retention_ms=retention_ms
        )

        def is_compacted():
            for partition in Kafka(self.settings).partitions(self.topic(name)):
                self.producer.produce(self.topic(name), None, b"spare", partition)
            self.producer.flush()
            records = [record for record in self.records(name) if record.key() != b"spare"]
            has_deletes = drops_deletes and any(record.value() is None for record in records)
            return len({(record.partition(), record.key()) for record in records}) == len(records) and not has_deletes

        wait_until(is_compacted, interval_s=0.2)
        self.configure(name, segment_ms=86_400_000)

    def reader(self, name):
        if name not in self._readers:
            self._readers[name] = Reader(self.settings.brokers, self.topic(name))
        return self._readers[name]

    def ask(self, *requests, **options):
        self.send(*requests, **options)
        return self.reader("responses").wait_for(request["id"] for request in requests)

    def statuses(self, ids):
        """Each first response's error code, or `ok`."""
        return [one.get("error", {}).get("code", "ok") for one in self.reader("responses").wait_for(ids)]

    def commit_past(self, partition):
        """Returns after a commit that was made since now, which shows that what is still uncommitted is held back."""
        self.ask({"id": uuid.uuid4().hex, "actions": []}, partition=partition)
        wait_until(lambda: self.lag(partition) == 0)

    def lag(self, only=None):
        """How many requests lie beyond the group's committed offsets."""
        group = {"group.id": f"{self.settings.prefix}.workers", "enable.auto.commit": False}
        consumer = Consumer({"bootstrap.servers": self.settings.brokers} | group)
        topic = self.topic("requests")
        partitions = [TopicPartition(topic, number) for number in consumer.list_topics(topic).topics[topic].partitions]
        committed = consumer.committed([entry for entry in partitions if only in (None, entry.partition)], 30)
        lag = sum(consumer.get_watermark_offsets(entry, 30)[1] - max(entry.offset, 0) for entry in committed)
        consumer.close()
        return lag

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for worker in self.workers:
            worker.kill()
        for reader in self._readers.values():
            reader.close()
        self.producer.purge()
