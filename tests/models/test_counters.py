"""Counters in Redis, and rebuilt from a log, against a count by hand."""

import tempfile
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankstream import (
    Action,
    Algorithm,
    Count,
    FeatureGraph,
    InvalidMessage,
    PackageError,
    Ranker,
    RankstreamError,
    train,
)
from rankstream.models.algorithms.loader import load_algorithm
from rankstream.models.clock import unix_ms
from rankstream.models.counting import EventJoiner
from rankstream.models.packages.manifest import backfill_member
from rankstream.models.stores.counter_upkeep import backfill, forget, key_names, read_backfill, sweep
from rankstream.models.stores.counters import CounterView, Increment, RedisCounters, field_of
from rankstream.models.stores.redis import RedisStore
from rankstream.models.stores.views import SHARDS, Progress, shard_of
from rankstream.models.wire.feedback import Served, read_feedback
from rankstream.offline.data.log import Log
from rankstream.offline.debugging.audits import audits_as_trained
from rankstream.offline.materialize.materializer import Materializer
from rankstream.stream.ingest.direct_counting import DirectCounting
from tests.support import live, live_algorithm, pipeline, stock, toy

ALGORITHM = load_algorithm(live.SOURCE)
ACTIVITY, TASTE, LATEST = ALGORITHM.counter_tables


def feedback(**fields):
    return read_feedback(msgspec.msgpack.encode(fields), toy.START_MS)


def trained_on(examples, algorithm=ALGORITHM):
    with tempfile.TemporaryDirectory() as folder:
        materializer = Materializer(algorithm, Log(toy.write_data(Path(folder), examples)), Path(folder))
        return [msgspec.json.decode(line) for line in b"".join(audits_as_trained(materializer)).splitlines()]


moments = st.sampled_from([0, 1, 59_999, 60_000, 60_001, 60_002, 120_001])
clicks = st.dictionaries(st.sampled_from(["i1", "i6", "i10", "i2"]), moments, max_size=3)


