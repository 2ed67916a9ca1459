"""Kafka with SASL over TLS, and Redis with an ACL over TLS."""

import re
import subprocess
from types import SimpleNamespace

import pytest

from tests.support import toy
from tests.support.cluster import Cluster, json_lines
from tests.support.servers import ROOT, KafkaServer, RedisServer, free_port

pytestmark = pytest.mark.server

KAFKA_PASSWORD, REDIS_PASSWORD, WRONG = "kafka-s3cret", "redis-s3cret", "wrong-s3cret"


def certificate(folder, name):
    key, cert = folder / f"{name}.key", folder / f"{name}.crt"
    subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", cert, *subject]
    subprocess.run(command, check=True, capture_output=True)
    return key, cert


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """Each server also has a plain port, which only the test's own checks use."""
    if not (KafkaServer.available and RedisServer.available):
        pytest.skip("needs Apache Kafka and redis-server")
    folder = tmp_path_factory.mktemp("secured")
    (key, cert), (_, stranger) = certificate(folder, "server"), certificate(folder, "stranger")
    (folder / "store.pem").write_text(key.read_text() + cert.read_text())
    kafka_port, redis_port = free_port(), free_port()
    login = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_ranker="{KAFKA_PASSWORD}";'
    kafka = KafkaServer(
        folder / "kafka",
        "sasl.enabled.mechanisms=PLAIN",
        f"listener.name.sasl_ssl.plain.sasl.jaas.config={login}",
        "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL",
        "ssl.keystore.type=PEM",
        f"ssl.keystore.location={folder / 'store.pem'}",
        listener=f"SASL_SSL://127.0.0.1:{kafka_port}",
    )
    (rules,) = re.findall(r"ACL SETUSER rankstream on >PASSWORD (.*)", (ROOT / "docs/operations.md").read_text())
    tls = ["--tls-port", str(redis_port), "--tls-cert-file", cert, "--tls-key-file", key, "--tls-auth-clients", "no"]
    acl = ["--user", "ranker", "on", f">{REDIS_PASSWORD}", *rules.replace("~rank:", "~t????????:").split()]
    with (
        kafka,
        RedisServer(folder / "redis", *tls, *acl) as redis,
        Cluster(kafka.address, redis.url, folder) as cluster,
    ):
        cluster.env |= {
            "RANKSTREAM_BROKERS": f"127.0.0.1:{kafka_port}",
            "RANKSTREAM_KAFKA_SECURITY_PROTOCOL": "SASL_SSL",
            "RANKSTREAM_KAFKA_SASL_MECHANISM": "PLAIN",
            "RANKSTREAM_KAFKA_SASL_USERNAME": "ranker",
            "RANKSTREAM_KAFKA_SASL_PASSWORD": KAFKA_PASSWORD,
            "RANKSTREAM_KAFKA_SSL_CA_LOCATION": str(cert),
            "RANKSTREAM_REDIS": f"rediss://ranker:{REDIS_PASSWORD}@127.0.0.1:{redis_port}?ssl_ca_certs={cert}",
        }
        yield SimpleNamespace(cluster=cluster, kafka=kafka_port, redis=redis_port, stranger=stranger, server=redis)


def test_the_right_credentials_work_and_are_never_shown(secured, toy_package, tmp_path):
    cluster = secured.cluster
    shown = [cluster.run("publish", toy_package)]
    worker = cluster.worker(toy.SOURCE).ready()
    shown += [cluster.run("publish", toy.repriced(toy_package, tmp_path, 1)), cluster.run("rollback", "toy")]
    shown.append(cluster.run("send", toy.write_lines(tmp_path / "requests.jsonl", [toy.request(1)])))
    assert json_lines(shown[-1].stdout)[0]["status"] == "ok"

    secured.server.client.execute_command("ACL", "SETUSER", "ranker", "off")
    secured.server.client.execute_command("CLIENT", "KILL", "USER", "ranker")
    (degraded,) = cluster.ask({"id": 2, "actions": [{"id": "not cached"}]})
    assert f"Redis at 127.0.0.1:{secured.redis}" in degraded["error"]["message"]
    secured.server.client.execute_command("ACL", "SETUSER", "ranker", "on")

    shown += [cluster.run("status"), cluster.run("status", "--json"), cluster.run("serve", "--help")]
    arguments = [child.cmdline() for child in worker.children()]
    assert worker.stop() == 0
    assert "s3cret" not in f"{[(done.stdout, done.stderr) for done in shown]} {worker.log} {degraded} {arguments}"


@pytest.mark.parametrize(
    ("server", "variable", "old", "new", "cause"),
    [
        ("kafka", "KAFKA_SASL_PASSWORD", KAFKA_PASSWORD, WRONG, "Invalid username or password"),
        ("kafka", "KAFKA_SSL_CA_LOCATION", "server.crt", "stranger.crt", "certificate verify failed"),
        ("redis", "REDIS", REDIS_PASSWORD, WRONG, "invalid username-password pair"),
        ("redis", "REDIS", "server.crt", "stranger.crt", "certificate verify failed"),
    ],
)
def test_a_wrong_one_gives_one_line_with_the_address_and_the_cause(secured, server, variable, old, new, cause):
    name = f"RANKSTREAM_{variable}"
    worker = secured.cluster.worker(toy.SOURCE, env={name: secured.cluster.env[name].replace(old, new)})
    assert worker.process.wait(60) == 1
    (line,) = worker.log.splitlines()
    assert f"127.0.0.1:{getattr(secured, server)}" in line
    assert cause in line
    assert "s3cret" not in line


@pytest.mark.parametrize(
    "arguments",
    [
        ("--redis", "redis://:1234/s3cret@127.0.0.1:1"),
        ("--redis", "redis://:s3cret@127.0.0.1:1?passwd=s3cret"),
        ("--redis", "ranker:s3cret@127.0.0.1:1"),
        ("--brokers", "ranker:s3cret@127.0.0.1:1"),
        ("--kafka", "sasl.pasword=s3cret"),
        ("--kafka", "s3cret"),
        ("--packages", "ftp://ranker:s3cret@127.0.0.1:1/packages?signature=s3cret"),
        ("--packages", "nothing://ranker:s3cret@127.0.0.1:1"),
    ],
)
def test_a_mistyped_setting_is_refused_without_its_secret(secured, toy_package, arguments):
    (line,) = secured.cluster.run("publish", toy_package, *arguments, ok=False).stderr.splitlines()
    assert "s3cret" not in line
    assert "1234" not in line
