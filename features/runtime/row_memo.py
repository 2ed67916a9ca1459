"""Results that are kept for each cached table row."""

from collections.abc import Callable
from functools import partial

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Block, Buffer, Column, Numbers, Rows, RowsById, Spans, Vectors
from rankstream.features.columns.storage import (
    BlockStorage,
    NumberStorage,
    ObjectStorage,
    SpanStorage,
    Storage,
    VectorStorage,
    storage_for,
)
from rankstream.features.columns.types import Index
from rankstream.features.compiler.plan import Step
from rankstream.features.kernels import Integers, Out, kernel
from rankstream.features.transforms.matches import Leaves
from rankstream.features.transforms.terms import Terms


class RowMemo:
    """The results of one computation for the rows of one table, each computed once however many requests name it."""

    def __init__(self, new_storage: Callable[[], Storage] = ObjectStorage) -> None:
        self._new_storage = new_storage
        self._reset(None)

    def _reset(self, store: RowsById | None) -> None:
        self._store, self._results = store, self._new_storage()
        self._positions = Buffer(np.intp)
        self._count = 0

    def results(self, rows: Rows, compute: Callable[[Index], Column]) -> Column:
        """A result for each row. `compute` is given the positions in `rows` of those that are new."""
        if rows.store is not self._store:
            self._reset(rows.store)
        positions = np.empty(len(rows.ids), np.intp)
        if _look_up(self._positions.data, self._positions.size, rows.ids, positions):
            self._positions.extend(np.full(max(0, rows.ids.max() + 1 - self._positions.size), -1))
            unknown = (positions < 0).nonzero()[0]
            ids, first = np.unique(rows.ids[unknown], return_index=True)
            before = self._results.nbytes()
            self._keep(compute(unknown[first]))
            rows.store.memo_bytes += self._results.nbytes() - before + positions.itemsize * len(ids)
            self._positions.data[ids] = self._count + np.arange(len(ids))
            self._count += len(ids)
            positions = self._positions.data[rows.ids]
        return self._results.take(positions)

    def _keep(self, column: Column) -> None:
        """No annotation says what a vectorized function gives, so the storage follows its results."""
        storage = self._results
        if isinstance(column, Spans) and not self._count:
            storage = self._results = SpanStorage(column.values.dtype)
        elif isinstance(column, Block) and not self._count:
            storage = self._results = BlockStorage(column.height)
        elif isinstance(column, Numbers) and not self._count:
            storage = NumberStorage()
        elif isinstance(storage, NumberStorage) and not isinstance(column, Numbers):
            storage = ObjectStorage()
        if isinstance(column, Vectors) and column.matrix.size and isinstance(storage, ObjectStorage):
            storage = VectorStorage(column.matrix.shape[1])
        if storage is not self._results:
            storage.append(self._results.whole())
            self._results = storage
        storage.append(column)


def memoized(run: Callable[[Arguments], Column], step: Step) -> Callable[[Arguments], Column]:
    """A runner of a step that depends on one table row alone, which computes only the rows that are new."""
    gives_words = isinstance(step.op, Leaves | Terms) and step.type.leaf.kind == "str"
    memo, anchor = RowMemo(partial(storage_for, step.type) if gives_words else ObjectStorage), step.memo_anchor
    assert anchor is not None

    def run_new_rows(arguments: Arguments) -> Column:
        rows = arguments.frame.column(anchor)
        assert isinstance(rows, Rows)
        if not arguments.size:
            return run(arguments)
        return memo.results(rows, lambda new: run(arguments.frame.arguments(step, new)))

    return run_new_rows


@kernel
def _look_up(known: Integers, size: int, ids: Integers, positions: Out[Integers]) -> int:
    """The position of each row id's result, or -1, and how many have none."""
    unknown = 0
    for at, row_id in enumerate(ids):
        positions[at] = known[row_id] if row_id < size else -1
        unknown += positions[at] < 0
    return unknown
