"""Live counts equal those that the collected log gives, at any rate and after any fault, or the response is stale."""

import gzip
import json

import pytest

from rankstream import Ranker, train
from rankstream.offline.data.log import Log
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.messages.feedback import Served
from rankstream.stream.telemetry.live import warnings_of
from tests.support import pipeline, stock, toy
from tests.support.cluster import decoded, run
from tests.support.counting_shop import (
    DAY_MS,
    HOUR_MS,
    ask,
    await_row,
    await_stale,
    event,
    features,
    now_ms,
    read,
    respond,
    trained,
)
from tests.support.http_client import HttpServer
from tests.support.servers import wait_until
from tests.support.stock import Probe, ingesting, load_rows, variant


def test_the_join_is_bounded_by_time_and_not_by_a_number_of_records(bare, redis_server, shop):
    home, started_ms, bare.partitions = load_algorithm(shop["home"]), now_ms() - 3 * HOUR_MS, 1
    bare.create("events", "feedback")
    respond(bare, "old", started_ms, {"user": "ann"}, "home")
    respond(bare, "recent", now_ms() - HOUR_MS // 2, {"user": "ann"}, "home")
    with ingesting(bare, home):
        event(bare, "recent", id="e", keys={"user": "bo"})
        await_row(bare, home, "by_user", "bo", [1, 0])
        for number in range(60_000):
            respond(bare, number, now_ms(), {"user": "cy"}, "home")
        event(bare, "recent", id="e", keys={"user": "bo"})
        event(bare, "recent")
        event(bare, "old")  # It is too late to find its request, which an order is not.
        event(bare, "old", id=1, keys={"user": "ann"})
        event(bare, "old", name="order")
        for _ in range(2):
            await_row(bare, home, "by_user", "ann", [2, 1])
            assert (read(bare, home, "by_user", "bo"), read(bare, home, "clicks", "i0")) == ([1, 0], [4])
            redis_server.client.flushall()


def test_events_need_no_request_and_training_counts_just_what_the_workers_did(bare, shop, tmp_path):
    bare.worker(shop["home"], shop["search"]).ready()
    for number in range(6):
        ask(bare, number, "home", user="ann")
        ask(bare, number, "search", query="shoes")
        event(bare, f"home {number}", action=f"i{number % 2}")
        event(bare, f"search {number}")
    for _ in range(2):
        event(bare, None, keys={"user": "ann"})
        event(bare, None, id="once", keys={"user": "ann"})
        event(bare, "home 0", action="not shown")
    bare.send({"action": "i0", "event": "click", "requests": "misspelt"}, topic="feedback")
    data = tmp_path / "data"
    counts = json.loads(bare.run("collect", "--data", data, "--flush", "--json").stdout)
    assert (counts["examples"], counts["events with no request"], counts["unreadable feedback"]) == (12, 4, 1)
    event(bare, "home 1")  # Its example is written, so it labels nothing.
    home, search = (load_algorithm(shop[name]) for name in ("home", "search"))
    await_row(bare, home, "by_user", "ann", [11, 0])
    assert (read(bare, home, "clicks", "i0"), read(bare, search, "by_query", "shoes")) == ([13], [6, 0])
    assert "could not count" not in bare.run("status").stdout

    packages = {name: trained(bare, shop[name], data, f"{name}.zip") for name in ("home", "search")}
    assert [package.manifest.training.examples for package in packages.values()] == [6, 6]
    assert features(Ranker(home, packages["home"], data=data), user="ann") == {
        "user": 11,
        "user_orders": 0,
        "clicks": 13,
    }
    assert features(Ranker(search, packages["search"], data=data), query="shoes")["query"] == 6
    for name, package in packages.items():
        bare.publish(tmp_path / f"{name}.zip")
        assert ask(bare, "later", name)["parameters"] == package.id
    assert (read(bare, home, "clicks", "i0"), read(bare, home, "by_user", "ann")) == ([13], [11, 0])


def test_one_algorithm_s_backfill_does_not_replace_another_s(bare, redis_server, shop, tmp_path):
    ids = []
    for name, action in (("search", "i0"), ("home", "i1")):
        clicked = {"actions": [{"id": "i0"}, {"id": "i1"}], "outcomes": [{"action": action, "event": "click"}]}
        data = toy.write_data(
            tmp_path / name, [clicked | {"id": n, "timestamp": now_ms() - 60_000 + n} for n in range(14)]
        )
        bare.stores.put(package := train(shop[name], data, tmp_path / f"{name}.zip", allow_leaks=True))
        ids.append(package.id)
    algorithms = [load_algorithm(shop[name]) for name in ("search", "home")]
    with ingesting(bare, algorithms) as live:
        for package_id in ids:
            live.backfill(package_id)
        event(bare, 1)
        for _ in range(2):
            await_row(bare, algorithms[0], "clicks", "i0", [15])
            await_row(bare, algorithms[0], "clicks", "i1", [14])
            redis_server.client.flushall()


VIEWERS = """
from rankstream import Action, Algorithm, Count, FeatureGraph, Struct
class Visit(Struct, frozen=True):
    user: str | None = None
graph = FeatureGraph(shared=Visit, action=Action)
views = graph.counter("views", key={"viewer": graph.shared.user}, window="1d", n=Count("click"))
graph.numerical("views", views[graph.shared.user].n)
algorithm = Algorithm("viewers", version="1", features=graph)
"""


def test_forget_reaches_a_key_of_another_name_or_fails(bare, redis_server, tmp_path):
    (tmp_path / "viewers.py").write_text(VIEWERS)
    algorithm, data = load_algorithm(tmp_path / "viewers.py"), tmp_path / "data"
    bare.create("requests")
    with ingesting(bare, algorithm):
        event(bare, None, keys={"viewer": "annabel"})
        await_row(bare, algorithm, "views", "annabel", [1])
    bare.run("collect", "--data", data, "--flush")

    def logged():
        return b"".join(gzip.decompress(file.read_bytes()) for file in data.rglob("*.gz"))

    assert b"annabel" in logged()
    redis_server.client.flushall()
    assert "start a worker" in bare.run("forget", "user=annabel", "--data", data, ok=False).stderr
    with ingesting(bare, algorithm):
        bare.run("forget", "user=annabel", "--data", data)
    assert b"annabel" not in logged()


def test_a_new_counter_reads_only_what_can_still_count(bare, shop):
    home = load_algorithm(shop["home"])
    bare.create("events", "feedback")
    for number, age_ms in enumerate([5 * DAY_MS] * 5 + [HOUR_MS]):
        event(bare, number, now_ms() - age_ms)
    with ingesting(bare, load_algorithm(shop["search"])):
        pass
    hourly = load_algorithm(variant(bare.folder, "hourly"))
    with ingesting(bare, hourly) as live:
        wait_until(
            lambda: [status.counter.outcomes for status in live.statuses() if status.name == "hour"] == [{"counted": 1}]
        )
    assert read(bare, home, "clicks", "i0") == [1]


def test_a_key_that_old_workers_do_not_record_makes_its_counter_stale_until_a_backfill(bare, shop, tmp_path):
    new = load_algorithm(shop["home_with_query"])
    old = bare.worker(shop["home"]).ready()
    for number in range(10):
        ask(bare, number, "home", query="shoes")
        event(bare, f"home {number}", action=f"i{number % 2}")
    with ingesting(bare, new) as live:
        assert read(bare, new, "by_query", "shoes") == [0, 0]  # What came before its deployment is no gap.
        for number in range(10, 15):
            ask(bare, number, "home", query="shoes")
            event(bare, f"home {number}")
        await_stale(bare, new, "by_query", "shoes")
        wait_until(
            lambda: any("'by_query' could not count 15 of" in warning for warning in warnings_of(live.statuses()))
        )
        assert old.stop() == 0
        bare.stores.put(package := trained(bare, shop["home_with_query"], tmp_path / "data"))
        live.backfill(package.id)
        await_row(bare, new, "by_query", "shoes", [15, 0])


def test_old_workers_that_report_no_responses_make_a_counter_that_needs_those_stale(live, tmp_path):
    regions = 'graph.counter("regions", key="region", window="1h", n=Count("click"))'
    counter = f"from rankstream import Count\n{regions}\nalgorithm = "
    new = load_algorithm(toy.variant(tmp_path, ("algorithm = ", counter)))
    live.worker(toy.SOURCE).ready()
    with ingesting(live, new, watches_workers=True):
        live.ask(toy.request(1))
        event(live, 1)
        await_stale(live, new, "regions", "north")


def test_new_partitions_of_the_feedback_topic_are_read_at_once(bare, shop):
    home = load_algorithm(shop["home"])
    with ingesting(bare, home):
        event(bare, 0)
        await_row(bare, home, "clicks", "i0", [1])
        bare.add_partitions("feedback", 6)
        bare.send({"request": 1, "action": "i0", "event": "click"}, topic="feedback", partition=5)
        await_row(bare, home, "clicks", "i0", [2])


def test_a_request_that_is_dated_far_from_now_is_stale(bare, stock_package):
    load_rows(bare)
    with ingesting(bare):
        ranker = Probe(bare, stock_package).ranker
        responses = ranker.rank_many(
            [stock.request(n, timestamp=now_ms() + shift) for n, shift in enumerate((HOUR_MS, 0, -2 * HOUR_MS))]
        )
    assert [response.error and response.error.code for response in responses] == ["stale_data", None, "stale_data"]
    assert "s ahead" in responses[0].error.message


def test_a_key_that_fails_for_one_request_is_lost_only_for_that_one(tmp_path):
    code = """from rankstream import Count
@graph.value(graph.shared.region)
def area(region):
    return region.upper()
graph.counter("areas", key={"area": area}, window="1h", n=Count("click"))
algorithm = """
    source = toy.variant(tmp_path, ("algorithm = ", code))
    examples = [toy.example(number) for number in range(20)]
    bound = Ranker(source, train(source, toy.write_data(tmp_path, examples), tmp_path / "p.zip")).bound
    answers = pipeline.answers(
        bound, *(json.dumps(toy.request(1, region=region)).encode() for region in ("a", None, "b"))
    )
    assert [Served.from_record(answer.served[1]).keys for answer in answers] == [{"area": "A"}, {}, {"area": "B"}]


def test_a_forgotten_user_comes_back_through_no_click_folder_or_checkpoint(bare, redis_server, stock_package, tmp_path):
    load_rows(bare)
    stock.upsert(bare, "annabel", {"age": 30}, "profiles")
    bare.publish(stock_package)
    worker = bare.worker(stock.SOURCE).ready()
    bare.ask(stock.request(1, "annabel"), stock.request(2, "bo"))
    for number in (1, 2):
        event(bare, number)
    probe = Probe(bare, stock_package)
    probe.wait_for("brand_clicks", [1, 0, 1, 0], "annabel")
    bare.run("collect", "--data", tmp_path / "old")
    assert worker.stop() == 0

    redis_server.client.flushall()
    failed = bare.run("forget", "user=annabel", "--data", tmp_path / "old", ok=False)
    assert "live table 'profiles' has a key with 'annabel'" in failed.stderr
    with ingesting(bare):
        bare.run("forget", "user=annabel", "--data", tmp_path / "old")
        event(bare, 1, action="i1")
        event(bare, 1, action="i1", id=2, keys={"user": "annabel", "brand": "b1"})
        probe.wait_for("clicks", [2, 2, 0, 0])
        assert [probe.read("brand_clicks", user) for user in ("annabel", "bo")] == [[0] * 4, [1, 0, 1, 0]]
    for folder in (tmp_path / "old", tmp_path / "new"):
        bare.run("collect", "--data", folder, "--flush")
        assert [entry.id for entry in Log(folder).entries()] == [2]
        for file in filter(lambda file: file.is_file(), folder.rglob("*")):
            assert b"annabel" not in (
                gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
            ), file


def test_with_no_kafka_an_evicted_shard_is_stale_and_not_zero(redis_server, shop, tmp_path):
    clicked = {"actions": [{"id": "i0"}, {"id": "i1"}], "outcomes": [{"action": "i1", "event": "click"}]}
    data = toy.write_data(tmp_path / "data", [clicked | {"id": n, "timestamp": toy.START_MS + n} for n in range(5)])
    train(shop["home"], data, tmp_path / "p.zip", allow_leaks=True)
    options = ["--parameters", tmp_path / "p.zip", "--redis", redis_server.url]
    with HttpServer(tmp_path, shop["home"], *options) as server:

        def code():
            return server.post("/rank", {"id": 1, "actions": [{"id": "i0"}]}).json().get("error", {}).get("code", "ok")

        assert server.post("/feedback", {"request": 1, "action": "i0", "event": "click"}).status_code == 202
        assert code() == "ok"
        redis_server.client.delete(*redis_server.client.keys("*:clicks:*:[0-9]*"))
        codes = []
        wait_until(lambda: codes.append(code()) or codes[-1] == "stale_data")
        assert "ok" not in codes
        run("counter", "accept", "clicks", "--redis", redis_server.url)
        wait_until(lambda: code() == "ok")


@pytest.mark.parametrize("partitions", [4, 1])
def test_no_request_is_refused_while_a_running_worker_serves_its_algorithm(bare, shop, partitions):
    bare.partitions = partitions
    narrow = bare.worker(shop["home"]).ready()
    wide = bare.worker(shop["home"], shop["search"]).ready()
    if partitions > 1:
        narrow.wait_for(lambda heartbeat: 0 < len(heartbeat.partitions) < partitions)
    requests_ = [{"id": number, "algorithm": "search", "actions": [{"id": "i0"}]} for number in range(40)]
    bare.send(*requests_, headers={"kafka_correlationId": b"c"})
    assert set(bare.statuses(range(40))) == {"no_parameters"}
    assert {dict(message.headers())["kafka_correlationId"] for message in bare.reader("responses").messages()} == {b"c"}
    assert wide.stop() == 0
    bare.send({"id": "unserved", "algorithm": "search", "actions": []})
    assert bare.statuses(["unserved"]) == ["unknown_algorithm"]
    assert [decoded(letter)["id"] for letter in bare.reader("dead-letters").wait_for_count(1)] == ["unserved"]
