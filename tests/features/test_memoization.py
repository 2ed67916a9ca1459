"""Each test counts calls."""

import json

import pytest

from rankstream.features import match_count, match_share, ratio
from rankstream.features.graph import functions
from tests.features.harness import Engine, new_graph, request

ITEMS = {key: {"price": float(price), "brand": "acme"} for price, key in enumerate("abcd", 1)}


class Counted:
    def __init__(self, function=lambda *values: 1):
        self.calls, self._function = [], function

    def __call__(self, *values):
        self.calls.append(values)
        return self._function(*values)


def test_only_what_the_outputs_need_is_computed_fetched_or_parsed():
    graph, wanted, unwanted, parse = new_graph(), Counted(), Counted(), Counted()
    item = graph.table("items", price=float, brand=str)[graph.action.id]
    other = graph.table("others", price=float)[graph.action.id]
    graph.numerical(item["price"], name="wanted")(wanted)
    graph.numerical(other["price"], item["brand"], graph.blob("unread", parse), name="unwanted")(unwanted)
    engine = Engine(graph, ["wanted"], tables={"items": ITEMS})
    engine.one(request("a", "b"))
    assert (len(wanted.calls), unwanted.calls, parse.calls) == (2, [], [])
    assert engine.fetches == [{"items": {"a", "b"}}]
    assert list(engine.plan.columns["items"]) == ["price"]


def test_a_shared_value_is_computed_once_a_request():
    graph, shared, per_action = new_graph(), Counted(), Counted()
    value = graph.value(graph.shared.region, name="value")(shared)
    graph.numerical(value, graph.action.id, name="feature")(per_action)
    Engine(graph).each(request("a", "b", "c", region="north"), request("a", "b", region="south"))
    assert shared.calls == [("north",), ("south",)]
    assert len(per_action.calls) == 5


def test_a_value_used_twice_is_computed_once():
    graph, counted = new_graph(), Counted()
    value = graph.value(graph.action.id, name="value")(counted)
    graph.numerical("half", ratio(value, 2))
    graph.numerical("third", ratio(graph["value"], 3))
    Engine(graph).one(request("a", "b"))
    assert counted.calls == [("a",), ("b",)]


def test_equal_expressions_are_one_step():
    graph = new_graph()
    graph.numerical("count", match_count(graph.action.id, graph.shared.clicked))
    graph.numerical("share", match_share(graph.action.id, graph.shared.clicked))
    assert sum(type(step.op).__name__ == "Matches" for step in Engine(graph).plan.steps) == 1


def test_a_value_of_table_rows_is_computed_once_a_row_across_requests():
    graph, counted = new_graph(), Counted(lambda price, factor: price and price * factor)
    price = graph.table("items", price=float)[graph.action.id]["price"]
    graph.numerical(price, graph.hyperparameter("factor", 2), name="scaled")(counted)
    engine = Engine(graph, tables={"items": ITEMS}, values={"factor": 10})
    assert engine.each(request("a", "b"), request("b", "x")) == [{"scaled": [10, 20]}, {"scaled": [20, None]}]
    assert engine.one(request("c", "y", "a", "b")) == {"scaled": [30, None, 10, 20]}
    assert sorted(price or 0 for price, _ in counted.calls) == [0, 1, 2, 3]


def test_a_vectorized_value_of_table_rows_gets_only_new_rows():
    graph, counted = new_graph(), Counted(lambda price: price * 2)
    graph.numerical(graph.table("items", price=float)[graph.action.id]["price"], name="x", vectorized=True)(counted)
    engine = Engine(graph, tables={"items": ITEMS})
    results = [engine.one(request(*ids))["x"] for ids in ("ab", "ba", "bca")]
    assert results == [[2, 4], [4, 2], [4, 6, 2]]
    assert [prices.tolist() for (prices,) in counted.calls] == [[1, 2], [3]]


def test_a_value_of_a_row_and_the_row_that_it_points_to_is_computed_once():
    graph, counted = new_graph(), Counted(lambda price, margin: price * margin)
    item = graph.table("items", price=float, brand=str)[graph.action.id]
    graph.numerical(item["price"], graph.table("brands", margin=float)[item["brand"]]["margin"], name="x")(counted)
    engine = Engine(graph, tables={"items": ITEMS, "brands": {"acme": {"margin": 0.5}}})
    assert engine.one(request("a", "b")) == engine.one(request("a", "b")) == {"x": [0.5, 1]}
    assert len(counted.calls) == 2


