"""Where workers start reading, and what clients find on a prefix that nobody serves."""

import json
import subprocess
import sys
from dataclasses import replace

import msgpack
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from rankstream import Client, Unavailable
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.groups import position_group
from tests.support import toy
from tests.support.cluster import decoded
from tests.support.servers import wait_until


def answer_and_stop(cluster, numbers, *options):
    """The requests are sent before the worker starts."""
    cluster.send(*map(toy.request, numbers))
    worker = cluster.worker(toy.SOURCE, *options)
    cluster.reader("responses").wait_for(numbers)
    assert worker.stop() == 0


def answered(cluster):
    return sorted(decoded(message)["id"] for message in cluster.reader("responses").messages())


def commit(cluster, group, offset):
    consumer = Consumer({"bootstrap.servers": cluster.settings.brokers, "group.id": group})
    consumer.commit(offsets=[TopicPartition(cluster.topic("requests"), 0, offset)], asynchronous=False)
    consumer.close()


def test_a_group_resumes_after_what_any_other_has_answered(live):
    live.partitions, blue = 1, ("--group", f"blue-{live.settings.prefix}")
    live.create("requests", "responses")
    commit(live, f"archiver-{live.settings.prefix}", 5)
    answer_and_stop(live, range(10))
    answer_and_stop(live, range(10, 20), *blue)
    answer_and_stop(live, range(20, 30))
    assert answered(live) == list(range(30))

    commit(live, blue[1], 28)  # As an operator would, to have some answered again.
    answer_and_stop(live, [30], *blue)
    assert answered(live) == sorted([*range(31), 28, 29])


def test_latest_skips_no_waiting_request_and_earliest_outlasts_a_second_start(live):
    live.partitions, topic = 1, live.topic("requests")
    live.create("requests", "responses")
    live.send(*map(toy.request, range(10)))
    commit(live, live.settings.default_group, 4)
    for told, expected in (("latest", 4), ("earliest", 0)):
        kafka, group = Kafka(replace(live.settings, kafka={"auto.offset.reset": told})), f"{told}-{topic}"
        for _ in range(2):
            position_group(kafka, group, set())
            assert [entry.offset for entry in kafka.committed(topic, [group])[group]] == [expected]


IMPATIENT_QUESTIONS = """
import sys
from contextlib import suppress
from rankstream import Unavailable
from rankstream.stream.kafka import cluster
from rankstream.stream.settings import Settings

kafka = cluster.Kafka(Settings.resolve(brokers=sys.argv[1]))
cluster.TIMEOUT_S = 0.001
for number in range(300):
    kafka.has_members(f"group-{number}")
kafka.partitions = lambda topic: [0]
for number in range(20):
    with suppress(Unavailable):
        kafka.committed("requests", [f"group-{number}"])
cluster.TIMEOUT_S = 60
kafka.broker_count()
"""


def test_a_question_about_a_group_that_times_out_does_not_abort_the_process(apache_kafka):
    asker = [sys.executable, "-c", IMPATIENT_QUESTIONS, apache_kafka.address]
    result = subprocess.run(asker, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_with_answers_and_no_offsets_a_worker_must_be_told_where_to_start(apache_kafka, live):
    live.create("requests", "responses")
    answer_and_stop(live, range(10))
    admin = apache_kafka.admin()
    admin.delete_consumer_groups([live.settings.default_group])[live.settings.default_group].result()
    assert "auto.offset.reset=latest" in live.run("serve", toy.SOURCE, ok=False).stderr
    live.worker(toy.SOURCE, "--kafka", "auto.offset.reset=latest").ready()
    live.ask(*map(toy.request, range(10, 30)))
    assert answered(live) == list(range(30))


def test_transactions_leave_no_lag_and_an_aborted_request_gets_no_answer(live):
    live.worker(toy.SOURCE).ready()
    producer = Producer({"bootstrap.servers": live.settings.brokers, "transactional.id": live.settings.prefix})
    producer.init_transactions(60)
    for number, end in enumerate([producer.commit_transaction, producer.abort_transaction] * 2):
        producer.begin_transaction()
        producer.produce(live.topic("requests"), msgpack.packb(toy.request(number)), partition=number // 2)
        producer.flush()
        end(60)
    live.reader("responses").wait_for([0, 2])
    wait_until(lambda: live.lag() == 0)
    assert list(json.loads(live.run("status", "--json").stdout)["lag"].values()) == [0]
    assert answered(live) == [0, 2]


def test_the_newer_group_protocol_works(apache_kafka, live, toy_package):
    live.env["RANKSTREAM_KAFKA_GROUP_PROTOCOL"] = "consumer"
    live.run("publish", toy_package)
    worker, group = live.worker(toy.SOURCE).ready(), live.settings.default_group
    assert json.loads(live.run("send", stdin=json.dumps(toy.request(1))).stdout)["status"] == "ok"
    admin = apache_kafka.admin()
    assert admin.describe_consumer_groups([group])[group].result().type.name == "CONSUMER"
    assert Kafka(live.settings).has_members(group)
    assert (worker.stop(), live.lag()) == (0, 0)


def test_no_client_creates_a_topic(apache_kafka, cluster, tmp_path):
    file = toy.write_lines(tmp_path / "requests.jsonl", [toy.request(1)])
    for *command, name in [
        ("send", file, "requests"),
        ("load", file, "--rate", 1, "requests"),
        ("tail", "audits", "audits"),
        ("dead-letters", "dead-letters"),
        ("collect", "--data", tmp_path / "data", "requests"),
    ]:
        assert f"there is no topic {cluster.topic(name)}" in cluster.run(*command, ok=False).stderr
    cluster.run("rollback", "toy", ok=False)
    cluster.run("status")
    admin = apache_kafka.admin()
    assert not [name for name in admin.list_topics(timeout=30).topics if name.startswith(cluster.settings.prefix)]

    cluster.create("requests", "responses")
    client = Client(cluster.settings.brokers, prefix=cluster.settings.prefix)
    with client, pytest.raises(Unavailable, match=cluster.topic("feedback")):
        client.feedback({"request": 1, "action": "a", "event": "click"})


def test_variables_that_are_meant_for_others_are_ignored(cluster, toy_package):
    address = "tcp://127.0.0.1:1"
    cluster.env |= {"APP_VERSION": "v1.2", "BROKER_URL": "amqp://127.0.0.1:1", "WEB_PORT": address}
    cluster.env |= {"DJANGO_SETTINGS_MODULE": "shop.settings"}
    for service in ("RANKSTREAM_KAFKA", "RANKSTREAM_KAFKA_BOOTSTRAP"):
        ends = [
            "SERVICE_HOST",
            "SERVICE_PORT",
            "SERVICE_PORT_TCP_CLIENTS",
            "PORT",
            "PORT_9092_TCP",
            "PORT_9092_TCP_ADDR",
        ]
        cluster.env |= {f"{service}_{end}": address for end in ends}
    cluster.run("publish", toy_package)
    cluster.worker(toy.SOURCE).ready()
    assert cluster.ask(toy.request(1))[0]["status"] == "ok"
    cluster.env["RANKSTREAM_KAFKA_SASL_PASWORD"] = "x"
    assert "sasl.pasword" in cluster.run("status", ok=False).stderr
