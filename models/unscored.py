"""Ranks a valid request that could not be scored: in the fallback order, under each rule that can still be applied."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from rankstream.features.columns import Rows
from rankstream.features.errors import RankstreamError
from rankstream.features.evaluator import Evaluator
from rankstream.features.frame import Constants
from rankstream.features.live import Counters
from rankstream.features.tables import Lookups, Query
from rankstream.models.algorithm import Algorithm
from rankstream.models.errors import Unavailable
from rankstream.models.hyperparameters import Hyperparameters
from rankstream.models.policies.board import Board
from rankstream.models.policies.exploration import Exploration
from rankstream.models.policies.policy import Placing, place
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
        counters: Counters | None = None,
    ) -> None:
        policy, constants = algorithm.policy(hyperparameters), constants or Constants(hyperparameters.values)
        self.exploration = policy.exploration
        self._algorithm, self._lookups = algorithm, lookups
        self._rules = [
            (rule, Evaluator(algorithm.plan((), hyperparameters, extra=rule.inputs), constants, counters))
            for rule in policy.rules
        ]
        self._rules = [(rule, evaluator) for rule, evaluator in self._rules if not evaluator.plan.scores]

    def place(self, request: AnyRequest, *, explore: bool = False) -> Placing:
        return place(self.board(request), self.exploration if explore else Exploration(), request.id)

    def board(self, request: AnyRequest) -> Board:
        board = fallback_board(self._algorithm, request, by_slot=any(one.reads_slots for _, one in self._rules))
        for rule, evaluator in self._rules if request.actions else ():
            with suppress(RankstreamError):
                batch, size = evaluator.evaluate([request], self._lookups()), board.size
                layers = batch.frame.layers_of_slots(0) or [0] * len(board.utility)
                columns = map(batch.objects, rule.inputs)
                rule.apply(board, [[v for at in layers for v in own[at * size : (at + 1) * size]] for own in columns])
        return board


def fallback_board(algorithm: Algorithm, request: AnyRequest, *, by_slot: bool = False) -> Board:
    """It runs none of the user's code."""
    scores, layers = np.empty(len(request.actions)), range(len(request.slots or ()) if by_slot else 0)
    scores[algorithm.fallback.order(request.actions)] = -_STEP * np.arange(len(scores))
    return Board(request, np.tile(scores, len(layers) or 1), layers)
