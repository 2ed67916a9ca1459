"""The function `backtest`, which trains on the past, tests on the future and gives a verdict."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import asdict, replace

from rankstream.api.importer import as_data
from rankstream.api.incumbents import incumbent_of
from rankstream.api.notebook_progress import shown
from rankstream.api.results import Result, Rows
from rankstream.features.errors import BadArgument
from rankstream.models.packages.package import Package
from rankstream.offline.backtest import backtester, page
from rankstream.offline.backtest.comparison import Gate
from rankstream.offline.backtest.fingerprint import code_with_surroundings
from rankstream.offline.backtest.measurement import MetricSettings
from rankstream.offline.backtest.window_runner import default_cache
from rankstream.offline.backtest.windows import Schedule
from rankstream.offline.materialize.runners import open_runner
from rankstream.offline.objectives import Objective, parse_guards
from rankstream.options.fields import takes
from rankstream.options.groups import Gating, Windows
from rankstream.options.judging import BacktestOptions
from rankstream.options.values import duration_ms, listed, time_ms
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


@takes(BacktestOptions)
def backtest(options: BacktestOptions) -> BacktestResult:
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
    asked = _asked(options)
    with shown(options.progress) as progress, as_data(options.data, progress) as folder:
        if options.sagemaker:
            from rankstream.offline.sagemaker.submission import Account, backtest_remotely

            return BacktestResult(backtest_remotely(asked, folder, Account.from_environment(), progress))
        with open_runner(options.processes, options.cluster) as runner:
            return BacktestResult(backtester.backtest(asked, folder, runner, cache_folder(options), progress))


def _asked(options: BacktestOptions) -> backtester.Backtest:
    given, overrides = options.algorithms, dict(options.hyperparameters or {})
    references = [given] if isinstance(given, str | os.PathLike | Algorithm) else given
    contenders = backtester.contenders_of(references, overrides, options.tries or {})
    codes = [contender.code for contender in contenders if contender.code]
    schedule = schedule_of(options)
    if options.against is not None:
        own_codes = [code_with_surroundings(options.against_code)] if options.against_code else codes
        against = options.against if isinstance(options.against, Package) else Path(options.against)
        incumbent, trained_until = incumbent_of(against, own_codes, options.features, options.trained_until)
        contenders.insert(0, replace(incumbent, overrides=overrides) if incumbent.model else incumbent)
        schedule = replace(schedule, trained_until=trained_until)
    elif (options.against_code, options.features, options.trained_until) != (None, None, None):
        raise BadArgument("against", "it is missing, and other arguments describe it")
    settings = MetricSettings(codes[0], options.k, options.user, listed(options.segments), options.diverse_by)
    return gated(backtester.Backtest(contenders, settings, schedule, options.metric), options)


def gated(asked: backtester.Backtest, options: Gating) -> backtester.Backtest:
    """A backtest with the objective, the guards and the limits that these options ask for."""
    if asked.metric and options.objective:
        raise BadArgument("objective", "it chooses the metric that decides, so give one of the two")
    decisive = [Objective.parse(options.objective)] if options.objective else []
    drops, k = parse_guards(options.guards), asked.metric_settings.k
    drops_by_metric = {guard.metric(k): drop for guard, drop in drops.items()}
    return replace(
        asked,
        metric_settings=replace(asked.metric_settings, objectives=tuple(dict.fromkeys([*decisive, *drops]))),
        metric=decisive[0].metric(k) if decisive else asked.metric,
        gate=Gate(options.allow_drop, options.allow_slowdown, options.allow_leaks, drops_by_metric),
    )


def cache_folder(options: Windows) -> Path | None:
    """The folder for finished windows: the given one, none for `none`, or by default one in the user's cache."""
    if options.cache is None:
        return default_cache()
    return None if os.fspath(options.cache).lower() == "none" else Path(options.cache)


def schedule_of(options: Windows) -> Schedule:
    """The layout of the windows that these options ask for."""
    return Schedule(
        windows=options.windows,
        test_ms=duration_ms(options.test, "test"),
        lag_ms=duration_ms(options.lag, "lag"),
        train_ms=duration_ms(options.train, "train"),
        test_from=time_ms(options.test_from, "test_from"),
        until=time_ms(options.until, "until"),
    )
