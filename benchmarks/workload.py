"""The shop of docs/performance.md: a catalogue, a trained package, and requests that never repeat."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import redis

from benchmarks.measuring import in_batches
from rankstream import Algorithm, train
from rankstream.demo.shop import algorithm as shop
from rankstream.demo.simulator import Shop
from rankstream.models.backends.info import model_member
from rankstream.models.packages.package import Package
from rankstream.ranking.algorithms.hyperparameters import MAIN_MODEL
from rankstream.ranking.goldens.replay import verified
from rankstream.ranking.pipeline.binding import BoundProgram, load_package
from rankstream.stream.stores.redis import RedisStore

ITEMS = 50_000
ALL_TREES = {"model.iterations": 500, "validation": 0}


@dataclass
class Workload:
    folder: Path
    redis_url: str
    shop: Shop
    package: Package
    catalogue: dict[str, dict[str, Any]]

    @property
    def model_file(self) -> Path:
        return self.folder / "model.cbm"

    def requests(self, count: int, actions: int = 100, history: int = 50) -> list[bytes]:
        return [msgpack.packb(self.shop.request(actions, history)) for _ in range(count)]

    def every_item(self) -> list[bytes]:
        """Requests that name the whole catalogue, to warm a cache."""
        ids = list(self.catalogue)
        chunks = (ids[start : start + 1000] for start in range(0, len(ids), 1000))
        return [msgpack.packb({"id": 0, "actions": [{"id": item} for item in chunk]}) for chunk in chunks]

    def program(self, algorithm: Algorithm, package: Package | None = None, **options: Any) -> BoundProgram:
        """As a pool process has it: on Redis, with a warm cache."""
        store, package = RedisStore(self.redis_url, "rank"), package or self.package
        store.put(package)
        bound = verified(load_package(algorithm, store.open(package.id), **options))
        in_batches(bound, 1)(self.every_item())
        return bound

    def store_for_plain(self, rows: dict[str, dict[str, Any]], prefix: str) -> None:
        with redis.Redis.from_url(self.redis_url) as client:
            client.mset({f"{prefix}:{item}": msgpack.packb(row) for item, row in rows.items()})


def build(folder: Path, redis_url: str) -> Workload:
    simulator = Shop(ITEMS)
    simulator.write(folder, examples=2_000)
    package = train(shop.algorithm, folder, folder / "shop.zip", hyperparameters=ALL_TREES)
    catalogue = {row.pop("id"): row for row in simulator.catalogue().to_pylist()}
    workload = Workload(folder, redis_url, simulator, package, catalogue)
    workload.store_for_plain(catalogue, "item")
    workload.model_file.write_bytes(package.read(model_member(MAIN_MODEL)))
    return workload
