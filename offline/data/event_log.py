"""The events of a data directory: all that the counters of every algorithm were given, once each, with their keys.

DIR/events/day=2026-12-30/part-N.jsonl.gz   an `Occurrence` a line, by its day in UTC
DIR/events/coverage.json                    how far they are complete
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from rankstream.features.counting import Occurrence
from rankstream.models.packages.manifest import Coverage
from rankstream.offline.data.files import DataError, read_lines, replacing

EVENTS = "events"
_COVERAGE = "coverage.json"

decode_occurrence = msgspec.json.Decoder(Occurrence).decode


def event_files(folder: Path) -> list[Path]:
    """The files of events in a data directory."""
    return sorted((folder / EVENTS).glob("day=*/part-*.jsonl.gz"))


def logged_occurrences(file: Path) -> Iterator[tuple[Occurrence, bytes]]:
    """Each occurrence in such a file, with its line."""
    for place, line in read_lines(file):
        try:
            yield decode_occurrence(line), line
        except msgspec.DecodeError as error:
            raise DataError(f"{place}: {error}") from None


def anonymous(occurrence: Occurrence) -> Occurrence:
    """An occurrence of a forgotten user. It still counts for its actions, as it does in the workers' counters."""
    return Occurrence(
        event=occurrence.event,
        actions=occurrence.actions,
        time_ms=occurrence.time_ms,
        arrival_ms=occurrence.arrival_ms,
        is_completion=occurrence.is_completion,
    )


def read_coverage(folder: Path) -> Coverage | None:
    """How far a data directory's events are complete, or `None` if `collect` has logged none there."""
    file = folder / EVENTS / _COVERAGE
    try:
        return msgspec.json.decode(file.read_bytes(), type=Coverage) if file.is_file() else None
    except msgspec.DecodeError as error:
        raise DataError(f"{file}: {error}") from None


def write_coverage(folder: Path, coverage: Coverage) -> None:
    """Record how far a data directory's events are complete."""
    with replacing(folder / EVENTS / _COVERAGE) as file:
        file.write(msgspec.json.encode(coverage))
