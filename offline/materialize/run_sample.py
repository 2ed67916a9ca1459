"""A sample of a log in runs of neighbouring examples, so that it also shows what changes with time."""

import random
from collections.abc import Iterable

from rankstream.offline.data.log import Entry

_RUNS, _RUN_LENGTH = 40, 25


class RunSample:
    """A seeded reservoir of runs."""

    def __init__(self) -> None:
        self.runs: list[list[Entry]] = []
        self._open: list[Entry] = []
        self._random, self._offered = random.Random(0), 0

    def offer(self, entries: Iterable[Entry]) -> None:
        """Offer the log's next examples."""
        for entry in (entry for entry in entries if entry.size):
            if not self._offered % _RUN_LENGTH:
                self._open = []
                if len(self.runs) < _RUNS:
                    self.runs.append(self._open)
                elif (at := self._random.randrange(self._offered // _RUN_LENGTH + 1)) < _RUNS:
                    self.runs[at] = self._open
            self._open.append(entry)
            self._offered += 1
