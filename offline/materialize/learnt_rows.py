"""The rows of a derived table, as its learner gives them."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow

from rankstream.features.columns.layouts import bounds_of
from rankstream.features.columns.types import Index


class LearntRows(NamedTuple):
    """Some rows. A key's parts, and the items of a list of text, are codes of the observations' words."""

    keys: list[Index]
    """The codes of each part of the key."""
    columns: dict[str, Any]
    """Each column as an Arrow array."""


def ranked_lists(scores: Any, most: int | None = None) -> LearntRows:
    """A sparse matrix's rows as `actions` and `scores`, the best first. The lower code wins a tie."""
    lengths = np.diff(scores.indptr)
    scores.sort_indices()
    owners = np.arange(len(lengths)).repeat(lengths)
    order = np.lexsort((-scores.data, owners))
    if most:
        order = order[np.arange(len(order)) - scores.indptr[owners] < most]
        lengths = np.minimum(lengths, most)
    keys = np.flatnonzero(lengths)
    bounds = bounds_of(lengths[keys].astype(np.intp))
    columns = {"actions": scores.indices[order].astype(np.int32), "scores": scores.data[order].astype(np.float32)}
    return LearntRows([keys], {name: pyarrow.LargeListArray.from_arrays(bounds, of) for name, of in columns.items()})
