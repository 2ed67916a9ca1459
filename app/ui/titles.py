"""Readable names for actions, from a column of a table that is keyed by their ids."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from rankstream.features.columns.types import data_type
from rankstream.features.compiler.planner import check_graph
from rankstream.features.errors import RankstreamError
from rankstream.features.graph.tables import Lookup, Table
from rankstream.models.packages.table_file import LoadedTable
from rankstream.offline.data.files import DataError
from rankstream.offline.data.table_writer import convert_table
from rankstream.offline.data.tables import find_table
from rankstream.ranking.pipeline.binding import BoundProgram

_USUAL = ("title", "name")


class Titles:
    """A source of titles. `columns` are `TABLE.COLUMN`, by default a title or name of the action or its tables."""

    def __init__(self, columns: Sequence[str], data: Path | None) -> None:
        wrong = [column for column in columns if "." not in column]
        if wrong:
            raise RankstreamError(f"--titles takes TABLE.COLUMN, not {wrong[0]!r}")
        self._columns = [column.rpartition(".")[::2] for column in columns]
        self._folder = data and (data if data.is_dir() else data.parent)
        self._from_file = cache(self._read)

    def of(self, bound: BoundProgram, actions: Sequence[dict[str, Any]]) -> dict[str, str]:
        """The title of each action that has one, by id."""
        ids = [str(action["id"]) for action in actions]
        columns = [self._column(bound, table, column, ids) for table, column in self._columns]
        if not self._columns:
            columns = [[action.get(name) for action in actions] for name in _USUAL]
            for table, column in ((table, column) for table in _tables_by_id(bound) for column in _USUAL):
                with suppress(DataError):
                    columns.append(self._column(bound, table, column, ids))
            columns = [column for column in columns if any(column)][:1]
        parts = ([str(part) for part in row if part is not None] for row in zip(*columns, strict=True))
        return {action: " · ".join(words) for action, words in zip(ids, parts, strict=False) if words}

    def _column(self, bound: BoundProgram, table: str, column: str, ids: Sequence[str]) -> list[Any]:
        packed, declared = bound.parameters.manifest.tables.get(table), bound.algorithm.graph.tables.get(table)
        if packed and column in packed.columns:
            rows = bound.parameters.required_package.fetch({table: ids})[table]
        elif isinstance(found := self._from_file(table, column, declared and declared.key), LoadedTable):
            rows = found.rows(ids)
        else:
            raise DataError(f"there are no titles in {table}.{column}: {found}")
        return [row and row[column] for row in rows]

    def _read(self, name: str, column: str, key: tuple[str, ...] | None) -> LoadedTable | str:
        """Or why it cannot."""
        if not self._folder:
            return "the package has no such column, and there is no --data"
        with tempfile.NamedTemporaryFile() as file:
            try:
                table = Table(name, {column: data_type(str)}, key, "--titles")
                info = convert_table(find_table(self._folder, name), table, Path(file.name))
            except DataError as error:
                return str(error)
            return LoadedTable(Path(file.name).read_bytes(), info)


def _tables_by_id(bound: BoundProgram) -> list[str]:
    steps = check_graph(bound.algorithm.graph).steps
    lookups = ((step.op, [steps[given].path for given in step.inputs]) for step in steps if isinstance(step.op, Lookup))
    return [op.table.name for op, paths in lookups if paths == [("action", "id")]]
