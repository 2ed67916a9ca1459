"""Batched, single and naive row-by-row evaluation agree, whatever the cache holds."""

import tracemalloc
from contextlib import nullcontext
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstream import FeatureError
from rankstream import features as f
from rankstream.features.errors import isolating
from rankstream.features.runtime import evaluator
from tests.features.harness import Engine, new_graph, request

keys = st.sampled_from("abcdefgh")
words = st.sampled_from(["x", "y", "z", ""])
numbers = st.none() | st.integers(-3, 9).map(float)
rows = st.fixed_dictionaries(
    {"brand": st.none() | words, "price": numbers, "tags": st.none() | st.lists(words, max_size=3)}
)
actions = st.fixed_dictionaries({"id": keys, "brand": st.none() | words, "relevance": numbers})
requests = st.builds(
    lambda listed, clicked, budget: request(*listed, clicked=clicked, budget=budget),
    st.lists(actions, max_size=5, unique_by=lambda action: action["id"]),
    st.lists(st.none() | keys, max_size=6),
    numbers,
)


def build_graph():
    graph = new_graph()
    items = graph.table("items", brand=str, price=float, tags=tuple[str, ...])
    item, history = items[graph.action.id], items[graph.shared.clicked]
    graph.categorical("brand", item.brand)
    graph.text("tags", item.tags)
    graph.numerical("brand_count", f.match_count(item.brand, history.brand))
    graph.numerical("own_brand_share", f.match_share(graph.action.brand, history.brand))
    graph.numerical("tag_share", f.match_share(item.tags, history.tags))
    graph.numerical("brand_in_tags", f.match_count(graph.action.brand, item.tags))
    graph.numerical("price_ratio", f.ratio(item.price, f.mean(history.price)))
    graph.numerical("dearest", f.maximum(history.price))
    graph.numerical("rank", f.rank_in_request(graph.action.relevance))
    graph.numerical(item.price, item.tags, name="row_value")(lambda price, tags: (price or 0) + len(tags or ()))
    graph.numerical(item.price, graph.shared.budget, name="gap", vectorized=True)(lambda price, budget: price - budget)
    graph.categorical(graph.action.brand, graph.shared.budget, name="pair", memoize=True)(lambda a, b: f"{a}/{b}")
    return graph


def naive(table, asked):
    def present(values):
        return [value for value in values if value is not None]

    def count(probes, gallery):
        return sum(map(gallery.count, set(probes))) if gallery and probes is not None else None

    def divide(left, right):
        return left / right if left is not None and right else None

    def single(value):
        return None if value is None else [value]

    history, budget = present(map(table.get, asked["shared"]["clicked"])), asked["shared"]["budget"]
    brands, prices = (present(row[name] for row in history) for name in ("brand", "price"))
    tags = [tag for row in history for tag in row["tags"] or ()]
    relevances = present(action["relevance"] for action in asked["actions"])
    for action in asked["actions"]:
        item, relevance = table.get(action["id"], dict.fromkeys(("brand", "price", "tags"))), action["relevance"]
        yield {
            "brand": item["brand"],
            "tags": None if item["tags"] is None else tuple(item["tags"]),
            "brand_count": count(single(item["brand"]), brands),
            "own_brand_share": divide(count(single(action["brand"]), brands), len(brands)),
            "tag_share": divide(count(item["tags"], tags), len(tags)),
            "brand_in_tags": count(single(action["brand"]), item["tags"]),
            "price_ratio": divide(item["price"], divide(sum(prices), len(prices))),
            "dearest": max(prices, default=None),
            "rank": None if relevance is None else 1 + sum(other > relevance for other in relevances),
            "row_value": (item["price"] or 0) + len(item["tags"] or ()),
            "gap": None if None in (item["price"], budget) else item["price"] - budget,
            "pair": f"{action['brand']}/{budget}",
        }


