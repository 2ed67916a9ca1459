"""HTTP at three times its capacity, with clients that give up after 2 s: python -m benchmarks.overload [MS]

A feature spins for MS milliseconds a request. Requests come at a fixed rate, whatever the answers do.
"""

import asyncio
import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import aiohttp
import numpy as np

from rankstream import train
from tests.support import toy
from tests.support.http_client import HttpServer

_PATIENCE_S, _DURATION_S, _CAPACITY_S = 2, 30, 5
_SPIN = """    end = time.perf_counter() + float(trouble or 0) / 1000
    while time.perf_counter() < end:
        pass
    return 1
"""


async def measure(url: str, cost_ms: str) -> dict[str, object]:
    body, seconds = json.dumps(toy.request(1, trouble=cost_ms)), defaultdict(list)
    timeout = aiohttp.ClientTimeout(_PATIENCE_S, ceil_threshold=_PATIENCE_S + 1)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session:

        async def ask() -> None:
            start = time.perf_counter()
            try:
                async with session.post(f"{url}/rank", data=body) as response:
                    await response.read()
                    outcome = str(response.status)
            except TimeoutError:
                outcome = "gave up"
            seconds[outcome].append(time.perf_counter() - start)

        async def ask_until(end: float) -> None:
            while time.perf_counter() < end:
                await ask()

        await asyncio.gather(*(ask_until(time.perf_counter() + _CAPACITY_S) for _ in range(4)))
        capacity = len(seconds.pop("200")) / _CAPACITY_S
        start = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for due in np.arange(0, _DURATION_S, 1 / (3 * capacity)).tolist():
                await asyncio.sleep(start + due - time.perf_counter())
                tasks.create_task(ask())
    outcomes = {
        outcome: {"count": len(times), "p50_ms, p99_ms": (np.percentile(times, [50, 99]) * 1000).round().tolist()}
        for outcome, times in seconds.items()
    }
    return {
        "capacity_per_s": capacity,
        "useful_share": round(len(seconds["200"]) / _DURATION_S / capacity, 2),
    } | outcomes


def main(cost_ms: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = toy.variant(folder, ('    if trouble == "divide":', _SPIN + '    if trouble == "divide":'))
        train(source, toy.write_data(folder / "data"), folder / "p.zip")
        with HttpServer(folder, source, "--parameters", folder / "p.zip") as server:
            print(json.dumps(asyncio.run(measure(server.url, cost_ms))))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "50")
