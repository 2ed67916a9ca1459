"""Data for the algorithm with live tables, and the part of a worker that keeps them, in this process."""

import json
import threading
from contextlib import contextmanager
from pathlib import Path

import msgpack
import msgspec
import numpy as np

from rankstream import Ranker
from rankstream.features.runtime.counter_reads import KeysAt
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.counters.rows import Forgotten
from rankstream.ranking.formats.feedback import read_feedback
from rankstream.ranking.messages.feedback import join_windows
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.encode import results
from rankstream.ranking.pipeline.runner import THROUGH_SLATE
from rankstream.ranking.pipeline.runner import run as run_stages
from rankstream.stream.deployment.heartbeats import Heartbeat, SilentWorkerWatch
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.output_producer import OutputProducer
from rankstream.stream.live.counter_reader import RedisCounters
from rankstream.stream.live.counter_recovery import restore_with_no_topic
from rankstream.stream.live.counter_view import Counter, CounterProgress, CounterShards, counter_view
from rankstream.stream.live.direct_counting import DirectCounting
from rankstream.stream.live.live_data import LiveData, live_topics
from rankstream.stream.live.table_view import Entry, TableProgress, encode_entries, row_field, table_view
from rankstream.stream.live.views import SHARDS, Shards, ShardWrite, Watermark, shard_of
from tests.support import toy
from tests.support.servers import wait_until

SOURCE = Path(__file__).with_name("stock_algorithm.py")
ALGORITHM = load_algorithm(SOURCE)
ROWS = {f"i{n}": {"units": 5, "price": 10.0 + n, "brand": f"b{n % 2}"} for n in range(4)}


def request(number, user="ann", **fields):
    return {"id": number, "shared": {"user": user, "seen": ["i1"]}, "actions": [{"id": key} for key in ROWS]} | fields


def write_data(folder, start_ms=toy.START_MS, count=120):
    """Each of three users clicks i1, and then i2, in turn."""
    examples = [
        request(n, ("ann", "bo", "cy")[n % 3], timestamp=start_ms + 1000 * n)
        | {"outcomes": [{"action": f"i{1 + n % 2}", "event": "click"}]}
        for n in range(count)
    ]
    (folder / "tables").mkdir(parents=True)
    (folder / "examples.jsonl").write_text("".join(json.dumps(example) + "\n" for example in examples))
    (folder / "tables/stock.jsonl").write_text(
        "".join(json.dumps({"id": key} | row) + "\n" for key, row in ROWS.items())
    )
    (folder / "tables/profiles.csv").write_text("user,age\nann,30\nbo,40\n")
    return folder


def upsert(cluster, key, row, table="stock", **options):
    value = row if row is None or isinstance(row, bytes) else msgpack.packb(row)
    cluster.producer.produce(cluster.topic(f"tables.{table}"), value, key, **options)
    assert not cluster.producer.flush(60)


def load_rows(cluster):
    cluster.create("tables.stock", "tables.profiles")
    upsert(cluster, "zoe", {"age": 50}, "profiles")
    for key, row in ROWS.items():
        upsert(cluster, key, row)
    return cluster


def variant(folder, name, *replacements):
    """The algorithm's source file, with each (old, new) replaced."""
    return toy.variant(folder, *replacements, name=name, source=SOURCE)


def row_count(view):
    return sum(1 for shard in range(SHARDS) for _ in view.rows(shard))


def fill_table(store, table, rows):
    """Put rows into a live table that readers take as current, with no Kafka."""
    view = table_view(store, table)
    upserts = [{} for _ in range(SHARDS)]
    for version, (key, row) in enumerate(rows.items()):
        entry = Entry(0, 0, [version, *(row[name] for name in sorted(table.columns))])
        upserts[shard_of(row_field(key))][row_field(key)] = encode_entries([entry])
    writes = {shard: ShardWrite(TableProgress(generation=1), upserts[shard]) for shard in range(SHARDS)}
    Shards(view, TableProgress).write(writes)
    view.publish_watermark(Watermark(1, max_staleness_s=3_600), 3_600)


def read_counts(counters, wanted):
    """The rows of some counters as lists, for pairs of a key and a time."""
    asked = {}
    for table, pairs in wanted.items():
        numbers = {}
        key_numbers = [numbers.setdefault(key, len(numbers)) for key, _ in pairs]
        times_ms = [time_ms for _, time_ms in pairs]
        asked[table] = KeysAt(list(numbers), np.array(key_numbers, np.intp), np.array(times_ms, np.int64))
    return [rows.tolist() if isinstance(rows, np.ndarray) else rows for rows in counters.read(asked)]


def current_counter(store, table):
    """The shards of a counter that readers take as current, with no Kafka."""
    counter = Counter(table, counter_view(store, table), ())
    shards = CounterShards(counter, Shards(counter.view, CounterProgress), Forgotten())
    restore_with_no_topic(shards)
    counter.view.publish_watermark(Watermark(shards.shards.generation, max_staleness_s=3_600), 3_600)
    return shards


def direct_counting(store, tables):
    return DirectCounting([current_counter(store, table).counter for table in tables], join_windows([]), Forgotten())


def counted(store, tables, events):
    """A reader of counters that have had these events, with no Kafka."""
    counting = direct_counting(store, tables)
    for event in events:
        counting.add(read_feedback(msgspec.msgpack.encode(event), toy.START_MS))
    return RedisCounters(store)


@contextmanager
def ingesting(cluster, algorithm=ALGORITHM, max_staleness_s=30, name="worker", watches_workers=False):
    algorithms = algorithm if isinstance(algorithm, list) else [algorithm]
    cluster.create("dead-letters", *live_topics(algorithms))
    kafka, failures = Kafka(cluster.settings), []
    live, producer = LiveData(algorithms, cluster.stores, max_staleness_s), OutputProducer(kafka, 900_000, print)
    live.connect(kafka, producer, name, *[SilentWorkerWatch(cluster.stores.serving)] * watches_workers)

    def run(loop):
        try:
            loop.run()
        except Exception as error:
            failures.append(error)
            raise

    def announce(ttl_s=600):
        heartbeat = Heartbeat(name, "tests", True, [], [], live=live.statuses())
        cluster.stores.serving.announce(name, msgspec.msgpack.encode(heartbeat), ttl_s)

    threads = {loop: threading.Thread(target=run, args=(loop,), daemon=True) for loop in (*live.loops, producer)}
    for thread in threads.values():
        thread.start()
    try:
        live.knows_packages.set()
        wait_until(lambda: failures or not live.why_not_ready(), what=live.why_not_ready)
        announce()
        yield live
    finally:
        for loop in threads:
            loop.stop()
        for thread in threads.values():
            thread.join()
    announce(0)
    assert not failures


class Probe:
    """A ranker on the cluster's Redis, which gives a feature's values or else why it is degraded."""

    def __init__(self, cluster, package, algorithm=ALGORITHM):
        self.ranker = Ranker(algorithm, package, redis=cluster.settings.redis, prefix=cluster.settings.prefix)

    def read(self, feature, user="ann"):
        try:
            ((response, audit),) = results(run_stages(self._batch(user), THROUGH_SLATE))
        except Exception as error:
            return str(error)
        return response.error.message if response.error else (audit.shared | audit.features)[feature]

    def _batch(self, user):
        return Batch.of(self.ranker.bound, [self.ranker.decode(request(1, user))], is_audited=True)

    def wait_for(self, feature, expected, user="ann"):
        """Whatever it read before."""
        seen = []
        wait_until(lambda: seen.append(self.read(feature, user)) or seen[-1] == expected, what=lambda: seen[-1])
        return seen[:-1]
