"""What `forget` does to live data: counters and rows in Redis, rows in topics, and the record that keeps them out."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from rankstream.ranking.counters.rows import user_hash
from rankstream.ranking.formats.row_keys import key_parts
from rankstream.ranking.messages.arrivals import TABLES
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.stream.deployment.heartbeats import read_heartbeats
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.reader import Reader
from rankstream.stream.live.counter_view import delete_user
from rankstream.stream.live.forgotten import note_forgotten, publish_forgotten
from rankstream.stream.live.migrations import delete_former_counts, delete_former_rows, former_declarations
from rankstream.stream.live.table_topic import TableTopic
from rankstream.stream.live.views import declared_views
from rankstream.stream.settings import EVENTS
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.telemetry.live import Declaration


class UserKeys(NamedTuple):
    """The test for one user's keys in one live table."""

    key_names: Sequence[str]
    positions: Sequence[int]
    """The parts of a key that hold the user."""
    value: str

    def matches(self, parts: Sequence[str]) -> bool:
        """Whether a key is the user's."""
        return any(parts[position] == self.value for position in self.positions if position < len(parts))

    def among(self, spellings: Iterable[bytes]) -> set[bytes]:
        """Those of some records' keys that are the user's."""
        found = set()
        for spelling in spellings:
            with suppress(InvalidMessage):
                if self.matches(key_parts(spelling, self.key_names)):
                    found.add(spelling)
        return found


class Forgetting:
    """The deletion of the live data of the user who has one value in one field."""

    def __init__(self, redis: RedisStore | None, field: str, value: str) -> None:
        self.counts = Counter({"counters": 0})
        self.spellings: dict[str, set[bytes]] = {}
        """The user's keys that each table's topic had."""
        self.unreached: list[str] = []
        """The tables that have the value in a key, and of which nothing says whether that is the user's."""
        self._redis, self._value = redis, value
        self._views = declared_views(redis) if redis else []
        declarations = [view.declaration for view in self._views] + (former_declarations(redis) if redis else [])
        self._tables = [declared for declared in declarations if declared.kind == "table"]
        self._knows_counters = any(declared.kind == "counter" for declared in declarations)
        self.key_names = key_names(declarations, field)
        self._users = [user_hash(name, value) for name in self.key_names]
        self.user_keys = _user_keys(self._tables, field, value)

    def delete_from_kafka(self, kafka: Kafka) -> None:
        """Delete the user's rows, and keep them out of every later count and log."""
        publish_forgotten(kafka, self._users)
        declared = {table.name for table in self._tables}
        for name in kafka.table_topics():
            if name in self.user_keys:
                topic = TableTopic(kafka, name, self.user_keys[name].key_names)
                self.counts[f"rows of {name}"], self.spellings[name] = topic.delete_where(self.user_keys[name].matches)
            elif name not in declared and TableTopic(kafka, name).has_key(lambda parts: self._value in parts):
                self.unreached.append(name)
        rows = [user_hash(TABLES + name, key.decode()) for name, keys in self.spellings.items() for key in keys]
        publish_forgotten(kafka, rows)
        for name, keys in self.spellings.items() if self._redis else ():
            assert self._redis
            delete_former_rows(self._redis, name, [key_parts(key, self.user_keys[name].key_names) for key in keys])

    def may_have_missed_events(self, kafka: Kafka) -> bool:
        """Whether there are events, and nothing says under which names their keys hold the field."""
        if not self._redis or self._knows_counters or read_heartbeats(self._redis):
            return False
        topic = kafka.settings.topic(EVENTS)
        with Reader(kafka, topic, bounded=True) as reader:
            return bool(kafka.partitions(topic)) and any(reader.spans([topic]).values())

    def delete_from_redis(self, has_kafka: bool) -> None:
        """Delete the user's counters at once. With no Kafka, Redis also records that they are forgotten."""
        if not self._redis:
            return
        if not has_kafka:
            note_forgotten(self._redis, self._users)
        counters = [view for view in self._views if view.declaration.kind == "counter"]
        for user in self._users:
            count = sum(delete_user(view, user) for view in counters)
            self.counts["counters"] += max(count, delete_former_counts(self._redis, user))


def key_names(declarations: Iterable[Declaration], field: str) -> set[str]:
    """The names under which counters' keys hold a field: its own, and those of the parts that come from it."""
    counters = (declared for declared in declarations if declared.kind == "counter")
    parts = (part for counter in counters for part in zip(counter.key, counter.fields, strict=False))
    return {field, *(name for name, fields in parts if field in fields)}


def _user_keys(tables: Iterable[Declaration], field: str, value: str) -> dict[str, UserKeys]:
    """The test for each live table that some code looks up by this field."""
    found: dict[str, UserKeys] = {}
    for table in tables:
        positions = [position for position, fields in enumerate(table.fields) if field in fields]
        if positions:
            found.setdefault(table.name, UserKeys(table.key or ("",), positions, value))
    return found