@settings(max_examples=40)
@given(st.lists(st.tuples(moments, st.sampled_from(["ann", "bo"]), clicks), min_size=1, max_size=6), st.randoms())
def test_a_window_ends_at_the_request_s_time_both_live_and_rebuilt(redis_server, visits, generator):
    visits += [
        (max(at + 1 + max(own.values(), default=0) for at, _, own in visits) + wait, "ann", {}) for wait in (0, 59_000)
    ]
    requests = [live.request(number, user, toy.START_MS + at) for number, (at, user, _) in enumerate(visits)]
    events = [
        live.click(request, action, timestamp=request["timestamp"] + 1 + delay)
        for request, (_, _, own) in zip(requests, visits, strict=True)
        for action, delay in own.items()
    ]
    store = RedisStore(redis_server.url, uuid.uuid4().hex)
    counters = stock.counted(store, ALGORITHM.counter_tables, generator.sample(events * 2, 2 * len(events)))
    outcomes = [
        [{k: e[k] for k in ("action", "event", "timestamp")} for e in events if e["request"] == r["id"]]
        for r in requests
    ]
    rebuilt = trained_on([request | {"outcomes": own} for request, own in zip(requests, outcomes, strict=True)])
    for request, audit in zip(requests, rebuilt, strict=True):
        now, user = request["timestamp"], request["shared"]["user"]
        past = sorted((e["timestamp"], e["action"], e["keys"]["user"]) for e in events if e["timestamp"] <= now)
        count = sum(action == "i1" and at // 1000 > now // 1000 - 60 for at, action, _ in past)
        own = [action for _, action, who in past if who == user]
        brand = sum(action in ("i1", "i6") for action in own)
        wanted = {ACTIVITY: [("i1", now)], TASTE: [((user, "b1"), now)], LATEST: [(user, now)]}
        if len(past) == len(events):  # A bucket in Redis cannot leave out an event from after the request.
            assert counters.read(wanted) == [[[0, count]], [[brand]], [own[-3:]]]
        assert (audit["features"]["clicks"][1], audit["features"]["brand_clicks"][1]) == (count, brand)
        assert audit["counters"][LATEST.id] == {"keys": [user], "rows": [own[-3:]]}
        shown = sum((at := other["timestamp"] + 1) <= now and at // 1000 > now // 1000 - 60 for other in requests)
        assert audit["counters"][ACTIVITY.id]["rows"][1] == [shown, count]


def test_training_uses_the_values_that_were_logged_and_rebuilds_only_the_rest():
    first, second = live.request(1, "ann", 1000), live.request(2, "ann", 2000)
    logged = {
        ACTIVITY.id: {"keys": ["i0"], "rows": [[9, 7]]},
        "taste:otherwise": {"keys": [["ann", "b1"]], "rows": [[5]]},
    }
    outcomes = [{"action": action, "event": "click"} for action in ("i0", "i1")]
    features = trained_on([first | {"outcomes": outcomes}, second | {"counters": logged}])[1]["features"]
    assert (features["clicks"][:3], features["brand_clicks"][1]) == ([7, 1, 0], 1)


def test_state_expires_events_with_ids_repeat_and_one_user_can_be_deleted(redis_server):
    store = RedisStore(redis_server.url, "t")
    now = toy.START_MS
    events = [
        live.click(live.request(1, user), "i1", id=f"{user}{number}") for user in ("ann", "bo*") for number in (1, 2, 2)
    ]
    counters = stock.counted(store, ALGORITHM.counter_tables, events)
    (keys,) = store.run([("KEYS", "*")])
    assert all(ttl > 0 for ttl in store.run([("PTTL", key) for key in keys]))
    assert not any(b"ann" in dump for dump in store.run([("DUMP", key) for key in keys]))

    views = [CounterView(store, table) for table in ALGORITHM.counter_tables]
    assert forget(store, views, "user", "bo*") == 2
    wanted = {TASTE: [(("ann", "b1"), now), (("bo*", "b1"), now)], LATEST: [("bo*", now)], ACTIVITY: [("i1", now)]}
    assert counters.read(wanted) == [[[2], [0]], [[]], [[0, 4]]]
    stock.counted(store, [ACTIVITY], [{"request": 2, "action": "i1", "event": "Click", "timestamp": now + 86_400_000}])
    assert counters.read({ACTIVITY: [("i1", now)]}) == [[[0, 0]]]
    for shard in range(SHARDS):
        sweep(views[0], shard, {}, views[0].width, now + 2 * 86_400_000)
    assert (views[0].size(), views[1].size()) == (0, 1)


def test_memory_and_the_size_of_a_command_do_not_grow_with_the_events_or_the_keys(redis_store):
    view, now = CounterView(redis_store, ACTIVITY), toy.START_MS
    for start in range(0, 300_000, 10_000):
        view.add(Increment(field_of("i1"), "", 0, now + at, "click", "i1") for at in range(start, start + 10_000, 5))
    assert max(len(value) for shard in range(SHARDS) for _, value in view.rows(shard)) < 2_000
    assert max(len(command) for _, command in view.reads(list(map(field_of, map(str, range(20_000)))))[1]) < 300
    field_of(("u" * 98_000, "b1"))
    assert ("u" * 98_000, "b1") not in field_of.__self__


@settings(max_examples=25)
@given(st.lists(st.integers(1, 500_000), min_size=1, max_size=8), st.integers(0, 100_000))
def test_decay_and_windows_are_the_same_in_redis_in_a_rebuild_and_in_a_log_table(redis_server, times, wait):
    graph = FeatureGraph(shared=live_algorithm.Visit, action=Action)
    for name, length in (("decayed", {"half_life": "1m"}), ("windowed", {"window": "2m"})):
        for kind, declare, key in (("counter", graph.counter, graph.shared.user), ("log", graph.log_table, "user")):
            table = declare(f"{name}_{kind}", key=key, n=Count("click"), **length)
            graph.numerical((name, kind), table[graph.shared.user].n)
    algorithm, now = Algorithm("decay", version="1", features=graph), toy.START_MS + max(times) + wait
    asked = live.request(0, "ann", toy.START_MS)
    events = [live.click(asked, "i1", id=n, timestamp=toy.START_MS + at) for n, at in enumerate(times)]
    decayed = sum(0.5 ** ((now - event["timestamp"]) / 60_000) for event in events)
    windowed = sum(event["timestamp"] // 2000 > now // 2000 - 60 for event in events)
    found = trained_on([asked | {"outcomes": events}, live.request(1, "ann", now)], algorithm)[1]["shared"]
    assert list(found.values()) == pytest.approx([decayed, decayed, windowed, windowed])
    counters = stock.counted(RedisStore(redis_server.url, uuid.uuid4().hex), algorithm.counter_tables, events)
    rows = counters.read({table: [("ann", now)] for table in algorithm.counter_tables})
    assert [row[0][0] for row in rows] == pytest.approx([decayed, windowed])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"timestamp": 1_700_000_000}, "looks like seconds"),
        ({"timestamp": "2099-01-01T00:00:00Z"}, "in the future"),
        ({"event": " "}, r"at `\$.event"),
        ({"value": 1e308}, r"at `\$.value"),
        ({"timestamp": "0001-01-01T00:00:00Z"}, "out of range"),
        ({"keys": {"user": [1]}}, r"at `\$.keys"),
    ],
)
def test_bad_feedback_is_named(fields, message):
    with pytest.raises(InvalidMessage, match=message):
        feedback(**{"request": 1, "action": "a", "event": "click"} | fields)


