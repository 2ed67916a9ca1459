"""Rolling windows: each trains on the past, and tests on what came next."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from rankstream.features.columns.types import Array
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Entry, Log, Span

_WINDOWS, _SHARE_EACH, _MOST_TESTED = 3, 0.1, 0.5
_MOST_WINDOWS = 1_000


class Schedule(msgspec.Struct, frozen=True):
    """The layout of the windows. By default there are three at the log's end, each testing a tenth of the examples."""

    windows: int | None = None
    test_ms: int | None = None
    lag_ms: int | None = None
    """The time from the end of training to the start of the test, as for collecting, training and publishing."""
    train_ms: int | None = None
    """The length of time to train on. By default it is all that came before."""
    test_from: int | None = None
    """The time at which the test starts, or in a log with no times the number of examples before it."""
    until: int | None = None
    trained_until: int | None = None
    """The end of the training of a contender that is tested as it is. No window starts before it."""


class Window(NamedTuple):
    """A span to train on, and the span to test on after it."""

    train: Span
    test: Span
    train_examples: int
    test_examples: int
    tests_catalogue: bool = False
    """Whether it tests the examples that have left out their actions. Otherwise it tests those that have them."""

    def tests(self, entry: Entry) -> bool:
        """Whether it tests an example of its span."""
        return entry.is_open == self.tests_catalogue and not entry.is_tied


def plan_windows(log: Log, schedule: Schedule) -> list[Window]:
    """The windows of a schedule, without those that have nothing to test."""
    times = {"test": schedule.test_ms, "lag": schedule.lag_ms, "train": schedule.train_ms, "until": schedule.until}
    log.require_times(**times)
    log.check_clock(schedule.trained_until, "trained_until")
    facts = ((entry.clock, entry.is_open, entry.is_tied) for entry in log.entries(Span(None, schedule.until)))
    examples = np.sort(np.fromiter(facts, [("clock", np.int64), ("is_open", bool), ("is_tied", bool)]))
    clocks = examples["clock"]
    if not len(clocks):
        raise DataError(
            f"{log.path} has no example" + (f" before {log.moment(schedule.until)}" if schedule.until else "")
        )
    extent = f"the log runs from {log.moment(clocks[0])} to {log.moment(clocks[-1])}"
    # The two kinds of example are different tasks, so one mean of both would follow their mix.
    tests_catalogue = bool(examples["is_open"][-1])
    tested_clocks = clocks[(examples["is_open"] == tests_catalogue) & ~examples["is_tied"]]
    windows = []
    bounds, earliest = _bounds(clocks, schedule), schedule.trained_until or 0
    if bounds[0] < earliest:
        if schedule.test_from is not None or earliest > clocks[-1]:
            raise DataError(
                f"the incumbent was trained until {log.moment(earliest)}, and can be tested only after that: {extent}"
            )
        count = None if schedule.test_ms else schedule.windows or _WINDOWS
        bounds = _bounds(clocks, msgspec.structs.replace(schedule, test_from=earliest, windows=count))
    for start, end in pairwise(bounds):
        until = start - (schedule.lag_ms or 0)
        since = until - schedule.train_ms if schedule.train_ms else None
        (train_count,) = np.diff(clocks.searchsorted([since or 0, until])).tolist()
        (test_count,) = np.diff(tested_clocks.searchsorted([start, end])).tolist()
        if test_count and train_count <= 0:
            raise DataError(f"there is nothing to train on for the window from {log.moment(start)}: {extent}")
        if test_count:
            windows.append(
                Window(Span(since, until, start), Span(start, end), train_count, test_count, tests_catalogue)
            )
    if not windows:
        raise DataError(f"there is nothing to test on: {extent}")
    return windows


def _bounds(clocks: Array, schedule: Schedule) -> Sequence[int]:
    end, start, length = schedule.until or int(clocks[-1]) + 1, schedule.test_from, schedule.test_ms
    count = schedule.windows or (_WINDOWS if start is None else 1)
    if length and start is not None:
        count = schedule.windows or -(-(end - start) // length)
    if count > _MOST_WINDOWS:
        raise DataError(f"that makes {count} windows; the limit is {_MOST_WINDOWS}")
    if length:
        start = end - count * length if start is None else start
        return [min(end, start + number * length) for number in range(count + 1)]
    first = len(clocks) * (1 - min(_MOST_TESTED, count * _SHARE_EACH)) if start is None else clocks.searchsorted(start)
    rows = np.linspace(first, len(clocks), count, endpoint=False).astype(int)
    starts = clocks[rows[rows < len(clocks)]].tolist()
    return [*sorted({*(starts if start is None else [start, *starts[1:]])}), end]
