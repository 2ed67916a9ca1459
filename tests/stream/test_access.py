"""Kafka with an authorizer: the rights that the manual lists are enough, and a missing one is named."""

import re
import subprocess

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from rankstream import Client, Unavailable
from rankstream.stream.live.views import declared_views
from tests.chaos.ledger import LIVE_CODE
from tests.support import toy
from tests.support.cluster import COMMAND, Cluster, json_lines
from tests.support.http_client import HttpClient
from tests.support.servers import ROOT, KafkaServer, free_port, wait_until
from tests.support.stock import row_count

ROLES = ("worker", "publisher", "client", "operator")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """The plain port, which only the tests' own checks use, may do anything."""
    if not KafkaServer.available:
        pytest.skip("needs Apache Kafka, and so Java and Maven")
    port, users = free_port(), " ".join(f'user_{role}="{role}"' for role in ROLES)
    with KafkaServer(
        tmp_path_factory.mktemp("guarded"),
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users=User:ANONYMOUS",
        "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT",
        "sasl.enabled.mechanisms=PLAIN",
        "listener.name.sasl_plaintext.plain.sasl.jaas.config="
        f"org.apache.kafka.common.security.plain.PlainLoginModule required {users};",
        listener=f"SASL_PLAINTEXT://127.0.0.1:{port}",
    ) as kafka:
        kafka.guarded_address = f"127.0.0.1:{port}"
        yield kafka


class Rights:
    """A cluster in which each role has exactly the rights of the manual's table."""

    def __init__(self, kafka, cluster):
        self._kafka, self._cluster, self._admin = kafka, cluster, kafka.admin()
        rows = re.findall(
            r"^\| (\w+) \| (topic|group) \| (.+) \| (.+) \|$", (ROOT / "docs/operations.md").read_text(), re.M
        )
        assert {row[0] for row in rows} == set(ROLES)
        for role, kind, names, operations in rows:
            for name in re.findall(r"`rank\.(.+?)`", names):
                self._bind(role, kind, name, operations.split(", "), AclPermissionType.ALLOW)

    def deny(self, role, name, operation="Read", kind="topic"):
        self._bind(role, kind, name, [operation], AclPermissionType.DENY)

    def _bind(self, role, kind, name, operations, permission):
        pattern = ResourcePatternType.PREFIXED if name.endswith("*") else ResourcePatternType.LITERAL
        for operation in operations:
            operation = AclOperation[re.sub(r"\B([A-Z])", r"_\1", operation).upper()]
            resource = (ResourceType[kind.upper()], self._cluster.topic(name.rstrip("*")), pattern)
            fields = (*resource, f"User:{role}", "*", operation, permission)
            (created,) = self._admin.create_acls([AclBinding(*fields)]).values()
            created.result()
        wait_until(lambda: self._admin.describe_acls(AclBindingFilter(*fields)).result())

    def properties(self, role):
        login = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN"}
        return login | {"sasl.username": role, "sasl.password": role}

    def options(self, role):
        properties = (f"--kafka={name}={value}" for name, value in self.properties(role).items())
        return ["--brokers", self._kafka.guarded_address, *properties]

    def client(self, role):
        return Client(self._kafka.guarded_address, prefix=self._cluster.settings.prefix, kafka=self.properties(role))


@pytest.fixture
def cluster(guarded, redis_server, tmp_path):
    with Cluster(guarded.address, redis_server.url, tmp_path) as cluster:
        yield cluster


@pytest.fixture
def rights(guarded, cluster):
    return Rights(guarded, cluster)


@pytest.fixture
def counting(tmp_path):
    return toy.variant(tmp_path, ("algorithm = ", LIVE_CODE))


