"""The learning of a vector for each action, by a truncated SVD of which users had an event on which actions.

The cosine of two vectors is close to that of the two actions' sets of users. They are learnt anew at several moments of
the log, each time from the earlier events alone, and written as the versions of a dated table.
"""

from array import array
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from scipy import sparse
from scipy.sparse.linalg import svds

from rankstream.features.columns.layouts import Vocabulary
from rankstream.features.columns.types import Array, Index
from rankstream.features.counting import event_time_ms
from rankstream.features.graph.tables import ItemVectors
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import ExampleReader, Log, Span
from rankstream.offline.data.visitors import shared_text

_VERSIONS = 16


def write_item_vectors(table: ItemVectors, log: Log, span: Span, file: Path) -> None:
    """Write the versions from the log's start until the span's end, as Parquet with `valid_from`."""
    if not log.timed:
        raise DataError(f"the item vectors {table.name!r} need examples with a timestamp")
    users, actions, events, read = Vocabulary(), Vocabulary(), array("q"), ExampleReader(None, span.known_by)
    for logged in map(read, log.entries(Span(None, span.until))):
        user = shared_text(logged.example.shared or {}, table.user)
        for position, outcomes in logged.outcomes.items() if user else ():
            for outcome in (outcome for outcome in outcomes if outcome.event.casefold() == table.event):
                action = str(logged.example.actions[position].id)
                time_ms = event_time_ms(outcome.timestamp if log.timed else None, logged.clock)
                events.extend((users[user], actions[action], time_ms))
    who, what, times = np.reshape(events, (-1, 3)).T
    known = times[times <= span.until] if span.until else times
    if not len(known):
        raise DataError(
            f"{table.name!r} has nothing to learn from: no example has shared.{table.user} and {table.event!r}"
        )
    size, writer = table.columns["vector"].size or 0, None
    for moment in np.unique(np.quantile(known, np.arange(1, _VERSIONS + 1) / _VERSIONS, method="lower")).tolist():
        codes, vectors = _learnt(who[times <= moment], what[times <= moment], size)
        version = pyarrow.table(
            {
                "action": [actions.words[code] for code in codes.tolist()],
                "valid_from": pyarrow.array(np.full(len(codes), moment), pyarrow.timestamp("ms", "UTC")),
                "vector": pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), size).cast(
                    pyarrow.list_(pyarrow.float32())
                ),
            }
        )
        writer = writer or pyarrow.parquet.ParquetWriter(file, version.schema)
        writer.write_table(version)
    assert writer
    writer.close()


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
