"""The counting of the most popular actions in a log."""

from typing import Any

import numpy as np
import pyarrow
from scipy import sparse

from rankstream.features.graph.candidates import DEPTH
from rankstream.offline.materialize.learnt_rows import LearntRows, ranked_lists
from rankstream.offline.materialize.observations import Observations


def learn_leaders(table: object, events: Observations) -> LearntRows:
    """Each group's actions with the most events."""
    return ranked_lists(_counts(events), DEPTH)


def learn_event_counts(table: object, events: Observations) -> LearntRows:
    """The number of events of each group and action."""
    counts = _counts(events).tocoo()
    return LearntRows(list(counts.coords), {"count": pyarrow.array(counts.data)})


def _counts(events: Observations) -> Any:
    size = len(events.words)
    return sparse.csr_array((np.ones(len(events.contexts)), (events.contexts, events.paired_actions)), (size, size))
