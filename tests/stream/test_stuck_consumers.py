"""A consumer that has lost its brokers for good, while other clients have them."""

import socket

import pytest

from rankstream.stream.kafka import reader as reader_module
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.reader import PartitionId, Reader
from tests.support.servers import wait_until


@pytest.mark.parametrize("group", [None, "readers"])
def test_it_is_replaced_and_reads_on(bare, monkeypatch, group):
    kafka, topic = Kafka(bare.settings), bare.topic("requests")
    kafka.ensure_topics([topic])
    bare.send(b"one", partition=0)
    monkeypatch.setattr(reader_module, "_RECONNECTION_S", 0.1)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{unanswered.getsockname()[1]}"]
        connect = kafka.consumer
        monkeypatch.setattr(
            kafka,
            "consumer",
            lambda **given: connect(**given, **({"bootstrap.servers": addresses.pop()} if addresses else {})),
        )
        with Reader(kafka, topic, group=group and bare.topic(group)) as reader:
            if group:
                reader.subscribe(topic, lambda *_: None)
            else:
                reader.assign({PartitionId(topic, 0): 0})
            assert [message.value() for message in wait_until(lambda: reader.take(0.1), 30)] == [b"one"]