@pytest.mark.parametrize("cache_mb", [64, 0.002])
@given(table=st.dictionaries(keys, rows), batch=st.lists(requests, min_size=1, max_size=5))
def test_batch_single_and_naive_agree(table, batch, cache_mb):
    engine = Engine(build_graph(), tables={"items": table}, cache_mb=cache_mb)
    expected = [{name: [row[name] for row in naive(table, one)] for name in engine.plan.outputs} for one in batch]
    assert engine.each(*batch) == expected
    assert list(map(engine.one, batch)) == expected
    assert engine.each(*batch[::-1]) == expected[::-1]


@given(st.lists(st.lists(st.integers(0, 3000).map(str), max_size=4), min_size=1, max_size=200))
def test_match_counts_over_a_sparse_vocabulary(histories):
    graph = new_graph()
    items = graph.table("items", name=str)
    graph.numerical("x", f.match_count(items[graph.action.id].name, items[graph.shared.clicked].name))
    engine = Engine(graph, tables={"items": {str(key): {"name": f"n{key}"} for key in range(3001)}})
    engine.one(request(*range(3001)))
    batch = [request(*dict.fromkeys([*history, "0"]), clicked=history) for history in histories]
    expected = [
        [history.count(key) if history else None for key in dict.fromkeys([*history, "0"])] for history in histories
    ]
    assert [result["x"] for result in engine.each(*batch)] == expected


