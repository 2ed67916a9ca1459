"""Memory and latency with a catalogue of 5 million rows, beside one of 50,000."""

import math
import time
from dataclasses import replace
from typing import Any

import psutil
import pyarrow.parquet
import redis

from benchmarks import services
from benchmarks.streaming import percentiles
from benchmarks.workload import ITEMS, Workload
from rankstream import pack
from rankstream.demo.shop import algorithm as shop
from rankstream.demo.simulator import Shop

CACHE_MB = 128


def measure(workload: Workload, brokers: str) -> dict[str, Any]:
    return {str(rows): _one(replace(workload, shop=Shop(rows)), brokers, rows) for rows in (ITEMS, 5_000_000)}


def _one(workload: Workload, brokers: str, rows: int) -> dict[str, Any]:
    table, package = workload.folder / "large.parquet", workload.folder / f"rows-{rows}.zip"
    pyarrow.parquet.write_table(workload.shop.catalogue(), table)
    pack(shop.algorithm, workload.package, package, tables={"catalogue": table})
    settings = services.settings_for(f"rows-{rows}", brokers, workload)
    results = _publish(str(package), services.environment(settings), workload.redis_url, rows)

    with services.cold_worker(settings, workload, "--audit-rate", "0", "--cache-mb", str(CACHE_MB)) as worker:
        (process,) = worker.process.children()
        before_mb = process.memory_info().rss / 2**20
        results["cold_ms"] = percentiles(worker.send(workload.requests(20), 10).latency_ms)
        for _ in range(5):
            worker.send(workload.requests(5_000), math.inf)
        results["warm_ms"] = percentiles(worker.send(workload.requests(3_000), 100).latency_ms)
        results["process_growth_mb"] = round(_peak_mb(process) - before_mb)
    return results | {"cache_limit_mb": CACHE_MB}


def _publish(package: str, environment: dict[str, str], redis_url: str, rows: int) -> dict[str, Any]:
    with redis.Redis.from_url(redis_url) as client:
        before, start, peak_mb = client.info("memory")["used_memory"], time.monotonic(), 0.0
        process = psutil.Popen([*services.RANKSTREAM, "publish", package], env=environment, stdout=2)
        while process.poll() is None:
            peak_mb = max(peak_mb, _peak_mb(process))
            time.sleep(0.02)
        if process.returncode:
            raise SystemExit("publish failed")
        return {
            "publish_s": round(time.monotonic() - start, 1),
            "publish_peak_mb": round(peak_mb),
            "redis_bytes_per_row": round((client.info("memory")["used_memory"] - before) / rows),
        }


def _peak_mb(process: psutil.Process) -> float:
    """The most that was ever resident, by the kernel's own count."""
    with open(f"/proc/{process.pid}/status") as status:
        return max((int(line.split()[1]) / 1024 for line in status if line.startswith("VmHWM")), default=0)
