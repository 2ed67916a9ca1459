"""The examples of a data directory, as a stream."""

import copy
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import pyarrow
import pyarrow.parquet

from rankstream.features.errors import BadArgument, brief, suggest
from rankstream.offline.data.event_log import EVENTS
from rankstream.offline.data.files import DataError, read_lines
from rankstream.ranking.formats.decoder import Decoder
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.problems import NO_PARAMETERS, STALE_DATA
from rankstream.ranking.messages.requests import Id, Timestamp, to_milliseconds

DEFAULTS = "defaults.json"
"""The file of a data directory that gives `init` the value of each field of an action that examples leave out."""
EARLIEST_MS = 10**11
"""A smaller clock is no time, but a number of examples."""
_ROWS_PER_CHUNK = 8_000
_USUAL_CANDIDATES = 150


class Span(NamedTuple):
    """A part of a log, by its clocks. `None` is no limit."""

    since: int | None = None
    until: int | None = None
    """The first moment that is left out."""
    known_by: int | None = None
    """Outcomes from this time on have not happened yet."""


WHOLE = Span()


class Entry(msgspec.Struct, frozen=True, gc=False):
    """An example that has not been decoded yet."""

    place: str
    clock: int
    """What orders the log: the timestamp, or the position in a log that has none."""
    id: Id
    size: int
    """The number of its actions times its slots. That is a guess for one that has left out its actions."""
    record: bytes | dict[str, Any]
    is_failure: bool = False
    """Whether it cannot be learnt from: it was not scored, or what it read is lost."""
    has_logged_events: bool = False
    """Whether its feedback is among the data directory's events too, which counters then go by."""
    keyless_events: Sequence[tuple[str, bytes]] = ()
    """Those of its logged events that lack a counter's key, each after that counter's name."""
    is_only_counted: bool = False
    """Whether it feeds counters and no log table."""
    is_open: bool = False
    """Whether it has left out its actions, so that any action could have been its outcome."""
    is_tied: bool = False
    """Whether its history has an item of its own time, which no request could have known."""


class _Skipped(msgspec.Struct, gc=False):
    pass


class _Stamp(msgspec.Struct):
    id: Id
    actions: tuple[_Skipped, ...] | None = None
    slots: tuple[_Skipped, ...] | None = None
    degraded: str | None = None
    timestamp: Timestamp = None
    algorithm: str | None = None
    variant: str | None = None
    addressed_to: str | None = None
    lost_rows: tuple[str, ...] = ()
    events_logged: bool = False
    tied: bool = False

    @property
    def owner(self) -> str | None:
        """The algorithm whose example it is, or `None` if it belongs to all. A variant may be another algorithm."""
        return self.addressed_to if self.variant else self.algorithm


_stamps, _decode_json_stamp = Decoder(_Stamp), msgspec.json.Decoder(_Stamp).decode


def _read_stamp(record: bytes | dict[str, Any]) -> _Stamp:
    """Strict JSON takes one pass. The general decoder reads whatever that refuses, and words any error."""
    if not isinstance(record, bytes):
        return _stamps.convert(record)
    try:
        return _decode_json_stamp(record)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return _stamps.decode(record)


