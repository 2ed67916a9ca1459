"""A value is the same whatever batches came before it, and whatever container a function returns."""

import copy
import math
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.typing import NDArray

from rankstream import FeatureError
from rankstream.features.columns.values import freeze
from tests.features.harness import Engine, new_graph, request

TABLES = {
    "items": {"a": {"brand": "x", "price": 1.0}, "b": {"brand": "y", "price": 9.0}, "c": {"brand": None, "price": None}}
}


def band(prices):
    return np.array(
        [np.nan if np.isnan(price) else "dear" if price > 5 else "cheap" for price in prices],
        object if np.isfinite(prices).any() else float,
    )


def annotated(prices) -> NDArray[np.object_]:
    return band(prices)


def vector(prices):
    return np.array([[price, 1] for price in prices]) if np.isfinite(prices).any() else np.full(len(prices), np.nan)


def engine():
    graph = new_graph()
    price = graph.table("items", brand=str, price=float)[graph.action.id].price
    graph.categorical(price, vectorized=True)(band)
    texts = graph.value(price, vectorized=True)(annotated)
    graph.categorical(texts, vectorized=True, name="kind")(lambda values: values.dtype.kind)
    graph.embedding(price, vectorized=True, size=2)(vector)
    graph.categorical(price, per_request=True, name="has_dear")(lambda p: p > 5 if np.isfinite(p).all() else p * np.nan)
    return Engine(graph, tables=TABLES)


requests = st.lists(st.sampled_from(["a", "b", "c", "unknown"]), unique=True).map(lambda ids: request(*ids))


@given(st.lists(st.lists(requests, min_size=1, max_size=3), max_size=3))
def test_no_earlier_batch_and_no_batch_mate_decides_a_type(batches):
    used = engine()
    for batch in ([request("unknown")], *batches, [request("a", "b")]):
        assert used.each(*batch) == [engine().one(alone) for alone in batch]
    assert used.one(request("a", "b", "c"))["band"] == ["cheap", "dear", None]


def counting(use, container):
    graph = new_graph()
    graph.numerical(graph.value(graph.shared.clicked, name="counts")(container), graph.action.id, name="x")(use)
    return Engine(graph, ["x"]).one(request("a", "z", clicked=["a", "a", "b"]))["x"]


def test_a_counter_is_a_read_only_counter():
    def use(counts, key):
        changed = counts.copy()
        changed[key] += 10
        return (
            counts[key] + 100 * counts.most_common(1)[0][1] + (changed - counts).total() * isinstance(counts, Counter)
        )

    assert counting(use, lambda clicked: Counter(clicked)) == [212, 210]


@pytest.mark.parametrize(
    "change", ["counts[key] += 1", "counts.update([key])", "counts += Counter(key)", "counts.clear()"]
)
def test_a_counter_cannot_be_changed(change):
    with pytest.raises(FeatureError, match="read-only"):
        counting(lambda counts, key: exec(change), lambda clicked: Counter(clicked))


def test_a_defaultdict_keeps_its_default_and_does_not_grow():
    assert counting(lambda counts, key: counts[key] + len(counts), lambda _: defaultdict(lambda: 10, a=2)) == [3, 11]


def test_a_counter_can_be_copied_deeply():
    assert copy.deepcopy(freeze(Counter("aab"))) == Counter("aab")


@pytest.mark.parametrize("mate", [1.0, None])
def test_a_truth_value_is_the_same_whatever_its_batch_makes_of_the_array(mate):
    graph = new_graph()
    cheap = graph.value(graph.action.relevance, name="cheap", vectorized=True)(
        lambda values: [None if math.isnan(value) else value < 5 for value in values.tolist()]
    )
    graph.categorical("label", cheap)
    assert Engine(graph).one(request({"id": 1, "relevance": 1}, {"id": 2, "relevance": mate}))["label"][0] == "1"
