"""The synchronous way in: HTTP requests share the pool with Kafka's, in batches of whatever is waiting."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from rankstream.models.clock import unix_ms
from rankstream.models.errors import Unavailable
from rankstream.models.wire.messages import Answer, Record
from rankstream.stream.handler import Reply
from rankstream.stream.intake import BATCH_BYTES, BATCH_SIZE
from rankstream.stream.metrics import Metrics
from rankstream.stream.pool import Pool
from rankstream.stream.shadowing import shadow_audits


class Journal(Protocol):
    """Where what came over HTTP is recorded."""

    @property
    def trouble(self) -> str | None:
        """Why it can take no more."""

    def note(self, record: Record, answer: Answer) -> None: ...

    def feedback(self, value: bytes) -> Awaitable[None]:
        """Done when it is stored."""


class _Call(NamedTuple):
    record: Record
    answered: asyncio.Future[Answer]


class Door:
    def __init__(self, pool: Pool, metrics: Metrics, journal: Journal, why_closed: Callable[[], str | None]) -> None:
        self.pool, self.journal = pool, journal
        self._metrics, self._why_closed = metrics, why_closed
        self._waiting: deque[_Call] = deque()
        self._runners: set[asyncio.Task[None]] = set()

    def check_open(self) -> None:
        if reason := self._why_closed() or self.journal.trouble:
            raise Unavailable(reason)

    async def rank(self, value: bytes) -> Answer:
        call = _Call((value, unix_ms()), asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        if len(self._runners) < self.pool.size:
            self._runners.add(asyncio.create_task(self._run()))
        return await call.answered

    async def finish(self) -> None:
        """What was let in before it closed."""
        while self._runners:
            await asyncio.wait(self._runners)

    async def _run(self) -> None:
        try:
            while self._waiting:
                batch, size = list[_Call](), 0
                while self._waiting and len(batch) < BATCH_SIZE and size < BATCH_BYTES:
                    batch.append(self._waiting.popleft())
                    size += len(batch[-1].record[0] or b"")
                await self._answer(batch)
        finally:
            self._runners.discard(asyncio.current_task())

    async def _answer(self, batch: Sequence[_Call]) -> None:
        started, records, loop = time.time(), [call.record for call in batch], asyncio.get_running_loop()

        def deliver(start: int, reply: Reply) -> None:
            calls = batch[start : start + len(reply.answers)]
            for call, answer in zip(calls, reply.answers, strict=True):
                if not call.answered.done():
                    call.answered.set_result(answer)
            loop.call_soon(record, calls, reply)  # Behind the responses, which nothing should delay.

        def record(calls: Sequence[_Call], reply: Reply) -> None:
            for call, answer in zip(calls, reply.answers, strict=True):
                self.journal.note(call.record, answer)
            self._metrics.count([call.record[1] for call in calls], started, reply.answers, reply.tally)

        await self.pool.answer(records, deliver)
        if self.pool.lineup.has_shadows:
            for own, answer in zip(
                records, await shadow_audits(self.pool, self._metrics, records, started), strict=False
            ):
                self.journal.note(own, answer)
