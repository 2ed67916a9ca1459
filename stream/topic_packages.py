"""The source of packages that follows the parameters topic, and tells publishers in heartbeats what the server serves.

state thread -> channel -> reload agent -> pool
"""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from functools import partial

from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.problems import problem
from rankstream.stream.agents import Agents
from rankstream.stream.deployment import heartbeats
from rankstream.stream.deployment.redis_maintenance import RedisMaintenance
from rankstream.stream.deployment.reloader import Reloader
from rankstream.stream.deployment.state_follower import StateFollower
from rankstream.stream.deployment.state_log import StateLog
from rankstream.stream.http.loss_counter import remove_old_losses
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.records import Message
from rankstream.stream.kafka_transport import KafkaTransport
from rankstream.stream.server import PackageSource, Server
from rankstream.stream.telemetry.metrics import WorkerStatus
from rankstream.stream.telemetry.traffic import keep_traffic, remove_old_traffic

_MAINTENANCE_INTERVAL_S, _CHECK_INTERVAL_S = 2.0, 5.0
_CATCH_UP_S = 15.0


class TopicPackages(PackageSource):
    """The part of a server that serves what is published."""

    def __init__(self, server: Server, kafka: Kafka, agents: Agents, transport: KafkaTransport) -> None:
        super().__init__()
        self._server, self._transport, stores = server, transport, server.stores
        self._announcing, self._resuming = asyncio.Lock(), asyncio.Lock()
        self._awake_at_s = 0.0
        self._states = StateLog(kafka, stores.serving, self._reject_event)
        self._reloader = Reloader(server.algorithms, self._states, stores, server.pool, server.live.backfill)
        self.is_loaded = self._reloader.ready
        self._maintenance = RedisMaintenance(kafka, stores, self._states, self._reloader)
        self._wake_reload = agents.agent("reload", self._reload)
        self._follower = StateFollower(self._states, partial(self._wake_reload, "event"))
        agents.timer(heartbeats.INTERVAL_S, self._announce)
        agents.timer(heartbeats.INTERVAL_S, self.catch_up)
        agents.timer(_MAINTENANCE_INTERVAL_S, self._maintain)
        agents.timer(_CHECK_INTERVAL_S, self._check_stores)

    async def start(self, stack: AsyncExitStack) -> None:
        stack.push_async_callback(self._announce, ttl_s=0)

    async def prepare(self, stack: AsyncExitStack) -> None:
        stack.push_async_callback(self._server.life.thread(self._follower.run, self._follower.stop))
        await self.catch_up()

    def why_not_loaded(self) -> str | None:
        reason = super().why_not_loaded()
        return reason and (self._reloader.doubt or reason)

    def why_not_ready(self) -> str | None:
        return self._maintenance.trouble

    async def described(self, status: WorkerStatus) -> WorkerStatus:
        has_state_trouble = bool(self._states.troubles or self._reloader.doubt)
        return status._replace(refusals=self._reloader.refusals, has_state_trouble=has_state_trouble)

    async def catch_up(self) -> None:
        """A publisher does not wait for a worker that has no heartbeat, as one has at its start or after a pause."""
        if self._was_paused():
            async with self._resuming:
                if self._was_paused():
                    await self._resume()
        self._awake_at_s = time.time()

    def _was_paused(self) -> bool:
        """The monotonic clock stops in a suspended machine, so this asks the wall clock."""
        return time.time() - self._awake_at_s > heartbeats.TTL_S / 2

    async def _resume(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_S):
                # In this order, any publish either has been read or waits for this worker.
                await self._announce()
                await self._follower.catch_up()
        await self._reconcile()
        self.resumed_s, self._awake_at_s = time.monotonic(), time.time()

    async def _reload(self, cause: str) -> None:
        """The reload agent."""
        await self._reconcile()
        await self._announce()

    async def _reconcile(self) -> None:
        await self._reloader.reconcile()
        self._server.live.knows_packages.set()

    def _reject_event(self, message: Message, error: InvalidMessage) -> None:
        self._server.warnings.warning("invalid_event", f"{message.topic()} offset {message.offset()}: {error}")
        self._transport.producer.reject(message, problem("invalid_event", error))

    async def _announce(self, ttl_s: float = heartbeats.TTL_S) -> None:
        server, store = self._server, self._server.stores.serving
        async with self._announcing:  # One at a time, or an older heartbeat could land on top of a verdict.
            heartbeat = self._heartbeat()
            if heartbeat.traffic.statuses:
                await server.tolerating(keep_traffic, store, server.name, heartbeat.traffic)
            await server.tolerating(store.announce, server.name, MSGPACK.encode(heartbeat), ttl_s)

    def _heartbeat(self) -> heartbeats.Heartbeat:
        server, reason = self._server, self._server.why_not_healthy()
        return heartbeats.Heartbeat(
            worker=server.name,
            group=self._transport.group,
            ready=not reason,
            partitions=sorted(self._transport.consumer.partitions),
            serving=list(self._reloader.serving.values()),
            trouble=reason,
            traffic=server.metrics.traffic(),
            causes=server.metrics.causes.of_last_minute(),
            live=server.live.statuses(),
            drift=server.metrics.drift({**server.pool.packages, **server.pool.manifests}),
            reports_responses=any(algorithm.needs_responses for algorithm in server.algorithms),
        )

    async def _maintain(self) -> None:
        self._wake_reload("upkeep")
        await self._server.tolerating(self._maintenance.refill, self._server.pool.deployment.ids)
        await self._server.tolerating(self._maintenance.clean_up)

    async def _check_stores(self) -> None:
        await self._reloader.check_store()
        await self._server.tolerating(remove_old_losses, self._server.stores.serving)
        await self._server.tolerating(remove_old_traffic, self._server.stores.serving)
