"""A counter that lacks events gets them from a checkpoint or a backfill, and is stale until then."""

import time

import msgpack
from confluent_kafka.admin import NewTopic

from rankstream.models.packages.package import Package
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.counters.rows import Forgotten
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.live.backfills import Backfills, backfill_in
from rankstream.stream.live.checkpoints import Checkpoints
from rankstream.stream.live.counter_view import Counter, CounterProgress, CounterShards, counter_view, with_gap
from rankstream.stream.live.migrations import FIRST_RELEASE
from rankstream.stream.live.views import Gap, Shards
from rankstream.stream.telemetry.live import warnings_of
from tests.support.counting_shop import ask, await_row, await_stale, click_on_new_request, event, now_ms, read, trained
from tests.support.servers import wait_until
from tests.support.stock import ingesting


def await_checkpoints(cluster, algorithm):
    """Wait until each new counter has been saved with all that its writer does at its start."""
    checkpoints = Checkpoints(Kafka(cluster.settings))

    def is_saved(table):
        saved = checkpoints.of(table.id)
        return saved and all(FIRST_RELEASE in shard.progress.backfills for shard in saved[0].shards)

    wait_until(lambda: all(map(is_saved, algorithm.counter_tables)), interval_s=0.2)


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
    await_checkpoints(bare, home)  # The next is minutes away, so none will have the clicks.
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
