"""What functions receive, what they may return, and what reaches the model."""

import json
import math

import numpy as np
import pytest
from numpy.typing import NDArray

from rankstream import Embedding, FeatureError
from rankstream.features.runtime.encoder import Encoder
from tests.features.harness import Engine, new_graph, request, values_of

ITEMS = {"a": {"tags": ["x"], "vector": [1, 2], "price": 3.0}}


def item_of(graph):
    return graph.table("items", tags=tuple[str, ...], vector=Embedding(2), price=float)[graph.action.id]


def encoded(graph, *requests, **options):
    engine = Engine(graph, **options)
    return Encoder(list(map(engine.plan.spec, engine.plan.outputs))).encode(engine.batch(*requests))


def assign(container, key):
    container[key] = 0


@pytest.mark.parametrize(
    ("select", "mutate", "vectorized"),
    [
        (lambda g: g.shared.clicked, lambda value: value.append("z"), False),
        (lambda g: g.shared, lambda value: setattr(value, "region", "z"), False),
        (lambda g: item_of(g)["tags"], lambda value: value.append("z"), False),
        (lambda g: item_of(g)["vector"], lambda value: assign(value, 0), False),
        (lambda g: item_of(g), lambda value: assign(value, "price"), False),
        (lambda g: item_of(g)["price"], lambda value: assign(value, 0), True),
        (lambda g: g.blob("blob", json.loads), lambda value: value["list"].append(1), False),
        (lambda g: g.hyperparameter("list", [1]), lambda value: value.append(1), False),
        (lambda g: g.value(g.action.id, name="v", memoize=True)(lambda _: {"k": 1}), lambda v: assign(v, "k"), False),
        (lambda g: g.value(g.action.id, name="v")(lambda _: np.ones(2)), lambda value: assign(value, 0), False),
    ],
)
def test_mutation_raises(select, mutate, vectorized):
    graph = new_graph()
    graph.numerical(select(graph), name="vandal", vectorized=vectorized)(mutate)
    engine = Engine(graph, ["vandal"], tables={"items": ITEMS}, blobs={"blob": b'{"list": []}'})
    with pytest.raises(FeatureError, match=r"'vandal'.*(append|immutable|read-only|assignment)"):
        engine.one(request("a", clicked=["a"]))


@pytest.mark.parametrize(
    ("kind", "options", "result", "message"),
    [
        ("numerical", {}, "abc", "got 'abc', expected a number"),
        ("numerical", {}, "1.5", "got '1.5', expected a number"),
        ("numerical", {"vectorized": True}, [1, "2", 3], "got '2', expected a number"),
        ("numerical", {"vectorized": True}, [1, 2], r"got \[1, 2\], expected one value for each of 3 rows"),
        ("numerical", {"per_request": True}, [1, 2], "expected one value for each of 3 rows"),
        ("categorical", {}, "a\ud800", r"got 'a\\ud800', expected valid Unicode"),
        ("categorical", {}, 1.5, "got 1.5, expected a string"),
        ("text", {}, "new york", "got 'new york', expected a list of tokens"),
        ("text", {}, ["\udfff"], "expected valid Unicode"),
        ("embedding", {"size": 3}, [1, 2], r"got \(1, 2\), expected 3 numbers"),
    ],
)
def test_a_wrong_value_names_the_feature_the_request_and_the_value(kind, options, result, message):
    graph = new_graph()
    getattr(graph, kind)(graph.action.relevance, name="bad", **options)(lambda _: result)
    with pytest.raises(FeatureError, match=f"feature 'bad' failed on request 'r7': .*{message}"):
        Engine(graph).one(request(1, 2, 3, id="r7"))


def test_an_exception_names_the_function_and_its_arguments():
    graph = new_graph()
    inverse = graph.value(graph.action.relevance, name="inverse")(lambda relevance: 1 / relevance)
    graph.numerical("outer", inverse)
    with pytest.raises(FeatureError, match=r"'outer' failed on request 'r': inverse\(0.0\) raised ZeroDivisionError"):
        Engine(graph, ["outer"]).one(request({"id": 1, "relevance": 2}, {"id": 2, "relevance": 0}))


