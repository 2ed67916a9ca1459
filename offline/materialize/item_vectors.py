"""The learning of a vector for each action, by a truncated SVD of which users had an event on which actions.

The cosine of two vectors is close to that of the two actions' sets of users.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow
from scipy import sparse
from scipy.sparse.linalg import svds

from rankstream.features.columns.types import Array, Index
from rankstream.features.graph.tables import ItemVectors
from rankstream.offline.data.log import Log, Span
from rankstream.offline.data.logged import ExampleReader, with_earning_actions
from rankstream.offline.data.visitors import shared_text
from rankstream.offline.materialize.learnt_rows import LearntRows
from rankstream.offline.materialize.observations import Observation, Observations, observed


def observed_by_user(table: ItemVectors, log: Log, span: Span) -> Iterator[Observation]:
    """The table's events from the log's start until the span's end, each with its user."""
    read = ExampleReader(None, span.known_by)
    for logged in map(with_earning_actions, map(read, log.entries(Span(None, span.until)))):
        user = shared_text(logged.example.shared or {}, table.user)
        if user:
            yield from observed(logged, table.event, [(user,)] * len(logged.example.actions))


def learn_item_vectors(table: ItemVectors, events: Observations) -> LearntRows:
    """The vector of each action that has an event."""
    size = table.columns["vector"].size or 0
    codes, vectors = _learnt(events.contexts, events.actions, size)
    bounds = np.arange(len(codes) + 1) * size
    return LearntRows([codes], {"vector": pyarrow.LargeListArray.from_arrays(bounds, vectors.ravel())})


def _learnt(users: Index, actions: Index, size: int) -> tuple[Index, Array]:
    (_, rows), (codes, columns) = (np.unique(values, return_inverse=True) for values in (users, actions))
    matrix = sparse.csr_array((np.ones(len(rows)), (rows, columns))).sign()
    # So that neither a user who likes everything nor an action that everyone likes decides the directions.
    for axis in (1, 0):
        matrix = matrix.multiply(np.expand_dims(matrix.sum(axis=axis) ** -0.25, axis)).tocsr()
    if min(matrix.shape) <= size + 1:
        _, strengths, directions = np.linalg.svd(matrix.toarray(), full_matrices=False)
    else:
        _, strengths, directions = svds(matrix, size, v0=np.random.default_rng(0).random(min(matrix.shape)))
    vectors = np.zeros((len(codes), size), np.float32)
    vectors[:, : len(strengths)] = (directions.T * strengths)[:, :size]
    return codes, vectors
