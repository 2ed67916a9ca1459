"""One request's selection of candidates: the best of each source that are not left out."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain, filterfalse, islice, zip_longest
from typing import Any

from rankstream.features.graph.candidates import DEPTH, Found

_DEEPEST = 8_000
"""The most actions that a source is searched for, where filters leave out nearly all."""
_FIRST_LOOKAHEAD, _GROWTH = 1.25, 4


class _Source:
    def __init__(self, found: Found, size: int) -> None:
        self.size, self._ids, self._search_deeper = size, found.ids, found.search_deeper

    def best(self, count: int, barred: Collection[str | None]) -> list[Any]:
        """So many of its first ids, or as many as it has."""
        while True:
            ids = list(islice(filterfalse(barred.__contains__, self._ids), count))
            if len(ids) == count or not self._go_deeper():
                return ids

    def _go_deeper(self) -> bool:
        if self._search_deeper is None:
            return False
        depth = min(_GROWTH * max(1, len(self._ids)), _DEEPEST)
        self._ids = self._search_deeper(depth)
        if len(self._ids) < depth or depth == _DEEPEST:
            self._search_deeper = None
        return True


class Selection:
    """The sources of one request, with what is known of the actions that may not be shown."""

    def __init__(self) -> None:
        self._sources: dict[str, _Source] = {}
        self.excluded: set[str | None] = set()
        self.filtered: set[str] = set()
        """The actions that a source has found and a filter has removed."""
        self._barred: set[str | None] = {None}
        self._judged: set[str] = set()
        self._lookahead = _FIRST_LOOKAHEAD

    def add_source(self, name: str, found: Found, size: int, places: int) -> None:
        """Add a source. It gives more than its `size` to a request that has more `places` to fill."""
        self._sources[name] = _Source(found, max(size, min(places, DEPTH)))

    def exclude(self, ids: Iterable[str | None]) -> None:
        """Leave out these actions."""
        self.excluded.update(ids)
        self._barred |= self.excluded

    def unjudged(self) -> list[str]:
        """The actions that the filters should judge next. There are none once all the candidates have passed."""
        ids: list[str] = []
        for source in self._sources.values():
            if not self._judged.issuperset(source.best(source.size, self._barred)):
                ids += source.best(round(source.size * self._lookahead), self._barred)
        self._lookahead *= _GROWTH
        return list(filterfalse(self._judged.__contains__, dict.fromkeys(ids)))

    def judge(self, ids: Sequence[str], removed: Collection[str]) -> None:
        """Take the filters' verdict on some actions."""
        self._judged.update(ids)
        self.filtered.update(removed)
        self._barred.update(removed)

    def by_source(self, whole: bool = False) -> dict[str, list[str]]:
        """The candidates that each source gives. A `whole` list goes on with those that are beyond its size."""
        return {
            name: source.best(DEPTH if whole else source.size, self._barred) for name, source in self._sources.items()
        }

    def candidates(self) -> list[str]:
        """The union of those: each source's first, then each one's second, and so on."""
        in_turns = dict.fromkeys(chain.from_iterable(zip_longest(*self.by_source().values())))
        in_turns.pop(None, None)
        return list(in_turns)
