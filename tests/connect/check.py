"""Runs PostgreSQL, Debezium and Kafka Connect, and checks that a live table follows each format that they write."""

import argparse
import base64
import getpass
import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import requests

from rankstream import Client
from rankstream.ranking.formats.schemas.schema import schema_id
from tests.connect import offers
from tests.support.cluster import Cluster
from tests.support.docs import blocks, shell
from tests.support.servers import ROOT, KafkaServer, RedisServer, RegistryServer, Server, free_port, is_up, wait_until

GUIDE = "docs/postgresql.md"
RECORDED = Path(__file__).with_name("records.json.gz")
_JSON, _AVRO = "org.apache.kafka.connect.json.JsonConverter", "io.apicurio.registry.utils.converter.AvroConverter"
_UNWRAP = {
    "transforms": "unwrap",
    "transforms.unwrap.type": "io.debezium.transforms.ExtractNewRecordState",
    "transforms.unwrap.delete.tombstone.handling.mode": "rewrite",
}


def converters(registry_url):
    """The settings of each format's connector."""
    avro = {"": _AVRO, ".apicurio.registry.url": registry_url, ".apicurio.registry.auto-register": "true"}
    avro |= {".apicurio.registry.as-confluent": "true", ".apicurio.registry.use-id": "contentId"}
    avro |= {".apicurio.registry.headers.enabled": "false"}
    no_schemas = {f"{part}.converter": _JSON for part in ("key", "value")}
    no_schemas |= {f"{part}.converter.schemas.enable": "false" for part in ("key", "value")}
    return {
        "stock": {},
        "bare": no_schemas | {"decimal.handling.mode": "string", "time.precision.mode": "isostring"},
        "unwrapped": _UNWRAP | {"key.converter": "org.apache.kafka.connect.storage.StringConverter"},
        "avro": {f"{part}.converter{name}": value for part in ("key", "value") for name, value in avro.items()},
    }


class Postgres(Server):
    def __init__(self, folder):
        programs = Path(subprocess.check_output(["pg_config", "--bindir"], text=True).strip())
        as_user = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"] * (getpass.getuser() == "root")
        folder.mkdir()
        if as_user:
            shutil.chown(folder, "postgres")
        self.port, data = free_port(), folder / "data"
        subprocess.run(
            [*as_user, programs / "initdb", "-A", "trust", "-U", "postgres", data], check=True, capture_output=True
        )
        options = ["-c", "wal_level=logical", "-c", "listen_addresses=127.0.0.1", "-p", str(self.port), "-k", folder]
        super().__init__(folder, [*as_user, programs / "postgres", "-D", data, *options])

    def sql(self, text):
        command = ["psql", "-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres", "-v", "ON_ERROR_STOP=1"]
        return subprocess.run(command, input=text, text=True, capture_output=True).returncode == 0

    def answers(self):
        return self.sql("SELECT 1")

    def stop(self):
        self.process.send_signal(3)  # Its children end with it only then.
        self.process.wait()


class Connect(Server):
    def __init__(self, folder, brokers):
        home, self.url = os.environ["CONNECT_HOME"], f"http://127.0.0.1:{free_port()}"
        settings = {
            "bootstrap.servers": brokers,
            "listeners": self.url,
            "key.converter": _JSON,
            "value.converter": _JSON,
        }
        settings |= {"offset.storage.file.filename": folder / "offsets", "plugin.path": f"{home}/plugins"}
        main = ["org.apache.kafka.connect.cli.ConnectStandalone", folder / "connect.properties"]
        super().__init__(folder, ["java", "-Xmx1g", "-cp", f"{home}/libs/*", *main])
        (folder / "connect.properties").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))

    def answers(self):
        return is_up(f"{self.url}/connectors")

    def add(self, name, port, settings):
        config = {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": "127.0.0.1",
            "database.port": port,
            "database.user": "postgres",
            "database.dbname": "postgres",
            "plugin.name": "pgoutput",
            "slot.name": name,
            "publication.name": name,
            "topic.prefix": name,
            "table.include.list": "public.offers",
            "topic.creation.default.replication.factor": -1,
            "topic.creation.default.partitions": 3,
            "topic.creation.default.cleanup.policy": "compact",
        }
        reply = requests.put(f"{self.url}/connectors/{name}/config", json=config | settings)
        assert reply.ok, reply.text


def rows_of(cluster, name):
    found = {key: cluster.run("table", "get", name, key, ok=None).stdout for key in offers.ROWS}
    return {key: json.loads(text) if text else None for key, text in found.items()}


def schema_at(registry, path):
    """A schema's text, with the schemas that it refers to by their names."""
    found = requests.get(f"{registry.url}/{path}").json()
    references = {
        one["name"]: schema_at(registry, f"subjects/{one['subject']}/versions/{one['version']}")
        for one in found.get("references") or ()
    }
    return {"text": found["schema"], "references": references}


