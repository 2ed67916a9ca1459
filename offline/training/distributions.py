"""The measuring of the distributions that a package records, by ranking a sample of its log as a worker would."""

from collections import defaultdict

import numpy as np
from msgspec.structs import replace

from rankstream.features.columns.types import Floats
from rankstream.models.packages.distributions import SCORE, THRESHOLD, Distribution, Distributions
from rankstream.offline.materialize.materializer import Materializer
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.drift import binned_values
from rankstream.ranking.pipeline.runner import rank

_MOST_ACTIONS, _LEAST_RUNS = 200_000, 4

_Run = tuple[Floats, Floats]
"""One feature's values and their weights, over some neighbouring requests."""


def measure(materializer: Materializer, bound: BoundProgram) -> Distributions | None:
    """The distributions over every candidate, whether or not it was shown. There are none if nothing can be ranked."""
    evaluator, runs, actions = materializer.evaluator(), defaultdict[str, list[_Run]](list), 0
    bound = materializer.with_live_data(bound)
    for number, entries in enumerate(materializer.sample() if bound.program.terms else ()):
        actions = actions + sum(entry.size for entry in entries)
        if actions > _MOST_ACTIONS and number >= _LEAST_RUNS:
            break
        for batch in rank(Batch.of(bound, (evaluator.read(entry).example for entry in entries))):
            for name, values, weights in () if batch.cause or not batch.features.frame.size else binned_values(batch):
                runs[name].append((values.copy(), weights))
    if not runs:
        return None
    requests, plan = round(sum(weights.sum() for _, weights in runs[SCORE])), bound.program.plan
    kinds = {name: name != SCORE and plan.spec(name).type == "categorical" for name in runs}
    return Distributions(requests, {name: _distribution(runs[name], kinds[name], requests) for name in runs})


def _distribution(runs: list[_Run], is_categorical: bool, requests: int) -> Distribution:
    values, weights = map(np.concatenate, zip(*runs, strict=True))
    whole = Distribution.of(values, weights, is_categorical)
    distances = [whole.distance(whole.count(*run), round(run[1].sum()), requests) for run in runs]
    return replace(whole, varies_with_time=bool(np.mean(distances) > THRESHOLD))
