"""Starts each side as a service on Apache Kafka, under a topic prefix of its own."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import msgpack
import psutil

from benchmarks.workload import Workload
from rankstream.demo.services import variables
from rankstream.demo.shop import algorithm as shop
from rankstream.models.package import Package
from rankstream.stream.kafka import Kafka
from rankstream.stream.load import LoadTest, Result, template
from rankstream.stream.publishing import Publisher
from rankstream.stream.settings import Settings

RANKSTREAM = [sys.executable, "-m", "rankstream"]


@dataclass
class Service:
    name: str
    settings: Settings
    process: psutil.Process
    test: LoadTest

    def cpu_s(self) -> float:
        """Of all its processes and threads."""
        return sum(sum(one.cpu_times()[:2]) for one in (self.process, *self.process.children()))

    def send(self, requests: Sequence[bytes], rate: float) -> Result:
        templates = [template(msgpack.unpackb(request)) for request in requests]
        result = self.test.run(templates, len(templates), rate, timeout_s=120)
        if set(result.statuses) != {"no status" if self.name == "echo" else "ok"}:
            raise SystemExit(f"{self.name} did not answer everything: {result.summary().statuses}")
        return result


def environment(settings: Settings) -> dict[str, str]:
    return os.environ | variables(settings) | {"RANKSTREAM_PREFIX": settings.prefix}


@contextmanager
def _running(name: str, settings: Settings, command: Sequence[str], workload: Workload) -> Iterator[Service]:
    Kafka(settings).ensure_topics(map(settings.topic, ("requests", "responses")), partitions=2)
    own = {"MODEL_FILE": str(workload.model_file), "FAUST_FOLDER": str(workload.folder / "faust")}
    with (workload.folder / f"{name}.log").open("wb") as log, LoadTest(settings) as test:
        process = psutil.Popen(command, env=environment(settings) | own, stdout=log, stderr=log)
        try:
            service = Service(name, settings, process, test)
            service.send(workload.requests(300), rate=200)
            yield service
        finally:
            process.kill()
            process.wait()


def _settings(name: str, brokers: str, workload: Workload) -> Settings:
    return Settings.resolve(brokers, workload.redis_url, str(workload.folder / "packages"), name)


@contextmanager
def ours(
    name: str, brokers: str, workload: Workload, *options: str, package: Package | None = None
) -> Iterator[Service]:
    settings = _settings(name, brokers, workload)
    Publisher(settings).publish(package or workload.package)
    command = [*RANKSTREAM, "serve", shop.__name__, "--processes", "1", "--partitions", "2", *options]
    with _running(name, settings, command, workload) as service:
        service.send(workload.every_item(), rate=100)
        yield service


@contextmanager
def echo(brokers: str, workload: Workload) -> Iterator[Service]:
    command = [sys.executable, "-m", "benchmarks.echo_service"]
    with _running("echo", _settings("echo", brokers, workload), command, workload) as service:
        yield service


@contextmanager
def plain(brokers: str, workload: Workload) -> Iterator[Service]:
    uv, folder = shutil.which("uv") or str(Path(sys.executable).with_name("uv")), workload.folder / "plain-env"
    same = [
        f"{name}=={version(name)}" for name in ("faust-streaming", "catboost", "msgpack", "redis", "hiredis", "numpy")
    ]
    subprocess.run([uv, "venv", "--quiet", "--no-project", "--python", sys.executable, folder], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", folder, *same, "aiokafka<0.15"], check=True)
    command = [str(folder / "bin/python"), "-m", "benchmarks.plain_service", "worker"]
    with _running("plain", _settings("plain", brokers, workload), command, workload) as service:
        yield service
