"""Each kernel of the features against a plain statement of what it means."""

import math
import statistics
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstream import FeatureError
from rankstream import features as f
from rankstream.features.columns.keys import combine_keys, encode_key, encode_keys, join_key, number_keys
from rankstream.features.columns.layouts import Objects
from rankstream.features.columns.sorting import descending_order
from rankstream.features.runtime.key_index import NOT_HELD, KeyIndex
from tests.features.harness import Engine, new_graph, request

texts = st.text("ab\0\1é\udcff", max_size=3)
numbers = st.none() | st.integers(-3, 9).map(float)
words = st.sampled_from(["x", "y", "z", ""])
alike_texts = st.builds(lambda size, end: "x" * size + end, st.integers(5, 17), st.text("xy", max_size=2))


@pytest.mark.parametrize("keys", [texts, st.text("ab", max_size=9), alike_texts, st.tuples(texts, texts)])
@given(data=st.data())
def test_the_key_index_is_a_dict(keys, data):
    index, held = KeyIndex(), {}
    for added in data.draw(st.lists(st.lists(keys, max_size=30, unique=True), max_size=4)):
        new = {key: len(held) + number for number, key in enumerate((key for key in added if key not in held), 1)}
        index.add(list(new), new.values())
        held |= new
        asked = data.draw(st.lists(st.none() | keys, max_size=4)) + added
        ids, absent = index.find(asked)
        assert ids.tolist() == [held.get(key, NOT_HELD) for key in asked]
        assert absent == sum(key not in held for key in asked)
    assert list(index.keys()) == list(held)


@given(st.lists(st.integers(0, 600), max_size=3), st.integers(0, 99), st.sampled_from([2, 1000]))
def test_the_order_is_a_stable_sort_with_nan_last(sizes, seed, distinct):
    choices = [*range(distinct), np.nan, np.inf, -np.inf]
    spans = [np.random.default_rng(seed).choice(choices, size).tolist() for size in sizes]
    expected = [
        position
        for span in spans
        for position in sorted(range(len(span)), key=lambda at: (1, 0) if math.isnan(span[at]) else (0, -span[at]))
    ]
    values = np.array([value for span in spans for value in span], float)
    assert descending_order(values, np.array([0, *accumulate(sizes)])).tolist() == expected


@given(st.lists(st.none() | st.lists(words, max_size=4).map(tuple), min_size=1), st.lists(st.integers(0, 99)))
def test_taking_rows_of_lists(lists, rows):
    rows = [row % len(lists) for row in rows]
    assert Objects(lists).lists().take(np.array(rows, np.intp)).objects() == [lists[row] for row in rows]


@given(st.lists(st.none() | st.lists(words, max_size=4), max_size=5))
def test_literals_are_counted_in_a_table_s_lists_and_in_a_request_s(lists):
    graph, literals = new_graph(), {"x": "x", "empty": "", "unseen": "w"}
    item = graph.table("items", tags=tuple[str, ...])[graph.action.id]
    for name, literal in literals.items():
        graph.numerical(("table", name), f.match_count(literal, item.tags))
        graph.numerical(("request", name), f.match_count(literal, graph.action.tags))
        graph.numerical(("share", name), f.match_share(literal, item.tags))
    engine = Engine(graph, tables={"items": {str(key): {"tags": tags} for key, tags in enumerate(lists)}})
    found = engine.one(request(*({"id": key, "tags": tags} for key, tags in enumerate(lists))))
    for name, literal in literals.items():
        counts = [tags.count(literal) if tags else None for tags in lists]
        assert found[f"table_{name}"] == found[f"request_{name}"] == counts
        assert found[f"share_{name}"] == [tags.count(literal) / len(tags) if tags else None for tags in lists]


@given(st.lists(st.none() | st.lists(numbers, max_size=5), min_size=1, max_size=4))
def test_aggregates_of_a_history(histories):
    plain = {f.total: sum, f.mean: statistics.fmean, f.minimum: min, f.maximum: max}
    graph = new_graph()
    prices = graph.table("items", price=float)[graph.shared.clicked].price
    copied = graph.value(prices, name="copied")(lambda given: given)
    for aggregate in plain:
        graph.numerical(("fused", aggregate.__name__), aggregate(prices))
        graph.numerical(("alone", aggregate.__name__), aggregate(copied))
    engine = Engine(graph, tables={"items": {str(float(n)): {"price": n} for n in range(-3, 10)}})
    batch = engine.batch(*(request("a", clicked=history and list(map(str, history))) for history in histories))
    for aggregate, statement in plain.items():
        present = ([price for price in history or () if price is not None] for history in histories)
        expected = [statement(some) if some or aggregate is f.total else None for some in present]
        for way in ("fused", "alone"):
            assert batch.values(f"{way}_{aggregate.__name__}") == pytest.approx(expected)


