"""Drift and skew in the simulated shop: in the `drift` command, in a worker's metrics, and in the alert."""

import gzip
import json
import re
import subprocess
from types import SimpleNamespace

import msgspec
import numpy as np
import pyarrow.compute
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstream import Ranker, pack, train
from rankstream.demo.shop import algorithm as shop
from rankstream.demo.simulator import Shop
from rankstream.features.runtime.stats import BatchStats
from rankstream.models.packages.distributions import SCORE, THRESHOLD, Distribution, as_numbers
from rankstream.models.packages.package import Package
from rankstream.offline.debugging.drift import drift_report
from rankstream.ranking.algorithms.loader import Code, load_algorithm
from rankstream.ranking.formats.decoder import decode_map
from rankstream.stream.pool.executor import Executor
from rankstream.stream.pool.protocol import RANK, Deployment, ProcessConfig, Work
from rankstream.stream.settings import Settings
from rankstream.stream.stores.stores import Stores
from rankstream.stream.telemetry.metrics import Metrics, WorkerStatus
from tests.support import pipeline, toy
from tests.support.cluster import run
from tests.support.servers import ROOT

SOURCE = ROOT / "examples/shop/algorithm.py"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, simulator = tmp_path_factory.mktemp("drift"), Shop(2_000)
    simulator.write(folder, 1_000, actions=10)
    package = train(shop.algorithm, folder, folder / "shop.zip", hyperparameters={"model.iterations": 30})
    table = simulator.catalogue()
    table = table.set_column(table.column_names.index("price"), "price", pyarrow.compute.multiply(table["price"], 100))
    pyarrow.parquet.write_table(table, folder / "cents.parquet")
    tables = {"catalogue": folder / "cents.parquet"}
    pack(shop.algorithm, package, folder / "cents.zip", tables=tables)

    def visits(count, without=None):
        requests = [simulator.request(10) for _ in range(count)]
        for request in requests:
            request["shared"].pop(without, None)
        return requests

    return SimpleNamespace(folder=folder, visits=visits, usual=folder / "shop.zip", cents=folder / "cents.zip")


def audits_of(package, requests, algorithm=shop.algorithm, bound=None):
    answers = pipeline.answers(bound or Ranker(algorithm, package).bound, *requests)
    return [decode_map(answer.audits[0]) for answer in answers]


def scraped(package_file, requests, folder):
    """A worker's drift metrics after these requests, from its own executor and its own metrics."""
    settings, package = Settings.resolve(redis="none", packages=str(folder)), Package(package_file)
    Stores(settings).put(package)
    executor, metrics = Executor(ProcessConfig((Code.of(SOURCE),), settings)), Metrics(["shop"])
    assert executor.prepare("shop", package.id) is None
    for start in range(0, len(requests), 32):
        records = [(msgspec.msgpack.encode(request), None) for request in requests[start : start + 32]]
        reply = executor.execute(Work(records, Deployment({"shop": package.id}, {}), RANK))
        metrics.count([], 0, reply.answers, reply.stats, reply.histograms)
    text = metrics.render(WorkerStatus(True, {}, 0, manifests={package.id: package.manifest})).decode()
    return dict(re.findall(r"^(rankstream_drift\S+) (\S+)$", text, re.MULTILINE))