def test_numpy_scalars_become_plain_numbers_and_non_finite_ones_missing():
    graph, results = new_graph(), [np.float32(0.5), np.int64(3), np.True_, math.nan, math.inf, None]
    graph.numerical(graph.action.id, name="x")(lambda position: results[position])
    assert json.dumps(Engine(graph).one(request(*range(6)))["x"]) == "[0.5, 3.0, 1.0, null, null, null]"
    np.testing.assert_array_equal(encoded(graph, request(*range(6))).numbers[:, 0], [0.5, 3, 1, *[np.nan] * 3])


def test_missing_is_one_category_apart_from_every_string():
    graph = new_graph()
    graph.categorical("brand", graph.action.brand)
    brands = [None, "", "None", "nan", "\\N", "\\\\N"]
    actions = [{"id": "absent"}, *({"id": number, "brand": brand} for number, brand in enumerate(brands))]
    absent, null, *others = encoded(graph, request(*actions)).categories[:, 0]
    assert absent == null
    assert len({null, *others}) == len(brands)


def test_tokens_stay_whole_and_distinct():
    graph = new_graph()
    graph.text("tags", graph.action.tags)
    lists = [["new york"], ["new", "york"], ["new_york"], ["new\\20;york"], ["a\tb", ""], [], None]
    texts = encoded(graph, request(*({"id": n, "tags": tags} for n, tags in enumerate(lists)))).texts[:, 0]
    assert [len(text.split()) for text in texts] == [1, 2, 1, 1, 2, 0, 0]
    assert len(set(texts[:5])) == 5


def test_a_missing_embedding_is_zeros_and_a_flag():
    graph, vectors = new_graph(), [[1, 2], None, [math.nan, 1], [0, 0]]
    graph.embedding(graph.action.id, name="x", size=2)(lambda position: vectors[position])
    inputs = encoded(graph, request(*range(4)))
    assert inputs.embeddings[0].tolist() == [[1, 2], [0, 0], [0, 0], [0, 0]]
    assert inputs.numbers[:, 0].tolist() == [0, 1, 1, 0]


def test_vectorized_functions_get_arrays_by_type_and_constants_as_they_are():
    graph, seen = new_graph(), []

    @graph.value(graph.action.relevance, vectorized=True)
    def band(relevance) -> NDArray[np.str_]:
        return np.where(relevance > 0.5, "high", "low")

    @graph.numerical(band, graph.shared.budget, item_of(graph).vector, graph.hyperparameter("k", 3), vectorized=True)
    def spy(*values):
        seen.extend(values)
        return np.zeros(2)

    Engine(graph, tables={"items": ITEMS}).one(request({"id": "a", "relevance": 1}, "b"))
    np.testing.assert_equal(seen, [np.array(["high", "low"], object), [np.nan] * 2, [[1, 2], [np.nan] * 2], 3])


def test_per_request_functions_get_one_request_s_rows():
    graph = new_graph()
    graph.numerical(graph.action.id, graph.shared.budget, name="x", per_request=True)(lambda ids, b: len(ids) * b)
    results = Engine(graph).each(request("a", "b", budget=10), request(budget=1), request("c", budget=7))
    assert results == [{"x": [20, 20]}, {"x": []}, {"x": [7]}]


def test_composite_and_computed_keys():
    graph = new_graph()
    stock = graph.table("stock", key=("region", "band"), units=int)
    band = graph.value(graph.action.relevance, name="band")(lambda value: None if value is None else int(value * 10))
    tables = {"stock": {("north", "3"): {"units": 2**62 + 1}}}
    actions = {"id": 1, "relevance": 0.35}, {"id": 2, "relevance": 0.9}, {"id": 3}
    units = values_of(graph, stock[graph.shared.region, band].units, request(*actions, region="north"), tables=tables)
    assert units == [2**62 + 1, None, None]


def test_whole_rows_of_a_history_stay_aligned_with_their_keys():
    graph = new_graph()
    rows = graph.value(graph.table("items", price=float)[graph.shared.clicked], name="rows")(lambda rows: rows)
    assert values_of(graph, rows, request(1, clicked=["x", "a"]), tables={"items": ITEMS}) == [(None, {"price": 3})]
