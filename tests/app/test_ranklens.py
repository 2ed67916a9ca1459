"""Real rankings, end to end, through the commands of examples/ranklens/README.md."""

import gzip
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.cluster import json_lines
from tests.support.servers import ROOT, wait_until

EXAMPLE = ROOT / "examples/ranklens"
SPLIT_MS = 1636994605000


def test_ranklens(public_data, apache_kafka, redis_server, cluster, tmp_path):
    if not shutil.which("kcat"):
        pytest.skip("needs kcat")
    data, package, algorithm = tmp_path / "data", tmp_path / "ranklens.zip", EXAMPLE / "algorithm.py"
    cluster.run("import", "metarank", public_data / "ranklens/events.jsonl.gz", "-o", data)
    cluster.run("train", algorithm, "--data", data, "--until", SPLIT_MS, "-o", package)
    cluster.run("publish", package)
    cluster.worker(algorithm).ready()

    replay = [sys.executable, EXAMPLE / "replay.py", data / "examples.jsonl.gz", "--save", tmp_path / "live.jsonl"]
    summary = json.loads(subprocess.check_output(replay, env=os.environ | cluster.env))
    print(summary)
    assert summary.pop("ndcg@10") >= 0.605
    assert summary == {"requests": 1971, "ok": 1971, "audits": 1971, "with_a_click": 1799}

    with gzip.open(data / "examples.jsonl.gz", "rt") as lines:
        later = [line for line in lines if json.loads(line)["timestamp"] >= SPLIT_MS]
    offline = json_lines(cluster.run("rank", algorithm, "--parameters", package, stdin="".join(later)).stdout)
    live = json_lines((tmp_path / "live.jsonl").read_text())
    assert {one["id"]: one["ranking"] for one in live} == {one["id"]: one["ranking"] for one in offline}

    kcat = ["kcat", "-b", apache_kafka.address]
    typed = b'{"id": "typed", "actions": [{"id": "3"}, {"id": "318"}]}\n'
    subprocess.run([*kcat, "-P", "-t", cluster.topic("requests")], input=typed, check=True)

    def answers():
        printed = subprocess.check_output([*kcat, "-C", "-e", "-q", "-t", cluster.topic("responses")])
        return [line for line in printed.split(b"\n") if line.startswith(b'{"id":"typed"')]

    assert json.loads(wait_until(answers)[0])["status"] == "ok"
