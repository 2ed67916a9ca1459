"""The estimate of how likely each position is to be looked at, from the randomness that a log has in it.

It takes a click to need both a look, whose chance depends on the position alone, and an appealing action. Without
randomness the two cannot be told apart, since a ranker puts its better actions higher.
"""

from collections.abc import Iterator

import numpy as np
from scipy.optimize import isotonic_regression

from rankstream.features.columns.actions import id_text, positions_by_id
from rankstream.features.columns.types import Floats, Index
from rankstream.features.graph.counters import IMPRESSION
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Log, Span
from rankstream.offline.data.logged import ExampleReader, Logged

_POSITIONS = 50
_LEAST_CLICKS = 30
"""The effective number of clicks that a comparison of two positions needs on each side."""
_MOST_REORDERED = 0.05
_ROUNDS = 200


def estimate_position_bias(log: Log, span: Span) -> list[float]:
    """Each position's chance relative to the first, for as many as the log can tell. It never rises."""
    explored, marginal, swapped = _Explored(), _Marginal(), _Swapped()
    for logged in map(ExampleReader(None, span.known_by), log.entries(span)):
        ranking = logged.example.ranking
        if not ranking:
            continue
        clicked = {id_text(logged.example.actions[at].id) for at in _clicked(logged)}
        clicks = np.array([str(entry.id) in clicked for entry in ranking], float)
        if all(entry.propensity for entry in ranking):
            marginal.add(logged, clicks)
        elif all(entry.probability for entry in ranking):
            explored.add(logged, clicks)
        else:
            swapped.add(logged, clicks)
    chances = max((source.chances() for source in (explored, marginal, swapped)), key=len)
    if len(chances) < 2:
        raise DataError(
            "the log has too little exploration, and too few swaps, to show its position bias; collect one with "
            "exploration.policy set, or give sample_weights.position_bias as a list such as [1,0.6,0.45]"
        )
    falling = isotonic_regression(chances[1:], increasing=False).x.clip(1e-3, 1)
    return [1.0, *falling.round(4).tolist()]


def _clicked(logged: Logged) -> Iterator[int]:
    return (at for at, outcomes in logged.outcomes.items() if any(o.event.casefold() != IMPRESSION for o in outcomes))


class _Sums:
    """The sum of some weights at each position, and of their squares."""

    def __init__(self) -> None:
        self.total, self._squares = np.zeros(_POSITIONS), np.zeros(_POSITIONS)

    def add(self, places: Index, weights: Floats) -> None:
        np.add.at(self.total, places, weights)
        np.add.at(self._squares, places, weights**2)

    @property
    def is_enough(self) -> Floats:
        return self.total**2 > _LEAST_CLICKS * self._squares  # type: ignore[return-value]


def _leading(flags: Floats) -> int:
    return int(np.append(flags, False).argmin())


class _Explored:
    """From each entry's probability given those above it, as rankstream's exploration logs it.

    A click over its probability estimates the clicks that all the remaining actions would get at that position.
    Less the shown one's own, that covers the same actions as at the next position, so their ratio is the bias.
    """

    def __init__(self) -> None:
        self._above, self._below = _Sums(), _Sums()

    def add(self, logged: Logged, clicks: Floats) -> None:
        weighted = clicks / np.array([entry.probability for entry in logged.example.ranking or ()], np.float64)
        places = np.arange(min(len(clicks) - 1, _POSITIONS))
        self._above.add(places, (weighted - clicks)[places])
        self._below.add(places, weighted[places + 1])

    def chances(self) -> Floats:
        known = _leading(self._above.is_enough & self._below.is_enough)  # type: ignore[operator]
        return np.cumprod([1, *(self._below.total[:known] / self._above.total[:known])])


class _Marginal:
    """From each entry's propensity at its position, which gives a random action's click rate there."""

    def __init__(self) -> None:
        self._clicks, self._shown = _Sums(), _Sums()

    def add(self, logged: Logged, clicks: Floats) -> None:
        ranking = logged.example.ranking or ()
        places = np.array([(entry.position or number) - 1 for number, entry in enumerate(ranking, 1)])
        weights, kept = 1 / np.array([entry.propensity for entry in ranking], float), places < _POSITIONS
        self._clicks.add(places[kept], (clicks * weights)[kept])
        self._shown.add(places[kept], weights[kept])

    def chances(self) -> Floats:
        known = _leading(self._clicks.is_enough)
        rates = self._clicks.total[:known] / self._shown.total[:known]
        return rates / rates[:1]


class _Swapped:
    """From a log whose `actions` are in the ranker's order, and whose `ranking` has at most one random swap of those.

    It fits each click as the shown position's chance times the appeal of the intended position.
    """

    def __init__(self) -> None:
        self._shown, self._clicks = np.zeros((2, _POSITIONS, _POSITIONS))
        self._examples = self._reordered = 0

    def add(self, logged: Logged, clicks: Floats) -> None:
        order = positions_by_id(logged.example.actions)
        intended = np.array([order[str(entry.id)] for entry in logged.example.ranking or ()])
        self._examples += 1
        (moved,) = np.nonzero(intended != np.arange(len(intended)))
        if len(moved) and (len(moved) != 2 or intended[moved].tolist() != moved[::-1].tolist()):
            self._reordered += 1
        else:
            (places,) = np.nonzero(np.maximum(intended, np.arange(len(intended))) < _POSITIONS)
            self._shown[intended[places], places] += 1
            self._clicks[intended[places], places] += clicks[places]

    def chances(self) -> Floats:
        moved = self._clicks - np.diag(self._clicks.diagonal())
        known = _leading(moved.sum(axis=0) + moved.sum(axis=1) >= 2 * _LEAST_CLICKS)
        if not known or self._reordered > _MOST_REORDERED * self._examples:
            return np.ones(1)
        shown, clicks, chances = self._shown[:known, :known], self._clicks[:known, :known], np.ones(known)
        for _ in range(_ROUNDS * known):
            appeal = clicks.sum(axis=1) / np.maximum(shown @ chances, 1e-12)
            chances = clicks.sum(axis=0) / np.maximum(appeal @ shown, 1e-12)
        return chances / chances[0]  # type: ignore[no-any-return]
