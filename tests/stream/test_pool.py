"""Pool processes that die, hang or are left behind."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rankstream import train
from tests.support import toy
from tests.support.servers import wait_until


def test_a_killed_process_is_replaced_on_the_current_package(live, gate, toy_package, tmp_path):
    worker = live.worker(toy.SOURCE).ready()
    current = live.publish(toy.repriced(toy_package, tmp_path, 1)).state.parameters
    live.send(gate.request(1))
    gate.wait()
    worker.children()[0].kill()
    gate.open()
    assert [(one["status"], one["parameters"]) for one in live.reader("responses").wait_for([1])] == [("ok", current)]


@pytest.mark.parametrize(("trouble", "code"), [("divide", "feature_failed"), ("crash", "crashed"), ("spin", "stalled")])
def test_a_harmful_request_is_degraded_in_fallback_order_and_its_batch_is_ranked(live, tmp_path, trouble, code):
    live.partitions = 1
    live.create("requests", "responses")
    harmful = toy.request("B", trouble=trouble)
    live.send(toy.request("A"), harmful, toy.request("C"))
    source = toy.variant(tmp_path, ("features=graph,", 'features=graph, fallback="relevance",'))
    worker = live.worker(source, "--stall-timeout", 2)
    assert live.statuses("ABC") == ["ok", code, "ok"]
    by_relevance = sorted(harmful["actions"], key=lambda action: -action["relevance"])
    assert live.reader("responses").by_id()["B"]["ranking"] == [{"id": a["id"], "score": None} for a in by_relevance]
    wait_until(lambda: live.lag() == 0)
    assert worker.stop() == 0


def test_a_stalled_worker_does_not_hold_up_a_rebalance(live, gate):
    stalled = live.worker(toy.SOURCE, "--stall-timeout", 600).ready()
    live.send(gate.request("held"))
    gate.wait()
    live.send(*map(toy.request, range(100)))
    other = live.worker(toy.SOURCE, "--stall-timeout", 600)
    other.wait_for(lambda heartbeat: len(heartbeat.partitions) == 2)
    gate.open()
    assert other.stop() == 0
    stalled.wait_for(lambda heartbeat: len(heartbeat.partitions) == 4)
    live.send(*map(toy.request, range(100, 200)))
    assert set(live.statuses(["held", *range(200)])) == {"ok"}


def test_sigkill_leaves_no_orphan_even_in_a_feature_that_holds_the_gil(live):
    worker = live.worker(toy.SOURCE, "--processes", 2, "--stall-timeout", 600).ready()
    children = worker.children()

    def spent():
        return sum(child.cpu_times().user for child in children)

    def running(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    before = spent()
    live.send(toy.request(1, trouble="spin"))
    try:
        wait_until(lambda: spent() > before + 0.5)
        worker.kill()
        wait_until(lambda: not any(map(running, children)), 20)
    finally:
        for child in filter(running, children):
            child.kill()


def test_a_package_that_ends_its_process_is_refused_for_good(live, toy_data, tmp_path):
    blob = """
graph.numerical("fuse", graph.blob("fuse", lambda text: os.abort() if os.environ.get("LIT") else 1.0))
algorithm = """
    source = toy.variant(tmp_path, ("\nalgorithm = ", blob))
    data = toy.write_data(tmp_path / "data")
    (data / "blobs").mkdir()
    (data / "blobs/fuse").write_text("x")
    deadly = train(source, data, tmp_path / "deadly.zip")
    live.stores.put(deadly)
    worker = live.worker(source, env={"LIT": "1"}).ready()
    live.emit(deadly.id, live.package)
    heartbeat = worker.wait_for(lambda beat: beat.serving[0].refusal and not beat.serving[0].refusal.is_retryable)
    assert "a process ended while it loaded it" in heartbeat.serving[0].refusal.reason
    assert live.ask(toy.request(1))[0]["parameters"] == live.package


def test_the_pool_follows_the_cpu_limit_and_each_process_computes_on_one_thread(live):
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, sorted(allowed)[:1])
        sized = live.worker(toy.SOURCE, env={"RANKSTREAM_PROCESSES": ""})
        os.sched_setaffinity(0, sorted(allowed)[:2])
        four = live.worker(toy.SOURCE, "--processes", 4)
    finally:
        os.sched_setaffinity(0, allowed)
    assert len(sized.ready().children()) == 1
    assert sized.stop() == 0

    def times():
        return {(p.pid, t.id): t.user_time + t.system_time for p in four.children() for t in p.threads()}

    four.ready()
    before = times()
    live.ask(*(toy.request(number, actions=1_000) for number in range(400)))
    spent = {thread: time - before.get(thread, 0) for thread, time in times().items()}
    assert sum(time for (pid, thread), time in spent.items() if pid != thread) < 0.1 * sum(spent.values())


def test_a_process_that_dies_of_something_else_does_not_fail_a_publish(live, gate, toy_package, tmp_path):
    worker, path = live.worker(toy.SOURCE).ready(), toy.repriced(toy_package, tmp_path, 1)
    live.send(gate.request(1))  # The new package's goldens wait for this batch.
    gate.wait()
    with ThreadPoolExecutor(1) as thread:
        publishing = thread.submit(live.publish, path)
        wait_until(lambda: len(worker.events("loading")) == 2)
        worker.children()[0].kill()
        gate.open()
    assert live.ask(toy.request(2))[0]["parameters"] == publishing.result().state.parameters


def test_a_replacement_runs_the_code_that_the_worker_started_with(live, tmp_path):
    helper = tmp_path / "helper.py"
    helper.write_text("VALUE = 1")
    source = toy.variant(
        tmp_path, ("import time\n", "import time, helper\n"), ("    return 1\n", "    return helper.VALUE\n")
    )
    worker = live.worker(source).ready()
    source.write_text("broken")
    helper.write_text("VALUE = 22")
    worker.children()[0].kill()
    assert live.ask(toy.request(1))[0]["status"] == "ok"


@pytest.mark.parametrize(("trouble", "code"), [("crash", "crashed"), ("spin", "stalled")])
def test_the_rules_of_the_code_and_of_the_package_hold_after_a_crash(live, toy_data, tmp_path, trouble, code):
    source = toy.variant(
        tmp_path,
        ("import time", "import time\nfrom rankstream.policies import Filter"),
        ("features=graph,", 'features=graph, policies=[Filter(drop="action.banned")],'),
        ("    relevance: float", "    banned: bool = False\n    relevance: float"),
    )
    train(source, toy_data, tmp_path / "p.zip", hyperparameters={"policies": [{"rule": "pin", "action": "c"}]})
    live.publish(tmp_path / "p.zip")
    live.worker(source, "--stall-timeout", 1).ready()
    (response,) = live.ask(
        toy.request(1, trouble=trouble) | {"actions": [{"id": "a", "banned": True}, {"id": "b"}, {"id": "c"}]}
    )
    assert (response["error"]["code"], [entry["id"] for entry in response["ranking"]]) == (code, ["c", "b"])
