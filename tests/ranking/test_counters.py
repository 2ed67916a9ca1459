"""Counters in Redis, and rebuilt from a log, against a count by hand."""

import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Struct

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
from rankstream.features.counting import MissingKey, Occurrence, keys_of
from rankstream.features.errors import Unavailable
from rankstream.models.packages.manifest import backfill_member
from rankstream.offline.data.log import Log
from rankstream.offline.debugging.audits import audits_as_trained
from rankstream.offline.materialize.materializer import Materializer
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.event_join import EventJoin
from rankstream.ranking.counters.rows import Forgotten, field_of, read_backfill, user_hash
from rankstream.ranking.formats.feedback import read_feedback
from rankstream.ranking.messages.feedback import Served, join_windows
from rankstream.stream.live.backfills import merge_rows
from rankstream.stream.live.counter_batch import CounterBatch
from rankstream.stream.live.counter_reader import RedisCounters
from rankstream.stream.live.counter_upkeep import sweep
from rankstream.stream.live.counter_view import CounterProgress, CounterShards, counter_view, delete_user
from rankstream.stream.live.field_cache import FieldCache
from rankstream.stream.live.join_store import temporary_database
from rankstream.stream.live.views import SHARDS, Conflict, Shards, shard_of
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.tools.forgetting import key_names
from tests.support import live, live_algorithm, pipeline, stock, toy
from tests.support.stock import read_counts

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
            assert read_counts(counters, wanted) == [[[0, count]], [[brand]], [own[-3:]]]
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
    assert not any(b"ann" in dump for dump in store.run([("DUMP", key) for key in keys]))

    views = [counter_view(store, table) for table in ALGORITHM.counter_tables]
    assert sum(delete_user(view, user_hash("user", "bo*")) for view in views) == 2
    wanted = {TASTE: [(("ann", "b1"), now), (("bo*", "b1"), now)], LATEST: [("bo*", now)], ACTIVITY: [("i1", now)]}
    assert read_counts(counters, wanted) == [[[2], [0]], [[]], [[0, 4]]]
    stock.counted(store, [ACTIVITY], [{"request": 2, "action": "i1", "event": "Click", "timestamp": now + 86_400_000}])
    assert read_counts(counters, {ACTIVITY: [("i1", now)]}) == [[[0, 0]]]
    list(sweep(stock.current_counter(store, ACTIVITY), forgotten_offset=1))
    assert (len(rows_in(views[0])), len(rows_in(views[1]))) == (0, 1)


def rows_in(view):
    return [value for shard in range(SHARDS) for _, value in view.rows(shard)]


def add(counter, occurrences):
    batch = CounterBatch(counter, join_windows([]), 1, {})
    for occurrence in occurrences:
        batch.add(occurrence, 0, 0)
    counter.add(batch.rows(), lambda shard, progress: progress)


def test_memory_and_the_size_of_a_command_do_not_grow_with_the_events_or_the_keys(redis_store):
    counter, now = stock.current_counter(redis_store, ACTIVITY), toy.START_MS
    for start in range(0, 300_000, 10_000):
        add(counter, (Occurrence("click", ["i1"], now + at, now) for at in range(start, start + 10_000, 5)))
    view = counter.counter.view
    assert 500 < max(map(len, rows_in(view))) < 2_000
    read = view.read_of(list(map(field_of, map(str, range(20_000)))))
    assert max(map(len, read.commands)) < 600


def test_the_cache_of_fields_gives_each_key_its_own_and_stays_small():
    cache = FieldCache()
    for number in range(200):
        keys = [f"i{number}", "often", "", f"{number}" * 30_000, f"i{number // 2}\0"]
        fields, shards = cache.find(keys)
        assert fields.tolist() == list(map(field_of, keys))
        assert shards.tolist() == [shard_of(field_of(key)) for key in keys]
        assert cache.nbytes <= 8 * 2**20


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
    rows = read_counts(counters, {table: [("ann", now)] for table in algorithm.counter_tables})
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
    (answer,) = pipeline.answers(ranker.bound, record[0], arrival_ms=record[1], audit_rate=0)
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
    stock.counted(redis_store, [table], clicks[2:])  # The topic still has the last click of the log.
    rows = read_backfill(package.read(backfill_member(table.id)), table)
    list(merge_rows(rows, stock.current_counter(redis_store, table)))
    (((_, count),),) = read_counts(RedisCounters(redis_store), {table: [("ann", now)]})
    assert count == pytest.approx(4 * (2**-5 + 2**-4 + 2**-3) + 2**-2, rel=1e-4)
    assert key_names([counter_view(redis_store, table).declaration], "user") == {"user", "who"}


def test_an_event_follows_its_request_and_a_request_from_the_future_is_not_counted():
    joiner, now = EventJoin(temporary_database(), join_windows([]), Forgotten()), toy.START_MS
    records = [
        Served(1, now, ["a"], {"who": "ann"}),
        feedback(request=1, action="a", event="click", timestamp=now - 2_000),
        Served(2, now + 10**10, ["a"], {"who": "ann"}),
    ]
    found = [joiner.add(0, offset, now, record) for offset, record in enumerate(records)]
    assert [[occurrence.time_ms for occurrence in some] for some in found] == [[now + 1], [now + 1], []]


