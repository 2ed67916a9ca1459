"""Publish, refresh, roll back and refuse."""

import json
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from rankstream import PackageError, train
from rankstream.models.packages.package import Package
from rankstream.stream.tools.status import read_status
from tests.support import toy
from tests.support.servers import wait_until
from tests.support.traffic import Traffic


def published(cluster):
    return [(entry.parameters, *entry.previous) for entry in read_status(cluster.settings).published]


def serving(worker):
    return worker.heartbeat().serving[0].parameters


def test_two_loaded_workers_follow_a_publish_a_refresh_and_a_rollback(cluster, toy_package, toy_data, tmp_path):
    retrained = tmp_path / "retrained.zip"
    train(toy.SOURCE, toy_data, retrained, hyperparameters={"model.depth": 3})
    refreshed = toy.repriced(retrained, tmp_path, 25)
    cluster.publish(toy_package)
    workers = [cluster.worker(toy.SOURCE, "--processes", 2), cluster.worker(toy.SOURCE)]
    for worker in workers:
        worker.wait_for(lambda heartbeat: len(heartbeat.partitions) == 2)

    with Traffic(cluster) as traffic:
        assert {answer["parameters"] for answer in traffic.next_answers()} == {Package(toy_package).id}
        for *command, expected in [
            ("publish", retrained, retrained),
            ("publish", refreshed, refreshed),
            ("rollback", "toy", retrained),
        ]:
            change = json.loads(cluster.run(*command, "--json").stdout)
            assert (change["parameters"], len(change["workers"])) == (Package(expected).id, 2)
            assert {answer["parameters"] for answer in traffic.next_answers()} == {change["parameters"]}
            assert list(map(serving, workers)) == [change["parameters"]] * 2

    assert {answer["status"] for answer in traffic.answers()} == {"ok"}
    assert traffic.wrong([toy_package, retrained, refreshed]) == []
    wait_until(lambda: cluster.lag() == 0)  # Before they stop: the second one's last commit would race a rebalance.
    assert [worker.stop() for worker in workers] == [0, 0]
    assert cluster.lag() == 0
    assert read_status(cluster.settings).workers == []


def test_a_package_from_other_code_is_refused_by_name_and_all_stay_on_the_old_one(cluster, toy_data, tmp_path):
    """One worker still runs the code that trained it, accepts it, and has to go back."""
    changed = toy.variant(tmp_path, ("price / 2", "price / 3"))
    common, stale = tmp_path / "common.zip", tmp_path / "stale.zip"
    good = train(toy.SOURCE, toy_data, common, hyperparameters={"features.half_price": False}).id
    train(toy.SOURCE, toy_data, stale)
    cluster.publish(common)
    workers = [cluster.worker(toy.SOURCE), cluster.worker(changed)]
    for worker in workers:
        worker.ready()

    refused = cluster.run("publish", stale, ok=False)
    assert "'half_price'" in refused.stderr
    assert published(cluster) == [(good,)]
    assert list(map(serving, workers)) == [good, good]
    assert {answer["parameters"] for answer in cluster.ask(*map(toy.request, range(20)))} == {good}
    assert "'half_price'" in cluster.run("status").stdout


def test_a_starting_worker_takes_the_first_package_that_it_can_verify(cluster, toy_package, toy_data, tmp_path):
    changed = toy.variant(tmp_path, ("price / 2", "price / 3"))
    train(changed, toy_data, tmp_path / "changed.zip")
    cluster.publish(toy_package)
    cluster.publish(tmp_path / "changed.zip")
    assert serving(cluster.worker(toy.SOURCE).ready()) == Package(toy_package).id


def test_a_worker_that_refuses_every_package_stays_out_of_the_group(cluster, toy_package, toy_data, tmp_path):
    changed = toy.variant(tmp_path, ("price / 2", "price / 3"))
    cluster.publish(toy_package)
    worker = cluster.worker(changed)
    heartbeat = worker.wait_for(lambda heartbeat: heartbeat.serving[0].refusal)
    assert (heartbeat.ready, heartbeat.partitions) == (False, [])
    cluster.send(toy.request("queued"))

    fitting = train(changed, toy_data, tmp_path / "changed.zip")
    cluster.publish(tmp_path / "changed.zip")
    assert cluster.reader("responses").wait_for(["queued"])[0]["parameters"] == fitting.id


def test_events_apply_in_log_order_and_bad_ones_become_dead_letters(cluster, toy_package, tmp_path):
    paths = [toy.repriced(toy_package, tmp_path, markup) for markup in (1, 2)]
    first, second = (cluster.publish(path).state.parameters for path in paths)
    worker = cluster.worker(toy.SOURCE).ready()

    def event(parameters):
        return msgpack.packb(
            {"algorithm": "toy", "version": "1", "parameters": parameters, "previous": [first, second]}
        )

    bad = [None, b"", b"\xc1", b"[]", event("../../etc/passwd")]
    cluster.send(*bad, topic="parameters", key="junk", partition=0)
    for package, timestamp in [(first, toy.START_MS + 5), (second, toy.START_MS), (first, 1)]:
        cluster.send(event(package), topic="parameters", key="toy/1", partition=0, timestamp=timestamp)
        wait_until(lambda package=package: serving(worker) == package)
    assert {letter.value() for letter in cluster.reader("dead-letters").wait_for_count(len(bad))} == set(bad)


def test_concurrent_publishes_are_serialised_and_old_packages_leave_redis(redis_server, cluster, toy_package, tmp_path):
    paths = [toy.repriced(toy_package, tmp_path, markup) for markup in range(6)]
    with ThreadPoolExecutor(6) as threads:
        changes = list(threads.map(cluster.publish, paths))
    assert sorted(len(change.state.previous) for change in changes) == [0, 1, 2, 3, 3, 3]
    (kept,) = published(cluster)
    assert cluster.stores.cache.ids() == set(kept)
    assert len(redis_server.client.keys("*:table:*")) == len(kept) == 4
    assert all(cluster.stores.source.has(Package(path).id) for path in paths)

    cluster.run("retire", "toy", "--version", "1")
    assert redis_server.client.keys() == []


def test_a_damaged_file_is_never_published(cluster, toy_package, tmp_path):
    content = bytearray(toy_package.read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "damaged.zip").write_bytes(content)
    with pytest.raises(PackageError, match="damaged"):
        cluster.publish(tmp_path / "damaged.zip")
    assert published(cluster) == []


def test_rollback_needs_something_to_go_back_to(cluster, toy_package):
    assert "nothing is published for toy" in cluster.run("rollback", "toy", ok=False).stderr
    cluster.publish(toy_package)
    assert "no earlier package" in cluster.run("rollback", "toy", ok=False).stderr


def test_a_parameters_topic_that_a_client_created_is_made_compacted(apache_kafka, cluster, toy_package):
    from confluent_kafka.admin import ConfigResource

    cluster.send(b"x", topic="parameters", key="x")
    cluster.publish(toy_package)
    admin = apache_kafka.admin()

    def policy():
        (described,) = admin.describe_configs([ConfigResource("topic", cluster.topic("parameters"))]).values()
        return described.result()["cleanup.policy"].value

    wait_until(lambda: policy() == "compact")
