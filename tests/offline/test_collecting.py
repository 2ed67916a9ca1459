import time
from collections import Counter

import msgspec
import pandas
import pytest

from rankstream import RankstreamError
from rankstream.offline.data.log import Log
from rankstream.offline.data.logged import ExampleReader
from rankstream.offline.learning import collector
from rankstream.offline.learning.collect_state import CollectState
from rankstream.offline.learning.erasure import forget
from rankstream.ranking.messages.arrivals import Arrival, ReadPosition
from rankstream.ranking.messages.feedback import Windows

MINUTE = 60_000
NOW = int(time.time() * 1000)


class Topics:
    """Times are in minutes before now."""

    def __init__(self):
        self.arrivals = []

    def put(self, kind, ago, value):
        value = value if isinstance(value, bytes | None) else msgspec.msgpack.encode(value)
        self.arrivals.append(
            Arrival(kind, kind, 0, sum(one.kind == kind for one in self.arrivals), NOW - ago * MINUTE, value)
        )

    def ask(self, number, ago, user="ann", **response):
        self.put(
            "requests",
            ago,
            {"id": number, "shared": {"user": user}, "actions": [{"id": name} for name in "abc"], "outcomes": 1},
        )
        self.answer(number, ago, **response)

    def answer(self, number, ago, order="ba", attempt="first", status="ok", algorithm="toy"):
        common = {"id": number, "attempt": attempt, "algorithm": algorithm, "version": "1", "parameters": None}
        self.put(
            "responses", ago, common | {"status": status, "ranking": [{"id": name, "score": None} for name in order]}
        )
        for part, names in enumerate(("a", "bc")):
            audit = {
                "timestamp": 0,
                "actions": list(names),
                "shared": {},
                "features": {"f": list(names)},
                "scores": [0] * len(names),
            }
            self.put("audits", ago, common | audit | {"part": part, "parts": 2})

    def tell(self, number, ago, action="a", event="click", **fields):
        self.put("feedback", ago, {"request": number, "action": action, "event": event} | fields)

    def read(self, positions):
        return [
            one for one in self.arrivals if one.offset >= positions.get((one.topic, 0), ReadPosition(0)).next_offset
        ]

    def collect(self, folder, windows=None, **options):
        return collector.collect(folder, self.read, Windows(30 * MINUTE, windows or {}), **options)


def collected(folder):
    return {entry.id: msgspec.json.decode(entry.record) for entry in Log(folder).entries()}


def test_each_kind_of_stray_feedback_is_counted_by_reason_and_early_feedback_joins(tmp_path):
    topics = Topics()
    topics.tell(1, 101, "b", "Order", value=30)
    topics.ask(1, 100)
    for ago, action, event in ((99, "a", "click"), (98, "a", "CLICK"), (97, "c", "click"), (60, "b", "click")):
        topics.tell(1, ago, action, event)
    topics.tell(404, 90)
    for junk in (None, b"", b"\xc1", b"[]"):
        for kind in ("requests", "responses", "audits", "feedback"):
            topics.put(kind, 90, junk)
    assert topics.collect(tmp_path) == {
        "examples": 1,
        "outcomes": 2,
        "outcomes that came before their request": 1,
        "repeated feedback": 1,
        "feedback for an unknown action": 1,
        "feedback for an unknown request": 1,
        "feedback after the window": 1,
    } | {f"unreadable {kind}": 4 for kind in ("requests", "responses", "audits", "feedback")}
    (logged,) = map(ExampleReader(None), Log(tmp_path).entries())
    assert {at: [(one.event, one.value) for one in own] for at, own in logged.outcomes.items()} == {
        1: [("Order", 30)],
        0: [("click", 1)],
    }
    topics.tell(1, 0)
    assert topics.collect(tmp_path) == {"examples": 0, "feedback after the window": 1}


def test_an_open_window_waits_for_late_feedback_and_a_backlog_for_its_response(tmp_path):
    topics = Topics()
    topics.ask(1, 10)
    topics.put("requests", 100, {"id": 2, "actions": [{"id": "a"}, {"id": "b"}]})
    assert topics.collect(tmp_path) == {"examples": 0, "requests still open": 2}
    topics.tell(1, 0)
    topics.answer(2, 0, status="degraded")
    assert topics.collect(tmp_path, flush=True) == {"examples": 2, "outcomes": 1, "degraded examples": 1}
    assert [(one["status"], len(one["outcomes"])) for one in collected(tmp_path).values()] == [
        ("degraded", 0),
        ("ok", 1),
    ]


