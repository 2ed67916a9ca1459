"""The function `backtest`, which trains on the past, tests on the future and gives a verdict."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from rankstream.api.arguments import Duration, Names, Time, duration_ms, listed, time_ms
from rankstream.api.importer import Source, as_data
from rankstream.api.incumbents import incumbent_of
from rankstream.api.notebook_progress import shown
from rankstream.api.results import Result, Rows
from rankstream.features.errors import BadArgument
from rankstream.models.packages.package import Package
from rankstream.offline.backtest import backtester, page
from rankstream.offline.backtest.comparison import Gate
from rankstream.offline.backtest.fingerprint import Reference, code_with_surroundings
from rankstream.offline.backtest.measurement import MetricSettings
from rankstream.offline.backtest.objectives import Objective
from rankstream.offline.backtest.window_runner import default_cache
from rankstream.offline.backtest.windows import Schedule
from rankstream.offline.materialize.runners import open_runner
from rankstream.offline.progress import Progress
from rankstream.ranking.algorithms.algorithm import Algorithm


class BacktestResult(Result):
    """The result of `backtest`. `report` has every figure, as `rankstream backtest --json` prints them."""

    def __init__(self, report: backtester.Report) -> None:
        self.report = report
        self.passed = report.passed
        """Whether the gate passes: no candidate is clearly worse, too slow or leaking."""
        last = (
            found
            for found in report.decisive
            if (found.metric, found.candidate) == (report.metric, report.judged[-1][0])
        )
        self.verdict = next((found.verdict for found in last), "too little data")
        """The verdict on the last candidate: `better`, `worse`, `no clear difference` or `too little data`."""

    def tables(self) -> Mapping[str, Rows]:
        """The tables `metrics`, `differences`, `windows` and `segments`."""
        report = self.report
        return {
            "metrics": [{"contender": r.name, **r.metrics, "cost_us": r.cost_us} for r in report.results],
            "differences": list(map(asdict, report.differences)),
            "windows": list(map(asdict, report.windows)),
            "segments": [
                {"field": segment.field, "segment": segment.value, "requests": segment.requests, **asdict(difference)}
                for segment in report.segments
                for difference in segment.differences
            ],
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one HTML file that needs nothing else."""
        Path(path).write_text(page.render(self.report), encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        lines = (f"{d.candidate} against {d.against}: {d.verdict}, {d.metric} {d.text}" for d in self.report.decisive)
        return "\n".join([*lines, "The gate passes." if self.passed else "The gate fails:", *self.report.failures])

    def _repr_html_(self) -> str:
        return page.render(self.report, is_fragment=True)


def backtest(
    algorithms: Reference | Sequence[Reference],
    data: Source,
    *,
    against: Package | str | os.PathLike[str] | None = None,
    against_code: Reference | None = None,
    features: Sequence[str] | None = None,
    trained_until: Time | None = None,
    hyperparameters: Mapping[str, Any] | None = None,
    tries: Mapping[str, Mapping[str, Any]] | None = None,
    windows: int | None = None,
    test: Duration | None = None,
    lag: Duration | None = None,
    train: Duration | None = None,
    test_from: Time | None = None,
    until: Time | None = None,
    k: int = 10,
    metric: str | None = None,
    objective: str | None = None,
    guards: Names | Mapping[str, float] = (),
    user: str | None = None,
    segments: Names = (),
    diverse_by: str | None = None,
    allow_drop: float = 0.0,
    allow_slowdown: float = 2.0,
    allow_leaks: bool = False,
    cache: str | os.PathLike[str] | None = None,
    processes: int | None = None,
    cluster: str | None = None,
    sagemaker: bool = False,
    progress: Progress | None = None,
) -> BacktestResult:
    """Train on the past, test on the future, and compare. The arguments mean what those of the command mean.

    The first algorithm is the one to beat, unless `against` names a package or a model's file, which is tested as it
    is. `tries` gives more candidates: the last algorithm with other hyperparameters, by name. `objective` and `guards`
    name events, such as `click` or `order:value`. A mapping gives each guard the drop that it is allowed.

    >>> result = backtest("algorithm.py", "data", tries={"shallow": {"model.depth": 1}}, processes=1, cache="none")
    >>> result.verdict
    'no clear difference'
    >>> result.to_arrow()["contender"].to_pylist()
    ['shown order', 'popularity', 'shop', 'shallow']
    """
    references = [algorithms] if isinstance(algorithms, str | os.PathLike | Algorithm) else algorithms
    contenders, earliest = backtester.contenders_of(references, hyperparameters or {}, tries or {}), None
    codes = [contender.code for contender in contenders if contender.code]
    if against is not None:
        own = [code_with_surroundings(against_code)] if against_code else codes
        given = against if isinstance(against, Package) else Path(against)
        incumbent, earliest = incumbent_of(given, own, features, trained_until)
        contenders.insert(
            0, replace(incumbent, overrides=dict(hyperparameters or {})) if incumbent.model else incumbent
        )
    elif (against_code, features, trained_until) != (None, None, None):
        raise BadArgument("against", "it is missing, and other arguments describe it")
    if metric and objective:
        raise BadArgument("objective", "it chooses the metric that decides, so give one of the two")
    decisive = [Objective.parse(objective)] if objective else []
    allowed = guards if isinstance(guards, Mapping) else dict.fromkeys(listed(guards), 0.0)
    drops = {Objective.parse(guard): drop for guard, drop in allowed.items()}
    asked = backtester.Backtest(
        contenders,
        MetricSettings(codes[0], k, user, listed(segments), diverse_by, tuple(dict.fromkeys([*decisive, *drops]))),
        schedule_of(windows, test, lag, train, test_from, until, earliest),
        decisive[0].metric(k) if decisive else metric,
        Gate(allow_drop, allow_slowdown, allow_leaks, {guard.metric(k): drop for guard, drop in drops.items()}),
    )
    with shown(progress) as report, as_data(data, report) as folder:
        if sagemaker:
            from rankstream.offline.sagemaker.submission import Account, backtest_remotely

            return BacktestResult(backtest_remotely(asked, folder, Account.from_environment(), report))
        with open_runner(processes, cluster) as runner:
            return BacktestResult(backtester.backtest(asked, folder, runner, cache_folder(cache), report))


def cache_folder(given: str | os.PathLike[str] | None) -> Path | None:
    """The folder for finished windows: the given one, none for `none`, or by default one in the user's cache."""
    return default_cache() if given is None else None if os.fspath(given).lower() == "none" else Path(given)


def schedule_of(
    windows: int | None,
    test: Duration | None,
    lag: Duration | None,
    train: Duration | None,
    test_from: Time | None,
    until: Time | None,
    trained_until: int | None = None,
) -> Schedule:
    """The layout of the windows that these arguments ask for."""
    lengths = duration_ms(test, "test"), duration_ms(lag, "lag"), duration_ms(train, "train")
    return Schedule(windows, *lengths, time_ms(test_from, "test_from"), time_ms(until, "until"), trained_until)
