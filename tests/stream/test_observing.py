"""Metrics, logs and dead letters, as an operator sees them."""

import json
import re
import subprocess
import urllib.error
import urllib.request

import msgpack
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rankstream import PackageError, train
from tests.support import toy
from tests.support.cluster import json_lines
from tests.support.servers import ROOT, free_port, wait_until

NASTY = 'a"b\\n\n}{ \x1b[2J\u2028 %s é'


class Scrape:
    def __init__(self, port):
        self.text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def __call__(self, name, **labels):
        found = [s.value for s in self.samples if s.name == f"rankstream_{name}" and labels.items() <= s.labels.items()]
        assert found, name
        return sum(found)


def test_metrics_add_up_over_all_processes(live, promtool, gate, toy_data, tmp_path):
    port = free_port()
    worker = live.worker(toy.SOURCE, "--processes", 2, "--http", port).ready()
    listening = [c.laddr for c in psutil.Process(worker.process.pid).net_connections() if c.status == "LISTEN"]
    assert listening == [("127.0.0.1", port)]
    live.send(gate.request(0))  # While it holds one process, the other answers the rest.
    gate.wait()
    live.ask(*map(toy.request, range(1, 100)), toy.request("divide", trouble="divide"), {"id": "bad"})
    assert Scrape(port)("lag") > 0
    gate.open()
    audits = live.reader("audits").wait_for(range(100))
    train(toy.variant(tmp_path, ("price / 2", "price / 3")), toy_data, tmp_path / "other.zip")
    with pytest.raises(PackageError):
        live.publish(tmp_path / "other.zip")
    wait_until(lambda: Scrape(port)("lag") == 0)

    value = Scrape(port)
    causes = {"ok": "", "degraded": "feature_failed", "error": "invalid_request"}
    assert [value("requests_total", status=status, cause=cause) for status, cause in causes.items()] == [100, 1, 1]
    assert value("batch_size_sum") == value("request_seconds_count") == 102
    for stage in ("queue", "decode", "fetch", "features", "score", "encode", "deliver"):
        assert value("stage_seconds_sum", stage=stage) > 0
    assert value("actions_total", algorithm="toy") == 800
    for feature in ("price", "brand", "brand_clicks", "relevance"):
        assert value("missing_values_total", feature=feature) == sum(a["features"][feature].count(None) for a in audits)
    assert 65 <= value("cache_misses_total") < value("cache_keys_total")
    assert value("package_info", algorithm="toy", version="1", parameters=live.package) == 1
    assert 0 < value("package_age_seconds") < 3600
    assert (value("refusals_total"), value("ready"), value("process_restarts_total")) == (1, 1, 0)

    subprocess.run([promtool, "check", "metrics"], input=value.text, text=True, check=True)
    named = re.findall(r"\brankstream_\w+", (ROOT / "deploy/alerts.yml").read_text())
    # With no live data, some have no sample.
    assert set(named) <= {sample.name for sample in value.samples} | set(re.findall(r"# TYPE (\w+)", value.text))


def test_readyz_says_why_not(cluster, toy_package, tmp_path):
    cluster.publish(toy_package)
    port = free_port()
    worker = cluster.worker(toy.variant(tmp_path, ("price / 2", "price / 3")), "--http", f"127.0.0.1:{port}")
    worker.wait_for(lambda heartbeat: heartbeat.serving[0].refusal)
    assert urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz").status == 200
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/readyz")
    assert (caught.value.code, caught.value.read()) == (503, b"no verified package yet\n")


@pytest.mark.parametrize("form", ["json", "text"])
def test_any_text_stays_data_in_logs_and_labels_and_repeats_are_held_back(cluster, toy_data, tmp_path, form):
    source = toy.variant(tmp_path, ("return 1 / 0", f"raise ValueError({NASTY!r})"))
    train(source, toy_data, tmp_path / "p.zip", label=NASTY)
    cluster.publish(tmp_path / "p.zip")
    port = free_port()
    worker = cluster.worker(source, "--http", port, "--log-format", form).ready()
    cluster.ask(*(toy.request(number, trouble="divide") for number in range(50)))
    assert Scrape(port)("package_info", label=NASTY) == 1
    assert "\x1b" not in cluster.run("status").stdout + worker.log
    lines = worker.log.rstrip("\n").split("\n")
    assert all(json.loads(line)["level"] if form == "json" else re.match(r"\d{4}-\d\d-\d\dT", line) for line in lines)
    assert sum("feature_failed" in line for line in lines) == 1


def test_dead_letters_are_listed_and_sent_again(live, toy_data, tmp_path):
    worker = live.worker(toy.SOURCE).ready()
    early = toy.request("early") | {"algorithm": "other"}
    headers = [("kafka_correlationId", b"abc")]
    live.ask(early, key="user", headers=headers)
    live.send(early, key="user", headers=headers)
    live.send(msgpack.packb({"id": "cut", "padding": "x" * 950_000}))
    live.send(b"\xc1", topic="parameters", key="junk")
    live.reader("dead-letters").wait_for_count(4)
    listed = json_lines(live.run("dead-letters", "--json").stdout)
    assert sorted((one["code"], one["id"], one["unsendable"]) for one in listed) == [
        ("invalid_event", None, "it is not a request"),
        ("invalid_request", "cut", "it was cut to fit"),
        *[("unknown_algorithm", "early", None)] * 2,
    ]
    assert live.run("dead-letters", "--since", "2099-01-01").stdout == "No dead letters.\n"
    assert "no such dead letter: 9:9" in live.run("dead-letters", "9:9", ok=False).stderr
    assert (
        "was not sent: it was cut" in live.run("dead-letters", "--code", "invalid_request", "--resend", ok=False).stderr
    )

    assert worker.stop() == 0
    other = toy.variant(tmp_path, ('"toy"', '"other"'))
    train(other, toy_data, tmp_path / "other.zip")
    live.publish(tmp_path / "other.zip")
    live.worker(other)
    assert "sent 1 distinct" in live.run("dead-letters", "--code", "unknown_algorithm", "--resend").stderr
    answers = live.reader("responses").wait_for_count(4)
    (answer,) = (one for one in answers if msgpack.unpackb(one.value())["status"] == "ok")
    assert (answer.key(), answer.headers()) == (b"user", headers)


def test_unknown_fields_are_counted_by_name_within_a_bound_and_send_and_rank_warn(live, toy_package, tmp_path):
    live.worker(toy.SOURCE, "--http", port := free_port()).ready()
    file = toy.write_lines(tmp_path / "requests.jsonl", [toy.request(0), *(toy.request(n, regoin="x") for n in (1, 2))])
    for done in (live.run("send", file), live.run("rank", toy.SOURCE, "--parameters", toy_package, file)):
        assert [response["status"] for response in json_lines(done.stdout)] == ["ok"] * 3
        assert (
            done.stderr == "warning: the algorithm does not declare these fields, so they were ignored: shared.regoin\n"
        )
    live.ask(*(toy.request(number) | {f"{NASTY}{number}": 1} for number in range(3, 153)))
    wait_until(lambda: Scrape(port)("unknown_fields_total") == 152)
    value = Scrape(port)
    assert [value("unknown_fields_total", field=name) for name in ("shared.regoin", "(other)")] == [2, 51]
