"""A whole backtest, from what was asked to its report."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from rankstream.features.columns.types import Floats
from rankstream.features.errors import BadArgument, RankstreamError, suggest
from rankstream.models.files import without_secrets
from rankstream.offline.backtest.comparison import Comparison, Difference, Gate, Segment, joined, worsening
from rankstream.offline.backtest.contenders import POPULARITY, SHOWN, Contender
from rankstream.offline.backtest.fingerprint import code_with_surroundings
from rankstream.offline.backtest.measurement import Measured, MetricSettings
from rankstream.offline.backtest.window_runner import WindowRunner
from rankstream.offline.backtest.windows import Schedule, Window, plan_windows
from rankstream.offline.data.log import Log
from rankstream.offline.data.remote import Location, is_url, local_copy
from rankstream.offline.materialize.runners import Runner
from rankstream.offline.metrics import calibration_error, mean_of
from rankstream.offline.progress import Progress, no_progress
from rankstream.offline.training.diagnosis import Leak
from rankstream.ranking.algorithms.loader import Reference, kept_apart
from rankstream.ranking.clock import unix_ms


class Backtest(Struct, frozen=True):
    """What a backtest is asked to do. The first contender is the incumbent, which the others are compared with."""

    contenders: list[Contender]
    metric_settings: MetricSettings
    schedule: Schedule = Schedule()
    metric: str | None = None
    gate: Gate = Gate()


class WindowInfo(Struct):
    """The times and sizes of one window, for the report."""

    trained_until: str
    tested_from: str
    tested_until: str
    train_examples: int
    test_examples: int
    counted: int
    """The number of its test examples that have the main metric."""


class Result(Struct):
    """One contender's figures over all windows."""

    name: str
    metrics: dict[str, float]
    by_window: list[float | None]
    cost_us: float | None
    calibration: list[tuple[float, float, int]]
    """The mean score, the share that was rewarded and the number of actions, for each bin."""
    warnings: list[str]
    leaks: list[Leak]


