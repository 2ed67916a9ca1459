from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from rankstream import Action, Algorithm, CatBoost, FeatureGraph, Ranker, RankstreamError, Slot, pack, train
from rankstream.features import rank_in_request
from rankstream.features.columns.frame import Constants
from rankstream.models.packages.package import Package
from rankstream.offline.debugging.literals import Literals
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.formats.request_decoder import RequestDecoder
from rankstream.ranking.messages.requests import Request, Shown
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import Parameters, bind, without_package
from rankstream.ranking.pipeline.program import compile_features
from rankstream.ranking.pipeline.runner import THROUGH_FEATURES, run
from rankstream.ranking.slate.policy import apply_rules, chances_of, place
from rankstream.ranking.slate.rules import Adjust, AtMost, Boost, Diversify, Filter, Pin
from tests.support import pipeline, toy


class Sku(Action, frozen=True):
    score: float = 0
    brand: str | None = None
    flag: bool | None = None
    tags: tuple[str, ...] = ()
    vector: tuple[float, ...] | None = None


class Tile(Slot, frozen=True):
    wide: bool = False


GRAPH = FeatureGraph(action=Sku, slot=Tile)
GRAPH.numerical("score", GRAPH.action.score)
GRAPH.value(GRAPH.slot.wide, GRAPH.action.flag, name="fits")(lambda wide, flag: flag or not wide)
SKUS = [
    {"id": "a", "score": 5, "brand": "x", "tags": ["p", "q"], "vector": [1.0, 0]},
    {"id": "b", "score": 4, "brand": "x", "tags": ["p", "q"], "vector": [1.0, 0.1], "flag": True},
    {"id": "c", "score": 3, "brand": "x", "tags": ["p"], "vector": [0.0, 1], "flag": False},
    {"id": "d", "score": 2, "brand": "y", "tags": ["r"], "flag": True},
    {"id": "e", "score": 1},
]


def builder(rules, actions=SKUS, **fields):
    """The scores are the actions' own."""
    algorithm = Algorithm("rules", version="1", features=GRAPH, policies=rules)
    settings = algorithm.hyperparameters()
    policy = algorithm.policy(settings)
    program = compile_features(algorithm, settings, ["score"], policy.inputs)
    request = Literals(algorithm).decode({"actions": actions} | fields)
    batch = run(Batch.of(bind(program, {}, Parameters(Constants())), [request]), THROUGH_FEATURES).features
    return next(apply_rules(batch, np.array(batch.values("score"), float), policy.rules))


def exploring(**settings):
    return Algorithm("e", version="1", features=GRAPH).hyperparameters({"exploration": settings}).exploration


def ids(slate, actions=SKUS):
    return "".join(actions[position]["id"] for position in slate.actions)


@pytest.mark.parametrize(
    ("rules", "fields", "expected"),
    [
        ([Filter(keep="action.flag")], {}, "bd"),
        ([Filter(drop=GRAPH.action.flag)], {"top_k": 2}, "ac"),
        ([Boost("action.flag", by=2.5)], {}, "badce"),
        ([Pin(action="e", position=2), Pin("action.flag", 4)], {}, "aecbd"),
        ([Pin(action="a", position=9)], {}, "bcdea"),
        ([Pin(action="a", position=3)], {"top_k": 2}, "ab"),
        ([Pin(action="b"), Filter(drop="action.flag")], {}, "ace"),
        ([AtMost(1, of="action.brand", window=2)], {}, "adbec"),
        ([AtMost(2, of="action.brand")], {}, "abde"),
        ([AtMost(2, of="action.brand", relax=True)], {}, "abdec"),
        ([Diversify("action.brand", 0.5)], {}, "adebc"),
        ([Diversify("action.tags", 0.6)], {}, "adecb"),
        ([Diversify("action.vector", 0.5)], {}, "acdeb"),
        (
            [Filter(drop="action.flag"), Adjust(lambda s, brand: np.where(brand == "x", -1, 0), ["action.brand"])],
            {},
            "eac",
        ),
        ([], {"slots": [{"allowed": ["c", "d"]}, {"allowed": ["z"]}, {}]}, "ca"),
        ([Filter(keep="fits")], {"slots": [{"wide": True}, {}, {"wide": True}, {"wide": True}, {}]}, "badc"),
        ([], {"slots": []}, ""),
    ],
)
def test_each_rule(rules, fields, expected):
    assert ids(place(builder(rules, **fields), exploring(), 1)) == expected


RULES = [Filter(drop="action.flag"), Boost("action.flag"), Pin(action="e", position=2), AtMost(1, "action.brand", 2)]
WAYS = [exploring(policy="epsilon-greedy", epsilon=0.4), exploring(policy="softmax", temperature=2)]


