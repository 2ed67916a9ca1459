import json
import random

import msgspec
import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from rankstream import Ranker, RankstreamError, train
from rankstream.offline.backtest.backtester import Backtest, backtest, contenders_of, open_window_runner
from rankstream.offline.backtest.comparison import Comparison, Gate, worsening
from rankstream.offline.backtest.measurement import Measured, MetricSettings
from rankstream.offline.backtest.tuner import Tuner
from rankstream.offline.backtest.windows import Schedule, plan_windows
from rankstream.offline.data.log import Log
from rankstream.offline.materialize.runners import Runner
from rankstream.offline.progress import no_progress
from tests.support import toy
from tests.support.cluster import run

DAMAGED = {"damaged": {"features.relevance": False}}


def asking(*sources, tries=None, metric_settings=None, **settings):
    contenders = contenders_of(sources or [toy.SOURCE], {}, tries or {})
    return Backtest(contenders, MetricSettings(contenders[0].code, **metric_settings or {}), **settings)


def timeless(report):
    results = [msgspec.structs.replace(one, cost_us=None) for one in report.results]
    return msgspec.structs.replace(report, results=results, reused=0, created=0, data="", failures=[], passed=None)


def at(second):
    return toy.START_MS + 1000 * second


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Schedule(), [(140, 20), (160, 20), (180, 20)]),
        (Schedule(windows=2, test_ms=30_000, lag_ms=10_000), [(130, 30), (160, 30)]),
        (Schedule(test_from=at(100), until=at(170), test_ms=40_000, train_ms=50_000), [(50, 40), (50, 30)]),
        (Schedule(test_from=at(150)), [(150, 50)]),
    ],
)
def test_windows(toy_data, schedule, expected):
    windows = plan_windows(Log(toy_data), schedule)
    assert [(one.train_examples, one.test_examples) for one in windows] == expected
    assert all(one.train.until + (schedule.lag_ms or 0) == one.test.since == one.train.known_by for one in windows)


def test_a_window_with_no_past_says_so(toy_data):
    with pytest.raises(RankstreamError, match=r"nothing to train on .* the log runs from 2023-11-14 22:13:20 to"):
        plan_windows(Log(toy_data), Schedule(test_ms=86_400_000))


def test_its_figure_is_what_train_and_rank_give(toy_data, tmp_path):
    report = backtest(asking(schedule=Schedule(test_from=at(150))), toy_data)
    ranker, scores = Ranker(toy.SOURCE, train(toy.SOURCE, toy_data, tmp_path / "p.zip", until=at(150))), []
    for example in map(toy.example, range(150, 200)):
        clicked = {outcome["action"] for outcome in example["outcomes"]}
        if any(gains := [entry.id in clicked for entry in ranker.rank(example).ranking]):
            scores.append(ndcg_score([gains], [-np.arange(len(gains))], k=10))
    assert [one.name for one in report.results] == ["shown order", "popularity", "toy"]
    assert report.results[-1].metrics["ndcg@10"] == pytest.approx(np.mean(scores))
    assert (report.requests, report.left_out, report.passed) == (len(scores), 50 - len(scores), True)


def test_an_outcome_that_came_during_the_test_is_not_trained_on(tmp_path):
    examples = [toy.example(number) for number in range(200)]
    for example in examples:
        example["outcomes"] = [outcome | {"timestamp": at(500)} for outcome in example["outcomes"]]
    with pytest.raises(RankstreamError, match=r"toy, training for the window from .*every action's reward is 0"):
        backtest(asking(), toy.write_data(tmp_path, examples))


@pytest.mark.slow
def test_a_damaged_candidate_is_stopped_and_segments_and_users_are_told_apart(toy_data):
    metric_settings = {"segments": ("region",), "diverse_by": "items.brand", "k": 3}
    report = backtest(asking(tries=DAMAGED, metric_settings=metric_settings), toy_data)
    assert report.failures[0].startswith("damaged is worse than toy: ndcg@3 -0.")
    assert {one.value for one in report.segments} == {"north", "south"}
    assert sum(one.requests for one in report.segments) == 60
    assert 0.6 < report.results[-1].metrics["diversity"] < 1
    one_user = backtest(asking(metric_settings={"user": "email"}), toy_data)
    assert one_user.failures == ["toy can be compared on 1 users or requests in ndcg@10, and a verdict needs 30"]


