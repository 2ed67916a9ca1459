"""Streams the examples of a data directory."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import pyarrow
import pyarrow.parquet

from rankstream.features.errors import brief
from rankstream.features.graph import FeatureGraph
from rankstream.models.codec import RequestDecoder, to_milliseconds
from rankstream.models.errors import InvalidMessage
from rankstream.models.messages import Example, Outcome
from rankstream.offline.files import DataError, read_lines

_ROWS_PER_BATCH = 8_000


@dataclass(frozen=True)
class Logged:
    example: Example[Any, Any]
    place: str
    clock: int
    """What orders the log: the timestamp, or the position in a log that has none."""
    outcomes: dict[int, list[Outcome]]
    """The outcomes of each action that was shown, by its position in the request."""


class Log:
    """Can be read many times, and never holds more than a batch. It need not be sorted."""

    def __init__(self, folder: Path, graph: FeatureGraph, until: int | None = None) -> None:
        if not folder.is_dir():
            raise DataError(f"{folder} is not a folder; a data directory holds examples* files and tables/")
        entries = sorted(folder.glob("examples*"))
        nested = [file for entry in entries for file in ([entry] if entry.is_file() else sorted(entry.rglob("*")))]
        self._files = [file for file in nested if file.is_file() and not file.name.startswith((".", "_"))]
        if not self._files:
            raise DataError(f"{folder} has no examples* file; `rankstream import` writes one")
        for file, other in pairwise(self._files):
            if other.parent == file.parent and re.fullmatch(re.escape(file.name) + r"(~|\.[a-z]+\d?)", other.name):
                raise DataError(f"{other} looks like a copy of {file.name}, and both would be read; move one away")
        self.folder = folder
        self.until = until
        self._decoder = RequestDecoder.for_examples(graph)

    def __iter__(self) -> Iterator[Logged]:
        timed: bool | None = None
        spellings: dict[str, str] = {}
        for position, (place, record) in enumerate(item for file in self._files for item in _records(file)):
            try:
                example = self._decoder.decode(record) if type(record) is bytes else self._decoder.convert(record)
                outcomes = _outcomes(example, spellings)
            except InvalidMessage as error:
                raise DataError(f"{place}: {error}") from None
            time = example.timestamp
            if timed is None:
                timed = time is not None
            if timed != (time is not None):
                raise DataError(f"{place}: some examples have a timestamp and some have none")
            if time is None and self.until is not None:
                raise DataError(f"{place}: --until needs examples with a timestamp")
            if self.until is None or time is None or time < self.until:
                yield Logged(example, place, position if time is None else time, outcomes)

    def batches(self) -> Iterator[list[Logged]]:
        batch: list[Logged] = []
        rows = 0
        for logged in self:
            batch.append(logged)
            rows += 1 + len(logged.example.actions)
            if rows >= _ROWS_PER_BATCH:
                yield batch
                batch, rows = [], 0
        if batch:
            yield batch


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


def _outcomes(example: Example[Any, Any], spellings: dict[str, str]) -> dict[int, list[Outcome]]:
    positions = {str(action.id): position for position, action in enumerate(example.actions)}

    if len(positions) < len(example.actions):
        raise InvalidMessage("an action's id is there both as a number and as text")

    def position_of(action: str | int, field: str) -> int:
        if str(action) not in positions:
            raise InvalidMessage(f"`{field}` names {brief(action)}, which is not among the `actions`")
        return positions[str(action)]

    shown: Any = range(len(example.actions))
    if example.ranking is not None:
        shown = sorted(position_of(entry.id, "ranking") for entry in example.ranking)
    outcomes: dict[int, list[Outcome]] = {position: [] for position in shown}
    for outcome in example.outcomes:
        position = position_of(outcome.action, "outcomes")
        if not math.isfinite(outcome.value):
            raise InvalidMessage(f"an outcome's `value` is {outcome.value}")
        if not (event := outcome.event.strip()):
            raise InvalidMessage("an outcome's `event` is empty")
        if (first := spellings.setdefault(event.casefold(), event)) != event:
            raise InvalidMessage(f"the event {brief(event)} is {brief(first)} earlier in the log; spell it one way")
        if position in outcomes:
            time = to_milliseconds(outcome.timestamp, "outcomes.timestamp")
            outcomes[position].append(msgspec.structs.replace(outcome, event=event, timestamp=time))
    return outcomes
