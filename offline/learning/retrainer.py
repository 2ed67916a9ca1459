"""The retraining, which decides whether the latest data gives a package that may replace the one that serves."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rankstream.features.errors import RankstreamError
from rankstream.models.packages.lineage import have_same_models, newer_members, origin_of
from rankstream.models.packages.package import Package
from rankstream.offline.backtest.backtester import Backtest, Report, backtest
from rankstream.offline.backtest.comparison import Gate
from rankstream.offline.backtest.contenders import Contender
from rankstream.offline.backtest.measurement import MetricSettings
from rankstream.offline.backtest.windows import Schedule
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Log, Span
from rankstream.offline.materialize.runners import Runner
from rankstream.offline.progress import Progress, no_progress
from rankstream.offline.training.packer import pack
from rankstream.offline.training.trainer import log_warning, train
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.algorithms.loader import Code
from rankstream.ranking.clock import unix_ms

_MOST_TESTED = 0.2


class Retraining(NamedTuple):
    """The result of a retraining. With no report nothing was new, and with no package the gate failed."""

    report: Report | None
    package: Package | None


def retrain(
    code: Code,
    data: Path,
    serving: Package | None,
    output: Path,
    *,
    changes: Mapping[str, Any] | None = None,
    train_ms: int | None = None,
    gate: Gate = Gate(),  # noqa: B008
    user: str | None = None,
    processes: int | None = None,
    allow_unmatched: bool = False,
    progress: Progress = no_progress,
) -> Retraining:
    """Train on the latest data, and test the result against the package that serves.

    The test is the later half of what `serving` has not seen, and at most a fifth of the log.

    The candidate trains on all before it. If it passes, the package is trained on everything.
    """
    log = Log(data).of(code.load().name)
    if not log.timed:
        raise DataError(f"retraining needs examples with a timestamp, and {data} has none")
    clocks = np.sort(np.fromiter((entry.clock for entry in log.entries(Span(None, unix_ms()))), np.int64))
    training = serving and serving.manifest.training
    unseen = int((clocks > ((training and training.last_timestamp) or -1)).sum())
    if not (tested := min(unseen // 2, int(len(clocks) * _MOST_TESTED))):
        return Retraining(None, None)
    # Hyperparameters belong to the version, so rules and exploration that were set on the package stay.
    overrides = (Hyperparameters.of(serving.manifest).as_changes() if serving else {}) | dict(changes or {})
    contenders = [Contender("retrained", code, overrides)]
    if serving:
        with tempfile.TemporaryDirectory() as folder:
            serving.save(copy := Path(folder, "serving.zip"))
            contenders.insert(0, Contender("serving", code, package=copy.read_bytes()))
    until = int(clocks[-1]) + 1
    schedule = Schedule(train_ms=train_ms, test_from=int(clocks[-tested]), until=until)
    report = backtest(
        Backtest(contenders, MetricSettings(code, user=user), schedule, None, gate), data, Runner(), None, progress
    )
    if not report.passed:
        return Retraining(report, None)
    since = until - train_ms if train_ms else None
    package = train(
        code,
        data,
        output,
        since=since,
        until=until,
        hyperparameters=overrides,
        processes=processes,
        allow_leaks=gate.allows_leaks,
        allow_unmatched=allow_unmatched,
        progress=progress,
    )
    return Retraining(report, package)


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
    return pack(
        algorithm, retrained, output, tables={}, blobs={}, models={}, changes=changes, taken=taken, retrained=True
    )
