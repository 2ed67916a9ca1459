"""No Docker engine is needed: Compose resolves the file, and each service's own command runs natively."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from rankstream import Client
from rankstream.demo.simulator import Shop
from tests.support.servers import ROOT, KafkaServer, RedisServer, Server, free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def services():
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    return json.loads(
        subprocess.check_output(["docker-compose", "--profile", "*", "config", "--format", "json"], cwd=ROOT)
    )["services"]


def test_ports_are_on_loopback_and_workers_can_scale_and_do_not_run_as_root(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert not services["worker"].keys() & {"ports", "container_name"}
    assert re.findall(r"^USER (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE) == ["10001"]


class Native(Server):
    def __init__(self, folder, command, environment, health):
        super().__init__(folder, command, environment)
        self._health = health

    def answers(self):
        return subprocess.run(self._health, env=self._environment, capture_output=True).returncode == 0


def test_the_services_commands_and_variables_make_a_working_stack(services, tmp_path, monkeypatch):
    if not (KafkaServer.available and RedisServer.available):
        pytest.skip("needs Apache Kafka and redis-server")
    ports = {port: str(free_port()) for port in ("9092", "19092", "19093", "6379", "8080")}

    def local(text):
        """Container names, ports and volumes, as they are on this machine."""
        text = re.sub(r"\b(kafka|redis|0\.0\.0\.0)(?=:\d)", "127.0.0.1", text.replace("$$", "$"))
        text = re.sub(r"\b\d{4,5}\b", lambda found: ports.get(found[0], found[0]), text)
        return re.sub(r"^/(var/lib|data)", lambda found: f"{tmp_path}/volumes/{found[1]}", text)

    def variables(name):
        path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
        return {key: local(value) for key, value in services[name].get("environment", {}).items()} | path

    def command(name):
        return list(map(local, services[name]["command"]))

    def start(name, arguments, environment):
        health = list(map(local, services[name]["healthcheck"]["test"][1:]))
        return stack.enter_context(Native(tmp_path / name, arguments, environment, health))

    def first_line(name):
        options = {"env": variables(name) | {"PYTHONUNBUFFERED": "1"}, "text": True, "start_new_session": True}
        with subprocess.Popen(command(name), stdout=subprocess.PIPE, **options) as process:
            line = process.stdout.readline()
            os.killpg(process.pid, signal.SIGKILL)
        return line

    shop = Shop(5_000)
    monkeypatch.chdir(ROOT)
    (tmp_path / "volumes/data").mkdir(parents=True)
    with ExitStack() as stack:
        # The image turns KAFKA_A_B into the property a.b.
        broker = {key[6:].lower().replace("_", "."): v for key, v in variables("kafka").items() if key[:6] == "KAFKA_"}
        properties = [f"{key}={value}" for key, value in broker.items()]
        start("kafka", ["scripts/kafka", *properties], {"KAFKA_DATA": str(tmp_path / "kafka")})
        start("redis", [*command("redis"), "--bind", "127.0.0.1"], variables("redis"))
        subprocess.run(command("train"), env=os.environ | variables("train"), check=True)
        start("worker", command("worker"), variables("worker"))
        with Client(f"127.0.0.1:{ports[services['kafka']['ports'][0]['published']]}") as client:
            request = shop.request() | {"actions": [{"id": "sku-000001"}, {"id": "sku-000002"}]}
            assert len(client.rank(request, timeout_s=60).ranking) == 2
            subprocess.run(command("traffic"), env=os.environ | variables("traffic"), check=True)
            assert [entry.id for entry in client.rank(request | {"id": 2}, timeout_s=60).ranking] == ["sku-000001"]
        assert "wrote" not in subprocess.check_output(command("train"), env=os.environ | variables("train"), text=True)
        assert first_line("collect").startswith("collected into")
        subprocess.run(["sh", "-c", 'rankstream collect --data "$DATA" --flush'], env=variables("collect"), check=True)
        assert first_line("retrain").startswith("Nothing is new")
    assert list((tmp_path / "volumes/data").glob("append*"))
