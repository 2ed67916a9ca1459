"""The function `retrain`, which trains on the latest data and publishes a package that passes the gate."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from rankstream.api.backtester import gated
from rankstream.api.importer import as_data
from rankstream.api.notebook_progress import shown
from rankstream.models.packages.package import Package
from rankstream.offline.backtest.backtester import Backtest, Report
from rankstream.offline.backtest.measurement import MetricSettings
from rankstream.offline.backtest.windows import Schedule
from rankstream.offline.data.remote import local_copy
from rankstream.offline.learning import retrainer
from rankstream.offline.progress import Progress
from rankstream.offline.training.trainer import Training
from rankstream.options.fields import takes
from rankstream.options.training import RetrainOptions
from rankstream.options.values import duration_ms
from rankstream.ranking.algorithms.loader import Code
from rankstream.ranking.messages.states import DesiredState
from rankstream.stream.deployment.publisher import Change, Publisher
from rankstream.stream.settings import Settings


@dataclass(frozen=True)
class RetrainResult:
    """The result of `retrain`. With no `report`, nothing was new or an `experiment` is running."""

    report: Report | None = None
    """The backtest against the package that served."""
    change: Change | None = None
    """What the workers serve now, if a package was published."""
    experiment: str | None = None

    @property
    def published(self) -> str | None:
        """The id of the package that was published, if one was."""
        return self.change.state.parameters if self.change else None


class _ExperimentRuns(Exception):
    """An experiment is running, whose control must stay."""


@takes(RetrainOptions)
def retrain(options: RetrainOptions) -> RetrainResult:
    """Train on the latest data, and publish if a backtest against the serving package passes the gate.

    `settings` has the cluster's options by name, such as `brokers` and `redis`. By default they are the variables'. The
    other arguments mean what the options of `rankstream retrain` mean.

    >>> result = retrain("algorithm.py", "timed", processes=1, allow_slowdown=100)
    >>> result.report.passed, len(result.published)
    (True, 16)
    """
    given = options.settings
    settings = given if isinstance(given, Settings) else Settings.resolve(**(given or {}))
    try:
        with shown(options.progress) as progress, as_data(options.data, progress) as place, local_copy(place) as data:
            return _retrain(options, Publisher(settings, options.timeout), data, progress)
    except _ExperimentRuns as running:
        return RetrainResult(experiment=str(running))


def _retrain(options: RetrainOptions, publisher: Publisher, data: Path, progress: Progress) -> RetrainResult:
    code = Code.of(options.algorithm)
    algorithm = code.load()
    training = Training(
        code,
        dict(options.hyperparameters or {}),
        allow_leaks=options.allow_leaks,
        allow_unmatched=options.allow_unmatched,
    )
    schedule = Schedule(train_ms=duration_ms(options.train, "train"))
    judging = gated(Backtest([], MetricSettings(code, user=options.user), schedule), options)

    def published_in(state: DesiredState) -> Package | None:
        if state.running and not options.during_experiment:
            raise _ExperimentRuns(state.experiment)
        return publisher.package_of(state)

    serving = published_in(publisher.state(algorithm.name, algorithm.version))
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "package.zip")
        report, package = retrainer.retrain(training, judging, data, serving, output, options.processes, progress)
        if package is None:
            return RetrainResult(report)

        def successor(state: DesiredState) -> Package:
            return retrainer.successor(algorithm, package, serving, published_in(state), Path(folder, "successor.zip"))

        return RetrainResult(report, publisher.publish_over(algorithm.name, algorithm.version, successor))
