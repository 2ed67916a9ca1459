"""A consumer that has lost its brokers for good, while other clients have them."""

import socket
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress

import pytest

from rankstream.stream.kafka import reader as reader_module
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.reader import PartitionId, Reader
from tests.support.servers import wait_until


@contextmanager
def unanswered_port():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        yield unanswered.getsockname()[1]


class FencedBroker(socketserver.StreamRequestHandler):
    """A broker whose metadata lists itself once, and then no broker, as Kafka's does after a long pause."""

    def handle(self):
        with suppress(OSError):
            while size := self.rfile.read(4):
                kind, version, number = struct.unpack_from(">hhi", self.rfile.read(int.from_bytes(size)))
                body = self.metadata() if kind == 3 else self.versions(version)
                self.wfile.write(struct.pack(">ii", 4 + len(body), number) + body)

    def versions(self, version):
        unsupported_version, only_metadata = 35, (1, 3, 1, 1)
        return struct.pack(">hihhh", unsupported_version if version else 0, *only_metadata)

    def metadata(self):
        is_learnt = self.client_address != self.server.__dict__.setdefault("bootstrap", self.client_address)
        itself = struct.pack(">iih9sih", 1, 1, 9, b"127.0.0.1", self.server.server_address[1], -1)
        one_topic = struct.pack(">iihh99s?i", -1, 1, 0, 99, b"t" * 99, False, 0)
        return (struct.pack(">i", 0) if is_learnt else itself) + one_topic


@contextmanager
def fenced_port():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), FencedBroker) as server:
        server.daemon_threads, server.block_on_close = True, False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.mark.parametrize("useless_port", [unanswered_port, fenced_port])
@pytest.mark.parametrize("group", [None, "readers"])
def test_it_is_replaced_and_reads_on(bare, monkeypatch, group, useless_port):
    kafka, topic = Kafka(bare.settings), bare.topic("requests")
    kafka.ensure_topics([topic])
    bare.send(b"one", partition=0)
    monkeypatch.setattr(reader_module, "_RECONNECTION_S", 0.1)
    with useless_port() as port:
        # librdkafka does not always report the loss of a fenced broker.
        silence = {"error_cb": lambda error: None} if useless_port is fenced_port else {}
        first_changes, connect = [{"bootstrap.servers": f"127.0.0.1:{port}"} | silence], kafka.consumer
        monkeypatch.setattr(
            kafka, "consumer", lambda **given: connect(**given | (first_changes.pop() if first_changes else {}))
        )
        with Reader(kafka, topic, group=group and bare.topic(group)) as reader:
            if group:
                reader.subscribe(topic, lambda *_: None)
            else:
                reader.assign({PartitionId(topic, 0): 0})
            assert [message.value() for message in wait_until(lambda: reader.take(0.1), 20)] == [b"one"]


def test_a_silent_consumer_keeps_its_connection(bare, monkeypatch):
    kafka, topic = Kafka(bare.settings), bare.topic("requests")
    kafka.ensure_topics([topic])
    bare.send(b"one", partition=0)
    with Reader(kafka, topic) as reader:
        reader.assign({PartitionId(topic, 0): 0})
        wait_until(lambda: reader.take(0.1))
        monkeypatch.setattr(reader_module, "_SILENCE_S", 0)
        assert not any(reader.take(0.1) for _ in range(25))
        assert reader.disconnections == 0
