"""The page on a running stack, in Chromium."""

import json
import re
import shutil

import msgpack
import msgspec
import redis
from confluent_kafka.admin import AdminClient
from playwright.sync_api import expect

from rankstream import train
from rankstream.ranking.clock import unix_ms
from rankstream.stream.deployment.heartbeats import Heartbeat
from rankstream.stream.telemetry.traffic import Traffic, TrafficWindow, keep_traffic, kept_traffic
from tests.support import live as counting
from tests.support import stock, toy
from tests.support.cluster import Cluster
from tests.support.servers import KafkaServer, wait_until
from tests.support.ui import UiServer, ranked_ids, rows
from tests.ui.test_files import rerun

expect.set_options(timeout=60_000)


def test_the_overview_follows_traffic_packages_refusals_and_experiments(live, page, toy_data, toy_package, tmp_path):
    live.worker(toy.SOURCE).ready()
    reader = {"enabled": True, "nopass": True, "keys": ["*"], "categories": ["+@read", "+@connection", "+@transaction"]}
    (admin := redis.Redis.from_url(live.settings.redis)).acl_setuser("reader", **reader)
    read_only = {"RANKSTREAM_REDIS": live.settings.redis.replace("//", "//reader:any@")}
    (data := tmp_path / "collected").mkdir()
    with UiServer(tmp_path, toy.SOURCE, "--live", "--data", data, environment=live.env | read_only) as ui:
        page.goto(ui.url)
        (worker,) = rows(page.locator("#workers table"))
        assert (worker["package"], worker["state"]) == (live.package, "ready")

        live.ask(*map(toy.request, range(30)), *(toy.request(n, trouble="divide") for n in range(30, 40)))
        expect(page.locator("#degraded dd")).to_have_text("25.0%")
        expect(page.locator("#rate dd")).not_to_have_text("0.0")
        expect(page.locator("#workers")).to_contain_text(re.compile(r"≤ [\d.]+ ms"))
        expect(page.locator(".cause")).to_contain_text(re.compile("degraded.*fragile.*ZeroDivisionError", re.DOTALL))
        (before,) = rows(page.locator("#packages table"))
        page.locator("#workers td").first.select_text()
        expect(page.locator("#workers")).to_have_class("paused")
        page.evaluate("getSelection().empty()")
        page.locator("#packages").get_by_role("button", name="label").focus()

        stranger = train(toy.variant(tmp_path, ("price / 2", "price / 3")), toy_data, tmp_path / "stranger.zip")
        live.run("publish", tmp_path / "stranger.zip", ok=False)
        expect(page.locator("#packages tr", has_text=stranger.id)).to_contain_text(
            re.compile("refused by 1.*half_price")
        )
        expect(page.locator("#packages tr", has_text=live.package)).to_contain_text("serves on 1")
        wait_until(lambda: rows(page.locator("#packages table"))[0] == before)
        expect(page.locator("#packages").get_by_role("button", name="label")).to_be_focused()

        live.run(
            "experiment", "start", "toy", "--name", "e", "--variant", f"b={toy.repriced(toy_package, tmp_path, 5)}:20"
        )
        expect(page.locator("#experiments")).to_contain_text("20%")
        expect(page.locator("#packages")).to_contain_text("in an experiment")
        live.ask(*(toy.request(n, user=f"u{n}") for n in range(100, 200)))
        live.run("collect", "--data", data, "--flush")
        page.get_by_role("link", name="See its rewards").click()
        assert [row["variant"] for row in rows(page.locator(".phase"))] == ["control", "b"]

        page.goto(f"{ui.url}/features")
        expect(page.get_by_text("measured just now")).to_be_visible()
    assert admin.acl_log() == []
    live.workers[0].stop()
    assert [traffic.answered[-1][1] for traffic in kept_traffic(live.stores.serving).values()] == [140]


