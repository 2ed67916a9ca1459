"""A worker, which wires the consumer, the agents, the pool and the producer together, and starts and stops them.

consumer thread -> channel -> rank agent -> pool -> producer -> offsets
state thread    -> channel -> reload agent -> pool
"""

import asyncio
import gc
import logging
import os
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack, closing, suppress
from functools import partial

import uvloop
from msgspec.structs import replace

from rankstream.features.errors import RankstreamError, Unavailable
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.problems import problem
from rankstream.ranking.messages.responses import Answer, Problem
from rankstream.ranking.pipeline.stats import BatchStats
from rankstream.stream.agents import Agents
from rankstream.stream.deployment import heartbeats
from rankstream.stream.deployment.redis_maintenance import RedisMaintenance
from rankstream.stream.deployment.reloader import Reloader
from rankstream.stream.deployment.state_follower import StateFollower
from rankstream.stream.deployment.state_log import StateLog
from rankstream.stream.http.api import Api
from rankstream.stream.http.audit_sinks import KafkaSink
from rankstream.stream.http.batcher import RequestBatcher
from rankstream.stream.http.loss_counter import LossCounter, remove_old_losses
from rankstream.stream.http.server import AccessControl, health_routes, listening
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.groups import position_group
from rankstream.stream.kafka.handover import Handover
from rankstream.stream.kafka.lag import LagReader
from rankstream.stream.kafka.offsets import InFlight, OffsetLedger
from rankstream.stream.kafka.output_producer import OutputProducer
from rankstream.stream.kafka.reader import check_readable
from rankstream.stream.kafka.records import Message, arrival_ms, headers_of
from rankstream.stream.kafka.request_consumer import Delivery, RequestConsumer
from rankstream.stream.kafka.schema_queue import LONGEST_WAIT_S, SchemaQueue
from rankstream.stream.lifecycle import Lifecycle
from rankstream.stream.live.live_data import LiveData, live_topics
from rankstream.stream.pool.protocol import ProcessConfig, Reply
from rankstream.stream.pool.shadows import shadow_audits
from rankstream.stream.pool.supervisor import new_pool
from rankstream.stream.settings import HTTP_REQUESTS, HTTP_RESPONSES, TOPICS, WorkerOptions
from rankstream.stream.stores.stores import Stores
from rankstream.stream.telemetry.logs import Throttle, facts
from rankstream.stream.telemetry.metrics import Metrics, WorkerStatus
from rankstream.stream.telemetry.tracing import Tracer
from rankstream.stream.telemetry.traffic import keep_traffic, remove_old_traffic

log = logging.getLogger(__name__)

DRAIN_TIMEOUT_S = 20.0
_MAINTENANCE_INTERVAL_S = 2.0
_CHECK_INTERVAL_S = 5.0
_LAG_TIMEOUT_S = 1.0
_HANDOVER_INTERVAL_S = 0.1
_CATCH_UP_S = 15.0


def serve(config: ProcessConfig, options: WorkerOptions) -> None:
    """Serve until SIGTERM or SIGINT. It raises if the worker cannot go on, or leaves a request unanswered."""
    uvloop.run(_serve(config, options))


async def _serve(config: ProcessConfig, options: WorkerOptions) -> None:
    await Worker(config, options).run()


