"""Examples in, package out."""

import logging
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rankstream.features.datatypes import Array
from rankstream.features.encoder import Encoder
from rankstream.models import catboost, goldens
from rankstream.models.catboost import CatBoostScorer, Labelled
from rankstream.models.manifest import TrainingInfo
from rankstream.models.package import Package
from rankstream.offline.dataset import Dataset, build_dataset
from rankstream.offline.diagnosis import diagnose, missing_shares
from rankstream.offline.files import DataError
from rankstream.offline.log import Log, Span
from rankstream.offline.metrics import ndcg
from rankstream.offline.passes import Passes, Source
from rankstream.offline.progress import Progress, no_progress
from rankstream.offline.remote import Location, local_copy
from rankstream.offline.runners import open_runner

_LEAST_HELD_OUT = 10
"""With fewer examples than this to judge by, early stopping would follow noise."""


def log_warning(text: str) -> None:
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
    progress: Progress = no_progress,
) -> Package:
    """Train on the data directory's examples from `since` and before `until`, and write a package."""
    with local_copy(data) as path, tempfile.TemporaryDirectory() as folder, open_runner(processes, cluster) as runner:
        log = Log(path)
        log.require_times(since=since, until=until)
        passes = Passes(
            algorithm,
            log,
            Path(folder),
            span=Span(since, until),
            overrides=hyperparameters,
            runner=runner,
            progress=progress,
        )
        return fit_package(passes, Path(output), label=label, threads=processes or -1)


def fit_package(
    passes: Passes,
    output: Path,
    *,
    label: str | None = None,
    threads: int = -1,
    warn: Callable[[str], None] = log_warning,
) -> Package:
    settings, encoder = passes.hyperparameters, Encoder(passes.features)
    catboost.check_parameters(settings.model)
    dataset = build_dataset(passes, warn)
    for text in diagnose(dataset, encoder):
        warn(text)
    metrics: dict[str, Any] = {"missing": missing_shares(dataset.inputs, encoder)}
    timed, clocks, sample = passes.log.timed, dataset.clocks, dataset.sample
    window = (int(clocks.min()), int(clocks.max()), passes.span.until) if timed else (None, None, None)
    info = TrainingInfo(len(clocks), len(dataset.labels), *window)
    training, validation = _split(dataset, settings.validation)
    del dataset
    _check_learnable(training, encoder, settings.model)
    model = catboost.fit(
        encoder,
        training,
        validation,
        settings.model,
        threads=threads if settings.parallel else 1,
        progress=lambda done, total: passes.progress("fitting trees", done, total),
    )
    passes.staging.add_model(model, passes.features)
    if validation and not passes.plan.reads_position:  # Knowing the positions would flatter it.
        _, score = CatBoostScorer(model).scoring(passes.features)
        scores = score(validation.inputs)
        quality = ndcg(validation.labels, scores, validation.groups)
        metrics["validation"] = {
            "ndcg@10": quality.value,
            "ndcg@10_input_order": ndcg(validation.labels, np.zeros(len(scores)), validation.groups).value,
            "examples": quality.counted,
            "examples_without_reward": quality.left_out,
        }
    return passes.staging.write(
        output,
        passes.algorithm,
        lambda scoring: [goldens.inputs_of(scoring, logged.example) for logged in sample],
        hyperparameters=settings,
        label=label,
        training=info,
        metrics=metrics,
    )


def _split(dataset: Dataset, share: float) -> tuple[Labelled, Labelled | None]:
    """Hold out the latest examples, unless either side would have nothing to tell apart."""
    count = int(len(dataset.clocks) * share)
    if count >= _LEAST_HELD_OUT:
        latest = np.isin(dataset.groups, dataset.clocks.argsort(kind="stable")[-count:])
        if all(len(np.unique(dataset.labels[side])) > 1 for side in (latest, ~latest)):
            return _rows(dataset, ~latest), _rows(dataset, latest)
    return Labelled(dataset.inputs, dataset.labels, dataset.groups), None


def _rows(dataset: Dataset, chosen: Array) -> Labelled:
    rows = chosen.nonzero()[0]
    return Labelled(dataset.inputs.take(rows), dataset.labels[rows], dataset.groups[rows])


def _check_learnable(rows: Labelled, encoder: Encoder, model: Mapping[str, Any]) -> None:
    if rows.labels.min() == rows.labels.max():
        raise DataError(
            f"every action's reward is {rows.labels[0]:g}, so there is nothing to learn; "
            "check the examples' `outcomes` and the algorithm's reward"
        )
    if catboost.compares_actions(model) and not (np.diff(rows.labels) != 0)[np.diff(rows.groups) == 0].any():
        raise DataError(
            f"the loss {model['loss_function']} compares a request's actions, but no request shows two with "
            "different rewards; check the request ids, or use --set model.loss_function=Logloss"
        )
    for position, name in enumerate(encoder.text):
        if not any(rows.inputs.texts[:, position]):
            raise DataError(f"text feature {name!r} has no token in any example; fix it, or switch it off")
