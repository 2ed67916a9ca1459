"""Whole services, through Apache Kafka and Redis."""

import math
import statistics
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet

from benchmarks import services
from benchmarks.measuring import Side, check_equal
from benchmarks.services import Service
from benchmarks.workload import Workload
from rankstream import pack
from rankstream.demo.shop import algorithm as shop
from tests.support.cluster import Reader


def measure(workload: Workload, brokers: str) -> dict[str, Any]:
    with (
        services.plain(brokers, workload) as plain,
        services.echo(brokers, workload) as echo,
        services.ours("unaudited", brokers, workload, "--audit-rate", "0") as unaudited,
        services.ours("audited", brokers, workload) as audited,
    ):
        sides = [plain, unaudited, audited]
        _check_equal(workload, sides)
        throughput(workload, sides, 1)  # The broker's code is compiled as it runs.
        results: dict[str, Any] = throughput(workload, sides, 5)
        results["latency_ms"] = {
            str(rate): latency(workload, [echo, *sides], rate, seconds) for rate, seconds in ((10, 40), (100, 20))
        }
        full = results["requests_per_s"]
        results["latency_by_load"] = {side.name: by_load(workload, side, full[side.name]) for side in sides}
        results["swap"] = swap(workload, audited, full["audited"] / 2, 3)
        results["idle_percent"] = idle_percent(audited)
    return results


def _check_equal(workload: Workload, sides: Sequence[Service]) -> None:
    requests = workload.requests(32)
    check_equal({side.name: Side(side.answer, list) for side in sides}, requests)


def by_load(workload: Workload, side: Service, full_rate: float) -> list[dict[str, float]]:
    rates = [round(full_rate * share) for share in (0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 1)]
    return [{"rate": rate} | percentiles(side.send(workload.requests(4 * rate), rate).latency_ms) for rate in rates]


def percentiles(latencies_ms: Any) -> dict[str, float]:
    return {f"p{rank}": round(float(np.percentile(latencies_ms, rank)), 2) for rank in (50, 99)}


def throughput(workload: Workload, sides: Sequence[Service], rounds: int) -> dict[str, dict[str, float]]:
    """Each side drains a backlog. The load generator and the broker share the machine, but not the count."""
    samples: dict[str, list[tuple[float, float]]] = {side.name: [] for side in sides}
    for _ in range(rounds):
        for side in sides:
            requests = workload.requests(600 if side.name == "plain" else 6_000)
            before = side.cpu_s()
            result = side.send(requests, math.inf)
            samples[side.name].append(
                (len(requests) / (side.cpu_s() - before), len(requests) * 1000 / result.latency_ms.max())
            )
    return {
        unit: {name: round(statistics.median(pair[position] for pair in pairs)) for name, pairs in samples.items()}
        for position, unit in enumerate(("requests_per_cpu_s", "requests_per_s"))
    }


def latency(workload: Workload, sides: Sequence[Service], rate: float, seconds: float) -> dict[str, dict[str, float]]:
    """In turns of five seconds."""
    samples: dict[str, list[float]] = {side.name: [] for side in sides}
    for _ in range(math.ceil(seconds / 5)):
        for side in sides:
            samples[side.name] += side.send(workload.requests(round(5 * rate)), rate).latency_ms.tolist()
    return {name: percentiles(latencies) for name, latencies in samples.items()}


def idle_percent(side: Service) -> float:
    before, seconds = side.cpu_s(), 15
    time.sleep(seconds)
    return round((side.cpu_s() - before) / seconds * 100, 2)


def swap(workload: Workload, side: Service, rate: float, rounds: int) -> dict[str, Any]:
    """Publishes a package in which every price differs.

    `publishing` runs from the command's start, and `swapping` from its event, until the command has returned.
    """
    samples: dict[str, list[float]] = {"steady": [], "publishing": [], "swapping": []}
    for number in range(rounds):
        package = _repriced(workload, number)
        requests = workload.requests(round(rate * 45))
        with ThreadPoolExecutor(1) as thread:
            sending = thread.submit(side.send, requests, rate)
            time.sleep(9)
            start = time.perf_counter()
            # In production it runs on another machine, so here it takes only what CPU is left.
            publish = ["nice", "-n", "19", *services.RANKSTREAM, "publish", str(package)]
            subprocess.run(publish, env=services.environment(side.settings), check=True, capture_output=True)
            end = time.perf_counter()
            result = sending.result()
        if not result.due[0] + 2 < start < end < result.due[-1]:
            raise SystemExit("the load did not cover the swap")
        with closing(Reader(side.settings.brokers, side.settings.topic("parameters"))) as events:
            event = events.wait_for_count(number + 2)[-1].timestamp()[1] / 1000 - time.time() + time.perf_counter()
        windows = {"steady": (result.due[0] + 0.5, start), "publishing": (start, end), "swapping": (event, end)}
        for name, (first, last) in windows.items():
            samples[name] += result.latency_ms[(result.due >= first) & (result.due < last)].tolist()
    return {"rate": round(rate)} | {name: percentiles(latencies) for name, latencies in samples.items()}


def _repriced(workload: Workload, number: int) -> Path:
    table, output = workload.folder / "repriced.parquet", workload.folder / f"repriced-{number}.zip"
    workload.shop.prices += 0.01
    pyarrow.parquet.write_table(workload.shop.catalogue(), table)
    pack(shop.algorithm, workload.package, output, tables={"catalogue": table})
    return output
