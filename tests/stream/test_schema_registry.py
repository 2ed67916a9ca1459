"""Workers and commands with a real registry, and with clients that use none of our code."""

import json
import re
import subprocess
from types import SimpleNamespace

import pytest

from rankstream import Client, InvalidMessage, Ranker
from rankstream.offline.data.log import Log
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.formats.schemas.catalog import FORMATS
from rankstream.ranking.formats.schemas.message_types import schema_text
from tests.support import toy
from tests.support.cluster import Cluster, json_lines, run
from tests.support.schemas import SchemaClient, descriptors
from tests.support.servers import ROOT, wait_until

TOY = load_algorithm(toy.SOURCE)
POM = """<project><modelVersion>4.0.0</modelVersion><groupId>g</groupId><artifactId>a</artifactId><version>0</version>
<dependencies>
<dependency><groupId>org.apache.avro</groupId><artifactId>avro</artifactId><version>1.12.1</version></dependency>
<dependency><groupId>com.google.protobuf</groupId><artifactId>protobuf-java</artifactId><version>4.33.5</version>
</dependency></dependencies></project>"""


@pytest.fixture(scope="module")
def served(apache_kafka, registry, toy_package, tmp_path_factory):
    folder = tmp_path_factory.mktemp("schemas")
    with Cluster(apache_kafka.address, None, folder, partitions=1) as cluster:
        cluster.env["RANKSTREAM_SCHEMA_REGISTRY"] = registry.url
        cluster.publish(toy_package)
        worker = cluster.worker(toy.SOURCE, "--schema-audits", "--progress-timeout", 16).ready()
        client = SchemaClient(registry.url, folder)

        def ask(message):
            responses = cluster.reader("responses")
            count = len(responses.messages())
            cluster.send(message)
            return responses.wait_for_count(count + 1)[count].value()

        def writer(kind, subject=None, text=None):
            subject = subject or cluster.topic(f"requests-{kind}")
            return client.writer(kind, text or schema_text(kind, "requests", TOY), subject)

        yield SimpleNamespace(cluster=cluster, worker=worker, client=client, ask=ask, writer=writer)


def ranked(record):
    return [(entry["id"], entry["score"]) for entry in record["ranking"]]


def expected(package, request):
    return [(entry.id, entry.score) for entry in Ranker(TOY, package).rank(request).ranking]


def test_each_format_is_answered_in_kind_and_every_command_reads_it(served, toy_package, tmp_path):
    cluster, client = served.cluster, served.client
    text = run("schema", toy.SOURCE, "--format", "protobuf").stdout
    writers = [(kind, served.writer(kind)) for kind in FORMATS]
    writers.append(("PROTOBUF", client.python_protobuf_writer(text, cluster.topic("descriptor"))))
    for number, (kind, write) in enumerate(writers):
        request = toy.request(f"r{number}")
        found, response = client.read(served.ask(write(request)))
        assert (found, response["status"], ranked(response)) == (kind, "ok", expected(toy_package, request))
        assert client.read(cluster.reader("audits").wait_for_count(number + 1)[number].value())[0] == kind
        click = {"request": request["id"], "action": request["actions"][0]["id"], "event": "click"}
        cluster.send(
            served.writer(kind, cluster.topic(f"feedback-{kind}"), schema_text(kind, "feedback"))(click),
            topic="feedback",
        )
    assert client.read(served.ask(writers[0][1]({"id": "twice", "actions": [{"id": "a"}] * 2})))[1]["status"] == "error"
    cluster.send((10**6).to_bytes(5) + b"junk")
    cluster.reader("dead-letters").wait_for_count(2)

    ids = [f"r{number}" for number in range(4)]
    assert [audit["id"] for audit in json_lines(cluster.run("tail", "audits").stdout)] == ids
    letters = json_lines(cluster.run("dead-letters", "--json").stdout)
    assert [letter["id"] for letter in letters] == ["twice", None]
    assert "has no schema with the id 1000000" in letters[1]["message"]
    assert json.loads(json_lines(cluster.run("tail", "dead-letters").stdout)[0]["value"])["id"] == "twice"
    forgetful = run("collect", "--data", tmp_path, env=cluster.env | {"RANKSTREAM_SCHEMA_REGISTRY": ""}, ok=False)
    assert "give --schema-registry" in forgetful.stderr
    counts = json.loads(cluster.run("collect", "--data", tmp_path, "--flush", "--json").stdout)
    assert (counts["examples"], counts["outcomes"]) == (4, 4)
    assert sorted(entry.id for entry in Log(tmp_path).entries()) == ids