def test_a_write_that_partly_failed_is_not_counted_twice(redis_store):
    counting, view = stock.direct_counting(redis_store, [ACTIVITY]), counter_view(redis_store, ACTIVITY)
    actions = [f"i{number}" for number in range(20)]
    first, second = (view.keys[shard_of(field_of(action))] for action in actions[:2])
    assert first != second
    run, failures = redis_store.run, []

    def run_but_fail_in_one_shard(commands):
        """Redis makes the other writes, and the writer does not learn which."""
        if 10 <= number < 59 and any(command[0] == "EVAL" and command[3] in (first, second) for command in commands):
            failures.append(run([command for command in commands if command[3] != (first, second)[number >= 30]]))
            raise Unavailable("no answer")
        return run(commands)

    redis_store.run = run_but_fail_in_one_shard
    for number in range(60):
        with suppress(RankstreamError):
            counting.add(feedback(request=number, action=actions[number % 20], event="click"))
    assert any(map(any, failures))
    assert read_counts(RedisCounters(redis_store), {ACTIVITY: [(action, toy.START_MS) for action in actions]}) == [
        [[0, 3]] * 20
    ]


def test_a_writer_that_another_has_overtaken_changes_nothing(redis_store):
    counter = stock.current_counter(redis_store, ACTIVITY)
    overtaken = CounterShards(counter.counter, Shards(counter.counter.view, CounterProgress), Forgotten())

    def write(writer):
        rows = [(field_of("i1"), ["", 0, toy.START_MS, 0, 1])]
        writer.add(rows, lambda shard, progress: msgspec.structs.replace(progress, offsets=(1,)))

    write(counter)
    with pytest.raises(Conflict):
        write(overtaken)
    assert read_counts(RedisCounters(redis_store), {ACTIVITY: [("i1", toy.START_MS)]}) == [[[0, 1]]]


def test_a_counter_takes_another_counters_key_only_if_it_is_computed_in_the_same_way():
    class Visit(Struct, frozen=True):
        region: str = ""
        brand: str = ""

    def counter(name, field):
        graph = FeatureGraph(shared=Visit, action=Action)
        return graph.counter(name, key={"part": graph.shared[field]}, window="1h", clicks=Count("click"))

    recipes = {"old part": counter("old", "brand").key_recipes["part"]}
    click = Occurrence("click", ["a"], 1, request="r", request_keys={"part": "acme"}, key_recipes=recipes)
    assert keys_of(counter("new", "brand"), click) == ["acme"]
    assert keys_of(counter("new", "region"), click) is MissingKey.UNRECORDED


def test_a_key_that_a_feature_has_computed_is_recorded_and_one_that_is_no_key_fails_no_request(tmp_path):
    class Visit(Struct, frozen=True):
        query: str = ""

    class Offer(Action, frozen=True):
        size: float = 1

    graph = FeatureGraph(shared=Visit, action=Offer)
    searches = graph.counter("searches", key=graph.shared.query, window="1h", clicks=Count("click"))
    graph.numerical("clicks", searches[graph.shared.query].clicks)
    graph.numerical("size", graph.action.size)
    graph.counter("sizes", key=graph.action.size, window="1h", clicks=Count("click"))
    algorithm = Algorithm("keys", version="1", features=graph)

    def request(query, *sizes):
        actions = [{"id": f"i{number}", "size": size} for number, size in enumerate(sizes)]
        return {"id": 1, "timestamp": toy.START_MS, "shared": {"query": query}, "actions": actions}

    example = request("hat", 1, 2) | {"outcomes": [{"action": "i1", "event": "click"}]}
    examples = [example | {"id": number, "timestamp": toy.START_MS + number} for number in range(20)]
    package = train(algorithm, toy.write_data(tmp_path, examples), tmp_path / "p.zip", allow_leaks=True)
    ranker = Ranker(algorithm, package, data=tmp_path)
    requests = [request("hat", 2), request("cap", 1.5), request("x" * 60_000, *[2] * 1_000) | {"top_k": 1}]
    answers = pipeline.answers(ranker.bound, *requests[:2]) + pipeline.answers(ranker.bound, requests[2])
    assert [answer.problem for answer in answers] == [None] * 3
    keys = [Served.from_record(answer.served[1]).keys for answer in answers]
    assert keys == [{"query": "hat", "size": ["2"]}, {}, {"query": None, "size": ["2"]}]


def test_training_names_a_key_whose_value_is_no_key(tmp_path):
    class Offer(Action, frozen=True):
        size: float = 1

    graph = FeatureGraph(action=Offer)
    sizes = graph.counter("sizes", key=graph.action.size, window="1h", clicks=Count("click"))
    graph.numerical("clicks", sizes[graph.action.size].clicks)
    data = toy.write_data(tmp_path, [{"id": 1, "timestamp": toy.START_MS, "actions": [{"id": "a", "size": 1.5}]}])
    with pytest.raises(RankstreamError, match=r"the key 'size' of 'sizes' failed: got 1\.5"):
        train(Algorithm("keys", version="1", features=graph), data, tmp_path / "p.zip")
