"""The function `evaluate`, which estimates what a candidate would have earned on a log that explored."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from rankstream.api.importer import as_data
from rankstream.api.incumbents import read_model, training_end
from rankstream.api.notebook_progress import shown
from rankstream.api.results import Result, Rows
from rankstream.features.errors import BadArgument, RankstreamError
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import Log, Span
from rankstream.offline.data.remote import local_copy
from rankstream.offline.learning.estimators import Evaluation
from rankstream.offline.learning.evaluation import evaluate_candidate
from rankstream.offline.plots import data_url, intervals
from rankstream.options.fields import takes
from rankstream.options.judging import EvaluateOptions
from rankstream.options.values import time_ms
from rankstream.ranking.algorithms.loader import load_algorithm


class EvaluationResult(Result):
    """The result of `evaluate`. `report` has every figure, as `rankstream evaluate --json` prints them."""

    def __init__(self, report: Evaluation) -> None:
        self.report = report
        self.estimates = {
            "logged": report.logged,
            "candidate, IPS": report.ips,
            "candidate, SNIPS": report.snips,
            "candidate, doubly robust": report.doubly_robust,
            "SNIPS less logged": report.difference,
        }

    def tables(self) -> Mapping[str, Rows]:
        """The table `estimates`."""
        rows = [{"estimate": n, "value": e.value, "low": e.low, "high": e.high} for n, e in self.estimates.items()]
        return {"estimates": rows}

    def plots(self) -> Mapping[str, str]:
        """The estimates, with their intervals."""
        rows = [
            (name, e.low, e.value, e.high, "C0")
            for name, e in self.estimates.items()
            if e is not self.report.difference
        ]
        return {"The estimates in the table below": data_url(intervals(rows, "reward for a request"))}

    def __repr__(self) -> str:
        report = self.report
        summary = f"In the top {report.top}, the candidate would earn {report.difference:+.5f} more for a request."
        return summary + (f"\nWarning: {report.refusal}" if report.refusal else "")


@takes(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> EvaluationResult:
    """Estimate what a package or a model's file would have earned, from a log that records its probabilities.

    Only examples after the candidate's training count. It raises `RankstreamError` where the log overlaps the
    candidate too little to tell, unless it is forced.

    >>> evaluate("algorithm.py", "explored", "shop.zip", trained_until=0).report.difference.low > 0
    True
    """
    if options.parameters and options.model:
        raise BadArgument("model", "give a package or a model, and not both")
    if options.features is not None and not options.model:
        raise BadArgument("features", "it describes a model's file, and none is given")
    algorithm, given = load_algorithm(options.algorithm), options.parameters
    package = given if isinstance(given, Package | None) else Package(Path(given))
    with (
        shown(options.progress) as progress,
        as_data(options.data, progress) as folder,
        local_copy(folder) as path,
        tempfile.TemporaryDirectory() as scratch,
    ):
        log = Log(path).of(algorithm.name)
        span, changes = _unseen_span(options, package, log), dict(options.hyperparameters or {})
        if options.model:
            outside, before = read_model(Path(options.model), options.features), Span(None, span.since, span.since)
            package = outside.package(algorithm, log, before, Path(scratch, "package.zip"), changes)
            changes = {key: value for key, value in changes.items() if key not in algorithm.graph.hyperparameters}
        found = evaluate_candidate(
            algorithm, package, log, span, changes=changes, top=options.top, user=options.user, progress=progress
        )
    if found.refusal and not options.force:
        raise RankstreamError(found.refusal)
    return EvaluationResult(found)


def _unseen_span(options: EvaluateOptions, package: Package | None, log: Log) -> Span:
    """The examples that are asked for, without those that the candidate may have learnt from."""
    span = Span(time_ms(options.since, "since"), time_ms(options.until, "until"))
    log.require_times(since=options.since, until=options.until)
    if options.model or options.trained_until is not None or (package and _may_have_seen(package, log)):
        end = training_end(Path(options.model or "the package"), package, options.trained_until)
        log.check_clock(end, "trained_until")
        return span._replace(since=max(end, span.since or 0))
    return span


def _may_have_seen(package: Package, log: Log) -> bool:
    """A package that learnt from a log with times has not seen one without, nor the other way round."""
    training, is_fitted = package.manifest.training, any(m.kind != "function" for m in package.manifest.models.values())
    return is_fitted and (training is None or log.timed == bool(training.last_timestamp))
