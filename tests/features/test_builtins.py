import math
import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstream import Embedding, GraphError
from rankstream import features as f
from tests.features.harness import Engine, new_graph, request, values_of

OPERATORS = [
    getattr(operator, name)
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
]

NOON_UTC = 1_782_907_200_000  # Wednesday, 1 July 2026


def test_probes_a_to_e_against_their_galleries():
    graph = new_graph()
    graph.numerical("count", f.match_count(graph.action.id, graph.shared.clicked))
    graph.numerical("share", f.match_share(graph.action.id, graph.shared.clicked))
    galleries = {"A": "AEA", "B": "BC", "C": "GH", "D": "D", "E": ""}
    results = Engine(graph).each(*(request(probe, clicked=list(gallery)) for probe, gallery in galleries.items()))
    assert [result["count"] for result in results] == [[2], [1], [0], [1], [None]]
    assert [result["share"] for result in results] == [[2 / 3], [0.5], [0], [1], [None]]


@pytest.mark.parametrize(
    ("brand", "gallery", "count"),
    [(None, ["a"], None), ("a", None, None), (None, [None], None), ("a", [None], None), ("", ["", None], 1)],
)
def test_missing_never_matches(brand, gallery, count):
    graph = new_graph()
    graph.value("gallery", graph.value(graph.shared.query, name="listed")(lambda query: gallery))
    node = f.match_count(graph.action.brand, graph["gallery"])
    assert values_of(graph, node, request({"id": 1, "brand": brand})) == [count]


def test_a_list_probe_counts_its_distinct_values_in_a_flattened_gallery():
    graph = new_graph()
    films = graph.table("films", genres=tuple[str, ...])
    probe, gallery = films[graph.action.id]["genres"], films[graph.shared.clicked]["genres"]
    graph.numerical("count", f.match_count(probe, gallery))
    graph.numerical("share", f.match_share(probe, gallery))
    genres = {"a": ["drama", "war"], "b": ["drama", "comedy"], "c": ["drama", "drama"], "d": [], "e": None}
    engine = Engine(graph, tables={"films": {key: {"genres": value} for key, value in genres.items()}})
    assert engine.one(request(*"abcdex", clicked=list("abex"))) == {
        "count": [3, 3, 2, 0, None, None],
        "share": [0.75, 0.75, 0.5, 0, None, None],
    }


def test_a_shared_probe_against_each_action_s_own_gallery():
    graph = new_graph()
    actions = {"id": 1, "tags": ["red", "shoe"]}, {"id": 2, "tags": ["hat"]}, {"id": 3}
    node = f.match_count(f.tokens(graph.shared.query), graph.action.tags)
    assert values_of(graph, node, request(*actions, query="Red SHOE, please")) == [2, 0, None]


def test_an_integer_id_matches_the_same_digits():
    graph = new_graph()
    node = f.match_count(graph.action.id, graph.shared.clicked)
    assert values_of(graph, node, request(42, 7, 2**63 - 1, clicked=["42", "007", str(2**63 - 2)])) == [1, 0, 0]


@pytest.mark.parametrize(
    ("aggregate", "full", "empty"),
    [(f.length, 3, 0), (f.total, 9, 0), (f.mean, 3, None), (f.minimum, 1, None), (f.maximum, 4, None)],
)
def test_aggregates_skip_unknown_keys_and_missing_values(aggregate, full, empty):
    graph = new_graph()
    graph.numerical("x", aggregate(graph.table("items", price=float)[graph.shared.clicked]["price"]))
    engine = Engine(graph, tables={"items": {"a": {"price": 1}, "b": {"price": 4}, "c": {"price": None}}})
    results = engine.each(request(1, clicked=[]), request(1, clicked=list("babcx")), request(1, clicked=["x"]))
    assert results == [{"x": [empty]}, {"x": [full]}, {"x": [empty]}]


def relevances(*values, **shared):
    return request(*({"id": number, "relevance": value} for number, value in enumerate(values)), **shared)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: f.ratio(6, x), [3, None, None, 3, 1]),
        (lambda x: f.smoothed_rate(1, x, prior=0.5, weight=2), [0.5, 1, 1, 0.5, 0.25]),
        (f.rank_in_request, [2, 4, None, 2, 1]),
        (lambda x: f.rank_in_request(x, descending=False), [2, 1, None, 2, 4]),
        (f.normalised_in_request, [1 / 3, 0, None, 1 / 3, 1]),
        (
            lambda x: f.normalised_in_request(x, method="zscore"),
            [value and value / math.sqrt(4.75) for value in (-0.5, -2.5, None, -0.5, 3.5)],
        ),
    ],
)
def test_arithmetic(build, expected):
    graph = new_graph()
    graph.numerical("x", build(graph.action.relevance))
    _, result = Engine(graph).each(relevances(100, -100), relevances(2, 0, None, 2, 6))
    assert result["x"] == pytest.approx(expected)


