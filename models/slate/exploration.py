"""How a position's action is drawn. The request's id is the only source of chance."""

import hashlib
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from rankstream.features.columns.types import Floats, Index
from rankstream.models.wire.messages import Id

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
    def _epsilon(self) -> float:
        return 0 if not self.is_on else _EPSILON if self.epsilon is None else self.epsilon

    def chances(self, utilities: Floats) -> Floats:
        """The chance of each of one position's candidates. The first of equals is the best."""
        if self.policy == "softmax":
            weights = np.exp((utilities - utilities.max()) / self.temperature)
            return weights / weights.sum()  # type: ignore[no-any-return]
        chances = np.full(len(utilities), self._epsilon / len(utilities))
        chances[utilities.argmax()] += 1 - self._epsilon
        return chances

    def draw(self, utilities: Floats, uniform: float) -> tuple[int, float]:
        """One candidate, and its chance."""
        chances = self.chances(utilities)
        running = chances.cumsum()
        chosen = int(running.searchsorted(uniform * running[-1]))
        return chosen, min(1.0, float(chances[chosen]))

    def order(self, utilities: Floats, count: int, request_id: Id) -> tuple[Index, Floats | None]:
        """An order and its chances, distributed as `count` draws in a row would be, for a fraction of their cost."""
        if self.policy == "softmax":
            # Sorting with Gumbel noise is drawing from a softmax without replacement.
            logits = (utilities - utilities.max(initial=-np.inf)) / self.temperature
            order = (np.log(-np.log(uniforms(request_id, len(logits)))) - logits).argsort(kind="stable")
            rests = np.logaddexp.accumulate(logits[order][::-1])[::-1]
            return order[:count], np.exp(logits[order] - rests)[:count]
        order = (-utilities).argsort(kind="stable")
        if not self.is_on:
            return order[:count], None
        count, epsilon, left = min(count, len(order)), self._epsilon, order.tolist()
        sizes, (explores, picks) = len(left) - np.arange(count), uniforms(request_id, 2 * count).reshape(-1, 2).T
        ranks = np.where(explores < epsilon, picks * sizes, 0).astype(int)
        chances = np.minimum(1, epsilon / sizes + (1 - epsilon) * (ranks == 0))
        return np.array(list(map(left.pop, ranks.tolist())), np.intp), chances
