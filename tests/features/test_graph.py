import dataclasses
import enum

import pytest

from rankstream import Action, Embedding, FeatureGraph, GraphError, Struct
from rankstream.features import Count, match_count, rank_in_request, ratio
from rankstream.features.compiler.outline import list_definitions
from rankstream.features.compiler.planner import check_graph
from tests.features.harness import Engine, Sku, new_graph, request


def test_scope_follows_from_the_inputs():
    graph = new_graph()
    graph.numerical("budget", graph.shared.budget)
    graph.numerical("relevance", graph.action.relevance)
    graph.numerical("both", ratio(graph.action.relevance, graph.shared.budget))
    graph.numerical("rank", rank_in_request(graph.action.relevance))
    graph.numerical("setting", graph.hyperparameter("setting", 1))
    scopes = [entry.scope for entry in list_definitions(graph, [])]
    assert scopes == ["shared", "action", "interaction", "interaction", "constant"]


def test_the_listing_shows_inputs_and_what_is_computed():
    graph = new_graph()
    items = graph.table("items", price=float)
    used = graph.value("used", items[graph.action.id]["price"])
    graph.value("unused", graph.shared.budget)
    graph.numerical("on", ratio(used, graph.shared.budget))
    graph.categorical("off", graph.shared.region)
    assert [(e.name, e.type, e.inputs, e.on) for e in list_definitions(graph, ["on"])] == [
        ("used", "float", ["items[action.id].price"], True),
        ("unused", "float", ["shared.budget"], False),
        ("on", "numerical", ["used", "shared.budget"], True),
        ("off", "categorical", ["shared.region"], False),
    ]


def test_compound_names_join_strings_numbers_and_enums():
    graph = new_graph()
    graph.numerical((("last", 7), enum.Enum("Kind", {"CLICK": "click"}).CLICK, "count"), graph.shared.budget)
    assert graph.definitions[0].name == "last_7_click_count"


def test_a_decorated_function_can_still_be_called():
    graph = new_graph()

    @graph.numerical(graph.action.relevance)
    def doubled(relevance):
        return 2 * relevance

    assert doubled(4) == 8


def test_a_name_may_be_used_before_it_is_declared():
    graph = new_graph()
    graph.numerical("half", ratio(graph["later"], 2))
    graph.value("later", graph.shared.budget)
    assert Engine(graph).one(request("a", budget=10))["half"] == [5]


def duplicate(graph):
    graph.numerical("x", graph.shared.budget)
    graph.categorical("x", graph.shared.region)


def cycle(graph):
    graph.value("a", ratio(graph["b"], 1))
    graph.value("b", ratio(graph["a"], 1))


def log_key_from_log(graph):
    first = graph.log_table("first", key=graph.action.id, shown=Count())
    graph.log_table("second", key=first[graph.action.id]["shown"], shown=Count())


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (duplicate, r"'x' is both a numerical feature at test_graph.py:\d+ and a categorical feature at"),
        (cycle, "a cycle: a -> b -> a"),
        (log_key_from_log, "cannot depend on a log table"),
        (lambda g: g.numerical("x", g.shared.bugdet), "Visit has no field 'bugdet'; did you mean 'budget'"),
        (lambda g: g.numerical("x", g["nothing"]), "nothing is named 'nothing'"),
        (lambda g: g.numerical("x", g.table("t", price=float)[g.action.id]["cost"]), "row of t has no field 'cost'"),
        (lambda g: g.numerical("x", g.shared.region), "a numerical feature takes a number, not str"),
        (lambda g: g.text("x", g.shared.query), "list of tokens"),
        (lambda g: g.embedding("x", g.shared.clicked), "pass size="),
        (lambda g: g.embedding("x", g.table("t", v=Embedding(3))[g.action.id]["v"], size=4), r"embedding\(3\)"),
        (lambda g: g.numerical("x", match_count(g.action.id, g.shared.region)), "a list as its gallery"),
        (lambda g: g.value("x", g.table("t", key=("a", "b"), v=int)[g.action.id]), "key of 2 parts"),
        (lambda g: g.numerical(g.shared.budget, name="x")(lambda a, b: 1), "x is given 1 inputs"),
        (lambda g: g.numerical(lambda: 1), "a decorator takes its inputs"),
        (lambda g: g.numerical(g.shared.budget, vectorized=True, memoize=True), "choose one"),
        (lambda g: g.table("../t", v=int), "names a file"),
        (lambda g: g.table("t", v=dict), "column 'v'"),
        (lambda g: g.shared.budget or 0, "has no value yet"),
    ],
)
def test_a_wrong_graph_says_what_and_where(declare, message):
    def compile_it():
        graph = new_graph()
        declare(graph)
        check_graph(graph)

    with pytest.raises(GraphError, match=message) as caught:
        compile_it()
    assert "test_graph.py:" in str(caught.value)


class WithList(Struct, frozen=True):
    clicked: list[str]


class Thawed(Struct):
    age: int


class NestsThawed(Struct, frozen=True):
    users: tuple[Thawed, ...] | None = None


@dataclasses.dataclass
class ThawedData:
    age: int


@pytest.mark.parametrize(
    ("shared", "message"),
    [
        (WithList, "WithList.clicked is a list"),
        (NestsThawed, "declare Thawed with frozen=True"),
        (ThawedData, "declare ThawedData with frozen=True"),
        (dict, "must be a frozen Struct"),
    ],
)
def test_mutable_inputs_are_refused(shared, message):
    with pytest.raises(GraphError, match=message):
        check_graph(FeatureGraph(shared=shared, action=Sku))


@dataclasses.dataclass(frozen=True)
class Line:
    sku: str
    price: float | None = None


@dataclasses.dataclass(frozen=True)
class Basket:
    lines: tuple[Line, ...] = ()


@dataclasses.dataclass(frozen=True)
class Session:
    basket: Basket | None = None


def test_nested_frozen_dataclasses_work_as_inputs():
    graph = FeatureGraph(shared=Session, action=Action)
    graph.value("prices", graph.shared.basket.lines.price)
    graph.numerical("in_basket", match_count(graph.action.id, graph.shared.basket.lines.sku))
    full = request("a", "b", basket={"lines": [{"sku": "a", "price": 3}, {"sku": "a"}]})
    assert Engine(graph).each(full, request("a")) == [
        {"prices": [(3,), (3,)], "in_basket": [2, 0]},
        {"prices": [None], "in_basket": [None]},
    ]
