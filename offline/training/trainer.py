"""The training of a package from a log's examples."""

import logging
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.models.packages.manifest import TrainingInfo
from rankstream.models.packages.package import Package
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Span
from rankstream.offline.data.logged import ExampleReader, Logged
from rankstream.offline.data.remote import Location
from rankstream.offline.materialize.chunks import with_found_actions
from rankstream.offline.materialize.materializer import Materializer, open_materializer
from rankstream.offline.progress import Progress, no_progress
from rankstream.offline.training.diagnosis import Finding, Leak, UnmatchedTable
from rankstream.offline.training.distributions import measure
from rankstream.offline.training.fitter import Fitter
from rankstream.offline.training.golden_requests import from_logged
from rankstream.offline.training.live_checks import check_unknown_action
from rankstream.ranking.algorithms.blend import blend_of
from rankstream.ranking.algorithms.loader import Code
from rankstream.ranking.goldens.records import Golden
from rankstream.ranking.pipeline.binding import BoundProgram

GOLDEN_CANDIDATES = 200


def log_warning(text: str) -> None:
    """Log a warning for the user."""
    logging.getLogger(__name__).warning("warning: %s", text)


class Training(msgspec.Struct, frozen=True):
    """What a training is asked to do. Another machine can be sent it."""

    code: Code
    hyperparameters: dict[str, Any] = {}
    since: int | None = None
    until: int | None = None
    label: str | None = None
    allow_leaks: bool = False
    allow_unmatched: bool = False

    def report(self, finding: Finding) -> None:
        """Refuse a fault that training has found, or warn of it."""
        if isinstance(finding, Leak) and not self.allow_leaks:
            raise DataError(f"{finding}; remove it, or add `allow_leaks=True` if it is known before each request")
        if isinstance(finding, UnmatchedTable) and not self.allow_unmatched:
            raise DataError(f"{finding}; check its key column, or add `allow_unmatched=True`")
        log_warning(str(finding))


def train(
    asked: Training,
    data: Location,
    output: Path,
    processes: int | None = None,
    cluster: str | None = None,
    progress: Progress = no_progress,
) -> Package:
    """Train on a data directory, and write a package."""
    span = Span(asked.since, asked.until)
    with open_materializer(asked.code, data, span, asked.hyperparameters, processes, cluster, progress) as materializer:
        return fit_package(materializer, output, label=asked.label, threads=processes or -1, report=asked.report)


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
    check: Callable[[BoundProgram], None] = lambda bound: None,
) -> Package:
    """Write the staged package, if it passes `check`. Its goldens are from `sample`, or the log's first examples."""
    materializer.prepare()
    read = ExampleReader(materializer.algorithm.graph)
    sample = sample or list(map(read, islice(materializer.log.entries(materializer.span), GOLDEN_CANDIDATES)))

    def make_goldens(bound: BoundProgram) -> list[Golden]:
        dated = materializer.with_live_data(bound)
        examples = with_found_actions(dated, sample)
        goldens = from_logged(bound, examples, materializer.builder.live_samples)
        if will_serve:
            check_unknown_action(dated, examples)
        check(dated)
        return goldens

    return materializer.builder.write(
        output,
        materializer.algorithm,
        make_goldens,
        hyperparameters=materializer.hyperparameters,
        label=label,
        training=training,
        metrics=metrics,
        distributions=lambda bound: measure(materializer, bound) if will_serve else None,
    )
