"""Every request is answered, whatever happens to workers and brokers."""

import json
import os
import subprocess
import time

import msgpack
import msgspec
import psutil
import pytest
from confluent_kafka import Producer

from rankstream import Ranker
from tests.support import toy
from tests.support.cluster import COMMAND, Cluster, json_lines
from tests.support.servers import KafkaServer, wait_until
from tests.support.traffic import Traffic

PATIENT = ("--stall-timeout", 600)


@pytest.mark.parametrize("used_group", [False, True])
def test_no_offset_passes_a_stalled_request(live, gate, used_group):
    live.partitions = 2
    worker = live.worker(toy.SOURCE, "--processes", 2, *PATIENT).ready()
    if used_group:
        live.ask(toy.request("earlier"), partition=0)
        wait_until(lambda: live.lag() == 0)
    live.send(gate.request(0), partition=0)
    gate.wait()
    live.ask(*map(toy.request, range(1, 5)), partition=0)
    live.commit_past(1)
    worker.kill()
    assert live.lag() == 5
    gate.open()
    live.worker(toy.SOURCE)
    assert live.statuses(range(5)) == ["ok"] * 5


def test_a_backlog_is_answered_while_a_second_worker_comes_and_goes(live, toy_package):
    live.create("requests", "responses")
    live.send(*(toy.request(f"queued {number}") for number in range(5_000)))
    with Traffic(live) as traffic:
        live.worker(toy.SOURCE)
        for _ in range(3):
            second = live.worker(toy.SOURCE)
            second.wait_for(lambda heartbeat: heartbeat.partitions)
            traffic.next_answers()
            assert second.stop() == 0
    assert set(live.statuses([*range(traffic.sent), *(f"queued {number}" for number in range(5_000))])) == {"ok"}
    wait_until(lambda: live.lag() == 0)


def test_a_worker_outlives_closed_connections_and_a_long_outage(apache_kafka, redis_server, toy_package, tmp_path):
    with (
        KafkaServer(tmp_path / "kafka", "connections.max.idle.ms=1500") as kafka,
        Cluster(kafka.address, redis_server.url, tmp_path) as cluster,
    ):
        cluster.publish(toy_package)
        worker = cluster.worker(toy.SOURCE).ready()
        cluster.ask(toy.request(1))
        process, port = psutil.Process(worker.process.pid), int(kafka.address.rpartition(":")[2])

        def connections():
            return {
                one.laddr for one in process.net_connections() if one.status == "ESTABLISHED" and one.raddr[1] == port
            }

        opened = connections()
        wait_until(lambda: opened - connections())
        cluster.ask(toy.request(2))
        kafka.stop()
        worker.wait_for(lambda heartbeat: f"{kafka.address} is away" in (heartbeat.trouble or ""))
        kafka.start()
        cluster.send(toy.request(3))
        assert cluster.statuses([1, 2, 3]) == ["ok"] * 3
        assert len(cluster.publish(toy.repriced(toy_package, tmp_path, 1)).workers) == 1


def test_no_offset_is_stored_while_the_response_topic_rejects_writes(live):
    worker = live.worker(toy.SOURCE).ready()
    live.configure("responses", cleanup_policy="compact")  # Which takes no record without a key.
    live.send(*map(toy.request, range(3)), key=None, partition=0)
    heartbeat = worker.wait_for(lambda heartbeat: not heartbeat.ready)
    assert f"cannot write to {live.topic('responses')}" in heartbeat.trouble
    assert heartbeat.trouble in worker.events("write_failed")[0]["message"]
    live.commit_past(1)
    assert live.lag() == 3
    assert json.loads(live.run("status", "--json").stdout)["workers"][0]["lag"] == 3

    live.configure("responses", cleanup_policy="delete")
    assert live.statuses(range(3)) == ["ok"] * 3
    worker.ready()
    wait_until(lambda: live.lag() == 0)


def test_a_worker_that_one_request_holds_back_exits_and_says_why(live):
    worker = live.worker(toy.SOURCE, "--progress-timeout", 5).ready()
    live.configure("responses", cleanup_policy="compact")
    live.send(toy.request(1), key=None)
    with Traffic(live, per_second=50) as traffic:
        worker.wait_for(lambda heartbeat: not heartbeat.ready)
        traffic.next_answers(10)
        assert not worker.heartbeat().ready
        assert worker.process.wait(60) == 1
    assert f"has not moved in 5 s: cannot write to {live.topic('responses')}" in worker.log
    assert live.lag() > 1


def test_reading_stops_at_a_size_of_unconfirmed_outputs(live):
    worker = live.worker(toy.SOURCE).ready()
    live.configure("audits", cleanup_policy="compact")
    live.send(*(toy.request(number, padding="x" * 900_000) for number in range(200)), key=None)
    live.reader("responses").wait_for_count(140)
    worker.wait_for(lambda heartbeat: heartbeat.traffic.rates[:2] == (0, 0))
    assert len(live.reader("responses").messages()) < 160
    live.configure("audits", cleanup_policy="delete")
    assert live.statuses(range(200)) == ["ok"] * 200
    assert worker.stop() == 0


