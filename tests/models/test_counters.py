"""Counters in Redis, and rebuilt from a log, against a count by hand."""

import tempfile
import uuid
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankstream import InvalidMessage, PackageError, Ranker, train
from rankstream.models.algorithms.loader import load_algorithm
from rankstream.models.stores.counters import RedisCounters
from rankstream.models.stores.redis import RedisStore
from rankstream.models.wire.feedback import read_feedback
from rankstream.offline.data.log import Log
from rankstream.offline.debugging.audits import audits_as_trained
from rankstream.offline.materialize.materializer import Materializer
from tests.support import live, pipeline, toy

ALGORITHM = load_algorithm(live.SOURCE)
ACTIVITY, TASTE, LATEST = ALGORITHM.counter_tables


def feedback(**fields):
    return read_feedback(msgspec.msgpack.encode(fields), toy.START_MS)


def trained_on(examples):
    with tempfile.TemporaryDirectory() as folder:
        materializer = Materializer(ALGORITHM, Log(toy.write_data(Path(folder), examples)), Path(folder))
        return [msgspec.json.decode(line) for line in b"".join(audits_as_trained(materializer)).splitlines()]


moments = st.sampled_from([0, 1, 59_999, 60_000, 60_001, 60_002, 120_001])
clicks = st.dictionaries(st.sampled_from(["i1", "i6", "i10", "i2"]), moments, max_size=3)


@settings(max_examples=40)
@given(st.lists(st.tuples(moments, st.sampled_from(["ann", "bo"]), clicks), min_size=1, max_size=6), st.randoms())
def test_a_window_ends_at_the_request_s_time_both_live_and_rebuilt(redis_server, visits, generator):
    requests = [live.request(number, user, toy.START_MS + at) for number, (at, user, _) in enumerate(visits)]
    events = [
        live.click(request, action, timestamp=request["timestamp"] + 1 + delay)
        for request, (_, _, own) in zip(requests, visits, strict=True)
        for action, delay in own.items()
    ]
    counters = RedisCounters(RedisStore(redis_server.url, uuid.uuid4().hex))
    counters.add(
        ALGORITHM.counter_tables, [feedback(**event) for event in generator.sample(events * 2, 2 * len(events))]
    )
    outcomes = [
        [{k: e[k] for k in ("action", "event", "timestamp")} for e in events if e["request"] == r["id"]]
        for r in requests
    ]
    rebuilt = trained_on([request | {"outcomes": own} for request, own in zip(requests, outcomes, strict=True)])
    for request, audit in zip(requests, rebuilt, strict=True):
        now, user = request["timestamp"], request["shared"]["user"]
        past = sorted((e["timestamp"], e["action"], e["keys"]["user"]) for e in events if e["timestamp"] <= now)
        count = sum(action == "i1" and at > now - 60_000 for at, action, _ in past)
        own = [action for _, action, who in past if who == user]
        brand = sum(action in ("i1", "i6") for action in own)
        wanted = {ACTIVITY: [("i1", now)], TASTE: [((user, "b1"), now)], LATEST: [(user, now)]}
        assert counters.read(wanted) == [[(0, count)], [(brand,)], [own[-3:]]]
        assert (audit["features"]["clicks"][1], audit["features"]["brand_clicks"][1]) == (count, brand)
        assert audit["counters"][LATEST.id] == {"keys": [user], "rows": [own[-3:]]}
        shown = sum(now - 60_000 <= other["timestamp"] < now for other in requests)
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
    counters, now = RedisCounters(store), toy.START_MS
    events = [
        live.click(live.request(1, user), "i1", id=f"{user}{number}") for user in ("ann", "bo*") for number in (1, 2, 2)
    ]
    counters.add(ALGORITHM.counter_tables, [feedback(**event) for event in events])
    (keys,) = store.run([("KEYS", "*")])
    assert all(ttl > 0 for ttl in store.run([("PTTL", key) for key in keys]))
    assert not any(b"ann" in key for key in keys)
    assert counters.forget("user", "bo*") == 2
    wanted = {TASTE: [(("ann", "b1"), now), (("bo*", "b1"), now)], LATEST: [("bo*", now)], ACTIVITY: [("i1", now)]}
    assert counters.read(wanted) == [[(2,), (0,)], [[]], [(0, 4)]]
    counters.add([ACTIVITY], [feedback(request=2, action="i1", event="Click", timestamp=now + 86_400_000)])
    assert counters.read({ACTIVITY: [("i1", now)]}) == [[(0, 0)]]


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
    (answer,) = pipeline.answers(Ranker(ALGORITHM, package).context, record[0], arrival_ms=record[1], audit_rate=0)
    audit = msgspec.json.decode(*answer.audits)
    assert (audit["features"], audit["counters"][LATEST.id]) == ({}, {"keys": ["ann"], "rows": [[]]})
    (tmp_path / "other.py").write_text(live.SOURCE.read_text().replace('"1h"', '"2h"'))
    with pytest.raises(PackageError, match="for 'brand_clicks'"):
        Ranker(tmp_path / "other.py", package)
