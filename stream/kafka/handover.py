"""The handing over of requests for an algorithm that this worker lacks, as happens in a rolling deploy.

The workers of a group share the requests by partition. So such a request is written again, to a partition of a worker
that serves its algorithm.
"""

import time
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from rankstream.ranking.formats.decoder import read_envelope
from rankstream.ranking.messages.responses import Answer
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.output_producer import OutputProducer
from rankstream.stream.kafka.records import Message, arrival_ms, headers_of
from rankstream.stream.kafka.request_consumer import Delivery
from rankstream.stream.kafka.routing import FACT, Output

Servers = Mapping[str, Sequence[int]]
"""For each algorithm that another running worker serves, the partitions of those workers that are in this group."""

_HOPS, _MOST_HOPS = FACT + "hops", 100
_REFUSAL_S = 1.0
"""A request is refused only if no worker served its algorithm this long after it was read."""
_STEP_ASIDE_S = 3.0


class Handover:
    """The requests that wait to be handed over. Each holds its offset back until then."""

    def __init__(
        self,
        kafka: Kafka,
        producer: OutputProducer,
        served: Collection[str],
        confirm: Callable[[Delivery], None],
        refuse: Callable[[Delivery, Answer], None],
        step_aside: Callable[[], None],
    ) -> None:
        self._kafka, self._producer, self._served = kafka, producer, served
        self._confirm, self._refuse, self._step_aside = confirm, refuse, step_aside
        self._waiting: list[tuple[Delivery, Answer, str, float]] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def takes(self, delivery: Delivery, answer: Answer) -> bool:
        """Take a request, if it was refused because it names an algorithm that this worker lacks."""
        if not (answer.problem and answer.problem.code == "unknown_algorithm"):
            return False
        message = delivery[0]
        algorithm = read_envelope(self._kafka.schemas.catalog.readable(message.value(), "requests")).algorithm
        if not isinstance(algorithm, str) or algorithm in self._served or _hops(message) >= _MOST_HOPS:
            return False
        self._waiting.append((delivery, answer, algorithm, time.monotonic()))
        return True

    def settle(self, servers: Servers, own_partitions: Collection[int]) -> None:
        """Hand each request over, or refuse it if no running worker serves its algorithm."""
        waiting, self._waiting = self._waiting, []
        for delivery, answer, algorithm, since_s in waiting:
            partitions = [partition for partition in servers.get(algorithm, ()) if partition not in own_partitions]
            waited_s = time.monotonic() - since_s
            if delivery[0].partition() not in own_partitions:  # Its new owner reads it again.
                self._confirm(delivery)
            elif partitions:
                self._hand_over(delivery, sorted(partitions))
            elif algorithm not in servers and waited_s > _REFUSAL_S:
                self._refuse(delivery, answer)
            else:
                self._waiting.append((delivery, answer, algorithm, since_s))
        # With more workers than partitions, those that serve an algorithm get one only if another leaves the group.
        if any(time.monotonic() - since_s > _STEP_ASIDE_S for *_, since_s in self._waiting):
            self._step_aside()

    def _hand_over(self, delivery: Delivery, partitions: Sequence[int]) -> None:
        message = delivery[0]
        headers = [
            *((name, value) for name, value in headers_of(message) if name != _HOPS),
            (_HOPS, b"%d" % (_hops(message) + 1)),
        ]
        partition = partitions[zlib.crc32(message.key() or message.value() or b"") % len(partitions)]
        copy = Output(
            "request", message.topic(), message.key(), message.value(), headers, partition, arrival_ms(message) or 0
        )
        self._producer.record([copy], partial(self._confirm, delivery), lambda: None)


def _hops(message: Message) -> int:
    text = dict(headers_of(message)).get(_HOPS) or b"0"
    return int(text) if text.isdigit() and len(text) < 5 else 0