@pytest.mark.parametrize(
    ("package", "without", "named"), [("cents", None, "price"), ("usual", "region", "region"), ("usual", None, None)]
)
def test_a_change_is_named_and_fires_the_alert(trained, promtool, tmp_path, package, without, named):
    package, requests = getattr(trained, package), trained.visits(400, without)
    audits = toy.write_lines(tmp_path / "audits.jsonl", audits_of(package, requests))
    done = run("drift", SOURCE, audits, "--parameters", package, "--report", tmp_path / "drift.html", ok=not named)
    assert re.search(rf"Drifted: {named or 'none'}(, \(score\))?\.", done.stdout), done.stdout
    assert (tmp_path / "drift.html").read_text().count("<img") == 6
    if named == "price":
        prices = [price for audit in audits_of(package, requests) for price in audit["features"]["price"] if price]
        assert f"served from {min(prices):.4g} to {max(prices):.4g}" in (tmp_path / "drift.html").read_text()

    series = [{"series": name, "values": f"{value}x20"} for name, value in scraped(package, requests, tmp_path).items()]
    assert len(series) == 48
    firing = {
        "expr": 'count by (feature) (ALERTS{alertname="RankstreamDrift",alertstate="firing",feature!="(score)"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": f'{{feature="{named}"}}', "value": 1}] * bool(named),
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(ROOT / "deploy/alerts.yml")], "tests": [case]}))
    subprocess.run([promtool, "test", "rules", tmp_path / "case.yml"], check=True)


@pytest.mark.long
def test_a_hundred_runs_with_no_change_raise_at_most_five_false_alarms(trained, tmp_path):
    """Each has the fewest requests that are judged, where chance moves most."""
    package, bound, alarms = Package(trained.usual), Ranker(shop.algorithm, trained.usual).bound, 0
    for _ in range(100):
        (file := tmp_path / "audits.jsonl").write_bytes(
            msgspec.json.Encoder().encode_lines(audits_of(None, trained.visits(100), bound=bound))
        )
        alarms += bool(drift_report(shop.algorithm, package, [file], None, last=100).drifted)
    assert alarms <= 5


def test_the_alert_has_the_command_s_threshold():
    assert f"(rankstream_drift) > {THRESHOLD}\n" in (ROOT / "deploy/alerts.yml").read_text()
    assert f"[default: {THRESHOLD};" in " ".join(run("drift", "--help").stdout.split())


def test_values_that_differ_offline_are_counted(toy_package, tmp_path):
    examples = [toy.example(number) for number in range(200)]
    audits = audits_of(toy_package, examples, load_algorithm(toy.SOURCE))
    for audit in audits[:20]:
        audit["features"]["relevance"] = [round(value, 1) for value in audit["features"]["relevance"]]
    toy.write_data(tmp_path, [e | {"attempt": audit["attempt"]} for e, audit in zip(examples, audits, strict=True)])
    (day := tmp_path / "audits/day=2023-11-14").mkdir(parents=True)
    (day / "part-0.jsonl.gz").write_bytes(gzip.compress(msgspec.json.Encoder().encode_lines(audits)))
    report = json.loads(
        run("drift", toy.SOURCE, "--parameters", toy_package, "--data", tmp_path, "--json", ok=False).stdout
    )
    assert (report["drifted"], report["skewed"], report["recomputed"]) == ([], ["relevance"], 200)
    assert {feature["name"]: feature["skew"] for feature in report["features"] if feature["skew"] != 0} == {
        "relevance": 0.1
    }


def test_a_feature_that_moves_with_time_is_judged_by_its_missing_share_alone(tmp_path):
    hourly = 'graph.numerical("hour", time_of_day(graph.timestamp))\nalgorithm = '
    source = toy.variant(tmp_path, ("algorithm = ", hourly), ("import match_count", "import time_of_day, match_count"))
    examples = [toy.example(number) | {"timestamp": toy.START_MS + number * 150_000} for number in range(600)]
    package = train(load_algorithm(source), toy.write_data(tmp_path, examples), tmp_path / "p.zip")
    recorded = package.manifest.distributions.features
    assert [name for name, shares in recorded.items() if shares.varies_with_time] == ["hour"]
    hour, weights = recorded["hour"], np.ones(200)
    assert hour.distance(hour.count(np.full(200, 3.0), weights), 200, 600) == 0
    assert hour.distance(hour.count(np.full(200, np.nan), weights), 200, 600) > 0.9


few_numbers = st.lists(st.integers(-5, 5), unique=True, max_size=5).map(sorted)


