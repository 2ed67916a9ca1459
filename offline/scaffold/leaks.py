"""The search for fields of a log's actions that leak the outcome, by the test that training applies to features."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rankstream.features.columns.layouts import object_array
from rankstream.offline.training.diagnosis import leak_evidence

Path = tuple[str, ...]

_MOST_CELLS = 1_000_000


class LeakSample:
    """The first shown actions of a log, with their rewards."""

    def __init__(self) -> None:
        self._cells: dict[Path, dict[int, Any]] = defaultdict(dict)
        self._labels, self._groups, self._size = list[float](), list[int](), 0

    def add(self, example: int, actions: Sequence[Mapping[str, Any]], rewards: Sequence[float]) -> None:
        """Add one example's shown actions, if there is still room."""
        for action, reward in zip(actions, rewards, strict=True) if self._size < _MOST_CELLS else ():
            for path, value in _leaves(action, ()):
                self._cells[path][len(self._labels)] = value
                self._size += 1
            self._labels.append(reward)
            self._groups.append(example)

    def leaks(self) -> dict[Path, str]:
        """The fields that leak, each with its evidence."""
        labels, groups, found = np.array(self._labels), np.array(self._groups), {}
        for path, cells in self._cells.items():
            values = [cells.get(row) for row in range(len(labels))]
            is_number = all(isinstance(value, int | float) for value in cells.values())
            column = np.array(values, float) if is_number else object_array(list(map(str, values)))
            missing = np.isnan(column) if is_number else np.array([value is None for value in values])
            if path != ("id",) and (evidence := leak_evidence(column, missing, labels, groups)):
                found[path] = evidence
        return found


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(inner, (*path, name))
    elif value not in (None, []):
        yield path, value
