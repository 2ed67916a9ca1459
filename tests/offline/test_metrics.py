import doctest

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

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
