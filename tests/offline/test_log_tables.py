"""No example may see its own outcome, or a later one."""

import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from rankstream import Algorithm, CatBoost, Count, Ranker, Sum, train
from rankstream.features import smoothed_rate
from rankstream.offline.data.log import Log
from rankstream.offline.materialize import log_events
from rankstream.offline.materialize.dataset import build_dataset
from rankstream.offline.materialize.materializer import Materializer
from tests.features.harness import new_graph, request
from tests.support import toy


def counting(key=lambda graph: graph.action.id):
    graph = new_graph()
    row = graph.log_table("stats", key=key(graph), shown=Count(), clicks=Count("click"), spent=Sum("order"))[key(graph)]
    graph.numerical("rate", smoothed_rate(row.clicks, row.shown, prior=0.3, weight=2))
    for column in ("shown", "clicks", "spent"):
        graph.numerical(row[column], name=column)(lambda value: value or 0)
    return Algorithm("counting", version="1", features=graph, model=CatBoost(iterations=5))


def dataset(algorithm, examples):
    with tempfile.TemporaryDirectory() as folder:
        return build_dataset(Materializer(algorithm, Log(toy.write_data(Path(folder), examples)), Path(folder)), print)


def click_rate_auc(timed):
    """On outcomes that are pure chance, the rate can predict a label only by having seen it."""
    generator, examples = random.Random(0), []
    for number in range(1000):
        shown = generator.sample(range(1500), 10)
        outcomes = [{"action": item, "event": "click"} for item in shown if generator.random() < 0.3]
        time = toy.START_MS + number // 3 if timed else None
        examples.append(request(*shown, id=number, timestamp=time) | {"outcomes": outcomes})
    generator.shuffle(examples)
    built = dataset(counting(), examples)
    assert built.inputs.numbers[:, 0].std() > 0.05
    return roc_auc_score(built.labels, built.inputs.numbers[:, 0])


def assert_no_leak(timed):
    assert click_rate_auc(timed) == pytest.approx(0.5, abs=0.02), "leak"


@pytest.mark.parametrize("timed", [True, False])
def test_the_click_rate_cannot_predict_random_outcomes(timed):
    assert_no_leak(timed)


@pytest.mark.parametrize("leak", [lambda time_ms, request_ms: request_ms, lambda time_ms, request_ms: 0])
def test_a_leaky_variant_fails_that_test(monkeypatch, leak):
    monkeypatch.setattr(log_events, "event_time_ms", leak)
    with pytest.raises(AssertionError, match="leak"):
        assert_no_leak(timed=True)


moments = st.integers(0, 6)
outcomes = st.fixed_dictionaries(
    {
        "event": st.sampled_from(["click", "order", "other"]),
        "value": st.integers(1, 5),
        "timestamp": st.none() | moments,
    }
)
shown = st.dictionaries(st.sampled_from("abc"), st.lists(outcomes, max_size=2), min_size=1)


@settings(max_examples=60)
@given(st.lists(st.tuples(moments, st.sampled_from(["north", "south", None]), shown), min_size=1, max_size=8))
def test_each_example_sees_exactly_what_was_known_before_it(log):
    examples = [
        request(*items, timestamp=time, region=region)
        | {"outcomes": [outcome | {"action": item} for item, own in items.items() for outcome in own]}
        for time, region, items in log
    ]
    expected = []
    for now, region, items in log:
        for item in items:
            earlier = [
                own[item] for time, place, own in log if time < now and region and place == region and item in own
            ]
            known = [outcome for own in earlier for outcome in own if (outcome["timestamp"] or 0) <= now]
            clicks = sum(outcome["event"] == "click" for outcome in known)
            expected.append([len(earlier), clicks, sum(o["value"] for o in known if o["event"] == "order")])
    built = dataset(counting(lambda graph: (graph.shared.region, graph.action.id)), examples)
    np.testing.assert_array_equal(built.inputs.numbers[:, 1:], expected)


@pytest.mark.parametrize(("until", "shown", "clicks"), [(None, 30, 30), (2000, 20, 18)])
def test_the_package_holds_the_table_as_it_stood_at_the_end(tmp_path, until, shown, clicks):
    examples = [
        request("a", "b", timestamp=time) | {"outcomes": [{"action": "a", "event": "click", "timestamp": time + 250}]}
        for time in range(0, 3000, 100)
    ]
    algorithm = counting()
    package = train(algorithm, toy.write_data(tmp_path, examples), tmp_path / "p.zip", until=until)
    features = Ranker(algorithm, package).audit(request("a", "b", "new")).features
    assert (features["shown"], features["clicks"]) == ([shown, shown, 0], [clicks, 0, 0])
