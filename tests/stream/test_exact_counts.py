"""Live counts equal those that the collected log gives, at any rate and after any fault, or the response is stale."""

import gzip
import json
import time

import msgpack
import pytest
from confluent_kafka.admin import NewTopic

from rankstream import Ranker, RankstreamError, train
from rankstream.models.algorithms.loader import load_algorithm
from rankstream.models.counter_rows import Forgotten
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import Log
from rankstream.stream.live.backfills import Backfills, backfill_in
from rankstream.stream.live.counter_view import Counter, CounterProgress, CounterShards, counter_view, with_gap
from rankstream.stream.live.views import Gap, Shards
from rankstream.stream.telemetry.live import warnings_of
from tests.support import pipeline, stock, toy
from tests.support.cluster import decoded, run
from tests.support.http_client import HttpServer
from tests.support.servers import wait_until
from tests.support.stock import Probe, ingesting, load_rows, variant

HOUR_MS, DAY_MS = 3_600_000, 86_400_000
SHOP = """
from rankstream import Action, Algorithm, CatBoost, Count, FeatureGraph, Struct

class Visit(Struct, frozen=True):
    user: str | None = None
    query: str | None = None

def ranker(name, *keys, **options):
    graph = FeatureGraph(shared=Visit, action=Action)
    graph.numerical("clicks", graph.counter("clicks", window="1d", n=Count("click"))[graph.action.id].n)
    for key in keys:
        counter = graph.counter(f"by_{key}", key=key, window="30d", n=Count("click"), orders=Count("order"))
        graph.numerical(key, counter[graph.shared[key]].n)
        graph.numerical(f"{key}_orders", counter[graph.shared[key]].orders)
    return Algorithm(name, version="1", features=graph, model=CatBoost("RMSE", iterations=3), **options)

home = ranker("home", "user", join_window={"order": "2d"})
home_with_query = ranker("home", "user", "query", join_window={"order": "2d"})
search = ranker("search", "query")
"""


def now_ms():
    return round(time.time() * 1000)


@pytest.fixture
def shop(tmp_path):
    """The names of the algorithms, as `serve` takes them."""
    (tmp_path / "shop.py").write_text(SHOP)
    return {name: f"{tmp_path / 'shop.py'}:{name}" for name in ("home", "home_with_query", "search")}


def respond(cluster, request, time_ms, keys, *more, actions=("i0", "i1")):
    """What a worker tells the counters of one response."""
    value = msgpack.packb([request, time_ms, actions, keys, *more])
    cluster.send(value, topic="events", key=str(request), timestamp=time_ms, flush=False)


def event(cluster, request, time_ms=0, name="click", **fields):
    record = {"action": "i0", "event": name} | ({} if request is None else {"request": request}) | fields
    cluster.send(msgpack.packb(record), topic="feedback", timestamp=time_ms)


def click_on_new_request(cluster, request):
    respond(cluster, request, now_ms(), {"user": "ann"})
    cluster.producer.flush()
    event(cluster, request)


def read(cluster, algorithm, name, key):
    """A counter's row, or else why it cannot be trusted."""
    (table,) = [table for table in algorithm.counter_tables if table.name == name]
    try:
        ((row,),) = cluster.stores.counters.read({table: [(key, now_ms())]})
    except RankstreamError as error:
        return str(error)
    return cluster.stores.counters.why_stale(table, now_ms()) or row


def await_row(cluster, algorithm, name, key, expected):
    wait_until(
        lambda: read(cluster, algorithm, name, key) == expected, what=lambda: read(cluster, algorithm, name, key)
    )


def await_stale(cluster, algorithm, name, key):
    wait_until(
        lambda: "lacks events" in read(cluster, algorithm, name, key), what=lambda: read(cluster, algorithm, name, key)
    )


def ask(cluster, number, algorithm, **shared):
    request = {
        "id": f"{algorithm} {number}",
        "algorithm": algorithm,
        "shared": shared,
        "actions": [{"id": "i0"}, {"id": "i1"}],
    }
    return cluster.ask(request)[0]


def trained(cluster, source, data, name="p.zip"):
    cluster.run("collect", "--data", data, "--flush")
    return train(source, data, data.parent / name, allow_leaks=True)


def features(ranker, **shared):
    audit = ranker.audit({"id": 0, "shared": shared, "actions": [{"id": "i0"}]})
    return audit.shared | {"clicks": audit.features["clicks"][0]}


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


def test_a_checkpoint_brings_back_what_the_topic_has_lost_and_otherwise_the_gap_is_known(bare, redis_server, shop):
    home = load_algorithm(shop["home"])
    with ingesting(bare, home):
        for number in range(10):
            event(bare, number)
        await_row(bare, home, "clicks", "i0", [10])
    bare.delete_records("events")
    redis_server.client.flushall()
    with ingesting(bare, home) as live:
        assert read(bare, home, "clicks", "i0") == [10]
        click_on_new_request(bare, 10)
        await_row(bare, home, "clicks", "i0", [11])
        bare.delete_records("events")
        redis_server.client.flushall()
        await_stale(bare, home, "clicks", "i0")
        assert wait_until(
            lambda: [warning for warning in warnings_of(live.statuses()) if "counter accept clicks" in warning]
        )
    with ingesting(bare, home):  # A gap holds no worker back.
        await_stale(bare, home, "clicks", "i0")
        bare.run("counter", "accept", "clicks")
        await_row(bare, home, "clicks", "i0", [10])


