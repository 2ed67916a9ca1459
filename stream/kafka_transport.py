"""The transport that answers requests from Kafka.

consumer thread -> channel -> rank agent -> pool -> producer -> offsets
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, closing, suppress
from functools import partial

from rankstream.features.errors import Unavailable
from rankstream.features.runtime.stats import BatchStats
from rankstream.ranking.messages.responses import Answer, Problem, Record
from rankstream.stream.agents import Agents
from rankstream.stream.deployment import heartbeats
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.handover import Handover
from rankstream.stream.kafka.lag import LagReader
from rankstream.stream.kafka.offsets import InFlight, OffsetLedger
from rankstream.stream.kafka.output_producer import Answered, OutputProducer
from rankstream.stream.kafka.records import arrival_ms, headers_of
from rankstream.stream.kafka.request_consumer import Delivery, RequestConsumer
from rankstream.stream.kafka.schema_queue import LONGEST_WAIT_S, SchemaQueue
from rankstream.stream.pool.protocol import Reply
from rankstream.stream.pool.shadows import shadow_audits
from rankstream.stream.server import Part, Server
from rankstream.stream.telemetry.metrics import WorkerStatus

_LAG_TIMEOUT_S = 1.0
_HANDOVER_INTERVAL_S, _PROGRESS_INTERVAL_S, _LEADERS_INTERVAL_S = 0.1, 2.0, 5.0


class KafkaTransport(Part):
    """The part of a server that reads the requests topic, and writes the responses and the audits."""

    def __init__(
        self, server: Server, kafka: Kafka, agents: Agents, max_bytes: int, written_topics: Sequence[str]
    ) -> None:
        options = server.options
        self._server, self._kafka, self._agents = server, kafka, agents
        self.group = options.group or kafka.settings.default_group
        self.producer = OutputProducer(
            kafka, max_bytes, partial(server.metrics.time, "deliver"), options.audit_compression
        )
        self._ledger = OffsetLedger()
        self._waiting_since_s: dict[InFlight, float] = {}
        self._lag_reader: LagReader | None = None
        self._reading_lag = asyncio.Lock()

        server.pool.schemas = kafka.schemas.catalog
        roles = ("responses", "audits") if options.schema_audits else ("responses",)
        wait_s = min(LONGEST_WAIT_S, options.progress_timeout_s / 2)
        self._schema_queue = SchemaQueue(kafka.schemas, roles, wait_s, self._answer, self._refuse)
        submit = agents.agent("rank", self._rank, server.pool.size)
        self.consumer = RequestConsumer(kafka, self.group, self._ledger, server.pool.size, submit)
        self._handover = Handover(
            kafka, self.producer, server.names, self._confirm, self._send, self.consumer.step_aside
        )

        async def find_leaders() -> None:
            await server.tolerating(self.producer.find_leaders, written_topics)

        agents.timer(_LEADERS_INTERVAL_S, find_leaders)
        agents.timer(heartbeats.INTERVAL_S, self._retry_schemas)
        agents.timer(_PROGRESS_INTERVAL_S, self._check_progress)
        agents.timer(_HANDOVER_INTERVAL_S, self._hand_over)

    async def start(self, stack: AsyncExitStack) -> None:
        if self._server.options.http:
            self._lag_reader = stack.enter_context(closing(LagReader(self._kafka, self.group, _LAG_TIMEOUT_S)))
        stack.push_async_callback(self._server.life.thread(self.producer.run, self.producer.stop))

    async def prepare(self, stack: AsyncExitStack) -> None:
        await stack.enter_async_context(self._agents)
        stack.push_async_callback(asyncio.to_thread, self.consumer.close)

    async def open(self, stack: AsyncExitStack) -> None:
        stack.push_async_callback(self._server.life.thread(self.consumer.run, self.consumer.stop))

    async def drain(self, deadline_s: float) -> None:
        self._schema_queue.wait_s = 0
        if not await asyncio.to_thread(self._ledger.wait, None, deadline_s - time.monotonic()):
            unanswered = self._ledger.unconfirmed
            self._server.life.fail(Unavailable(f"stopped with {unanswered} requests unanswered; they stay queued"))

    def why_not_ready(self) -> str | None:
        first_join = None if self.consumer.has_joined else self._why_not_joined()
        return first_join or self.producer.refusal

    def outage(self) -> str | None:
        return self._why_not_joined() or self.producer.trouble

    async def described(self, status: WorkerStatus) -> WorkerStatus:
        assert self._lag_reader
        with suppress(Unavailable):
            async with self._reading_lag:  # Or scrapes during an outage could take every thread.
                lag = await asyncio.to_thread(self._lag_reader.read, list(self.consumer.partitions))
                status = status._replace(lag=lag)
        return status._replace(awaiting_schema=len(self._schema_queue))

    async def _rank(self, batch: list[Delivery]) -> None:
        """The rank agent. Requests that wait for a schema are answered later, by the schema queue."""
        admitted = await self._schema_queue.admit(batch) if self._kafka.schemas.is_used else batch
        if admitted:
            await self._answer(admitted, self.consumer.batch_done)
        else:
            self.consumer.batch_done()

    async def _answer(self, batch: list[Delivery], free_process: Callable[[], None] = lambda: None) -> None:
        server = self._server
        await server.packages.catch_up()
        started_s, has_shadows = time.time(), server.pool.deployment.has_shadows
        records = [(message.value(), arrival_ms(message)) for message, _ in batch]

        def deliver(start: int, reply: Reply) -> None:
            part = slice(start, start + len(reply.answers))
            if part.stop == len(batch) and not has_shadows:
                free_process()
            self._deliver(batch[part], records[part], reply, started_s)

        await server.pool.answer(records, deliver)
        if has_shadows:
            answers = await shadow_audits(server.pool, server.metrics, records, started_s)
            free_process()
            if not self.producer.trouble:
                messages = [message for message, _ in batch]
                self.producer.send(list(map(Answered, messages, answers)))

    def _deliver(
        self, deliveries: Sequence[Delivery], records: Sequence[Record], reply: Reply, started_s: float
    ) -> None:
        """Send a process's answers, and count them."""
        server, answered = self._server, []
        for delivery, answer in zip(deliveries, reply.answers, strict=True):
            message, in_flight = delivery
            size = len(message.value() or b"") + len(answer.response or b"") + sum(map(len, answer.audits))
            self._ledger.weigh(in_flight, size)
            if answer.problem and self._handover.takes(delivery, answer):
                continue
            answered.append(Answered(message, answer, partial(self._ledger.confirm, in_flight)))
            if answer.problem:
                server.warnings.warning(answer.problem.code, answer.problem.message)
        self.producer.send(answered, timed=True)
        sent = [entry.answer for entry in answered]
        arrivals_ms = [arrival for _, arrival in records]
        server.metrics.count(arrivals_ms, started_s, sent, reply.stats, reply.histograms)
        if server.tracer:
            for (message, _), arrival, answer in zip(deliveries, arrivals_ms, reply.answers, strict=True):
                headers = {name: (value or b"").decode("latin-1") for name, value in headers_of(message)}
                place = (message.topic(), message.partition(), message.offset())
                server.tracer.record(headers, arrival, answer, reply.stats, len(deliveries), place)

    def _refuse(self, delivery: Delivery, cause: Problem) -> None:
        message, in_flight = delivery
        self._ledger.weigh(in_flight, len(message.value() or b""))
        self._send(delivery, Answer("error", response=None, audits=(), problem=cause))

    def _send(self, delivery: Delivery, answer: Answer) -> None:
        """Send a refusal that is not part of a batch."""
        message, _ = delivery
        self.producer.send([Answered(message, answer, partial(self._confirm, delivery))])
        if answer.problem:
            self._server.warnings.warning(answer.problem.code, answer.problem.message)
        self._server.metrics.count([], time.time(), [answer], BatchStats())

    def _confirm(self, delivery: Delivery) -> None:
        _, in_flight = delivery
        self._ledger.confirm(in_flight)

    async def _hand_over(self) -> None:
        if self._handover:
            with suppress(Unavailable):  # While Redis is away, nobody knows who serves what.
                workers = await asyncio.to_thread(heartbeats.read_heartbeats, self._server.stores.serving)
                self._handover.settle(heartbeats.partitions_by_algorithm(workers, self.group), self.consumer.partitions)

    async def _retry_schemas(self) -> None:
        await self._schema_queue.retry()
        cause = self._schema_queue.trouble
        if self._schema_queue and cause:
            self._server.warnings.warning("schema_unavailable", f"{cause}; requests that need it are waiting")

    async def _check_progress(self) -> None:
        """Fail if one request holds its partition back for too long, unless the cause is an outage of Kafka.

        A restart would not end that, and HTTP can be served meanwhile.
        """
        now_s, limit_s = time.monotonic(), self._server.options.progress_timeout_s
        self._waiting_since_s = {oldest: self._waiting_since_s.get(oldest, now_s) for oldest in self._ledger.oldest()}
        for in_flight, since_s in self._waiting_since_s.items():
            waited_s = now_s - max(since_s, self._server.packages.resumed_s)
            cause = self.producer.refusal or (None if in_flight.is_answered else "the pool is stuck")
            if cause and waited_s > limit_s:
                self._server.life.fail(
                    Unavailable(f"partition {in_flight.partition} has not moved in {limit_s:g} s: {cause}")
                )

    def _why_not_joined(self) -> str | None:
        if self.consumer.joined:
            return None
        return f"not in the consumer group: still joining, or Kafka at {self._kafka.settings.brokers} is away"
