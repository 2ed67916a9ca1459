"""A leaderboard as it stood at any moment of a log."""

from collections import defaultdict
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
        order = times_ms.argsort(kind="stable")
        self._table, self._codes, self._times_ms = table, codes[order], times_ms[order]
        members: dict[str, list[int]] = defaultdict(list)
        pairs = [(EVERYONE, key) if isinstance(key, str) else key for key in keys]
        for code in sorted(range(len(pairs)), key=pairs.__getitem__):
            members[pairs[code][0]].append(code)
        actions = object_array([action for _, action in pairs])
        self._groups = {group: (np.array(of_group), actions[of_group]) for group, of_group in members.items()}
        self._counts = np.zeros(len(keys))
        self._start = self._end = 0

    def rows(self, groups: Sequence[Key], times_ms: Index) -> list[CounterRow]:
        """The row of each group at that group's time."""
        starts = self._times_ms.searchsorted(self._table.window_starts(times_ms)).tolist()
        ends = self._times_ms.searchsorted(times_ms, "right").tolist()
        rows: list[CounterRow] = [()] * len(groups)
        for number in times_ms.argsort().tolist():
            if groups[number] in self._groups:
                self._slide(starts[number], ends[number])
                codes, actions = self._groups[str(groups[number])]
                rows[number] = leaderboard_row(actions, self._counts[codes])
        return rows

    def _slide(self, start: int, end: int) -> None:
        self._count(self._end, end)
        self._count(start, self._start)
        self._start, self._end = start, end

    def _count(self, start: int, end: int) -> None:
        """Add the events between two places, or take them away if the end is the earlier."""
        np.add.at(self._counts, self._codes[min(start, end) : max(start, end)], float(np.sign(end - start)))