def test_values_are_logged_whatever_the_audit_rate_and_goldens_notice_another_window(tmp_path):
    package = train(ALGORITHM, toy.write_data(tmp_path, live.examples()), tmp_path / "p.zip")
    record = (
        msgspec.json.encode(live.request(1, "ann") | {"counters": {LATEST.id: {"keys": ["ann"], "rows": [["i1"]]}}}),
        1,
    )
    with pytest.raises(RankstreamError, match="reads the counter 'activity'; give it"):
        Ranker(ALGORITHM, package)
    ranker = Ranker(ALGORITHM, package, data=tmp_path)
    (answer,) = pipeline.answers(ranker.context, record[0], arrival_ms=record[1], audit_rate=0)
    audit = msgspec.json.decode(*answer.audits)
    assert (audit["features"], audit["counters"][LATEST.id]) == ({}, {"keys": ["ann"], "rows": [[]]})
    (tmp_path / "other.py").write_text(live.SOURCE.read_text().replace('"1h"', '"2h"'))
    with pytest.raises(PackageError, match="for 'brand_clicks'"):
        Ranker(tmp_path / "other.py", package)


def decaying():
    graph = FeatureGraph(shared=live_algorithm.Visit, action=Action)
    columns = {"shown": Count(from_responses=True), "clicks": Count("click")}
    table = graph.counter("decayed", key={"who": graph.shared.user}, half_life="1h", **columns)
    graph.numerical("clicks", table[graph.shared.user].clicks)
    return Algorithm("decay", version="1", features=graph)


def test_a_rebuild_adds_a_decayed_backfill_to_the_events_that_came_after_it(redis_store, tmp_path):
    (table,), now = (algorithm := decaying()).counter_tables, unix_ms()
    asked = [live.request(n, "ann", now - 3_600_000 * (5 - n)) for n in range(4)]
    clicks = [live.click(request, "i1", timestamp=request["timestamp"] + 1, keys={"who": "ann"}) for request in asked]
    logged = [request | {"outcomes": [click]} for request, click in zip(asked[:3], clicks, strict=False)]
    package = train(algorithm, toy.write_data(tmp_path, logged * 4), tmp_path / "p.zip", allow_leaks=True)
    counting = DirectCounting([view := CounterView(redis_store, table)], Counter())
    for click in clicks[2:]:  # The topic still has the last click of the log.
        counting.add(msgspec.msgpack.encode(click))
    rows = read_backfill(package.read(backfill_member(table.id)), table)
    backfill(view, dict(enumerate(view.progress())), rows, now, {})
    view.vouch(Progress(), 60)
    (((_, count),),) = RedisCounters(redis_store).read({table: [("ann", now)]})
    assert count == pytest.approx(4 * (2**-5 + 2**-4 + 2**-3) + 2**-2, rel=1e-4)
    assert key_names([view], "user") == {"user", "who"}


def test_an_event_follows_its_request_and_a_request_from_the_future_is_not_counted():
    joiner, now = EventJoiner(decaying().counter_tables, {}, Counter()), toy.START_MS
    records = [
        Served(1, now, ["a"], {"who": "ann"}),
        feedback(request=1, action="a", event="click", timestamp=now - 2_000),
        Served(2, now + 10**10, ["a"], {"who": "ann"}),
    ]
    found = [joiner.increments(offset, now, msgspec.msgpack.encode(record)) for offset, record in enumerate(records)]
    assert [[increment.time_ms for _, increment in some] for some in found] == [[now + 1], [now + 1], []]


def test_a_write_that_partly_failed_is_not_counted_twice(redis_store):
    counting = DirectCounting([view := CounterView(redis_store, ACTIVITY)], Counter())
    actions = [f"i{number}" for number in range(20)]
    first, second = (view.keys[shard_of(field_of(action))] for action in actions[:2])
    assert first != second
    # The events pile up behind the first broken shard, and their one write then fails in the second.
    repairs = {0: [("SET", first, "no hash"), ("SET", second, "no hash")], 30: [("DEL", first)], 59: [("DEL", second)]}
    for number in range(60):
        redis_store.run(repairs.get(number, []))
        with suppress(RankstreamError):
            counting.add(msgspec.msgpack.encode(feedback(request=number, action=actions[number % 20], event="click")))
    view.vouch(Progress(), 60)
    assert RedisCounters(redis_store).read({ACTIVITY: [(action, toy.START_MS) for action in actions]}) == [
        [[0, 3]] * 20
    ]


def test_a_worker_that_still_reads_the_former_topic_changes_nothing(redis_store):
    view, click = CounterView(redis_store, ACTIVITY), Increment(field_of("i1"), "", 0, toy.START_MS, "click", "i1")
    shard = shard_of(click.field)
    for origin in ("old", "new") * 3:
        view.write(origin, 0, {shard: range(1)}, {shard: [click] * (origin == "new")})
    view.vouch(Progress(), 60)
    assert RedisCounters(redis_store).read({ACTIVITY: [("i1", toy.START_MS)]}) == [[[0, 1]]]
