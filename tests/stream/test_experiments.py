import json
import time

from rankstream import train
from tests.support import toy
from tests.support.cluster import decoded, json_lines
from tests.support.servers import wait_until


def test_an_experiment_starts_ramps_and_stops_with_no_restart(live, toy_data, toy_package, tmp_path):
    other = toy.variant(tmp_path, ('Algorithm("toy"', 'Algorithm("other"'), ('"crash"', '"crash the other"'))
    train(other, toy_data, tmp_path / "other.zip")
    dearer, batches = toy.repriced(toy_package, tmp_path, 5), iter(range(0, 10_000, 300))
    live.worker(toy.SOURCE, other).ready()

    def variants():
        first = next(batches)
        responses = live.ask(*(toy.request(first + n, user=f"u{n}") | {"algorithm": "toy"} for n in range(300)))
        assert {response["status"] for response in responses} == {"ok"}
        assert len({(one.get("variant"), one["parameters"]) for one in responses}) == len(
            {one["parameters"] for one in responses}
        )
        return [response.get("variant") for response in responses], responses

    live.run(
        "experiment",
        "start",
        "toy",
        "--name",
        "e",
        "--variant",
        f"b={dearer}:20",
        "--variant",
        f"c={tmp_path / 'other.zip'}",
    )
    status = live.run("status")
    assert "b (" in status.stdout
    assert "emptied" not in status.stdout + status.stderr
    (before, responses), (again, _) = variants(), variants()
    assert before == again
    assert {(one["variant"], one["algorithm"]) for one in responses} == {
        ("control", "toy"),
        ("b", "toy"),
        ("c", "other"),
    }
    live.run("experiment", "ramp", "toy", "b=50")
    after, responses = variants()
    assert {pair for pair in zip(before, after, strict=True) if pair[0] != pair[1]} == {("control", "b")}

    clicks = [
        {"request": one["id"], "action": one["ranking"][0]["id"], "event": "click"}
        for one in responses
        if one["variant"] == "b"
    ]
    live.send(*clicks, topic="feedback")
    live.run("collect", "--data", tmp_path / "data", "--flush")
    report = json.loads(live.run("experiment", "report", "--data", tmp_path / "data", "--json").stdout)
    assert [phase["arms"][1]["percent"] for phase in report["phases"]] == [20, 50]
    assert [finding["verdict"] for finding in report["findings"]] == ["better", "too little data"]
    assert "The split is sound" in live.run("experiment", "report", "--data", tmp_path / "data").stdout

    kept = json.loads(live.run("experiment", "stop", "toy", "--keep", "b", "--json").stdout)["parameters"]
    assert (
        {(one.get("variant"), one["parameters"]) for one in variants()[1]} == {(None, kept)} != {(None, live.package)}
    )
    assert (
        "has shared.usr"
        in live.run("experiment", "start", "toy", "--variant", f"b={toy_package}", "--by", "usr").stderr
    )
    live.run("experiment", "stop", "toy")
    train(
        stranger := toy.variant(tmp_path, ("price / 2", "price / 3"), name="stranger"),
        toy_data,
        stranger.with_suffix(".zip"),
    )
    refused = live.run("experiment", "start", "toy", "--variant", f"x={stranger.with_suffix('.zip')}", ok=False)
    assert "half_price" in refused.stderr
    assert set(variants()[0]) == {None}


def test_a_shadow_is_audited_never_answers_harms_nobody_and_is_shed_under_load(live, toy_data, tmp_path, gate):
    shadow = toy.variant(tmp_path, ('Algorithm("toy"', 'Algorithm("other"'), ('"crash"', '"crash the shadow"'))
    train(shadow, toy_data, tmp_path / "other.zip")
    live.worker(toy.SOURCE, shadow).ready()
    live.run("experiment", "start", "toy", "--shadow", f"s={tmp_path / 'other.zip'}", "--by", "region")

    def shadowed():
        audits = map(decoded, live.reader("audits").messages())
        return {
            audit["id"]
            for audit in audits
            if audit.get("shadow") and (audit["variant"], audit["algorithm"]) == ("s", "other")
        }

    def ask(*requests):
        return live.ask(*(request | {"algorithm": "toy"} for request in requests))

    numbers = iter(range(1000))
    wait_until(lambda: ask(toy.request(next(numbers))) and shadowed())
    assert ask(toy.request("poison", trouble="crash the shadow"))[0]["status"] == "ok"
    live.send(gate.request("held") | {"algorithm": "toy"})
    gate.wait()
    queued = [toy.request(number) | {"algorithm": "toy"} for number in range(1000, 1320)]
    live.send(*queued, timestamp=int(time.time() * 1000) - 1000)
    gate.open()
    live.reader("audits").wait_for(range(1000, 1320))
    wait_until(lambda: ask(toy.request(last := next(numbers))) and shadowed() & set(range(last - 3, last + 1)))
    assert not shadowed() & set(range(1000, 1320))
    assert {one["algorithm"] for one in json_lines(live.run("tail", "responses").stdout)} == {"toy"}