def test_a_client_writes_the_topic_s_own_schema(served, registry, toy_package, tmp_path):
    cluster = served.cluster
    served.client.register("AVRO", schema_text("AVRO", "requests", TOY), f"{cluster.topic('requests')}-value")
    (response,) = json_lines(cluster.run("send", toy.write_lines(tmp_path / "r.jsonl", [toy.request(7)])).stdout)
    assert (response["id"], ranked(response)) == (7, expected(toy_package, toy.request(7)))
    assert served.client.read(cluster.reader("requests").messages()[-1].value())[1]["id"] == 7
    client = Client(cluster.settings.brokers, prefix=cluster.settings.prefix, schema_registry=registry.url)
    with client, pytest.raises(InvalidMessage, match=r"does not fit the schema of .*requests"):
        client.rank({"id": 1, "actions": [], "colour": "red"})


def test_java_s_own_libraries_write_requests_and_read_responses(served, toy_package, tmp_path):
    (tmp_path / "pom.xml").write_text(POM)
    subprocess.run(
        ["mvn", "-B", "-q", "dependency:copy-dependencies", "-DoutputDirectory=libs"], cwd=tmp_path, check=True
    )
    command = ["java", "-cp", f"{tmp_path}/libs/*", ROOT / "tests/support/Framing.java"]
    sku = {
        "type": "record",
        "name": "Sku",
        "fields": [{"name": "id", "type": "string"}, {"name": "relevance", "type": "double"}],
    }
    fields = [{"name": "id", "type": "string"}, {"name": "actions", "type": {"type": "array", "items": sku}}]
    request = {"id": "java", "actions": [{"id": "i1", "relevance": 0.125}, {"id": "i2", "relevance": 0.875}]}
    cases = {
        "AVRO": (json.dumps({"type": "record", "name": "Ask", "fields": fields}), json.dumps(request)),
        "PROTOBUF": (
            schema_text("PROTOBUF", "requests", TOY),
            'id: "java" actions { id: "i1" relevance: 0.125 } actions { id: "i2" relevance: 0.875 }',
        ),
    }
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as java:

        def call(kind, text, *words):
            (file := tmp_path / "own.avsc").write_text(text)
            print(kind, file if kind == "AVRO" else descriptors(text, tmp_path), *words, file=java.stdin)
            return java.stdout.readline()

        for kind, (text, content) in cases.items():
            number = served.client.register(kind, text, served.cluster.topic(f"java-{kind}"))
            response = served.ask(bytes.fromhex(call(kind, text, number, content)))
            shown = call(
                kind, served.client.registry.get_schema(int.from_bytes(response[:5])).schema_str, response.hex()
            )
            pairs = re.findall(r'"(i\d)",? "?score"?: ([-\d.E]+)', shown)
            assert [(item, float(score)) for item, score in pairs] == expected(toy_package, request)


def test_known_schemas_serve_through_an_outage_and_a_new_one_is_not_lost(served, registry):
    cluster, known, schema = served.cluster, served.writer("AVRO"), json.loads(schema_text("AVRO", "requests", TOY))
    served.ask(known(toy.request("before")))
    messages = {}
    for name in ("late", "lost"):  # Each version has one more field.
        schema["fields"].insert(0, {"name": name, "type": "int", "default": 0})
        messages[name] = served.writer("AVRO", text=json.dumps(schema))(toy.request(name))
    letters, responses = cluster.reader("dead-letters"), cluster.reader("responses")
    count = len(letters.messages())
    with registry.paused():
        cluster.send(messages["lost"])
        for child in served.worker.children():  # Its replacement cannot ask the registry either.
            child.kill()
        assert served.ask(known(toy.request("during")))
        assert dict(letters.wait_for_count(count + 1)[count].headers())["rankstream.code"] == b"schema_unavailable"
        cluster.send(messages["late"])
        assert served.ask(known(toy.request("behind")))
        assert cluster.lag() >= 2
    cluster.run("dead-letters", "--code", "schema_unavailable", "--resend")

    def statuses():
        records = [served.client.read(message.value())[1] for message in responses.messages()[-4:]]
        return {record["id"]: record["status"] for record in records}

    wait_until(lambda: statuses() == dict.fromkeys(("during", "behind", "late", "lost"), "ok"), what=statuses)
    wait_until(lambda: cluster.lag() == 0)
