"""The retraining, which decides whether the latest data gives a package that may replace the one that serves."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from rankstream.features.errors import RankstreamError
from rankstream.models.packages.lineage import have_same_models, newer_members, origin_of
from rankstream.models.packages.package import Package
from rankstream.offline.backtest.backtester import Backtest, Report, backtest
from rankstream.offline.backtest.contenders import Contender
from rankstream.offline.backtest.windows import Schedule
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Log, Span
from rankstream.offline.progress import Progress, no_progress
from rankstream.offline.training.packer import Changes, repack
from rankstream.offline.training.trainer import Training, log_warning, train
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.clock import unix_ms

_MOST_TESTED = 0.2


class Retraining(NamedTuple):
    """The result of a retraining. With no report nothing was new, and with no package the gate failed."""

    report: Report | None
    package: Package | None


def retrain(
    training: Training,
    judging: Backtest,
    data: Path,
    serving: Package | None,
    output: Path,
    processes: int | None = None,
    progress: Progress = no_progress,
) -> Retraining:
    """Train on the latest data, and test the result against the package that serves, by the settings of `judging`.

    The test is the later half of what `serving` has not seen, and at most a fifth of the log.
    The candidate trains on all before it. If it passes, the package is trained on everything.
    """
    schedule = _schedule(Log(data).of(training.code.load().name), serving, judging.schedule, training.until)
    if schedule is None:
        return Retraining(None, None)
    overrides = hyperparameters_of(training, serving)
    contenders = [Contender("retrained", training.code, overrides)]
    if serving:
        contenders.insert(0, Contender("serving", training.code, package=_content(serving)))
    report = backtest(replace(judging, contenders=contenders, schedule=schedule), data, progress=progress)
    if not report.passed:
        return Retraining(report, None)
    since = schedule.until - schedule.train_ms if schedule.until and schedule.train_ms else None
    on_everything = replace(training, hyperparameters=overrides, since=since, until=schedule.until)
    return Retraining(report, train(on_everything, data, output, processes, progress=progress))


def hyperparameters_of(training: Training, serving: Package | None) -> dict[str, Any]:
    """Those that a package is retrained with. Its own stay, with the rules and the exploration that were set on it."""
    return (Hyperparameters.of(serving.manifest).as_changes() if serving else {}) | training.hyperparameters


def _schedule(log: Log, serving: Package | None, asked: Schedule, until: int | None) -> Schedule | None:
    """The schedule of the test, unless too little is new."""
    if not log.timed:
        raise DataError(f"retraining needs examples with a timestamp, and {log.path} has none")
    clocks = np.sort(np.fromiter((entry.clock for entry in log.entries(Span(None, until or unix_ms()))), np.int64))
    training = serving.manifest.training if serving else None
    seen_until = (training and training.last_timestamp) or -1
    unseen_count = int((clocks > seen_until).sum())
    tested_count = min(unseen_count // 2, int(len(clocks) * _MOST_TESTED))
    return replace(asked, test_from=int(clocks[-tested_count]), until=int(clocks[-1]) + 1) if tested_count else None


def _content(package: Package) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "package.zip")
        package.save(path)
        return path.read_bytes()


def successor(
    algorithm: Algorithm, retrained: Package, tested: Package | None, published: Package | None, output: Path
) -> Package:
    """The retrained models, with whatever is newer in the package that is published now: tables, blobs and rules.

    `tested` is the package that they were tested against. Raises if its models have been replaced meanwhile.
    """
    changes, taken = {}, {}
    if published and not (tested and have_same_models(tested.manifest, published.manifest)):
        raise RankstreamError(f"package {published.id} was published meanwhile with other models, so this one is not")
    if published and tested:
        before, now = (Hyperparameters.of(package.manifest).as_changes() for package in (tested, published))
        changes = {key: value for key, value in now.items() if value != before.get(key)}
        taken = dict.fromkeys(newer_members(published.manifest, retrained.manifest), published)
        old, new = published.manifest.members, retrained.manifest.members
        for member in retrained.manifest.origins.keys() & old.keys() - taken.keys():
            if origin_of(published.manifest, member).trained_with and old[member] != new[member]:
                log_warning(f"the data directory has a newer file for {member}, which replaces the refreshed one")
    return repack(algorithm, retrained, output, Changes(hyperparameters=changes, taken=taken, is_retrained=True))
