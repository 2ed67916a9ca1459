"""Counters, collecting, replays and retraining, on Apache Kafka and Redis."""

import json
import subprocess
import time
from contextlib import suppress

import msgspec
import pytest

from rankstream import Client, Unavailable, train
from rankstream.demo import learning_loop
from rankstream.demo.simulator import Shop
from rankstream.offline.data.log import Log
from rankstream.ranking.algorithms.loader import load_algorithm
from tests.support import live, toy
from tests.support.cluster import COMMAND
from tests.support.servers import wait_until
from tests.support.stock import read_counts

TABLES = load_algorithm(live.SOURCE).counter_tables


@pytest.fixture(scope="module")
def live_package(tmp_path_factory):
    data = toy.write_data(tmp_path_factory.mktemp("live"), live.examples())
    train(live.SOURCE, data, data / "live.zip")
    return data / "live.zip"


def counts(cluster, now_ms):
    with suppress(Unavailable):
        return [
            row[0]
            for row in read_counts(cluster.counters, {TABLES[1]: [((f"u{n}", "b1"), now_ms) for n in range(10)]})[0]
        ]
    return [0] * 10


def test_a_click_changes_the_user_s_next_ranking_which_is_collected_and_replayed(bare, live_package, tmp_path):
    bare.publish(live_package)
    bare.worker(live.SOURCE).ready()
    with Client(bare.settings.brokers, prefix=bare.settings.prefix) as client:
        first = live.request("first", "u1")
        assert client.rank(first).ranking[0].id != "i6"
        bare.send(None, b"", b"\xc1", b"[]", topic="feedback")
        client.feedback(live.click(first, "i6"))
        wait_until(lambda: counts(bare, int(time.time() * 1000))[1])
        assert client.rank(live.request("second", "u1")).ranking[0].id == "i6"
        assert client.rank(live.request("other", "u2")).status == "ok"
    letters = bare.reader("dead-letters").wait_for_count(4)
    assert {dict(letter.headers())["rankstream.code"] for letter in letters} == {b"invalid_feedback"}

    bare.reader("audits").wait_for(["first", "second", "other"])
    data = tmp_path / "data"
    assert json.loads(bare.run("collect", "--data", data, "--flush", "--json").stdout)["examples"] == 3
    assert "--no-log" in bare.run("forget", "user=nobody", ok=False).stderr
    assert "not a data directory" in bare.run("forget", "user=nobody", "--data", tmp_path, ok=False).stderr
    bare.run("forget", "user=u1", "--no-log")
    assert not any(counts(bare, int(time.time() * 1000)))
    replay = ["--data", data, "--id", "second"]
    assert "is reproduced, and every feature is as it was" in bare.run("explain", live.SOURCE, *replay).stdout
    (tmp_path / "edited.py").write_text(live.SOURCE.read_text().replace("weight=5", "weight=6"))
    found = json.loads(bare.run("explain", tmp_path / "edited.py", *replay, "--json").stdout)["replay"][
        "first_difference"
    ]
    assert (found["feature"], found["action"]) == ("rate", "i6")


def test_counters_are_the_same_live_after_a_kill_after_a_flush_and_rebuilt_from_the_log(bare, live_package, tmp_path):
    bare.publish(live_package)
    worker = bare.worker(live.SOURCE).ready()
    requests = [live.request(number, f"u{number % 10}") for number in range(2000)]
    bare.ask(*requests)
    events = [live.click(request, "i1") | {"id": None} for request in requests if request["id"] % 3]
    expected = [sum(event["keys"]["user"] == f"u{n}" for event in events) for n in range(10)]
    bare.send(*events[:700], topic="feedback", key=None)
    wait_until(lambda: any(counts(bare, int(time.time() * 1000))))
    worker.kill()
    bare.send(*events, topic="feedback", key=None)
    bare.worker(live.SOURCE).ready()
    wait_until(lambda: counts(bare, int(time.time() * 1000)) == expected)
    bare.stores.cache.run([("FLUSHALL",)])
    wait_until(lambda: counts(bare, int(time.time() * 1000)) == expected)

    probes = [live.request(f"probe-{n}", f"u{n}") for n in range(10)]
    wait_until(lambda: bare.stores.cache.has(bare.workers[-1].wait_for(bool).serving[0].parameters))
    bare.ask(*probes)
    audits = bare.reader("audits").wait_for(probe["id"] for probe in probes)
    assert [audit["features"]["brand_clicks"][1] for audit in audits] == expected

    data = tmp_path / "data"
    command = [*COMMAND, "collect", "--data", data, "--flush"]
    with subprocess.Popen(command, env=bare.env, stdout=subprocess.DEVNULL) as killed:
        wait_until(
            lambda: (data / ".collect/state.db").exists() and (data / ".collect/state.db").stat().st_size > 500_000
        )
        killed.kill()
    bare.run(*command[len(COMMAND) :])
    examples = [msgspec.json.decode(entry.record) | {"counters": None} for entry in Log(data).entries()]
    assert len(examples) == len({example["id"] for example in examples}) == 2010
    (tmp_path / "live").write_text("".join(json.dumps(audit) + "\n" for audit in audits))
    bare.run("audit", live.SOURCE, "--data", toy.write_data(tmp_path / "older", examples), "-o", tmp_path / "rebuilt")
    assert (
        "No feature differs.\n10 requests" in bare.run("compare-audit", tmp_path / "live", tmp_path / "rebuilt").stdout
    )


def test_from_no_model_the_click_rate_rises(bare, tmp_path):
    bare.worker(learning_loop.ALGORITHM).ready()
    rounds = list(learning_loop.learn(Shop(items=1_000), bare.settings, tmp_path / "data", rounds=3, visits=600))
    assert (rounds[0].parameters, rounds[0].published) == (None, True)
    assert rounds[-1].click_rate > 1.4 * rounds[0].click_rate

    (tmp_path / "algorithm.py").write_text(f"from {learning_loop.ALGORITHM} import algorithm")
    command, serving = ["retrain", tmp_path / "algorithm.py", "--data", tmp_path / "data"], rounds[-1].parameters
    bare.run("collect", "--data", tmp_path / "data", "--flush")
    damaged = ["--set", "features.*=false", "--set", "features.hour=true"]
    assert "retrained is worse than serving" in bare.run(*command, *damaged, ok=False).stdout
    assert json.loads(bare.run("status", "--json").stdout)["published"][0]["parameters"] == serving
    published = json.loads(bare.run(*command, "--json").stdout)["published"]
    assert bare.workers[0].heartbeat().serving[0].parameters == published != serving
    assert "Nothing is new" in bare.run(*command).stdout

    package = bare.folder / "packages" / f"{serving}.zip"
    estimate = [
        "evaluate",
        command[1],
        "--parameters",
        package,
        "--data",
        tmp_path / "data",
        "--set",
        "exploration.policy=none",
    ]
    assert json.loads(bare.run(*estimate, "--json").stdout)["mean_weight"] == pytest.approx(1, abs=0.1)
