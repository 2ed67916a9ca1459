"""The log that the page reads, which another program may be writing meanwhile."""

import heapq
import json
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Entry, Log, example_files

_LATEST, _FILES = 200, 50


class LogSource:
    """A data directory or a file of requests. It opens the log anew each time, so new files are seen."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.notes: dict[Path, str] = {}
        """What was left out of each file that ended early when it was last read."""
        self._latest_in = lru_cache(_FILES)(self._read_latest)

    def open(self) -> Log | None:
        """The log, if there is one. A collector's folder has none at first."""
        return _GrowingLog(self.path, self.notes) if self.path and self._files() else None

    def latest(self, count: int) -> Iterator[Entry]:
        """The latest examples of the last files."""
        changed = ((file, file.stat()) for file in reversed(self._files()))
        return islice((e for file, at in changed for e in self._latest_in(file, at.st_mtime_ns, at.st_size)), count)

    def _files(self) -> list[Path]:
        return (example_files(self.path) if self.path.is_dir() else [self.path]) if self.path else []

    def _read_latest(self, file: Path, *state: int) -> list[Entry]:
        return heapq.nlargest(_LATEST, _GrowingLog(file, self.notes).entries(failures=True), key=lambda e: e.clock)


class _GrowingLog(Log):
    def __init__(self, path: Path, notes: dict[Path, str]) -> None:
        self._notes = notes
        super().__init__(path)

    def records(self, file: Path) -> Iterator[tuple[str, Any]]:
        last, note = None, None
        try:
            for place, record in super().records(file):
                if _is_whole(record):
                    yield (last := place), record
                else:
                    note = f"{place} is cut off, as a line is while it is being written, so it is left out."
        except DataError as error:
            if not last:
                raise
            note = f"The log is shown only as far as {last}: {error}."
        self._notes.pop(file, None)
        self._notes.update({file: note} if note else {})


def _is_whole(record: Any) -> bool:
    try:
        return not isinstance(record, bytes) or json.loads(record) is not None
    except (ValueError, RecursionError):
        return False
