"""Estimates against a simulator whose truth is known."""

from itertools import zip_longest

import numpy as np
import pytest

from rankstream import Action, Algorithm, FeatureGraph, RankstreamError
from rankstream.offline.data.column_types import Conventions
from rankstream.offline.data.log import WHOLE, Log
from rankstream.offline.data.logged import Logged
from rankstream.offline.importers.open_bandit import import_open_bandit
from rankstream.offline.learning.estimators import evaluate
from rankstream.offline.learning.evaluation import evaluate_candidate
from rankstream.ranking.algorithms.model import total_value
from rankstream.ranking.messages.requests import Example, Outcome, Shown, with_columns
from rankstream.ranking.slate.builder import SlateBuilder
from rankstream.ranking.slate.exploration import Exploration
from rankstream.ranking.slate.policy import place

APPEAL, ATTENTION = np.array([0.2, 0.3, 0.5, 0.7]), (1, 0.6)
ACTIONS = tuple(map(Action, range(4)))
OLD, NEW = -APPEAL, APPEAL
LOGGING = Exploration("epsilon-greedy", 0.8)


def simulated(seed, count, logging=LOGGING):
    generator, log = np.random.default_rng(seed), []
    for number in range(count):
        example = Example(id=f"{seed}-{number}", actions=ACTIONS, top_k=2, shared={})
        slate = place(SlateBuilder(with_columns(example), OLD, ()), logging, example.id)
        example.ranking = tuple(
            Shown(*entry[:1], probability=entry[1]) for entry in zip_longest(slate.actions, slate.probabilities)
        )
        clicks = generator.random(2) < APPEAL[slate.actions] * ATTENTION
        outcomes = {
            action: [Outcome(action, "click")] * int(hit) for action, hit in zip(slate.actions, clicks, strict=True)
        }
        log.append(Logged(example, "", number, outcomes))
    return log


def estimated(log, exploration, top, scores=NEW):
    return evaluate(
        [(log, log)],
        lambda batch: [SlateBuilder(with_columns(one.example), scores, ()) for one in batch],
        exploration,
        total_value,
        top,
    )


@pytest.mark.long
def test_the_intervals_cover_the_true_value_about_95_times_in_100():
    exploration, covered = Exploration("epsilon-greedy", 0.4), []
    first = np.array([0.1, 0.1, 0.1, 0.7])
    rests = [np.delete(APPEAL, action) for action in range(4)]
    truth = first @ APPEAL + 0.6 * first @ [0.4 * rest.mean() + 0.6 * rest.max() for rest in rests]
    for seed in range(100):
        found = estimated(simulated(seed, 300), exploration, 2)
        covered.append(
            [one.low <= truth <= one.high for one in (found.ips, found.snips, found.doubly_robust, found.logged)]
        )
    assert np.mean(covered, axis=0).tolist() == pytest.approx([0.95, 0.95, 0.95, 0], abs=0.045)


def test_the_logging_policy_itself_has_weights_of_one():
    found = estimated(simulated(0, 300), LOGGING, 2, OLD)
    assert (found.ips.value, found.snips.value) == pytest.approx((found.logged.value,) * 2)
    assert (found.effective_sample_size, found.refusal) == (pytest.approx(300), None)


def test_the_doubly_robust_estimate_has_the_narrower_interval_where_scores_predict_rewards():
    found = estimated(simulated(0, 2000), Exploration(), 1)
    assert found.doubly_robust.low < APPEAL.max() < found.doubly_robust.high
    assert found.doubly_robust.high - found.doubly_robust.low < 0.7 * (found.ips.high - found.ips.low)


def test_thin_overlap_is_refused():
    assert (
        "overlaps the candidate too little"
        in estimated(simulated(0, 500, Exploration("epsilon-greedy", 0.05)), Exploration(), 1).refusal
    )
    never_explored = simulated(0, 500, Exploration("epsilon-greedy", 0))
    assert "shows what the log never could" in estimated(never_explored, Exploration("epsilon-greedy", 1), 1).refusal
    with pytest.raises(RankstreamError, match="none of the 9 examples has a ranking with `probability`"):
        estimated(simulated(0, 9, Exploration()), Exploration(), 1)


# From obp 0.5.7, by scripts/check-obp: InverseProbabilityWeighting, its self-normalised form, and DoublyRobust.
OBP = {
    ("bts", "uniform"): (0.0023596395168460067, 0.0023337138931617337, 0.0023715462166488364),
    ("bts", "pinned"): (0.0046831858057444576, 0.004864213812926591, 0.005100533249528899),
    ("random", "uniform"): (0.0038, 0.0038, 0.003806870583470938),
    ("random", "pinned"): (0.008, 0.008695652173913044, 0.0073909090909090895),
}


@pytest.mark.parametrize("campaign", ["bts", "random"])
def test_open_bandit_estimates_equal_obp_s(public_data, tmp_path, campaign):
    import_open_bandit([public_data / "open-bandit" / campaign], tmp_path, Conventions())
    algorithm = Algorithm("bandit", version="1", features=FeatureGraph(action=Action))
    candidates = {
        "uniform": {"exploration": {"policy": "epsilon-greedy", "epsilon": 1}},
        "pinned": {
            "policies": [{"rule": "pin", "action": item, "position": at} for at, item in enumerate((61, 49, 7), 1)]
        },
    }
    for (own, name), expected in OBP.items():
        if own == campaign:
            found = evaluate_candidate(algorithm, None, Log(tmp_path), WHOLE, changes=candidates[name])
            assert (found.ips.value, found.snips.value, found.doubly_robust.value) == pytest.approx(expected, rel=1e-7)
