"""Sends steady traffic through seeded faults, then checks each response, the live data and the collected log."""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from rankstream import RankstreamError
from rankstream.offline.data.log import Log
from rankstream.offline.data.logged import ExampleReader
from rankstream.ranking.algorithms.loader import load_algorithm
from tests.chaos.faults import LIMIT_S, NAMES, Faults
from tests.chaos.ledger import MAX_STALENESS_S, Ledger
from tests.support import toy
from tests.support.cluster import Cluster, decoded
from tests.support.servers import KafkaCluster, KafkaServer, RedisCluster, RedisServer, ReplicatedRedis, wait_until
from tests.support.stock import read_counts
from tests.support.traffic import Traffic

REDIS_KINDS = {"replicated": ReplicatedRedis, "cluster": RedisCluster}
FAILURES = ("unanswered", "wrong", "unaudited", "miscounted", "miscollected", "undone", "too_stale", "wrong_rows")
"""The entries of a report that must be 0."""


def request(number):
    """Every tenth names an item that no cache has seen, so it needs Redis."""
    plain = toy.request(number)
    return plain | {"actions": [*plain["actions"], {"id": f"new {number}"}]} if number % 10 == 0 else plain


def soak(folder, seed, requests, count, rate, nodes=1, redis_kind=ReplicatedRedis):
    generator = random.Random(seed)
    # Each kind once and alone, before any comes twice or on top of another.
    names = [name for _ in range(count) for name in generator.sample(NAMES, len(NAMES))][:count]
    overlaps = [len(NAMES) <= position < count - 1 and generator.random() < 0.25 for position in range(count)]
    recoveries = defaultdict(list)
    with (
        (KafkaCluster if nodes == 3 else KafkaServer)(folder / "kafka") as kafka,
        redis_kind(folder / "redis") as redis,
        Cluster(kafka.address, redis.url, folder) as cluster,
    ):
        faults = Faults(cluster, kafka, redis, generator)
        faults.await_workers()
        ledger = Ledger(cluster, request)
        with Traffic(cluster, rate, request, ledger.send) as traffic:
            alone = True
            for name, overlap in zip(names, overlaps, strict=True):
                print(f"{traffic.sent:,} sent: {name}", file=sys.stderr)
                getattr(faults, name)()
                if not overlap:
                    recoveries[name if alone else "two or more at once"].append(_recovery_s(traffic))
                    faults.await_workers()
                alone = not overlap
            wait_until(lambda: traffic.sent >= requests, 2 * requests / rate)
        cluster.producer.flush()
        return (
            {"seed": seed, "nodes": nodes, "faults": count, "undone": faults.undone}
            | _outcome(cluster, traffic, faults)
            | _learnt(cluster, faults, ledger, traffic.sent)
            | _live(cluster, ledger)
            | {
                "recovery_s": {
                    name: {"median": round(statistics.median(times), 1), "max": round(max(times), 1)}
                    for name, times in sorted(recoveries.items())
                }
            }
        )


def _recovery_s(traffic):
    """From the fault's end until 100 new requests in a row have come back `ok`."""
    start = time.monotonic()
    wait_until(lambda: {answer["status"] for answer in traffic.next_answers()} == {"ok"}, LIMIT_S)
    return time.monotonic() - start


def _outcome(cluster, traffic, faults):
    responses, audits = cluster.reader("responses"), cluster.reader("audits")
    deadline = time.monotonic() + LIMIT_S
    while min(len(responses.by_id()), len(audits.by_id())) < traffic.sent and time.monotonic() < deadline:
        pass
    first, sent = responses.by_id(), set(range(traffic.sent))
    unanswered = len(sent - first.keys())
    return {
        "requests": traffic.sent,
        "unanswered": unanswered,
        "wrong": None if unanswered else len(traffic.wrong(faults.good, faults.source, faults.data)),
        "unaudited": len(sent - audits.by_id().keys()),
        "duplicates": len(responses.messages()) - len(first),
        "not_ok": dict(Counter(answer["error"]["code"] for answer in first.values() if "error" in answer)),
        "packages_served": len({answer["parameters"] for answer in first.values()}),
    }


def _live(cluster, ledger):
    """Whether an `ok` response held too old a value, and whether Redis has the table's rows in the end."""
    responses = map(decoded, cluster.reader("responses").messages())
    ok = {response["attempt"] for response in responses if response["status"] == "ok"}
    audits = map(decoded, cluster.reader("audits").messages())
    ages_s = [ledger.staleness_s(audit) for audit in audits if audit["attempt"] in ok]
    with suppress(AssertionError):
        wait_until(lambda: not ledger.wrong_rows(), LIMIT_S)
    return {
        "upserts": ledger.upserts,
        "stalest_s": round(max(ages_s), 1),
        "too_stale": sum(age_s > MAX_STALENESS_S for age_s in ages_s),
        "wrong_rows": ledger.wrong_rows(),
    }


def _learnt(cluster, faults, ledger, sent):
    """How far the counters and the collected log are from each click and each request, once."""
    clicks = Counter(click["action"] for click in map(ledger.click, range(sent)) if click)
    (table,) = load_algorithm(faults.source).counter_tables

    def miscounted():
        try:
            (rows,) = read_counts(cluster.counters, {table: [(action, int(time.time() * 1000)) for action in clicks]})
        except RankstreamError:
            return clicks.total()
        return sum(abs(count - clicks[action]) for action, (count,) in zip(clicks, rows, strict=True))

    with suppress(AssertionError, TimeoutError):
        wait_until(lambda: not miscounted(), LIMIT_S)
    cluster.run(*faults.collect, "--flush")
    examples = map(ExampleReader(None), Log(faults.collect[2]).entries(failures=True))
    collected = Counter((one.example.id, len(one.example.outcomes)) for one in examples)
    collected.subtract((number, int(bool(ledger.click(number)))) for number in range(sent))
    return {"clicks": clicks.total(), "miscounted": miscounted(), "miscollected": sum(map(abs, collected.values()))}


def main():
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=40_000, help="at least this many")
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--rate", type=int, default=100, help="requests a second")
    parser.add_argument("--nodes", type=int, choices=(1, 3), default=3, help="of Kafka")
    parser.add_argument("--redis", choices=REDIS_KINDS, default="replicated", help="with a replica, or a cluster")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the logs in this new folder")
    arguments = parser.parse_args()
    if not (KafkaServer.available and RedisServer.available):
        parser.error("it needs redis-server, Java and Maven")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        sizes = arguments.requests, arguments.faults, arguments.rate, arguments.nodes
        report = soak(folder, arguments.seed, *sizes, REDIS_KINDS[arguments.redis])
    print(json.dumps(report, indent=2))
    sys.exit(any(report[name] for name in FAILURES))


if __name__ == "__main__":
    main()
