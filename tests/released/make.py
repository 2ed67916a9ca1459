"""Writes a package, a Redis dump and a collected log with an earlier release: PYTHON tests/released/make.py FOLDER

PYTHON is that of an environment with the release installed. The files in `0.1.0/` are from commit 5d3ec0d.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import redis
from confluent_kafka import Producer

ALGORITHM = str(Path(__file__).with_name("algorithm.py").absolute())
COMMAND = [sys.executable, "-P", "-m", "rankstream"]


def request(number):
    generator = random.Random(number)
    actions = [{"id": f"i{item}", "relevance": round(generator.random(), 2)} for item in generator.sample(range(12), 5)]
    return {"id": number, "shared": {"user": f"u{number % 3}"}, "actions": actions}


def liked(request):
    return [action["id"] for action in request["actions"] if action["relevance"] > 0.4 + int(action["id"][1:]) / 30]


def rankstream(*arguments, stdin=None):
    return subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, stdout=subprocess.PIPE, check=True).stdout


def train(scratch, target):
    (scratch / "tables").mkdir()
    rows = (f"i{item},b{item % 3},{10 + item},{'手机壳' if item % 2 else 'phone case'}\n" for item in range(10))
    (scratch / "tables/items.csv").write_text("id,brand,price,title\n" + "".join(rows))
    with (scratch / "examples.jsonl").open("w") as file:
        for example in map(request, range(100, 200)):
            outcomes = [{"action": action, "event": "click"} for action in liked(example)]
            print(
                json.dumps(example | {"timestamp": 1_700_000_000_000 + example["id"], "outcomes": outcomes}), file=file
            )
    rankstream("train", ALGORITHM, "--data", scratch, "-o", target / "package.zip")


def serve(scratch, target):
    from rankstream import Client

    rankstream("publish", target / "package.zip")
    with subprocess.Popen([*COMMAND, "serve", ALGORITHM, "--processes", "1"]) as worker, Client() as client:
        try:
            for sent in map(request, range(40)):
                client.rank(sent, timeout_s=120)
                keys = sent["shared"]
                client.feedback(
                    *({"request": sent["id"], "action": a, "event": "click", "keys": keys} for a in liked(sent))
                )
            time.sleep(5)  # For the last clicks to be counted.
            probe = request(40) | {"timestamp": round(time.time() * 1000)}
            client.rank(probe)
            time.sleep(1)  # For its audit to be written.
            audits = map(json.loads, rankstream("tail", "audits").splitlines())
            (target / "probe.json").write_text(json.dumps([probe, next(one for one in audits if one["id"] == 40)]))
            rankstream("collect", "--data", target / "log", "--flush")
        finally:
            worker.terminate()
    shutil.copytree(scratch / "tables", target / "log/tables")
    (target / "log/.collect/lock").unlink(missing_ok=True)


def main(target):
    target.mkdir()
    cluster = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = cluster.list_topics(timeout=10).brokers.values()
    with tempfile.TemporaryDirectory() as folder:
        url = f"unix://{folder}/redis.sock"
        os.environ.update(
            RANKSTREAM_BROKERS=f"{broker.host}:{broker.port}", RANKSTREAM_REDIS=url, RANKSTREAM_PACKAGES=folder
        )
        options = ["--port", "0", "--unixsocket", f"{folder}/redis.sock", "--save", "", "--dir", folder]
        with subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL) as server:
            try:
                train(Path(folder), target)
                serve(Path(folder), target)
                redis.Redis.from_url(url).save()
                shutil.copyfile(f"{folder}/dump.rdb", target / "dump.rdb")
            finally:
                server.terminate()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
