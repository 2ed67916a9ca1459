"""The sinks that record what came over HTTP: Kafka, so that it is collected like the rest, or else a file."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from rankstream.features.columns.keys import Key
from rankstream.features.errors import Unavailable
from rankstream.features.graph.tables import Table
from rankstream.ranking.counters.event_join import read_joinable
from rankstream.ranking.formats.decoder import read_envelope
from rankstream.ranking.formats.feedback import read_feedback
from rankstream.ranking.formats.json_codec import JSON
from rankstream.ranking.formats.registry import codec_of
from rankstream.ranking.formats.row_keys import write_key
from rankstream.ranking.messages.errors import Contradiction
from rankstream.ranking.messages.responses import Answer, Record
from rankstream.stream.http.audit_file import AuditFile
from rankstream.stream.http.batcher import AuditSink
from rankstream.stream.http.loss_counter import LossCounter
from rankstream.stream.kafka.cluster import TIMEOUT_S, Kafka
from rankstream.stream.kafka.output_producer import OutputProducer
from rankstream.stream.kafka.request_consumer import MAX_UNCONFIRMED, MAX_UNCONFIRMED_BYTES
from rankstream.stream.kafka.routing import Output
from rankstream.stream.live.direct_counting import DirectCounting
from rankstream.stream.live.table_topic import TableTopic
from rankstream.stream.settings import EVENTS, HTTP_REQUESTS, HTTP_RESPONSES
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_FULL = "Kafka does not confirm the records of earlier requests"


class KafkaSink(AuditSink):
    """An `AuditSink` that sends to Kafka. No response waits for that, so what is lost is counted."""

    trouble = None

    def __init__(self, kafka: Kafka, producer: OutputProducer, max_bytes: int, losses: LossCounter) -> None:
        self._topic, self._producer, self._max_bytes, self._losses = kafka.settings.topic, producer, max_bytes, losses
        self._table_topic = cache(lambda table: TableTopic(kafka, table.name, table.key or ()))
        self._loop = asyncio.get_running_loop()
        self._changed = threading.Condition()
        self._count = self._bytes = self._unnoted = 0
        self._warnings = Throttle(log)

    async def expect(self, count: int) -> None:
        self._unnoted += count
        await self._losses.cover(self._count + self._unnoted)

    @property
    def lost(self) -> int:
        return self._losses.lost

    async def flush(self) -> None:
        await self._losses.settle(self._count + self._unnoted, at_once=False)

    async def finish(self, timeout_s: float) -> None:
        is_confirmed = await asyncio.to_thread(self._wait, timeout_s)
        await self._losses.settle(self._count + self._unnoted, at_once=True)
        if not is_confirmed:
            raise Unavailable("stopped before Kafka confirmed the audits of some HTTP requests")

    def note(self, record: Record, answer: Answer | None) -> None:
        self._unnoted -= answer is None or answer.status != "shadow"
        if answer is None:
            return
        parts = [("audits", audit) for audit in answer.audits]
        if answer.status in ("ok", "degraded") and record[0] and answer.response:
            parts += [(HTTP_REQUESTS, record[0]), (HTTP_RESPONSES, answer.response)]
        is_ranking = len(parts) > len(answer.audits)
        parts += [(EVENTS, answer.served[1])] if answer.served else []
        if parts and self._is_full():
            self._warnings.warning("records_dropped", f"{_FULL}, so HTTP requests go unrecorded")
            self._lose(is_ranking)
        elif parts:
            key = str(read_envelope(answer.response or answer.audits[0]).id).encode()
            outputs = [
                Output("record", self._topic(name), key, part, [], time_ms=record[1] or 0) for name, part in parts
            ]
            on_loss = partial(self._loop.call_soon_threadsafe, self._lose, is_ranking)
            self._producer.record(outputs, self._held(sum(len(part) for _, part in parts)), on_loss)

    def _lose(self, is_ranking: bool) -> None:
        self._losses.lost += is_ranking

    def _is_full(self) -> bool:
        return self._count > 10 * MAX_UNCONFIRMED or self._bytes > MAX_UNCONFIRMED_BYTES

    async def feedback(self, value: bytes) -> None:
        key, loop = read_feedback(value, None).record_key, self._loop
        too_large = Contradiction(f"it has {len(value)} bytes, which is more than Kafka takes")
        if len(value) > self._max_bytes:
            raise too_large
        if self._is_full():
            raise Unavailable(_FULL)
        ended, refused, release = asyncio.Event(), threading.Event(), self._held(len(value))

        def done() -> None:
            release()
            loop.call_soon_threadsafe(ended.set)

        self._producer.record([Output("record", self._topic("feedback"), key, value, [])], done, refused.set)
        try:
            await asyncio.wait_for(ended.wait(), TIMEOUT_S)
        except TimeoutError:
            raise Unavailable("Kafka has not confirmed the event; sending it again is harmless") from None
        if refused.is_set():
            raise too_large

    async def upsert(self, table: Table, key: Key, row: bytes | None) -> None:
        if len(write_key(key)) + len(row or b"") > self._max_bytes:
            raise Contradiction(f"it has {len(row or b'')} bytes, which is more than Kafka takes")
        await asyncio.to_thread(self._table_topic(table).upsert, key, row)

    def _wait(self, timeout_s: float) -> bool:
        """Wait until Kafka has confirmed every record, and say whether it has."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._count, timeout_s)

    def _held(self, size: int) -> Callable[[], None]:
        def change(sign: int) -> None:
            with self._changed:
                self._count, self._bytes = self._count + sign, self._bytes + sign * size
                self._changed.notify_all()

        change(1)
        return partial(change, -1)


class FileSink(AuditSink):
    """An `AuditSink` that writes audits as JSON Lines, if there is a file, and adds feedback to the counters."""

    lost = 0

    def __init__(self, file: AuditFile | None, counting: DirectCounting | None) -> None:
        self._file, self._counting = file, counting
        self._thread = ThreadPoolExecutor(1)
        self._waiting = threading.BoundedSemaphore(MAX_UNCONFIRMED)

    @property
    def trouble(self) -> str | None:
        return self._file.trouble if self._file else None

    async def flush(self) -> None:
        if self._file:
            self._file.flush()

    async def finish(self, timeout_s: float) -> None:
        await self.flush()

    async def expect(self, count: int) -> None:
        pass

    def note(self, record: Record, answer: Answer | None) -> None:
        served = read_joinable(answer.served[1]) if answer and answer.served else None
        if self._counting and served:
            if self._waiting.acquire(blocking=False):
                self._thread.submit(self._counting.add, served).add_done_callback(lambda _: self._waiting.release())
            else:
                self._counting.note_dropped()
        if self._file and answer:
            for audit in answer.audits:
                self._file.append(
                    audit if JSON.recognises(audit) else JSON.encode(codec_of(audit).load(audit).read(Any))
                )

    async def feedback(self, value: bytes) -> None:
        event = read_feedback(value, None)
        if not self._counting:
            raise Contradiction("with no Kafka, feedback goes only to live counters, and no algorithm here has one")
        await asyncio.wrap_future(self._thread.submit(self._counting.add, event))

    async def upsert(self, table: Table, key: Key, row: bytes | None) -> None:
        raise Contradiction("rows go through Kafka, and this server has none; send them to a worker that has")
