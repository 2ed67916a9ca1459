"""HTTP under overload, and what becomes of the records of its requests."""

import asyncio
import json
import re
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import AsyncMock, Mock, patch

import msgspec
import psutil
import pytest

from rankstream.features.runtime.stats import BatchStats
from rankstream.ranking.messages.responses import Answer
from rankstream.stream.http.batcher import RequestBatcher
from rankstream.stream.http.loss_counter import Loss, LossCounter
from rankstream.stream.pool.protocol import Reply
from tests.stream.test_observing import Scrape
from tests.support import toy
from tests.support.cluster import json_lines
from tests.support.http_client import HttpClient, HttpServer
from tests.support.servers import free_port, wait_until

pytestmark = pytest.mark.server


def sent(port, request):
    connection, body = socket.create_connection(("127.0.0.1", port), 60), json.dumps(request).encode()
    connection.sendall(b"POST /rank HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    return connection


@pytest.fixture
def http(live):
    client = HttpClient(free_port())
    client.worker = live.worker(toy.SOURCE, "--http", client.port, "--stall-timeout", 600).ready()
    return client


def collected(cluster, folder):
    return json.loads(cluster.run("collect", "--data", folder, "--flush", "--json").stdout)["examples"]


def test_what_cannot_be_answered_in_time_gets_503_and_what_nobody_received_is_no_example(live, http, gate, tmp_path):
    held = sent(http.port, gate.request("held"))
    gate.wait()
    waiting = [sent(http.port, toy.request(number)) for number in range(300)]
    with ThreadPoolExecutor(4) as threads:  # While the only process is still busy.
        replies = list(threads.map(lambda connection: connection.recv(4096), waiting))
    assert {(reply[:12], b"Retry-After: 1" in reply) for reply in replies} == {(b"HTTP/1.1 503", True)}
    for connection in (held, *waiting):
        connection.close()
    assert http.get("/healthz").ok
    gate.open()
    wait_until(lambda: Scrape(http.port)("http_requests_total", fate="abandoned") == 1)
    assert http.post("/rank", toy.request("received")).ok
    assert Scrape(http.port)("http_requests_total", fate="shed") == 300
    assert Scrape(http.port)("requests_total", status="ok") == 1
    assert (http.worker.stop(), collected(live, tmp_path / "data")) == (0, 1)
    assert "warning" not in live.run("status").stdout


def test_a_request_whose_client_has_left_is_never_scored(http, gate):
    held = sent(http.port, gate.request("held"))
    gate.wait()
    sent(http.port, toy.request("left", trouble="crash")).close()
    assert http.get("/healthz").ok
    gate.open()
    with held:
        assert held.recv(12) == b"HTTP/1.1 200"
    assert http.post("/rank", toy.request(1)).json()["status"] == "ok"
    assert Scrape(http.port)("process_restarts_total") == 0


def test_rankings_that_never_reach_kafka_are_counted_and_shown(apache_kafka, live, http, redis_server, tmp_path):
    assert http.post("/rank", toy.request("large", padding="x" * 2_000_000)).ok
    wait_until(lambda: "could not record 1 of its HTTP rankings" in live.run("status").stdout)
    assert Scrape(http.port)("http_requests_total", fate="unrecorded") == 1
    with apache_kafka.paused():
        assert all(http.post("/rank", toy.request(number)).ok for number in range(20))
        http.worker.kill()
    redis_server.client.delete(*redis_server.client.keys("*:worker:*"))
    shown = int(re.search(r"ended with up to (\d+) HTTP rankings", live.run("status").stdout)[1])
    assert 20 - collected(live, tmp_path / "data") <= shown <= 2 * 21 + 32


def test_the_audit_file_outlives_a_full_disk_and_a_torn_line(toy_package, tmp_path):
    audits = tmp_path / "audits.jsonl"
    audits.write_text(json.dumps({"id": "earlier", "padding": "x" * 100_000}) + '\n{"id": "to')
    with HttpServer(tmp_path, toy.SOURCE, "--parameters", toy_package, "--audit-file", audits) as server:
        process, statuses = psutil.Process(server.process.pid), Counter()
        limits = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (audits.stat().st_size + 2_000, limits[1]))
        while not statuses[503]:
            statuses[server.post("/rank", toy.request(statuses[200])).status_code] += 1
        assert "cannot write the audits" in server.log.read_text()
        assert json_lines(audits.read_text())
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
        wait_until(lambda: server.post("/rank", toy.request("after")).ok)
        wait_until(lambda: '"after"' in audits.read_text())
    assert [audit["id"] for audit in json_lines(audits.read_text())] == ["earlier", *range(statuses[200]), "after"]


def test_a_long_wait_for_a_process_does_not_shrink_the_batches():
    sizes = []

    async def answer(records, deliver):
        sizes.append(len(records))
        await asyncio.sleep(0.11)  # Behind a batch from Kafka.
        deliver(0, Reply([Answer("ok", b"", (), None)] * len(records), BatchStats({"score": 0.001 * len(records)})))

    async def ask():
        pool = Mock(size=1, answer=answer, deployment=Mock(has_shadows=False))
        batcher = RequestBatcher(pool, Mock(), Mock(expect=AsyncMock()), lambda: None, AsyncMock())
        await asyncio.gather(*(batcher.answer(b"{}", lambda: True) for _ in range(33)))

    asyncio.run(ask())
    assert sizes == [1, 32]


def test_rising_traffic_is_always_covered_by_a_note_that_is_seldom_written():
    notes = []

    def write_note(kind, worker, content):
        notes.append(msgspec.msgpack.decode(content, type=Loss).unconfirmed if content else 0)

    async def serve():
        counter = LossCounter(Mock(write_note=write_note), "worker")
        for unconfirmed in range(1, 201):
            await counter.cover(unconfirmed)
            assert notes[-1] >= unconfirmed
        await counter.settle(3, at_once=True)

    with patch("rankstream.stream.http.loss_counter._WAIT_S", 60):
        asyncio.run(serve())
    assert len(notes) < 10
    assert notes[-1] == 3