@given(st.lists(st.integers(0, 4)))
def test_isolating_fails_only_the_guilty(items):
    results = isolating(lambda some: [12 // item for item in some], items)
    assert [None if isinstance(r, ZeroDivisionError) else r for r in results] == [12 // i if i else None for i in items]


@given(st.dictionaries(keys, rows), st.lists(requests, min_size=1, max_size=3), st.sampled_from([64, 0.001]))
def test_fused_matches_agree_with_counting_across_levels_and_cache_trims(table, batch, cache_mb):
    graph = new_graph()
    items = graph.table("items", brand=str, price=float)
    later = graph.value(items[graph.action.id].price, graph.action.id, name="later")(lambda price, key: key)
    history = items[graph.shared.clicked].brand
    for name, key in (("first", graph.action.id), ("second", later)):
        graph.numerical((name, "count"), f.match_count(items[key].brand, history))
        graph.numerical((name, "share"), f.match_share(items[key].brand, history))
    for asked, found in zip(batch, Engine(graph, tables={"items": table}, cache_mb=cache_mb).each(*batch), strict=True):
        brands = [brand for key in asked["shared"]["clicked"] if (brand := table.get(key, {}).get("brand")) is not None]
        probes = [table.get(action["id"], {}).get("brand") for action in asked["actions"]]
        counts = [brands.count(probe) if brands and probe is not None else None for probe in probes]
        assert found["first_count"] == found["second_count"] == counts
        assert found["first_share"] == found["second_share"] == [n and n / len(brands) for n in counts]


lists = st.none() | st.lists(words, max_size=4)


@given(st.lists(st.tuples(lists, st.lists(lists, max_size=3)), min_size=1, max_size=3))
def test_a_shared_list_as_the_probe(cases):
    graph = new_graph()
    graph.numerical("count", f.match_count(graph.shared.clicked, graph.action.tags))
    batch = [request(*({"id": n, "tags": tags} for n, tags in enumerate(own)), clicked=probe) for probe, own in cases]
    for (probe, own), found in zip(cases, Engine(graph).each(*batch), strict=True):
        assert found["count"] == [sum(tag in (probe or ()) for tag in tags) if tags else None for tags in own]


def test_a_long_shared_list_or_key_is_not_copied_for_each_action():
    graph = new_graph()
    graph.numerical("count", f.match_count(graph.shared.clicked, graph.action.tags))
    graph.numerical(
        "price", graph.table("pairs", key=("a", "b"), price=float)[graph.shared.query, graph.action.id].price
    )
    engine, actions = Engine(graph, tables={"pairs": {}}), [{"id": n, "tags": ["1"]} for n in range(2_000)]
    tracemalloc.start()
    try:
        assert engine.one(request(*actions, clicked=list(map(str, range(5_000)))))["count"] == [1] * 2_000
        assert tracemalloc.get_traced_memory()[1] < 8 * 2_000 * 5_000 / 10
    finally:
        tracemalloc.stop()
    with pytest.raises(FeatureError, match="at most 4096 characters"):
        engine.one(request(*actions, query="x" * 5_000))


@pytest.mark.parametrize(("actions", "is_refused"), [(500, False), (600, True)])
def test_a_long_shared_value_for_each_of_many_actions_is_refused(actions, is_refused):
    graph = new_graph()
    graph.numerical(graph.shared, graph.action.id, name="x")(lambda shared, key: len(shared.query))
    with pytest.raises(FeatureError, match="the limit on their product") if is_refused else nullcontext():
        assert Engine(graph).one(request(*range(actions), query="x" * 96_000))["x"] == [96_000] * actions


def fusable_graph():
    """Several reads, aggregates, matches and sums of one shape, which is what fusion joins."""
    graph = build_graph()
    items = graph.tables["items"]
    item, history = items[graph.action.id], items[graph.shared.clicked]
    for aggregate in (f.minimum, f.mean, f.total, f.length):
        graph.numerical(aggregate.__name__, aggregate(history.price))
    graph.numerical("brand_share", f.match_share(item.brand, history.brand))
    graph.numerical("seen", f.match_count(graph.action.id, graph.shared.clicked))
    graph.numerical("sum", item.price * 2 + graph.action.relevance - graph.shared.budget)
    graph.numerical(item.price, graph["mean"], name="gap_to_mean", vectorized=True)(gap)
    graph.numerical(graph["minimum"], graph.action.relevance, name="gap_to_least", vectorized=True)(gap)
    graph.numerical(graph["gap_to_mean"], graph["gap_to_least"], name="gap_of_gaps", vectorized=True)(gap)
    graph.numerical(graph["total"], graph["length"], name="shared_gap", vectorized=True)(gap)
    tagged = graph.value(item.brand, name="brands")(lambda brand: (brand, "a"))
    graph.numerical("is_a", f.match_count("a", tagged))
    graph.numerical("is_b", f.match_share("b", tagged))
    return graph


def gap(left, right):
    return left - right


def test_features_that_share_a_function_share_a_call_and_an_error_names_the_one_at_fault():
    sizes = []

    def checked(values, limits):
        sizes.append(len(values))
        if (values > limits).any():
            raise ValueError("too high")
        return values

    graph = new_graph()
    graph.numerical(graph.action.relevance, graph.shared.budget, name="low", vectorized=True)(checked)
    graph.numerical(graph.action.relevance * 10, graph.shared.budget, name="high", vectorized=True)(checked)
    engine, actions = Engine(graph), [{"id": "a", "relevance": 1}, {"id": "b", "relevance": 2}]
    assert engine.one(request(*actions, budget=50)) == {"low": [1, 2], "high": [10, 20]}
    assert sizes == [4]
    with pytest.raises(FeatureError, match="feature 'high' failed on request 'r': high raised ValueError: too high"):
        engine.one(request(*actions, budget=5))


@given(table=st.dictionaries(keys, rows), batch=st.lists(requests, min_size=1, max_size=5))
def test_a_fused_plan_gives_what_the_unfused_one_does(table, batch):
    fused = Engine(fusable_graph(), tables={"items": table})
    with mock.patch.object(evaluator, "fuse", lambda plan: plan):
        unfused = Engine(fusable_graph(), tables={"items": table})
    assert [step.op for step in fused._evaluator.steps] != [step.op for step in unfused._evaluator.steps]
    assert fused.each(*batch) == unfused.each(*batch)
