"""The groups of options that several functions share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankstream.options import spellings
from rankstream.options.fields import REQUIRED, option

if TYPE_CHECKING:
    import os

    from rankstream.offline.progress import Progress
    from rankstream.options.values import Duration, Names, Time


def algorithm_argument() -> Any:
    """The field of the algorithm."""
    return option(REQUIRED, "The algorithm, as file.py, file.py:name or module:name.", "ALGO", is_positional=True)


def data_option() -> Any:
    """The field of the data directory."""
    return option(REQUIRED, "The data directory, which holds the examples, tables/ and blobs/.", "DIR|URL")


def output_option() -> Any:
    """The field of a new package's file."""
    return option(REQUIRED, "The package to write.", "PKG", names=("--output", "-o"), kind=Path)


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """Changes to the algorithm's hyperparameters."""

    hyperparameters: Mapping[str, Any] | None = option(
        None,
        "Override a hyperparameter: model.depth=4, 'features.*_share=false'.",
        "KEY=VALUE",
        names=("--set",),
        kind=list[str],
        parse=spellings.assignments,
    )


@dataclass(frozen=True, kw_only=True)
class Until:
    """The end of the examples that are used."""

    until: Time | None = option(
        None, "Use only the examples before this time, in Unix milliseconds or ISO 8601 (UTC).", "TIME"
    )


@dataclass(frozen=True, kw_only=True)
class Period(Until):
    """The examples that are used."""

    since: Time | None = option(None, "Use only the examples from this time on.", "TIME")


@dataclass(frozen=True, kw_only=True)
class Labelling:
    """The name of a new package."""

    label: str | None = option(None, "A readable name for the package. By default, the time.")


@dataclass(frozen=True, kw_only=True)
class Reporting:
    """The function that hears of the progress."""

    progress: Progress | None = None


@dataclass(frozen=True, kw_only=True)
class LocalWork(Reporting):
    """The processes that do the work."""

    processes: int | None = option(
        None, "The number of processes to work in. By default there is one for each CPU.", kind=int, least=1
    )


@dataclass(frozen=True, kw_only=True)
class SharedWork(LocalWork):
    """The same, where a cluster can do it."""

    cluster: str | None = option(None, "Work on this Dask scheduler's workers instead.", "ADDRESS")


@dataclass(frozen=True, kw_only=True)
class RemoteWork(SharedWork):
    """The same, where a job can do it too."""

    sagemaker: bool = option(False, "Run as a SageMaker job, with RANKSTREAM_SAGEMAKER_ROLE, _IMAGE and _URL.")


@dataclass(frozen=True, kw_only=True)
class Leaks:
    """What to do about a feature that seems to leak."""

    allow_leaks: bool = option(False, "Accept a feature that seems to leak the outcome.")


@dataclass(frozen=True, kw_only=True)
class Findings(Leaks):
    """What training accepts of the faults that it finds."""

    allow_unmatched: bool = option(False, "Accept a table that has none of the log's keys.")


@dataclass(frozen=True, kw_only=True)
class ModelColumns:
    """The columns of a model that was trained elsewhere."""

    features: Sequence[str] | None = option(
        None,
        "The model's features in the order of its columns, if its file does not name them.",
        "A,B,...",
        parse=spellings.names,
    )


@dataclass(frozen=True, kw_only=True)
class Incumbent(ModelColumns):
    """What is known of a package or a model that is tested as it is."""

    trained_until: Time | None = option(
        None, "When the package's or the model's training data ended. Only later examples are tested.", "TIME"
    )


@dataclass(frozen=True, kw_only=True)
class Users:
    """The unit of an interval."""

    user: str | None = option(
        None, "The shared field that names a user, for the intervals. By default it is one with a usual name.", "FIELD"
    )


@dataclass(frozen=True, kw_only=True)
class TrainingLength:
    """How much of the past is trained on."""

    train: Duration | None = option(
        None, "The length of time to train on. By default it is all of the past.", "DURATION"
    )


@dataclass(frozen=True, kw_only=True)
class Windows(TrainingLength, Until):
    """The layout of a backtest's windows, and the place that keeps finished ones."""

    windows: int | None = option(
        None,
        "The number of windows. By default there are 3, and each tests a tenth of the examples.",
        kind=int,
        least=1,
    )
    test: Duration | None = option(None, "A test window's length, such as 10m, 6h or 1d.", "DURATION")
    lag: Duration | None = option(None, "The time between the end of training and the start of the test.", "DURATION")
    test_from: Time | None = option(
        None, "The time at which the test starts, or in a log with no times the number of examples before it.", "TIME"
    )
    cache: str | os.PathLike[str] | None = option(
        None,
        "The folder that keeps finished windows, or `none`. By default it is in your cache folder.",
        "DIR",
        variable="RANKSTREAM_CACHE",
    )


@dataclass(frozen=True, kw_only=True)
class Metrics(Users):
    """The metric that decides."""

    k: int = option(
        10, "How many of the top positions NDCG, coverage and diversity look at.", names=("--k", "-k"), least=1
    )
    metric: str | None = option(
        None, "The metric that decides. By default it is NDCG, or log_loss where no request has two actions."
    )


@dataclass(frozen=True, kw_only=True)
class Objectives:
    """The events that a candidate is judged by."""

    objective: str | None = option(
        None, "Decide by this event alone. With :value, its values count, as for revenue.", "EVENT[:value]"
    )
    guards: Names | Mapping[str, float] = option(
        (),
        "Also fail if a candidate is clearly worse in this event.",
        "EVENT[:value][=DROP]",
        names=("--guard",),
        kind=list[str],
        parse=spellings.allowed_drops,
    )


@dataclass(frozen=True, kw_only=True)
class Gating(Objectives, Leaks):
    """What a candidate must achieve to pass the gate."""

    allow_drop: float = option(0.0, "The loss in the metric that the gate allows.", least=0)
    allow_slowdown: float = option(2.0, "The ratio of cost per request that the gate allows.", least=0)
