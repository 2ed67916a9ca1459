"""Redis that fails, and packages that are broken."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from rankstream import PackageError, train
from rankstream.models.packages.package import Package
from rankstream.stream.deployment.publisher import Publisher
from rankstream.stream.tools.status import read_status
from tests.support import toy
from tests.support.cluster import Cluster
from tests.support.servers import RedisServer, wait_until


def naming(request_id, *items):
    return {"id": request_id, "actions": [{"id": f"i{item}"} for item in items]}


def until_ok(cluster, item):
    """The audited price of an item, once a request for it is scored again."""
    ids = (f"retry {item} {number}" for number in range(10**6))

    def attempt():
        (response,) = cluster.ask(naming(next(ids), item))
        return response["status"] == "ok" and response["id"]

    return cluster.reader("audits").wait_for([wait_until(attempt)])[0]["features"]["price"][0]


def test_cached_rows_serve_while_redis_is_silent(live, redis_server):
    live.worker(toy.SOURCE).ready()
    live.ask(naming("warm", 1))
    with redis_server.paused():
        live.send(naming("hurried", 2) | {"timeout_ms": 800})
        assert live.statuses(["hurried"]) == ["timeout"]
        live.send(naming("cached", 1), naming("not cached", 3))
        assert live.statuses(["cached", "not cached"]) == ["ok", "lookup_failed"]
    assert [until_ok(live, item) for item in (2, 3)] == [toy.price(2), toy.price(3)]


def evict(client):
    client.config_set("maxmemory-policy", "allkeys-random")
    client.config_set("maxmemory", 1)
    wait_until(lambda: not client.keys("*:table:*"))
    client.config_set("maxmemory", 0)


def lose_rows(client):
    (table,) = client.keys("*:table:*")
    client.hdel(table, *filter(None, client.hkeys(table)))


@pytest.mark.parametrize("fault", [lambda client: client.flushall(), evict, lose_rows], ids=["flush", "evict", "rows"])
def test_one_worker_refills_redis(live, redis_server, fault):
    workers = [live.worker(toy.SOURCE), live.worker(toy.SOURCE)]
    for worker in workers:
        worker.ready()
    fault(redis_server.client)
    assert until_ok(live, 2) == toy.price(2)
    assert [worker.stop() for worker in workers] == [0, 0]
    assert sum(len(worker.events("refilled")) for worker in workers) == 1


def test_status_says_what_to_run_where_the_package_store_is_out_of_reach(live, redis_server, toy_package):
    live.worker(toy.SOURCE).ready()
    shutil.rmtree(live.settings.packages)
    redis_server.client.flushall()
    live.send(naming(1, 1))
    assert live.statuses([1]) == ["lookup_failed"]
    assert "run `rankstream publish`" in live.run("status").stdout
    live.publish(toy_package)
    assert until_ok(live, 1) == toy.price(1)


def test_redis_is_refilled_from_s3(apache_kafka, redis_server, s3, toy_package, tmp_path):
    with Cluster(apache_kafka.address, redis_server.url, tmp_path, packages=s3) as cluster:
        cluster.run("publish", toy_package)
        redis_server.client.flushall()
        worker = cluster.worker(toy.SOURCE).ready()
        assert until_ok(cluster, 1) == toy.price(1)
        assert len(worker.events("refilled")) == 1


def test_everything_works_where_redis_denies_client_config_and_keys(apache_kafka, toy_package, tmp_path):
    rules = ["default", "on", "nopass", "~*", "+@all", "-client", "-config", "-keys", "-@dangerous"]
    with (
        RedisServer(tmp_path / "redis", "--user", *rules) as redis,
        Cluster(apache_kafka.address, redis.url, tmp_path) as cluster,
    ):
        cluster.publish(toy_package)
        cluster.worker(toy.SOURCE).ready()
        cluster.publish(toy.repriced(toy_package, tmp_path, 5))
        assert until_ok(cluster, 1) == toy.price(1) + 5
        cluster.run("rollback", "toy")
        assert until_ok(cluster, 2) == toy.price(2)
        assert "ready" in cluster.run("status").stdout


def test_a_package_that_is_cut_short_is_refused_and_a_new_worker_serves_the_last_good_one(live, toy_package, tmp_path):
    worker = live.worker(toy.SOURCE).ready()
    path = toy.repriced(toy_package, tmp_path, 1)
    broken = Package(path).id
    (live.stores.source.folder / f"{broken}.zip").write_bytes(path.read_bytes()[:-2_000])
    live.emit(broken, live.package)
    for one in (worker, live.worker(toy.SOURCE).ready()):
        serving = one.wait_for(lambda heartbeat: heartbeat.serving[0].refusal).serving[0]
        assert (serving.parameters, serving.refusal.parameters) == (live.package, broken)
        assert "cannot be read as a package" in serving.refusal.reason
    assert {one["parameters"] for one in live.ask(*map(toy.request, range(20)))} == {live.package}


DYING_PUBLISH = """
import os, signal, sys
from rankstream.cli import main
from rankstream.stream.stores import redis
redis._ROWS_PER_WRITE, keys_of, calls = 20, redis.keys_of, []
def dying(*arguments):
    if calls.append(1) or len(calls) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return keys_of(*arguments)
