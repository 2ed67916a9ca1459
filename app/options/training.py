"""The options of the functions that make packages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rankstream.options import spellings
from rankstream.options.fields import REQUIRED, option
from rankstream.options.groups import (
    Findings,
    Gating,
    Labelling,
    LocalWork,
    ModelColumns,
    Overrides,
    Period,
    RemoteWork,
    TrainingLength,
    Users,
    algorithm_argument,
    data_option,
    output_option,
)

if TYPE_CHECKING:
    import os

    from rankstream.models.backends.backend import ModelFile
    from rankstream.models.packages.package import Package
    from rankstream.options.frames import Source
    from rankstream.options.values import Names
    from rankstream.ranking.algorithms.loader import Reference
    from rankstream.stream.settings import Settings


@dataclass(frozen=True)
class TrainOptions(Period, Overrides, Labelling, Findings, RemoteWork):
    """The options of `train`."""

    algorithm: Reference = algorithm_argument()
    data: Source = data_option()
    output: str | os.PathLike[str] = output_option()


@dataclass(frozen=True)
class PackOptions(ModelColumns, Overrides, Labelling):
    """The options of `pack`."""

    algorithm: Reference = algorithm_argument()
    package: Package | str | os.PathLike[str] | None = option(
        REQUIRED,
        "The package to start from. With none, --data gives the tables.",
        "[PKG]",
        kind=Path,
        is_positional=True,
    )
    output: str | os.PathLike[str] = output_option()
    _: KW_ONLY
    tables: Mapping[str, str | os.PathLike[str]] | None = option(
        None,
        "A CSV, JSON or Parquet file that replaces the table of this name.",
        "NAME=FILE",
        names=("--table",),
        kind=list[str],
        parse=spellings.named_files,
    )
    blobs: Mapping[str, str | os.PathLike[str]] | None = option(
        None,
        "A file that replaces the blob of this name.",
        "NAME=FILE",
        names=("--blob",),
        kind=list[str],
        parse=spellings.named_files,
    )
    models: Mapping[str, str | os.PathLike[str] | ModelFile] | None = option(
        None,
        "A model to add or replace: CatBoost's, LightGBM's, XGBoost's or ONNX.",
        "NAME=FILE",
        names=("--model",),
        kind=list[str],
        parse=spellings.named_files,
    )
    classes: Sequence[str] | None = option(None, "Names for its classes 0, 1, ...", "A,B,...", parse=spellings.names)
    meaning: Literal["probability", "regression", "raw"] | None = option(
        None,
        "What an ONNX model's single output means. By default it is a raw score.",
        kind=Literal["probability", "regression", "raw"],
    )
    onnx_output: str | None = option(None, "Which of an ONNX model's outputs counts.", "NAME")
    remove: Names = option((), "A model to take out.", "NAME", kind=list[str])
    data: str | os.PathLike[str] | None = option(
        None,
        "A data directory to make new golden requests from. It is needed if a new model reads more fields.",
        "DIR",
        kind=Path,
    )
    force: bool = option(
        False, "Accept a table that loses most of its keys, a new model under a stacked one, or a suspect model."
    )


@dataclass(frozen=True)
class RetrainOptions(TrainingLength, Overrides, Gating, Findings, Users, LocalWork):
    """The options of `retrain`."""

    algorithm: Reference | Sequence[Reference] = option(
        REQUIRED,
        "The algorithm. During an experiment, give the code of every arm, with the control's first.",
        "ALGO...",
        kind=list[str],
        is_positional=True,
    )
    data: Source = data_option()
    _: KW_ONLY
    during_experiment: bool = option(False, "Retrain only the control of a running experiment, and leave its variants.")
    timeout: float = option(300.0, "How long to wait for the workers.", "SECONDS", least=0)
    settings: Settings | Mapping[str, Any] | None = None
