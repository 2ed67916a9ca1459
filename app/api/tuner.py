"""The function `tune`, which searches hyperparameters, or tries features off."""

from collections.abc import Mapping
from contextlib import nullcontext

from rankstream.api.backtester import cache_folder, schedule_of
from rankstream.api.importer import as_data
from rankstream.api.notebook_progress import shown
from rankstream.api.results import Result, Rows
from rankstream.features.errors import BadArgument
from rankstream.offline.backtest.backtester import contenders_of, open_window_runner
from rankstream.offline.backtest.measurement import MetricSettings
from rankstream.offline.backtest.tuner import Tuner, Tuning
from rankstream.offline.materialize.runners import Runner, open_runner
from rankstream.options.fields import takes
from rankstream.options.judging import TuneOptions
from rankstream.options.values import listed


class TuningResult(Result):
    """The result of `tune`. `report` has every figure, as `rankstream tune --json` prints them."""

    def __init__(self, report: Tuning) -> None:
        self.report = report
        self.best = report.trials[0].settings
        """The hyperparameters of the best trial."""

    def tables(self) -> Mapping[str, Rows]:
        """The table `trials`, best first."""
        rows = [
            {"trial": trial.name, **trial.settings, self.report.metric: trial.value}
            | {"verdict": trial.difference and trial.difference.verdict}
            for trial in self.report.trials
        ]
        return {"trials": rows}

    def __repr__(self) -> str:
        report = self.report
        return (
            f"{report.metric} is {report.current:.4f} as it stands, and {report.trials[0].value:.4f} with {self.best}."
        )


@takes(TuneOptions)
def tune(options: TuneOptions) -> TuningResult:
    """Search hyperparameters, or try features off, on a backtest's windows. The last one is kept for the verdict.

    The arguments mean what the options of `rankstream tune` mean.

    >>> list(tune("algorithm.py", "data", space="model.depth=1..2", trials=2, processes=1, cache="none").best)
    ['model.depth']
    """
    space, without = listed(options.space), listed(options.without)
    is_ablation = options.ablate or bool(without)
    if space and is_ablation:
        raise BadArgument("space", "search a space or take features away, not both at once")
    (contender,) = contenders_of([options.algorithm], options.hyperparameters or {}, {})
    assert contender.code
    settings, schedule = MetricSettings(contender.code, options.k, options.user), schedule_of(options)
    is_portable = contender.code.is_portable
    with (
        shown(options.progress) as progress,
        as_data(options.data, progress) as data,
        open_runner(options.processes, options.cluster) if is_portable else nullcontext(Runner()) as runner,
        open_window_runner(data, settings, runner, cache_folder(options) if is_portable else None, progress) as windows,
    ):
        tuner = Tuner(windows, contender, schedule, options.metric)
        return TuningResult(tuner.ablate(without) if is_ablation else tuner.search(space, options.trials, options.seed))
