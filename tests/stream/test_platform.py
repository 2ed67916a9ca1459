"""A team's own topics, formats, sign-in, traces and dashboard, all at once."""

import json
import runpy
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
import pytest
import requests
from confluent_kafka.admin import ConfigResource, NewTopic
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from rankstream import RankstreamError
from rankstream.ranking.formats.schemas.message_types import schema_text
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.settings import ROLES, Settings
from rankstream.stream.telemetry.tracing import Tracer
from tests.support import stock, tokens
from tests.support.cluster import Cluster, json_lines, run
from tests.support.schemas import SchemaClient
from tests.support.servers import ROOT, KafkaServer, PrometheusServer, free_port, wait_until

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
LOGIN = (
    "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
    'unsecuredLoginStringClaim_sub="broker" unsecuredValidatorRequiredScope="ranking";'
)


@pytest.fixture(scope="module")
def oauth(tmp_path_factory):
    """The broker makes each connection sign in again when its token expires. The test's own client has a plain port."""
    if not KafkaServer.available:
        pytest.skip("needs Apache Kafka")
    address = f"127.0.0.1:{free_port()}"
    with KafkaServer(
        tmp_path_factory.mktemp("oauth"),
        "sasl.enabled.mechanisms=OAUTHBEARER",
        f"listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config={LOGIN}",
        "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT",
        "connections.max.reauth.ms=600000",
        "auto.create.topics.enable=false",
        listener=f"SASL_PLAINTEXT://{address}",
    ) as server:
        yield SimpleNamespace(server=server, address=address)


