"""One request while its ranking is built, with what the rules have said of it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankstream.features.columns.actions import id_texts
from rankstream.features.columns.types import Array, Floats, Index
from rankstream.ranking.messages.requests import Id, RankedRequest
from rankstream.ranking.slate import placement
from rankstream.ranking.slate.diversity import Sets

_NO_INTEGERS, _NO_FLOATS = np.empty(0, np.intp), np.empty(0)
_NO_ROWS, _NO_FLAGS, _NO_VECTORS = np.empty((0, 2), np.intp), np.empty((0, 0), bool), np.empty((0, 0))
_NO_DIVERSITY = (_NO_INTEGERS, _NO_ROWS, _NO_VECTORS, _NO_INTEGERS, _NO_FLOATS)


class FrequencyCap(NamedTuple):
    """A limit on how often one code may occur among an entry and the `looks_back` entries above it."""

    codes: Index
    limit: int
    looks_back: int
    relax: bool


class MarginalRelevance(NamedTuple):
    """A penalty on an action's likeness to those above it, in proportion to the `odds` of its weight."""

    values: Sets | Floats
    odds: float


class SlateBuilder:
    """One request's ranking while it is built.

    `utility` starts as the scores, and is NaN for an action that may not be shown.

    It has a layer for each kind of slot that features tell apart. `layers` gives each slot's.
    """

    def __init__(self, request: RankedRequest, scores: Floats, layers: Sequence[int]) -> None:
        self.request, self.size = request, len(request.actions)
        self.utility = scores.reshape(max(layers, default=0) + 1, self.size).astype(float)
        self.claims: list[tuple[int, Array]] = []
        """The claims of the pins: each a position, and the actions that may have it."""
        self.caps: list[FrequencyCap] = []
        self.diversifiers: list[MarginalRelevance] = []
        self._layers = layers

    @property
    def is_static(self) -> bool:
        """Whether a choice changes nothing for the later ones but that its action is gone."""
        return not (self.claims or self.caps or self.diversifiers or self.request.slots is not None)

    def among(self, ids: Iterable[Id | None]) -> Array:
        """Whether each action has one of these ids."""
        wanted = set(id_texts(ids))
        return np.array([text in wanted for text in id_texts(self.request.actions.ids)], bool)

    def fill(
        self, limit: int, settings: tuple[float, float], draws: Floats = _NO_FLOATS, forced: Index = _NO_INTEGERS
    ) -> tuple[Index, Floats, list[Id | None], list[int]]:
        """The action, the chance, the slot and the layer of each entry, where a slot that nothing fits is passed over.

        `settings` are an exploration's, and it needs a draw for each entry. With `forced` actions, it gives their
        chances. With neither, the chances mean nothing.
        """
        slots, caps = self.request.slots, self.caps
        assert {len(draws), len(forced)} <= {0, limit}
        layers, allowed = _NO_INTEGERS, _NO_FLAGS
        if slots:
            layers, allowed = (np.array(list(map(of, range(len(slots))))) for of in (self._layer, self.fits))
        pins = np.array(list(self.pins().items()), np.intp).reshape(-1, 2) if self.claims else _NO_ROWS
        cap_codes = limits = _NO_ROWS
        if caps:
            cap_codes = np.array([cap.codes for cap in caps])
            limits = np.array([(cap.limit, cap.looks_back, int(cap.relax)) for cap in caps], np.intp)
        diversity = self._diversity() if self.diversifiers else _NO_DIVERSITY
        entries, chances = np.empty((2, limit), np.intp), np.empty(limit)
        rules: Any = (self.utility, layers, allowed, slots is not None, pins, cap_codes, limits, *diversity)
        choices: Any = (*settings, draws, forced, entries, chances)
        count = placement.fill(*rules, *choices)
        positions = entries[1, :count].tolist() if slots else []
        names = [at if slots[at].id is None else slots[at].id for at in positions] if slots else []
        return entries[0, :count], chances[:count], names, list(map(self._layer, positions))

    def _diversity(self) -> tuple[Index, Index, Floats, Index, Floats]:
        """The diversifiers' values side by side, with those of sets first."""
        codes, bounds, vectors, edges = _NO_INTEGERS, list[Index](), _NO_VECTORS, [0]
        diversifiers = sorted(self.diversifiers, key=lambda diversifier: not isinstance(diversifier.values, Sets))
        for values, _ in diversifiers:
            if isinstance(values, Sets):
                bounds.append(values.bounds + len(codes) if len(codes) else values.bounds)
                codes = np.concatenate([codes, values.codes]) if len(codes) else values.codes
            else:
                vectors = np.hstack([vectors, values]) if vectors.size else values
                edges.append(edges[-1] + values.shape[1])
        odds = np.array([diversifier.odds for diversifier in diversifiers], np.float64)
        return (
            codes,
            np.array(bounds) if bounds else _NO_ROWS,
            vectors if vectors.size else np.empty((self.size, 0)),
            np.array(edges),
            odds,
        )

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
