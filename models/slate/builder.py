"""One request while its ranking is built: what the rules have said, and which actions may come next."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy, deepcopy
from typing import Any, NamedTuple

import numpy as np

from rankstream.features.columns.layouts import Objects, Vocabulary
from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.columns.values import to_texts
from rankstream.models.wire.messages import AnyRequest, Id

DIVERSIFIED = 200
"""The number of entries at the top that count for likeness, which bounds its cost."""


class FrequencyCap:
    """A limit on how often one value may occur in a window of the ranking."""

    def __init__(self, values: Sequence[Any], count: int, window: int | None, relax: bool) -> None:
        self.relax, self._count = relax, count
        self._codes = Vocabulary().encode(to_texts(values)).codes
        self._counts = np.zeros(len(values) + 1, int)
        self._latest: deque[int] = deque()
        self._looks_back = window - 1 if window else len(values)

    def allows(self) -> Array:
        """Whether each action may come next."""
        return self._counts[self._codes] < self._count

    def note(self, action: int) -> None:
        """Count an action that has been placed."""
        self._latest.append(code := self._codes[action])
        self._counts[code] += 1
        if len(self._latest) > self._looks_back:
            self._counts[self._latest.popleft()] -= 1
        self._counts[0] = 0  # A missing value is like no other.


class MarginalRelevance:
    """Each action's `likeness` to the most alike of those that have been placed."""

    def __init__(self, values: Sequence[Any], weight: float) -> None:
        self.odds, self.likeness = weight / (1 - weight), np.zeros(len(values))
        self._vectors, self._noted = None, 0
        if any(isinstance(v, np.ndarray) or (isinstance(v, tuple) and v and type(v[0]) is float) for v in values):
            vectors = np.nan_to_num(Objects(values).vectors()).astype(float)
            self._vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
            return
        words = Vocabulary()
        sets = [{*to_texts(list(v) if isinstance(v, tuple | frozenset) else [v])} - {None} for v in values]
        self._sizes = np.array(list(map(len, sets)))
        owner = np.arange(len(sets)).repeat(self._sizes)
        codes = words.encode([word for members in sets for word in members]).codes
        self._codes = np.split(codes, self._sizes.cumsum())
        self._holders = np.split(owner[codes.argsort()], np.bincount(codes, minlength=len(words)).cumsum())

    def note(self, action: int) -> None:
        """Raise the likenesses for an action that has been placed."""
        self._noted += 1
        if self._noted > DIVERSIFIED:
            return
        if self._vectors is not None:
            alike = self._vectors @ self._vectors[action]
        else:
            sharing = np.concatenate([self._holders[code] for code in (0, *self._codes[action].tolist())])
            common = np.bincount(sharing, minlength=len(self._sizes))
            alike = common / np.maximum(self._sizes + self._sizes[action] - common, 1)
        np.maximum(self.likeness, alike, out=self.likeness)


class Choice(NamedTuple):
    """One place to fill."""

    slot: Id | None
    layer: int
    candidates: Index
    utilities: Floats


class SlateBuilder:
    """One request's ranking while it is built.

    `utility` starts as the scores, and is NaN for an action that may not be shown.

    It has a layer for each kind of slot that features tell apart. `layers` gives each slot's.
    """

    def __init__(self, request: AnyRequest, scores: Floats, layers: Sequence[int]) -> None:
        self.request, self.size = request, len(request.actions)
        self.utility = scores.reshape(max(layers, default=0) + 1, self.size).astype(float)
        self.claims: list[tuple[int, Array]] = []
        """The claims of the pins: each a position, and the actions that may have it."""
        self.caps: list[FrequencyCap] = []
        self.diversifiers: list[MarginalRelevance] = []
        self._layers = layers
        self._left = np.ones(self.size, bool)

    @property
    def is_static(self) -> bool:
        """Whether a choice changes nothing for the later ones but that its action is gone."""
        return not (self.claims or self.caps or self.diversifiers or self.request.slots is not None)

    def copy(self) -> "SlateBuilder":
        """A copy for another draw."""
        twin = copy(self)
        twin._left, twin.caps, twin.diversifiers = deepcopy((self._left, self.caps, self.diversifiers))
        return twin

    def among(self, ids: Iterable[Id | None]) -> Array:
        """Whether each action has one of these ids."""
        wanted = set(map(str, ids))
        return np.array([str(action.id) in wanted for action in self.request.actions], bool)

    def choices(self) -> Iterator[Choice]:
        """Each place to fill. Call `take` before asking for the next. A slot that nothing fits is passed over."""
        slots, taken, limit = self.request.slots, 0, self.request.top_k
        present, pins = ~np.isnan(self.utility), self.pins()
        scale = np.ptp(self.utility[present]) or 1 if self.diversifiers and present.any() else 0
        for position in range(self.size if slots is None else len(slots)):
            if taken == limit:
                return
            layer, slot = self._layer(position), slots[position] if slots else None
            candidates = self._candidates(position, self._left & (self.fits(position) if slot else present[0]), pins)
            if len(candidates):
                utilities = self.utility[layer, candidates]
                for diversifier in self.diversifiers:
                    utilities -= diversifier.odds * scale * diversifier.likeness[candidates]
                yield Choice(slot and (position if slot.id is None else slot.id), layer, candidates, utilities)
                taken += 1
            elif slots is None:
                return

    def take(self, action: int) -> None:
        """Place an action in the position that `choices` has just given."""
        self._left[action] = False
        for cap in self.caps:
            cap.note(action)
        for diversifier in self.diversifiers:
            diversifier.note(action)

    def _layer(self, position: int) -> int:
        return self._layers[position] if position < len(self._layers) else 0

    def fits(self, position: int) -> Array:
        """Whether the filters and the slot allow each action in this position."""
        slots = self.request.slots
        fits: Array = ~np.isnan(self.utility[self._layer(position)])
        return fits & self.among(slots[position].allowed) if slots and slots[position].allowed is not None else fits

    def pins(self) -> dict[int, int]:
        """The pinned action of each position. The first claim on a position or an action wins."""
        pins: dict[int, int] = {}
        for position, matches in self.claims:
            places = self.request.top_k if self.request.slots is None else len(self.request.slots)
            if places is not None and position >= places:
                continue
            layer = self._layer(position)
            fits = matches[layer] & self.fits(position)
            fits[list(pins.values())] = False
            if fits.any() and position not in pins:
                pins[position] = int(np.where(fits, self.utility[layer], -np.inf).argmax())
        return dict(sorted(pins.items()))

    def _candidates(self, position: int, possible: Array, pins: dict[int, int]) -> Index:
        if position in pins:
            return np.array([pins.pop(position)])
        if pins:
            possible[list(pins.values())] = False
        for relaxed in (False, True):
            free = possible
            for cap in self.caps:
                free = free if relaxed and cap.relax else free & cap.allows()
            if len(candidates := free.nonzero()[0]):
                return candidates
        # A ranking that is too short to reach a pin's position ends with it.
        return np.array([pins.pop(next(iter(pins)))]) if pins and self.request.slots is None else candidates
