"""The results of a step, kept for each cached table row."""

from collections.abc import Callable

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Buffer, Column, Rows, RowsById, Vectors
from rankstream.features.columns.storage import NumberStorage, ObjectStorage, Storage, VectorStorage
from rankstream.features.compiler.plan import Step


class RowMemo:
    """A wrapper that runs a step once for each cached table row, however many requests name that row."""

    def __init__(self, run: Callable[[Arguments], Column], step: Step) -> None:
        self._run, self._step = run, step
        self._reset(None)

    def _reset(self, store: RowsById | None) -> None:
        self._store = store
        self._positions = Buffer(np.intp)
        self._results: Storage = NumberStorage() if self._step.type.kind == "float" else ObjectStorage()
        self._count = 0

    def run(self, arguments: Arguments) -> Column:
        """The step's column, for which only the rows that are new are computed."""
        assert self._step.memo_anchor is not None
        rows = arguments.frame.column(self._step.memo_anchor)
        assert isinstance(rows, Rows)
        if not len(rows.ids):
            return self._run(arguments)
        if rows.store is not self._store:
            self._reset(rows.store)
        if (short := rows.ids.max() + 1 - self._positions.size) > 0:
            self._positions.extend(np.full(short, -1))
        positions = self._positions.data
        unknown = (positions[rows.ids] < 0).nonzero()[0]
        if len(unknown):
            ids, first = np.unique(rows.ids[unknown], return_index=True)
            before = self._results.nbytes()
            self._keep(self._run(Arguments(arguments.frame, arguments.step, unknown[first])))
            rows.store.memo_bytes += self._results.nbytes() - before + positions.itemsize * len(ids)
            positions[ids] = self._count + np.arange(len(ids))
            self._count += len(ids)
        return self._results.take(positions[rows.ids])

    def _keep(self, column: Column) -> None:
        if isinstance(column, Vectors) and column.matrix.size and isinstance(self._results, ObjectStorage):
            # No annotation says that a vectorized function gives a matrix, so any earlier results move into one.
            earlier, self._results = self._results.take(np.arange(self._count)), VectorStorage(column.matrix.shape[1])
            self._results.append(earlier)
        self._results.append(column)
