"""The settings of a cluster and of a worker."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

import msgspec
import platformdirs

from rankstream.features.errors import RankstreamError, suggest
from rankstream.ranking.messages.arrivals import TABLES
from rankstream.stream.config_file import read_config

TOPICS = ("requests", "responses", "audits", "parameters", "feedback", "dead-letters")
HTTP_REQUESTS, HTTP_RESPONSES = "requests.http", "responses.http"
"""Copies of what was answered over HTTP, for `collect`."""
EVENTS, FORGOTTEN = "events", "forgotten"
"""What counters are built from: checked feedback and responses, by request; and hashes of the users to leave out."""
CHECKPOINTS = "checkpoints"
"""Saved copies of the counters, from which Redis is rebuilt."""
DEFAULT_PARTITIONS = 8
MAX_STALENESS_S = 30.0
ROLES = (*TOPICS, HTTP_REQUESTS, HTTP_RESPONSES, EVENTS, FORGOTTEN, CHECKPOINTS)
"""The role of every topic, apart from those of live tables."""
Compression = Literal["lz4", "zstd", "snappy", "gzip", "none"]

_SERVICE_LINK = re.compile(r".*_(SERVICE_(HOST|PORT(_.+)?)|PORT(_\d+_(TCP|UDP|SCTP)(_(PROTO|PORT|ADDR))?)?)")
"""What Kubernetes sets for a service such as `rankstream-kafka`. No librdkafka property is named like these."""


@dataclass(frozen=True)
class Settings:
    """The addresses of Kafka, Redis and the package store, and the prefix of the topics and keys."""

    brokers: str
    redis: str | None = field(repr=False)
    """The URL of Redis, or `None` where workers read the package folder instead."""
    packages: str = field(repr=False)
    """A folder, or an fsspec URL."""
    prefix: str
    kafka: Mapping[str, str] = field(repr=False)
    """librdkafka properties, such as `security.protocol`."""
    topics: Mapping[str, str] = field(default_factory=dict)
    """The topics that have a name of their own, by role."""

    schema_registry: str | None = field(default=None, repr=False)
    """The URL of the schema registry. It is `none` where the user has said that there is none."""
    registry: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The properties of the registry's client, such as `basic.auth.user.info`."""
    token_provider: str | None = None
    """The function that gives OAuth tokens for Kafka, as `file.py:name` or `module:name`."""
    create_topics: bool = True
    """Whether a missing topic is created, and one of ours is made compacted."""

    @staticmethod
    def resolve(
        brokers: str | None = None,
        redis: str | None = None,
        packages: str | None = None,
        prefix: str | None = None,
        kafka: Mapping[str, str] | Iterable[str] | None = None,
        topic: Mapping[str, str] | Iterable[str] | None = None,
        schema_registry: str | None = None,
        token_provider: str | None = None,
        create_topics: bool | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> "Settings":
        """The settings. What is not given comes from a `RANKSTREAM_*` variable, the TOML file or the default."""
        file = read_config(config)

        def setting(name: str, given: str | None) -> str | None:
            return given or os.environ.get(f"RANKSTREAM_{name.upper()}") or getattr(file, name)

        redis = setting("redis", redis) or "redis://127.0.0.1:6379"
        prefix = setting("prefix", prefix) or "rank"
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", prefix):
            raise RankstreamError(f"the prefix {prefix!r} must be letters, digits and ._- only")
        brokers = setting("brokers", brokers) or "127.0.0.1:9092"
        if "@" in brokers or "kafka://" in brokers:
            raise RankstreamError(
                "--brokers takes HOST:PORT, not a URL; credentials go in sasl.username and sasl.password"
            )
        return Settings(
            brokers,
            None if redis.lower() == "none" else redis,
            _package_store(setting("packages", packages)),
            prefix,
            file.kafka | _properties("RANKSTREAM_KAFKA_") | _kafka_flags(kafka),
            _topics(prefix, file.topics, topic),
            setting("schema_registry", schema_registry),
            file.registry | _properties("RANKSTREAM_REGISTRY_"),
            setting("token_provider", token_provider),
            _creates_topics(create_topics, file.create_topics),
        )

    def topic(self, name: str) -> str:
        """The full name of a topic, such as `rank.requests` for `requests`."""
        return self.topics.get(name) or f"{self.prefix}.{name}"

    @property
    def default_group(self) -> str:
        """The consumer group of workers that are given none."""
        return f"{self.prefix}.workers"

    @property
    def has_registry(self) -> bool:
        """Whether there is a schema registry."""
        return (self.schema_registry or "none").lower() != "none"

    @property
    def other_than_responses(self) -> set[str]:
        """The topics that hold no responses, although one's name may start like that of a reply topic."""
        return {self.topic(role) for role in (*ROLES, *self.topics) if role not in ("responses", HTTP_RESPONSES)}


def _package_store(place: str | None) -> str:
    if place and place.startswith("file://"):
        place = unquote(place.removeprefix("file://"))
        if not place.startswith("/"):
            raise RankstreamError("a file URL has three slashes: file:///srv/packages")
    if place and "://" in place:
        return place
    return str(Path(place or platformdirs.user_data_path("rankstream") / "packages").absolute())


def _properties(start: str) -> dict[str, str]:
    """The properties in the variables whose names start so."""
    return {
        name.removeprefix(start).lower().replace("_", "."): value
        for name, value in os.environ.items()
        if name.startswith(start) and not _SERVICE_LINK.fullmatch(name)
    }


def _kafka_flags(given: Mapping[str, str] | Iterable[str] | None) -> dict[str, str]:
    if isinstance(given, Mapping):
        return dict(given)
    entries = [entry.partition("=") for entry in given or ()]
    if not all(equals for _, equals, _ in entries):
        raise RankstreamError("--kafka takes PROPERTY=VALUE, such as security.protocol=SASL_SSL")
    return {name: value for name, _, value in entries}


def _creates_topics(given: bool | None, in_file: bool | None) -> bool:
    if given is None and (text := os.environ.get("RANKSTREAM_CREATE_TOPICS")):
        try:
            return msgspec.convert(text, bool, strict=False)
        except msgspec.ValidationError:
            raise RankstreamError(f"RANKSTREAM_CREATE_TOPICS is true or false, not {text!r}") from None
    return in_file is not False if given is None else given


def _topics(prefix: str, in_file: Mapping[str, str], given: Mapping[str, str] | Iterable[str] | None) -> dict[str, str]:
    entries = map("=".join, given.items()) if isinstance(given, Mapping) else given or ()
    topics = {}
    for entry in (*map("=".join, in_file.items()), *os.environ.get("RANKSTREAM_TOPIC", "").split(), *entries):
        role, _, topics[role] = entry.partition("=")
        if role not in ROLES and not re.fullmatch(rf"{re.escape(TABLES)}[\w.-]+", role):
            raise RankstreamError(f"no topic has the role {role!r}; {suggest(role, [*ROLES, TABLES + 'NAME'])}")
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topics[role]):
            raise RankstreamError(
                f"--topic takes ROLE=NAME, with a name of letters, digits and ._- only, not {entry!r}"
            )
    roles: dict[str, str] = {}
    for role, name in ({role: f"{prefix}.{role}" for role in ROLES} | topics).items():
        if roles.setdefault(name, role) != role:
            raise RankstreamError(f"the roles {roles[name]} and {role} have the same topic, {name}")
    return topics


@dataclass(frozen=True)
class WorkerOptions:
    """The options of one worker."""

    processes: int | None = None
    """The size of the pool, which by default has one for each CPU. With 0, the worker's own process ranks."""
    group: str | None = None
    partitions: int = DEFAULT_PARTITIONS
    stall_timeout_s: float = 10.0
    progress_timeout_s: float = 300.0
    http: tuple[str, int] | None = None
    token: str | None = field(default=None, repr=False)
    max_staleness_s: float = MAX_STALENESS_S
    """How far behind its topic a live table or a counter may be before the requests that read it are degraded."""
    audit_compression: Compression | None = None
    """The codec of the audits. By default it is the Kafka property `compression.type`, or else LZ4."""
    schema_audits: bool = False
    """Whether the audit of a request that has a schema is written in that format too."""
    tracing: bool = False
