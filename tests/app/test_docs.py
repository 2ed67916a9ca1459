"""The docs' code is run as it is printed."""

import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import islice

import lightgbm
import numpy as np
import pandas
import pytest
import typer

from rankstream.cli import app
from rankstream.ranking.algorithms.loader import load_algorithm
from tests.app import reference
from tests.support.cluster import json_lines, run
from tests.support.docs import blocks, is_shown, shell
from tests.support.http_client import HttpServer
from tests.support.servers import ROOT
from tests.support.ui import UiServer

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def test_the_tutorial_and_then_each_kind_of_client(live, tmp_path, monkeypatch):
    if not (shutil.which("kcat") and shutil.which("javac")):
        pytest.skip("needs kcat and a JDK")
    (tmp_path / "algorithm.py").write_text(blocks("docs/tutorial.md", "python")[0])
    monkeypatch.chdir(tmp_path)
    printed, (first, change) = "", blocks("docs/tutorial.md", "python")
    (tmp_path / "first.py").write_text(first)
    for block in blocks("docs/tutorial.md", "sh"):
        if block.startswith("rankstream table load"):
            (tmp_path / "algorithm.py").write_text(first.rpartition("algorithm = ")[0] + change)
            live.workers[0].stop()
            live.worker("algorithm.py").ready()
        if block.startswith("rankstream serve"):
            live.worker(*block.split()[2:]).ready()
        elif block.startswith("rankstream ui"):
            with UiServer(tmp_path, *block.split()[2:], environment=live.env):
                pass
        elif "scripts/kafka" not in block and "activate" not in block:
            printed += shell(block, tmp_path, **live.env)
    assert is_shown(printed, blocks("docs/tutorial.md", "text")[0]), printed
    responses = [json.loads(line) for line in printed.splitlines() if line.startswith("{") and '"status"' in line]
    assert [response["status"] for response in responses] == ["ok"] * 4
    assert [entry["id"] for entry in responses[3]["ranking"]] == ["sku-000001"]
    assert responses[0]["ranking"] == responses[1]["ranking"]
    assert responses[1]["parameters"] != responses[2]["parameters"]

    (tmp_path / "client.py").write_text(blocks("docs/clients.md", "python")[0])
    assert shell("python client.py", tmp_path, **live.env).startswith("ok")
    kcat, java = (
        re.sub(r" rank\b", f" {live.settings.prefix}", block).replace("127.0.0.1:9092", live.settings.brokers)
        for block in blocks("docs/clients.md", "sh")
    )
    sending, reading = kcat.splitlines()
    shell(sending, tmp_path)
    (expected,) = live.reader("responses").wait_for([1])
    assert expected["attempt"] in shell(reading + " | grep -a '^{'", tmp_path)
    assert json.loads(shell(java, tmp_path))["ranking"] == expected["ranking"]
    many = json_lines(shell(f"cat data/shop/requests.jsonl | {java.partition('|')[2]}", tmp_path))
    sent = json_lines((tmp_path / "data/shop/requests.jsonl").read_text())
    assert [(one["id"], one["status"]) for one in many] == [(one["id"], "ok") for one in sent]

    _, asking = blocks("docs/http.md", "sh")
    with HttpServer(tmp_path, "first.py", "--parameters", "first.zip") as server:
        ranked, predicted = (
            json.loads(shell(one, tmp_path)) for one in asking.replace("8080", str(server.port)).splitlines()
        )
    assert (ranked["status"], len(ranked["ranking"]), predicted["model"]) == ("ok", 2, "main")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The files that the pages speak of, small enough to be quick."""
    folder = tmp_path_factory.mktemp("reader")
    run("simulate", folder / "data", "--examples", 500, "--items", 200)
    source = (ROOT / "examples/shop/algorithm.py").read_text().replace("iterations=500", "iterations=3")
    source = source.replace("in BEHAVIOURS:", "in BEHAVIOURS[:1]:").replace('in ("price", *RATES):', 'in ("price",):')
    for name in ("algorithm", "old", "new"):
        (folder / f"{name}.py").write_text(source)
    return folder


@pytest.mark.parametrize(
    ("name", "written"), [("training", "shop.zip"), ("backtesting", "report.html"), ("debugging", "after.jsonl.gz")]
)
@pytest.mark.slow
def test_a_page_s_commands_run_on_the_shop(shop, name, written):
    commands = "".join(blocks(f"docs/{name}.md", "sh")).replace("DIR", "data")
    quicker = commands.replace("--space", "--trials 2 --space", 1).replace("tune ", "tune --windows 2 --processes 1 ")
    quicker = quicker.replace("backtest ", "backtest --windows 1 --processes 1 ")
    shell(quicker, shop)
    assert (shop / written).exists()


@pytest.mark.slow
def test_the_models_page(shop, tmp_path):
    (tmp_path / "algorithm.py").write_text("\n".join(blocks("docs/models.md", "python")))
    shutil.copytree(shop / "data", tmp_path / "data/shop")
    shell(blocks("docs/models.md", "sh")[0] + "rankstream train algorithm.py --data data/shop -o p.zip", tmp_path)
    assert (tmp_path / "export/test.parquet").exists()
    stage = re.search(r"`(--set first_stage.*?)`", (ROOT / "docs/models.md").read_text())[1]
    shell(f"rankstream train algorithm.py:base --data data/shop {stage} -o base.zip", tmp_path)
    for arguments, count in [("algorithm.py --parameters p.zip", 20), ("algorithm.py:base --parameters base.zip", 10)]:
        ranked = json_lines(shell(f"rankstream rank {arguments} data/shop/requests.jsonl", tmp_path))
        assert {(one["status"], len(one["ranking"])) for one in ranked} == {("ok", count)}


@pytest.mark.slow
def test_the_importing_page(tmp_path):
    clicks = [int(n % 7 > 4 or n % 13 == 0) for n in range(1200)]  # With no exceptions, the stars would be a leak.
    rows = (f"s{n // 4},k{n * 7 % 11},{1_700_000_000 + n // 4},{n % 7},{click}\n" for n, click in enumerate(clicks))
    (tmp_path / "log.csv").write_text("search,sku,at,stars,click\n" + "".join(rows))
    assert "better" in shell(blocks("docs/importing.md", "sh")[0], tmp_path)


@pytest.mark.slow
def test_the_page_on_comparing(tmp_path):
    random = np.random.default_rng(0)
    log = pandas.DataFrame({"search": np.arange(12_000) // 6, "sku": np.arange(12_000) * 7 % 60})
    log = log.assign(at=pandas.Timestamp("2026-03-01 08:00") + pandas.to_timedelta(18 * log.search, "s"))
    log = log.assign(es_score=random.random(len(log)), price=10 + log.sku % 9)
    log["click"] = (random.random(len(log)) < 0.4 * log.es_score * (1 + (log.sku % 4 == 0)) ** 1.3).astype(int)
    log.to_csv(tmp_path / "log.csv", index=False)
    past = lightgbm.Dataset(log[["es_score", "price"]][:8_000], log.click[:8_000], group=[4] * 2_000)
    lightgbm.train({"objective": "lambdarank", "verbosity": -1, "num_threads": 1}, past, 30).save_model(
        tmp_path / "served.txt"
    )
    printed = shell("".join(blocks("docs/comparing.md", "sh")), tmp_path)
    print(printed)
    assert re.search(r"served\.txt +\+.* better", printed)


@pytest.mark.slow
def test_the_page_for_metarank_s_users(public_data, tmp_path):
    with gzip.open(public_data / "ranklens/events.jsonl.gz") as events:
        (tmp_path / "events.jsonl.gz").write_bytes(gzip.compress(b"".join(islice(events, 4_500)), 1))
    commands = blocks("docs/migrating.md", "sh")[0].rstrip() + " --windows 1 --set model.iterations=10"
    assert "ndcg@10" in shell(commands, tmp_path)


@pytest.mark.slow
def test_the_readme_s_commands_print_what_it_shows(tmp_path):
    (tmp_path / "algorithm.py").write_text(blocks("README.md", "python")[0])
    steps = re.findall(r"^\$ (.*)\n([^$]*)", blocks("README.md", "console")[0].replace("|\n", "|"), re.M)
    assert len(steps) == 3
    for command, shown in steps:
        assert is_shown(printed := shell(command, tmp_path), shown), printed


def test_the_readme_s_algorithm_loads(tmp_path):
    (tmp_path / "algorithm.py").write_text(blocks("README.md", "python")[0])
    assert load_algorithm(tmp_path / "algorithm.py").feature_names


@pytest.mark.slow
def test_the_unit_tests_of_the_debugging_page_pass_on_the_readme_s_algorithm(tmp_path):
    (tmp_path / "algorithm.py").write_text(blocks("README.md", "python")[0])
    (tmp_path / "test_it.py").write_text(blocks("docs/debugging.md", "python")[0])
    for update in "10":
        environment = os.environ | {"RANKSTREAM_UPDATE_SNAPSHOTS": update}
        assert "3 passed" in subprocess.check_output(
            [sys.executable, "-m", "pytest"], cwd=tmp_path, env=environment, text=True
        )


@pytest.mark.parametrize("name", ["features", "policies", "live-data", "search", "candidates"])
def test_a_page_s_snippets_make_one_valid_graph(tmp_path, name):
    (tmp_path / "algorithm.py").write_text("\n".join(blocks(f"docs/{name}.md", "python")))
    assert len(load_algorithm(tmp_path / "algorithm.py").feature_names) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_commands_parse(page):
    text = page.read_text()
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", text)):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines() + re.findall(
        r"^    (rankstream .*)", text, re.M
    )
    commands = dict(reference.commands(typer.main.get_command(app)))
    for line in (found[1] for line in lines if (found := re.search(r"(?:^|\| )rankstream ([^|>]*)", line))):
        name = next(name for name in commands if f"{line} ".startswith(f"{name} "))
        commands[name].make_context(name, shlex.split(line.removeprefix(name), comments=True))


def test_the_architecture_names_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    files = [
        str(path)
        for top in ("app", "features", "models", "ranking", "stream", "offline", "tests")
        for path in (ROOT / top).rglob("*.py")
    ]
    assert [
        name for name in re.findall(r"`([\w/]+\.py)`", text) if not any(file.endswith(f"/{name}") for file in files)
    ] == []


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.text(), "run scripts/reference"
    assert reference.API_PAGE.read_text() == reference.api_text(), "run scripts/reference"
