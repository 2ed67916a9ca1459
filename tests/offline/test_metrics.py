import doctest
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import (
    average_precision_score,
    label_ranking_average_precision_score,
    log_loss,
    ndcg_score,
    roc_auc_score,
)

from rankstream.offline import metrics


def test_the_documented_example():
    assert doctest.testmod(metrics) == (0, 1)


@given(st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=15), min_size=1, max_size=5), st.integers(0, 99))
def test_ndcg_equals_scikit_learn_s_over_the_rewarded_requests(requests, seed):
    generator = np.random.default_rng(seed)
    scores = [generator.random(len(gains)) for gains in requests]
    expected = [ndcg_score([gains], [own], k=10) for gains, own in zip(requests, scores, strict=True) if any(gains)]
    groups = np.repeat(np.arange(len(requests)), list(map(len, requests)))
    result = metrics.ndcg(np.concatenate(requests), np.concatenate(scores), groups)
    mean = pytest.approx(np.mean(expected)) if expected else None
    assert result == (mean, len(expected), len(requests) - len(expected))


def each(requests, metric, *, needs_both=False):
    return [
        metric(np.array(gains) > 0, scores) if any(gains) and not (needs_both and all(gains)) else np.nan
        for gains, scores in requests
    ]


def ranked(requests):
    gains, scores = map(np.concatenate, zip(*requests, strict=True))
    return metrics.Rankings(gains, scores, np.repeat(np.arange(len(requests)), [len(own) for own, _ in requests]))


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12), min_size=1, max_size=4), st.integers(0, 99))
def test_the_other_metrics_equal_scikit_learn_s(requests, seed):
    generator = np.random.default_rng(seed)
    distinct = [(gains, generator.random(len(gains))) for gains in requests]
    tied = [(gains, generator.integers(3, size=len(gains)) / 3) for gains in requests]

    def reciprocal_rank(hits, scores):
        return label_ranking_average_precision_score([scores == scores[hits].max()], [scores])

    np.testing.assert_allclose(ranked(distinct).average_precision(), each(distinct, average_precision_score))
    np.testing.assert_allclose(ranked(distinct).reciprocal_rank(), each(distinct, reciprocal_rank))
    np.testing.assert_allclose(ranked(tied).auc(), each(tied, roc_auc_score, needs_both=True), atol=1e-12)
    losses = [log_loss(np.array(gains) > 0, scores, labels=[False, True]) for gains, scores in distinct]
    np.testing.assert_allclose(ranked(distinct).log_loss(), losses)


@given(
    st.lists(st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 2)), min_size=2, max_size=5), min_size=1, max_size=3)
)
def test_tied_actions_get_the_mean_over_all_their_orders(requests):
    def measured(requests):
        rankings = ranked([tuple(np.array(own, float) for own in zip(*pairs, strict=True)) for pairs in requests])
        return np.array([rankings.ndcg(3), rankings.average_precision(), rankings.reciprocal_rank(), rankings.auc()])

    def over_all_orders(pairs):
        orders = [[(gain, score + at / 10) for at, (gain, score) in enumerate(own)] for own in permutations(pairs)]
        return measured(orders).mean(axis=1)

    np.testing.assert_allclose(measured(requests).T, list(map(over_all_orders, requests)), atol=1e-12)


def test_a_hidden_action_costs_more_the_higher_it_is():
    rankings = ranked([(gains, [3.0, 2, 1]) for gains in ([1, 0, -1], [1, -1, 0], [0, -1, 1], [-1, 1, 0], [-1, 0, 1])])
    ndcg = rankings.ndcg(10)
    assert (ndcg[0], *(np.diff(ndcg[[0, 1, 3, 4]]) < 0)) == (1, True, True, True)
    np.testing.assert_allclose(rankings.auc(), [1, 2 / 3, 1 / 3, 1 / 3, 0])
    assert ranked([([0, -1], [2.0, 1]), ([-1, 0], [2.0, 1])]).ndcg(10).tolist() == [1, 0]


def test_a_request_with_no_click_or_one_action_is_left_out_and_counted():
    values = ranked([([0, 1], [2.0, 1.0]), ([0, 0], [2.0, 1.0]), ([1], [1.0])]).ndcg(10)
    assert metrics.mean_of(values) == (pytest.approx(1 / np.log2(3)), 1, 2)


def test_the_calibration_error_is_the_known_bias():
    generator = np.random.default_rng(0)
    chances = generator.random(100_000) * 0.5
    hits = generator.random(len(chances)) < chances
    errors = [metrics.calibration_error(ranked([(hits * 1.0, chances + bias)]).calibration()) for bias in (0, 0.1)]
    assert errors == pytest.approx([0, 0.1], abs=0.005)


def test_diversity_and_evenness():
    requests = [([0] * 4, [4.0, 3, 2, 1])] * 3
    codes = np.array([1, 1, 2, 3, 1, 2, 3, 1, 1, 0, 0, 2])
    np.testing.assert_allclose(ranked(requests).diversity(codes, 3), [2 / 3, 1, np.nan])
    assert [metrics.evenness(np.array(counts)) for counts in ([5, 5, 5, 5], [0, 9, 0, 0])] == [1, 0.25]
