"""Backtests and evaluations against what a team serves today, and by several objectives."""

import json
import random

import lightgbm
import numpy as np
import pytest

import rankstream
from rankstream import RankstreamError
from rankstream.models.packages.package import Package
from tests.support import toy
from tests.support.cluster import run

LATE = toy.START_MS + 170_000
QUICK = {"processes": 1, "cache": "none"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A model of relevance alone, whose file does not name its feature."""
    relevance = np.linspace(0, 1, 300)[:, None]
    model = lightgbm.train({"verbosity": -1, "num_threads": 1}, lightgbm.Dataset(relevance, relevance[:, 0]), 30)
    model.save_model(path := tmp_path_factory.mktemp("served") / "served.txt")
    return path


def test_a_model_s_file_is_the_one_to_beat_and_is_tested_only_after_its_training(served, toy_data):
    options = ["--against", served, "--features", "relevance", "--trained-until", LATE - 20_000, "--processes", 1]
    report = json.loads(run("backtest", toy.SOURCE, "--data", toy_data, *options, "--json").stdout)
    assert [window["train_examples"] for window in report["windows"]] == [150, 166, 183]
    verdict = report["differences"][0]
    assert (verdict["candidate"], verdict["against"], verdict["verdict"]) == ("toy", "served.txt", "better")
    with pytest.raises(RankstreamError, match=r"trained_until: .*does not say when its training data ended"):
        rankstream.backtest(toy.SOURCE, toy_data, against=served, features=["relevance"])


def test_a_package_is_tested_as_it_is_with_its_own_code(toy_data, toy_package, tmp_path):
    rankstream.train(
        toy.SOURCE,
        toy_data,
        package := tmp_path / "old.zip",
        until=LATE - 10_000,
        hyperparameters={"features.price": False, "features.half_price": False},
    )
    new = toy.variant(tmp_path, ('version="1"', 'version="2"'))
    result = rankstream.backtest(new, toy_data, against=package, against_code=toy.SOURCE, windows=1, **QUICK)
    assert (result.verdict, result.report.windows[0].test_examples) == ("too little data", 20)
    result = rankstream.backtest(toy.SOURCE, toy_data, against=Package(package), **QUICK)
    assert (result.verdict, sum(result.to_arrow("windows")["test_examples"].to_pylist())) == ("better", 40)
    for options in ({"against": toy_package}, {"against": package, "test_from": toy.START_MS + 100_000}):
        with pytest.raises(RankstreamError, match="can be tested only after that"):
            rankstream.backtest(toy.SOURCE, toy_data, **options, **QUICK)
    with pytest.raises(RankstreamError, match="needs version 1 of toy"):
        rankstream.backtest(new, toy_data, against=package)


def test_a_model_s_file_is_evaluated_on_the_examples_after_its_training(served, tmp_path):
    def example(number):
        request, first = toy.request(number, 2), number % 2
        shown = request["actions"][first]
        outcomes = [{"action": shown["id"], "event": "click"}] * (shown["relevance"] > 0.5)
        facts = {"ranking": [{"id": shown["id"], "probability": 0.5}], "outcomes": outcomes}
        return request | facts | {"timestamp": toy.START_MS + 1000 * number}

    data = toy.write_data(tmp_path, map(example, range(1200)))
    report = rankstream.evaluate(toy.SOURCE, data, model=served, features=["relevance"], trained_until=LATE).report
    assert report.examples == 1030
    assert report.doubly_robust.low < 0.75 < report.doubly_robust.high
    with pytest.raises(RankstreamError, match="trained_until: give a time"):
        rankstream.evaluate(toy.SOURCE, data, model=served, features=["relevance"], trained_until=2026)
    package = rankstream.train(toy.SOURCE, data, tmp_path / "p.zip", until=LATE, allow_leaks=True, processes=1)
    assert rankstream.evaluate(toy.SOURCE, data, package, since=toy.START_MS).report.examples == 1030
    run(
        "pack",
        toy.SOURCE,
        "--model",
        f"main={served}",
        "--features",
        "relevance",
        "--data",
        data,
        "-o",
        tmp_path / "q.zip",
    )
    with pytest.raises(RankstreamError, match="does not say when its training data ended"):
        rankstream.evaluate(toy.SOURCE, data, tmp_path / "q.zip")


def test_a_model_s_features_get_the_hyperparameters_and_no_two_contenders_share_a_name(served, toy_data, tmp_path):
    signed = toy.variant(
        tmp_path, ("graph.action.relevance)", 'graph.action.relevance * graph.hyperparameter("sign", -1))')
    )
    options = {"against": served, "features": ["relevance"], "trained_until": LATE, "windows": 1} | QUICK
    metrics = rankstream.backtest(
        signed, toy_data, hyperparameters={"sign": 1, "features.relevance": False}, **options
    ).report.results
    assert metrics[2].metrics["auc"] > 0.7
    with pytest.raises(RankstreamError, match="two contenders are named 'toy'"):
        rankstream.backtest(toy.SOURCE, toy_data, tries={"toy": {"model.depth": 2}})


def test_the_gate_is_on_one_objective_and_guards_watch_the_others(tmp_path):
    def example(number):
        logged = toy.request(number) | {"timestamp": toy.START_MS + 1000 * number}
        clicked = [action["id"] for action in logged["actions"] if action["relevance"] > 0.6]
        dearest = max(
            (a["id"] for a in logged["actions"]),
            key=lambda name: toy.price(int(name[1:])) * (int(name[1:]) < toy.ITEMS),
        )
        orders = [{"action": dearest, "event": "Order", "value": 0.3}] * (random.Random(number).random() < 0.8)
        return logged | {"outcomes": [{"action": name, "event": "click"} for name in clicked] + orders}

    data, blind = (
        toy.write_data(tmp_path, map(example, range(400))),
        {"features.*price": False, "features.brand*": False},
    )
    options = {"tries": {"blind": blind}, "objective": "click", "windows": 2, "allow_leaks": True, "allow_slowdown": 9}
    result = rankstream.backtest(toy.SOURCE, data, guards={"order": 1, "order:value": 0}, **options, **QUICK)
    verdicts = {difference.metric: difference.verdict for difference in result.report.decisive}
    assert verdicts == {"click ndcg@10": "no clear difference", "order ndcg@10": "worse", "order:value dcg@10": "worse"}
    (failure,) = result.report.failures
    assert failure.startswith("blind is worse than toy: order:value dcg@10")
    with pytest.raises(RankstreamError, match="no test example has the event 'ordr'; did you mean 'order'"):
        rankstream.backtest(toy.SOURCE, data, guards="ordr", windows=1, **QUICK)
