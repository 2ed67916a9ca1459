"""The options of the functions that judge algorithms on a log."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankstream.options import spellings
from rankstream.options.fields import REQUIRED, option
from rankstream.options.groups import (
    Gating,
    Incumbent,
    Metrics,
    Overrides,
    Period,
    RemoteWork,
    Reporting,
    SharedWork,
    Users,
    Windows,
    algorithm_argument,
    data_option,
)

if TYPE_CHECKING:
    import os

    from rankstream.models.packages.package import Package
    from rankstream.options.frames import Source
    from rankstream.options.values import Names
    from rankstream.ranking.algorithms.loader import Reference


@dataclass(frozen=True)
class BacktestOptions(Incumbent, Overrides, Windows, Metrics, Gating, RemoteWork):
    """The options of `backtest`."""

    algorithms: Reference | Sequence[Reference] = option(
        REQUIRED,
        "The algorithms to compare. The others must beat the first.",
        "ALGO...",
        kind=list[str],
        is_positional=True,
    )
    data: Source = data_option()
    _: KW_ONLY
    against: Package | str | os.PathLike[str] | None = option(
        None,
        "A package or a model's file to beat instead, which is tested as it is. ALGO names its own code.",
        "[ALGO=]FILE",
    )
    against_code: Reference | None = None
    tries: Mapping[str, Mapping[str, Any]] | None = option(
        None,
        "One more candidate: the last ALGO with these hyperparameters.",
        "'KEY=VALUE ...'",
        names=("--try",),
        kind=list[str],
        parse=spellings.named_assignments,
    )
    segments: Names = option((), "Also report by this shared field.", "FIELD", names=("--segment",), kind=list[str])
    diverse_by: str | None = option(None, "Also report how much the top actions differ in this column.", "TABLE.COLUMN")


@dataclass(frozen=True)
class TuneOptions(Overrides, Windows, Metrics, SharedWork):
    """The options of `tune`."""

    algorithm: Reference = algorithm_argument()
    data: Source = data_option()
    _: KW_ONLY
    space: Names = option(
        (),
        "A hyperparameter to search, and its range: 3..8, 0.01..0.3:log or a|b|c. By default it searches depth, "
        "learning rate and L2.",
        "KEY=RANGE",
        kind=list[str],
    )
    trials: int = option(20, "How many settings to try.", least=1)
    ablate: bool = option(False, "Do not search, but try the algorithm without each feature in turn.")
    without: Names = option(
        (),
        "Do not search, but try the algorithm without all the features that match this pattern.",
        "PATTERN",
        kind=list[str],
    )
    seed: int = option(0, "The random seed of the search.", least=0)


@dataclass(frozen=True)
class EvaluateOptions(Incumbent, Overrides, Period, Users, Reporting):
    """The options of `evaluate`."""

    algorithm: Reference = algorithm_argument()
    data: Source = data_option()
    parameters: Package | str | os.PathLike[str] | None = option(
        None, "A package, from `train` or `pack`.", "PKG", kind=Path
    )
    _: KW_ONLY
    model: str | os.PathLike[str] | None = option(
        None, "A model that was trained elsewhere, to use in place of a package.", "FILE", kind=Path
    )
    top: int | None = option(
        None,
        "How many of the top positions count. By default it is 1, or up to 10 if the log has propensities.",
        kind=int,
        least=1,
        most=100,
    )
    force: bool = option(False, "Print estimates even where the overlap is too thin.")