redis.keys_of = dying
main()
"""


def test_a_publish_that_is_killed_halfway_through_a_table_changes_nothing(live, redis_server, toy_package, tmp_path):
    path = toy.repriced(toy_package, tmp_path, 1)
    killed = subprocess.run([sys.executable, "-P", "-c", DYING_PUBLISH, "publish", path], env=os.environ | live.env)
    assert killed.returncode == -9
    (staged,) = redis_server.client.keys("*:staging:*")
    assert redis_server.client.ttl(staged) > 0
    assert [entry.parameters for entry in read_status(live.settings).published] == [live.package]

    (live.stores.source.folder / f"{Package(path).id}.zip").unlink()
    live.emit(Package(path).id, live.package)
    assert live.worker(toy.SOURCE).ready().heartbeat().serving[0].parameters == live.package
    live.publish(path)
    assert until_ok(live, 59) == toy.price(59) + 1


def test_a_rollback_overtakes_a_backlog(live, gate, toy_package, tmp_path):
    live.publish(toy.repriced(toy_package, tmp_path, 1))
    worker = live.worker(toy.SOURCE, "--stall-timeout", 600, "--audit-rate", 0).ready()
    live.send(*(naming(number, *range(60)) for number in range(1_000)))
    live.send(gate.request("held"))
    gate.wait()
    live.send(*(naming(number, 1) for number in range(1_000, 51_000)))
    # The verdict waits for the batch in progress, and for nothing behind it.
    with subprocess.Popen([sys.executable, "-P", "-m", "rankstream", "rollback", "toy"], env=os.environ | live.env):
        wait_until(lambda: len(worker.events("loading")) == 2)
        gate.open()
    answers = live.reader("responses").wait_for(range(1_000, 51_000))
    assert sum(answer["parameters"] == live.package for answer in answers) > 45_000


def test_a_backlog_past_the_worker_s_timeout_is_degraded_without_being_scored(live):
    live.create("requests", "responses")
    a_minute_ago = round(time.time() * 1000) - 60_000
    live.send(toy.request(1, trouble="crash"), toy.request(2) | {"timeout_ms": 10**9}, timestamp=a_minute_ago)
    worker = live.worker(toy.SOURCE, "--timeout-ms", 30_000).ready()
    live.send(toy.request(3))
    assert live.statuses([1, 2, 3]) == ["timeout", "timeout", "ok"]
    assert worker.events("process_ended") == []
    assert json.loads(live.run("status", "--json").stdout)["workers"][0]["ready"]


def test_a_publish_right_after_a_flush_still_hears_the_verdicts(live, redis_server, toy_data, tmp_path):
    train(toy.variant(tmp_path, ("price / 2", "price / 3")), toy_data, tmp_path / "other.zip")
    publisher, package = Publisher(live.settings, 60), Package(tmp_path / "other.zip")
    live.worker(toy.SOURCE).ready()
    redis_server.client.flushall()
    with pytest.raises(PackageError, match="half_price"):
        publisher.publish(package)


def test_mistakes_that_would_split_the_workers_are_refused(live, redis_server, toy_package, tmp_path):
    live.worker(toy.SOURCE).wait_for(lambda heartbeat: heartbeat.partitions)
    stranger = toy.variant(tmp_path, ('"toy"', '"other"'))
    assert "serves toy in the group" in live.run("serve", stranger, ok=False).stderr
    assert "has no heartbeat" in live.run("publish", toy_package, "--redis", f"{redis_server.url}/1", ok=False).stderr


def test_status_shows_what_it_can_without_redis(live, redis_server):
    redis_server.stop()
    done = live.run("status", ok=False)
    assert live.package in done.stdout
    assert f"Redis at 127.0.0.1:{redis_server.port}" in done.stderr
