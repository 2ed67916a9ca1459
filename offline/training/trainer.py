"""The training of a package from a log's examples."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from rankstream.features.errors import RankstreamError
from rankstream.models.packages.manifest import TrainingInfo
from rankstream.models.packages.package import Package
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import ExampleReader, Logged, Span
from rankstream.offline.data.remote import Location
from rankstream.offline.materialize.materializer import Materializer, Source, open_materializer
from rankstream.offline.progress import Progress, no_progress
from rankstream.offline.training.diagnosis import Finding, Leak, UnmatchedTable
from rankstream.offline.training.distributions import measure
from rankstream.offline.training.fitter import Fitter
from rankstream.offline.training.golden_requests import from_logged
from rankstream.offline.training.live_checks import check_unknown_action
from rankstream.ranking.algorithms.blend import blend_of
from rankstream.ranking.goldens.records import Golden
from rankstream.ranking.pipeline.context import Context

GOLDEN_CANDIDATES = 200


def log_warning(text: str) -> None:
    """Log a warning for the user."""
    logging.getLogger(__name__).warning("warning: %s", text)


def train(
    algorithm: Source,
    data: Location,
    output: str | os.PathLike[str],
    *,
    since: int | None = None,
    until: int | None = None,
    hyperparameters: Mapping[str, Any] | None = None,
    label: str | None = None,
    processes: int | None = None,
    cluster: str | None = None,
    allow_leaks: bool = False,
    allow_unmatched: bool = False,
    progress: Progress = no_progress,
) -> Package:
    """Train on the data directory's examples from `since` and before `until`, and write a package."""

    def report(finding: Finding) -> None:
        if isinstance(finding, Leak) and not allow_leaks:
            raise DataError(f"{finding}; remove it, or add --allow-leaks if it is known before each request")
        if isinstance(finding, UnmatchedTable) and not allow_unmatched:
            raise DataError(f"{finding}; check its key column, or add --allow-unmatched")
        log_warning(str(finding))

    with open_materializer(
        algorithm, data, Span(since, until), hyperparameters, processes, cluster, progress
    ) as materializer:
        return fit_package(materializer, Path(output), label=label, threads=processes or -1, report=report)


def fit_package(
    materializer: Materializer,
    output: Path,
    *,
    label: str | None = None,
    threads: int = -1,
    warn: Callable[[str], None] = log_warning,
    report: Callable[[Finding], None] | None = None,
    will_serve: bool = True,
) -> Package:
    """Fit the materializer's models, and write their package. Only one that `will_serve` records distributions."""
    models = materializer.algorithm.models(materializer.hyperparameters)
    if len(models) > 1 and not any(model.model.classes for model in models.values()):
        blend_of(materializer.hyperparameters, models, materializer.algorithm)
    fitter = Fitter(materializer, threads, warn, report)
    fitter.fit_all()
    if materializer.log.lost_examples:
        warn(
            f"{materializer.log.lost_examples:,} examples are left out: Kafka compacted the live rows that they read "
            "before `collect` ran, so the history has a gap"
        )
    if not materializer.builder.models:
        raise RankstreamError(f"{materializer.algorithm} has no model to train; `pack --model` adds a trained one")
    return write_package(materializer, output, fitter.sample, label, fitter.training, fitter.metrics, will_serve)


def write_package(
    materializer: Materializer,
    output: Path,
    sample: Sequence[Logged],
    label: str | None,
    training: TrainingInfo | None,
    metrics: dict[str, Any],
    will_serve: bool = True,
    check: Callable[[Context], None] = lambda context: None,
) -> Package:
    """Write the staged package, if it passes `check`. Its goldens are from `sample`, or the log's first examples."""
    materializer.prepare()
    read = ExampleReader(materializer.algorithm.graph)
    sample = sample or list(map(read, islice(materializer.log.entries(materializer.span), GOLDEN_CANDIDATES)))

    def make_goldens(context: Context) -> list[Golden]:
        goldens = from_logged(context, sample, materializer.builder.live_samples)
        context = materializer.with_live_data(context)
        if will_serve:
            check_unknown_action(context, sample)
        check(context)
        return goldens

    return materializer.builder.write(
        output,
        materializer.algorithm,
        make_goldens,
        hyperparameters=materializer.hyperparameters,
        label=label,
        training=training,
        metrics=metrics,
        distributions=lambda context: measure(materializer, context) if will_serve else None,
    )