def test_the_first_response_counts_unless_feedback_names_another_and_only_what_was_seen_is_labelled(tmp_path):
    topics = Topics()
    for number in (1, 2):
        topics.ask(number, 100)
        topics.answer(number, 99, order="abc", attempt="second")
    topics.tell(2, 98, "b", "impression", attempt="second")
    topics.ask(3, 3000)
    topics.ask("load-test-1", 100)
    topics.collect(tmp_path)
    assert {one.example.id: list(one.outcomes) for one in map(ExampleReader(None), Log(tmp_path).entries())} == {
        1: [1, 0],
        2: [1],
        3: [1, 0],
    }
    assert len(list((tmp_path / "examples").glob("day=20*"))) == 2


@pytest.mark.parametrize("moment", range(1, 14))
def test_a_kill_before_any_commit_loses_and_doubles_nothing(tmp_path, monkeypatch, moment):
    topics, commit, commits = Topics(), CollectState.commit, Counter()
    for number in range(6):
        topics.ask(number, 100)
        topics.tell(number, 99)

    def killed(self):
        commits["made"] += 1
        if commits["made"] == moment:
            raise KeyboardInterrupt
        commit(self)

    monkeypatch.setattr(collector, "_MESSAGES_A_COMMIT", 7)
    monkeypatch.setattr(collector, "_BYTES_A_PART", 1)
    monkeypatch.setattr(CollectState, "commit", killed)
    with pytest.raises(KeyboardInterrupt):
        topics.collect(tmp_path)
    monkeypatch.setattr(collector, "_BYTES_A_PART", 10**6)
    topics.collect(tmp_path)
    examples = map(ExampleReader(None), Log(tmp_path).entries())
    assert sorted((one.example.id, len(one.example.outcomes)) for one in examples) == [
        (number, 1) for number in range(6)
    ]


def test_one_algorithm_can_be_collected_alone_and_a_lost_state_is_refused(tmp_path):
    topics = Topics()
    topics.ask(1, 100)
    topics.ask(2, 100, algorithm="other")
    assert topics.collect(tmp_path / "both") == {"examples": 2}
    assert topics.collect(tmp_path / "one", algorithm="other") == {"examples": 1, "requests for other algorithms": 1}
    tmp_path /= "one"
    (tmp_path / ".collect/state.db").unlink()
    with pytest.raises(RankstreamError, match="they would double"):
        topics.collect(tmp_path)


def test_a_user_is_deleted_from_examples_audits_open_requests_and_what_is_yet_to_be_collected(tmp_path):
    topics, gone = Topics(), "gone@example.com"
    for number, (ago, user) in enumerate([(100, gone), (100, "ann"), (5, gone), (5, "ann")]):
        topics.ask(number, ago, user)
    topics.collect(tmp_path)
    topics.ask(4, 1, gone)
    older = [
        {"id": 8 + n, "timestamp": NOW, "shared": {"user": user}, "actions": [{"id": "a"}]}
        for n, user in enumerate((gone, "bo"))
    ]
    pandas.DataFrame(older).to_parquet(tmp_path / "examples-old.parquet", compression=None)
    assert forget(tmp_path, "user", gone) == {"examples": 2, "audits": 1, "open requests": 1}
    assert topics.collect(tmp_path, flush=True)["requests of forgotten users"] == 1
    assert sorted(entry.id for entry in Log(tmp_path).entries()) == [1, 3, 9]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and gone.encode() in path.read_bytes()]


def test_an_event_with_a_window_of_its_own_counts_for_longer_and_its_request_is_held_meanwhile(tmp_path):
    topics, windows = Topics(), {"order": 300 * MINUTE}
    for number, ago in ((1, 400), (2, 200)):
        topics.ask(number, ago)
        topics.tell(number, ago - 10, "a", "click")
        topics.tell(number, ago - 100, "b", "click")
        topics.tell(number, ago - 150, "a", "Order")
    topics.tell(1, 50, "b", "order")
    counts = topics.collect(tmp_path, windows)
    assert (counts["feedback after the window"], counts["requests still open"]) == (2, 1)
    outcomes = collected(tmp_path)[1]["outcomes"]
    assert [(outcome["action"], outcome["event"]) for outcome in outcomes] == [("a", "click"), ("a", "Order")]


def test_what_befell_the_requests_of_other_algorithms_is_not_counted(tmp_path):
    topics = Topics()
    topics.ask(1, 100)
    topics.answer(1, 99, attempt="second")
    topics.tell(1, 98)
    topics.ask(2, 100, algorithm="other")
    assert topics.collect(tmp_path, algorithm="other") == {"examples": 1, "requests for other algorithms": 1}
