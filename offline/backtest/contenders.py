"""What a backtest compares, and how each orders a test window's examples."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.models.packages.package import Package
from rankstream.offline.backtest.catalogue import Scored, among_catalogue, most_popular
from rankstream.offline.data.log import Log, Span
from rankstream.offline.data.logged import ExampleReader, Logged, with_earning_actions
from rankstream.offline.data.shown import action_rows, narrowed, rewards, shown_ids
from rankstream.offline.materialize.chunks import scored
from rankstream.offline.materialize.log_sources import load_for_log
from rankstream.offline.materialize.materializer import Materializer
from rankstream.offline.training.diagnosis import Finding
from rankstream.offline.training.outside_model import OutsideModel
from rankstream.offline.training.trainer import fit_package
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.loader import Code
from rankstream.ranking.pipeline.binding import BoundProgram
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

    score: Callable[[Sequence[Logged]], Sequence[Scored]]
    graph: FeatureGraph | None = None
    gives_probabilities: bool = False


def fit(
    contender: Contender,
    log: Log,
    span: Span,
    judge: Algorithm,
    package: Path,
    threads: int,
    warn: Callable[[str], None],
    report: Callable[[Finding], None],
) -> FittedContender:
    """Fit a contender. An algorithm is trained as `train` would, into `package`, and is asked as a worker would."""
    if contender.code is None:
        return _popularity(log, span, judge) if contender == POPULARITY else FittedContender(_in_shown_order)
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

    model = bound.program.terms and not bound.program.first_stage and sole_model(bound)
    return FittedContender(
        partial(_by_package, bound),
        bound.algorithm.graph,
        bool(model and model.info.score in ("probability", "classes")),
    )


def _in_shown_order(batch: Sequence[Logged]) -> list[Scored]:
    """An example that has left out its actions showed none, so it has no order to measure."""
    return [
        Scored(
            with_earning_actions(logged), -np.arange(len(logged.outcomes or logged.open_outcomes or ()), dtype=float)
        )
        for logged in batch
    ]


def _by_package(bound: BoundProgram, batch: Sequence[Logged]) -> list[Scored]:
    evaluated, results = scored(bound, batch), []
    for number, (logged, passed) in enumerate(zip(batch, narrowed(batch, evaluated), strict=True)):
        scores = evaluated.scores[action_rows(passed, number, evaluated.features.frame)[list(passed.outcomes)]]
        if number in evaluated.selections:
            among_all = among_catalogue(logged, evaluated.requests[number].actions.ids, scores)
            results.append(among_all._replace(by_source=evaluated.selections[number].by_source()))
        elif evaluated.kept is None:
            results.append(Scored(logged, scores))
        else:  # What the first stage drops comes last.
            whole = np.full(len(logged.outcomes), -np.inf)
            whole[np.isin(list(logged.outcomes), evaluated.kept[number])] = scores
            results.append(Scored(logged, whole))
    return results


def _popularity(log: Log, span: Span, judge: Algorithm) -> FittedContender:
    """Each shown action's mean reward, smoothed towards the mean of all. For clicks, that is the click rate.

    An example that has left out its actions gets those with the greatest total reward. That total also
    stands in for the mean where training showed nothing.
    """
    read, is_binary = ExampleReader(None, span.known_by), True
    totals, showings, shown_totals = Counter[str](), Counter[str](), Counter[str]()
    for logged in map(with_earning_actions, map(read, log.entries(span))):
        earned: dict[str, Any] = dict(zip(shown_ids(logged), rewards(judge.reward, logged), strict=True))
        is_binary = is_binary and logged.open_outcomes is None and set(earned.values()) <= {0, 1}
        totals.update(earned)
        if logged.open_outcomes is None:
            showings.update(earned.keys())
            shown_totals.update(earned)
    prior = shown_totals.total() / max(1, showings.total())
    rates = {a: (shown_totals[a] + prior * _PRIOR_WEIGHT) / (count + _PRIOR_WEIGHT) for a, count in showings.items()}
    rank_catalogue = most_popular(totals, judge)

    def score(logged: Logged) -> Scored:
        if logged.open_outcomes is not None:
            return rank_catalogue(logged)
        scores = [rates.get(action, prior) if rates else totals[action] for action in shown_ids(logged)]
        return Scored(logged, np.array(scores, float))

    graph = judge.graph if judge.graph.declared_candidates else None
    return FittedContender(lambda batch: list(map(score, batch)), graph, is_binary)
