"""Sends RankLens's later rankings through Kafka, and scores the responses against the clicks.

It imports nothing of rankstream: this is all that a client in any language has to do.

    python examples/ranklens/replay.py data/ranklens/examples.jsonl.gz
"""

import argparse
import gzip
import json
import math
import os
import sys
import time
from typing import Any

import msgpack
from confluent_kafka import Consumer, Producer, TopicPartition

SPLIT_MS = 1636994605000


def exchange(requests: list[dict[str, Any]], brokers: str, prefix: str) -> dict[str, dict[str, Any]]:
    """Each request's first response and first audit, by topic and id."""
    received: dict[str, dict[str, Any]] = {f"{prefix}.responses": {}, f"{prefix}.audits": {}}
    consumer = Consumer({"bootstrap.servers": brokers, "group.id": "replay", "enable.auto.commit": False})
    ends = [
        TopicPartition(topic, partition, consumer.get_watermark_offsets(TopicPartition(topic, partition), 10)[1])
        for topic in received
        for partition in consumer.list_topics(topic, 10).topics[topic].partitions
    ]
    consumer.assign(ends)

    producer = Producer({"bootstrap.servers": brokers})
    for request in requests:
        producer.produce(f"{prefix}.requests", msgpack.packb(request), request["id"])
    producer.flush(30)

    ids, deadline = {request["id"] for request in requests}, time.monotonic() + 120
    while any(len(records) < len(ids) for records in received.values()):
        if time.monotonic() > deadline:
            sys.exit(f"of {len(ids)} requests: {[(topic, len(records)) for topic, records in received.items()]}")
        for message in consumer.consume(500, 0.1):
            value = message.value() or b""
            if not message.error() and not value.startswith(b"{") and (record := msgpack.unpackb(value))["id"] in ids:
                received[str(message.topic())].setdefault(record["id"], record)
    consumer.close()
    return received


def ndcg_at_10(ranking: list[str], clicked: set[str]) -> float:
    gain = sum(1 / math.log2(rank + 2) for rank, film in enumerate(ranking[:10]) if film in clicked)
    return gain / sum(1 / math.log2(rank + 2) for rank in range(min(len(clicked), 10)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples")
    parser.add_argument("--save", metavar="FILE", help="write the responses there, as JSON Lines")
    arguments = parser.parse_args()
    prefix = os.environ.get("RANKSTREAM_PREFIX", "rank")

    with gzip.open(arguments.examples) as lines:
        requests = [example for example in map(json.loads, lines) if example["timestamp"] >= SPLIT_MS]
    clicks = {request["id"]: {outcome["action"] for outcome in request.pop("outcomes")} for request in requests}
    received = exchange(requests, os.environ.get("RANKSTREAM_BROKERS", "127.0.0.1:9092"), prefix)
    responses = received[f"{prefix}.responses"]

    scores = [
        ndcg_at_10([entry["id"] for entry in response["ranking"]], clicks[request])
        for request, response in responses.items()
        if clicks[request]
    ]
    if arguments.save:
        with open(arguments.save, "w") as file:
            file.writelines(json.dumps(response) + "\n" for response in responses.values())
    summary = {
        "requests": len(requests),
        "ok": sum(response["status"] == "ok" for response in responses.values()),
        "audits": len(received[f"{prefix}.audits"]),
        "with_a_click": len(scores),
        "ndcg@10": round(sum(scores) / len(scores), 4),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