@given(st.lists(st.lists(numbers, max_size=6), min_size=1, max_size=3))
def test_values_within_a_request(lists):
    graph = new_graph()
    value = graph.action.relevance
    graph.numerical("rank", f.rank_in_request(value, descending=False))
    graph.numerical("minmax", f.normalised_in_request(value))
    graph.numerical("zscore", f.normalised_in_request(value, method="zscore"))
    requests = (request(*({"id": at, "relevance": x} for at, x in enumerate(values))) for values in lists)
    for values, found in zip(lists, Engine(graph).each(*requests), strict=True):
        present = [x for x in values if x is not None] or [0]
        scales = {
            "minmax": (min(present), max(present) - min(present)),
            "zscore": (statistics.fmean(present), statistics.pstdev(present)),
        }
        assert found["rank"] == [None if x is None else 1 + sum(other < x for other in present) for x in values]
        for name, (centre, scale) in scales.items():
            assert found[name] == pytest.approx([None if x is None else (x - centre) / (scale or 1) for x in values])


@given(st.lists(st.tuples(numbers, numbers), max_size=4))
def test_rates(pairs):
    graph = new_graph()
    graph.numerical("ratio", f.ratio(graph.action.relevance, graph.shared.budget))
    graph.numerical("rate", f.smoothed_rate(graph.action.relevance, graph.shared.budget, prior=0.5, weight=2))
    found = Engine(graph).each(*(request({"id": 1, "relevance": above}, budget=below) for above, below in pairs))
    for (above, below), values in zip(pairs, found, strict=True):
        assert values["ratio"] == [above / below if below and above is not None else None]
        assert values["rate"] == [None if below == -2 else ((above or 0) + 1) / ((below or 0) + 2)]


def test_a_row_s_result_does_not_depend_on_the_type_of_earlier_results():
    graph = new_graph()
    price = graph.table("items", price=float)[graph.action.id].price
    graph.value(price, name="x", vectorized=True)(
        lambda prices: (
            np.array([p if p < 2 else "dear" for p in prices.tolist()], object) if prices.max() > 1 else prices
        )
    )
    engine = Engine(graph, tables={"items": {"a": {"price": 1}, "b": {"price": 2}}})
    assert [engine.one(request(*ids))["x"] for ids in ("a", "ab")] == [[1], [1, "dear"]]


def test_stop_iteration_in_a_function_is_its_failure_and_not_the_end_of_the_rows():
    graph = new_graph()
    first = graph.value(graph.action.tags, name="first")(lambda tags: next(map(len, tags)))
    graph.numerical("x", first + 1)
    with pytest.raises(FeatureError, match=r"first\(\(\)\) raised StopIteration"):
        Engine(graph).one(request({"id": 1, "tags": ["a"]}, {"id": 2, "tags": []}, {"id": 3, "tags": ["b"]}))


def test_nan_is_a_missing_probe():
    graph = new_graph()
    probe = graph.value(graph.action.brand, name="probe")(lambda brand: brand or math.nan)
    graph.numerical("x", f.match_count(probe, graph.shared.clicked))
    assert Engine(graph).one(request({"id": 1, "brand": "a"}, {"id": 2}, clicked=["a"]))["x"] == [1, None]


def test_a_long_part_of_many_keys_is_not_kept_for_each():
    index, keys = KeyIndex(), [(query * 4_000, str(action)) for query in "ab" for action in range(500)]
    index.add(keys, range(1, 1_001))
    assert index.find([*keys, ("c" * 4_000, "0")])[0].tolist() == [*range(1, 1_001), NOT_HELD]
    assert index.nbytes < 1_000 * 200


@given(st.lists(st.none() | texts, max_size=30))
def test_equal_keys_share_a_number(keys):
    assert number_keys(encode_keys(keys), len(keys)).tolist() == [0 if k is None else keys.index(k) + 1 for k in keys]


@given(st.lists(st.none() | texts, min_size=1, max_size=3), st.lists(st.none() | texts, max_size=9))
def test_keys_are_combined_as_their_parts_are_joined(shared, own):
    rows = np.arange(len(own)) % len(shared)
    combined = combine_keys(encode_keys(shared), rows, encode_keys(own), np.arange(len(own)))
    assert combined == b"\0".join(map(encode_key, join_key([[shared[row] for row in rows], own])))


@given(data=st.data(), sizes=st.sampled_from([(1, 1), (2, 2), (3, 3), (1, 3)]))
def test_many_keys_are_encoded_as_each_one_is(data, sizes):
    parts = texts | st.sampled_from(["é" * 70, "a" * 128, "a" * 129])
    keys = data.draw(st.lists(st.lists(parts, min_size=sizes[0], max_size=sizes[1]).map(tuple), max_size=4))
    assert encode_keys(keys) == b"\0".join(map(encode_key, keys))


def test_the_length_of_a_history_may_be_part_of_a_key():
    graph = new_graph()
    items = graph.table("items", price=float)
    graph.numerical("usual", f.mean(items[graph.shared.clicked].price))
    graph.numerical("by_length", items[f.length(graph.shared.clicked)].price)
    found = Engine(graph, tables={"items": {"a": {"price": 3}, "2": {"price": 7}}}).one(
        request("a", clicked=["a", "b"])
    )
    assert (found["usual"], found["by_length"]) == ([3], [7])
