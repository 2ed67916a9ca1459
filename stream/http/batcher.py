"""The batcher, through which HTTP requests share the pool with Kafka's, in batches of whatever is waiting."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple, Protocol

from rankstream.features.columns.keys import Key
from rankstream.features.errors import Unavailable
from rankstream.features.graph.tables import Table
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.messages.responses import Answer, Record
from rankstream.stream.kafka.request_consumer import BATCH_BYTES, BATCH_SIZE
from rankstream.stream.pool.protocol import RANK, Reply, Task
from rankstream.stream.pool.shadows import shadow_audits
from rankstream.stream.pool.supervisor import Pool
from rankstream.stream.telemetry.metrics import Metrics
from rankstream.stream.telemetry.tracing import Tracer

MAX_WAIT_S = 1.0
"""A request that no process has taken by then is refused. So is a new one that would wait for over half of that."""
_BATCH_S = 0.1
"""A batch has no more requests than take about this long, since each waits for all."""


class Overloaded(Unavailable):
    """A request would wait too long for a process."""


class AuditSink(Protocol):
    """A place where HTTP requests, their audits and feedback are recorded."""

    @property
    def trouble(self) -> str | None:
        """The reason that it is refusing records, or None if it is healthy."""

    @property
    def lost(self) -> int:
        """The number of answered requests that it could not record."""

    def flush(self) -> Awaitable[None]:
        """Bring what it keeps outside the process up to date. It is called twice a second."""

    def finish(self, timeout_s: float) -> Awaitable[None]:
        """Wait until all records are stored. It raises `Unavailable` if they are not."""

    def expect(self, count: int) -> Awaitable[None]:
        """Prepare for this many requests, before they are ranked. Each is then noted."""

    def note(self, record: Record, answer: Answer | None) -> None:
        """Record a request and its answer. There is no answer if its client has left."""

    def feedback(self, value: bytes) -> Awaitable[None]:
        """Store an event."""

    def upsert(self, table: Table, key: Key, row: bytes | None) -> Awaitable[None]:
        """Store a live table's row, or with none delete it."""


class _Call(NamedTuple):
    record: Record
    task: Task
    is_wanted: Callable[[], bool]
    deadline: float
    answered: asyncio.Future[Answer]
    headers: Mapping[str, str]


