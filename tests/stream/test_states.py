"""The desired state, when its topic is emptied, stores differ, and publishers or workers are paused."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from rankstream import PackageError, Unavailable, train
from rankstream.models.packages.package import Package
from rankstream.ranking.messages.states import DesiredState
from rankstream.stream.deployment.heartbeats import read_heartbeats
from rankstream.stream.deployment.state_log import StateLog
from rankstream.stream.kafka.cluster import Kafka
from tests.stream.test_outages import until_ok
from tests.stream.test_publishing import published, serving
from tests.support import toy
from tests.support.cluster import COMMAND, Cluster
from tests.support.http_client import HttpClient
from tests.support.servers import ReplicatedRedis, free_port, paused, wait_until


@pytest.fixture(scope="module")
def bad_package(toy_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    train(toy.variant(folder, ("price / 2", "price / 3")), toy_data, folder / "bad.zip")
    return folder / "bad.zip"


def delete_states(kafka, cluster):
    admin, topic = kafka.admin(), cluster.topic("parameters")
    admin.delete_topics([topic])[topic].result()
    wait_until(lambda: topic not in admin.list_topics(timeout=30).topics)


def test_a_running_worker_follows_a_topic_that_was_deleted_and_written_again(apache_kafka, live, toy_package, tmp_path):
    worker = live.worker(toy.SOURCE).ready()
    delete_states(apache_kafka, live)
    change = live.publish(toy.repriced(toy_package, tmp_path, 1))  # At the offset that the worker has acted on.
    assert (serving(worker), change.state.previous) == (change.state.parameters, (live.package,))


def test_packages_with_no_state_and_no_copy_are_kept_and_keep_a_worker_waiting(
    apache_kafka, live, redis_server, toy_package
):
    redis_server.client.delete(*redis_server.client.keys("*:notes:*"), "none")
    delete_states(apache_kafka, live)
    worker = live.worker(toy.SOURCE)
    heartbeat = worker.wait_for(lambda heartbeat: live.package in (heartbeat.trouble or ""))
    assert "rankstream publish" in heartbeat.trouble in live.run("status").stdout
    assert live.stores.cache.ids() == {live.package}
    live.publish(toy_package)
    assert serving(worker.ready()) == live.package


def test_publishing_one_algorithm_leaves_the_lost_state_of_another_in_doubt(
    apache_kafka, live, redis_server, toy_data, tmp_path
):
    redis_server.client.delete(*redis_server.client.keys("*:notes:*"), "none")
    delete_states(apache_kafka, live)
    other = train(toy.variant(tmp_path, ('"toy"', '"other"')), toy_data, tmp_path / "other.zip")
    live.publish(tmp_path / "other.zip")
    live.worker(toy.SOURCE).wait_for(lambda heartbeat: live.package in (heartbeat.trouble or ""))
    assert live.stores.cache.ids() == {live.package, other.id}


def test_a_package_that_was_refused_once_and_then_served_is_rolled_back_to(live, toy_package, tmp_path):
    access = f"    assert not os.path.exists({str(tmp_path / 'broken')!r})\n"
    worker = live.worker(
        toy.variant(tmp_path, ("def half_price(price):\n", "def half_price(price):\n" + access))
    ).ready()
    (tmp_path / "broken").touch()
    with pytest.raises(PackageError, match="refuses"):
        live.publish(second := toy.repriced(toy_package, tmp_path, 1))
    (tmp_path / "broken").unlink()
    served = live.publish(second).state.parameters
    live.publish(toy.repriced(toy_package, tmp_path, 2))
    live.run("rollback", "toy")
    assert serving(worker) == served


@pytest.mark.parametrize("refusal_is_known", [True, False])
def test_a_rollback_passes_over_a_refused_package(live, toy_package, bad_package, tmp_path, refusal_is_known):
    live.publish(bad_package)
    worker = live.worker(toy.SOURCE).ready()
    if not refusal_is_known:
        worker.stop()
    live.publish(toy.repriced(toy_package, tmp_path, 1))
    worker = worker if refusal_is_known else live.worker(toy.SOURCE).ready()
    live.run("rollback", "toy")
    assert (published(live), serving(worker)) == ([(live.package,)], live.package)


def test_a_publisher_that_lost_its_lock_writes_nothing(live, redis_server, toy_package, bad_package, tmp_path):
    worker = live.worker(toy.SOURCE).ready()
    with paused(worker.process):
        slow = subprocess.Popen([*COMMAND, "publish", bad_package], env=os.environ | live.env, stderr=subprocess.PIPE)
        live.reader("parameters").wait_for_count(2)
        slow.send_signal(signal.SIGSTOP)
    try:
        good = live.publish(toy.repriced(toy_package, tmp_path, 1)).state.parameters
    finally:
        slow.send_signal(signal.SIGCONT)
    assert b"was lost" in slow.communicate(timeout=60)[1]
    assert (published(live), serving(worker)) == ([(good, live.package)], good)
    assert live.stores.cache.has(good)


def test_an_event_that_lands_after_the_lock_is_lost_is_taken_back(live, toy_package, tmp_path):
    later = []

    def confirm_lock():
        if later:
            raise Unavailable("lost")
        later.append(live.publish(toy.repriced(toy_package, tmp_path, 1)).state)  # As in a pause just after it.

    with StateLog(Kafka(live.settings), live.stores.serving) as states, pytest.raises(Unavailable, match="lost"):
        states.emit(DesiredState("toy", "1", None), confirm_lock)
    assert published(live) == [later[0].packages]


def test_a_worker_that_was_paused_catches_up_before_it_answers(live, toy_package, tmp_path):
    http = HttpClient(free_port())
    worker = live.worker(toy.SOURCE, "--http", http.port).ready()
    with paused(worker.process):
        wait_until(lambda: not read_heartbeats(live.stores.serving))
        new = live.publish(toy.repriced(toy_package, tmp_path, 1)).state.parameters
        live.send(*map(toy.request, range(20)))
    by_http = wait_until(lambda: http.post("/rank", toy.request("http")).json().get("parameters"))
    assert {by_http, *(answer["parameters"] for answer in live.reader("responses").wait_for(range(20)))} == {new}


def test_a_package_store_that_no_worker_can_read_is_refused_or_named(live, redis_server, toy_package, tmp_path):
    worker, path = live.worker(toy.SOURCE).ready(), toy.repriced(toy_package, tmp_path, 1)
    refused = live.run("publish", path, "--packages", tmp_path / "elsewhere", ok=False)
    assert f"{Package(path).id} is not in the package store {live.settings.packages}" in refused.stderr
    assert (published(live), serving(worker)) == ([(live.package,)], live.package)

    shutil.rmtree(live.settings.packages)
    wait_until(lambda: f"is not in the package store {live.settings.packages}" in live.run("status").stdout)
    redis_server.client.flushall()
    assert live.settings.packages in worker.wait_for(lambda heartbeat: not heartbeat.ready).trouble
    live.publish(toy_package)
    worker.ready()


def test_a_mistyped_bucket_is_not_created(cluster, s3, toy_package, tmp_path):
    refused = cluster.run("publish", toy_package, "--packages", "s3://bukcet/packages", ok=False)
    assert "there is no bucket bukcet" in refused.stderr
    assert [path.name for path in (tmp_path / "s3/root").iterdir()] == ["bucket"]


def test_workers_follow_a_failover_of_redis(apache_kafka, redis_server, toy_package, tmp_path):
    with ReplicatedRedis(tmp_path / "pair") as redis, Cluster(apache_kafka.address, redis.url, tmp_path) as cluster:
        cluster.publish(toy_package)
        worker = cluster.worker(toy.SOURCE).ready()
        redis.fail_over()
        redis.replica.client.replicaof("127.0.0.1", free_port())  # It refuses writes, and gets no more data.
        redis.primary.client.delete(*redis.primary.client.keys("*:worker:*"))
        worker.ready()
        assert len(
            json.loads(cluster.run("publish", toy.repriced(toy_package, tmp_path, 5), "--json").stdout)["workers"]
        )
        assert until_ok(cluster, 1) == toy.price(1) + 5