@pytest.mark.slow
def test_leaking_constant_and_missing_features_are_named(tmp_path):
    examples = [toy.example(number) for number in range(200)]
    for example in examples:
        clicked = {outcome["action"] for outcome in example["outcomes"]}
        del example["shared"]["region"]
        for action in example["actions"]:
            action["relevance"] = 30 if action["id"] in clicked else None
    report = backtest(asking(), toy.write_data(tmp_path, examples))
    assert "seems to leak" in report.failures[-1]
    assert [leak.feature for leak in report.results[-1].leaks] == ["relevance"]
    assert backtest(asking(gate=Gate(allows_leaks=True)), tmp_path).passed
    warnings = "\n".join(report.results[-1].warnings)
    assert "'relevance' seems to leak the outcome (688 of the 688 actions for which it is present" in warnings
    assert "the same in every example: fragile" in warnings
    assert "missing or 0 in every example: region" in warnings
    assert "price" not in warnings


@pytest.mark.slow
def test_a_rerun_resumes_and_a_change_of_code_or_data_does_not(tmp_path):
    data, cache = toy.write_data(tmp_path / "data"), tmp_path / "cache"

    def interrupt(stage, done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        backtest(asking(), data, cache=cache, progress=interrupt)
    resumed = backtest(asking(), data, cache=cache)
    assert resumed.reused == 2
    assert timeless(resumed) == timeless(backtest(asking(), data))
    changed = toy.variant(tmp_path, ("price / 2", "price / 3"))
    assert backtest(asking(toy.SOURCE, changed), data, cache=cache).reused == 9
    toy.write_items(data / "tables/items.csv", markup=1)
    assert backtest(asking(), data, cache=cache).reused == 0


def measured(values, units):
    return [
        Measured({"ndcg@10": values.astype(np.float32).tobytes()}, {}, None, [], [], None, units.tobytes(), [], [], {})
    ]


def gate_pass_rate(drop, by_user):
    """Each user likes one of the two more, which resampling requests would take for evidence."""
    passed = 0
    for seed in range(300):
        generator, users = np.random.default_rng(seed), np.arange(80).repeat(8)
        old = generator.random(len(users))
        new = old - drop + generator.normal(0, 0.05, 80)[users] + generator.normal(0, 0.05, len(users))
        units = users if by_user else np.arange(len(users))
        comparison = Comparison({"old": measured(old, units), "new": measured(new, units)}, measured(old, units), None)
        passed += not worsening("new", "ndcg@10", comparison.difference("new", "old", "ndcg@10"), 0)
    return passed / 300


@pytest.mark.long
def test_over_many_seeds_the_gate_passes_equals_at_its_stated_rate_and_stops_a_worse_one():
    assert gate_pass_rate(0, by_user=True) == pytest.approx(0.975, abs=0.02)
    assert gate_pass_rate(0.03, by_user=True) < 0.02
    assert gate_pass_rate(0, by_user=False) < 0.9


def test_the_gate_s_allowances(toy_data):
    report = backtest(asking(tries=DAMAGED, gate=Gate(allowed_drop=0.9, allowed_slowdown=0)), toy_data)
    (failure,) = report.failures
    assert "times as much a request; 0 is allowed" in failure


@pytest.mark.slow
def test_tuning_finds_the_better_setting_and_never_reads_the_last_window(tmp_path):
    def tuned(examples):
        asked, data = asking(), toy.write_data(tmp_path, examples)
        with open_window_runner(data, asked.metric_settings, Runner(), None, no_progress) as window_runner:
            tuner = Tuner(window_runner, asked.contenders[0], Schedule(), None)
            return tuner.search(["features.relevance=true|false", "model.depth=2..4"], 6, 0), tuner.ablate(
                ["relevance", "region"]
            )

    examples = [toy.example(number) for number in range(200)]
    search, ablation = tuned(examples)
    assert [trial.settings["features.relevance"] for trial in search.trials][::5] == [True, False]
    assert [(one.name, one.difference.verdict) for one in ablation.trials][1] == ("without relevance", "worse")
    for example in examples[180:]:
        example["outcomes"] = [{"action": random.Random(0).choice(example["actions"])["id"], "event": "click"}]
        example["shared"]["trouble"] = "divide"
    assert tuned(examples) == (search, ablation)


@pytest.mark.slow
def test_a_cached_window_never_outlives_a_variable_or_a_file_that_the_algorithm_reads(toy_data, tmp_path):
    reading = 'SCALE = float(os.environ["SCALE"]) * float(open(__file__.replace("variant.py", "scale.txt")).read())\n'
    source = toy.variant(tmp_path, ("graph = ", reading + "graph = "), ("price / 2", "price * SCALE"))

    def reused(variable, content):
        (tmp_path / "scale.txt").write_text(content)
        options = ["--data", toy_data, "--cache", tmp_path / "cache", "--windows", 1, "--processes", 1, "--json"]
        return json.loads(run("backtest", source, *options, env={"SCALE": variable}).stdout)["reused"]

    assert [reused(*given) for given in [("1", "1"), ("1", "1"), ("2", "1"), ("1", "2")]] == [0, 3, 0, 0]
