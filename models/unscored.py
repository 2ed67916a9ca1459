"""Ranks a valid request that could not be scored: in the fallback order, under each rule that can still be applied."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from rankstream.features.columns.frame import Constants
from rankstream.features.columns.layouts import Rows
from rankstream.features.errors import RankstreamError
from rankstream.features.graph.tables import Lookups, Query
from rankstream.features.runtime.counters import CounterStore
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.algorithms.hyperparameters import Hyperparameters
from rankstream.models.errors import Unavailable
from rankstream.models.slate.builder import SlateBuilder
from rankstream.models.slate.exploration import Exploration
from rankstream.models.slate.policy import Slate, place
from rankstream.models.wire.messages import AnyRequest

_STEP = 1e-9
"""Between neighbours in the fallback order: any boost outweighs it, and to a softmax they are equals."""


class _NoTables:
    def resolve(self, queries: Sequence[Query]) -> Sequence[Rows]:
        if queries:
            raise Unavailable("no package is published")
        return []


class Unscored:
    def __init__(
        self,
        algorithm: Algorithm,
        hyperparameters: Hyperparameters,
        constants: Constants | None = None,
        lookups: Callable[[], Lookups] = _NoTables,
        counters: CounterStore | None = None,
    ) -> None:
        policy, constants = algorithm.policy(hyperparameters), constants or Constants(hyperparameters.values)
        self.exploration = policy.exploration
        self._algorithm, self._lookups = algorithm, lookups
        self._rules = [
            (rule, Evaluator(algorithm.plan((), hyperparameters, extra=rule.inputs), constants, counters))
            for rule in policy.rules
        ]
        self._rules = [(rule, evaluator) for rule, evaluator in self._rules if not evaluator.plan.scores]

    def place(self, request: AnyRequest, *, explore: bool = False) -> Slate:
        return place(self.builder(request), self.exploration if explore else Exploration(), request.id)

    def builder(self, request: AnyRequest) -> SlateBuilder:
        builder = fallback_builder(self._algorithm, request, by_slot=any(one.reads_slots for _, one in self._rules))
        for rule, evaluator in self._rules if request.actions else ():
            with suppress(RankstreamError):
                batch, size = evaluator.evaluate([request], self._lookups()), builder.size
                layers = batch.frame.layers_of_slots(0) or [0] * len(builder.utility)
                columns = map(batch.objects, rule.inputs)
                rule.apply(builder, [[v for at in layers for v in own[at * size : (at + 1) * size]] for own in columns])
        return builder


def fallback_builder(algorithm: Algorithm, request: AnyRequest, *, by_slot: bool = False) -> SlateBuilder:
    """It runs none of the user's code."""
    scores, layers = np.empty(len(request.actions)), range(len(request.slots or ()) if by_slot else 0)
    scores[algorithm.fallback.order(request.actions)] = -_STEP * np.arange(len(scores))
    return SlateBuilder(request, np.tile(scores, len(layers) or 1), layers)