@pytest.mark.parametrize("volatile", [False, True])
def test_nothing_is_kept_that_also_depends_on_the_request_or_on_a_volatile_table(volatile):
    graph, counted = new_graph(), Counted()
    price = graph.table("items", price=float)[graph.action.id]["price"]
    graph.numerical(price, 1 if volatile else graph.shared.budget, name="x")(counted)
    engine = Engine(graph, tables={"items": ITEMS}, volatile=["items"] * volatile)
    engine.each(request("a"), request("a"))
    engine.one(request("a"))
    assert len(counted.calls) == 3


@pytest.mark.parametrize(
    ("declared", "switched", "calls"), [(True, None, 2), (False, None, 5), (True, False, 5), (False, True, 2)]
)
def test_memoize_caches_on_the_arguments_and_can_be_switched(declared, switched, calls):
    graph, counted = new_graph(), Counted(lambda action, weights: weights[action])
    graph.numerical(graph.action.id, graph.blob("weights", json.loads), name="x", memoize=declared)(counted)
    switches = {} if switched is None else {"x": switched}
    engine = Engine(graph, blobs={"weights": b'{"a": 1, "b": 2}'}, memoize=switches)
    assert engine.each(request("a", "b"), request("b")) == [{"x": [1, 2]}, {"x": [2]}]
    assert engine.one(request("b", "a")) == {"x": [2, 1]}
    assert len(counted.calls) == calls


def test_memoize_forgets_the_oldest_results():
    graph, counted, ids = new_graph(), Counted(), list(map(str, range(functions.MEMO_SIZE)))
    graph.numerical(graph.action.id, name="x", memoize=True)(counted)
    Engine(graph).each(request("first"), request(*ids), request(ids[-1], "first"))
    assert counted.calls == [(key,) for key in ("first", *ids, "first")]


def test_memoize_is_bounded_in_bytes_too():
    graph, counted = new_graph(), Counted()
    graph.numerical(graph.action.id, name="x", memoize=True)(counted)
    a, b, c = (letter * (functions.MEMO_BYTES * 2 // 5) for letter in "abc")
    Engine(graph).each(request(a, b), request(a, c), request(a))
    assert [key[0] for (key,) in counted.calls] == list("abca")


def test_a_blob_is_parsed_once():
    graph, parse = new_graph(), Counted(json.loads)
    graph.numerical(graph.blob("weights", parse), graph.action.id, name="x")(lambda weights, key: weights[key])
    engine = Engine(graph, blobs={"weights": b'{"a": 7}'})
    assert engine.one(request("a")) == engine.one(request("a")) == {"x": [7]}
    assert len(parse.calls) == 1


def test_rows_are_fetched_once_and_in_one_round_trip_a_level():
    graph = new_graph()
    rows = {name: graph.table(name, price=float, brand=str)[graph.action.id] for name in "pqrs"}
    graph.value("history", graph.tables["p"][graph.shared.clicked]["price"])
    graph.numerical("margin", graph.table("brands", margin=float)[rows["p"]["brand"]]["margin"])
    for name, row in rows.items():
        graph.numerical(name, row["price"])
    engine = Engine(graph, tables=dict.fromkeys("pqrs", ITEMS) | {"brands": {}})
    ids = ["a", *map(str, range(499))]
    engine.one(request(*ids, clicked=["b"]))
    assert engine.fetches == [{"p": {*ids, "b"}} | {name: set(ids) for name in "qrs"}, {"brands": {"acme"}}]
    engine.one(request(*ids, clicked=["b"]))
    assert len(engine.fetches) == 2


def test_the_cache_stays_within_its_limit_and_keeps_the_rows_in_use():
    graph = new_graph()
    item = graph.table("items", price=float, brand=str)[graph.action.id]
    graph.categorical("brand", item["brand"])
    graph.numerical(item["price"], name="double")(lambda price: price and 2 * price)
    table = {str(key): {"price": float(key), "brand": f"brand {key}"} for key in range(0, 20_000, 2)}
    engine = Engine(graph, tables={"items": table}, cache_mb=0.25)
    for start in range(10, 20_000, 100):
        keys = [2, *range(start, min(start + 100, 20_000))]
        assert engine.one(request(*keys)) == {
            "brand": [None if key % 2 else f"brand {key}" for key in keys],
            "double": [None if key % 2 else 2 * key for key in keys],
        }
        assert engine.cache.nbytes <= 2**18
    assert sum("2" in fetch["items"] for fetch in engine.fetches) == 1


def test_values_memoized_on_rows_count_towards_the_limit():
    graph = new_graph()
    graph.value(graph.table("items", price=float)[graph.action.id].price, name="long")(lambda price: f"{price:10000}")
    engine = Engine(graph, tables={"items": {str(key): {"price": float(key)} for key in range(400)}}, cache_mb=1)
    for key in [*range(400), 0]:
        engine.one(request(key))
    assert len(engine.fetches) == 401