def test_a_backfill_from_the_collected_log_fills_a_gap(bare, redis_server, shop, tmp_path):
    home, worker = load_algorithm(shop["home"]), bare.worker(shop["home"]).ready()
    for number in range(6):
        ask(bare, number, "home", user="ann")
        event(bare, f"home {number}")
    await_row(bare, home, "by_user", "ann", [6, 0])
    trained(bare, shop["home"], tmp_path / "data")
    worker.kill()
    bare.delete_records("events")
    redis_server.client.flushall()
    with ingesting(bare, home) as live:
        click_on_new_request(bare, 10)
        await_stale(bare, home, "by_user", "ann")
        bare.stores.put(package := Package(tmp_path / "p.zip"))
        live.backfill(package.id)
        await_row(bare, home, "by_user", "ann", [7, 0])


def test_an_event_whose_response_has_expired_within_its_window_is_a_gap(bare, shop):
    home = load_algorithm(shop["home"])
    with ingesting(bare, home):
        click_on_new_request(bare, 1)
        await_row(bare, home, "by_user", "ann", [1, 0])
    bare.delete_records("events")
    with ingesting(bare, home):
        assert read(bare, home, "by_user", "ann") == [1, 0]
        event(bare, 1, name="order")
        await_stale(bare, home, "by_user", "ann")


def test_an_event_finds_a_counted_response_in_another_partition(bare, shop):
    home = load_algorithm(shop["home"])
    with ingesting(bare, home):
        for number in range(20_000):
            value = msgpack.packb([number, now_ms(), ["i0"], {"user": "ann" if number == 19_999 else "bo"}])
            bare.send(value, topic="events", partition=0, flush=False)
        click = {"action": "i0", "event": "click", "timestamp": now_ms()}
        bare.send(msgpack.packb(click | {"request": 0}), topic="events", partition=0)
        await_row(bare, home, "by_user", "bo", [1, 0])
    for partition in (1, 2, 3):
        bare.send(msgpack.packb(click | {"request": 19_999, "id": partition}), topic="events", partition=partition)
    with ingesting(bare, home):
        await_row(bare, home, "by_user", "ann", [3, 0])


def collected_package(cluster, shop, folder):
    """A package whose backfill has two clicks. No worker runs afterwards."""
    worker = cluster.worker(shop["home"]).ready()
    for number in range(2):
        ask(cluster, number, "home", user="ann")
        event(cluster, f"home {number}")
    await_row(cluster, load_algorithm(shop["home"]), "by_user", "ann", [2, 0])
    trained(cluster, shop["home"], folder / "data")
    worker.kill()
    cluster.stores.put(package := Package(folder / "p.zip"))
    return package


def test_an_older_backfill_does_not_close_a_gap_that_it_lacks(bare, shop, tmp_path):
    home, package = load_algorithm(shop["home"]), collected_package(bare, shop, tmp_path)
    with ingesting(bare, home) as live:
        live.backfill(package.id)
    for table in home.counter_tables:
        view = counter_view(bare.stores.cache, table)
        counter = CounterShards(Counter(table, view, ()), Shards(view, CounterProgress), Forgotten())
        counter.change_progress(lambda progress: with_gap(progress, Gap("lost", now_ms() - 1, now_ms())))
    with ingesting(bare, home):
        await_stale(bare, home, "by_user", "ann")


def test_a_counter_that_starts_from_a_backfill_that_cannot_be_read_is_stale(bare, redis_server, shop, tmp_path):
    home, package = load_algorithm(shop["home"]), collected_package(bare, shop, tmp_path)
    redis_server.client.flushall()
    admin, checkpoints = bare.admin(), bare.topic("checkpoints")
    admin.delete_topics([checkpoints])[checkpoints].result()
    wait_until(lambda: checkpoints not in admin.list_topics(timeout=10).topics)
    for table in home.counter_tables:
        Backfills(bare.stores.cache, None).want(backfill_in("0" * 16, package.manifest, table))
    with ingesting(bare, home):
        wait_until(lambda: "could not be read" in str(read(bare, home, "by_user", "ann")))


def test_workers_go_on_when_the_events_topic_is_made_anew_with_fewer_partitions(bare, shop):
    home = load_algorithm(shop["home"])
    with ingesting(bare, home):
        for number in range(20):
            event(bare, number)
        await_row(bare, home, "clicks", "i0", [20])
        time.sleep(1)
        admin, topic = bare.admin(), bare.topic("events")
        admin.delete_topics([topic])[topic].result()
        wait_until(lambda: not admin.create_topics([NewTopic(topic, 1)])[topic].exception())
        await_stale(bare, home, "clicks", "i0")


def test_a_checkpoint_that_cannot_be_saved_is_reported(bare, shop):
    bare.create("checkpoints")
    bare.configure("checkpoints", max_message_bytes=70)
    with ingesting(bare, load_algorithm(shop["home"])) as live:
        wait_until(lambda: any("checkpoint" in warning for warning in warnings_of(live.statuses())))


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


def test_feedback_that_kafka_deleted_before_it_was_counted_is_a_gap(bare, shop):
    home = load_algorithm(shop["home"])
    with ingesting(bare, home):
        event(bare, 0)
        await_row(bare, home, "clicks", "i0", [1])
    (used,) = {record.partition() for record in bare.records("feedback")}
    bare.send({"request": 1, "action": "i0", "event": "click"}, topic="feedback", partition=(used + 1) % 4)
    bare.delete_records("feedback")
    with ingesting(bare, home):
        await_stale(bare, home, "clicks", "i0")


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
    context = Ranker(source, train(source, toy.write_data(tmp_path, examples), tmp_path / "p.zip")).context
    answers = pipeline.answers(
        context, *(json.dumps(toy.request(1, region=region)).encode() for region in ("a", None, "b"))
    )
    assert [msgpack.unpackb(answer.served[1])[3] for answer in answers] == [{"area": "A"}, {}, {"area": "B"}]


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
