"""What one pool process keeps between batches and packages."""

import gc
import linecache
import signal
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from rankstream.models.packages.package import Package
from rankstream.ranking.algorithms.loader import Code
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.stream.pool.executor import Executor
from rankstream.stream.pool.protocol import RANK, Deployment, ProcessConfig, Work
from rankstream.stream.settings import Settings
from rankstream.stream.stores.stores import Stores
from tests.support import toy
from tests.support.servers import wait_until


class Process:
    def __init__(self, redis_url, folder):
        settings = Settings.resolve(redis=redis_url, packages=str(folder))
        self._stores, self._executor = Stores(settings), Executor(ProcessConfig((Code.of(toy.SOURCE),), settings))
        self._active = None

    def swap(self, path):
        package = Package(path)
        self._stores.put(package)
        assert self._executor.prepare("toy", package.id) is None
        self._active = package.id
        self._executor.retain([package.id])
        self._stores.retain([package.id])

    def unload(self):
        self._executor.retain([])

    def answer(self, *requests):
        records = [(msgpack.packb(request), round(time.time() * 1000)) for request in requests]
        return self._executor.execute(Work(records, Deployment({"toy": self._active}, {}), RANK))


@pytest.fixture
def process(redis_server, toy_package, tmp_path):
    process = Process(redis_server.url, tmp_path)
    process.swap(toy_package)
    return process


def prices(reply):
    return [msgpack.unpackb(answer.audits[0])["features"]["price"] for answer in reply.answers]


def naming(*items, **fields):
    return {"id": 1, "actions": [{"id": f"i{item}"} for item in items], **fields}


def test_rows_in_use_are_fetched_before_a_swap(process, toy_package, tmp_path):
    assert process.answer(naming(1, 2)).stats.keys_missed == 2
    process.swap(toy.repriced(toy_package, tmp_path, 5))
    reply = process.answer(naming(1, 2, 3))
    assert (reply.stats.keys_missed, prices(reply)) == (1, [[toy.price(item) + 5 for item in (1, 2, 3)]])


def test_a_reply_that_comes_too_late_reaches_nobody_else(process, redis_server):
    process.answer(naming(0))
    with redis_server.paused():
        assert process.answer(naming(1, timeout_ms=200)).answers[0].problem.code == "timeout"
    assert prices(process.answer(naming(2), naming(1))) == [[toy.price(2)], [toy.price(1)]]


def test_one_request_s_deadline_does_not_cut_another_s_wait(process, redis_server):
    process.answer(naming(0))
    with ThreadPoolExecutor(1) as thread, redis_server.paused():
        reply = thread.submit(process.answer, naming(1, timeout_ms=100), naming(2))
        time.sleep(0.2)  # The length of the outage, which outlasts the first request's timeout.
        redis_server.process.send_signal(signal.SIGCONT)
    assert reply.result().answers[1].status == "ok"


def retained_bytes(steps):
    """What the second half of the steps leaves behind. Unlike the resident size, this is exact."""
    sizes = []
    tracemalloc.start()
    try:
        for half in (steps[: len(steps) // 2], steps[len(steps) // 2 :]):
            for step in half:
                step()
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return sizes[1] - sizes[0]


@pytest.mark.long
def test_100_reloads_leave_nothing_behind(process, redis_server, toy_package, tmp_path):
    def reload(path):
        process.swap(path)
        assert {answer.status for answer in process.answer(*map(toy.request, range(4))).answers} == {"ok"}

    gc.collect()
    rankers = sum(isinstance(one, BoundProgram) for one in gc.get_objects())
    paths = [toy.repriced(toy_package, tmp_path, markup) for markup in range(100)]
    assert retained_bytes([lambda path=path: reload(path) for path in paths]) < 100_000
    assert sum(isinstance(one, BoundProgram) for one in gc.get_objects()) <= rankers
    assert len(redis_server.client.keys()) == 4


def test_100_000_distinct_categories_are_not_kept(process):
    def batch(start):
        requests = [naming(1, shared={"region": f"{number:0500}"}) for number in range(start, start + 500)]
        assert {answer.status for answer in process.answer(*requests).answers} == {"ok"}

    # The second half of them is 25 MB of text, and a feature keeps a few MB of its latest categories.
    assert retained_bytes([lambda start=start: batch(start) for start in range(0, 100_000, 500)]) < 12_000_000


def waits_for_the_batch(frame):
    return "with self._executing" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def test_goldens_never_run_beside_a_batch(process, gate, toy_package, tmp_path):
    with ThreadPoolExecutor(2) as threads:
        batch = threads.submit(process.answer, gate.request(1))
        gate.wait()
        process.unload()  # So there are no rows to warm, and only the goldens can be waiting.
        loading = threads.submit(process.swap, toy_package)
        wait_until(lambda: loading.done() or any(map(waits_for_the_batch, sys._current_frames().values())))
        finished_early = loading.done()
        gate.open()
    assert (finished_early, loading.result(), batch.result().answers[0].status) == (False, None, "ok")
