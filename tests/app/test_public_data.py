"""From public files to a report, with no code written."""

import json

from tests.app.test_ranklens import SPLIT_MS
from tests.support.cluster import json_lines, run
from tests.support.docs import blocks, shell
from tests.support.http_client import HttpServer
from tests.support.servers import ROOT


def verdicts(report):
    main = (one for one in report["differences"] if one["metric"] == report["metric"])
    return {(one["candidate"], one["against"]): one["verdict"] for one in main}


def test_ranklens(public_data, tmp_path):
    run("import", "metarank", public_data / "ranklens/events.jsonl.gz", "-o", "data", cwd=tmp_path)
    run("init", "generated", "--from", "data", cwd=tmp_path)
    command = [
        "backtest",
        "generated/algorithm.py",
        "--data",
        "data",
        "--test-from",
        SPLIT_MS,
    ]
    report = json.loads(run(*command, "--json", "--html", "report.html", cwd=tmp_path).stdout)
    shown, popularity, generated = (one["metrics"]["ndcg@10"] for one in report["results"])
    assert (report["requests"], report["unit"], round(shown, 3), round(popularity, 2)) == (1799, "user", 0.378, 0.59)
    assert generated >= 0.60
    assert verdicts(report)["generated", "popularity"] == "better"


def test_recommending_films(public_data, tmp_path):
    (tmp_path / "ml-latest-small").symlink_to(public_data / "ml-latest-small")
    _, commands, _, requests = blocks("examples/recommend/README.md", "sh")
    printed = shell(commands.replace("--windows 1", "--windows 1 --json"), tmp_path)
    report = next(json.loads(line) for line in printed.splitlines() if line.startswith("{"))
    assert verdicts(report)["films", "popularity"] == "better"
    with HttpServer(
        tmp_path, ROOT / "examples/recommend/algorithm.py", "--parameters", tmp_path / "films.zip"
    ) as server:
        printed = shell(requests.replace("8080", str(server.port)).replace("'\n", "'; echo\n"), tmp_path)
    _, for_fan = ([entry["id"] for entry in response["ranking"]] for response in json_lines(printed))
    return_of_the_jedi = "1210"
    assert return_of_the_jedi in for_fan


def test_msrd(public_data, tmp_path):
    """The example's first commands, on an eighth of the queries."""
    (tmp_path / "msrd").symlink_to(public_data / "msrd")
    prepare, *others = blocks("examples/search/README.md", "sh")[0].splitlines()
    commands = [prepare, "sed -i 48000q judgments.csv", *others]
    printed = shell(
        "\n".join(commands).replace("13023", "1500 --set model.iterations=150 --processes 1 --json"), tmp_path
    )
    assert json.loads(printed.splitlines()[-1])["results"][-1]["metrics"]["ndcg@10"] > 0.88
