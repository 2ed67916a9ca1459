"""How the stages work together: rules with a first stage, rules in a degraded response, and rules in goldens."""

import random
import time
from collections import Counter

import numpy as np
import pytest

from rankstream import (
    Action,
    Algorithm,
    CatBoost,
    FeatureGraph,
    Model,
    PackageError,
    Ranker,
    Slot,
    Struct,
    dataset,
    pack,
    train,
)
from rankstream.features import rank_in_request, tokens
from rankstream.ranking.messages.responses import Problem
from rankstream.ranking.pipeline.binding import crash_safe, load_package, without_package
from rankstream.ranking.slate.rules import Adjust, AtMost, Boost, Diversify, Filter, Pin
from tests.support import pipeline, toy


class Visit(Struct, frozen=True):
    query: str | None = None


class Sku(Action, frozen=True):
    relevance: float = 0
    banned: bool = False


class Tile(Slot, frozen=True):
    cheap_only: bool = False


GRAPH = FeatureGraph(shared=Visit, action=Sku, slot=Tile)
ITEM = GRAPH.table("items", brand=str, price=float)[GRAPH.action.id]
GRAPH.numerical("relevance", GRAPH.action.relevance)
GRAPH.value("cheap", ITEM.price < 60)
GRAPH.value("dear", ITEM.price >= 60)
GRAPH.value("fits", ~GRAPH.slot.cheap_only | GRAPH["cheap"])
GRAPH.value("in_top_half", rank_in_request(GRAPH.action.relevance) <= 6)
GRAPH.value(GRAPH.action.relevance, name="below_mean", per_request=True)(lambda values: values < values.mean())
GRAPH.value(GRAPH.action.relevance, name="fussier")(lambda relevance: 1 / (relevance % 2))
GRAPH.value(GRAPH.action.relevance, name="fussy")(lambda relevance: 1 / (relevance - 11) < 0)
ACTIONS = [{"id": f"i{item}", "relevance": 12 - item} for item in range(12)]
CHEAP = [action["id"] for action in ACTIONS if toy.price(int(action["id"][1:])) < 60]


def ruled(*rules, **hyperparameters):
    models = {"main": Model(lambda relevance: relevance)}
    return Algorithm("a", version="1", features=GRAPH, models=models, policies=rules, hyperparameters=hyperparameters)


@pytest.fixture
def ranker_of(toy_data, tmp_path):
    return lambda algorithm: Ranker(algorithm, train(algorithm, toy_data, tmp_path / "p.zip"))


def ids(response):
    return [entry["id"] for entry in response["ranking"]]


@pytest.mark.parametrize(
    ("rules", "fields", "expected"),
    [
        ([Filter(keep="dear")], {}, ["i2", "i5", "i7", "i8"]),
        ([Pin(action="i11", position=2)], {}, ["i0", "i11", "i1", "i2", "i3"]),
        ([Pin("dear", 1), Pin("dear", 2), Filter(drop=GRAPH.action.id == "i5")], {}, ["i2", "i7", "i0", "i1", "i3"]),
        ([], {"slots": [{}, {"allowed": ["i9", "i10"]}, {"allowed": ["i9", "i10"]}]}, ["i0", "i9", "i10"]),
        ([Filter(keep="fits")], {"slots": [{"cheap_only": True}] * 4}, ["i0", "i1", "i3", "i4"]),
        ([Filter(keep="in_top_half")], {}, ["i0", "i1", "i2", "i3"]),
        ([Filter(keep="below_mean")], {}, ["i6", "i7", "i8", "i9"]),
        ([Filter(keep="dear")], {"actions": []}, []),
    ],
)
def test_a_first_stage_chooses_among_the_actions_that_may_be_shown(ranker_of, rules, fields, expected):
    bound = ranker_of(ruled(*rules, first_stage={"score": "relevance", "top": 4})).bound
    response = pipeline.response(bound, {"id": 1, "actions": ACTIONS} | fields)
    assert (response["status"], ids(response)) == ("ok", expected)


def test_training_sees_the_shortlist_that_serving_would(toy_data):
    rows = dataset(ruled(Filter(keep="dear"), first_stage={"score": "relevance", "top": 2}), toy_data)
    assert {toy.price(int(action[1:])) >= 60 for action in rows.actions} == {True}
    assert max(Counter(rows.requests).values()) == 2


def test_with_no_first_stage_a_filtered_action_is_still_audited(ranker_of):
    assert ranker_of(ruled(Filter(keep="dear"))).audit({"id": 1, "actions": ACTIONS}).scores == list(range(12, 0, -1))


