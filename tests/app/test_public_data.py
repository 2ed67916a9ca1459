"""From public files to a report, with no code written."""

import gzip
import json
from itertools import count

import msgpack
import pandas

from rankstream import Ranker, import_log, train
from rankstream.ranking.clock import unix_ms
from tests.app.test_ranklens import SPLIT_MS
from tests.support.cluster import json_lines, run
from tests.support.docs import blocks, shell
from tests.support.http_client import HttpServer
from tests.support.servers import ROOT, wait_until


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


def test_an_hour_of_globo_gives_the_same_candidates_through_kafka_as_offline(public_data, bare, tmp_path):
    clicks = pandas.read_parquet(public_data / "globo/clicks.parquet", columns=["session_id", "item_id", "timestamp"])
    start_ms, hour_ms = 1_507_215_600_000, 3_600_000
    earlier = clicks[clicks["timestamp"].between(start_ms - hour_ms // 6, start_ms, "left")]
    import_log(earlier, tmp_path / "earlier", format="interactions")
    run("init", tmp_path, "--from", tmp_path / "earlier")
    code = tmp_path / "algorithm.py"
    code.write_text(
        code.read_text()
        .replace('window="1h"', 'window="30m"')
        .replace('window="6h"', 'window="45m"')
        .replace("iterations=300", "iterations=30")
    )
    train(code, tmp_path / "earlier", tmp_path / "news.zip")
    bare.publish(tmp_path / "news.zip")
    bare.worker(code).ready()

    hour = clicks[clicks["timestamp"].between(start_ms, start_ms + hour_ms, "left")]
    hour = hour.assign(timestamp=hour["timestamp"] + unix_ms() - start_ms - hour_ms)
    import_log(hour, tmp_path / "hour", format="interactions")
    examples = json_lines(gzip.decompress((tmp_path / "hour/examples.jsonl.gz").read_bytes()).decode())
    bare.send(*({name: one[name] for name in ("id", "timestamp", "shared")} | {"top_k": 10} for one in examples))
    bare.reader("responses").wait_for((one["id"] for one in examples), 300)
    events = ({"request": one["id"], "timestamp": one["timestamp"], **one["outcomes"][0]} for one in examples)
    bare.send(*map(msgpack.packb, events), topic="feedback")
    offline, attempts = Ranker(code, tmp_path / "news.zip", data=tmp_path / "hour"), count()

    def are_equal():
        """They differ while events are on their way, and for a second after a bucket has left the window."""
        attempt, now_ms = next(attempts), unix_ms()
        requests = [
            {"id": f"{attempt}/{one['id']}", "timestamp": now_ms, "shared": one["shared"]} for one in examples[::50]
        ]
        bare.send(*requests)
        responses = bare.reader("responses").wait_for(request["id"] for request in requests)
        live = [(one["status"], [(entry["id"], entry["score"]) for entry in one["ranking"]]) for one in responses]
        return live == [
            ("ok", [(entry.id, entry.score) for entry in one.ranking]) for one in offline.rank_many(requests)
        ]

    assert len(examples) > 10_000
    wait_until(are_equal)


def test_msrd(public_data, tmp_path):
    """The example's first commands, on an eighth of the queries."""
    (tmp_path / "msrd").symlink_to(public_data / "msrd")
    prepare, *others = blocks("examples/search/README.md", "sh")[0].splitlines()
    commands = [prepare, "sed -i 48000q judgments.csv", *others]
    printed = shell(
        "\n".join(commands).replace("13023", "1500 --set model.iterations=150 --processes 1 --json"), tmp_path
    )
    assert json.loads(printed.splitlines()[-1])["results"][-1]["metrics"]["ndcg@10"] > 0.88
