"""What every source of counters must do, given the same clicks."""

import pytest

from rankstream.offline.data.log import Log
from rankstream.offline.materialize.materializer import Materializer
from rankstream.ranking.algorithms.loader import load_algorithm
from tests.support import live, stock, toy

ALGORITHM = load_algorithm(live.SOURCE)
ACTIVITY, TASTE, LATEST = ALGORITHM.counter_tables
NOW = toy.START_MS
CLICKS = [("i1", NOW + 10), ("i6", NOW + 20), ("i2", NOW + 30), ("i10", NOW + 40)]


@pytest.fixture(params=[pytest.param("redis", marks=pytest.mark.server), "log"])
def store(request, tmp_path):
    asked = live.request(1, "ann", NOW)
    events = [live.click(asked, action, timestamp=time_ms) for action, time_ms in CLICKS]
    if request.param == "redis":
        return stock.counted(request.getfixturevalue("redis_store"), ALGORITHM.counter_tables, events)
    log = Log(toy.write_data(tmp_path, [asked | {"attempt": "collected", "outcomes": events}]))
    return Materializer(ALGORITHM, log, tmp_path).evaluator().live_sources[ACTIVITY.name]


def rows(store, wanted):
    return [list(map(list, of_table)) for of_table in stock.read_counts(store, wanted)]


def test_a_window_ends_at_the_time_that_is_asked_for_and_leaves_out_the_bucket_of_its_start(store):
    times = [NOW - 1, NOW + 10, NOW + 59_999, NOW + 60_000]
    assert rows(store, {ACTIVITY: [("i1", time_ms) for time_ms in times]}) == [[[0, 0], [0, 1], [0, 1], [0, 0]]]


def test_an_unknown_key_has_zeros_or_an_empty_list(store):
    assert rows(store, {ACTIVITY: [("x", NOW + 50)], LATEST: [("bo", NOW + 50)]}) == [[[0, 0]], [[]]]


def test_composite_keys_and_the_latest_actions_come_in_the_order_asked(store):
    wanted = {LATEST: [("ann", NOW + 50), ("ann", NOW + 20)], TASTE: [(("ann", "b1"), NOW + 50)]}
    assert rows(store, wanted) == [[["i6", "i2", "i10"], ["i1", "i6"]], [[2]]]
