"""The shop of docs/performance.md: a catalogue, a trained package, and requests that never repeat."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import redis

from rankstream.demo.shop import algorithm as shop
from rankstream.demo.simulator import Shop
from rankstream.models.manifest import MAIN_MODEL, model_member
from rankstream.models.package import Package
from rankstream.models.stores.redis import RedisStore
from rankstream.offline.training import train

ITEMS = 50_000
TREES = 500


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


def build(folder: Path, redis_url: str) -> Workload:
    simulator = Shop(ITEMS)
    simulator.write(folder, examples=2_000)
    settings = {"model.iterations": TREES, "validation": 0}
    package = train(shop.algorithm, folder, folder / "shop.zip", hyperparameters=settings)
    RedisStore(redis_url, "rank").put(package)

    catalogue = {row.pop("id"): row for row in simulator.catalogue().to_pylist()}
    with redis.Redis.from_url(redis_url) as client:
        client.mset({f"item:{item}": msgpack.packb(row) for item, row in catalogue.items()})
    workload = Workload(folder, redis_url, simulator, package, catalogue)
    workload.model_file.write_bytes(package.read(model_member(MAIN_MODEL)))
    return workload
