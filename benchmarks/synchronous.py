"""`POST /rank`, beside FastAPI. Each client keeps its connection, and sends a request when the last is answered."""

import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection

from benchmarks import services
from benchmarks.measuring import Side, check_equal
from benchmarks.streaming import percentiles
from benchmarks.workload import Workload
from rankstream.demo.shop import algorithm as shop
from tests.support.http_client import HttpServer
from tests.support.servers import Server, free_port

_ROUNDS, _REQUESTS = 12, 320


class PlainHttp(Server):
    def __init__(self, workload: Workload) -> None:
        self.port = free_port()
        command = [sys.executable, "-m", "uvicorn", "benchmarks.plain_http:app", "--no-access-log", "--port"]
        own = {"MODEL_FILE": str(workload.model_file), "RANKSTREAM_REDIS": workload.redis_url}
        super().__init__(workload.folder / "plain-http", [*command, str(self.port)], own)

    def answers(self) -> bool:
        with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.connect()
            return True
        return False


def measure(workload: Workload, brokers: str) -> dict[str, dict[str, dict[str, float]]]:
    """`no_kafka` records nothing, like `plain`. The others write each request and response to Kafka."""
    audited, unaudited = free_port(), free_port()
    with (
        PlainHttp(workload) as plain,
        HttpServer(workload.folder, shop.__name__, "--parameters", workload.folder / "shop.zip") as alone,
        services.ours("http-audited", brokers, workload, "--http", str(audited)),
        services.ours("http-unaudited", brokers, workload, "--http", str(unaudited), "--audit-rate", "0"),
    ):
        _answers(alone.port, workload.every_item())
        ports = {"plain": plain.port, "no_kafka": alone.port, "unaudited": unaudited, "audited": audited}
        check_equal({name: Side(partial(_answers, port), list) for name, port in ports.items()}, workload.requests(32))
        _latencies(workload, ports, 8, rounds=3)  # The broker's code is compiled as it runs.
        return {f"{clients}_clients": _latencies(workload, ports, clients, _ROUNDS) for clients in (1, 8)}


def _latencies(workload: Workload, ports: dict[str, int], clients: int, rounds: int) -> dict[str, dict[str, float]]:
    samples: dict[str, list[float]] = {name: [] for name in ports}
    with ThreadPoolExecutor(clients) as threads:
        for _ in range(rounds):
            for name, port in ports.items():
                shares = [workload.requests(_REQUESTS // clients) for _ in range(clients)]
                samples[name] += [ms for timed in threads.map(partial(_post, port), shares) for _, ms in timed]
    return {name: percentiles(latencies) for name, latencies in samples.items()}


def _answers(port: int, requests: Sequence[bytes]) -> list[bytes]:
    return [body for body, _ in _post(port, requests)]


def _post(port: int, requests: Sequence[bytes]) -> list[tuple[bytes, float]]:
    timed = []
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.connect()
        for request in requests:
            start = time.perf_counter()
            connection.request("POST", "/rank", request)
            response = connection.getresponse()
            body = response.read()
            timed.append((body, (time.perf_counter() - start) * 1000))
            if response.status != 200 or b"degraded" in body:
                raise SystemExit(f"port {port} answered {response.status}: {body[:300]!r}")
    return timed