@given(few_numbers, few_numbers, st.booleans(), st.sampled_from([*range(-6, 7), 0.5, np.nan, np.inf, -np.inf]))
def test_a_value_is_counted_in_the_bin_that_the_definition_gives(edges, rare, is_categorical, value):
    shares = (0.0,) * (len(edges) + bool(rare) + 2)
    distribution = Distribution(tuple(map(float, edges)), shares, is_categorical, rare=tuple(reversed(rare)))
    if not np.isfinite(value):
        expected = len(shares) - 1
    elif not is_categorical or value in edges:
        expected = sum(edge < value for edge in edges)
    else:
        expected = len(edges) if value in rare else len(shares) - 2
    counts = distribution.count(np.full(2, float(value)), np.array([0.5, 2.0]))
    assert counts.tolist() == [2.5 * (place == expected) for place in range(len(shares))]


def test_another_score_drops_the_recorded_scores(toy_package, tmp_path):
    changes = {"score": {"main": 2.0}}
    packed = pack(
        load_algorithm(toy.SOURCE),
        Package(toy_package),
        tmp_path / "p.zip",
        hyperparameters=changes,
    )
    assert Package(
        toy_package
    ).manifest.distributions.features.keys() - packed.manifest.distributions.features.keys() == {SCORE}


values = st.lists(st.none() | st.floats(), min_size=1) | st.lists(st.none() | st.sampled_from("abc"), min_size=1)


@given(trained=values, served=values)
def test_a_distance_is_a_share_and_is_zero_for_the_same_values(trained, served):
    ones, is_categorical = np.ones(len(trained)), any(isinstance(value, str) for value in trained)
    recorded = Distribution.of(as_numbers(trained), ones, is_categorical)
    recorded = msgspec.json.decode(msgspec.json.encode(recorded), type=Distribution)
    assert recorded.distance(recorded.count(as_numbers(trained), ones), 1_000, 1_000) == 0
    assert 0 <= recorded.distance(recorded.count(as_numbers(served), np.ones(len(served))), 1_000, 1_000) <= 1


@pytest.mark.parametrize("formula", ['graph.score("main") * 2', "known"])
def test_missing_values_are_counted_when_the_score_is_a_formula(tmp_path, formula):
    source = toy.variant(
        tmp_path,
        ('graph.numerical("price"', 'price = graph.numerical("price"'),
        (
            "@graph.numerical(item",
            "@graph.value(price)\ndef known(price):\n    return price or 0\n\n@graph.numerical(item",
        ),
        ("algorithm = Algorithm(", f'graph.value("blend", {formula})\nalgorithm = Algorithm('),
        ("features=graph,", 'features=graph, score="blend",'),
    )
    algorithm = load_algorithm(source)
    bound = Ranker(algorithm, train(algorithm, toy.write_data(tmp_path), tmp_path / "p.zip")).bound
    request = msgspec.msgpack.encode({"id": 1, "actions": [{"id": "i1"}, {"id": "new"}, {"id": "newer"}]})
    (answer,) = pipeline.runner.answer([(request, None)], pipeline.Routes({"toy": bound}), stats := BatchStats())
    ((_, actions, names, counts),) = stats.values
    assert (answer.status, actions, dict(zip(names, counts, strict=True))["price"]) == ("ok", 3, 2)


def test_rare_categories_that_are_all_renamed_have_drifted():
    generator, weights = np.random.default_rng(0), np.ones(5_000)

    def brands(prefix, count=200):
        return as_numbers([f"{prefix}{number}" for number in generator.integers(0, count, len(weights))])

    def distance(trained, served):
        distribution = Distribution.of(trained, weights, is_categorical=True)
        return distribution.distance(distribution.count(served, weights), len(weights), len(weights))

    assert distance(brands("old"), brands("new")) > 0.95
    assert distance(brands("old"), brands("old")) < 0.02
    assert distance(brands("user", 20_000), brands("user", 20_000)) < 0.02