class RequestBatcher:
    """The queue of HTTP requests. `before_batch` may hold a batch back, as while a worker catches up."""

    def __init__(
        self,
        pool: Pool,
        metrics: Metrics,
        sink: AuditSink,
        why_closed: Callable[[], str | None],
        before_batch: Callable[[], Awaitable[None]],
        tracer: Tracer | None = None,
    ) -> None:
        self._tracer = tracer
        self.pool, self.sink, self.metrics = pool, sink, metrics
        self._why_closed, self._before_batch = why_closed, before_batch
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Call] = deque()
        self._runners: set[asyncio.Task[None]] = set()
        self._expiry: asyncio.TimerHandle | None = None
        self._recent_s = deque([0.0, 0.0, _BATCH_S], maxlen=5)
        """What each request took in the latest batches. At first nothing is refused, and batches are small."""
        self._largest_batch = 1

    def check_open(self) -> None:
        """Raise `Unavailable` if no request can be taken now."""
        reason = self._why_closed() or self.sink.trouble
        if reason:
            raise Unavailable(reason)

    async def answer(
        self, value: bytes, is_wanted: Callable[[], bool], task: Task = RANK, headers: Mapping[str, str] | None = None
    ) -> Answer:
        """The answer to a message. It raises `Overloaded`, or `ConnectionResetError` once `is_wanted` is false."""
        if self._waiting and len(self._waiting) * median(self._recent_s) > MAX_WAIT_S / 2 * self.pool.size:
            raise Overloaded("more requests are waiting than can be answered in time")
        call = _Call(
            (value, unix_ms()),
            task,
            is_wanted,
            self._loop.time() + MAX_WAIT_S,
            self._loop.create_future(),
            headers or {},
        )
        self._waiting.append(call)
        if len(self._runners) < self.pool.size:
            self._runners.add(asyncio.create_task(self._run()))
        self._expiry = self._expiry or self._loop.call_at(call.deadline, self._expire)
        return await call.answered

    async def finish(self) -> None:
        """Wait for the answers to the requests that were let in."""
        while self._runners:
            await asyncio.wait(self._runners)

    def _expire(self) -> None:
        while self._waiting and self._waiting[0].deadline <= self._loop.time():
            _fail(self._waiting.popleft(), Overloaded(f"no process was free for {MAX_WAIT_S:g} s"))
        self._expiry = self._loop.call_at(self._waiting[0].deadline, self._expire) if self._waiting else None

    async def _run(self) -> None:
        try:
            while self._waiting:
                await self._before_batch()
                batch = self._take()
                if batch:
                    started_s = time.perf_counter()
                    work_s = await (self._rank(batch) if batch[0].task == RANK else self._predict(batch))
                    self._note_times(work_s / len(batch), waited_s=time.perf_counter() - started_s - work_s)
        finally:
            self._runners.discard(asyncio.current_task())

    def _note_times(self, each_s: float, waited_s: float) -> None:
        """A batch waits for a process once, whatever its size, so only the work on each request limits that size."""
        self._largest_batch = max(1, int(_BATCH_S / max(each_s, _BATCH_S / BATCH_SIZE)))
        self._recent_s.append(each_s + waited_s / self._largest_batch)

    def _take(self) -> list[_Call]:
        """The next requests that have one task, without those that nobody waits for."""
        batch, size, waiting, most = list[_Call](), 0, self._waiting, self._largest_batch
        while waiting and len(batch) < most and size < BATCH_BYTES and (not batch or waiting[0].task == batch[0].task):
            call = waiting.popleft()
            if self._is_wanted(call):
                batch.append(call)
                size += len(call.record[0] or b"")
        return batch

    def _is_wanted(self, call: _Call) -> bool:
        if call.is_wanted() and not call.answered.done():
            return True
        self.metrics.http_requests["abandoned"] += 1
        _fail(call, ConnectionResetError())
        return False

    async def _predict(self, batch: Sequence[_Call]) -> float:
        """Like `_rank`, it returns the seconds that a process worked."""
        reply = await self.pool.attempt([call.record for call in batch], batch[0].task)
        if not isinstance(reply, Reply) and len(batch) > 1:
            return sum([await self._predict([call]) for call in batch])
        answers = reply.answers if isinstance(reply, Reply) else [Answer("degraded", None, (), reply)]
        for call, answer in zip(batch, answers, strict=True):
            if self._is_wanted(call):
                call.answered.set_result(answer)
        return sum(reply.stats.seconds.values()) if isinstance(reply, Reply) else 0

    async def _rank(self, batch: Sequence[_Call]) -> float:
        started, returned, work_s = time.time(), list[Record](), list[float]()

        def deliver(start: int, reply: Reply) -> None:
            work_s.extend(reply.stats.seconds.values())
            calls = batch[start : start + len(reply.answers)]
            sent = [
                answer if self._is_wanted(call) else None for call, answer in zip(calls, reply.answers, strict=True)
            ]
            for call, answer in zip(calls, sent, strict=True):
                if answer:
                    call.answered.set_result(answer)
                    returned.append(call.record)
            self._loop.call_soon(record, calls, sent, reply)  # Behind the responses, which nothing should delay.

        def record(calls: Sequence[_Call], sent: Sequence[Answer | None], reply: Reply) -> None:
            for call, answer in zip(calls, sent, strict=True):
                self.sink.note(call.record, answer)
            arrivals = [call.record[1] for call, answer in zip(calls, sent, strict=True) if answer]
            self.metrics.count(arrivals, started, list(filter(None, sent)), reply.stats, reply.histograms)
            if self._tracer:
                for call, answer in zip(calls, reply.answers, strict=True):
                    self._tracer.record(call.headers, call.record[1], answer, reply.stats, len(calls))

        await self.sink.expect(len(batch))
        await self.pool.answer([call.record for call in batch], deliver)
        if returned and self.pool.deployment.has_shadows:
            audits = await shadow_audits(self.pool, self.metrics, returned, started)
            for request, answer in zip(returned, audits, strict=False):
                self.sink.note(request, answer)
        return sum(work_s)


def _fail(call: _Call, error: Exception) -> None:
    if not call.answered.done():
        call.answered.set_exception(error)
