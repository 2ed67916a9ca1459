"""An open-loop load test. Latency counts from when a request was due, so a stall cannot hide its own queue."""

import gc
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np

from rankstream.features.columns.types import Floats
from rankstream.ranking.formats.decoder import Decoder, decode_map
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.requests import LOAD_TEST_PREFIX
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.reader import Reader, check_readable
from rankstream.stream.settings import Settings

Template = dict[str, Any]

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}
_UNANSWERED = "unanswered"


class _Status(msgspec.Struct):
    status: str = "no status"


def template(request: dict[str, Any]) -> Template:
    """A request with each field encoded once, so that sending it under a new id costs little."""
    return {name: msgspec.Raw(MSGPACK.encode(value)) for name, value in request.items() if name != "outcomes"}


def read_requests(lines: Iterable[tuple[str, bytes]]) -> list[Template]:
    """The templates of some lines, each of which comes with its place for messages."""
    requests = []
    for place, line in lines:
        try:
            requests.append(template(decode_map(line)))
        except (InvalidMessage, OverflowError) as error:
            raise InvalidMessage(f"{place}: {error}") from None
    if not requests:
        raise InvalidMessage("the file has no request")
    return requests


class Summary(msgspec.Struct, frozen=True):
    """The figures of one load test."""

    sent: int
    sent_per_s: float
    statuses: dict[str, int]
    latency_ms: dict[str, float]
    """A request that got no response counts with the time for which it was awaited."""


@dataclass(frozen=True)
class Result:
    """The latency and the status of each request of a load test."""

    due: Floats
    """The time at which each request was due, by `time.perf_counter`."""
    latency_ms: Floats
    statuses: Sequence[str]
    sent_per_s: float

    def summary(self) -> Summary:
        """The counts and the percentiles."""
        latencies = np.percentile(self.latency_ms, list(_PERCENTILES.values()), method="inverted_cdf").round(3).tolist()
        percentiles = dict(zip(_PERCENTILES, latencies, strict=True))
        return Summary(len(self.due), round(self.sent_per_s, 1), dict(Counter(self.statuses)), percentiles)


class LoadTest:
    """A producer and a consumer that send requests at a fixed rate, and time their responses."""

    def __init__(self, settings: Settings) -> None:
        kafka = Kafka(settings)
        self._requests, responses = settings.topic("requests"), settings.topic("responses")
        for topic in (self._requests, responses):
            kafka.require(topic)
        check_readable(kafka, responses)
        self._producer = kafka.producer()
        self._producer.list_topics(self._requests)
        self._reader = Reader(kafka, responses)
        self._reader.assign({place: span.stop for place, span in self._reader.spans([responses]).items()})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._producer.purge()
        self._reader.close()

    def run(
        self,
        requests: Sequence[Template],
        count: int,
        rate: float,
        timeout_s: float = 30,
        progress: Callable[[int], None] = lambda sent: None,
    ) -> Result:
        """Send `count` requests at `rate` a second, and await their responses."""
        prefix = f"{LOAD_TEST_PREFIX}{os.urandom(4).hex()}-"
        answered, statuses = np.full(count, np.nan), [_UNANSWERED] * count
        deadline = math.inf

        def receive() -> None:
            waiting, decoder = count, Decoder(_Status)
            while waiting and time.perf_counter() < deadline:
                messages, now = self._reader.take(0.05), time.perf_counter()
                for message in messages:
                    key = (message.key() or b"").decode(errors="replace")
                    if key.startswith(prefix) and statuses[number := int(key.removeprefix(prefix))] == _UNANSWERED:
                        answered[number], statuses[number] = now, decoder.decode(message.value()).status
                        waiting -= 1

        threads = ThreadPoolExecutor(1)
        receiver = threads.submit(receive)
        gc.disable()  # A collection here would count as the worker's latency.
        due = time.perf_counter() + 0.1 + np.arange(count) / rate
        try:
            for number, moment in enumerate(due.tolist()):
                key = f"{prefix}{number}"
                value = MSGPACK.encode(requests[number % len(requests)] | {"id": key})
                early = moment - time.perf_counter()
                if early > 0:
                    time.sleep(early)
                self._produce(key, value)
                self._producer.poll(0)
                progress(number + 1)
            sending_s = time.perf_counter() - float(due[0]) + 1 / rate
            deadline = time.perf_counter() + timeout_s
            receiver.result()
        finally:
            gc.enable()
            deadline = 0
            threads.shutdown()
        latency_ms = (np.nan_to_num(answered, nan=time.perf_counter()) - due) * 1000
        return Result(due, latency_ms, statuses, count / sending_s)

    def _produce(self, key: str, value: bytes) -> None:
        while True:
            try:
                return self._producer.produce(self._requests, value, key)  # type: ignore[no-any-return]
            except BufferError:
                self._producer.poll(0.01)