@pytest.mark.parametrize("exploration", WAYS, ids=["epsilon", "softmax"])
@pytest.mark.parametrize(
    ("rules", "fields"),
    [
        ([], {"top_k": 3}),
        (RULES[:1], {}),
        ([*RULES[1:], Diversify("action.tags")], {"top_k": 4}),
        ([Filter(keep="fits")], {"slots": [{"wide": True}, {"allowed": ["a", "b", "c"]}, {"wide": True}]}),
    ],
    ids=["no rules", "filter", "all rules", "slots"],
)
def test_logged_probabilities_match_observed_frequencies(exploration, rules, fields):
    fresh, seen, stated = builder(rules, **fields), Counter(), {}
    for request_id in range(6000):
        slate = place(fresh, exploration, request_id)
        seen[ids(slate)] += 1
        assert stated.setdefault(ids(slate), np.prod(slate.probabilities)) == pytest.approx(
            np.prod(slate.probabilities)
        )
    assert len(seen) > 3
    assert sum(stated.values()) == pytest.approx(1, abs=0.003)
    expected = np.array([stated[ranking] for ranking in seen])
    assert chisquare(list(seen.values()), expected / expected.sum() * 6000).pvalue > 0.001


skus = st.lists(
    st.fixed_dictionaries(
        {"score": st.integers(0, 3), "brand": st.sampled_from(["x", "y", None]), "flag": st.none() | st.booleans()}
    ),
    max_size=7,
).map(lambda actions: [action | {"id": name} for action, name in zip(actions, "abcdefg", strict=False)])


@settings(max_examples=150)
@given(skus, st.lists(st.sampled_from(RULES), max_size=4), st.sampled_from(WAYS), st.integers(0, 99))
def test_no_draw_breaks_a_rule_and_its_probability_can_be_worked_out_again(actions, rules, exploration, request_id):
    slate = place(builder(rules, actions), exploration, request_id)
    shown = [actions[position] for position in slate.actions]
    assert len(set(slate.actions)) == len(shown) == (len(shown) if rules else len(actions))
    assert not (RULES[0] in rules and any(action["flag"] for action in shown))
    if RULES[3] in rules:
        pairs = [(above, own) for above, own in pairwise(shown) if own["id"] != "e"]
        assert not any(own["brand"] and above["brand"] == own["brand"] for above, own in pairs)
    again = chances_of(builder(rules, actions), exploration, [Shown(action["id"]) for action in shown])
    assert again == pytest.approx(slate.probabilities)
    same = place(builder(rules, actions), exploration, str(request_id))
    assert (list(same.actions), same.probabilities) == (list(slate.actions), slate.probabilities)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policies": [Filter(keep="fitz")]}, r"rule 1 \(Filter\): nothing is named 'fitz'; did you mean 'fits'"),
        ({"policies": [AtMost(0, "action.brand")]}, r"rule 1 \(AtMost\): Expected `int` >= 1"),
        ({"policies": [len]}, "use a rule of rankstream.policies"),
        ({"hyperparameters": {"policies": [{"rule": "filter"}]}}, "either `keep` or `drop`"),
        ({"hyperparameters": {"exploration.epsilon": 0.1}}, "set exploration.policy too"),
        ({"hyperparameters": {"exploration.policy": "softmax"}}, "needs exploration.temperature"),
    ],
)
def test_a_mistake_shows_when_the_algorithm_loads(options, message):
    with pytest.raises(RankstreamError, match=message):
        Algorithm("a", version="1", features=GRAPH, **options).hyperparameters()


def test_with_no_package_it_explores_under_the_rules_that_need_none():
    explore = {"exploration.policy": "epsilon-greedy", "exploration.epsilon": 1}
    algorithm = Algorithm("a", version="1", features=GRAPH, policies=RULES[:1], hyperparameters=explore)
    responses = [pipeline.response(without_package(algorithm), {"id": number, "actions": SKUS}) for number in range(40)]
    assert {response["ranking"][0]["id"] for response in responses} == set("ace")
    assert [entry["probability"] for entry in responses[0]["ranking"]] == pytest.approx([1 / 3, 1 / 2, 1])
    assert responses[0]["error"]["code"] == "no_parameters"


