"""A Kafka cluster of three nodes, one of which fails."""

import json
import shutil

import pytest
from confluent_kafka.admin import ConfigResource, NewTopic

from rankstream.stream.settings import HTTP_REQUESTS, HTTP_RESPONSES, TOPICS
from tests.support import toy
from tests.support.cluster import Cluster
from tests.support.http_client import HttpClient
from tests.support.servers import KafkaCluster, KafkaServer, free_port, wait_until


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    if not KafkaServer.available:
        pytest.skip("needs Apache Kafka, and so Java and Maven")
    with KafkaCluster(tmp_path_factory.mktemp("nodes")) as kafka:
        yield kafka


@pytest.fixture
def spread(nodes, redis_server, tmp_path):
    nodes.await_replicas()
    with Cluster(nodes.address, redis_server.url, tmp_path) as cluster:
        yield cluster


def status(cluster):
    return json.loads(cluster.run("status", "--json").stdout)


def test_topics_that_we_create_outlive_a_node(nodes, spread, toy_package, tmp_path):
    spread.publish(toy_package)
    spread.worker(toy.SOURCE).ready()
    admin, topics = nodes.nodes[1].admin(), list(map(spread.topic, TOPICS))
    assert {len(partition.replicas) for topic in topics for partition in nodes.partitions(topic)} == {3}
    configs = admin.describe_configs([ConfigResource("topic", topic) for topic in topics]).values()
    assert {config.result()["min.insync.replicas"].value for config in configs} == {"2"}
    assert status(spread)["warnings"] == []

    victim = nodes.nodes[nodes.partitions(spread.topic("parameters"))[0].leader]
    victim.stop()
    try:
        second = spread.worker(toy.SOURCE)
        assert [worker["ready"] for worker in status(spread)["workers"]]
        assert {answer["status"] for answer in spread.ask(*map(toy.request, range(50)))} == {"ok"}
        second.ready()
        assert len(spread.publish(toy.repriced(toy_package, tmp_path, 1)).workers) == 2
        spread.create("responses.late")
        assert {len(one.replicas) for one in nodes.partitions(spread.topic("responses.late"))} == {3}
    finally:
        victim.start()


def test_a_worker_serves_on_when_a_lone_replica_is_away_and_when_it_comes_back_empty(
    nodes, spread, toy_package, tmp_path
):
    names = [name for name in (*TOPICS, HTTP_REQUESTS, HTTP_RESPONSES) if name != "parameters"]
    lone = [NewTopic(spread.topic(name), 3, replica_assignment=[[1], [2], [3]]) for name in names]
    lone.append(NewTopic(spread.topic("parameters"), 1, replica_assignment=[[3]]))
    admin = nodes.nodes[1].admin()
    for created in admin.create_topics(lone).values():
        created.result()
    first = spread.publish(toy_package).state.parameters
    path = toy.repriced(toy_package, tmp_path, 1)
    second, http = spread.publish(path).state.parameters, HttpClient(free_port())
    old = spread.worker(toy.SOURCE, "--http", http.port, "--progress-timeout", 2).ready()
    assert f"{spread.topic('parameters')} has 1 replica" in spread.run("status").stdout

    (victim := nodes.nodes[3]).stop()
    try:
        spread.send(toy.request("held"), partition=0, headers=[("kafka_replyPartition", b"2")])
        wait_until(lambda: old.events("states"))
        newer = spread.worker(toy.SOURCE).ready()
        assert newer.heartbeat().serving[0].parameters == second
        assert f"no running broker has these partitions of {spread.topic('parameters')}" in spread.run("status").stdout
        answers = spread.ask(*map(toy.request, range(30)), partition=1)
        assert {answer["parameters"] for answer in answers} == {second}
        assert (http.get("/readyz").status_code, http.post("/rank", toy.request("h")).json()["status"]) == (200, "ok")
        # The disk keeps its id, since Kafka may wait for minutes before it elects a replica on a new one.
        for partition in (victim.folder / "log").glob(spread.topic("*")):
            shutil.rmtree(partition)
    finally:
        victim.start()

    advice = f"`rankstream publish` the file of package {second}"
    wait_until(lambda: advice in spread.run("status").stdout)
    newest = spread.worker(toy.SOURCE).ready()
    assert (newest.heartbeat().serving[0].parameters, advice in newest.log) == (second, True)
    assert spread.stores.cache.ids() == {first, second}
    assert len(spread.publish(path).workers) == 3
    assert not [warning for warning in status(spread)["warnings"] if "has lost" in warning]
    assert json.loads(spread.run("rollback", "toy", "--json").stdout)["parameters"] == first
    assert old.heartbeat().serving[0].parameters == first
