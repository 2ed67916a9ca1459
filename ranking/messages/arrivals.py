"""The records of the topics as the learning loop reads them."""

import zlib
from typing import NamedTuple

TABLES = "tables."
"""The start of the role of a live table's topic."""


class Fingerprint(NamedTuple):
    """What tells one record from another that later has its offset, as when a broker has lost its last records."""

    offset: int
    time_ms: int
    key_checksum: int
    value_checksum: int


class ReadPosition(NamedTuple):
    """How far the learning loop has read a partition."""

    next_offset: int
    last_record: Fingerprint | None = None


class Arrival(NamedTuple):
    """A message of the learning loop, as it was read."""

    kind: str
    """The role of its topic: `requests`, `responses`, `audits`, `feedback`, `events` or `tables.NAME`."""
    topic: str
    partition: int
    offset: int
    time_ms: int | None
    value: bytes | None
    key: bytes | None = None

    @property
    def fingerprint(self) -> Fingerprint:
        """Its fingerprint."""
        return Fingerprint(self.offset, self.time_ms or 0, zlib.crc32(self.key or b""), zlib.crc32(self.value or b""))


class Skip(NamedTuple):
    """Some offsets of a partition that the learning loop found no record at."""

    kind: str
    topic: str
    partition: int
    offsets: range
    is_first_read: bool = False
    is_at_end: bool = False
    """Whether they are the partition's last, which only the end of a transaction can be."""
    is_reset: bool = False
    """Whether the partition has lost records that were read, so that it is read again from here."""
