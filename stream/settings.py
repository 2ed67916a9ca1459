"""The settings of a cluster and of a worker."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import platformdirs

from rankstream.features.errors import RankstreamError, suggest
from rankstream.models.wire.messages import TABLES

TOPICS = ("requests", "responses", "audits", "parameters", "feedback", "dead-letters")
HTTP_REQUESTS, HTTP_RESPONSES = "requests.http", "responses.http"
"""Copies of what was answered over HTTP, for `collect`."""
EVENTS, FORGOTTEN = "events", "forgotten"
"""What counters are built from: checked feedback and responses, by request; and hashes of the users to leave out."""
DEFAULT_PARTITIONS = 8
MAX_STALENESS_S = 30.0
_KAFKA_VARIABLES = "RANKSTREAM_KAFKA_"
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

    @staticmethod
    def resolve(
        brokers: str | None = None,
        redis: str | None = None,
        packages: str | None = None,
        prefix: str | None = None,
        kafka: Mapping[str, str] | Iterable[str] | None = None,
        topic: Mapping[str, str] | Iterable[str] | None = None,
    ) -> "Settings":
        """The settings, in which what is not given comes from `RANKSTREAM_*` variables and then from the defaults."""
        redis = redis or os.environ.get("RANKSTREAM_REDIS") or "redis://127.0.0.1:6379"
        packages = packages or os.environ.get("RANKSTREAM_PACKAGES")
        prefix = prefix or os.environ.get("RANKSTREAM_PREFIX") or "rank"
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", prefix):
            raise RankstreamError(f"the prefix {prefix!r} must be letters, digits and ._- only")
        if packages and packages.startswith("file://"):
            packages = unquote(packages.removeprefix("file://"))
            if not packages.startswith("/"):
                raise RankstreamError("a file URL has three slashes: file:///srv/packages")
        if not (packages and "://" in packages):
            packages = str(Path(packages or platformdirs.user_data_path("rankstream") / "packages").absolute())
        brokers = brokers or os.environ.get("RANKSTREAM_BROKERS") or "127.0.0.1:9092"
        if "@" in brokers or "kafka://" in brokers:
            raise RankstreamError(
                "--brokers takes HOST:PORT, not a URL; credentials go in sasl.username and sasl.password"
            )
        properties = {
            name.removeprefix(_KAFKA_VARIABLES).lower().replace("_", "."): value
            for name, value in os.environ.items()
            if name.startswith(_KAFKA_VARIABLES) and not _SERVICE_LINK.fullmatch(name)
        }
        for entry in kafka or ():
            name, equals, value = (entry, "=", kafka[entry]) if isinstance(kafka, Mapping) else entry.partition("=")
            if not equals:
                raise RankstreamError("--kafka takes PROPERTY=VALUE, such as security.protocol=SASL_SSL")
            properties[name] = value
        return Settings(
            brokers, None if redis.lower() == "none" else redis, packages, prefix, properties, _topics(topic)
        )

    def topic(self, name: str) -> str:
        """The full name of a topic, such as `rank.requests` for `requests`."""
        return self.topics.get(name) or f"{self.prefix}.{name}"

    @property
    def default_group(self) -> str:
        """The consumer group of workers that are given none."""
        return f"{self.prefix}.workers"


def _topics(given: Mapping[str, str] | Iterable[str] | None) -> dict[str, str]:
    entries = [f"{role}={name}" for role, name in given.items()] if isinstance(given, Mapping) else given or ()
    roles, topics = (*TOPICS, HTTP_REQUESTS, HTTP_RESPONSES, EVENTS, FORGOTTEN), {}
    for entry in (*os.environ.get("RANKSTREAM_TOPIC", "").split(), *entries):
        role, _, topics[role] = entry.partition("=")
        if role not in roles and not re.fullmatch(rf"{re.escape(TABLES)}[\w.-]+", role):
            raise RankstreamError(f"--topic has no role {role!r}; {suggest(role, [*roles, TABLES + 'NAME'])}")
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topics[role]):
            raise RankstreamError(
                f"--topic takes ROLE=NAME, with a name of letters, digits and ._- only, not {entry!r}"
            )
    if len(set(topics.values())) < len(topics):
        raise RankstreamError("--topic gives two roles the same topic")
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
