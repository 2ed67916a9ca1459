"""A live table's topic, as commands and clients read and write it. Their records spell a key as the topic does."""

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from rankstream.features.columns.keys import Key
from rankstream.features.errors import Denied, RankstreamError
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.formats.codec import from_numpy
from rankstream.ranking.formats.connect_types import is_unavailable
from rankstream.ranking.formats.row_keys import EMPTY_MARK, key_parts, shaped_like, spelt_like, write_key
from rankstream.ranking.formats.schemas.schema import schema_id
from rankstream.ranking.messages.arrivals import TABLES
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.producers import ANY_PARTITION, ConfirmedProducer, OutgoingRecord
from rankstream.stream.kafka.reader import Reader, offset_reader
from rankstream.stream.kafka.records import Message
from rankstream.stream.live.table_records import plain_key, plain_row

FileRows = Callable[[], Iterable[tuple[Key, Mapping[str, Any]]]]
"""A function that reads a file's rows from the start, each after its key."""

_encode = msgspec.msgpack.Encoder(order="sorted", enc_hook=from_numpy).encode
_LAST_RECORDS = 20
_SPELLING_LIFE_S = 60.0
_UNREADABLE = b""
"""The digest of a record that cannot be read, which no row has."""


class Copy(NamedTuple):
    """The latest record that has one spelling of a key in one partition. Kafka compacts each such copy by itself."""

    partition: int
    spelling: bytes
    time_ms: int
    digest: bytes | None
    """The digest of its row, or `None` for a delete."""


class TableTopic:
    """The topic of one live table. `key_names` are its key columns, where they are known."""

    def __init__(self, kafka: Kafka, name: str, key_names: Sequence[str] = ()) -> None:
        self._kafka, self._key_names = kafka, key_names
        self.topic = kafka.settings.topic(TABLES + name)
        self._example: bytes | None = None
        self._example_expires_s = 0.0

    def upsert(self, key: Key, row: bytes | None) -> None:
        """Replace one row, or with `None` delete it."""
        value = row and self._kafka.schemas.framed(row, self.topic)
        self._producer.send(self.topic, [OutgoingRecord(self._spelling(key), value)])

    def load(
        self,
        rows: FileRows,
        replace: bool,
        confirm: Callable[[int, int], None],
        removed_keys: Sequence[tuple[str, ...]] = (),
    ) -> Counter[str]:
        """Send the rows that differ from the topic's, and delete the `removed_keys`, or with `replace` all others.

        Nothing is sent until the whole file has been read. `confirm` is first told how many of how many rows would go.
        """
        self._kafka.ensure_topics([self.topic])
        first_key = next(chain((key for key, _ in rows()), removed_keys), None)
        copies = self._copies(lambda parts: True, len(_parts(first_key)) if first_key else 0)
        lacking = {key for key, of_key in copies.items() if _has_row(of_key)}
        size, differs = len(lacking), bytearray()
        for key, row in rows():
            parts, digest = _parts(key), _digest(row)
            lacking.discard(parts)
            differs.append(parts not in copies or any(copy.digest != digest for copy in _that_matter(copies[parts])))
        if size and not (differs or removed_keys or replace):
            raise RankstreamError(f"the file has no rows, and {self.topic} has {size:,}; add --replace to delete those")
        if replace:
            confirm(len(lacking), size)
        changed = (pair for pair, is_new in zip(rows(), differs, strict=True) if is_new)
        framed = ((key, self._kafka.schemas.framed(_encode(row), self.topic)) for key, row in changed)
        self._producer.send(
            self.topic, (r for key, row in framed for r in self._records_for(key, row, copies.get(_parts(key))))
        )
        deleted = lacking if replace else lacking.intersection(removed_keys)
        if deleted:
            self._delete({key: copies[key] for key in deleted})
        if not differs and not size:
            self._producer.send(self.topic, [OutgoingRecord(EMPTY_MARK, None)])
        sent = sum(differs)
        return Counter({"sent": sent, "unchanged": len(differs) - sent, "deleted": len(deleted)})

    def delete_where(self, is_wanted: Callable[[Sequence[str]], bool]) -> tuple[int, set[bytes]]:
        """Delete the rows whose key's parts pass a test. It returns their number, and each spelling of such a key."""
        copies = {key: of_key for key, of_key in self._copies(is_wanted).items() if isinstance(key, tuple)}
        with_rows = {key: of_key for key, of_key in copies.items() if _has_row(of_key)}
        self._delete(with_rows)
        spellings = (self._kafka.schemas.plain_key(copy.spelling) for of_key in copies.values() for copy in of_key)
        return len(with_rows), set(filter(None, spellings))

    def has_key(self, is_wanted: Callable[[Sequence[str]], bool]) -> bool:
        """Whether it has a record whose key's parts pass a test."""
        return any(isinstance(key, tuple) for key in self._copies(is_wanted))

    def row(self, spelling: bytes, place: tuple[int, int] | None = None) -> dict[str, Any] | None:
        """The last readable row of a key, or the one at a partition and an offset. It reads the whole topic."""
        self._kafka.require(self.topic)
        wanted = key_parts(spelling, self._key_names)
        latest: dict[int, tuple[int, bool, int, dict[str, Any] | None]] = {}
        for message in self.records():
            with suppress(InvalidMessage):
                if key_parts(plain_key(self._kafka.schemas, message), self._key_names) == wanted:
                    partition, row = message.partition(), plain_row(self._kafka.schemas, message)
                    before = latest[partition][-1] if partition in latest else None
                    latest[partition] = message.timestamp()[1], row is None, partition, _completed(row, before)
                    if (partition, message.offset()) == place:
                        return latest[partition][-1]
        return max(latest.values())[-1] if latest else None

    def has_records(self) -> bool:
        """Whether it has ever had a record."""
        with offset_reader(self._kafka, self.topic) as reader:
            return any(reader.ends(self.topic, self._kafka.partitions(self.topic)))

    def records(self, last: int | None = None) -> Iterator[Message]:
        """All of its records, which waits for open transactions, or else the last few of each partition."""
        with Reader(self._kafka, self.topic, bounded=True, fetch_wait_ms=20) as reader:
            spans = reader.spans([self.topic])
            if last:
                spans = {place: span[-last:] for place, span in spans.items()}
            else:
                with offset_reader(self._kafka, self.topic) as uncommitted:
                    spans = uncommitted.spans([self.topic])
            yield from reader.read(spans)

    def _copies(
        self, is_wanted: Callable[[Sequence[str]], bool], key_size: int = 0
    ) -> dict[tuple[str, ...] | bytes, list[Copy]]:
        """The copies of some keys, the latest of a partition last. A key that cannot be read is its bytes."""
        names = self._key_names or [""] * key_size
        copies: dict[tuple[str, ...] | bytes, list[Copy]] = defaultdict(list)
        for message in self.records():
            spelling, key = message.key(), self._key_of(message, names)
            if spelling is None or spelling == EMPTY_MARK or (isinstance(key, tuple) and not is_wanted(key)):
                continue
            copy = Copy(message.partition(), spelling, message.timestamp()[1], self._digest_of(message))
            copies[key] = [*(other for other in copies[key] if other[:2] != copy[:2]), copy]
        return dict(copies)

    def _key_of(self, message: Message, names: Sequence[str]) -> tuple[str, ...] | bytes:
        try:
            return tuple(key_parts(plain_key(self._kafka.schemas, message), names))
        except InvalidMessage:
            return message.key() or b""

    def _digest_of(self, message: Message) -> bytes | None:
        try:
            row = plain_row(self._kafka.schemas, message)
            return None if row is None else _digest(row)
        except (InvalidMessage, OverflowError):
            return _UNREADABLE

    def _delete(self, copies: Mapping[Any, Sequence[Copy]]) -> None:
        records = (record for of_key in copies.values() for record in _replacements(of_key, None))
        self._producer.send(self.topic, records)

    def _records_for(self, key: Key, value: bytes, copies: Sequence[Copy] | None) -> Iterable[OutgoingRecord]:
        return _replacements(copies, value) if copies else [OutgoingRecord(self._spelling(key), value, ANY_PARTITION)]

    def _spelling(self, key: Key) -> bytes:
        """A key as the topic's other producers spell theirs."""
        if time.monotonic() > self._example_expires_s:
            self._example, self._example_expires_s = self._find_example(), time.monotonic() + _SPELLING_LIFE_S
        schema = self._kafka.schemas.catalog.get(schema_id(self._example))
        if self._example and schema:
            with suppress(ValueError, TypeError):
                return schema.write(shaped_like(schema.read(self._example, ()), _parts(key), self._key_names))
        return spelt_like(self._example, key, self._key_names) if self._example else write_key(key)

    def _find_example(self) -> bytes | None:
        """A recent key that is not in our own spelling. A client that may not read the topic uses ours."""
        example = None
        with suppress(Denied):
            for message in self.records(_LAST_RECORDS):
                key = self._key_of(message, self._key_names)
                if isinstance(key, tuple) and key and message.key() != write_key(key):
                    example = message.key()
        return example

    @cached_property
    def _producer(self) -> ConfirmedProducer:
        return ConfirmedProducer(self._kafka)