@pytest.mark.parametrize(("width", "encode"), [(80, msgpack.packb), (80, msgspec.json.encode), (825, msgpack.packb)])
def test_a_response_that_is_too_large_keeps_as_many_of_the_best_as_fit(live, toy_package, width, encode):
    worker = live.worker(toy.SOURCE).ready()
    settings = {"bootstrap.servers": live.settings.brokers, "compression.type": "gzip", "message.max.bytes": 10**7}
    live.producer = Producer(settings)
    request = {"id": 1, "actions": [*({"id": f"{number:0{width}}"} for number in range(9_999)), {"id": "i0"}]}
    live.send(encode(request))
    (response,), (message,) = live.reader("responses").wait_for([1]), live.reader("responses").messages()
    kept, whole = response["ranking"], Ranker(toy.SOURCE, toy_package).rank(request).ranking
    assert (response["status"], len(kept) + response["cut"]) == ("ok", 10_000)
    assert [entry["id"] for entry in kept] == [entry.id for entry in whole[: len(kept)]]
    assert 998_000 < len(message.value()) < 1_000_000
    assert worker.stop() == 0


def test_audits_are_split_to_fit_their_topic_s_own_limit(live):
    live.create("audits")
    live.configure("audits", max_message_bytes=10_000)
    live.worker(toy.SOURCE).ready()
    live.ask(*(toy.request(number, actions=1_000) for number in range(10)))
    wait_until(lambda: live.lag() == 0)
    assert [len(audit["scores"]) for audit in json_lines(live.run("tail", "audits").stdout)] == [1_000] * 10


def test_a_limit_that_is_lowered_later_fails_only_what_is_really_too_large(live, gate):
    live.partitions = 1
    live.worker(toy.SOURCE).ready()
    live.configure("responses", max_message_bytes=1_500)
    live.configure("audits", max_message_bytes=1_500)
    live.send(gate.request("first"))
    gate.wait()
    live.send(*map(toy.request, range(200)), toy.request("large", actions=2_000))
    gate.open()
    answers = live.reader("responses").wait_for([*range(200), "large"])
    assert [(answer["status"], "cut" in answer) for answer in answers] == [("ok", False)] * 200 + [("ok", True)]
    live.reader("audits").wait_for(range(200))
    wait_until(lambda: live.lag() == 0)
    (letter,) = json_lines(live.run("dead-letters", "--json").stdout)
    assert (letter["id"], letter["code"], letter["unsendable"]) == ("large", "audit_too_large", None)


def test_idle_workers_stay_current_and_one_takes_over(live, toy_package, tmp_path):
    live.partitions = 1
    workers = [live.worker(toy.SOURCE) for _ in range(3)]
    for worker in workers:
        worker.ready()
    change = live.publish(toy.repriced(toy_package, tmp_path, 1))
    assert len(change.workers) == 3
    fourth = live.worker(toy.SOURCE).ready()
    assert {w.ready().heartbeat().serving[0].parameters for w in (*workers, fourth)} == {change.state.parameters}

    (active,) = wait_until(lambda: [worker for worker in (*workers, fourth) if worker.heartbeat().partitions])
    assert active.stop() == 0
    assert live.ask(toy.request(1))[0]["parameters"] == change.state.parameters


def test_a_large_send_waits_for_a_paused_broker_and_fails_if_it_stays_away(apache_kafka, live, tmp_path):
    live.worker(toy.SOURCE).ready()
    file = toy.write_lines(tmp_path / "requests.jsonl", map(toy.request, range(5_000)))

    def send(*options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "bufsize": 1}
        process = subprocess.Popen([*COMMAND, "send", file, *options], env=os.environ | live.env, **pipes)
        assert json.loads(process.stdout.readline())["id"] == 0
        return process

    with send() as patient:
        with apache_kafka.paused():
            time.sleep(2)  # The length of the outage.
        assert [json.loads(line)["id"] for line in patient.stdout] == list(range(1, 5_000))
    assert patient.returncode == 0

    with send("--timeout", "2") as hasty, apache_kafka.paused():
        _, errors = hasty.communicate(timeout=60)
    assert hasty.returncode == 1
    assert "no response in 2 s" in errors


def test_sigterm_finishes_what_was_read(live, gate):
    worker = live.worker(toy.SOURCE).ready()
    with Traffic(live) as traffic:
        traffic.next_answers()
        live.send(gate.request("held"))
        gate.wait()
        worker.process.terminate()
        worker.wait_for(lambda heartbeat: heartbeat.trouble == "stopping")
        gate.open()
        assert worker.process.wait(60) == 0
    live.producer.flush()
    assert live.statuses(["held"]) == ["ok"]
    answered = traffic.sent + 1 - live.lag()
    assert len(live.reader("responses").wait_for_count(answered)) == answered


def test_sigterm_with_a_request_that_cannot_be_finished_exits_non_zero(live, gate):
    worker = live.worker(toy.SOURCE, *PATIENT).ready()
    live.send(gate.request(1))
    gate.wait()
    assert worker.stop() == 1
    assert "1 requests unanswered" in worker.log
    assert live.lag() == 1
