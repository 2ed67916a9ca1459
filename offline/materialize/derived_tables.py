"""Derived tables, of which no example may see a version that was learnt from its own outcome.

With times, each version is learnt from the log up to a moment, and serves the examples after that. With none, the
users are divided into folds, and each fold is served by a version that was learnt from the others.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.feather

from rankstream.features.candidates.co_visitation import CoVisits
from rankstream.features.candidates.popularity import EventCounts, LearntLeaders
from rankstream.features.candidates.vector_index import VectorIndex
from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Codes, Column, Lists, Numbers, Rows, Vectors, Vocabulary, bounds_of
from rankstream.features.columns.types import Array, DataType, Index
from rankstream.features.graph.tables import DerivedTable, ItemVectors, Query
from rankstream.features.runtime.counter_reads import Snapshot
from rankstream.features.runtime.sources import Search, TableReader, TableSource
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Log
from rankstream.offline.data.visitors import user_folds
from rankstream.offline.materialize.co_visits import learn_co_visits
from rankstream.offline.materialize.item_vectors import learn_item_vectors
from rankstream.offline.materialize.learnt_rows import LearntRows
from rankstream.offline.materialize.observations import Observations
from rankstream.offline.materialize.popular_actions import learn_event_counts, learn_leaders

LEARNERS: dict[type[DerivedTable], Callable[[Any, Observations], LearntRows]] = {
    CoVisits: learn_co_visits,
    EventCounts: learn_event_counts,
    ItemVectors: learn_item_vectors,
    LearntLeaders: learn_leaders,
}
_MOMENTS, _FOLDS = 16, 8
_ROWS_A_CHUNK = 2**14


def write_versions(table: DerivedTable, events: Observations, log: Log, folder: Path) -> None:
    """Learn the versions that `DerivedTables` reads."""
    place = folder / f"{table.name}.versions"
    place.mkdir()
    pyarrow.feather.write_feather(pyarrow.table({"words": events.words}), place / "words")
    if log.timed:
        moments = np.unique(np.quantile(events.times_ms, np.arange(1, _MOMENTS + 1) / _MOMENTS, method="lower"))
        np.save(place / "moments.npy", moments)
        masks = [events.times_ms <= moment for moment in moments]
    else:
        folds = _folds(table, events, log)
        np.save(place / "folds.npy", folds)
        masks = [folds[events.clocks] != fold for fold in range(_FOLDS)]
    for number, is_known in enumerate(masks):
        if is_known.any():
            keys, columns = LEARNERS[type(table)](table, events.where(is_known))
            version = pyarrow.table({"<key>": _combined(keys, len(events.words))} | columns).sort_by("<key>")
            pyarrow.feather.write_feather(version, place / str(number), "uncompressed", chunksize=2**30)


def _folds(table: DerivedTable, events: Observations, log: Log) -> Index:
    folds, has_user = user_folds(log, _FOLDS, table.user if isinstance(table, ItemVectors) else None)
    strangers = events.clocks[(events.context_counts > 0) & ~has_user[events.clocks]]
    if isinstance(table, CoVisits) and len(strangers):
        raise DataError(
            f"{log.moment(strangers[0])} of {log.path} has a history, and no time and no shared.user; {table.name!r} "
            "needs one of those, or it would learn that example's outcome from the user's later histories"
        )
    return folds


def latest_rows(table: DerivedTable, events: Observations) -> Iterator[list[Any]]:
    """The table as learnt from all the events, in chunks for `write_table`."""
    keys, columns = LEARNERS[type(table)](table, events)
    words = pyarrow.array(events.words, pyarrow.string())
    for start in range(0, len(keys[0]), _ROWS_A_CHUNK):
        rows = slice(start, start + _ROWS_A_CHUNK)
        cells = (_with_words(columns[name][rows], kind, words) for name, kind in table.columns.items())
        yield [*(words.take(part[rows]) for part in keys), *cells]


def _with_words(column: Any, kind: DataType, words: Any) -> Any:
    if not (kind.item or kind.size):
        return column
    bounds = bounds_of(column.value_lengths().to_numpy().astype(np.intp))
    items = words.take(column.flatten()) if kind.leaf.kind == "str" else column.flatten()
    return pyarrow.ListArray.from_arrays(bounds.astype(np.int32), items)


def _combined(parts: Sequence[Index], word_count: int) -> Index:
    """One number for each key. It is negative where a part is."""
    numbers = np.ravel_multi_index(tuple(parts), (word_count,) * len(parts), mode="clip")
    return np.where(np.min(parts, axis=0) < 0, -1, numbers)


class _Versions:
    """The versions of one table, mapped from their files."""

    def __init__(self, table: DerivedTable, place: Path) -> None:
        self._table = table
        self._vocabulary = Vocabulary()
        self._vocabulary.encode(pyarrow.feather.read_table(place / "words")["words"].to_pylist())
        self._moments = np.load(place / "moments.npy") if (place / "moments.npy").exists() else None
        self._folds = np.load(place / "folds.npy", mmap_mode="r") if self._moments is None else np.empty(0)
        tables = {int(file.name): pyarrow.feather.read_table(file, memory_map=True) for file in place.glob("[0-9]*")}
        self._rows = {number: rows.to_batches()[0] for number, rows in tables.items() if len(rows)}
        self._indexes: dict[int, VectorIndex] = {}

    def numbers(self, clocks: Index) -> Index:
        """The version that each example sees, or -1."""
        return np.asarray(self._folds[clocks] if self._moments is None else self._moments.searchsorted(clocks) - 1)

    def rows(self, keys: Sequence[Key | None], versions: Index) -> Rows:
        """The row of each key in that key's version."""
        wanted, ids = self._numbered(keys), np.zeros(len(keys), np.intp)
        parts, count = [], 1
        for version in self._rows.keys() & set(np.unique(versions).tolist()):
            known, asking = self._rows[version]["<key>"].to_numpy(), np.flatnonzero(versions == version)
            places = known.searchsorted(wanted[asking]).clip(max=len(known) - 1)
            is_found = known[places] == wanted[asking]
            parts.append(self._rows[version].take(places[is_found]))
            ids[asking[is_found]] = np.arange(count, count := count + len(parts[-1]))
        columns = {
            name: self._column(kind, [part[name] for part in parts]) for name, kind in self._table.columns.items()
        }
        return Rows(ids, _ColumnRows(columns))

    def search(self, column: str, version: int) -> Search:
        """The search of one version's vectors."""
        if version not in self._indexes:
            size, rows = self._table.columns[column].size or 0, self._rows.get(version)
            keys = [self._vocabulary.words[code + 1] for code in rows["<key>"].to_pylist()] if rows else []
            vectors = rows[column].flatten().to_numpy().reshape(-1, size) if rows else []
            self._indexes[version] = VectorIndex.of(size, zip(keys, vectors, strict=True))
        return self._indexes[version].search

    def _numbered(self, keys: Sequence[Any]) -> Index:
        size, code_of = self._table.key_size, self._vocabulary.get
        parts = [keys] if size == 1 else [[key and key[part] for key in keys] for part in range(size)]
        codes = [np.array([code_of(word, 0) for word in words], np.intp) - 1 for words in parts]
        return _combined(codes, len(self._vocabulary) - 1)

    def _column(self, kind: DataType, parts: Sequence[Any]) -> Column:
        """The cells of an unknown key's row, and then those of some parts."""
        if not (kind.item or kind.size):
            return Numbers(np.concatenate([[np.nan], *parts]))
        items: Array = np.concatenate([np.empty(0), *(part.flatten() for part in parts)])
        if kind.size:
            return Vectors(np.append(np.full(kind.size, np.nan), items).astype(np.float32).reshape(-1, kind.size))
        lengths = np.concatenate([[0], *(part.value_lengths() for part in parts)])
        values = Codes(items.astype(np.intp) + 1, self._vocabulary) if kind.leaf.kind == "str" else Numbers(items)
        return Lists(values, bounds_of(lengths), np.arange(len(lengths)) == 0)


class _ColumnRows(Snapshot):
    def __init__(self, columns: dict[str, Column]) -> None:
        super().__init__(columns, np.empty(0))
        self._columns = columns

    def take(self, name: str, ids: Index) -> Column:
        return self._columns[name].take(ids)


class DerivedTables(TableSource):
    """The source of those derived tables that have versions in a folder."""

    def __init__(self, tables: Iterable[DerivedTable], folder: Path) -> None:
        places = {table: folder / f"{table.name}.versions" for table in tables}
        self.versions = {table.name: _Versions(table, place) for table, place in places.items() if place.exists()}

    def resolve(self, queries: Sequence[Query], reader: TableReader) -> Sequence[Rows]:
        assert reader.clocks is not None
        rows = []
        for query in queries:
            versions = self.versions[query.table.name]
            rows.append(versions.rows(query.keys, versions.numbers(reader.clocks)[query.requests()]))
        return rows

    def vector_search(self, table: str, column: str, reader: TableReader, request: int) -> Search:
        assert reader.clocks is not None
        versions = self.versions[table]
        return versions.search(column, int(versions.numbers(reader.clocks)[request]))