def _parts(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(key)


def _has_row(copies: Sequence[Copy]) -> bool:
    return any(copy.digest is not None for copy in copies)


def _that_matter(copies: Sequence[Copy]) -> list[Copy]:
    """The copy that wins, and any other that has a row, which would win if Kafka dropped a delete."""
    latest = {copy.partition: copy for copy in copies}.values()
    winner = max(latest, key=lambda copy: (copy.time_ms, copy.digest is None, copy.partition))
    return [copy for copy in copies if copy is winner or copy.digest is not None]


def _replacements(copies: Sequence[Copy], value: bytes | None) -> list[OutgoingRecord]:
    """Records that replace the copies of a key. Where it has several, they are later than all, whatever the clocks."""
    time_ms = max(unix_ms(), *(copy.time_ms + 1 for copy in copies)) if len(copies) > 1 else 0
    return [OutgoingRecord(copy.spelling, value, copy.partition, time_ms) for copy in _that_matter(copies)]


def _completed(row: dict[str, Any] | None, before: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """A row with the values that its record says only did not change."""
    if row is None:
        return None
    return {name: (before or {}).get(name) if is_unavailable(value) else value for name, value in row.items()}


def _digest(row: Mapping[str, Any]) -> bytes:
    """The same for rows that differ only in their format, their order, their nulls, or 3 for 3.0."""
    cells = {
        name: float(cell) if type(cell) is int and abs(cell) < 2**53 else cell
        for name, cell in row.items()
        if cell is not None and cell == cell
    }
    return hashlib.blake2b(_encode(cells), digest_size=8).digest()