@contextmanager
def collector():
    """An OTLP endpoint, which is also an identity service for librdkafka's own OIDC."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, reply = self.rfile.read(int(self.headers["Content-Length"])), b""
            if self.path == "/token":
                reply = json.dumps({"access_token": tokens.token()[0]}).encode()
            else:
                exported = ExportTraceServiceRequest.FromString(body).resource_spans
                spans.extend(span for part in exported for scope in part.scope_spans for span in scope.spans)
            self.send_response(200)
            self.send_header("Content-Type", "application/json" if reply else "application/x-protobuf")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


@pytest.mark.long
def test_the_lot(oauth, registry, redis_server, stock_package, tmp_path):
    if not shutil.which("prometheus"):
        pytest.skip("needs prometheus")
    # Every name starts with that of the responses, as a reply topic's would.
    names = {role: f"acme.ranking.{role}.v1" for role in (*ROLES, "tables.stock", "tables.profiles")}
    names["responses"], port = "acme.ranking", free_port()
    (config := tmp_path / "rankstream.toml").write_text(
        f"""
        brokers = "{oauth.address}"
        schema-registry = "{registry.url}"
        token-provider = "{tokens.__file__}:token"
        create-topics = false
        [kafka]
        security.protocol = "SASL_PLAINTEXT"
        [serve]
        http = {port}
        tracing = true
        audit-compression = "zstd"
        [topics]
        """
        + "".join(f'"{role}" = "{name}"\n' for role, name in names.items())
    )
    client = SchemaClient(registry.url, tmp_path)
    with Cluster(oauth.server.address, redis_server.url, tmp_path) as cluster, collector() as (endpoint, spans):
        cluster.topic = Settings.resolve(topic=names).topic
        del cluster.env["RANKSTREAM_BROKERS"]
        cluster.env |= {"RANKSTREAM_CONFIG": str(config), "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
        assert f"{names['parameters']} (compacted)" in cluster.run("publish", stock_package, ok=False).stderr
        admin = oauth.server.admin()
        assert not admin.list_topics().topics.keys() & names.values()
        for created in admin.create_topics([NewTopic(name, 1, 1) for name in names.values()]).values():
            created.result()

        row = client.writer("AVRO", schema_text("AVRO", "tables.stock", stock.ALGORITHM), "stock-value")
        key_schema = {"type": "record", "name": "Key", "fields": [{"name": "sku", "type": "string"}]}
        key = client.writer("AVRO", json.dumps(key_schema), "stock-key")
        for sku, cells in (stock.ROWS | {"i3": {"units": 0}}).items():
            stock.upsert(cluster, key({"sku": sku}), row(cells))
        stock.upsert(cluster, "zoe", {"age": 50}, "profiles")
        cluster.run("publish", stock_package)
        worker = cluster.worker(stock.SOURCE, env={"TOKEN_LIFETIME_S": "15", "OTEL_BSP_SCHEDULE_DELAY": "100"}).ready()
        expired_s = time.time() + 15  # With shorter lives, two sign-ins come within a second, which Kafka refuses.

        write = client.writer("AVRO", schema_text("AVRO", "requests", stock.ALGORITHM), "requests-value")
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "kafka_replyTopic": names["parameters"]}
        cluster.send(write(stock.request("traced")), headers=headers)
        cluster.send(write(stock.request("unsampled")), headers={"traceparent": f"00-{'1' * 32}-{PARENT}-00"})
        kind, response = client.read(cluster.reader("responses").wait_for_count(2)[0].value())
        assert (kind, response["status"]) == ("AVRO", "ok")
        assert sorted(entry["id"] for entry in response["ranking"]) == ["i0", "i1", "i2"]
        assert cluster.reader("audits").wait_for(["traced"])[0]["features"]["price"] == [10, 11, 12, None]
        assert json_lines(cluster.run("table", "get", "stock", "i1").stdout)[0]["price"] == 11

        root = wait_until(lambda: next((span for span in spans if span.name == "rank"), None))
        assert (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE, PARENT)
        stages = [span for span in spans if span.parent_span_id == root.span_id]
        assert {span.name for span in stages} == {"queue", "decode", "fetch", "features", "score", "encode"}
        times = [moment for span in stages for moment in (span.start_time_unix_nano, span.end_time_unix_nano)]
        assert (edges := [root.start_time_unix_nano, *times, root.end_time_unix_nano]) == sorted(edges)
        requests.post(
            f"http://127.0.0.1:{port}/rank",
            json=stock.request(1),
            headers={"Traceparent": f"00-{'2' * 32}-{PARENT}-01"},
        )
        wait_until(lambda: {span.trace_id.hex() for span in spans} == {TRACE, "2" * 32})

        panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
        queries = [
            t["expr"].replace("$__rate_interval", "10s").replace("$job", ".*") for p in panels for t in p["targets"]
        ]
        with PrometheusServer(tmp_path / "prometheus", f"127.0.0.1:{port}") as prometheus:

            def unanswered():
                time.sleep(0.2)
                cluster.send(*(stock.request(f"n{number}", colour="red") for number in range(20)))
                return [query for query in queries if not prometheus.query(query)]

            wait_until(lambda: not unanswered() and time.time() > expired_s, what=unanswered)
        # By now every client's first token has expired.
        count = len(cluster.reader("responses").messages())
        cluster.send(write(stock.request("later")))
        wait_until(lambda: any(b"later" in m.value() for m in cluster.reader("responses").messages()[count:]))
        assert "uthentic" not in worker.log
        assert not worker.events("live_data")
        counts = json.loads(cluster.run("collect", "--data", tmp_path / "log", "--flush", "--json").stdout)
        assert not [name for name in counts if name.startswith("unreadable")]
        assert worker.stop() == 0
    (segment,) = (oauth.server.folder / "log" / f"{names['audits']}-0").glob("*.log")
    assert b"\x28\xb5\x2f\xfd" in segment.read_bytes()  # The start of a Zstandard frame.


def signed_in(oauth, *options, ok=True):
    common = ("--brokers", oauth.address, "--kafka", "security.protocol=SASL_PLAINTEXT", "--redis", "none")
    return run("table", "list", *common, *options, ok=ok)


def test_librdkafka_s_own_oidc_needs_no_code(oauth):
    with collector() as (endpoint, _):
        given = {"method": "oidc", "client.id": "a", "client.secret": "b", "token.endpoint.url": f"{endpoint}/token"}
        options = [f"--kafka=sasl.oauthbearer.{name}={value}" for name, value in given.items()]
        assert "error" not in signed_in(oauth, "--kafka", "sasl.mechanism=OAUTHBEARER", *options).stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("wrong_scope", "insufficient_scope"),
        ("in_milliseconds", "in Unix seconds"),
        ("failing", "the identity service is away"),
        ("absent", "cannot load the token provider"),
    ],
)
def test_a_provider_s_fault_is_named(oauth, name, cause):
    (line,) = signed_in(oauth, "--token-provider", f"{tokens.__file__}:{name}", ok=False).stderr.splitlines()
    assert cause in line


def test_the_msk_example_signs_with_the_usual_credentials(monkeypatch):
    variables = {"REGION": "eu-west-1", "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "EC2_METADATA_DISABLED": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    signed, expiry_s = runpy.run_path(ROOT / "examples/platform/msk.py")["token"]()
    assert signed.startswith("aHR0cHM6Ly9rYWZrYS5ldS13ZXN0LTEu")  # https://kafka.eu-west-1.
    assert 0 < expiry_s - time.time() <= 900


def test_traces_go_by_the_protocol_that_the_standard_variable_names(monkeypatch):
    exports = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    server.start()
    provider = Tracer()._provider
    provider.get_tracer("tests").start_span("one").end()
    provider.shutdown()
    server.stop(0).wait()
    assert [export.resource_spans[0].scope_spans[0].spans[0].name for export in exports] == ["one"]
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(RankstreamError, match="use http/protobuf or grpc"):
        Tracer()


def test_a_topic_whose_settings_are_refused_is_made_with_only_those_that_it_needs(bare, monkeypatch):
    new_topic = Kafka._new_topic

    def with_refused_setting(self, topic, partitions, replicas, is_tuned):
        made = new_topic(self, topic, partitions, replicas, is_tuned)
        made.config |= {"min.compaction.lag.ms": "refused"} if is_tuned else {}
        return made

    monkeypatch.setattr(Kafka, "_new_topic", with_refused_setting)
    bare.create("tables.stock")
    admin, topic = bare.admin(), ConfigResource("topic", bare.topic("tables.stock"))
    assert admin.describe_configs([topic])[topic].result()["cleanup.policy"].value == "compact"
