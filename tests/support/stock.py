"""Data for the algorithm with live tables, and the part of a worker that keeps them, in this process."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import msgpack
import msgspec

from rankstream import Ranker
from rankstream.models.algorithms.loader import load_algorithm
from rankstream.models.stores.counters import CounterView, RedisCounters
from rankstream.models.stores.views import Progress
from rankstream.models.wire.feedback import read_feedback
from rankstream.stream.ingest.direct_counting import DirectCounting
from rankstream.stream.ingest.live_data import LiveData, live_topics
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.producer import OutputProducer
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


def upsert(cluster, key, row, table="stock"):
    value = row if row is None or isinstance(row, bytes) else msgpack.packb(row)
    cluster.producer.produce(cluster.topic(f"tables.{table}"), value, key)
    assert not cluster.producer.flush(60)


def counted(store, tables, events):
    """A reader of counters that have had these events, with no Kafka."""
    views = [CounterView(store, table) for table in tables]
    counting = DirectCounting(views, Counter())
    for event in events:
        counting.add(msgspec.msgpack.encode(read_feedback(msgspec.msgpack.encode(event), toy.START_MS)))
    for view in views:
        view.vouch(Progress(), 600)
    return RedisCounters(store)


@contextmanager
def ingesting(cluster, algorithm=ALGORITHM, max_staleness_s=30, name="worker"):
    cluster.create("dead-letters", *live_topics([algorithm]))
    kafka, failures = Kafka(cluster.settings), []
    live, producer = LiveData([algorithm], cluster.stores, max_staleness_s), OutputProducer(kafka, 900_000, print)
    live.connect(kafka, producer, name)

    def run(loop):
        try:
            loop.run()
        except Exception as error:
            failures.append(error)
            raise

    threads = {loop: threading.Thread(target=run, args=(loop,), daemon=True) for loop in (*live.loops, producer)}
    for thread in threads.values():
        thread.start()
    try:
        wait_until(lambda: failures or not live.why_not_ready(), what=live.why_not_ready)
        yield live
    finally:
        for loop in threads:
            loop.stop()
        for thread in threads.values():
            thread.join()
        live.close()
    assert not failures


class Probe:
    """A ranker on the cluster's Redis, which gives a feature's values or else why it is degraded."""

    def __init__(self, cluster, package):
        self.ranker = Ranker(ALGORITHM, package, redis=cluster.settings.redis, prefix=cluster.settings.prefix)

    def read(self, feature, user="ann"):
        try:
            audit = self.ranker.audit(request(1, user))
        except Exception as error:
            return str(error)
        return (audit.shared | audit.features)[feature]

    def wait_for(self, feature, expected, user="ann"):
        """Whatever it read before."""
        seen = []
        wait_until(lambda: seen.append(self.read(feature, user)) or seen[-1] == expected, what=lambda: seen[-1])
        return seen[:-1]
