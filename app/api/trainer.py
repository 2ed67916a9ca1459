"""The functions `train` and `dataset`."""

import os
from collections.abc import Mapping
from typing import Any

from rankstream.api.arguments import Time, time_ms
from rankstream.api.importer import Source, as_data
from rankstream.api.notebook_progress import shown
from rankstream.models.packages.package import Package
from rankstream.offline.backtest.fingerprint import Reference
from rankstream.offline.data.log import Span
from rankstream.offline.materialize.materializer import open_materializer
from rankstream.offline.progress import Progress
from rankstream.offline.training import export, trainer


def train(
    algorithm: Reference,
    data: Source,
    output: str | os.PathLike[str],
    *,
    since: Time | None = None,
    until: Time | None = None,
    hyperparameters: Mapping[str, Any] | None = None,
    label: str | None = None,
    processes: int | None = None,
    cluster: str | None = None,
    allow_leaks: bool = False,
    allow_unmatched: bool = False,
    progress: Progress | None = None,
) -> Package:
    """Train on the examples from `since` and before `until`, and write a package to `output`.

    `algorithm` is an `Algorithm` or the file that defines it. `data` is a data directory, or a DataFrame whose columns
    have the usual names. It refuses a feature that seems to leak the outcome, and a table that has none of the log's
    keys, unless they are allowed.

    >>> train("algorithm.py", "data", "new.zip", hyperparameters={"model.depth": 2}).manifest.algorithm
    'shop'
    """
    with shown(progress) as report, as_data(data, report) as folder:
        return trainer.train(
            algorithm,
            folder,
            output,
            since=time_ms(since, "since"),
            until=time_ms(until, "until"),
            hyperparameters=hyperparameters,
            label=label,
            processes=processes,
            cluster=cluster,
            allow_leaks=allow_leaks,
            allow_unmatched=allow_unmatched,
            progress=report,
        )


def dataset(
    algorithm: Reference,
    data: Source,
    model: str | None = None,
    *,
    since: Time | None = None,
    until: Time | None = None,
    hyperparameters: Mapping[str, Any] | None = None,
    processes: int | None = None,
    cluster: str | None = None,
    progress: Progress | None = None,
) -> export.LabelledFeatures:
    """What training would see: a model's features, label and rows, or with no model all features and the reward.

    >>> matrix, labels = dataset("algorithm.py", "data").to_numpy()
    >>> matrix.shape
    (400, 1)
    """
    with shown(progress) as report, as_data(data, report) as folder:
        span = Span(time_ms(since, "since"), time_ms(until, "until"))
        with open_materializer(algorithm, folder, span, hyperparameters, processes, cluster, report) as materializer:
            return export.labelled_features(materializer, model, processes or -1)
