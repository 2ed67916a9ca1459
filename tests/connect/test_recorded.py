"""What Debezium and Kafka Connect wrote in each format, as `scripts/check-debezium --record` has kept it."""

import base64
import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.common._httpx_compat import httpx

from rankstream import Client
from rankstream.offline.data.table_history import TableHistory, write_history
from rankstream.stream.telemetry.live import warnings_of
from tests.connect import offers
from tests.support.cluster import Cluster
from tests.support.schemas import SchemaClient
from tests.support.servers import wait_until
from tests.support.stock import ingesting

RECORDED = json.loads(gzip.decompress(Path(__file__).with_name("records.json.gz").read_bytes()))


@pytest.fixture
def fed(apache_kafka, redis_server, registry, tmp_path):
    """A cluster whose tables' topics have those records."""
    client = SchemaClient(registry.url, tmp_path)

    def register(subject, text, references):
        for name, inner in references.items():
            register(name, **inner)
        links = [SchemaReference(name, name, 1) for name in references]
        return client.registry.register_schema(subject, Schema(text, "AVRO", links))

    ids = {int(old): register(f"recorded-{old}", **schema) for old, schema in RECORDED["schemas"].items()}

    def decoded(text):
        part = text and base64.b64decode(text)
        return ids[int.from_bytes(part[:5])].to_bytes(5) + part[5:] if part and not part[0] else part

    with Cluster(apache_kafka.address, redis_server.url, tmp_path, registry=registry.url) as cluster:
        for name, records in RECORDED["records"].items():
            cluster.create(f"tables.{name}")
            for key, value in records:
                cluster.send(decoded(value), topic=f"tables.{name}", key=decoded(key))
        yield cluster


def got(cluster, name):
    found = {key: cluster.run("table", "get", name, key, ok=None).stdout for key in offers.ROWS}
    return {key: json.loads(text) if text else None for key, text in found.items()}


def test_workers_commands_and_the_history_all_read_each_format_alike(fed, tmp_path):
    assert all(got(fed, name)["1"]["note"] == offers.NOTE for name in offers.FORMATS)  # From the topic itself.
    with ingesting(fed, offers.algorithm) as live:
        assert [got(fed, name) for name in offers.FORMATS] == list(map(offers.rows_in, offers.FORMATS))
        assert not list(warnings_of(live.statuses()))
    assert not fed.records("dead-letters")
    fed.create("requests")
    fed.run("collect", "--data", tmp_path / "data")
    for table in offers.algorithm.live_tables:
        write_history(table, tmp_path / "data", tmp_path / table.name)
        history = TableHistory(table, tmp_path / table.name)
        latest = {key: history.versions(key).ids[-1] for key in offers.ROWS}
        rows = {
            key: row_id and {name: history.row(row_id)[name] for name in offers.COLUMNS}
            for key, row_id in latest.items()
        }
        assert rows == offers.rows_in(table.name)


def test_our_own_writes_spell_a_key_as_the_connector_does(fed, tmp_path):
    (tmp_path / "offers.csv").write_text("id,price\n1,1\n4,1\n")
    fed.create("requests", "responses")
    with Client(replace(fed.settings)) as client:
        for name in offers.FORMATS:
            theirs = {record.key() for record in fed.records(f"tables.{name}")}
            client.upsert(name, 2, {"price": 2})
            fed.run("table", "load", name, tmp_path / "offers.csv", "--replace", "--yes")
            (new,) = {record.key() for record in fed.records(f"tables.{name}")} - theirs
            assert len(new) == len(min(theirs))
            assert [got(fed, name)[key] for key in "123"] == [{"price": 1}, None, None]


def test_a_value_that_no_record_has_any_more_makes_its_row_stale(fed):
    fed.compact("tables.stock")
    with ingesting(fed, offers.algorithm) as live:
        (warning,) = wait_until(lambda: list(warnings_of(live.statuses())))
    assert warning.startswith("live table 'stock' has 1 key whose latest record could not be applied")
    assert "'note'" in warning
    assert "REPLICA IDENTITY FULL" in warning


def test_the_registry_is_asked_for_no_serialized_form(fed, monkeypatch):
    """Many releases of Confluent's server fail that for Avro and JSON Schema."""
    send, urls = httpx.Client.send, []
    monkeypatch.setattr(httpx.Client, "send", lambda self, ask, **more: urls.append(ask.url) or send(self, ask, **more))
    with ingesting(fed, offers.algorithm):
        assert any("/schemas/ids/" in url.path for url in urls)
    assert [url for url in urls if "format" in url.params] == []
