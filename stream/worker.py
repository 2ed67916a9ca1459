"""A worker: wires intake, agents, pool and outlet together, and starts and stops them in order.

intake thread -> channel -> rank agent -> pool -> outlet -> offsets
state thread  -> channel -> reload agent -> pool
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

from rankstream.features.errors import RankstreamError
from rankstream.models.errors import InvalidMessage, Unavailable
from rankstream.models.wire import codec, responses
from rankstream.stream.agents import Agents
from rankstream.stream.counting import Counting
from rankstream.stream.handler import Job, Reply
from rankstream.stream.http.api import Api
from rankstream.stream.http.door import Door
from rankstream.stream.http.journals import KafkaJournal
from rankstream.stream.http.web import Guard, health_routes, listening
from rankstream.stream.intake import Delivery, Intake
from rankstream.stream.kafka import Kafka, Message, arrival_ms
from rankstream.stream.lifecycle import Lifecycle
from rankstream.stream.logs import Throttle, facts
from rankstream.stream.metrics import Condition, Metrics
from rankstream.stream.offsets import OffsetLedger, Ticket
from rankstream.stream.options import Options
from rankstream.stream.outlet import Outlet
from rankstream.stream.parameters import heartbeats
from rankstream.stream.parameters.reload import Reloader
from rankstream.stream.parameters.states import StateLog
from rankstream.stream.parameters.stores import Stores
from rankstream.stream.pool import new_pool
from rankstream.stream.settings import HTTP_REQUESTS, HTTP_RESPONSES, TOPICS
from rankstream.stream.shadowing import shadow_audits
from rankstream.stream.tools.backlog import Backlog

log = logging.getLogger(__name__)

DRAIN_TIMEOUT_S = 20.0
_UPKEEP_INTERVAL_S = 2.0
_LAG_TIMEOUT_S = 1.0


def serve(job: Job, options: Options) -> None:
    """Until SIGTERM or SIGINT. Raises if the worker cannot go on, or leaves a request unanswered."""
    uvloop.run(_serve(job, options))


async def _serve(job: Job, options: Options) -> None:
    await Worker(job, options).run()


class Worker:
    def __init__(self, job: Job, options: Options) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
        self._options = options
        self._life = Lifecycle()
        self._waiting_since: dict[Ticket, float] = {}
        self._warnings = Throttle(log)
        self._announcing = asyncio.Lock()
        self._reading_states = True

        (job, responder), settings = job.frozen(), job.settings
        self._group = options.group or settings.default_group
        algorithms = responder.algorithms.values()
        self._stores = Stores(settings)
        heartbeats.check_group(self._stores.serving, self._group, responder.algorithms.keys())
        self._kafka = Kafka(settings)
        live_tables = self._stores.check_counters(algorithms)
        guard = options.http and Guard(options.http[0], options.token)
        is_open = guard and (options.token or not guard.needs_token)
        topics = (*TOPICS, HTTP_REQUESTS, HTTP_RESPONSES) if is_open else TOPICS
        self._kafka.ensure_topics(map(settings.topic, topics), options.partitions)

        # The rest is for the key, the headers and the batch's own fields.
        max_bytes = (
            self._kafka.max_message_bytes(map(settings.topic, ("responses", "audits", "dead-letters"))) * 9 // 10
        )
        job = replace(job, max_audit_bytes=max_bytes)

        self._pool = new_pool(job, responder, options)
        self._metrics = Metrics(list(responder.algorithms))
        self._outlet = Outlet(self._kafka, max_bytes, partial(self._metrics.time, "deliver"))
        self._ledger = OffsetLedger()
        self._states = StateLog(self._kafka, self._reject_event)
        self._reloader = Reloader(algorithms, self._states, self._stores, self._pool)

        self._journal = KafkaJournal(settings, self._outlet, max_bytes)
        self._door = Door(self._pool, self._metrics, self._journal, self._why_not_serving)
        self._routes = (
            Api(self._door, list(algorithms), lambda: self._reloader.packages, guard).routes() if guard else []
        )

        self._agents = Agents(self._life.fail)
        put_batch = self._agents.agent("rank", self._rank, self._pool.size)
        self._wake_reload = self._agents.agent("reload", self._reload)
        self._agents.timer(heartbeats.INTERVAL_S, self._announce)
        self._agents.timer(_UPKEEP_INTERVAL_S, self._upkeep)
        self._agents.timer(_UPKEEP_INTERVAL_S, self._check_progress)
        self._intake = Intake(self._kafka, self._group, self._ledger, self._pool.size, put_batch)
        self._counting = None
        if live_tables and self._stores.counters:
            timed = partial(self._metrics.time, "feedback")
            self._counting = Counting(
                self._kafka, live_tables, self._stores.counters, self._agents, self._outlet.reject, timed
            )

    async def run(self) -> None:
        life = self._life
        life.stop_on_signals()
        # What starts last stops first: no new requests, then the drain, then what the drain needs.
        async with AsyncExitStack() as stack:
            if self._options.http:
                backlog = stack.enter_context(closing(Backlog(self._kafka, self._group, _LAG_TIMEOUT_S)))
                scrape = partial(self._scrape, backlog, asyncio.Lock())
                routes = [*health_routes(self._why_not_ready, scrape), *self._routes]
                await stack.enter_async_context(listening(*self._options.http, routes))
            stack.push_async_callback(self._announce, 0)
            stack.push_async_callback(life.task(self._pool.run))
            stack.push_async_callback(life.thread(self._outlet.run, self._outlet.stop))
            if await life.unless_stopped(self._pool.started()):
                await stack.enter_async_context(self._agents)
                stack.push_async_callback(life.thread(self._follow_states, self._leave_states))
                if self._counting:
                    stack.push_async_callback(life.thread(self._counting.run, self._counting.stop))
                self._wake_reload("start")
            if await life.unless_stopped(self._reloader.ready.wait()):
                log.info("worker %s is starting to serve", self.name, extra=facts("started", worker=self.name))
                # What start-up made is not garbage, and scanning it would make each full collection a long pause.
                gc.freeze()
                life.owes_answers = True
                stack.push_async_callback(self._drain)
                stack.push_async_callback(life.thread(self._intake.run, self._intake.stop))
                await life.stopping.wait()
        if life.failure:
            raise life.failure

    async def _rank(self, batch: list[Delivery]) -> None:
        started, records = time.time(), [(message.value(), arrival_ms(message)) for message, _ in batch]
        shadowed = self._pool.lineup.has_shadows

        def deliver(start: int, reply: Reply) -> None:
            end = start + len(reply.answers)
            if end == len(batch) and not shadowed:
                self._intake.batch_done()
            for (message, ticket), answer in zip(batch[start:end], reply.answers, strict=True):
                size = len(message.value() or b"") + len(answer.response or b"") + sum(map(len, answer.audits))
                self._ledger.weigh(ticket, size)
                # The last request's wait for the broker stands for the batch's.
                self._outlet.send(message, answer, partial(self._ledger.confirm, ticket), ticket is batch[-1][1])
                if answer.problem:
                    self._warnings.warning(answer.problem.code, answer.problem.message)
            self._metrics.count([arrival for _, arrival in records[start:end]], started, reply.answers, reply.tally)

        await self._pool.answer(records, deliver)
        if shadowed:
            answers = await shadow_audits(self._pool, self._metrics, records, started)
            self._intake.batch_done()
            for (message, _), answer in zip(batch, () if self._outlet.trouble else answers, strict=False):
                self._outlet.send(message, answer, lambda: None, False)

    async def _check_progress(self) -> None:
        now, limit_s = time.monotonic(), self._options.progress_timeout_s
        self._waiting_since = {ticket: self._waiting_since.get(ticket, now) for ticket in self._ledger.oldest()}
        for ticket, since in self._waiting_since.items():
            if now - since > limit_s:
                cause = self._outlet.trouble or "Kafka does not confirm its writes, or the pool is stuck"
                self._life.fail(Unavailable(f"partition {ticket.partition} has not moved in {limit_s:g} s: {cause}"))

    async def _scrape(self, backlog: Backlog, turn: asyncio.Lock) -> bytes:
        lag = {}
        with suppress(Unavailable):
            async with turn:  # Or scrapes during an outage could take every thread.
                lag = await asyncio.to_thread(backlog.read, list(self._intake.partitions))
        reloader = self._reloader
        return self._metrics.render(
            Condition(not self._why_not_ready(), lag, reloader.packages, reloader.refusals, self._pool.restarts)
        )

    async def _reload(self, cause: str) -> None:
        await self._reloader.reconcile()
        await self._announce()

    def _follow_states(self) -> None:
        with self._states:
            while self._reading_states:
                if self._states.poll(0.2):
                    self._wake_reload("event")

    def _leave_states(self) -> None:
        self._reading_states = False

    def _reject_event(self, message: Message, error: InvalidMessage) -> None:
        self._warnings.warning("invalid_event", f"{message.topic()} offset {message.offset()}: {error}")
        self._outlet.reject(message, responses.problem("invalid_event", error))

    def _why_not_serving(self) -> str | None:
        if self._life.stopping.is_set():
            return "stopping"
        return None if self._reloader.ready.is_set() else "no verified package yet"

    def _why_not_ready(self) -> str | None:
        if reason := self._why_not_serving():
            return reason
        if not self._intake.joined:
            return f"not in the consumer group: still joining, or Kafka at {self._kafka.settings.brokers} is away"
        return self._outlet.trouble

    async def _announce(self, ttl_s: float = heartbeats.TTL_S) -> None:
        # One at a time, or an older heartbeat could land on top of a verdict.
        async with self._announcing:
            reason, serving = self._why_not_ready(), list(self._reloader.serving.values())
            heartbeat = heartbeats.Heartbeat(
                self.name,
                self._group,
                not reason,
                sorted(self._intake.partitions),
                serving,
                reason,
                self._metrics.traffic(),
            )
            await self._tolerating(self._stores.serving.announce, self.name, codec.encode(heartbeat), ttl_s)

    async def _upkeep(self) -> None:
        self._wake_reload("upkeep")
        for package_id in self._pool.lineup.ids:
            await self._tolerating(self._reloader.refill, package_id, 0)
        await self._tolerating(self._clean_up)

    def _clean_up(self) -> None:
        store = self._stores.serving
        if self._stores.holds_more_than(heartbeats.needed_packages(self._states.latest.values(), store)):
            # Our view of the topic may lag behind a publish, so it is read afresh under the lock.
            with suppress(Unavailable), store.lock(0), StateLog(self._kafka) as states:
                self._stores.retain(heartbeats.needed_packages(states.latest.values(), store))

    async def _tolerating(self, chore: Callable[..., None], *arguments: object) -> None:
        try:
            await asyncio.to_thread(chore, *arguments)
        except (RankstreamError, OSError) as error:
            self._warnings.warning("upkeep", str(error))

    async def _drain(self) -> None:
        deadline = time.monotonic() + (0 if self._life.failure else DRAIN_TIMEOUT_S)
        await self._door.finish()
        if not await asyncio.to_thread(self._journal.wait, deadline - time.monotonic()):
            self._life.fail(Unavailable("stopped before Kafka confirmed the audits of some HTTP requests"))
        if not await asyncio.to_thread(self._ledger.wait, None, deadline - time.monotonic()):
            self._life.fail(
                Unavailable(f"stopped with {self._ledger.unconfirmed} requests unanswered; they stay queued")
            )
        self._life.owes_answers = False
        await asyncio.to_thread(self._intake.close)