@pytest.mark.parametrize("fault", ["paused", "late"])
@pytest.mark.parametrize(("on_failure", "uncached", "fate"), [("drop", [], "left out"), ("keep", ["i11"], "kept")])
def test_a_filter_holds_while_one_row_cannot_be_had(
    ranker_of, redis_server, redis_store, fault, on_failure, uncached, fate
):
    algorithm = ruled(Filter(drop="dear", on_failure=on_failure), AtMost(9, of=ITEM.brand))
    redis_store.put(package := ranker_of(algorithm).parameters)
    bound = load_package(algorithm, redis_store.open(package.id))
    assert ids(pipeline.response(bound, {"id": 1, "actions": ACTIONS[:11]})) == CHEAP[:-1]
    request, now_ms = {"id": 2, "actions": ACTIONS, "timeout_ms": 100}, round(time.time() * 1000)
    with redis_server.paused():
        response = pipeline.response(bound, request, arrival_ms=now_ms - 1000 * (fault == "late"))
    assert (response["status"], ids(response)) == ("degraded", CHEAP[:-1] + uncached)
    notes = (
        f"rule 1 (Filter) could not be applied to 1 of the actions, so they are {fate}; rule 2 (AtMost) could not be"
    )
    assert notes in response["error"]["message"]


def test_an_action_that_makes_a_filter_raise_is_left_out_alone(ranker_of):
    response = pipeline.response(ranker_of(ruled(Filter(keep="fussy"))).bound, {"id": 1, "actions": ACTIONS[:4]})
    assert (response["error"]["code"], ids(response)) == ("feature_failed", ["i2", "i3"])


def test_with_no_package_a_filter_on_a_table_fails_closed():
    response = pipeline.response(without_package(ruled(Filter(keep="cheap"))), {"id": 1, "actions": ACTIONS})
    assert (response["error"]["code"], ids(response)) == ("no_parameters", [])
    assert "rule 1 (Filter) could not be applied to 12 of the actions" in response["error"]["message"]


def test_after_a_crash_a_filter_on_a_type_with_its_own_code_fails_closed():
    class Trap(Sku, frozen=True):
        def __post_init__(self):
            pytest.fail("the user's type was built")

    algorithm = Algorithm("a", version="1", features=FeatureGraph(action=Trap), policies=[Filter(drop="action.banned")])
    bound = crash_safe(algorithm, "0" * 16, algorithm.hyperparameters({}))
    response = pipeline.response(bound, {"id": 1, "actions": ACTIONS}, failure=Problem("stalled", "slow"))
    assert (response["error"]["code"], ids(response)) == ("stalled", [])


def test_after_a_crash_rules_on_the_request_hold_and_none_of_the_user_s_code_runs():
    graph = FeatureGraph(action=Sku)
    soft = Filter(keep=graph.value(graph.action.id, name="f")(pytest.fail), on_failure="keep")
    rules = [Filter(drop="action.banned"), soft, Adjust(pytest.fail), Boost(graph.action.relevance < 11)]
    algorithm = Algorithm("a", version="1", features=graph, policies=rules)
    settings = algorithm.hyperparameters({"policies": [{"rule": "pin", "action": "i3"}]})
    request = {"id": 1, "actions": [ACTIONS[0] | {"banned": True}, ACTIONS[1] | {"banned": None}, *ACTIONS[2:4]]}
    response = pipeline.response(crash_safe(algorithm, "0" * 16, settings), request, failure=Problem("stalled", "slow"))
    assert (response["error"]["code"], ids(response)) == ("stalled", ["i3", "i2", "i1"])
    assert [f"rule {number} " in response["error"]["message"] for number in (1, 2, 3, 4)] == [False, True, True, False]


@pytest.mark.parametrize(
    ("trained", "loaded", "message"),
    [
        ([Filter(keep="cheap")], [Filter(drop="cheap")], r"rule 1 \(Filter\) had"),
        ([Filter(keep="cheap")], [Filter(keep="dear")], r"rule 1 \(Filter\) gives other results"),
        ([Filter(drop="action.banned")], [Filter(keep="action.banned")], r"rule 1 \(Filter\) had"),
        ([Boost("cheap"), AtMost(50, ITEM.brand)], [Boost("cheap"), AtMost(60, ITEM.brand)], r"rule 2 \(AtMost\) had"),
        ([AtMost(1, ITEM.brand)], [AtMost(1, "cheap")], r"rule 1 \(AtMost\) gives other"),
        (
            [Adjust(lambda s: s * 2)],
            [Adjust(lambda s: s * 3)],
            r"rule 1 \(Adjust\) gives other",
        ),
        ([Filter(keep="cheap")], [], r"built with rule 1 \(Filter\)"),
        ([], [Pin(action="i1")], r"the code has rule 1 \(Pin\)"),
    ],
)
def test_a_package_is_refused_by_code_with_other_rules_until_it_is_packed_with_it(
    ranker_of, toy_data, tmp_path, trained, loaded, message
):
    package = ranker_of(ruled(*trained)).parameters
    with pytest.raises(PackageError, match=message):
        Ranker(ruled(*loaded), package)
    packed = pack(ruled(*loaded), package, tmp_path / "q.zip", data=toy_data)
    assert Ranker(ruled(*loaded), packed).rank({"id": 1, "actions": ACTIONS}).status == "ok"


