"""Starts each side as a service on Apache Kafka, under a topic prefix of its own."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import msgpack
import psutil

from benchmarks.workload import Workload
from rankstream.demo.services import variables
from rankstream.demo.shop import algorithm as shop
from rankstream.stream.deployment.publisher import Publisher
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.settings import Settings
from rankstream.stream.tools.load_test import LoadTest, Result, template
from tests.support.cluster import Reader

RANKSTREAM = [sys.executable, "-m", "rankstream"]


@dataclass
class Service:
    name: str
    settings: Settings
    process: psutil.Process
    test: LoadTest
    log: Path

    def cpu_s(self) -> float:
        """Of all its processes and threads."""
        return sum(sum(one.cpu_times()[:2]) for one in (self.process, *self.process.children()))

    def send(self, requests: Sequence[bytes], rate: float) -> Result:
        templates = [template(msgpack.unpackb(request)) for request in requests]
        result = self.test.run(templates, len(templates), rate, timeout_s=120)
        if set(result.statuses) != {"no status" if self.name == "echo" else "ok"}:
            raise SystemExit(
                f"{self.name} did not answer everything: {result.summary().statuses}\n{self.log.read_text()}"
            )
        return result

    def answer(self, requests: Sequence[bytes]) -> list[bytes]:
        ids = [msgpack.unpackb(request)["id"] for request in requests]
        producer = Kafka(self.settings).producer()
        for key, request in zip(ids, requests, strict=True):
            producer.produce(self.settings.topic("requests"), request, key)
        with closing(Reader(self.settings.brokers, self.settings.topic("responses"))) as reader:
            return list(map(msgpack.packb, reader.wait_for(ids)))


def environment(settings: Settings) -> dict[str, str]:
    return os.environ | variables(settings) | {"RANKSTREAM_PREFIX": settings.prefix}


@contextmanager
def _running(settings: Settings, command: Sequence[str], workload: Workload) -> Iterator[Service]:
    name = settings.prefix
    Kafka(settings).ensure_topics(map(settings.topic, ("requests", "responses")), partitions=2)
    own = {"MODEL_FILE": str(workload.model_file), "FAUST_FOLDER": str(workload.folder / "faust")}
    with (workload.folder / f"{name}.log").open("wb") as log, LoadTest(settings) as test:
        process = psutil.Popen(
            command, env=environment(settings) | own, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            service = Service(name, settings, process, test, Path(log.name))
            service.send(workload.requests(200, actions=1, history=0), rate=200)
            yield service
        finally:
            process.kill()
            process.wait()


def settings_for(name: str, brokers: str, workload: Workload) -> Settings:
    return Settings.resolve(brokers, workload.redis_url, str(workload.folder / "packages"), name)


def cold_worker(
    settings: Settings, workload: Workload, *options: str, source: str = shop.__name__
) -> AbstractContextManager[Service]:
    command = [*RANKSTREAM, "serve", source, "--processes", "1", "--partitions", "2", *options]
    return _running(settings, command, workload)


@contextmanager
def ours(name: str, brokers: str, workload: Workload, *options: str) -> Iterator[Service]:
    settings = settings_for(name, brokers, workload)
    Publisher(settings).publish(workload.package)
    with cold_worker(settings, workload, *options) as service:
        service.send(workload.every_item(), rate=100)
        yield service


@contextmanager
def echo(brokers: str, workload: Workload) -> Iterator[Service]:
    command = [sys.executable, "-m", "benchmarks.echo_service"]
    with _running(settings_for("echo", brokers, workload), command, workload) as service:
        yield service


@contextmanager
def plain(brokers: str, workload: Workload) -> Iterator[Service]:
    uv, folder = shutil.which("uv") or str(Path(sys.executable).with_name("uv")), workload.folder / "plain-env"
    same = [
        f"{name}=={version(name)}" for name in ("faust-streaming", "catboost", "msgpack", "redis", "hiredis", "numpy")
    ]
    subprocess.run(
        [uv, "venv", "--quiet", "--allow-existing", "--no-project", "--python", sys.executable, folder], check=True
    )
    subprocess.run([uv, "pip", "install", "--quiet", "--python", folder, *same, "aiokafka<0.15"], check=True)
    command = [str(folder / "bin/python"), "-m", "benchmarks.plain_service", "worker"]
    with _running(settings_for("plain", brokers, workload), command, workload) as service:
        yield service