class Log:
    """The examples in some files, in any order. It can be read many times, and never holds more than a chunk."""

    def __init__(self, path: Path, folder: Path | None = None) -> None:
        """`path` is a data directory, or one file of examples or requests. Tables are beside it, or in `folder`."""
        self.path = path
        self.folder = folder or (path if path.is_dir() else path.parent)
        self.files = example_files(path) if path.is_dir() else [path]
        if not self.files:
            raise DataError(f"{path} has no examples* file; `rankstream import` and `rankstream collect` write them")
        if not path.exists():
            raise DataError(f"{path} is not a folder or a file; a data directory holds examples* files and tables/")
        self.lost_examples = 0
        """The most examples that a reading has left out because the live rows that they read are lost."""
        self._algorithm: str | None = None
        self._is_narrowed = False
        first = next(self._stamped(), None)
        self.timed = first is not None and first[1].timestamp is not None

    def of(self, algorithm: str) -> Self:
        """The examples that an algorithm learns from: its own, and those that name none.

        The log of a single other algorithm is taken whole. A narrowed log stays as it is.
        """
        if self._is_narrowed:
            return self
        narrowed, others = copy.copy(self), set()
        narrowed._is_narrowed = True
        for _, stamp, _ in self._stamped() if (self.folder / EVENTS).is_dir() or self._names_an_algorithm() else ():
            if stamp.owner == algorithm:
                narrowed._algorithm = algorithm
                return narrowed
            others.add(stamp.owner)
        names = sorted(filter(None, others))
        if len(names) > 1 and None not in others:
            raise DataError(f"{self.path} has no examples of {algorithm!r}; {suggest(algorithm, names)}")
        narrowed._algorithm = algorithm if len(names) > 1 else None
        return narrowed

    def _names_an_algorithm(self) -> bool:
        """Whether any example may have that field. It spares an imported log the decoding of each example."""
        records = (record for file in self.files for _, record in self.records(file))
        return any((b'"algorithm"' if type(record) is bytes else "algorithm") in record for record in records)

    @property
    def all_files(self) -> list[Path]:
        """The files of the examples, the events, the tables and the blobs."""
        others = (file for name in (EVENTS, "tables", "blobs") for file in sorted((self.folder / name).rglob("*")))
        return [*self.files, *filter(Path.is_file, others)]

    def entries(self, span: Span = WHOLE, *, failures: bool = False) -> Iterator[Entry]:
        """The examples of a span. One that cannot be learnt from comes only with `failures`."""
        lost_examples = 0
        for position, (place, stamp, record) in enumerate(self._stamped()):
            if self.timed != (stamp.timestamp is not None):
                raise DataError(
                    f"{place}: some examples have a timestamp and some have none; keep the two kinds in two folders"
                )
            clock = position if stamp.timestamp is None else stamp.timestamp
            is_in_span = (span.since is None or clock >= span.since) and (span.until is None or clock < span.until)
            if not is_in_span or (self._algorithm and stamp.owner not in (None, self._algorithm)):
                continue
            is_failure = bool(stamp.lost_rows) or stamp.degraded not in (None, NO_PARAMETERS, STALE_DATA)
            lost_examples += bool(stamp.lost_rows)
            if failures or not is_failure:
                is_open = stamp.actions is None
                size = (_USUAL_CANDIDATES if is_open else len(stamp.actions or ())) * (len(stamp.slots or ()) or 1)
                yield Entry(
                    place,
                    clock,
                    stamp.id,
                    size,
                    record,
                    is_failure,
                    stamp.events_logged,
                    is_open=is_open,
                    is_tied=stamp.tied,
                )
        self.lost_examples = max(self.lost_examples, lost_examples)

    def chunks(self, span: Span = WHOLE) -> Iterator[list[Entry]]:
        """The examples of a span, in lists of about 8,000 actions."""
        return in_chunks(self.entries(span))

    def require_times(self, **options: object) -> None:
        """Refuse any of these options that is given, if the log has no timestamps."""
        for name, value in options.items():
            if value is not None and not self.timed:
                raise DataError(f"{self.path}: `{name}=` needs examples with a timestamp")

    def check_clock(self, clock: int | None, name: str) -> None:
        """Refuse a time where the log has none, and a number of examples where it has."""
        if clock and self.timed != (clock >= EARLIEST_MS):
            wanted = "a time, such as 2026-12-30" if self.timed else "a number of examples, since the log has no times"
            raise BadArgument(name, f"give {wanted}")

    def moment(self, clock: int) -> str:
        """A clock value, for people."""
        if not self.timed:
            return f"example {clock + 1}"
        return datetime.fromtimestamp(clock / 1000, UTC).strftime("%Y-%m-%d %H:%M:%S")

    def records(self, file: Path) -> Iterator[tuple[str, Any]]:
        """The place and the content of each example in one of its files."""
        return _records(file)

    def _stamped(self) -> Iterator[tuple[str, _Stamp, Any]]:
        for place, record in (item for file in self.files for item in self.records(file)):
            try:
                stamp = _read_stamp(record)
                stamp.timestamp = to_milliseconds(stamp.timestamp)
            except InvalidMessage as error:
                raise DataError(f"{place}: {error}") from None
            yield place, stamp, record


def in_chunks(entries: Iterable[Entry], finds_candidates: bool = True) -> Iterator[list[Entry]]:
    """Some examples, in lists of about 8,000 actions."""
    chunk: list[Entry] = []
    size = 0
    for entry in entries:
        chunk.append(entry)
        size += 1 + (entry.size if finds_candidates or not entry.is_open else 3)
        if size >= _ROWS_PER_CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def example_files(folder: Path) -> list[Path]:
    """The files of examples in a data directory. It refuses one that looks like a copy of another."""
    entries = sorted(folder.glob("examples*"))
    nested = [file for entry in entries for file in ([entry] if entry.is_file() else sorted(entry.rglob("*")))]
    files = [file for file in nested if file.is_file() and not file.name.startswith((".", "_"))]
    for file, other in pairwise(files):
        if other.parent == file.parent and re.fullmatch(re.escape(file.name) + r"(~|\.[a-z]+\d?)", other.name):
            raise DataError(f"{other} looks like a copy of {file.name}, and both would be read; move one away")
    return files


def _records(file: Path) -> Iterator[tuple[str, Any]]:
    if file.suffix.lower() != ".parquet":
        for place, line in read_lines(file):
            if not line.startswith(b"{"):
                raise DataError(f"{place}: expected one JSON object a line, not {brief(line.decode())}")
            yield place, line
        return
    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(256)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{file}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"cannot read {file}: {error}") from None