def test_equal_or_missing_values_normalise_without_dividing_by_zero():
    graph = new_graph()
    graph.numerical("x", f.normalised_in_request(graph.action.relevance, method="zscore"))
    assert Engine(graph).each(relevances(0.1, 0.1, 0.1), relevances(None)) == [{"x": [0, 0, 0]}, {"x": [None]}]


def test_cosine_similarity_to_the_mean_of_a_history():
    graph = new_graph()
    items = graph.table("items", vector=Embedding(2))
    graph.numerical("x", f.cosine_similarity(items[graph.action.id].vector, f.mean(items[graph.shared.clicked].vector)))
    vectors = {"a": [1, 0], "b": [0, 1], "c": [-3, -3], "zero": [0, 0], "none": None}
    engine = Engine(graph, tables={"items": {key: {"vector": value} for key, value in vectors.items()}})
    with_history, without = engine.each(request(*vectors, clicked=["a", "b", "none", "x"]), request("a"))
    assert with_history["x"] == pytest.approx([0.5**0.5, 0.5**0.5, -1, None, None])
    assert without["x"] == [None]


@pytest.mark.parametrize(
    ("text", "expected"), [("Große, NEW-york!", ("grosse", "new", "york")), ("नई दिल्ली", ("नई", "दिल्ली")), (None, None)]
)
def test_tokens(text, expected):
    graph = new_graph()
    assert values_of(graph, f.tokens(graph.shared.query), request(1, query=text)) == [expected]


@pytest.mark.parametrize(
    ("query", "title"),
    [("手机", "华为P40手机壳"), ("istanbul", "İstanbul"), ("ISIK", "\u0131s\u0131k"), ("กาแฟ", "ร้านกาแฟสด")],
)
def test_tokens_match_inside_unspaced_text_and_across_turkish_case(query, title):
    graph = new_graph()
    node = f.match_count(f.tokens(graph.shared.query), f.tokens(graph.action.brand))
    matched, unmatched = values_of(
        graph, node, request({"id": 1, "brand": title}, {"id": 2, "brand": "电脑 izmir"}, query=query)
    )
    assert (matched > 0, unmatched) == (True, 0)


@given(st.sampled_from(OPERATORS), st.none() | st.integers(-9, 9), st.integers(-3, 3), st.booleans())
def test_an_operator_on_a_node_is_python_s_on_its_value(apply, value, number, reflected):
    graph, order = new_graph(), -1 if reflected else 1
    try:
        expected = None if value is None else pytest.approx(float(apply(*(value, number)[::order])))
    except ZeroDivisionError:
        expected = None
    node = apply(*(graph.action.relevance, number)[::order])
    assert values_of(graph, node, request({"id": 1, "relevance": value})) == [expected]


def test_nodes_compare_as_text_and_combine():
    graph = new_graph()
    actions = [{"id": 2**60, "brand": "x", "relevance": 5}, {"id": 2**60 + 1, "brand": "y", "relevance": 5}, {"id": 3}]
    nodes = [
        (graph.action.brand == "x") & ~(graph.action.relevance < 3),
        graph.action.id == 2**60,
        graph.action.brand != "y",
    ]
    for number, node in enumerate(nodes):
        graph.numerical(f"n{number}", node)
    assert list(Engine(graph).one(request(*actions)).values()) == [[1, 0, None], [1, 0, 0], [1, 0, None]]
    graph.numerical("wrong", graph.action.brand * 2)
    with pytest.raises(GraphError, match="takes numbers, not str"):
        Engine(graph)


def test_times_come_from_the_request():
    graph = new_graph()
    graph.numerical("utc", f.time_of_day(graph.timestamp))
    graph.numerical("local", f.time_of_day(graph.timestamp, graph.shared.region))
    graph.numerical("day", f.day_of_week(graph.timestamp, "Pacific/Auckland"))
    graph.numerical("age", f.age_days(NOON_UTC - 36 * 3_600_000, graph.timestamp))
    assert Engine(graph).each(request(1, timestamp=NOON_UTC, region="Asia/Kolkata"), request(1)) == [
        {"utc": [12], "local": [17.5], "day": [3], "age": [1.5]},
        {"utc": [None], "local": [None], "day": [None], "age": [None]},
    ]