def record(cluster, registry):
    """Write each topic's records, and the schemas that they name."""
    topics = {name: cluster.records(f"tables.{name}") for name in offers.FORMATS}
    ids = {schema_id(part) for records in topics.values() for one in records for part in (one.key(), one.value())}
    schemas = {number: schema_at(registry, f"schemas/ids/{number}") for number in ids - {None}}

    def encoded(part):
        return part and base64.b64encode(part).decode()

    records = {
        name: [[encoded(one.key()), encoded(one.value())] for one in of_topic] for name, of_topic in topics.items()
    }
    RECORDED.write_bytes(gzip.compress(json.dumps({"schemas": schemas, "records": records}).encode(), mtime=0))


def check(folder, records):
    with ExitStack() as stack:
        servers = [Postgres(folder / "postgres"), KafkaServer(folder / "kafka"), RedisServer(folder / "redis")]
        postgres, kafka, redis, registry = map(stack.enter_context, [*servers, RegistryServer(folder / "registry")])
        assert postgres.sql(offers.CREATE)
        connect = stack.enter_context(Connect(folder / "connect", kafka.address))
        for name, settings in converters(registry.url.replace("ccompat/v6", "registry/v2")).items():
            connect.add(name, postgres.port, settings)
        topics = {f"tables.{name}": f"{name}.public.offers" for name in offers.FORMATS}
        cluster = stack.enter_context(Cluster(kafka.address, redis.url, folder, topics=topics, registry=registry.url))
        wait_until(lambda: all(len(cluster.records(role)) == 2 for role in topics), 180, connect.log.read_text, 1)
        worker = cluster.worker(offers.__file__).ready()
        assert postgres.sql(offers.CHANGE)
        for name in offers.FORMATS:
            wait_until(
                lambda name=name: rows_of(cluster, name) == offers.rows_in(name),
                what=lambda name=name: rows_of(cluster, name),
            )
            print(f"ok  {name}: the rows follow PostgreSQL")
        assert not cluster.records("dead-letters"), worker.log
        if records:
            record(cluster, registry)
        with Client(cluster.settings) as client:
            for name in offers.FORMATS:
                client.upsert(name, 3, None)
                theirs, *_, ours = [
                    one for one in cluster.records(f"tables.{name}") if one.key() == last_key(cluster, name)
                ]
                assert (ours.value(), ours.partition()) == (None, theirs.partition())
                assert theirs.value()
                print(f"ok  {name}: our delete has the connector's key and partition")
        follow_guide(folder / "guide", postgres, connect, kafka, redis)
        print("ok  the guide: an item that sells out leaves the ranking")


def follow_guide(folder, postgres, connect, kafka, redis):
    """The guide's own snippets, with this run's ports, in a database of their own."""
    folder.mkdir()
    port = free_port()
    ours = {
        "5432": postgres.port,
        "http://127.0.0.1:8083": connect.url,
        "8080": port,
        'dbname": "postgres': 'dbname": "shop',
    }

    def snippets(language):
        return [re.sub("|".join(ours), lambda found: str(ours[found[0]]), one) for one in blocks(GUIDE, language)]

    assert postgres.sql("CREATE DATABASE shop;\n\\connect shop\n" + snippets("sql")[0])
    (folder / "offers.json").write_text(snippets("json")[0])
    (folder / "algorithm.py").write_text(snippets("python")[0])
    start_connector, deploy, ask = snippets("sh")
    prepare, serve = deploy.rstrip().rsplit("\n", 1)
    servers = {"RANKSTREAM_BROKERS": kafka.address, "RANKSTREAM_REDIS": redis.url, "RANKSTREAM_PACKAGES": "packages"}
    shell(start_connector + prepare, folder, **servers)
    command = f"cd {folder}; {prepare.splitlines()[0]}; exec {Path(sys.executable).parent}/{serve}"
    worker = Server(folder, ["bash", "-c", command], servers)
    worker.answers = lambda: is_up(f"http://127.0.0.1:{port}/readyz")

    def ranked():
        return sorted(entry["id"] for entry in json.loads(shell(ask, folder))["ranking"])

    with worker:
        wait_until(lambda: ranked() == ["sku-000001", "sku-000002"], what=ranked)
        assert postgres.sql("\\connect shop\n" + re.search("`(UPDATE .*?)`", (ROOT / GUIDE).read_text())[1])
        wait_until(lambda: ranked() == ["sku-000001"], what=ranked)


def last_key(cluster, name):
    return max(cluster.records(f"tables.{name}"), key=lambda one: one.timestamp()[1]).key()


def main():
    parser = argparse.ArgumentParser("scripts/check-debezium", description=__doc__)
    parser.add_argument("--record", action="store_true", help="write the records that the tests replay")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        check(Path(folder), parser.parse_args().record)


if __name__ == "__main__":
    main()