def test_a_request_is_found_on_the_topics_and_replayed(cluster, page, toy_package, tmp_path):
    cluster.publish(toy_package)
    cluster.worker(toy.SOURCE).ready()
    first, *_ = cluster.ask(*map(toy.request, range(1_000)))
    cluster.ask(toy.request("broken", trouble="divide"), {"id": "invalid", "actions": [{"id": "a", "relevance": "x"}]})
    cluster.reader("audits").wait_for([0])
    with UiServer(tmp_path, toy.SOURCE, environment=cluster.env) as ui:
        page.goto(f"{ui.url}/requests")
        page.get_by_role("link", name="broken").click()
        expect(page.get_by_role("alert")).to_contain_text("fragile")
        page.goto(f"{ui.url}/request?id=invalid")
        expect(page.get_by_role("alert")).to_contain_text("relevance")
        cluster.ask({"id": "odd", "shared": {"clicked": 1}, "actions": [{"id": "a", b"key": msgpack.ExtType(1, b"")}]})
        assert page.goto(f"{ui.url}/request?id=odd").status == 200
        page.goto(f"{ui.url}/request?id=0")
        assert ranked_ids(page.locator(".ranking")) == [entry["id"] for entry in first["ranking"]]
        expect(page.locator(".banner.good")).to_be_visible()
        assert page.goto(f"{ui.url}/request?id=never").status == 404

        # One request is answered again by another package, and then its id is used for another request.
        cluster.publish(toy.repriced(toy_package, tmp_path, 50))
        for count, request in enumerate((toy.request(0), toy.request(0, 2)), 1):
            cluster.send(request)
            cluster.reader("responses").wait_for_count(1_003 + count)
        for place, size in ((0, 2), (1, 8)):
            page.goto(f"{ui.url}/requests")
            page.get_by_role("link", name="0", exact=True).nth(place).click()
            assert len(ranked_ids(page.locator(".ranking"))) == size
        expect(page.get_by_text("It was answered 2 times")).to_be_visible()
        expect(page.get_by_label("Package")).not_to_have_value(first["parameters"])
        page.get_by_role("link", name="answer 1").click()
        expect(page.get_by_label("Package")).to_have_value(first["parameters"])

        cluster.ask(*map(toy.request, range(2_000, 2_300)))
        cluster.ask({"id": "lone", "actions": [{"id": "a", "relevance": "x"}]})
        cluster.ask(*map(toy.request, range(3_000, 3_300)))
        page.goto(ui.url)
        expect(page.locator(".cause", has_text="lone")).to_contain_text(re.compile("invalid.*relevance", re.DOTALL))


def test_a_written_request_reads_the_live_counters(live, page, tmp_path):
    train(counting.SOURCE, toy.write_data(tmp_path, counting.examples()), tmp_path / "counting.zip")
    live.publish(tmp_path / "counting.zip")
    live.worker(counting.SOURCE).ready()
    live.send(counting.click(counting.request(0, "u1"), "i6"), topic="feedback")
    numbers = iter(range(1, 10_000))
    wait_until(lambda: live.ask(counting.request(next(numbers), "u1"))[0]["ranking"][0]["id"] == "i6")
    with UiServer(tmp_path, counting.SOURCE, environment=live.env) as ui:
        page.goto(f"{ui.url}/requests")
        page.get_by_text("Write one").click()
        page.get_by_label("The request, as JSON").fill(json.dumps(counting.request("new", "u1")))
        page.get_by_role("button", name="Rank it").click()
        assert ranked_ids(page.locator(".ranking"))[0] == "i6"
        page.goto(ui.url)
        assert {(row["kind"], row["state"]) for row in rows(page.locator("#live-data table"))} == {
            ("counter", "current")
        }