class Worker:
    """One process that serves from Kafka, and over HTTP if it is asked to."""

    def __init__(self, config: ProcessConfig, options: WorkerOptions) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
        self._options = options
        self._life = Lifecycle()
        self._waiting_since: dict[InFlight, float] = {}
        self._warnings = Throttle(log)
        self._announcing = asyncio.Lock()
        self._resuming = asyncio.Lock()
        self._awake_at = 0.0

        by_name, settings = config.algorithms(), config.settings
        self._group = options.group or settings.default_group
        algorithms = list(by_name.values())
        self._stores = Stores(settings)
        others = heartbeats.read_heartbeats(self._stores.serving)
        heartbeats.check_group(others, self._group, by_name.keys())
        self._kafka = Kafka(settings)
        self._live, live_roles = LiveData(algorithms, self._stores, options.max_staleness_s), live_topics(algorithms)
        access = options.http and AccessControl(options.http[0], options.token)
        is_open = access and (options.token or not access.needs_token)
        topics = (*TOPICS, HTTP_REQUESTS, HTTP_RESPONSES) if is_open else TOPICS
        self._kafka.ensure_topics(map(settings.topic, dict.fromkeys([*topics, *live_roles])), options.partitions)
        for name in ("requests", "parameters", *live_roles):
            check_readable(self._kafka, settings.topic(name))
        position_group(self._kafka, self._group, {other.group for other in others})
        self._written_topics = [settings.topic(name) for name in topics if name not in ("requests", "parameters")]

        # The rest is for the key, the headers and the batch's own fields.
        max_bytes = (
            self._kafka.max_message_bytes(map(settings.topic, ("responses", "audits", "dead-letters"))) * 9 // 10
        )
        config = replace(config, max_audit_bytes=max_bytes)

        self._pool = new_pool(config, options)
        self._pool.schemas = self._kafka.schemas.catalog
        roles = ("responses", "audits") if options.schema_audits else ("responses",)
        wait_s = min(LONGEST_WAIT_S, options.progress_timeout_s / 2)
        self._schema_queue = SchemaQueue(self._kafka.schemas, roles, wait_s, self._answer, self._refuse)
        self._metrics = Metrics(list(by_name))
        self._tracer = Tracer() if options.tracing else None
        self._producer = OutputProducer(
            self._kafka, max_bytes, partial(self._metrics.time, "deliver"), options.audit_compression
        )
        self._ledger = OffsetLedger()
        self._states = StateLog(self._kafka, self._stores.serving, self._reject_event)
        self._reloader = Reloader(algorithms, self._states, self._stores, self._pool, self._live.backfill)
        self._maintenance = RedisMaintenance(self._kafka, self._stores, self._states, self._reloader)

        self._losses = LossCounter(self._stores.serving, self.name)
        self._sink = KafkaSink(self._kafka, self._producer, max_bytes, self._losses)
        self._batcher = RequestBatcher(
            self._pool, self._metrics, self._sink, self._why_not_serving, self._catch_up_after_pause, self._tracer
        )
        self._routes = Api(self._batcher, algorithms, access).routes() if access else []

        self._agents = Agents(self._life.fail)
        put_batch = self._agents.agent("rank", self._rank, self._pool.size)
        self._wake_reload = self._agents.agent("reload", self._reload)
        self._agents.timer(heartbeats.INTERVAL_S, self._announce)
        self._follower = StateFollower(self._states, partial(self._wake_reload, "event"))
        self._agents.timer(heartbeats.INTERVAL_S, self._catch_up_after_pause)
        self._agents.timer(heartbeats.INTERVAL_S, self._sink.settle)
        self._agents.timer(_MAINTENANCE_INTERVAL_S, self._maintain)
        self._agents.timer(_CHECK_INTERVAL_S, self._check_servers)
        self._agents.timer(heartbeats.INTERVAL_S, self._retry_schemas)
        self._agents.timer(_MAINTENANCE_INTERVAL_S, self._check_progress)
        self._consumer = RequestConsumer(self._kafka, self._group, self._ledger, self._pool.size, put_batch)
        self._handover = Handover(
            self._kafka, self._producer, by_name, self._confirm, self._send, self._consumer.step_aside
        )
        self._agents.timer(_HANDOVER_INTERVAL_S, self._hand_over)
        self._reports_responses = any(algorithm.needs_responses for algorithm in algorithms)
        self._live.connect(self._kafka, self._producer, self.name, heartbeats.SilentWorkerWatch(self._stores.serving))

    async def run(self) -> None:
        """Start the parts in order, and stop them in reverse at a signal or a failure."""
        life = self._life
        life.stop_on_signals()
        # What starts last stops first: no new requests, then the drain, then what the drain needs.
        async with AsyncExitStack() as stack:
            if self._tracer:
                stack.callback(self._tracer.close)
            if self._options.http:
                lag_reader = stack.enter_context(closing(LagReader(self._kafka, self._group, _LAG_TIMEOUT_S)))
                scrape = partial(self._scrape, lag_reader, asyncio.Lock())
                routes = [*health_routes(self._why_not_ready, scrape), *self._routes]
                await stack.enter_async_context(listening(*self._options.http, routes))
            stack.push_async_callback(self._announce, 0)
            stack.push_async_callback(life.task(self._pool.run))
            stack.push_async_callback(life.thread(self._producer.run, self._producer.stop))
            for loop in self._live.loops:
                stack.push_async_callback(life.thread(loop.run, loop.stop))
            if await life.unless_stopped(self._pool.started()):
                await stack.enter_async_context(self._agents)
                stack.push_async_callback(life.thread(self._follower.run, self._follower.stop))
                await life.unless_stopped(self._catch_up_after_pause())
            if await life.unless_stopped(self._await_packages_and_live_data()):
                log.info("worker %s is starting to serve", self.name, extra=facts("started", worker=self.name))
                # What start-up made is not garbage, and scanning it would make each full collection a long pause.
                gc.freeze()
                life.owes_answers = True
                stack.push_async_callback(self._drain)
                stack.push_async_callback(life.thread(self._consumer.run, self._consumer.stop))
                await life.stopping.wait()
        if life.failure:
            raise life.failure

    async def _await_packages_and_live_data(self) -> None:
        await self._reloader.ready.wait()
        await self._live.ready(lambda: self._pool.packages.values())

    async def _rank(self, batch: list[Delivery]) -> None:
        if self._kafka.schemas.is_used and not (batch := await self._schema_queue.admit(batch)):
            self._consumer.batch_done()
        else:
            await self._answer(batch, self._consumer.batch_done)

    async def _answer(self, batch: list[Delivery], batch_done: Callable[[], None] = lambda: None) -> None:
        await self._catch_up_after_pause()
        started, records = time.time(), [(message.value(), arrival_ms(message)) for message, _ in batch]
        shadowed = self._pool.deployment.has_shadows

        def deliver(start: int, reply: Reply) -> None:
            end, handed_over = start + len(reply.answers), list[Answer]()
            if end == len(batch) and not shadowed:
                batch_done()
            for (message, in_flight), answer in zip(batch[start:end], reply.answers, strict=True):
                size = len(message.value() or b"") + len(answer.response or b"") + sum(map(len, answer.audits))
                self._ledger.weigh(in_flight, size)
                if answer.problem and self._handover.takes((message, in_flight), answer):
                    handed_over.append(answer)
                    continue
                # The last request's wait for the broker stands for the batch's.
                self._producer.send(
                    message, answer, partial(self._ledger.confirm, in_flight), in_flight is batch[-1][1]
                )
                if answer.problem:
                    self._warnings.warning(answer.problem.code, answer.problem.message)
            arrivals = [arrival for _, arrival in records[start:end]]
            answered = (
                [answer for answer in reply.answers if answer not in handed_over] if handed_over else reply.answers
            )
            self._metrics.count(arrivals, started, answered, reply.stats, reply.histograms)
            if self._tracer:
                for (message, _), arrival, answer in zip(batch[start:end], arrivals, reply.answers, strict=True):
                    headers = {name: (value or b"").decode("latin-1") for name, value in headers_of(message)}
                    place = (message.topic(), message.partition(), message.offset())
                    self._tracer.record(headers, arrival, answer, reply.stats, end - start, place)

        await self._pool.answer(records, deliver)
        if shadowed:
            answers = await shadow_audits(self._pool, self._metrics, records, started)
            batch_done()
            for (message, _), answer in zip(batch, () if self._producer.trouble else answers, strict=False):
                self._producer.send(message, answer, lambda: None, False)

    def _refuse(self, delivery: Delivery, cause: Problem) -> None:
        message, in_flight = delivery
        self._ledger.weigh(in_flight, len(message.value() or b""))
        self._send(delivery, Answer("error", None, (), cause))

    def _send(self, delivery: Delivery, answer: Answer) -> None:
        """Send a refusal that is not part of a batch."""
        self._producer.send(delivery[0], answer, partial(self._confirm, delivery), False)
        if answer.problem:
            self._warnings.warning(answer.problem.code, answer.problem.message)
        self._metrics.count([], time.time(), [answer], BatchStats())

    def _confirm(self, delivery: Delivery) -> None:
        self._ledger.confirm(delivery[1])

    async def _hand_over(self) -> None:
        if self._handover:
            with suppress(Unavailable):  # While Redis is away, nobody knows who serves what.
                workers = await asyncio.to_thread(heartbeats.read_heartbeats, self._stores.serving)
                self._handover.settle(
                    heartbeats.partitions_by_algorithm(workers, self._group), self._consumer.partitions
                )

    async def _retry_schemas(self) -> None:
        await self._schema_queue.retry()
        if self._schema_queue and (cause := self._schema_queue.trouble):
            self._warnings.warning("schema_unavailable", f"{cause}; requests that need it are waiting")

    async def _check_progress(self) -> None:
        now, limit_s = time.monotonic(), self._options.progress_timeout_s
        self._waiting_since = {
            in_flight: self._waiting_since.get(in_flight, now) for in_flight in self._ledger.oldest()
        }
        for in_flight, since in self._waiting_since.items():
            # A restart does not end an outage of Kafka, and HTTP can be served meanwhile.
            cause = self._producer.refusal or (None if in_flight.is_answered else "the pool is stuck")
            if cause and now - since > limit_s:
                self._life.fail(Unavailable(f"partition {in_flight.partition} has not moved in {limit_s:g} s: {cause}"))

    async def _scrape(self, lag_reader: LagReader, turn: asyncio.Lock) -> bytes:
        lag = {}
        with suppress(Unavailable):
            async with turn:  # Or scrapes during an outage could take every thread.
                lag = await asyncio.to_thread(lag_reader.read, list(self._consumer.partitions))
        reloader = self._reloader
        status = WorkerStatus(
            not self._trouble(),
            lag,
            self._pool.packages,
            reloader.refusals,
            self._pool.restarts,
            self._losses.lost,
            bool(self._states.troubles or reloader.doubt),
            self._live.statuses(),
            len(self._schema_queue),
            self._pool.manifests,
        )
        return self._metrics.render(status)

    async def _reload(self, cause: str) -> None:
        await self._reloader.reconcile()
        self._live.knows_packages.set()
        await self._announce()

    async def _catch_up_after_pause(self) -> None:
        """A publisher does not wait for a worker with no heartbeat, as one has at its start or after a pause."""
        if self._was_paused():
            async with self._resuming:
                if self._was_paused():
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_CATCH_UP_S):
                            # In this order, any publish either has been read or waits for this worker.
                            await self._announce()
                            await self._follower.catch_up()
                    await self._reloader.reconcile()
                    self._live.knows_packages.set()
                    self._waiting_since = {}
                    self._awake_at = time.time()
        self._awake_at = time.time()

    def _was_paused(self) -> bool:
        return time.time() - self._awake_at > heartbeats.TTL_S / 2  # The monotonic clock stops in a suspended machine.

    def _reject_event(self, message: Message, error: InvalidMessage) -> None:
        self._warnings.warning("invalid_event", f"{message.topic()} offset {message.offset()}: {error}")
        self._producer.reject(message, problem("invalid_event", error))

    def _why_not_serving(self) -> str | None:
        if self._life.stopping.is_set():
            return "stopping"
        loading = None if self._reloader.ready.is_set() else self._reloader.doubt or "no verified package yet"
        return self._live.why_not_ready(self._pool.packages.values()) or loading

    def _why_not_ready(self) -> str | None:
        """For `/readyz`. An outage of Kafka is no reason, or a load balancer would drop every worker's HTTP."""
        joining = None if self._consumer.has_joined else self._why_not_joined()
        return self._why_not_serving() or joining or self._producer.refusal or self._maintenance.trouble

    def _trouble(self) -> str | None:
        return self._why_not_ready() or self._why_not_joined() or self._producer.trouble

    def _why_not_joined(self) -> str | None:
        if self._consumer.joined:
            return None
        return f"not in the consumer group: still joining, or Kafka at {self._kafka.settings.brokers} is away"

    async def _announce(self, ttl_s: float = heartbeats.TTL_S) -> None:
        # One at a time, or an older heartbeat could land on top of a verdict.
        async with self._announcing:
            reason, serving = self._trouble(), list(self._reloader.serving.values())
            heartbeat = heartbeats.Heartbeat(
                self.name,
                self._group,
                not reason,
                sorted(self._consumer.partitions),
                serving,
                reason,
                self._metrics.traffic(),
                live=self._live.statuses(),
                drift=self._metrics.drift({**self._pool.packages, **self._pool.manifests}),
                reports_responses=self._reports_responses,
            )
            if heartbeat.traffic.statuses:
                await self._tolerating(keep_traffic, self._stores.serving, self.name, heartbeat.traffic)
            await self._tolerating(self._stores.serving.announce, self.name, MSGPACK.encode(heartbeat), ttl_s)

    async def _maintain(self) -> None:
        self._wake_reload("upkeep")
        await self._tolerating(self._maintenance.refill, self._pool.deployment.ids)
        await self._tolerating(self._maintenance.clean_up)

    async def _check_servers(self) -> None:
        await self._tolerating(self._producer.find_leaders, self._written_topics)
        await self._reloader.check_store()
        await self._tolerating(remove_old_losses, self._stores.serving)
        await self._tolerating(remove_old_traffic, self._stores.serving)

    async def _tolerating(self, chore: Callable[..., None], *arguments: object) -> None:
        try:
            await asyncio.to_thread(chore, *arguments)
        except (RankstreamError, OSError) as error:
            self._warnings.warning("upkeep", str(error))

    async def _drain(self) -> None:
        deadline = time.monotonic() + (0 if self._life.failure else DRAIN_TIMEOUT_S)
        self._schema_queue.wait_s = 0
        await self._batcher.finish()
        if not await asyncio.to_thread(self._sink.wait, deadline - time.monotonic()):
            self._life.fail(Unavailable("stopped before Kafka confirmed the audits of some HTTP requests"))
        await self._sink.settle(at_once=True)
        if not await asyncio.to_thread(self._ledger.wait, None, deadline - time.monotonic()):
            self._life.fail(
                Unavailable(f"stopped with {self._ledger.unconfirmed} requests unanswered; they stay queued")
            )
        self._life.owes_answers = False
        await asyncio.to_thread(self._consumer.close)
