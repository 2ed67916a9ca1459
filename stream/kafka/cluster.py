"""Everything that touches confluent-kafka: clients with our settings, and topics."""

import _thread
import logging
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, NamedTuple

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    ConsumerGroupState,
    KafkaError,
    KafkaException,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewTopic,
)

from rankstream.features.errors import Denied, RankstreamError, Unavailable
from rankstream.ranking.messages.arrivals import TABLES
from rankstream.stream.kafka.library_log import library_log
from rankstream.stream.kafka.schema_registry import SchemaRegistry
from rankstream.stream.kafka.tokens import TokenProvider
from rankstream.stream.settings import (
    CHECKPOINTS,
    DEFAULT_PARTITIONS,
    FORGOTTEN,
    HTTP_REQUESTS,
    HTTP_RESPONSES,
    Settings,
)

__all__ = ["OFFSET_BEGINNING", "OFFSET_END", "Kafka", "KafkaError", "KafkaException", "TopicPartition"]

log = logging.getLogger(__name__)

_PROBE_S = 1.0
TIMEOUT_S = 10.0
_GROUPS_AT_ONCE = 16
_STATES_WITH_MEMBERS = (
    ConsumerGroupState.STABLE,
    ConsumerGroupState.PREPARING_REBALANCING,
    ConsumerGroupState.COMPLETING_REBALANCING,
)
REPLICAS = 3
"""The replication factor of a topic that we create, where the cluster has that many brokers."""
_DAY_MS = 86_400_000
_COMPACTED = {"cleanup.policy": "compact"}
_REFUSED_SETTINGS = (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG, KafkaError.INVALID_REQUEST)
_NO_CREATION = {"allow.auto.create.topics": False}


class Partition(NamedTuple):
    """What the cluster's metadata says of one partition."""

    replicas: int
    has_leader: bool


class _LastError:
    """A client's `error_cb`. It refers to nothing else, so it puts the client into no reference cycle."""

    text = "no answer"

    def __call__(self, error: Any) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self.text = error.str()


class _AdminHolder:
    """The only owner of an admin client.

    That client runs Python on one of librdkafka's threads, where the garbage collector may free its owner. librdkafka
    aborts the process if a client is freed on its own thread, so a new thread does that.
    """

    def __init__(self, client: Any) -> None:
        self.clients = [client]
        self.created_s = time.monotonic()
        weakref.finalize(self, _free, self.clients).atexit = False


def _free(clients: list[Any]) -> None:
    if threading.get_ident() == threading.main_thread().ident:
        clients.clear()
    else:
        _thread.start_new_thread(clients.clear, ())  # `threading` takes locks that the interrupted code may hold.


class TopicIdentity(NamedTuple):
    """What tells one topic from an earlier one of its name, and how many partitions it has."""

    id: str
    partitions: int


