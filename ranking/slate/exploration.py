"""How a position's action is drawn. The request's id is the only source of chance."""

import hashlib
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from rankstream.features.columns.sorting import descending_order
from rankstream.features.columns.types import Floats, Index
from rankstream.features.kernels import Doubles, Integers, Out, kernel
from rankstream.ranking.messages.requests import Id

_EPSILON = 0.05


def uniforms(request_id: Id, count: int) -> Floats:
    """Numbers between 0 and 1 that follow from a request's id, the same in every process and every release."""
    stream = hashlib.shake_128(b"exploration/" + str(request_id).encode(errors="surrogatepass")).digest(8 * count)
    return ((np.frombuffer(stream, "<u8") >> 12) + 0.5) / 2**52  # type: ignore[no-any-return]


class Exploration(Struct, frozen=True, forbid_unknown_fields=True):
    """The settings by which a ranking sometimes departs from the order of the scores."""

    policy: Literal["none", "epsilon-greedy", "softmax"] | None = None
    epsilon: Annotated[float, Meta(ge=0, le=1)] | None = None
    """The chance, at each position, of drawing evenly from the allowed actions instead of taking the best."""
    temperature: Annotated[float, Meta(ge=1e-9)] | None = None
    """An action's chance is in proportion to exp(score / temperature)."""

    def __post_init__(self) -> None:
        if self.policy is None and (self.epsilon, self.temperature) != (None, None):
            raise ValueError("set exploration.policy too: epsilon-greedy or softmax")
        if self.policy == "softmax" and self.temperature is None:
            raise ValueError("softmax needs exploration.temperature, on the scale of the scores")

    @property
    def is_on(self) -> bool:
        """Whether a ranking depends on chance."""
        return self.policy not in (None, "none")

    @property
    def settings(self) -> tuple[float, float]:
        """The epsilon and the temperature, of which the one that does not apply is 0."""
        if self.policy == "softmax":
            return 0.0, float(self.temperature or 0)
        return 0.0 if not self.is_on else _EPSILON if self.epsilon is None else float(self.epsilon), 0.0

    def order(self, utilities: Floats, count: int, request_id: Id) -> tuple[Index, Floats | None]:
        """An order of the actions that are not NaN, and its chances. It is distributed as `count` draws would be."""
        epsilon, temperature = self.settings
        (present,) = (utilities == utilities).nonzero()
        bounds, chances = np.array((0, len(present))), np.empty(count := min(count, len(present)))
        if temperature:
            # Sorting with Gumbel noise is drawing from a softmax without replacement.
            logits = (utilities[present] - utilities[present].max(initial=-np.inf)) / temperature
            order = descending_order(logits - np.log(-np.log(uniforms(request_id, len(logits)))), bounds)
            _softmax_chances(logits, order, chances)
        else:
            order = descending_order(utilities[present], bounds)
            if self.is_on:
                _explore(epsilon, uniforms(request_id, 2 * count), order, chances)
        return present[order[:count]], chances if self.is_on else None


@kernel
def _softmax_chances(logits: Doubles, order: Integers, chances: Out[Doubles]) -> None:
    rest = -np.inf
    for position in range(len(order) - 1, -1, -1):
        rest = np.logaddexp(rest, logits[order[position]])
        if position < len(chances):
            chances[position] = np.exp(logits[order[position]] - rest)


@kernel
def _explore(epsilon: float, draws: Doubles, order: Out[Integers], chances: Out[Doubles]) -> None:
    """Each position has two draws: whether to explore, and if so which of the remaining actions moves up."""
    for position in range(len(chances)):
        left = len(order) - position
        rank = min(int(draws[2 * position + 1] * left), left - 1) if draws[2 * position] < epsilon else 0
        for at in range(position + rank, position, -1):
            order[at], order[at - 1] = order[at - 1], order[at]
        chances[position] = min(1.0, epsilon / left + (1 - epsilon) * (rank == 0))