def test_the_rights_in_the_manual_are_enough(cluster, rights, counting, toy_package, redis_server, tmp_path):
    cluster.run("publish", toy_package, *rights.options("publisher"))
    http = HttpClient(free_port())
    worker = cluster.worker(counting, "--http", http.port, *rights.options("worker")).ready()
    with rights.client("client") as client:
        best = client.rank(toy.request(1), timeout_s=60).ranking[0].id
        assert client.rank({"id": "bad", "actions": 1}).status == "error"
        client.feedback({"request": 1, "action": best, "event": "like"})
        client.upsert("stamps", "i1", {"number": 7})
    assert http.post("/rank", toy.request(2)).ok
    assert http.post("/feedback", {"request": 2, "action": "i1", "event": "click"}).status_code == 202
    wait_until(lambda: [row_count(view) for view in declared_views(cluster.stores.cache)] == [1, 1])
    variant = f"b={toy.repriced(toy_package, tmp_path, 1)}"
    cluster.run("experiment", "start", "toy", "--variant", variant, "--by", "region", *rights.options("publisher"))
    assert worker.stop() == 0
    assert "authoriz" not in worker.log.lower()

    operator = rights.options("operator")
    assert "warning" not in cluster.run("status", *operator).stdout
    assert len(json_lines(cluster.run("tail", "audits", *operator).stdout)) == 2
    assert "sent 1 distinct" in cluster.run("dead-letters", "--resend", *operator).stderr
    collected = cluster.run("collect", "--data", tmp_path / "data", "--flush", "--json", *operator)
    assert json_lines(collected.stdout)[0]["examples"] == 2
    assert "stamps" in cluster.run("table", "list", *operator).stdout
    cluster.run("forget", "user=ann", "--no-log", *operator)


@pytest.mark.parametrize(
    ("name", "kind", "named"),
    [
        ("feedback", "topic", "feedback"),
        ("requests", "topic", "requests"),
        ("parameters", "topic", "parameters"),
        ("workers", "group", "workers"),
        ("counters", "group", "feedback"),
        ("tables.stamps", "topic", "tables.stamps"),
    ],
)
def test_a_worker_that_may_not_read_exits_and_says_what(cluster, rights, counting, name, kind, named):
    rights.deny("worker", name, kind=kind)
    worker = cluster.worker(counting, *rights.options("worker"))
    assert worker.process.wait(60) == 1
    assert re.search(f"cannot read .*{cluster.topic(named)}.*authorization failed", worker.log.splitlines()[-1])


def test_readers_notice_a_right_that_is_taken_away_later(cluster, rights, counting):
    worker = cluster.worker(counting, *rights.options("worker")).ready()
    command = [*COMMAND, "tail", "responses", "-f", "--prefix", cluster.settings.prefix, *rights.options("client")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with rights.client("client") as client, subprocess.Popen(command, **pipes) as tail:
        client.rank(toy.request(1), timeout_s=60)
        assert tail.stdout.readline()
        rights.deny("worker", "feedback")
        assert worker.process.wait(60) == 1
        rights.deny("client", "responses")
        assert cluster.topic("responses") in tail.communicate(timeout=60)[1]
        with pytest.raises(Unavailable, match=f"cannot read {cluster.topic('responses')}"):
            client.rank(toy.request(2), timeout_s=60)
    assert f"cannot read {cluster.topic('feedback')}" in worker.log


def test_a_command_that_may_not_read_names_the_topic(cluster, rights, tmp_path):
    cluster.create("requests", "responses", "audits", "dead-letters", "feedback", "parameters")
    rights.deny("operator", "responses", "All")
    for *command, name in [
        ("collect", "--data", tmp_path / "data", "responses"),
        ("tail", "responses", "responses"),
        ("tail", "audits", "audits"),
        ("dead-letters", "dead-letters"),
        ("status", "parameters"),
    ]:
        if name != "responses":
            cluster.send(b"{}", topic=name, key="k", partition=0)
            rights.deny("operator", name)
        error = cluster.run(*command, *rights.options("operator"), ok=False).stderr
        assert re.search(f"{cluster.topic(name)}: .*authorization failed", error)