class Kafka:
    """One cluster. Raises Unavailable, naming the address and the cause, if it does not answer."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.schemas = SchemaRegistry(settings)
        self._tokens = TokenProvider(settings.token_provider) if settings.token_provider else None
        self._last_error = _LastError()
        self._admin_holder = self._new_admin_holder()
        # librdkafka's test cluster, which the demo embeds, has no admin API and holds every fetch.
        self._id = str(self._metadata().cluster_id)
        self.is_embedded = self._id.startswith("mockCluster")

    def producer(self, defaults: dict[str, Any] | None = None, /, **properties: Any) -> Any:
        """An idempotent producer. The user's settings replace `defaults`, and not `properties`."""
        # The Java client's partitioner, so that a key has one partition number in every topic.
        usual = {"linger.ms": 0, "partitioner": "murmur2_random"}
        return self._client(
            Producer, usual | (defaults or {}), {"enable.idempotence": True} | _NO_CREATION | properties
        )

    def consumer(self, **properties: Any) -> Any:
        """A consumer. With no `group.id` it is for `assign()` alone, and commits nothing."""
        defaults: dict[str, Any] = {
            "fetch.wait.max.ms": 5 if self.is_embedded else 500,
            # By default a consumer whose queue was full waits a second before it fetches again.
            "fetch.queue.backoff.ms": 10,
            "queued.max.messages.kbytes": 16_384,
        }
        # Under the newer protocol these are the broker's to set, and librdkafka refuses them.
        if self.settings.kafka.get("group.protocol", "classic").lower() == "classic":
            defaults |= {
                "session.timeout.ms": 6_000 if self.is_embedded else 10_000,
                "heartbeat.interval.ms": 1_000,
                "partition.assignment.strategy": "cooperative-sticky",
            }
        fixed = {
            "group.id": f"{self.settings.prefix}.readers",
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
        }
        return self._client(Consumer, defaults, fixed | _NO_CREATION | properties)

    def layout(self, topic: str) -> dict[int, Partition]:
        """A topic's partitions by number: none if there is no such topic. Raises Denied if we may not know."""
        found = self._metadata(topic).topics[topic]
        if found.error and found.error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise Denied(f"cannot use {topic}: {found.error.str()}")
        return {
            number: Partition(len(partition.replicas), partition.leader >= 0)
            for number, partition in sorted(found.partitions.items())
        }

    def partitions(self, topic: str) -> list[int]:
        """The numbers of a topic's partitions. There are none if there is no such topic."""
        return list(self.layout(topic))

    def available_partitions(self, topic: str) -> list[int]:
        """The numbers of a topic's partitions that have a leader."""
        return [number for number, partition in self.layout(topic).items() if partition.has_leader]

    def require(self, topic: str) -> list[int]:
        """The partitions of a topic that must exist."""
        partitions = self.partitions(topic)
        if partitions:
            return partitions
        raise Unavailable(
            f"there is no topic {topic}; check its name and --prefix, or start a worker that uses it, which creates it"
        )

    def broker_count(self) -> int:
        """The number of brokers that are running."""
        return len(self._metadata().brokers)

    def kinds(self) -> dict[str, str]:
        """The topics that hold `requests`, `audits`, `feedback` and `responses`, in that order, with HTTP's copies."""
        topic = self.settings.topic
        kinds = {topic(HTTP_REQUESTS): "requests"} | {topic(kind): kind for kind in ("requests", "audits", "feedback")}
        starts, others = (topic("responses"), topic(HTTP_RESPONSES)), self.settings.other_than_responses
        replies = (name for name in sorted(self._metadata().topics) if name.startswith(starts) and name not in others)
        # Kafka does not list a topic that we may not describe, and reading this one must then fail.
        return kinds | dict.fromkeys([topic("responses"), *replies], "responses")

    def table_topics(self) -> dict[str, str]:
        """The topics of live tables that exist, by the table's name."""
        start, topics = f"{self.settings.prefix}.{TABLES}", self._metadata().topics
        roles = {
            *self.settings.topics,
            *(TABLES + name.removeprefix(start) for name in topics if name.startswith(start)),
        }
        named = {
            role.removeprefix(TABLES): self.settings.topic(role) for role in sorted(roles) if role.startswith(TABLES)
        }
        return {name: topic for name, topic in named.items() if topic in topics}

    def identity(self, topic: str) -> TopicIdentity:
        """The identity of a topic that must exist. Its id changes if the topic is deleted and made again."""
        if self.is_embedded:
            return TopicIdentity(self._id, len(self.require(topic)))
        try:
            found = self._admin.describe_topics(TopicCollection([topic]), request_timeout=TIMEOUT_S / 2)[topic].result()
        except KafkaException as error:
            self._replace_admin_after(error)
            raise Unavailable(f"cannot describe {topic}: {error.args[0].str()}") from None
        return TopicIdentity(f"{self._id}/{found.topic_id}", len(found.partitions))

    def tombstone_retention_ms(self, topic: str) -> int:
        """How long a topic keeps a delete. It is 0 if we may not know."""
        if self.is_embedded:
            return _DAY_MS
        resource = ConfigResource("topic", topic)
        try:
            config = self._admin.describe_configs([resource], request_timeout=TIMEOUT_S / 2)[resource].result()
        except KafkaException as error:
            if error.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                return 0
            self._replace_admin_after(error)
            raise Unavailable(f"cannot read the settings of {topic}: {error.args[0].str()}") from None
        return int(config["delete.retention.ms"].value) if "delete.retention.ms" in config else _DAY_MS

    def delete_topic(self, topic: str) -> None:
        """Delete a topic, and wait until it is gone."""
        try:
            self._admin.delete_topics([topic], request_timeout=TIMEOUT_S)[topic].result()
        except KafkaException as error:
            raise Unavailable(f"cannot delete {topic}: {error.args[0].str()}") from None
        deadline = time.monotonic() + TIMEOUT_S
        while self.partitions(topic) and time.monotonic() < deadline:
            time.sleep(0.05)

    def ensure_topics(self, topics: Iterable[str], partitions: int = DEFAULT_PARTITIONS) -> None:
        """Create those that are missing, with up to three replicas and the broker's own retention."""
        topics = list(topics)
        missing = [topic for topic in topics if not self.partitions(topic)]
        if missing and not self.settings.create_topics:
            listed = (topic + " (compacted)" * self._holds_state(topic) for topic in missing)
            raise RankstreamError(f"these topics are missing, and --no-create-topics is set: {', '.join(listed)}")
        if missing and self.is_embedded:
            creator = self.producer(**{"allow.auto.create.topics": True})
            for topic in missing:
                creator.list_topics(topic, TIMEOUT_S)
        elif missing:
            self._create(missing, partitions)
        deadline = time.monotonic() + TIMEOUT_S
        while missing := [topic for topic in missing if not self.partitions(topic)]:
            if time.monotonic() > deadline:
                raise Unavailable(f"topic {missing[0]} was created, but does not appear")
            time.sleep(0.05)
        for topic in () if self.is_embedded else filter(self._holds_state, topics):
            self._ensure_compacted(topic)

    def _holds_state(self, topic: str) -> bool:
        """Whether a topic is one of the latest value of each key, and so must be compacted."""
        settings = self.settings
        tables = (name for role, name in settings.topics.items() if role.startswith(TABLES))
        named = (*map(settings.topic, ("parameters", FORGOTTEN, CHECKPOINTS)), *tables)
        return topic in named or topic.startswith(f"{settings.prefix}.{TABLES}")

    def _new_topic(self, topic: str, partitions: int, replicas: int, is_tuned: bool) -> Any:
        needed, tuning = {}, {"min.insync.replicas": str(max(1, replicas - 1))}
        if topic == self.settings.topic(CHECKPOINTS):
            # One partition lists the checkpoints, and one holds their rows. Only a closed segment is compacted.
            partitions, needed = 2, _COMPACTED
            tuning["segment.ms"] = str(_DAY_MS // 24)
        elif self._holds_state(topic):
            # A record stays for a day after it is replaced, so that `collect` sees every version of a row.
            partitions, needed = 1, _COMPACTED
            tuning["min.compaction.lag.ms"] = str(_DAY_MS)
        return NewTopic(topic, partitions, replicas, config=needed | tuning if is_tuned else needed)

    def _create(self, topics: list[str], partitions: int, replicas: int = REPLICAS, is_tuned: bool = True) -> None:
        """It asks for less only when it is refused.

        The metadata leaves out a broker that is down, so it cannot tell how many replicas there can be. A hosted
        cluster such as MSK Serverless lets a client choose only a few settings.
        """
        new = [self._new_topic(topic, partitions, replicas, is_tuned) for topic in topics]
        with_fewer_replicas, with_fewer_settings = [], []
        for topic, future in self._admin.create_topics(new, request_timeout=TIMEOUT_S).items():
            error = future.exception()
            code = error and error.args[0].code()
            if code == KafkaError.INVALID_REPLICATION_FACTOR and replicas > 1:
                with_fewer_replicas.append(topic)
            elif code in _REFUSED_SETTINGS and is_tuned:
                log.warning("%s gets the cluster's own settings: %s", topic, error.args[0].str())
                with_fewer_settings.append(topic)
            elif error and code != KafkaError.TOPIC_ALREADY_EXISTS:
                raise Unavailable(f"topic {topic} is missing, and cannot be created: {error.args[0].str()}")
        if with_fewer_replicas:
            self._create(with_fewer_replicas, partitions, replicas - 1, is_tuned)
        if with_fewer_settings:
            self._create(with_fewer_settings, partitions, replicas, is_tuned=False)

    def committed(self, topic: str, groups: Collection[str]) -> dict[str, list[Any]]:
        """The offsets in this topic of these groups, and of every other that we may see, as `TopicPartition`s."""
        partitions = [TopicPartition(topic, number) for number in self.partitions(topic)]
        try:
            all_groups = {*groups, *self._group_states()}
        except KafkaException as error:
            raise Unavailable(f"cannot list the consumer groups: {error.args[0].str()}") from None
        with ThreadPoolExecutor(_GROUPS_AT_ONCE) as threads:
            futures = {group: threads.submit(self._commits_of, group, partitions) for group in all_groups}
        offsets = {}
        for group, future in futures.items():
            try:
                offsets[group] = future.result()
            except KafkaException as error:
                if group in groups and error.args[0].code() != KafkaError.GROUP_AUTHORIZATION_FAILED:
                    raise Unavailable(f"cannot read the offsets of group {group}: {error.args[0].str()}") from None
        return offsets

    def has_members(self, group: str) -> bool:
        """Whether a consumer group has members. It is false also where we may not know."""
        if not self.is_embedded:
            with suppress(KafkaException):
                return self._group_states().get(group) in _STATES_WITH_MEMBERS
        return False

    # The admin client must not ask a group's coordinator. If that is slow or away, it aborts the whole process
    # (librdkafka#4605). So states come from the brokers' lists, and offsets from a consumer that joins nothing.

    def _group_states(self) -> dict[str, Any]:
        listed = self._admin.list_consumer_groups(request_timeout=TIMEOUT_S).result().valid
        return {listing.group_id: listing.state for listing in listed}

    def _commits_of(self, group: str, partitions: list[Any]) -> list[Any]:
        with closing(self.consumer(**{"group.id": group})) as consumer:
            return [entry for entry in consumer.committed(partitions, 3 * TIMEOUT_S) if entry.offset >= 0]

    def max_message_bytes(self, topics: Iterable[str]) -> int:
        """The lowest limit of our producer and of these topics, as far as we may read theirs."""
        limits = [int(self.settings.kafka.get("message.max.bytes", 1_000_000))]
        if not self.is_embedded:
            resources = [ConfigResource("topic", topic) for topic in topics]
            for future in self._admin.describe_configs(resources, request_timeout=TIMEOUT_S).values():
                with suppress(KafkaException):
                    limits.append(int(future.result()["max.message.bytes"].value))
        return min(limits)

    def _ensure_compacted(self, topic: str) -> None:
        """A topic that some client created by using it would forget the state after a week."""
        try:
            described = self._admin.describe_configs([ConfigResource("topic", topic)], request_timeout=TIMEOUT_S)
            if next(iter(described.values())).result()["cleanup.policy"].value == "compact":
                return
            if topic in self.settings.topics.values() or not self.settings.create_topics:  # It is another team's.
                log.warning("%s loses old records; give it cleanup.policy=compact, or Redis cannot be rebuilt", topic)
            else:
                entry = ConfigEntry("cleanup.policy", "compact", incremental_operation=AlterConfigOpType.SET)
                change = ConfigResource("topic", topic, incremental_configs=[entry])
                next(iter(self._admin.incremental_alter_configs([change]).values())).result()
        except KafkaException as error:
            log.warning("make sure that %s has cleanup.policy=compact: %s", topic, error.args[0].str())

    def is_reachable(self, client: Any = None) -> bool:
        """Whether the cluster answers at once: a given client, or else the one that is kept for administration."""
        try:
            (self._admin if client is None else client).list_topics(self.settings.topic("requests"), _PROBE_S)
        except KafkaException as error:
            if client is None:
                self._replace_admin_after(error)
            return False
        return True

    def _metadata(self, topic: str | None = None) -> Any:
        try:
            return self._admin.list_topics(topic, TIMEOUT_S / 2)
        except KafkaException as error:
            self._admin.poll(0)
            self._replace_admin_after(error)
            raise Unavailable(f"cannot reach Kafka at {self.settings.brokers}: {self._last_error.text}") from None

    @property
    def _admin(self) -> Any:
        return self._admin_holder.clients[0]

    def _new_admin_holder(self) -> _AdminHolder:
        return _AdminHolder(self._client(AdminClient, {"error_cb": self._last_error, "log_level": 0}, _NO_CREATION))

    def _replace_admin_after(self, error: KafkaException) -> None:
        """A client that has lost its brokers in a long outage may go on waiting for them once they are back."""
        is_unanswered = error.args[0].code() in (KafkaError._TIMED_OUT, KafkaError._TRANSPORT)
        if is_unanswered and time.monotonic() - self._admin_holder.created_s > TIMEOUT_S:
            self._former_admin_holder = self._admin_holder  # Other threads may still wait for its answers.
            self._admin_holder = self._new_admin_holder()

    def _client(self, kind: Callable[..., Any], defaults: dict[str, Any], fixed: dict[str, Any] | None = None) -> Any:
        """The user's properties replace our defaults, but not what the guarantees rest on."""
        common = {"bootstrap.servers": self.settings.brokers, "client.id": "rankstream", "logger": library_log}
        common |= {"reconnect.backoff.max.ms": 1_000, "socket.keepalive.enable": True, "socket.nagle.disable": True}
        # A client that goes back to the bootstrap servers drops its brokers, and can be left with none for good. One
        # whose brokers have all moved is replaced instead.
        common["metadata.recovery.strategy"] = "none"
        if self._tokens:
            common |= {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER", "oauth_cb": self._tokens}
        try:
            return kind(common | defaults | dict(self.settings.kafka) | (fixed or {}))
        except KafkaException as error:
            raise RankstreamError(f"invalid Kafka settings: {error.args[0].str()}") from None


class EmbeddedBroker:
    """librdkafka's test cluster, on loopback, for as long as this object lives. It keeps little."""

    def __init__(self) -> None:
        self._owner = Producer({"test.mock.num.brokers": 1, "log_level": 0})
        (broker,) = self._owner.list_topics(timeout=TIMEOUT_S).brokers.values()
        self.address = f"{broker.host}:{broker.port}"
