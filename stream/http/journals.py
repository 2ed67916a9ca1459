"""What came over HTTP goes to Kafka, so that it is audited and collected like the rest. With no broker, to a file."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import BinaryIO

import msgspec

from rankstream.features.live import LiveTable
from rankstream.models.errors import Contradiction, Unavailable
from rankstream.models.stores.counters import RedisCounters
from rankstream.models.wire.codec import is_json, read_envelope
from rankstream.models.wire.feedback import read_feedback
from rankstream.models.wire.messages import Answer, Record
from rankstream.stream.intake import MAX_UNCONFIRMED, MAX_UNCONFIRMED_BYTES
from rankstream.stream.kafka import TIMEOUT_S
from rankstream.stream.outlet import Outlet
from rankstream.stream.outputs import Output
from rankstream.stream.settings import HTTP_REQUESTS, HTTP_RESPONSES, Settings


class KafkaJournal:
    """A response does not wait for the broker, so a kill can lose the last moments' records."""

    def __init__(self, settings: Settings, outlet: Outlet, max_bytes: int) -> None:
        self._topic, self._outlet, self._max_bytes = settings.topic, outlet, max_bytes
        self._changed = threading.Condition()
        self._count = self._bytes = 0

    @property
    def trouble(self) -> str | None:
        is_full = self._count > 10 * MAX_UNCONFIRMED or self._bytes > MAX_UNCONFIRMED_BYTES
        return "Kafka does not confirm the audits of earlier requests" if is_full else None

    def note(self, record: Record, answer: Answer) -> None:
        key = str(read_envelope(answer.response or next(iter(answer.audits), None)).id).encode()
        parts = [("audits", audit) for audit in answer.audits]
        if answer.status in ("ok", "degraded") and record[0] and answer.response:
            parts += [(HTTP_REQUESTS, record[0]), (HTTP_RESPONSES, answer.response)]
        if outputs := [
            Output("record", self._topic(name), key, value, [], time_ms=record[1] or 0) for name, value in parts
        ]:
            self._outlet.record(outputs, self._held(sum(len(value) for _, value in parts)))

    async def feedback(self, value: bytes) -> None:
        key, loop = str(read_feedback(value, None).request).encode(), asyncio.get_running_loop()
        if len(value) > self._max_bytes:
            raise Contradiction(f"it has {len(value)} bytes, and Kafka takes {self._max_bytes}")
        stored, release = asyncio.Event(), self._held(len(value))

        def confirmed() -> None:
            release()
            loop.call_soon_threadsafe(stored.set)

        self._outlet.record([Output("record", self._topic("feedback"), key, value, [])], confirmed)
        try:
            await asyncio.wait_for(stored.wait(), TIMEOUT_S)
        except TimeoutError:
            raise Unavailable("Kafka has not confirmed the event; sending it again is harmless") from None

    def wait(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._count, timeout_s)

    def _held(self, size: int) -> Callable[[], None]:
        def change(sign: int) -> None:
            with self._changed:
                self._count, self._bytes = self._count + sign, self._bytes + sign * size
                self._changed.notify_all()

        change(1)
        return partial(change, -1)


class FileJournal:
    """Audits as JSON Lines, if there is a file. Feedback goes straight to the live counters."""

    def __init__(self, file: BinaryIO | None, tables: Sequence[LiveTable], counters: RedisCounters | None) -> None:
        self.trouble: str | None = None
        self._file, self._tables, self._counters = file, tables, counters

    def note(self, record: Record, answer: Answer) -> None:
        try:
            for audit in answer.audits if self._file else ():
                line = audit if is_json(audit) else msgspec.json.encode(msgspec.msgpack.decode(audit))
                self._file.write(line + b"\n")  # type: ignore[union-attr]
        except OSError as error:
            self.trouble = f"cannot write the audits: {error}"

    async def feedback(self, value: bytes) -> None:
        event = read_feedback(value, None)
        if not (self._tables and self._counters):
            raise Contradiction("with no Kafka, feedback goes only to live counters, and no algorithm here has one")
        await asyncio.to_thread(self._counters.add, self._tables, [event])