def test_any_number_of_actions_that_make_a_filter_raise_are_left_out_alone(ranker_of):
    actions = [{"id": number, "relevance": number} for number in range(400)]
    bound = without_package(ruled(Filter(keep="fussier")))
    assert ids(pipeline.response(bound, {"id": 1, "actions": actions})) == list(range(1, 400, 2))


def test_a_rule_of_your_own_may_use_chance(ranker_of):
    ranker = ranker_of(ruled(Adjust(lambda scores: scores + random.random())))
    assert ranker.rank({"id": 1, "actions": ACTIONS}).status == "ok"


def test_a_rule_may_be_written_another_way(ranker_of):
    package = ranker_of(ruled(Filter(keep="cheap"))).parameters
    assert Ranker(ruled(Filter(keep=ITEM.price < 60)), package).rank({"id": 1, "actions": []}).status == "ok"


def test_adjust_gets_strings_as_objects_even_if_all_are_missing(ranker_of):
    kinds = set()
    ranker = ranker_of(ruled(Adjust(lambda scores, brands: kinds.add(brands.dtype.kind) or scores, [ITEM.brand])))
    assert ranker.rank({"id": 1, "actions": [{"id": "unknown"}]}).status == "ok"
    assert kinds == {"O"}


def test_ids_that_are_equal_as_text_are_duplicates():
    response = pipeline.response(without_package(ruled()), {"id": 1, "actions": [{"id": 1}, {"id": "1"}]})
    assert response["error"] == {"code": "invalid_request", "message": "id '1' is used twice - at `$.actions[1]`"}


@pytest.mark.parametrize("use", ["text", "categorical", "function"])
def test_a_long_shared_value_for_many_actions_is_past_the_limit_on_cost(tmp_path, use):
    graph = FeatureGraph(shared=Visit, action=Sku)
    graph.numerical("relevance", graph.action.relevance)
    if use == "function":
        graph.numerical(graph.shared.query, graph.action.id, name="query")(lambda query, item: item in (query or ""))
    else:
        getattr(graph, use)("query", tokens(graph.shared.query) if use == "text" else graph.shared.query)
    algorithm = Algorithm("a", version="1", features=graph, model=CatBoost(iterations=2))
    data = toy.write_data(tmp_path, [toy.example(n) | {"shared": {"query": f"red w{n % 3}"}} for n in range(40)])
    ranker, actions = (
        Ranker(algorithm, train(algorithm, data, tmp_path / "p.zip")),
        [{"id": str(n)} for n in range(10_000)],
    )
    requests = [{"id": 1, "shared": {"query": "words " * size}, "actions": actions} for size in (16_000, 10)]
    refused, ranked = ranker.rank_many(requests)
    assert (refused.status, ranked.status) == ("degraded", "ok")
    assert "feature 'query' failed on request 1: each of 10,000 actions would be given" in refused.error.message


def test_the_form_of_an_untyped_value_does_not_depend_on_other_requests(ranker_of):
    kinds, label = [], GRAPH.value(GRAPH.action.banned, name="label")(lambda banned: "banned" if banned else None)
    ranker = ranker_of(ruled(Adjust(lambda scores, labels: kinds.append(labels.dtype.kind) or scores, [label])))
    pipeline.answers(ranker.bound, *({"id": 1, "actions": [{"id": "a", "banned": flag}]} for flag in (False, True)))
    assert kinds[-2:] == ["f", "O"]


def test_a_rule_takes_numpy_s_numbers():
    rules = Diversify("action.relevance", weight=np.float32(0.3)), AtMost(np.int32(1), "action.id", window=np.int32(2))
    assert len(ids(pipeline.response(without_package(ruled(*rules)), {"id": 1, "actions": ACTIONS}))) == 12