def test_rules_are_set_on_a_package_without_training_and_hold_for_a_degraded_response_too(toy_package, tmp_path):
    algorithm, changes = load_algorithm(toy.SOURCE), {"policies": [{"rule": "at-most", "count": 1, "of": "brand"}]}
    ruled = pack(algorithm, Package(toy_package), tmp_path / "p.zip", hyperparameters=changes)
    request = toy.request(1) | {"actions": [{"id": f"i{number}"} for number in range(20)]}
    for trouble, status in ((None, "ok"), ("divide", "degraded")):
        response = Ranker(algorithm, ruled).rank(request | {"shared": {"trouble": trouble}})
        assert (response.status, sorted(int(entry.id[1:]) % 5 for entry in response.ranking)) == (
            status,
            [0, 1, 2, 3, 4],
        )
    with pytest.raises(RankstreamError, match=r"model.depth takes training"):
        pack(algorithm, ruled, tmp_path / "q.zip", hyperparameters={"model.depth": 2})


def test_a_rule_that_fails_degrades_its_request_by_name(toy_data, tmp_path):
    algorithm = Algorithm(
        "toy", version="1", features=load_algorithm(toy.SOURCE).graph, policies=[Filter(keep="shared.trouble")]
    )
    failed, fine = Ranker(algorithm, train(algorithm, toy_data, tmp_path / "p.zip")).rank_many(
        [toy.request(1, trouble="false"), toy.request(2)]
    )
    assert "rule 1 (Filter) failed on request 1: got 'false', expected a number" in failed.error.message
    assert (fine.status, fine.ranking) == ("ok", [])


def test_a_model_learns_what_suits_each_slot(tmp_path):
    graph = FeatureGraph(action=Sku, slot=Tile)
    graph.numerical("wide", graph.slot.wide)
    graph.numerical("flag", graph.action.flag)
    graph.numerical("order", rank_in_request(graph.action.score))
    algorithm = Algorithm(
        "slots", version="1", features=graph, model=CatBoost("RMSE", iterations=50, learning_rate=0.5)
    )
    actions = [{"id": name, "flag": name < "c", "score": -ord(name)} for name in "abcd"]
    slots, examples = [{"id": "row"}, {"id": "hero", "wide": True}, {}], []
    for number in range(200):
        shown = dict(
            zip(np.random.default_rng(number).permutation(list("abcd")).tolist(), ("row", "hero", 2), strict=False)
        )
        liked = [{"action": name, "event": "click"} for name, slot in shown.items() if (name < "c") == (slot == "hero")]
        ranking = [{"id": name, "slot": slot} for name, slot in shown.items()]
        examples.append({"id": number, "actions": actions, "slots": slots, "ranking": ranking, "outcomes": liked})
    ranker = Ranker(algorithm, train(algorithm, toy.write_data(tmp_path, examples), tmp_path / "p.zip"))
    request = {"id": 1, "actions": actions, "slots": slots}
    ranking, audit = ranker.rank(request).ranking, ranker.audit(request)
    assert [(entry.slot, entry.id < "c", round(entry.score)) for entry in ranking] == [
        ("row", False, 1),
        ("hero", True, 1),
        (2, False, 1),
    ]
    assert (audit.features["order"], sum(audit.features["wide"])) == ([1, 2, 3, 4], 1)
    assert ranker.rank({"id": 2, "actions": actions}).status == "ok"
    with pytest.raises(RankstreamError, match="the limits are 1000 slots"):
        RequestDecoder(Request, graph).convert(request | {"slots": [{}] * 1001})


def test_position_as_a_feature_takes_the_position_bias_out(tmp_path):
    """`a` is clicked less than `b` in any place, but was nearly always on top."""
    generator, examples = np.random.default_rng(0), []
    for number in range(3000):
        order = "ab" if generator.random() < 0.9 else "ba"
        clicked = [
            name
            for name, seen in zip(order, (1, 0.2), strict=True)
            if generator.random() < seen * (0.3 if name == "a" else 0.6)
        ]
        outcomes = [{"action": name, "event": "click"} for name in clicked]
        examples.append(
            {
                "id": number,
                "actions": [{"id": "a"}, {"id": "b"}],
                "ranking": [{"id": n} for n in order],
                "outcomes": outcomes,
            }
        )
    graph = FeatureGraph(action=Action)
    graph.categorical("item", graph.action.id)
    graph.numerical("position", graph.position)
    algorithm, data = (
        Algorithm("bias", version="1", features=graph, model=CatBoost("Logloss", iterations=100, learning_rate=0.2)),
        toy.write_data(tmp_path, examples),
    )

    def scores(on):
        ranker = Ranker(
            algorithm, train(algorithm, data, tmp_path / "p.zip", hyperparameters={"features.position": on})
        )
        return {entry.id: entry.score for entry in ranker.rank(examples[0]).ranking}

    assert list(scores(False)) == ["a", "b"]
    assert scores(True) == pytest.approx({"a": 0.3, "b": 0.6}, abs=0.07)
