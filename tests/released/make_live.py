"""Writes a package, a Redis dump, topics and a data directory with live data: PYTHON tests/released/make_live.py FOLDER

PYTHON is that of an environment with the release installed. The files in `0.2.0/` are from commit 0af4d5e.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgpack
import redis
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

ALGORITHM = str(Path(__file__).with_name("live_algorithm.py").absolute())
COMMAND = [sys.executable, "-P", "-m", "rankstream"]
ROLES = ("requests", "responses", "audits", "feedback", "events", "forgotten", "parameters", "tables.offers")


def request(number):
    return {"id": number, "shared": {"user": f"u{number % 3}"}, "actions": [{"id": f"i{item}"} for item in range(4)]}


def rankstream(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, check=True).stdout


def train(log, target):
    (log / "tables").mkdir(parents=True)
    (log / "tables/offers.csv").write_text("id,brand,price\n" + "".join(f"i{n},b{n % 2},{10 + n}\n" for n in range(4)))
    examples = (
        request(number)
        | {"timestamp": 1_700_000_000_000 + number, "outcomes": [{"action": f"i{number % 2}", "event": "click"}]}
        for number in range(100, 130)
    )
    (log / "examples.jsonl").write_text("".join(json.dumps(example) + "\n" for example in examples))
    rankstream("train", ALGORITHM, "--data", log, "-o", target / "package.zip", "--allow-leaks")


def serve(log, target):
    """It collects the first 20 requests, and then the next 10 while their windows are still open."""
    from rankstream import Client

    rankstream("publish", target / "package.zip")
    rankstream("table", "load", "offers", log / "tables/offers.csv")
    with subprocess.Popen([*COMMAND, "serve", ALGORITHM, "--processes", "1"]) as worker:
        try:
            time.sleep(10)  # For its topics.
            with Client() as client:
                for number in range(30):
                    client.rank(request(number), timeout_s=120)
                    client.feedback({"request": number, "action": f"i{number % 4}", "event": "click"})
                    if number == 9:
                        client.upsert("offers", "i2", {"brand": "b0", "price": 1.5})
                    if number in (19, 29):
                        time.sleep(1)
                        rankstream("collect", "--data", log, *["--flush"] * (number == 19))
                time.sleep(3)
                rank = [*COMMAND, "rank", ALGORITHM, "--parameters", target / "package.zip", "--audit"]
                audit = subprocess.run(rank, input=json.dumps(request(0)).encode(), stdout=subprocess.PIPE, check=True)
                (target / "audit.json").write_bytes(audit.stdout)
        finally:
            worker.terminate()
    (log / ".collect/lock").unlink(missing_ok=True)


def save_topics(brokers, target):
    consumer, topics = Consumer({"bootstrap.servers": brokers, "group.id": "make"}), {}
    for role in ROLES:
        consumer.assign([TopicPartition(f"rank.{role}", partition, OFFSET_BEGINNING) for partition in range(4)])
        messages = consumer.consume(1_000, 2)
        topics[role] = [(one.partition(), one.timestamp()[1], one.key(), one.value()) for one in messages]
    consumer.close()
    (target / "topics.msgpack.gz").write_bytes(gzip.compress(msgpack.packb(topics)))


def main(target):
    target.mkdir()
    cluster = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = cluster.list_topics(timeout=10).brokers.values()
    with tempfile.TemporaryDirectory() as folder:
        brokers, url = f"{broker.host}:{broker.port}", f"unix://{folder}/redis.sock"
        os.environ.update(RANKSTREAM_BROKERS=brokers, RANKSTREAM_REDIS=url, RANKSTREAM_PACKAGES=folder)
        options = ["--port", "0", "--unixsocket", f"{folder}/redis.sock", "--save", "", "--dir", folder]
        with subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL) as server:
            try:
                train(target / "log", target)
                serve(target / "log", target)
                save_topics(brokers, target)
                redis.Redis.from_url(url).save()
                shutil.copyfile(f"{folder}/dump.rdb", target / "dump.rdb")
            finally:
                server.terminate()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
