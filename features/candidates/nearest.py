"""The source that finds the actions whose vectors are nearest to a request's."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from rankstream.features.candidates.vector_index import VectorIndex, is_usable
from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Objects
from rankstream.features.columns.types import ANY, DataType
from rankstream.features.errors import GraphError
from rankstream.features.graph.candidates import DEPTH, NOTHING, CandidateSource, Declaring, Found, SourceNodes
from rankstream.features.graph.nodes import Node, Op, apply, caller, require
from rankstream.features.graph.sources import ColumnBlob
from rankstream.features.graph.tables import LiveTable, TableColumn
from rankstream.features.transforms.vectors import cosine_similarity

_SPARE = 20
"""How many neighbours are listed beyond a source's size, since a history's own actions are among the nearest."""


@dataclass(frozen=True, eq=False)
class Nearest(CandidateSource):
    """A source of the actions whose vectors in a table's `column` are nearest to a request's. The score is the cosine.

    >>> candidates(alike=Nearest(mean(seen.vector), films.column("vector"), size=1))
    ['c']
    """

    vector: Node
    column: TableColumn
    _: KW_ONLY
    size: int = 50

    def declare(self, graph: Declaring, name: str) -> SourceNodes:
        if not isinstance(self.column, TableColumn) or self.column.table.key_size != 1:
            raise GraphError(f"{caller()}: Nearest takes a column of a table by action, such as items.column('vector')")
        table, column = self.column
        length = table.columns[column].size
        if not length:
            raise GraphError(f"{caller()}: Nearest needs an Embedding, and {table.name}.{column} is none")
        # Looking up any row makes the table's source check that it is current.
        inputs = [self.vector, table[""][column]]
        if not isinstance(table, LiveTable):
            blob = IndexBlob(f"index.{table.name}.{column}", VectorIndex.from_bytes, table.name, column, length)
            inputs.append(apply(blob))
        found = apply(VectorSearch(table.name, column, length, min(self.size + _SPARE, DEPTH)), *inputs)
        return SourceNodes.of(graph, name, found, cosine_similarity(self.vector, table[graph.action.id][column]))


@dataclass(frozen=True)
class IndexBlob(ColumnBlob):
    """An op that gives the `VectorIndex` of a table's column."""

    length: int

    def build(self, cells: Iterable[tuple[Any, Any]], revision: int) -> bytes:
        return VectorIndex.of(self.length, cells).to_bytes()


@dataclass(frozen=True)
class VectorSearch(Op):
    """An op that searches a table's vectors: in its source's index if its rows change, or else in the package's."""

    table_name: str
    column: str
    length: int
    count: int

    def result_type(self, *inputs: DataType) -> DataType:
        require("Nearest", inputs[0], ("embedding", "list"), "a vector")
        if inputs[0].size not in (None, self.length):
            raise GraphError(f"Nearest is given {inputs[0]}, and {self.table_name}.{self.column} has {self.length}")
        return ANY

    def run(self, arguments: Arguments) -> Column:
        vectors = arguments.aligned(0, arguments.column(0).vectors(self.length))
        reader, results = arguments.frame.reader, [NOTHING] * len(vectors)
        for request in np.flatnonzero(is_usable(vectors)).tolist():
            search = reader.sources[self.table_name].vector_search(self.table_name, self.column, reader, request)
            if search is None and len(arguments.types) > 2:
                search = arguments.column(2).objects()[0].search
            if search:
                ids = search(vectors[request], self.count)
                results[request] = Found(ids, np.ones(len(ids)), partial(search, vectors[request]))
        return Objects(results)
