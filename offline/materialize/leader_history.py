"""A leaderboard as it stood at any moment of a log."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

from rankstream.features.candidates.popularity import EVERYONE, leaderboard_row
from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import object_array
from rankstream.features.columns.types import Index
from rankstream.features.graph.counters import CounterRow, Leaderboard


class LeaderHistory:
    """A window that slides over a leaderboard's events, with the count of each key in it."""

    def __init__(self, table: Leaderboard, keys: Sequence[Key], codes: Index, times_ms: Index) -> None:
        """Each event has a time, and the code of its key, from 0."""
        pairs = [(EVERYONE, key) if isinstance(key, str) else key for key in keys]
        by_group = sorted(range(len(pairs)), key=pairs.__getitem__)
        by_time = times_ms.argsort(kind="stable")
        self._table, self._times_ms = table, times_ms[by_time]
        self._codes = np.argsort(by_group)[codes[by_time]]
        """Each event's key, in a numbering in which a group's actions are together and in alphabetical order."""
        self._groups = [pairs[code][0] for code in by_group]
        self._actions = object_array([pairs[code][1] for code in by_group])
        self._counts = np.zeros(len(keys), np.int32)
        self._start = self._end = 0

    def rows(self, groups: Sequence[Key], times_ms: Index) -> list[CounterRow]:
        """The row of each group at that group's time."""
        starts = self._times_ms.searchsorted(self._table.window_starts(times_ms)).tolist()
        ends = self._times_ms.searchsorted(times_ms, "right").tolist()
        rows: list[CounterRow] = [()] * len(groups)
        for number in times_ms.argsort().tolist():
            self._slide(starts[number], ends[number])
            group = str(groups[number])
            members = slice(bisect_left(self._groups, group), bisect_right(self._groups, group))
            rows[number] = leaderboard_row(self._actions[members], self._counts[members])
        return rows

    def _slide(self, start: int, end: int) -> None:
        self._count(self._end, end)
        self._count(start, self._start)
        self._start, self._end = start, end

    def _count(self, start: int, end: int) -> None:
        """Add the events between two places, or take them away if the end is the earlier."""
        np.add.at(self._counts, self._codes[min(start, end) : max(start, end)], np.int32(np.sign(end - start)))
