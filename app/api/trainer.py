"""The functions `train` and `dataset`."""

from collections.abc import Mapping
from typing import Any

from rankstream.api.importer import as_data
from rankstream.api.notebook_progress import shown
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import Span
from rankstream.offline.materialize.materializer import open_materializer
from rankstream.offline.progress import Progress
from rankstream.offline.training import export, trainer
from rankstream.options.fields import takes
from rankstream.options.frames import Source
from rankstream.options.training import TrainOptions
from rankstream.options.values import Time, output_file, time_ms
from rankstream.ranking.algorithms.loader import Code, Reference


@takes(TrainOptions)
def train(options: TrainOptions) -> Package:
    """Train on the examples from `since` and before `until`, and write a package to `output`.

    `algorithm` is an `Algorithm` or the file that defines it. `data` is a data directory, or a DataFrame whose columns
    have the usual names. It refuses a feature that seems to leak the outcome, and a table that has none of the log's
    keys, unless they are allowed.

    >>> train("algorithm.py", "data", "new.zip", hyperparameters={"model.depth": 2}).manifest.algorithm
    'shop'
    """
    output = output_file(options.output)
    training = trainer.Training(
        Code.of(options.algorithm),
        hyperparameters=dict(options.hyperparameters or {}),
        since=time_ms(options.since, "since"),
        until=time_ms(options.until, "until"),
        label=options.label,
        allow_leaks=options.allow_leaks,
        allow_unmatched=options.allow_unmatched,
    )
    with shown(options.progress) as progress, as_data(options.data, progress) as folder:
        if options.sagemaker:
            from rankstream.offline.sagemaker.submission import Account, train_remotely

            return train_remotely(training, folder, output, Account.from_environment(), progress)
        return trainer.train(training, folder, output, options.processes, options.cluster, progress)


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
