"""Examples in, package out."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rankstream.features.datatypes import Array
from rankstream.features.encoder import Encoder
from rankstream.models import catboost, goldens
from rankstream.models.algorithm import Algorithm
from rankstream.models.catboost import CatBoostScorer, Labelled
from rankstream.models.loading import load_algorithm
from rankstream.models.manifest import TrainingInfo
from rankstream.models.package import Package
from rankstream.offline.dataset import Dataset, DatasetBuilder
from rankstream.offline.files import DataError
from rankstream.offline.log import Log
from rankstream.offline.metrics import ndcg
from rankstream.offline.progress import Progress, no_progress
from rankstream.offline.staging import Staging

_LEAST_HELD_OUT = 10
"""With fewer examples than this to judge by, early stopping would follow noise."""


def train(
    algorithm: Algorithm | str | os.PathLike[str],
    data: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    until: int | None = None,
    hyperparameters: Mapping[str, Any] | None = None,
    label: str | None = None,
    progress: Progress = no_progress,
) -> Package:
    """Train on the examples in the data directory that are before `until`, and write a package."""
    algorithm = algorithm if isinstance(algorithm, Algorithm) else load_algorithm(algorithm)
    settings = algorithm.hyperparameters(hyperparameters)
    catboost.check_parameters(settings.model)
    log = Log(Path(data), algorithm.graph, until)
    with tempfile.TemporaryDirectory() as folder:
        staging = Staging(Path(folder))
        builder = DatasetBuilder(algorithm, settings, log, staging, progress)
        dataset = builder.build()
        training, validation = _split(dataset, settings.validation)
        _check_learnable(training, builder.encoder)
        model = catboost.fit(
            builder.encoder,
            training,
            validation,
            settings.model,
            threads=-1 if settings.parallel else 1,
            progress=lambda done, total: progress("fitting trees", done, total),
        )
        staging.add_model(model, builder.features)

        metrics = {}
        if validation:
            _, score = CatBoostScorer(model).scoring(builder.features)
            scores = score(validation.inputs)
            quality = ndcg(validation.labels, scores, validation.groups)
            metrics["validation"] = {
                "ndcg@10": quality.value,
                "ndcg@10_input_order": ndcg(validation.labels, np.zeros(len(scores)), validation.groups).value,
                "examples": quality.counted,
                "examples_without_reward": quality.left_out,
            }
        timed = dataset.sample[0].example.timestamp is not None
        first, last = (int(dataset.clocks.min()), int(dataset.clocks.max())) if timed else (None, None)
        return staging.write(
            Path(output),
            algorithm,
            lambda scoring: [goldens.inputs_of(scoring, logged.example) for logged in dataset.sample],
            hyperparameters=settings,
            label=label,
            training=TrainingInfo(len(dataset.clocks), len(dataset.labels), first, last, until),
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


def _check_learnable(rows: Labelled, encoder: Encoder) -> None:
    if rows.labels.min() == rows.labels.max():
        raise DataError(
            f"every action's reward is {rows.labels[0]:g}, so there is nothing to learn; "
            "check the examples' `outcomes` and the algorithm's reward"
        )
    for position, name in enumerate(encoder.text):
        if not any(rows.inputs.texts[:, position]):
            raise DataError(f"text feature {name!r} has no token in any example; fix it, or switch it off")