class Report(Struct):
    """The result of a backtest."""

    metric: str
    requests: int
    """The number of requests that have the main metric."""
    left_out: int
    unit: str
    windows: list[WindowInfo]
    results: list[Result]
    differences: list[Difference]
    segments: list[Segment]
    failures: list[str]
    """The reasons that the gate would stop a candidate."""
    passed: bool
    reused: int
    gate: Gate
    judged: list[tuple[str, str]]
    """Each candidate, with the contender that it must not be worse than."""
    data: str
    created: int
    """When the backtest ran, in Unix milliseconds."""

    @property
    def decisive(self) -> list[Difference]:
        """The differences that the gate looks at, with those of the main metric first."""
        by_key = {(found.metric, found.candidate, found.against): found for found in self.differences}
        keys = ((metric, *pair) for metric in dict.fromkeys((self.metric, *self.gate.guards)) for pair in self.judged)
        return [by_key[key] for key in keys if key in by_key]

    @property
    def segment_warnings(self) -> list[str]:
        """A sentence for each segment in which a candidate is clearly worse. The gate does not look at segments."""
        return [
            f"{found.candidate} is worse than {found.against} where {segment.field} = {segment.value}: {found.text}"
            for segment in self.segments
            for found in segment.differences
            if found.verdict == "worse"
        ]

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that any contender has."""
        return list(dict.fromkeys(name for result in reversed(self.results) for name in result.metrics))


def contenders_of(
    references: Sequence[Reference], common: Mapping[str, Any], tries: Mapping[str, Mapping[str, Any]]
) -> list[Contender]:
    """Each algorithm, and then the last one with each of the `tries`, which are hyperparameters by name."""
    codes = kept_apart(list(map(code_with_surroundings, references)))
    names = [code.load().name for code in codes]
    for fuller in ([str(code.load()) for code in codes], list(map(str, references))):
        if len({*names, SHOWN.name, POPULARITY.name}) < len(names) + 2:
            names = fuller
    names = [name + f" ({position + 1})" * (name in names[:position]) for position, name in enumerate(names)]
    found = [Contender(name, code, dict(common)) for name, code in zip(names, codes, strict=True)]
    return found + [Contender(str(name), codes[-1], {**common, **changes}) for name, changes in tries.items()]


@contextmanager
def open_window_runner(
    data: Location, metric_settings: MetricSettings, runner: Runner, cache: Path | None, progress: Progress
) -> Iterator[WindowRunner]:
    """A window runner on a local copy of the data."""
    with local_copy(data) as path:
        place = os.fspath(data) if is_url(data) and runner.remote else str(path.absolute())
        yield WindowRunner(
            Log(path).of(metric_settings.judge.load().name), place, metric_settings, runner, cache, progress
        )


def backtest(
    asked: Backtest,
    data: Location,
    runner: Runner | None = None,
    cache: Path | None = None,
    progress: Progress = no_progress,
) -> Report:
    """Run a backtest, and return its report."""
    contenders = [SHOWN, POPULARITY, *asked.contenders]
    for name, count in Counter(contender.name for contender in contenders).most_common(1):
        if count > 1:
            raise RankstreamError(f"two contenders are named {name!r}; give the try another name")
    if not all(contender.code and contender.code.is_portable for contender in asked.contenders):
        runner = cache = None
    with open_window_runner(data, asked.metric_settings, runner or Runner(), cache, progress) as window_runner:
        windows = plan_windows(window_runner.log, asked.schedule)
        rows = window_runner.measure(contenders, windows, keep_packages=True)
        measured = {contender.name: row for contender, row in zip(contenders, rows, strict=True)}
        packages = [measured[contender.name][-1].package or b"" for contender in asked.contenders]
        costs = window_runner.costs_us(asked.contenders, packages, windows[-1])
        return _report(asked, without_secrets(os.fspath(data)), window_runner, windows, measured, costs)


def _report(
    asked: Backtest,
    data: str,
    window_runner: WindowRunner,
    windows: Sequence[Window],
    measured: dict[str, list[Measured]],
    costs_us: Sequence[float],
) -> Report:
    shown, names = measured[SHOWN.name], [contender.name for contender in asked.contenders]
    fields = sorted({field for window in shown for field in window.user_fields})
    if asked.metric_settings.user and not fields:
        raise BadArgument("user", f"no test example has the shared field {asked.metric_settings.user!r}")
    events = sorted({event for window in shown for event in window.events})
    for event in (objective.event for objective in asked.metric_settings.objectives if objective.event not in events):
        raise RankstreamError(f"no test example has the event {event!r}; {suggest(event, events)}")
    comparison, costs = Comparison(measured, shown, asked.metric), dict(zip(names, costs_us, strict=True))
    metric = comparison.metric
    baseline = SHOWN.name if metric in comparison.values[SHOWN.name] else POPULARITY.name
    judged = [(name, names[0]) for name in names[1:]] or [(names[0], baseline)]
    pairs = dict.fromkeys([*judged, *((name, other.name) for name in names for other in (POPULARITY, SHOWN))])
    differences = (comparison.difference(*pair, compared) for pair in pairs for compared in comparison.values[pair[0]])
    drops = {metric: asked.gate.allowed_drop} | asked.gate.guards
    checks = ((name, other, judging, drop) for name, other in judged for judging, drop in drops.items())
    failures = [
        failure
        for name, other, judging, drop in checks
        if (failure := worsening(name, judging, comparison.difference(name, other, judging), drop))
    ]
    failures += [
        f"{name} costs {ratio:.2f} times as much a request; {asked.gate.allowed_slowdown:g} is allowed"
        for name, other in judged
        if other in costs and (ratio := costs[name] / costs[other]) > asked.gate.allowed_slowdown
    ]
    failures += [
        f"in {name}, {leak}; remove it, or add `allow_leaks=True`"
        for name, _ in (() if asked.gate.allows_leaks else judged)
        for leak in _leaks(measured[name])
    ]
    counts = [mean_of(_values(window, metric)).counted for window in measured[names[-1]]]
    moment = window_runner.log.moment
    # A log with no slates has no shown order.
    listed = {name: of_windows for name, of_windows in measured.items() if comparison.values[name]}
    results = [_result(name, of_windows, metric, costs.get(name)) for name, of_windows in listed.items()]
    for contender, result in zip(asked.contenders, results[-len(names) :], strict=True):
        if len(names) > 1 and _has_rules(contender):
            result.warnings.append("its rules were not judged, since a backtest measures the scores before them")
    return Report(
        metric,
        sum(counts),
        sum(window.test_examples for window in windows) - sum(counts),
        " or ".join(fields) or "request",
        [
            WindowInfo(
                moment(train.until or 0),
                moment(test.since or 0),
                moment((test.until or 0) - (not window_runner.log.timed)),
                trained,
                tested,
                counted,
            )
            for (train, test, trained, tested, _), counted in zip(windows, counts, strict=True)
        ],
        results,
        list(filter(None, differences)),
        [segment for field in asked.metric_settings.segments for segment in comparison.segments(field, judged)],
        failures,
        not failures,
        window_runner.reused,
        asked.gate,
        judged,
        data,
        unix_ms(),
    )


def _has_rules(contender: Contender) -> bool:
    return bool(contender.overrides.get("policies") or (contender.code and contender.code.load().rules))


def _values(window: Measured, metric: str) -> Floats:
    return np.frombuffer(window.metrics.get(metric, b""), np.float32)


def _result(name: str, windows: Sequence[Measured], metric: str, cost_us: float | None) -> Result:
    means = {metric_name: mean_of(values).value for metric_name, values in joined(windows).items()}
    metrics = {metric_name: value for metric_name, value in means.items() if value is not None}
    calibration = []
    if "log_loss" in metrics:
        bins = np.sum([window.calibration for window in windows if window.calibration], axis=0)
        metrics["calibration_error"] = calibration_error(bins)
        calibration = [(total / count, hits / count, int(count)) for count, total, hits in bins.T.tolist() if count]
    for overall in ("coverage", "evenness"):
        metrics[overall] = float(np.mean([window.overall[overall] for window in windows if window.overall]))
    by_window = [mean_of(_values(window, metric)).value for window in windows]
    # The latest window's wording stands for all that warn of the same thing.
    texts = (str(text) for window in windows for text in (*window.warnings, *window.findings))
    warnings = {text.partition(" (")[0].lstrip("0123456789"): text for text in texts}
    return Result(name, metrics, by_window, cost_us, calibration, list(warnings.values()), _leaks(windows))


def _leaks(windows: Sequence[Measured]) -> list[Leak]:
    leaks = (finding for window in windows for finding in window.findings if isinstance(finding, Leak))
    return list({leak.feature: leak for leak in leaks}.values())