def test_a_request_is_explained_with_the_live_rows_that_it_read_and_not_with_today_s(
    bare, page, stock_package, tmp_path
):
    bare.publish(stock_package)
    stock.load_rows(bare).worker(stock.SOURCE).ready()
    numbers = iter(range(10_000))

    def asked_once_sold_out(item):
        for key, row in stock.ROWS.items():
            stock.upsert(bare, key, row | {"units": 5 * (key != item)})
        responses = (bare.ask(stock.request(number))[0] for number in numbers)
        return next(r["id"] for r in responses if {e["id"] for e in r["ranking"]} == stock.ROWS.keys() - {item})

    earlier = asked_once_sold_out("i3")
    asked_once_sold_out("i1")
    bare.send(stock.request("degraded") | {"timeout_ms": 1}, timestamp=unix_ms() - 5000)
    bare.reader("responses").wait_for(["degraded"])
    bare.run("collect", "--data", tmp_path / "log", "--flush")
    with UiServer(tmp_path, stock.SOURCE, "--live", "--data", tmp_path / "log", environment=bare.env) as ui:
        page.goto(ui.url)
        sizes = {row["name"]: row["rows"] for row in rows(page.locator("#live-data table"))}
        assert (sizes["stock"], sizes["profiles"]) == ("4", "1")
        page.goto(f"{ui.url}/request?id={earlier}&x=i3")
        assert sorted(ranked_ids(page.locator(".ranking"))) == ["i0", "i1", "i2"]
        assert "stock[action.id].units is 0" in page.locator(".cause").inner_text()
        assert page.locator(".why h2").inner_text() == "Why i3 is not in the ranking"
        assert page.locator(".banner.warn").all_inner_texts() == []
        rerun(page, page.get_by_label("The request, as JSON").input_value().replace("{", '{"top_k": 9,', 1))
        expect(page.locator("h1")).to_contain_text("edited")
        assert sorted(ranked_ids(page.locator(".ranking"))) == ["i0", "i1", "i2"]
        page.goto(f"{ui.url}/request?id=degraded")
        assert ["answered as degraded" in text for text in page.locator(".banner.warn").all_inner_texts()] == [True]
        page.goto(f"{ui.url}/request?id={earlier}")
        page.get_by_role("link", name="Open the log's copy").click()
        assert sorted(ranked_ids(page.locator(".ranking"))) == ["i0", "i1", "i2"]
        expect(page.get_by_text("This is the copy on the topics")).to_have_count(0)


def test_it_creates_no_topic_and_outlasts_redis(live, redis_server, page, tmp_path):
    with UiServer(tmp_path, environment=live.env | {"RANKSTREAM_PREFIX": "unused"}) as ui:
        assert [page.goto(ui.url + path).status for path in ("/requests", "/request?id=1", "/")] == [200, 404, 200]
        expect(page.get_by_text("Nothing is published")).to_be_visible()
        redis_server.stop()
        expect(page.get_by_role("alert")).to_contain_text("Redis")
        expect(page.locator("#rate dd")).to_have_text(re.compile(r"unknown It was 0.0, \d+ s ago"))
        expect(page.locator("#lag dd")).to_contain_text("unknown")
        redis_server.start()
        expect(page.get_by_text("No worker is running")).to_be_visible()
    expect(page.locator("main")).to_have_class("stale")
    topics = AdminClient({"bootstrap.servers": live.settings.brokers}).list_topics(timeout=30).topics
    assert not [topic for topic in topics if topic.startswith("unused")]


def test_an_outage_of_kafka_silences_no_worker_and_one_of_redis_shows_no_other_group_s_lag(
    redis_server, page, toy_package, tmp_path
):
    with (
        KafkaServer(tmp_path / "kafka") as kafka,
        Cluster(kafka.address, redis_server.url, tmp_path, processes=0) as cluster,
    ):
        cluster.publish(toy_package)
        cluster.worker(toy.SOURCE, "--group", "other").ready()
        cluster.ask(toy.request(1))
        with UiServer(tmp_path, environment=cluster.env) as ui:
            page.goto(ui.url)
            expect(page.locator("#lag dd")).to_have_text(re.compile(r"^\s*0\b"))
            redis_server.stop()
            expect(page.locator("#lag dd")).to_contain_text("unknown")
            redis_server.start()
            expect(page.get_by_role("alert")).to_have_count(0)
            kafka.stop()
            expect(page.locator("#packages")).to_contain_text(re.compile(r"last read (1\d|[2-9]\d) s ago"))
            expect(page.locator("#workers tbody tr")).to_have_count(1)
            expect(page.locator("#workers")).not_to_contain_text("last heard")


