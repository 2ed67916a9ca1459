"""What the soak does to two workers, publishers, Kafka and Redis. Each fault leaves all of them started again."""

import subprocess
import time
from contextlib import ExitStack, suppress

from confluent_kafka import Producer

from rankstream import RankstreamError, train
from rankstream.models.packages.package import Package
from rankstream.stream.deployment.publisher import Publisher
from tests.chaos.ledger import LIVE_CODE, LIVE_OPTIONS, MAX_STALENESS_S
from tests.support import toy
from tests.support.cluster import COMMAND
from tests.support.servers import paused, wait_until

NAMES = (
    "kill_worker",
    "stop_worker",
    "kill_pool_process",
    "pause_worker",
    "restart_kafka",
    "pause_kafka",
    "add_partitions",
    "leave_transaction_open",
    "send_bad_records",
    "compact_table",
    "restart_redis",
    "restart_redis_from_snapshot",
    "evict_from_redis",
    "fail_over_redis",
    "flush_redis",
    "pause_redis",
    "publish_good",
    "publish_bad",
    "pause_publisher",
    "announce_damaged",
    "roll_back",
    "kill_collect",
)
LIMIT_S = 180
"""For whatever must start or recover, on a machine that the traffic keeps busy."""


class Faults:
    def __init__(self, cluster, kafka, redis, generator):
        """`kafka` is one node or a cluster, and `redis` is a `ReplicatedRedis` or a `RedisCluster`."""
        self._cluster, self._redis, self._generator = cluster, redis, generator
        self._kafka, self._nodes = kafka, list(getattr(kafka, "nodes", {1: kafka}).values())
        self.undone = 0
        """Publishes that a paused publisher took back."""
        folder = cluster.folder
        self.data = data = toy.write_data(folder / "data")
        (data / "tables/stamps.csv").write_text("id,number\n" + "".join(f"i{item},0\n" for item in range(100)))
        live = ("algorithm = ", LIVE_CODE), ("model=", LIVE_OPTIONS)
        self.source = toy.variant(folder, *live, name="live")
        self.good, self._bad = [folder / "good.zip"], folder / "bad.zip"
        train(self.source, data, self.good[0])
        train(toy.variant(folder, *live, ("price / 2", "price / 3")), data, self._bad)
        cluster.publish(self.good[0])
        cluster.create("tables.stamps")
        cluster.send(None, topic="tables.stamps", key="spare")
        self._partitions = cluster.partitions
        self.collect = ["collect", "--data", folder / "collected", "--window", "1h"]
        self.workers = [self._worker(), self._worker()]

    def _worker(self):
        return self._cluster.worker(self.source, "--processes", 2, "--max-staleness", MAX_STALENESS_S)

    def await_workers(self):
        def troubles():
            beats = [worker.heartbeat() for worker in self.workers]
            return [beat.trouble if beat else "no heartbeat" for beat in beats if not (beat and beat.ready)]

        wait_until(lambda: not troubles(), LIMIT_S, troubles)

    def kill_worker(self):
        self.workers.pop(self._generator.randrange(2)).kill()
        self.workers.append(self._worker())

    def stop_worker(self):
        self.workers.pop(self._generator.randrange(2)).stop()
        self.workers.append(self._worker())

    def kill_pool_process(self):
        self._generator.choice(wait_until(self._generator.choice(self.workers).children)).kill()

    def pause_worker(self):
        """For longer than its heartbeat and its place in the group last, while a package is published."""
        self._await_start()
        with paused(self._generator.choice(self.workers).process):
            time.sleep(11)
            self.publish_good()

    def restart_kafka(self):
        """Each node in turn. In a cluster, one stays away until the others have taken its partitions."""
        for node in self._nodes:
            self._restart(node, 12 if len(self._nodes) > 1 else 0)
            if len(self._nodes) > 1:
                self._kafka.await_replicas()

    def pause_kafka(self):
        """Every node at once, for longer than the staleness bound."""
        self._await_start()
        with ExitStack() as pauses:
            for node in self._nodes:
                pauses.enter_context(node.paused())
            time.sleep(MAX_STALENESS_S + 2)

    def add_partitions(self):
        """Most keys then move to another partition."""
        self._partitions += 1
        for name in ("tables.stamps", "feedback"):
            self._cluster.add_partitions(name, self._partitions)

    def leave_transaction_open(self):
        """For longer than the staleness bound, with a stamp that no `ok` response may ever show."""
        settings = self._cluster.settings
        producer = Producer(
            {"bootstrap.servers": settings.brokers, "transactional.id": settings.prefix, "log_level": 0}
        )
        producer.init_transactions(LIMIT_S)
        producer.begin_transaction()
        producer.produce(self._cluster.topic("tables.stamps"), b'{"number": -1}', "i1")
        producer.flush(LIMIT_S)
        time.sleep(MAX_STALENESS_S + 2)
        producer.abort_transaction(LIMIT_S)

    def send_bad_records(self):
        """Bytes that look as if they named a schema, and a bad row that is then deleted."""
        junk = b"\0\0\0\0\1x"
        self._cluster.send(junk, topic="feedback", flush=False)
        self._cluster.send(b'{"number": 1}', topic="tables.stamps", key=junk, flush=False)
        self._cluster.send(b'{"number": "many"}', None, topic="tables.stamps", key="bad", partition=0, flush=False)

    def compact_table(self):
        """And then a rebuild, from what is left."""
        self._cluster.configure("tables.stamps", segment_ms=100, min_compaction_lag_ms=0, min_cleanable_dirty_ratio=0.0)
        time.sleep(3)
        self._cluster.configure("tables.stamps", segment_ms=86_400_000)
        self.flush_redis()

    def restart_redis(self):
        self._restart(self._redis.primary)

    def restart_redis_from_snapshot(self):
        self._redis.primary.snapshot()
        time.sleep(2)
        self.restart_redis()

    def evict_from_redis(self):
        """Redis itself evicts keys at random, until a third of them are gone."""
        client = self._redis.primary.client
        wanted = client.info("stats")["evicted_keys"] + client.dbsize() // 3
        client.config_set("maxmemory-policy", "allkeys-random")
        limit = client.info("memory")["used_memory"]
        while client.info("stats")["evicted_keys"] < wanted and client.dbsize() and (limit := limit - 2_000) > 0:
            client.config_set("maxmemory", limit)
        client.config_set("maxmemory", 0)

    def fail_over_redis(self):
        self._await_start()
        self._redis.fail_over()

    def _restart(self, server, away_s=0):
        self._await_start()
        server.stop()
        time.sleep(away_s + self._generator.uniform(0, 3))
        server.start()

    def _await_start(self):
        """A worker that finds a server away as it starts exits, as it should, and nothing here would restart it."""
        for worker in self.workers:
            wait_until(worker.heartbeat, LIMIT_S)

    def flush_redis(self):
        self._redis.primary.client.flushall()

    def pause_redis(self):
        with self._redis.primary.paused():
            time.sleep(self._generator.uniform(1, 4))

    def publish_good(self):
        self.good.append(toy.repriced(self.good[0], self._cluster.folder, len(self.good), self.source))
        with suppress(RankstreamError):  # Right after another fault, it may rightly fail.
            self._cluster.publish(self.good[-1])

    def publish_bad(self):
        with suppress(RankstreamError):
            self._cluster.publish(self._bad)

    def pause_publisher(self):
        """Just after its event for a bad package, while another publishes a good one."""
        events = self._cluster.reader("parameters")
        publisher, count = Publisher(self._cluster.settings, 60), len(wait_until(events.messages))
        with subprocess.Popen(
            [*COMMAND, "publish", self._bad], env=self._cluster.env, stderr=subprocess.DEVNULL
        ) as slow:
            wait_until(lambda: len(events.messages()) > count or slow.poll() is not None, LIMIT_S)
            with paused(slow):
                self.publish_good()
                state = publisher.state("toy", "1")
        self.undone += state.parameters == Package(self.good[-1]).id and publisher.state("toy", "1") != state

    def announce_damaged(self):
        path = toy.repriced(self.good[0], self._cluster.folder, -1, self.source)
        damaged = Package(path).id
        (self._cluster.stores.source.folder / f"{damaged}.zip").write_bytes(path.read_bytes()[:-500])
        self._cluster.emit(damaged, *(Package(good).id for good in self.good[:1]))

    def roll_back(self):
        with suppress(RankstreamError):
            Publisher(self._cluster.settings, 60).rollback("toy")

    def kill_collect(self):
        with subprocess.Popen([*COMMAND, *self.collect], env=self._cluster.env, stdout=subprocess.DEVNULL) as process:
            time.sleep(self._generator.uniform(1, 3))
            process.kill()
