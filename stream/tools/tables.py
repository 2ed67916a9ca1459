"""What the `table` commands and `forget` do to the topics of live tables."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from rankstream.features.columns.keys import Key
from rankstream.models.clock import unix_ms
from rankstream.models.errors import InvalidMessage
from rankstream.models.stores.counter_upkeep import key_names
from rankstream.models.stores.counters import hashed
from rankstream.models.stores.views import View
from rankstream.models.wire.codec import from_numpy
from rankstream.models.wire.decoder import decode_map
from rankstream.models.wire.messages import TABLES
from rankstream.models.wire.rows import has_part, read_key, write_key
from rankstream.stream.kafka.cluster import Kafka, Message, arrival_ms
from rankstream.stream.kafka.confirmed import ConfirmedProducer
from rankstream.stream.kafka.reader import Reader
from rankstream.stream.settings import FORGOTTEN

Rows = Callable[[], Iterable[tuple[Key, Mapping[str, Any]]]]
"""A function that reads a file's rows from the start, each after its key."""

_encode = msgspec.msgpack.Encoder(order="sorted", enc_hook=from_numpy).encode
_LAST_RECORDS = 10


class TableSummary(msgspec.Struct, frozen=True):
    """One line of `table list`. What only Redis can tell is `None` until a worker has kept the table."""

    name: str
    topic: str
    rows: int | None
    age_s: float | None
    """The time since its topic's last record."""
    lag: int | None


def table_views(views: Iterable[View]) -> dict[str, View]:
    """The view of each live table that was renewed last, by the table's name."""
    return {view.declaration.name: view for view in reversed(list(views)) if view.declaration.kind == "table"}


def _records(kafka: Kafka, topic: str, last: int | None = None) -> Iterator[Message]:
    with Reader(kafka, topic, bounded=True, fetch_wait_ms=20) as reader:
        spans = reader.spans([topic])
        yield from reader.read({place: span[-last:] if last else span for place, span in spans.items()})


def _digest(row: Mapping[str, Any]) -> bytes:
    """The same for rows that differ only in their format, their order, their nulls, or 3 for 3.0."""
    cells = {
        name: float(cell) if type(cell) is int and abs(cell) < 2**53 else cell
        for name, cell in row.items()
        if cell is not None and cell == cell
    }
    return hashlib.blake2b(_encode(cells), digest_size=8).digest()


def _as_written(key: bytes, size: int) -> bytes:
    """A composite key in one of the many ways that JSON can spell it."""
    try:
        return write_key(read_key(key, size)) if size > 1 else key
    except InvalidMessage:
        return key


def load_table(kafka: Kafka, name: str, rows: Rows, replace: bool, confirm: Callable[[int, int], None]) -> Counter[str]:
    """Send the rows that differ from the topic's, and with `replace` delete the others.

    Nothing is sent until the whole file has been read. `confirm` is first told how many of how many rows would go.
    """
    kafka.ensure_topics([topic := kafka.settings.topic(TABLES + name)])
    key_size = next((1 if isinstance(key, str) else len(key) for key, _ in rows()), 1)
    others, spellings = dict[bytes, bytes](), dict[bytes, bytes]()
    for message in _records(kafka, topic):
        kafka.schemas.fetch_for([spelt := message.key() or b"", message.value()])
        others.pop(key := _as_written(kafka.schemas.plain_key(spelt) or b"", key_size), None)
        if message.key() is not None and (value := message.value()) is not None:
            others[key] = b""
            if spelt != key or key in spellings:
                spellings[key] = spelt
            with suppress(InvalidMessage, OverflowError):
                others[key] = _digest(decode_map(kafka.schemas.plain(value, TABLES)))
    size, differs = len(others), bytearray()
    for key_parts, row in rows():
        differs.append(others.pop(write_key(key_parts), None) != _digest(row))
    if replace:
        confirm(len(others), size)
    # Kafka compacts by bytes, so a key keeps the spelling that it has in the topic.
    changed = ((write_key(key), row) for (key, row), is_new in zip(rows(), differs, strict=True) if is_new)
    producer = ConfirmedProducer(kafka)
    sent = producer.send(
        topic, ((spellings.get(key, key), kafka.schemas.framed(_encode(row), topic)) for key, row in changed)
    )
    deleted = producer.send(topic, ((spellings.get(key, key), None) for key in others)) if replace else 0
    return Counter({"sent": sent, "unchanged": len(differs) - sent, "deleted": deleted})


def row_in_topic(kafka: Kafka, name: str, key: bytes) -> dict[str, Any] | None:
    """The last readable row of a key. It reads the whole topic."""
    kafka.require(topic := kafka.settings.topic(TABLES + name))
    row = None
    size = 1 + key.count(b",") * key.startswith(b"[")
    key = _as_written(key, size)
    for message in _records(kafka, topic):
        if _as_written(kafka.schemas.plain_key(message.key()) or b"", size) == key:
            with suppress(InvalidMessage):
                value = kafka.schemas.plain(message.value(), TABLES)
                row = None if value is None else decode_map(value)
    return row


def summaries(kafka: Kafka, views: Mapping[str, View]) -> Iterator[TableSummary]:
    """A summary of each live table's topic."""
    for name, topic in kafka.table_topics().items():
        newest_ms = max((arrival_ms(message) or 0 for message in _records(kafka, topic, _LAST_RECORDS)), default=0)
        rows = lag = None
        if view := views.get(name):
            shards, origin, partitions = view.progress(), kafka.topic_id(topic), kafka.partitions(topic)
            with Reader(kafka, topic) as reader:
                ends = zip(partitions, reader.offsets(topic, partitions), strict=True)
            rows, lag = view.size(), sum(max(0, end - min(s.offset(origin, at) for s in shards)) for at, end in ends)
        yield TableSummary(name, topic, rows, round((unix_ms() - newest_ms) / 1000, 1) if newest_ms else None, lag)


def user_parts(views: Iterable[View], field: str) -> dict[str, tuple[int, list[int]]]:
    """For each live table that is keyed by this field: the size of its key, and the parts that hold the field."""
    tables = (view.declaration for view in table_views(views).values())
    found = {t.name: (len(t.fields), [at for at, names in enumerate(t.fields) if field in names]) for t in tables}
    return {name: place for name, place in found.items() if place[1]}


def forget_in_topics(kafka: Kafka, views: Sequence[View], field: str, value: str) -> dict[str, list[bytes]]:
    """Keep a user out of every later recount, and delete their rows. It returns the deleted keys by table."""
    kafka.ensure_topics([topic := kafka.settings.topic(FORGOTTEN)])
    users, producer = (hashed((name, value)) for name in key_names(views, field)), ConfirmedProducer(kafka)
    producer.send(topic, [(user.encode(), str(unix_ms()).encode()) for user in users])
    deleted = {}
    for name, (size, parts) in user_parts(views, field).items():
        topic = kafka.settings.topic(TABLES + name)
        keys = {value.encode(): value.encode()} if size == 1 else {}
        for spelt in (
            (message.key() or b"" for message in _records(kafka, topic)) if size > 1 or kafka.schemas.is_used else ()
        ):
            if has_part(text := kafka.schemas.plain_key(spelt) or b"", size, parts, value):
                keys[spelt] = text
        producer.send(topic, ((key, None) for key in keys))
        deleted[name] = sorted(set(keys.values()))
    return deleted
