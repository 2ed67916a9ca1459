"""Weights, decay by age, and position bias against the simulator's known one."""

import numpy as np
import pytest

from rankstream import (
    Action,
    Algorithm,
    CatBoost,
    FeatureGraph,
    LightGBM,
    Ranker,
    RankstreamError,
    Struct,
    XGBoost,
    train,
)
from rankstream.demo.simulator import Shop, position_bias
from rankstream.offline.data.log import WHOLE, Log
from rankstream.offline.training.position_bias import estimate_position_bias
from rankstream.ranking.slate.exploration import Exploration
from tests.support import toy

SHOWN = 4
DAY_MS = 86_400_000


def explored(number, order, random):
    places, chances = Exploration("epsilon-greedy", 0.7).order(-np.arange(SHOWN, dtype=float), SHOWN, number)
    return [{"id": order[at], "probability": chance} for at, chance in zip(places, chances.tolist(), strict=True)]


def shuffled(number, order, random):
    return [{"id": order[at], "propensity": 1 / SHOWN} for at in random.permutation(SHOWN)]


def swapped(number, order, random):
    order, other = list(order), random.integers(SHOWN)
    order[0], order[other] = order[other], order[0]
    return [{"id": name} for name in order]


def never_changed(number, order, random):
    return [{"id": name} for name in order]


@pytest.fixture(scope="module")
def visits():
    """The chances are raised, so that few visits give enough clicks."""
    shop = Shop(200)
    return shop, [{name: chance**0.3 for name, chance in shop.visit(SHOWN, 0)[1].items()} for _ in range(8000)]


def logged(folder, visits, policy):
    (shop, appeals), random, examples = visits, np.random.default_rng(0), []
    for number, chances in enumerate(appeals):
        order = sorted(chances, key=chances.get, reverse=True)
        ranking = policy(number, order, random)
        outcomes = shop.clicks(chances, [entry["id"] for entry in ranking])
        examples.append({"id": number, "actions": [{"id": a} for a in order], "ranking": ranking, "outcomes": outcomes})
    return Log(toy.write_data(folder, examples))


@pytest.mark.parametrize("policy", [explored, shuffled, swapped])
def test_the_estimated_bias_is_the_simulator_s(policy, visits, tmp_path):
    estimate = estimate_position_bias(logged(tmp_path, visits, policy), WHOLE)
    assert estimate == pytest.approx(position_bias(SHOWN).tolist(), abs=0.06)


def test_a_log_with_no_randomness_cannot_show_its_bias(visits, tmp_path):
    with pytest.raises(RankstreamError, match="too little exploration"):
        estimate_position_bias(logged(tmp_path, visits, never_changed), WHOLE)


def test_a_ranker_s_own_top_two_are_no_swaps(visits, tmp_path):
    def top_two(number, order, random):
        return [{"id": order[at]} for at in random.permutation(SHOWN)[:2]]

    with pytest.raises(RankstreamError, match="too little exploration"):
        estimate_position_bias(logged(tmp_path, visits, top_two), WHOLE)


class Visit(Struct, frozen=True):
    worth: float = 1


def favourite(folder, model, chances_of, weight=None, **settings):
    """The action that a model puts first, after 600 daily visits that were all shown a and then b."""
    graph, random = FeatureGraph(shared=Visit, action=Action), np.random.default_rng(0)
    graph.numerical(graph.action.id, name="is_b")(lambda name: name == "b")
    asked = {"actions": [{"id": "a"}, {"id": "b"}]}
    examples = (
        {"id": day, "timestamp": toy.START_MS + day * DAY_MS, "shared": {"worth": 20 * (day % 4 == 0) + 1}}
        | {
            "outcomes": [
                {"action": a, "event": "click"}
                for a, p in zip("ab", chances_of(day), strict=True)
                if random.random() < p
            ]
        }
        | asked
        for day in range(600)
    )
    algorithm = Algorithm("weighted", version="1", features=graph, model=model, weight=weight)
    changes = {f"sample_weights.{name}": value for name, value in settings.items()} | {"validation": 0}
    package = train(algorithm, toy.write_data(folder, examples), folder / "p.zip", hyperparameters=changes, processes=1)
    return Ranker(algorithm, package).rank({"id": 1} | asked).ranking[0].id


MODELS = [
    CatBoost(iterations=30),
    CatBoost("Logloss", iterations=30),
    LightGBM(num_iterations=30),
    XGBoost(n_estimators=30),
]
CASES = {
    "weight": (
        lambda day: (0.1, 0.8) if day % 4 == 0 else (0.8, 0.2),
        {"weight": lambda example: example.shared.worth},
    ),
    "age": (lambda day: (0.1, 0.8) if day > 450 else (0.8, 0.2), {"half_life": "40d"}),
    "position": (lambda day: (0.4, 0.8 * 0.25), {"position_bias": [1, 0.25]}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("model", MODELS, ids=lambda model: str(next(iter(model.options.values()))))
def test_weights_change_what_is_learnt(model, case, tmp_path):
    chances_of, settings = CASES[case]
    assert favourite(tmp_path, model, chances_of) == "a"
    assert favourite(tmp_path, model, chances_of, **settings) == "b"
