"""The shop with its catalogue as a live table, through Apache Kafka and Redis."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import redis

from benchmarks import services
from benchmarks.services import Service
from benchmarks.streaming import percentiles
from benchmarks.workload import Workload
from rankstream import Client
from rankstream.demo.shop import algorithm as shop
from rankstream.stream.deployment.publisher import Publisher
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.live.views import Progress, Shards, declared_views
from rankstream.stream.stores.stores import Stores
from tests.support.servers import wait_until

UPSERTS_PER_S, REQUESTS_PER_S = 1_000, 1_000
_ROUNDS, _ROUND_S, _CHANGES, _BACKLOG = 5, 3, 300, 200_000


class Upserts:
    """A sender of the catalogue's rows."""

    def __init__(self, workload: Workload, kafka: Kafka) -> None:
        self._rows, self._producer = workload.catalogue, kafka.producer()
        self._topic, self._keys, self.sent = kafka.settings.topic("tables.catalogue"), list(self._rows), 0
        kafka.ensure_topics([self._topic])

    def send(self, keys: Iterator[str] | list[str]) -> None:
        for key in keys:
            self._producer.produce(self._topic, msgpack.packb(self._rows[key]), key)
            self.sent += 1
            if self.sent % 10_000 == 0:
                self._producer.flush()
        self._producer.flush()

    def send_random(self, count: int) -> None:
        self.send(random.choices(self._keys, k=count))

    def send_steadily(self, seconds: float) -> None:
        start, first = time.monotonic(), self.sent
        while (elapsed_s := time.monotonic() - start) < seconds:
            self.send_random(first + int(elapsed_s * UPSERTS_PER_S) - self.sent)
            time.sleep(0.005)


def measure(workload: Workload, brokers: str) -> dict[str, Any]:
    source = workload.folder / "live_shop.py"
    source.write_text(Path(shop.__file__).read_text().replace("*RATES), float))", "*RATES), float), live=True)"))
    settings = services.settings_for("live", brokers, workload)
    Publisher(settings).publish(workload.package)
    (upserts := Upserts(workload, Kafka(settings))).send(list(workload.catalogue))
    with (
        redis.Redis.from_url(workload.redis_url) as client,
        services.ours("packaged", brokers, workload) as packaged,
        services.cold_worker(settings, workload, source=str(source)) as live,
    ):

        def cpu_s(service: Service, work: Callable[[], object]) -> float:
            """Of a service and of Redis."""

            def now() -> float:
                return service.cpu_s() + sum(client.info("cpu")[f"used_cpu_{kind}"] for kind in ("sys", "user"))

            before = now()
            work()
            return now() - before

        live.send(workload.every_item(), rate=100)
        costs: dict[str, list[float]] = {"packaged": [], "live": []}
        for _ in range(_ROUNDS):
            for service in (packaged, live):
                requests = workload.requests(_ROUND_S * REQUESTS_PER_S)
                costs[service.name].append(cpu_s(service, partial(_serve, service, requests, upserts)) / len(requests))
        return {
            "cpu_us": {name: round(statistics.median(seconds) * 1e6) for name, seconds in costs.items()},
            "upserts_per_cpu_s": round(_BACKLOG / cpu_s(live, partial(_take_backlog, live, upserts))),
            "delay_ms": _delay(workload, live),
        }


def _serve(service: Service, requests: list[bytes], upserts: Upserts) -> None:
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(upserts.send_steadily, _ROUND_S * (service.name == "live"))
        service.send(requests, REQUESTS_PER_S)
        sending.result()


def _take_backlog(live: Service, upserts: Upserts) -> None:
    upserts.send_random(_BACKLOG)
    (view,) = declared_views(Stores(live.settings).cache)
    wait_until(lambda: Shards(view, Progress).offsets == (upserts.sent,))


def _delay(workload: Workload, live: Service) -> dict[str, float]:
    """One item takes the rows of two others in turn, and is ranked beside them until it has the right one's score."""
    ids, delays = ["changing", *list(workload.catalogue)[:2]], []
    with Client(live.settings.brokers, prefix=live.settings.prefix) as client:

        def scores() -> dict[Any, float | None]:
            response = client.rank({"id": time.monotonic_ns(), "actions": [{"id": item} for item in ids]})
            return {entry.id: entry.score for entry in response.ranking}

        if len(set(scores().values())) < 3:
            raise SystemExit("the three items must score differently")
        for number in range(_CHANGES + 1):
            time.sleep(0.05)
            start, model = time.perf_counter(), ids[1 + number % 2]
            client.upsert("catalogue", "changing", workload.catalogue[model])
            while (found := scores())["changing"] != found[model]:
                if time.perf_counter() - start > 30:
                    raise SystemExit("an upsert did not change the ranking")
            delays.append((time.perf_counter() - start) * 1000)
    return percentiles(delays[1:])
