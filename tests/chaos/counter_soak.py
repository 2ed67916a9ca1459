"""Sends an hour of a shop's events through killed workers, a flushed Redis and a short retention. It checks counts."""

import argparse
import json
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from rankstream import RankstreamError
from rankstream.ranking.algorithms.loader import load_algorithm
from tests.chaos.shop_events import HOUR_MS, ShopEvents, counting_algorithm
from tests.support.cluster import Cluster
from tests.support.servers import KafkaServer, RedisServer, wait_until
from tests.support.stock import read_counts

LIMIT_S = 1_200
FAILURES = ("wrong_counts", "stale_counters")
"""The entries of a report that must be 0."""


def soak(cluster, redis, rate, seed):
    source = counting_algorithm(cluster.folder, "by_action_for_a_day", "clicks_by_user_and_brand")
    cluster.create("events", "feedback")
    events, start_ms, started_s = (
        ShopEvents(cluster, seed, click_rate=0.2),
        round(time.time() * 1000) - HOUR_MS,
        time.monotonic(),
    )
    tables = load_algorithm(source).counter_tables

    # Three quiet hours come first, of which Kafka then drops what is older than the join window.
    worker = cluster.worker(source).ready()
    events.send_responses(rate * 100, start_ms - 3 * HOUR_MS, start_ms)
    wait_until(lambda: not _errors(cluster, tables, events)[0], LIMIT_S, interval_s=1)
    assert worker.stop() == 0
    cluster.delete_records("events", before_ms=start_ms - 3 * HOUR_MS // 2)

    workers = [cluster.worker(source), cluster.worker(source)]
    faults = ["kill", "flush", "kill", "kill both", "flush", "none"]
    bounds_ms = np.linspace(start_ms, start_ms + HOUR_MS, len(faults) + 1).astype(int).tolist()
    for fault, (since_ms, until_ms) in zip(faults, pairwise(bounds_ms), strict=True):
        events.send_responses(rate * 3_600 // len(faults), since_ms, until_ms)
        print(f"{events.responses:,} sent: {fault}", file=sys.stderr)
        for _ in range({"kill": 1, "kill both": 2}.get(fault, 0)):
            workers.pop(0).kill()
            workers.append(cluster.worker(source))
        if fault == "flush":
            redis.client.flushall()
    with suppress(AssertionError):
        wait_until(lambda: not any(_errors(cluster, tables, events)), LIMIT_S, interval_s=2)
    wrong_counts, stale_counters = _errors(cluster, tables, events)
    return {
        "responses": events.responses,
        "clicks": events.clicks.total(),
        "repeated_clicks": events.repeats,
        "keys": len(events.shown) + len(events.tastes),
        "wrong_counts": wrong_counts,
        "stale_counters": stale_counters,
        "seconds": round(time.monotonic() - started_s),
    }


def _errors(cluster, tables, events):
    """The number of keys whose counts differ from the sender's own, and the number of counters that are stale."""
    (by_action, by_taste), now_ms = tables, round(time.time() * 1000)
    expected = {
        by_action: {action: [shown, events.clicks[action]] for action, shown in events.shown_by_action().items()},
        by_taste: {key: [count] for key, count in events.tastes.items()},
    }
    wrong = 0
    for table, rows in expected.items():
        keys = list(rows)
        for start in range(0, len(keys), 5_000):
            some = keys[start : start + 5_000]
            try:
                (found,) = read_counts(cluster.counters, {table: [(key, now_ms) for key in some]})
            except RankstreamError:
                return len(keys), len(tables)
            wrong += sum(row != rows[key] for key, row in zip(some, found, strict=True))
    return wrong, sum(bool(cluster.counters.why_stale(table, now_ms)) for table in tables)


def main():
    parser = argparse.ArgumentParser("scripts/chaos counters", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rate", type=int, default=500, help="requests a second, in the hour that it sends")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        KafkaServer(Path(folder, "kafka")) as kafka,
        RedisServer(Path(folder, "redis")) as redis,
        Cluster(kafka.address, redis.url, Path(folder), partitions=8) as cluster,
    ):
        report = soak(cluster, redis, arguments.rate, arguments.seed)
    print(json.dumps(report, indent=2))
    sys.exit(any(report[name] for name in FAILURES))


if __name__ == "__main__":
    main()
