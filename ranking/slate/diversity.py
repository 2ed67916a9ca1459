"""The values by which actions are alike: codes for a cap, and sets or vectors for maximal marginal relevance."""

from typing import Any

import numpy as np

from rankstream.features.columns.layouts import Codes, Column, Lists, Objects, Vectors, Vocabulary, bounds_of
from rankstream.features.columns.types import Floats, Index


def codes_of(column: Column) -> Index:
    """A code for each value, which is 0 where it is missing."""
    return column.codes if isinstance(column, Codes) else Vocabulary().encode(column.texts()).codes


class Sets:
    """A set of codes for each action. Action `i` has the sorted `codes` from `bounds[i]` up to `bounds[i + 1]`."""

    def __init__(self, codes: Index, bounds: Index) -> None:
        self.codes, self.bounds = codes, bounds

    def __getitem__(self, rows: slice) -> "Sets":
        return Sets(self.codes, self.bounds[rows.start : rows.stop + 1])


def likeness_values(column: Column) -> Sets | Floats:
    """Vectors of length 1 for embeddings and lists of floats, and sets for anything else."""
    if isinstance(column, Codes):
        return Sets(column.codes[column.codes != 0], bounds_of(column.codes != 0))
    if not (isinstance(column, Lists) and isinstance(column.items, Codes)):
        values = () if isinstance(column, Vectors) else column.objects()
        if isinstance(column, Vectors) or any(map(_is_vector, values)):
            vectors = np.nan_to_num(np.where(column.missing()[:, None], 0, column.vectors())).astype(float)
            unit: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
            return unit
        column = Objects([value if isinstance(value, tuple | frozenset) else (value,) for value in values]).lists()
    codes = codes_of(column.items)
    width = codes.max(initial=0) + 1
    rows, codes = np.divmod(np.unique((column.owner * width + codes)[codes != 0]), width)
    return Sets(codes, rows.searchsorted(np.arange(len(column.bounds))))


def _is_vector(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, tuple) and bool(value) and type(value[0]) is float)
