"""Counters on Apache Kafka and Redis, when those lose or refuse something, and when feedback is incomplete."""

import json
import time

import msgspec

from rankstream import train
from rankstream.models.packages.package import Package
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.messages.feedback import Served
from rankstream.stream.deployment.heartbeats import read_heartbeats
from rankstream.stream.telemetry.live import warnings_of
from tests.support import stock
from tests.support.servers import wait_until
from tests.support.stock import Probe, ingesting, load_rows


def click(cluster, numbers, user="ann", **options):
    keys = {"keys": {"user": user, "brand": "b0"}} if user else {}
    cluster.send(
        *({"request": n, "action": "i0", "event": "click"} | keys for n in numbers), topic="feedback", **options
    )


def test_counts_come_back_by_themselves_and_are_never_read_lower_meanwhile(bare, redis_server, stock_package):
    with ingesting(load_rows(bare), name="one"), ingesting(bare, name="two"):
        probe = Probe(bare, stock_package)
        click(bare, range(100), key=None)
        probe.wait_for("clicks", [100, 0, 0, 0])
        redis_server.snapshot()
        click(bare, range(500), key=None)
        probe.wait_for("clicks", whole := [500, 0, 0, 0])
        redis_server.stop()
        redis_server.start()
        assert all(isinstance(seen, str) for seen in probe.wait_for("clicks", whole))
        for pattern in ("*:live:hour*:[0-9]*", "*"):
            wait_until(lambda: redis_server.client.keys("*:live:hour*:watermark"))
            redis_server.client.delete(*redis_server.client.keys(pattern))
            assert all(isinstance(seen, str) for seen in probe.wait_for("clicks", whole))
        probe.wait_for("brand_clicks", [500, 0, 500, 0])


def test_a_full_redis_shows_as_lag_and_then_as_degraded_responses(bare, redis_server, stock_package):
    with ingesting(load_rows(bare), max_staleness_s=4) as live:
        (probe := Probe(bare, stock_package)).wait_for("clicks", [0] * 4)
        redis_server.client.config_set("maxmemory", 1)
        click(bare, range(7))
        wait_until(lambda: "is stale: no worker has confirmed" in probe.read("clicks"))
        (status,) = wait_until(lambda: [s for s in live.statuses() if s.name == "hour" and not s.is_current])
        assert (status.lag, "maxmemory" in status.trouble) == (7, True)
        assert "counter 'hour' is not current" in next(warnings_of([status]))
        beat = {"worker": "w", "group": "g", "ready": True, "partitions": [], "serving": []}
        bare.stores.cache.announce("w", msgspec.msgpack.encode(beat), 60)
        assert "w" in [heartbeat.worker for heartbeat in read_heartbeats(bare.stores.cache)]
        redis_server.client.config_set("maxmemory", 0)
        probe.wait_for("clicks", [7, 0, 0, 0])


def test_a_forgotten_user_stays_forgotten_through_every_recount(bare, redis_server, stock_package, tmp_path):
    with ingesting(load_rows(bare)):
        probe = Probe(bare, stock_package)
        click(bare, range(3))
        click(bare, range(3, 5), "bo")
        probe.wait_for("clicks", [5, 0, 0, 0])
        probe.wait_for("brand_clicks", [3, 0, 3, 0])
        redis_server.snapshot()
        assert json.loads(bare.run("forget", "user=ann", "--no-log", "--json").stdout)["counters"] == 1
        assert probe.read("brand_clicks") == [0] * 4
    redis_server.stop()
    redis_server.start()
    more = 'graph.counter("more", key="user", window="1d", n=Count("click"))\nalgorithm = '
    (tmp_path / "more.py").write_text(stock.SOURCE.read_text().replace("algorithm = ", more))
    with ingesting(bare, load_algorithm(tmp_path / "more.py")):
        probe.wait_for("brand_clicks", [0] * 4)
        redis_server.client.flushall()
        click(bare, [9])
        assert all(isinstance(seen, str) or seen[0] == 0 for seen in probe.wait_for("brand_clicks", [1, 0, 1, 0]))
        assert probe.wait_for("brand_clicks", [2, 0, 2, 0], "bo") is not None


def test_a_package_backfills_the_counters_once_and_again_after_a_loss(bare, redis_server, tmp_path):
    now_ms = int(time.time() * 1000)
    data = stock.write_data(tmp_path / "data", now_ms - 200_000)
    train(stock.SOURCE, data, path := tmp_path / "stock.zip", allow_leaks=True)
    bare.stores.put(package := Package(path))
    with ingesting(load_rows(bare)) as live:
        # The log and the topic both have this event.
        again = {"request": 0, "action": "i1", "event": "click", "timestamp": now_ms - 199_999}
        bare.send(again | {"keys": {"user": "ann", "brand": "b1"}}, topic="feedback")
        (probe := Probe(bare, path)).wait_for("clicks", [0, 1, 0, 0])
        live.backfill(package.id)
        assert [probe.read(name) for name in ("clicks", "shown", "brand_clicks")] == [
            [0, 60, 60, 0],
            [120] * 4,
            [20] * 4,
        ]
        redis_server.client.flushall()
        assert all(isinstance(seen, str) for seen in probe.wait_for("brand_clicks", [20] * 4))
        # With the package gone, a checkpoint has its counts.
        (bare.stores.source.folder / f"{package.id}.zip").unlink()
        redis_server.client.flushall()
        probe.wait_for("clicks", [0, 60, 60, 0])
    assert b"ann" not in path.read_bytes().partition(b"counters/taste")[2][:2000]


def test_feedback_takes_its_keys_from_its_request_and_the_rest_is_reported(bare, redis_server, stock_package):
    def serve(number):
        served = Served(number, int(time.time() * 1000), ["i0", "i1"], {"user": "ann", "brand": ["b0", "b1"]})
        bare.producer.produce(bare.topic("events"), served.to_record(), partition=0)
        bare.producer.flush()

    bare.partitions = 1
    with ingesting(load_rows(bare)) as live:
        serve(1)
        click(bare, [1, 1, 2, 3], None)
        (probe := Probe(bare, stock_package)).wait_for("clicks", [3, 0, 0, 0])
        serve(2)
        serve(2)
        probe.wait_for("brand_clicks", [2, 0, 2, 0])
        probe.wait_for("shown", [2, 2, 0, 0])
        redis_server.client.flushall()  # A rebuild reports nothing again.
        probe.wait_for("brand_clicks", [2, 0, 2, 0])
        wait_until(lambda: all(status.is_current for status in live.statuses()))
        assert [warning[:40] for warning in warnings_of(live.statuses())] == [
            "counter 'taste' could not count 1 of its"
        ]
