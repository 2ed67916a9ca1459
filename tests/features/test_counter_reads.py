"""One batch's reads of a counter, from a source whose counts rise with each read."""

import weakref
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Struct

from rankstream import Action, Count, FeatureGraph
from rankstream.features.columns.actions import Actions
from rankstream.features.compiler.planner import compile_plan
from rankstream.features.errors import Unavailable
from rankstream.features.graph.counters import Reading
from rankstream.features.runtime.counters import Counters
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.features.runtime.sources import StoreAccess, TableReader
from rankstream.features.runtime.stats import BatchStats

LOGGED = 99


class Visit(Struct, frozen=True):
    liked: tuple[str, ...] = ()


class Item(Action, frozen=True):
    brand: str | None = None


graph = FeatureGraph(shared=Visit, action=Item)
clicks = graph.counter("clicks", window="1h", count=Count("click"))
graph.numerical("of_brand", clicks[graph.action.brand]["count"])
graph.numerical("of_id", clicks[graph.action.id]["count"])
graph.value("of_liked", clicks[graph.shared.liked]["count"])
FIRST, SECOND = (Evaluator(compile_plan(graph, names)) for names in (["of_brand"], ["of_id", "of_liked"]))


class Rising(Counters):
    """A count has the number of the read, the time and the key's letter."""

    reads, is_away = 0, False

    def read(self, wanted, deadline=None):
        if self.is_away:
            raise Unavailable("away")
        self.reads += 1
        (keys_at,) = wanted.values()
        assert len(set(keys_at.keys)) == len(keys_at.keys)
        pairs = zip(keys_at.each_key(), keys_at.times_ms.tolist(), strict=True)
        return [[[count_of(key, time_ms, self.reads)] for key, time_ms in pairs]]


def count_of(key, time_ms, read):
    return read * 100_000 + time_ms * 1_000 + ord(key)


def request_of(number, brands, liked, logged):
    items = [Item(id=letter, brand=brand) for letter, brand in zip("abcde", brands, strict=False)]
    reading = Reading(list(logged), [[LOGGED]] * len(logged))
    fields = {"shared": Visit(tuple(liked)), "actions": Actions.of(items), "counters": {clicks.id: reading}}
    return SimpleNamespace(id=number, timestamp=number, slots=None, **fields)


letters = st.sampled_from("abcxyz")
visits = st.tuples(
    st.lists(letters | st.none(), max_size=5), st.lists(letters, max_size=4), st.sets(letters, max_size=2)
)


@given(st.lists(visits, min_size=1, max_size=4))
def test_a_request_has_one_row_for_each_key_which_is_the_logged_one_or_else_the_first_that_it_read(drawn):
    requests = [request_of(number, *visit) for number, visit in enumerate(drawn)]
    source = Rising()
    reader = TableReader({"clicks": source}, requests, StoreAccess(BatchStats()))
    expected = [{} for _ in requests]

    def counts(number, keys):
        for key in filter(None, keys):
            count = LOGGED if key in drawn[number][2] else count_of(key, number, source.reads)
            expected[number].setdefault(key, count)
        return [expected[number].get(key) for key in keys]

    first = FIRST.evaluate(requests, reader)
    of_brands = [count for number, (brands, _, _) in enumerate(drawn) for count in counts(number, brands)]
    assert first.values("of_brand") == of_brands

    second = SECOND.evaluate(requests, reader)
    of_ids = [count for request in requests for count in counts(request.id, request.actions.ids)]
    of_liked = [tuple(counts(request.id, request.shared.liked)) for request in requests]
    assert (second.values("of_id"), list(second.column("of_liked").objects())) == (of_ids, of_liked)

    for request in requests:
        reading = reader.counter_readings(request.id)[clicks.id]
        recorded = sorted(zip(reading.keys, reading.rows, strict=True))
        assert recorded == sorted((key, [count]) for key, count in expected[request.id].items())


def test_the_record_keeps_no_frame_alive():
    requests = [request_of(0, ["x"], [], ())]
    reader = TableReader({"clicks": Rising()}, requests, StoreAccess(BatchStats()))
    frame = weakref.ref(FIRST.evaluate(requests, reader).frame)
    assert reader.counts
    assert frame() is None


def test_a_read_that_fails_leaves_the_record_as_it_was():
    requests, source = [request_of(0, ["x"], [], ())], Rising()
    reader = TableReader({"clicks": source}, requests, StoreAccess(BatchStats()))
    FIRST.evaluate(requests, reader)
    source.is_away = True
    with pytest.raises(Unavailable):
        SECOND.evaluate(requests, reader)
    assert reader.counter_readings(0) == {clicks.id: Reading(["x"], [[count_of("x", 0, 1)]])}
