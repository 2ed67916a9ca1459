"""The page on a running stack, in Chromium."""

import json
import re

import msgpack
import redis
from confluent_kafka.admin import AdminClient
from playwright.sync_api import expect

from rankstream import train
from rankstream.stream.telemetry.traffic import Traffic, TrafficWindow
from tests.support import live as counting
from tests.support import toy
from tests.support.servers import wait_until
from tests.support.ui import UiServer, ranked_ids, rows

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

        stranger = train(toy.variant(tmp_path, ("price / 2", "price / 3")), toy_data, tmp_path / "stranger.zip")
        live.run("publish", tmp_path / "stranger.zip", ok=False)
        expect(page.locator("#packages tr", has_text=stranger.id)).to_contain_text(
            re.compile("refused by 1.*half_price")
        )
        expect(page.locator("#packages tr", has_text=live.package)).to_contain_text("serves on 1")

        live.run(
            "experiment", "start", "toy", "--name", "e", "--variant", f"b={toy.repriced(toy_package, tmp_path, 5)}:20"
        )
        expect(page.locator("#experiments")).to_contain_text("20%")
        expect(page.locator("#packages")).to_contain_text("in an experiment")
        live.ask(*(toy.request(n, user=f"u{n}") for n in range(100, 200)))
        live.run("collect", "--data", data, "--flush")
        page.get_by_role("link", name="See its rewards").click()
        assert [row["variant"] for row in rows(page.locator("table"))] == ["control", "b"]

        page.goto(f"{ui.url}/features")
        expect(page.get_by_text("measured just now")).to_be_visible()
    assert admin.acl_log() == []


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


def test_it_creates_no_topic_and_outlasts_redis(live, redis_server, page, tmp_path):
    with UiServer(tmp_path, environment=live.env | {"RANKSTREAM_PREFIX": "unused"}) as ui:
        assert [page.goto(ui.url + path).status for path in ("/requests", "/request?id=1", "/")] == [200, 404, 200]
        expect(page.get_by_text("Nothing is published")).to_be_visible()
        redis_server.stop()
        expect(page.get_by_role("alert")).to_contain_text("Redis")
        redis_server.start()
        expect(page.get_by_text("No worker is running")).to_be_visible()
    expect(page.locator("main")).to_have_class("stale")
    topics = AdminClient({"bootstrap.servers": live.settings.brokers}).list_topics(timeout=30).topics
    assert not [topic for topic in topics if topic.startswith("unused")]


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
