"""The offline commands, as a user runs them."""

import json
import shlex
from xml.etree import ElementTree

import numpy as np
import pytest

from rankstream import Ranker
from tests.support import toy
from tests.support.cluster import json_lines, run
from tests.support.servers import ROOT

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)>$\\frac{$"


def test_from_a_spreadsheet_to_a_report_in_a_browser(tmp_path, page):
    rows = ["Search;Product;Bought;Score;Where"]
    for example in map(toy.example, range(300)):
        clicked, place = (
            {one["action"] for one in example["outcomes"]},
            example["shared"]["region"].replace("north", HOSTILE),
        )
        for action in example["actions"]:
            score = f"{action['relevance']:.2f}".replace(".", ",")
            rows.append(f"{example['id']};{action['id']};{'yes' if action['id'] in clicked else 'no'};{score};{place}")
    (tmp_path / "log.csv").write_text("\n".join(rows))
    columns = ["--request", "search", "--action", "product", "--outcome", "bought"]
    assert "shared.where (text)" in run("import", "table", "log.csv", *columns, "-o", "data", cwd=tmp_path).stdout
    run("init", "new", "--from", "data", cwd=tmp_path)
    options = [
        "--segment",
        "where",
        "--set",
        "model.iterations=40",
        "--set",
        "model.loss_function=Logloss",
        "--processes",
        1,
    ]
    worse = ["--try", "features.score=false", "--gate", "--html", "report.html"]
    done = run("backtest", "new/algorithm.py", "--data", "data", *options, *worse, cwd=tmp_path, ok=False)
    assert "The gate fails:\n  features.score=false is worse than new" in done.stdout

    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert "The gate fails" in page.inner_text("#verdict")
    assert f"where = {HOSTILE}" in page.inner_text("#segments")
    assert all(name in page.inner_text("#metrics") for name in ("shown order", "popularity", "calibration error"))
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    assert [url for url in requested if not url.startswith(("file:", "data:"))] == []


def test_an_option_of_another_format_is_refused(tmp_path):
    assert (
        "does not apply to svmlight" in run("import", "svmlight", "a", "--time", "t", "-o", tmp_path, ok=False).stderr
    )


def test_compare_audit_names_exactly_the_feature_that_changed(toy_data, tmp_path):
    changed = toy.variant(tmp_path, ("price / 2", "price // 2"))
    for source, name in ((toy.SOURCE, "before.jsonl.gz"), (changed, "after.jsonl")):
        run("audit", source, "--data", toy_data, "-o", tmp_path / name)
    found = json.loads(run("compare-audit", "before.jsonl.gz", "after.jsonl", "--json", cwd=tmp_path, ok=False).stdout)
    assert (list(found["changed"]), found["added"], found["removed"]) == (["half_price"], [], [])
    assert found["changed"]["half_price"]["largest"] == 0.5
    run("compare-audit", "before.jsonl.gz", "after.jsonl", "--tolerance", 0.5, cwd=tmp_path)


def test_live_audits_equal_offline_ones(cluster, toy_package, tmp_path):
    cluster.publish(toy_package)
    cluster.worker(toy.SOURCE).ready()
    requests = [toy.request(number) for number in range(20)]
    cluster.ask(*requests)
    cluster.reader("audits").wait_for(range(20))
    (tmp_path / "live").write_text(cluster.run("tail", "audits").stdout)
    lines = toy.write_lines(tmp_path / "requests", requests).read_text()
    (tmp_path / "offline").write_text(run("audit", toy.SOURCE, "-", "--parameters", toy_package, stdin=lines).stdout)
    assert all(None not in one["scores"] for one in json_lines((tmp_path / "offline").read_text()))
    assert (
        run("compare-audit", "live", "offline", cwd=tmp_path).stdout
        == "No feature differs.\n20 requests were compared\n"
    )


def test_contributions_add_up_to_the_scores_and_say_why(toy_data, toy_package):
    ranking = Ranker(toy.SOURCE, toy_package).rank(toy.example(7)).ranking
    command = ["explain", toy.SOURCE, "--parameters", toy_package, "--data", toy_data, "--id", 7]
    found = json.loads(run(*command, "--why", ranking[-1].id, ranking[0].id, "--json").stdout)
    assert [action["id"] for action in found["actions"]] == [entry.id for entry in ranking]
    totals = [found["baseline"] + sum(action["contributions"].values()) for action in found["actions"]]
    np.testing.assert_allclose(totals, [entry.score for entry in ranking], atol=1e-9)
    assert found["why"]["higher"] == ranking[0].id
    assert found["why"]["gap"] == pytest.approx(ranking[0].score - ranking[-1].score)
    assert found["why"]["reasons"][0]["feature"] == "relevance"
    assert f"Why {ranking[0].id} ranks above {ranking[1].id}" in run(*command, "--action", ranking[2].id).stdout
    assert "no request with the id '999'" in run(*command[:-1], 999, ok=False).stderr


def test_profile_counts_calls_and_memo_hits_and_gives_advice(toy_data, tmp_path):
    slow = """
@graph.numerical(graph.shared.region, item["brand"])
def repeated(region, brand):
    return sum(range(3000))

@graph.numerical(graph.action.relevance)
def numeric(relevance):
    return relevance + sum(range(3000))

algorithm = """
    command = ["profile", toy.variant(tmp_path, ("\nalgorithm = ", slow)), "--data", toy_data, "--json"]
    costs = {one["name"]: one for one in json.loads(run(*command).stdout)}
    assert (costs["fragile"]["calls"], costs["repeated"]["calls"], costs["price"]["calls"]) == (200, 1600, None)
    assert costs["half_price"]["memo_hit_rate"] == pytest.approx(1 - 61 / 1600)
    assert costs["repeated"]["advice"].startswith("memoize repeated: 99%")
    assert costs["numeric"]["advice"].startswith("make numeric vectorized")
    memoized = {one["name"]: one for one in json.loads(run(*command, "--set", "memoize.repeated=true").stdout)}
    assert (memoized["repeated"]["calls"], memoized["repeated"]["advice"]) == (12, None)


def test_the_graph_is_drawn(tmp_path):
    shop = ROOT / "examples/shop/algorithm.py"
    assert "price_ratio: numerical, interaction\n├── price\n└── usual_price\n    └── " in run(
        "features", shop, "--graph"
    ).stdout.replace("catalogue[action.id].", "")
    run("features", shop, "--graph", "-o", tmp_path / "graph.svg")
    edges = {(one.get("data-from"), one.get("data-to")) for one in ElementTree.parse(tmp_path / "graph.svg").iter()}
    assert {
        ("catalogue.price", "usual_price"),
        ("shared.clicked", "usual_price"),
        ("usual_price", "price_ratio"),
    } <= edges


def test_tune_prints_the_command_that_judges_its_best_on_the_last_window(toy_data):
    printed = run("tune", toy.SOURCE, "--data", toy_data, "--trials", 2, "--processes", 1).stdout
    report = json.loads(run(*shlex.split(printed.splitlines()[-1])[1:], "--json", "--processes", 1).stdout)
    assert [(one["train_examples"], one["test_examples"]) for one in report["windows"]] == [(180, 20)]
    assert report["results"][-1]["name"].startswith("model.depth=")
