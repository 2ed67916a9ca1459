"""The testing of examples that have left out their actions, in which any action of the catalogue could be ranked."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import filterfalse, islice
from typing import NamedTuple

import numpy as np

from rankstream.features.columns.frame import Constants
from rankstream.features.columns.types import Floats
from rankstream.features.compiler.outputs import Excluded, Output
from rankstream.features.compiler.planner import candidate_outputs
from rankstream.features.graph.candidates import DEPTH
from rankstream.features.graph.nodes import Expression
from rankstream.features.graph.sources import Blob
from rankstream.features.graph.tables import Lookup
from rankstream.offline.data.logged import Logged, with_candidates
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.messages.requests import Action
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import Parameters, bind
from rankstream.ranking.pipeline.candidates import excluded_ids
from rankstream.ranking.pipeline.program import compile_features


class Scored(NamedTuple):
    """One example, with a score for each action that it has outcomes for. That is NaN for one that was not found."""

    logged: Logged
    scores: Floats
    by_source: Mapping[str, Sequence[str]] = {}
    """The candidates that each source gave, if the example had left out its actions."""


def among_catalogue(logged: Logged, ids: Sequence[str], scores: Floats) -> Scored:
    """An example with these candidates, and after them the actions of its outcomes that are not among them."""
    missed = [action for action in logged.open_outcomes or () if action not in ids]
    whole = with_candidates(logged, list(map(Action, [*ids, *missed])))
    return Scored(whole, np.append(scores, [np.nan] * len(missed)))


def recalls(scored: Sequence[Scored], gains: Floats) -> dict[str, Floats]:
    """The share of each example's rewarded actions that were found: by any source, and by each."""
    names = dict.fromkeys(name for example in scored for name in example.by_source)
    shares = {metric: np.full(len(scored), np.nan) for metric in ("recall", *(f"recall of {name}" for name in names))}
    ends = np.cumsum([len(example.scores) for example in scored])
    for number, (example, of_example) in enumerate(zip(scored, np.split(gains, ends[:-1]), strict=True)):
        rewarded = np.flatnonzero(of_example > 0)
        if example.by_source and len(rewarded):
            ids = {example.logged.example.actions[position].id for position in rewarded.tolist()}
            shares["recall"][number] = np.isfinite(example.scores[rewarded]).mean()
            for name, found in example.by_source.items():
                shares[f"recall of {name}"][number] = len(ids.intersection(found)) / len(ids)
    return shares if names else {}


def most_popular(totals: Counter[str], judge: Algorithm) -> Callable[[Logged], Scored]:
    """A function that ranks the actions with the greatest totals, without those that the judge excludes.

    It heeds the exclusions that the request itself gives, since a baseline has no tables.
    """
    settings = judge.hyperparameters()
    outputs: dict[Output, Expression] = {
        output: node
        for output, node in candidate_outputs(judge.graph).items()
        if isinstance(output, Excluded) and not judge.plan((), settings, extra={output: node}).has(Lookup, Blob)
    }
    bound = bind(compile_features(judge, settings, (), outputs), {}, Parameters(Constants(settings.values)))
    ranking = [action for action, _ in totals.most_common()]

    def rank(logged: Logged) -> Scored:
        excluded = excluded_ids(Batch.of(bound, [logged.example]).evaluate(bound.program.plan), 0)
        ids = list(islice(filterfalse(excluded.__contains__, ranking), DEPTH // 5))
        return among_catalogue(logged, ids, np.array([totals[action] for action in ids], float))

    return rank
