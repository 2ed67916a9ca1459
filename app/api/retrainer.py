"""The function `retrain`, which trains on the latest data and publishes a package that passes the gate."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from rankstream.api.backtester import gated
from rankstream.api.importer import as_data
from rankstream.api.notebook_progress import shown
from rankstream.features.errors import RankstreamError
from rankstream.models.packages.package import Package
from rankstream.offline.backtest.backtester import Backtest, Report
from rankstream.offline.backtest.measurement import MetricSettings
from rankstream.offline.backtest.windows import Schedule
from rankstream.offline.data.log import Log, Span
from rankstream.offline.data.remote import local_copy
from rankstream.offline.learning import retrainer
from rankstream.offline.progress import Progress
from rankstream.offline.training.trainer import Training
from rankstream.options.fields import takes
from rankstream.options.training import RetrainOptions
from rankstream.options.values import duration_ms
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.loader import Code, kept_apart
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.messages.states import CONTROL, DesiredState, Variant, leading
from rankstream.stream.deployment.publisher import Change, Publisher
from rankstream.stream.settings import Settings


@dataclass(frozen=True)
class RetrainResult:
    """The result of `retrain`. With no `report`, nothing was new."""

    report: Report | None = None
    """The backtest against the package that served."""
    change: Change | None = None
    """What the workers serve now, if a package was published."""
    variant_reports: Mapping[str, Report] = field(default_factory=dict)
    """The same backtest for each variant of a running experiment, as far as the first that failed."""

    @property
    def published(self) -> str | None:
        """The id of the package that was published, if one was."""
        return self.change.state.parameters if self.change else None


class _Arm(NamedTuple):
    """The control or a variant, with the package that it has now."""

    training: Training
    serving: Package | None


@takes(RetrainOptions)
def retrain(options: RetrainOptions) -> RetrainResult:
    """Train on the latest data, and publish if a backtest against the serving package passes the gate.

    During an experiment, it retrains every arm on the same data, and publishes all or none.
    `settings` has the cluster's options by name, such as `brokers` and `redis`. By default they are the variables'. The
    other arguments mean what the options of `rankstream retrain` mean.

    >>> result = retrain("algorithm.py", "timed", processes=1, allow_slowdown=100)
    >>> result.report.passed, len(result.published)
    (True, 16)
    """
    given = options.settings
    settings = given if isinstance(given, Settings) else Settings.resolve(**(given or {}))
    with shown(options.progress) as progress, as_data(options.data, progress) as place, local_copy(place) as data:
        return _retrain(options, Publisher(settings, options.timeout), data, progress)


def _retrain(options: RetrainOptions, publisher: Publisher, data: Path, progress: Progress) -> RetrainResult:
    given = options.algorithm
    references = [given] if isinstance(given, str | os.PathLike | Algorithm) else given
    codes = kept_apart(list(map(Code.of, references)))
    state = _state_of(codes, publisher)
    publisher.check_served(state.algorithm, state.version)
    variants = () if options.during_experiment else state.variants
    training = Training(
        codes[0],
        dict(options.hyperparameters or {}),
        until=_end_of(Log(data)),
        allow_leaks=options.allow_leaks,
        allow_unmatched=options.allow_unmatched,
    )
    served: dict[str, DesiredState | Variant] = {CONTROL: state} | {variant.name: variant for variant in variants}
    arms = {name: _arm(name, entry, codes, training, publisher) for name, entry in served.items()}
    _refuse_identical(arms)

    schedule = Schedule(train_ms=duration_ms(options.train, "train"))
    reports, packages = dict[str, Report](), dict[str, Package]()
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, arm) in enumerate(arms.items()):
            judging = gated(Backtest([], MetricSettings(arm.training.code, user=options.user), schedule), options)
            output = Path(folder, f"{number}.zip")
            report, package = retrainer.retrain(
                arm.training, judging, data, arm.serving, output, options.processes, progress
            )
            if report is None:
                return RetrainResult()
            reports[name] = report
            if package is None:
                return RetrainResult(reports.pop(CONTROL), variant_reports=reports)
            packages[name] = package

        def successor(now: DesiredState) -> Package:
            has_same_arms = _package_ids(now.variants) == _package_ids(variants)
            if not (has_same_arms or options.during_experiment):
                raise RankstreamError(f"the experiment on {state.algorithm} has changed meanwhile; run this again")
            (training, tested), published = arms[CONTROL], publisher.package_of(now)
            output = Path(folder, "successor.zip")
            return retrainer.successor(training.code.load(), packages[CONTROL], tested, published, output)

        of_variants = {variant.name: packages[variant.name] for variant in variants}
        change = publisher.publish_over(state.algorithm, state.version, successor, of_variants)
        return RetrainResult(reports.pop(CONTROL), change, reports)


def _state_of(codes: Sequence[Code], publisher: Publisher) -> DesiredState:
    """The state of the first algorithm, in the one of the given versions that serves."""
    algorithms = [code.load() for code in codes]
    versions = (algorithm.version for algorithm in algorithms if algorithm.name == algorithms[0].name)
    return leading([publisher.state(algorithms[0].name, version) for version in versions])


def _end_of(log: Log) -> int | None:
    """The moment after a log's last example, so that all arms learn from the same data while `collect` goes on."""
    clocks = (entry.clock + 1 for entry in log.entries(Span(None, unix_ms())))
    return max(clocks, default=None) if log.timed else None


def _arm(
    name: str, served: DesiredState | Variant, codes: Sequence[Code], training: Training, publisher: Publisher
) -> _Arm:
    for code in codes:
        algorithm = code.load()
        if (algorithm.name, algorithm.version) == (served.algorithm, served.version):
            serving = publisher.stores.package(served.parameters) if served.parameters else None
            return _Arm(replace(training, code=code), serving)
    raise RankstreamError(
        f"an experiment is running, whose variant {name!r} is {served.algorithm} version {served.version}; give that "
        "code too, so that every arm is retrained, or add `during_experiment=True` for the control alone"
    )


def _refuse_identical(arms: Mapping[str, _Arm]) -> None:
    recipes = {
        name: (arm.training.code, retrainer.hyperparameters_of(arm.training, arm.serving)) for name, arm in arms.items()
    }
    for first, second in combinations(recipes, 2):
        if recipes[first] == recipes[second]:
            raise RankstreamError(
                f"{first} and {second} have the same code and hyperparameters, so retraining would make them "
                "identical; stop the experiment, or add `during_experiment=True` for the control alone"
            )


def _package_ids(variants: Sequence[Variant]) -> dict[str, str]:
    return {variant.name: variant.parameters for variant in variants}
