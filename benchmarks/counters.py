"""Counters at a shop's volume: what a response costs, how soon a worker is ready, and what the join takes.

A real worker reads backlogs of the events topic. CPU is that of the worker and Redis together.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from rankstream.ranking.counters.event_join import EventJoin
from rankstream.ranking.counters.rows import Forgotten
from rankstream.ranking.messages.feedback import Feedback, Served, join_windows
from rankstream.stream.live.join_store import temporary_database
from rankstream.stream.live.views import Progress, Shards, declared_views
from tests.chaos.shop_events import HOUR_MS, ShopEvents, counting_algorithm
from tests.support.cluster import Cluster, Worker
from tests.support.servers import RedisServer, wait_until

_BACKLOG, _HISTORY, _IN_WINDOW = 300_000, 100_000, 2_000_000
_LONGEST_S = 1_200


def measure(folder: Path, brokers: str) -> dict[str, Any]:
    with RedisServer(folder / "counters-redis") as redis:
        bench = _Bench(folder, brokers, redis)
        return {
            "responses_per_cpu_s": {
                name: bench.responses_per_cpu_s(name) for name in ("by_action", "by_user_and_brand")
            },
            "ready_s_by_hours_of_history": {hours: bench.ready_s(hours) for hours in (4, 40)},
            "join_us_an_event_by_actions": {size: _join_us_an_event(size) for size in (20, 10_000)},
            **bench.join_size(),
        }


class _Bench:
    def __init__(self, folder: Path, brokers: str, redis: RedisServer) -> None:
        self._folder, self._brokers, self._redis = folder, brokers, redis

    def responses_per_cpu_s(self, counter: str) -> int:
        with self._cluster(counter) as (cluster, source):
            worker = cluster.worker(source).ready()
            process = psutil.Process(worker.process.pid)
            process.suspend()
            ShopEvents(cluster).send_responses(_BACKLOG, _now_ms() - HOUR_MS // 6, _now_ms())
            before_s = self._cpu_s(process)
            process.resume()
            _await_count(cluster, _BACKLOG)
            return round(_BACKLOG / (self._cpu_s(process) - before_s))

    def ready_s(self, hours: int) -> float:
        """With an hourly counter, after Redis is lost. No checkpoint exists, which is the slower case."""
        with self._cluster("by_action") as (cluster, source):
            ShopEvents(cluster).send_responses(_HISTORY // 4 * hours, _now_ms() - hours * HOUR_MS, _now_ms())
            started_s = time.monotonic()
            worker = cluster.worker(source)
            wait_until(lambda: (heartbeat := worker.heartbeat()) and heartbeat.ready, _LONGEST_S, interval_s=0.1)
            return round(time.monotonic() - started_s, 1)

    def join_size(self) -> dict[str, int]:
        """The growth of a worker once two million responses, with their users and brands, are in the join window."""
        with self._cluster("clicks_by_user_and_brand") as (cluster, source):
            worker = cluster.worker(source).ready()
            before = psutil.Process(worker.process.pid).memory_info().rss
            ShopEvents(cluster).send_responses(_IN_WINDOW, _now_ms() - HOUR_MS, _now_ms())
            _await_count(cluster, _IN_WINDOW)
            growth = psutil.Process(worker.process.pid).memory_info().rss - before
            return {
                "join_memory_mb": round(growth / 2**20),
                "join_disk_bytes_a_response": _join_bytes(worker) // _IN_WINDOW,
            }

    @contextmanager
    def _cluster(self, counter: str) -> Iterator[tuple[Cluster, Path]]:
        self._redis.client.flushall()
        with Cluster(self._brokers, self._redis.url, self._folder, partitions=8) as cluster:
            cluster.create("events", "feedback")
            yield cluster, counting_algorithm(self._folder, counter)
            cluster.delete_records("events")

    def _cpu_s(self, process: psutil.Process) -> float:
        redis_s = sum(self._redis.client.info("cpu")[f"used_cpu_{kind}"] for kind in ("sys", "user"))
        return redis_s + sum(process.cpu_times()[:2])


def _join_us_an_event(size: int, events: int = 40_000) -> float:
    """One event with no keys on each action of responses of this size."""
    join, offsets, now_ms = EventJoin(temporary_database(), join_windows([]), Forgotten()), count(), _now_ms()
    actions, started_s = [f"sku-{number}" for number in range(size)], time.process_time()
    for request in range(events // size):
        join.add(0, next(offsets), now_ms, Served(request, now_ms, actions, {"user": "ann", "brand": list(actions)}))
        for action in actions:
            join.add(0, next(offsets), now_ms, Feedback(request=request, action=action, event="click"))
    return round((time.process_time() - started_s) / events * 1e6, 1)


def _await_count(cluster: Cluster, responses: int) -> None:
    def has_all() -> bool:
        return any(sum(Shards(view, Progress).offsets) >= responses for view in declared_views(cluster.stores.cache))

    wait_until(has_all, _LONGEST_S, interval_s=0.2)


def _join_bytes(worker: Worker) -> int:
    """The size of the worker's open files that have no name."""
    descriptors = Path(f"/proc/{worker.process.pid}/fd").iterdir()
    return sum(link.stat().st_size for link in descriptors if str(link.readlink()).endswith("(deleted)"))


def _now_ms() -> int:
    return round(time.time() * 1000)
