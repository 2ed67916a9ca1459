"""What a backtest compares, and how each orders a test window's examples."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rankstream.features.columns.types import Floats
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import ExampleReader, Log, Logged, Span
from rankstream.offline.data.shown import narrowed, rewards, shown_rows
from rankstream.offline.materialize.chunks import scored
from rankstream.offline.materialize.log_sources import load_for_log
from rankstream.offline.materialize.materializer import Materializer
from rankstream.offline.training.diagnosis import Finding
from rankstream.offline.training.outside_model import OutsideModel
from rankstream.offline.training.trainer import fit_package
from rankstream.ranking.algorithms.loader import Code
from rankstream.ranking.algorithms.model import Reward
from rankstream.ranking.pipeline.score import sole_model

_PRIOR_WEIGHT = 10


class Contender(msgspec.Struct, frozen=True):
    """One entry of a backtest: an algorithm's code, or with no code a baseline."""

    name: str
    code: Code | None = None
    overrides: dict[str, Any] = {}
    package: bytes | None = None
    """A package that is tested as it is, with no training."""
    model: OutsideModel | None = None
    """A model that is tested as it is, on the code's features."""


SHOWN, POPULARITY = Contender("shown order"), Contender("popularity")


class FittedContender(NamedTuple):
    """A contender that is ready to score a window's test examples."""

    score: Callable[[Sequence[Logged]], Floats]
    """A function that gives the scores of the actions that were shown."""
    graph: FeatureGraph | None = None
    gives_probabilities: bool = False


def fit(
    contender: Contender,
    log: Log,
    span: Span,
    reward: Reward,
    package: Path,
    threads: int,
    warn: Callable[[str], None],
    report: Callable[[Finding], None],
) -> FittedContender:
    """Fit a contender. An algorithm is trained as `train` would, into `package`, and is asked as a worker would."""
    if contender.code is None:
        in_order = FittedContender(
            lambda batch: np.concatenate([-np.arange(len(logged.outcomes), dtype=float) for logged in batch])
        )
        return _popularity(log, span, reward) if contender == POPULARITY else in_order
    if contender.package:
        package.write_bytes(contender.package)
    elif contender.model:
        contender.model.package(contender.code.load(), log, span, package, contender.overrides)
    else:
        materializer = Materializer(contender.code, log, package.parent, span=span, overrides=contender.overrides)
        fit_package(materializer, package, threads=threads, warn=warn, report=report, will_serve=False)
    counters = package.with_name("counters")
    counters.mkdir()
    bound = load_for_log(contender.code.load(), Package(package), log, counters)

    def score(batch: Sequence[Logged]) -> Floats:
        evaluated = scored(bound, batch)
        scores = evaluated.scores[shown_rows(narrowed(batch, evaluated), evaluated.features.frame)]
        if evaluated.kept is None:
            return scores
        # What the first stage drops comes last.
        passed = np.concatenate(
            [np.isin(list(logged.outcomes), kept) for logged, kept in zip(batch, evaluated.kept, strict=True)]
        )
        whole = np.full(len(passed), -np.inf)
        whole[passed] = scores
        return whole

    model = bound.program.terms and not bound.program.first_stage and sole_model(bound)
    return FittedContender(score, bound.algorithm.graph, bool(model and model.info.score in ("probability", "classes")))


def shown_ids(logged: Logged) -> list[str]:
    """The ids of the actions that an example showed, as text."""
    return [str(logged.example.actions[row].id) for row in logged.outcomes]


def _popularity(log: Log, span: Span, reward: Reward) -> FittedContender:
    """Each action's mean reward, smoothed towards the mean of all. For clicks, that is the click rate."""
    read, binary = ExampleReader(None, span.known_by), True
    totals: dict[str, list[float]] = {}
    for logged in map(read, log.entries(span)):
        earned = rewards(reward, logged)
        binary = binary and set(earned) <= {0, 1}
        for action, value in zip(shown_ids(logged), earned, strict=True):
            total = totals.get(action) or totals.setdefault(action, [0, 0])
            total[0] += value
            total[1] += 1
    prior = sum(total[0] for total in totals.values()) / max(1, sum(total[1] for total in totals.values()))
    rates = {action: (sum_ + prior * _PRIOR_WEIGHT) / (n + _PRIOR_WEIGHT) for action, (sum_, n) in totals.items()}
    return FittedContender(
        lambda batch: np.array([rates.get(a, prior) for logged in batch for a in shown_ids(logged)]), None, binary
    )