def test_both_outages_are_told_and_a_kafka_that_comes_back_empty_is_shown_empty(
    redis_server, page, toy_package, tmp_path
):
    with KafkaServer(tmp_path / "kafka") as kafka, Cluster(kafka.address, redis_server.url, tmp_path) as cluster:
        package = cluster.publish(toy_package).state.parameters
        with UiServer(tmp_path, environment=cluster.env) as ui:
            page.goto(ui.url)
            kafka.stop()
            redis_server.stop()
            expect(page.get_by_role("alert")).to_contain_text(["Redis", "cannot reach Kafka"])
            expect(page.locator("#lag dd")).to_contain_text("unknown")
            expect(page.locator("#packages")).to_contain_text(re.compile(f"last read \\d+ s ago.*{package}", re.DOTALL))
            shutil.rmtree(tmp_path / "kafka/log")
            for dump in (tmp_path / "redis").glob("*.rdb"):
                dump.unlink()
            kafka.start()
            redis_server.start()
            expect(page.get_by_text("Nothing is published")).to_be_visible()
            expect(page.get_by_role("alert")).to_have_count(0)


def test_the_rate_keeps_a_stopped_worker_s_requests_and_drift_is_shown(live, page, toy_package, tmp_path):
    now_ms = unix_ms()

    def beats(first_s, last_s, rate):
        return Traffic(answered=tuple((now_ms + 1000 * s, rate * (s - first_s)) for s in range(first_s, last_s + 1)))

    keep_traffic(live.stores.serving, "stopped", beats(-80, -20, 4))
    survivor = beats(-60, -20, 4).answered + tuple((t, 160 + n) for t, n in beats(-20, 0, 8).answered[1:])
    drift = {live.package: {"price": 0.9, "relevance": 0.01}}
    heartbeat = Heartbeat("survivor", "rank", True, [0], [], None, Traffic(answered=survivor), drift=drift)
    live.stores.serving.announce("survivor", msgspec.msgpack.encode(heartbeat), 600)
    with UiServer(tmp_path, toy.SOURCE, environment=live.env) as ui:
        page.goto(ui.url)
        expect(page.locator("#rate dd")).to_have_text("8.0")
        expect(page.locator("#drift")).to_contain_text("trained on: price (0.90).")
        page.locator("#drift a").click()
        assert {row["name"]: row["drift"] for row in rows(page.locator("#features"))}["price"] == "0.90"


def test_a_kept_demo_prints_the_page_s_address_and_ends_cleanly(page, tmp_path):
    with UiServer(tmp_path, command=("demo", "--keep")) as ui:
        try:
            page.goto(ui.url)
            assert [row["algorithm"] for row in rows(page.locator("#workers table"))] == ["shop live-1"]
        finally:
            ui.process.terminate()
            status = ui.process.wait(60)
    assert status == 0


def test_traffic_is_that_of_the_last_minute():
    now = 0
    window = TrafficWindow(lambda: now)
    for now in range(1, 101):
        late = max(0, now - 70)
        traffic = window.advance({"ok": 9 * now, "degraded": 2 * late}, {5: 9 * now, 500: 2 * late})
    both = Traffic.total([traffic, traffic])
    assert (both.per_s, both.share("degraded"), both.rates[0], both.rates[-1]) == (20, 0.1, 22, 18)
    assert (both.latency_limit_ms(0.5), both.latency_limit_ms(0.99)) == (5, 500)


def test_a_worker_that_starts_does_not_raise_the_rate():
    old = Traffic(answered=((0, 0), (50_000, 400), (60_000, 440)))
    assert Traffic.total([old, Traffic(answered=((50_000, 0), (60_000, 40)))]).per_s == 8
