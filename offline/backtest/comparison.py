"""The comparison of measurements: means, paired differences and a verdict."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from rankstream.features.columns.layouts import Vocabulary
from rankstream.features.columns.types import Array, Floats
from rankstream.features.errors import BadArgument, RankstreamError, suggest
from rankstream.offline.backtest.measurement import Measured
from rankstream.offline.intervals import LEAST_UNITS, Verdict, mean_interval, verdict_of
from rankstream.offline.metrics import mean_of

_SEGMENTS = 12


class Difference(Struct):
    """The mean of `candidate` less `against`, on the same requests, with a 95% interval."""

    candidate: str
    against: str
    metric: str
    value: float
    low: float
    high: float
    units: int
    verdict: Verdict

    @property
    def text(self) -> str:
        """The difference and its interval, for people."""
        return f"{self.value:+.4f} [{self.low:+.4f}, {self.high:+.4f}]"


class Segment(Struct):
    """The figures of the requests that have one value in a shared field."""

    field: str
    value: str
    requests: int
    """The number of its requests that have the main metric."""
    means: dict[str, float | None]
    differences: list[Difference]


class Gate(Struct, frozen=True):
    """The limits within which a candidate passes."""

    allowed_drop: float = 0.0
    allowed_slowdown: float = 2.0
    allows_leaks: bool = False
    guards: dict[str, float] = {}
    """Other metrics that must not get worse, each with the drop that it is allowed."""


def sign_of(metric: str) -> int:
    """The sign of a change in a metric that is an improvement."""
    return -1 if metric == "log_loss" else 1


def joined(windows: Sequence[Measured]) -> dict[str, Floats]:
    """The metrics that every window has."""
    filled = [window for window in windows if window.metrics]
    names = [name for name in (filled[0].metrics if filled else ()) if all(name in window.metrics for window in filled)]
    return {name: np.frombuffer(b"".join(window.metrics[name] for window in filled), np.float32) for name in names}


class Comparison:
    """The contenders' metrics side by side.

    `measured` is by name and then by window, and `shown` is the shown order's.
    """

    def __init__(self, measured: dict[str, list[Measured]], shown: Sequence[Measured], metric: str | None) -> None:
        self.values = {name: joined(windows) for name, windows in measured.items()}
        self._shown = shown
        self._units = np.frombuffer(b"".join(window.units for window in shown), np.int64)
        known = [name for name, values in list(self.values.values())[-1].items() if mean_of(values).counted]
        if not known:
            raise RankstreamError(
                "no test example has a reward and two actions shown, so no order is better than another; "
                "test on more of the log, or train with the loss Logloss and compare log losses"
            )
        if metric and metric not in known:
            raise RankstreamError(f"there is no metric {metric!r} here; {suggest(metric, known)}")
        self.metric = metric or known[0]

    def difference(
        self, candidate: str, against: str, metric: str, rows: Array | slice = slice(None)
    ) -> Difference | None:
        """The paired difference on these rows, or `None` if either contender lacks the metric there."""
        values, other = (self.values[name].get(metric) for name in (candidate, against))
        if values is None or other is None:
            return None
        estimate = mean_interval(values[rows].astype(float) - other[rows], self._units[rows])
        if estimate is None:
            return None
        numbers = estimate.value, estimate.low, estimate.high, estimate.units
        return Difference(candidate, against, metric, *numbers, verdict_of(estimate, sign_of(metric)))

    def segments(self, field: str, pairs: Sequence[tuple[str, str]]) -> list[Segment]:
        """The segments of a field's commonest values, and then one of all the others."""
        values = Vocabulary()
        parts = (window.segments[field] for window in self._shown)
        codes = np.concatenate(
            [values.encode(words).codes[np.frombuffer(indexes, np.int32)] for words, indexes in parts]
        )
        if not codes.any():
            raise BadArgument("segments", f"no test example has one value in the shared field {field!r}")
        counts = np.bincount(codes)
        common = [code for code in (-counts).argsort(kind="stable")[:_SEGMENTS] if counts[code]]
        parts_by_name = [(values.words[code] if code else "(missing)", codes == code) for code in common]
        return [
            Segment(
                field,
                name,
                mean_of(list(self.values.values())[-1][self.metric][rows]).counted,
                {
                    who: mean_of(metrics[self.metric][rows]).value
                    for who, metrics in self.values.items()
                    if self.metric in metrics
                },
                list(filter(None, (self.difference(*pair, self.metric, rows) for pair in pairs))),
            )
            for name, rows in (*parts_by_name, ("(others)", ~np.isin(codes, common)))
            if rows.any()
        ]


def worsening(name: str, metric: str, difference: Difference | None, allowed_drop: float) -> str | None:
    """The reason to stop a candidate, if any. Its whole interval must be worse, so an equal one passes 39 in 40."""
    if difference is None or difference.units < LEAST_UNITS:
        units = difference.units if difference else 0
        return f"{name} can be compared on {units} users or requests in {metric}, and a verdict needs {LEAST_UNITS}"
    if max(sign_of(metric) * end for end in (difference.low, difference.high)) < -allowed_drop:
        return f"{name} is worse than {difference.against}: {metric} {difference.text}"
    return None
