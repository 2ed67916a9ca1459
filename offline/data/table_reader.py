"""The one reader of a user's table file, which gives its rows as Arrow."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import pyarrow

from rankstream.features.columns.types import DataType
from rankstream.features.errors import brief
from rankstream.features.graph.tables import Table
from rankstream.models.packages.table_file import ROWS_PER_GROUP
from rankstream.offline.data.column_types import Types
from rankstream.offline.data.database import scratch_database
from rankstream.offline.data.files import DataError, open_text
from rankstream.offline.data.formats import PARQUET, binary_format
from rankstream.offline.data.parts import parts_of
from rankstream.offline.data.sheet import Column, Sheet
from rankstream.offline.data.sheet_files import read_sheet
from rankstream.offline.data.table_cells import cast_columns, declared_cells, inferred_cells
from rankstream.offline.data.table_keys import key_column
from rankstream.offline.data.validity import (
    START_NAME,
    Validity,
    read_validity,
    start_column,
    validity_columns,
    without_deleted,
)

_Types = Mapping[str, DataType]
_NONE: _Types = MappingProxyType({})


@dataclass(frozen=True)
class TableFile:
    """A table's file, with the SQL for its cells. A batch has the key's parts as text, and then the values."""

    all_rows: Sheet
    sheet: Sheet
    """The rows that are not marked as deleted."""
    table: Table
    """Its declared columns."""
    keys: Mapping[Column, str]
    values: Mapping[str, str]
    validity: Validity | None

    def check_keys(self) -> None:
        """Raise `DataError` for an empty key, and for one that an undated file has in several rows."""
        for column, sql in self.keys.items():
            self.sheet.refuse(f"{sql} IS NULL", column, "is empty")
        if self.validity:
            return
        repeated = f"SELECT max(place), {self._key_list} FROM {self.sheet.table} GROUP BY ALL HAVING count(*) > 1"
        for place, *parts in self.sheet.database.rows(f"{repeated} LIMIT 1"):
            raise DataError(f"{self.sheet.place(place)}: the key {', '.join(map(brief, parts))} is in several rows")

    def rows(self, until: int | None = None) -> Iterator[Any]:
        """Batches of the rows that hold now, or just before `until`."""
        return self._batches({}, self._latest(until))

    def versions(self) -> Iterator[Any]:
        """Batches of all the rows, whose last three columns say when each begins and ends, and if it is a removal."""
        if not self.validity:
            return self._batches({"start": "0", "end": "NULL", "is_deleted": "false"}, "")
        end = self.validity.final_end(list(self.keys.values()))
        times = {"start": self.validity.start, "end": end, "is_deleted": self.validity.is_deleted}
        return self._batches(times, "ORDER BY place")

    def removed_keys(self) -> list[tuple[str, ...]]:
        """The keys whose rows have ended, are deleted or have not begun."""
        if not self.validity and self.sheet is self.all_rows:
            return []
        current = f"SELECT {self._key_list} FROM {self.sheet.table} {self._latest(None)}"
        return list(self.sheet.database.rows(f"SELECT {self._key_list} FROM {self.all_rows.table} EXCEPT ({current})"))

    @property
    def _key_list(self) -> str:
        return ", ".join(self.keys.values())

    def _latest(self, until: int | None) -> str:
        return self.validity.latest(list(self.keys.values()), until) if self.validity else ""

    def _batches(self, extra: Mapping[str, str], clauses: str) -> Iterator[Any]:
        names = [*(column.name for column in self.keys), *self.values, *extra]
        cells = [*self.keys.values(), *self.values.values(), *extra.values()]
        select = ", ".join(f"{sql} AS v{position}" for position, sql in enumerate(cells))
        typed_count = len(self.keys) + len(self.table.columns)
        for batch in self.sheet.database.batches(f"SELECT {select} FROM {self.sheet.table} {clauses}", ROWS_PER_GROUP):
            try:
                typed = cast_columns(batch.columns[:typed_count], self.table)
            except ValueError as error:
                raise DataError(f"{self.sheet.path}: {error}") from None
            yield pyarrow.record_batch([*typed, *batch.columns[typed_count:]], names)


@contextmanager
def read_table(
    source: Path,
    declared: _Types = _NONE,
    key: Sequence[str] = (),
    *,
    optional: _Types = _NONE,
    with_others: bool = False,
) -> Iterator[TableFile]:
    """A table's file, open for reading.

    A `declared` column must be there and gets its type, as an `optional` one does if it is there. `with_others`, the
    remaining columns follow, in the types that their cells have.
    """
    with scratch_database() as database:
        all_rows = read_sheet(database, [source], (*key, *declared, *optional))
        declared = {**{name: kind for name, kind in optional.items() if all_rows.find(name)}, **declared}
        columns = {name: all_rows[name] for name in declared}
        non_keys = [*columns.values(), *validity_columns(all_rows, declared)]
        key_columns = [all_rows[name] for name in key] or [key_column(all_rows, non_keys)]

        sheet = without_deleted(all_rows, declared)
        numbers = {columns[name] for name, kind in declared.items() if kind.annotation in (int, float)}
        numbers -= set(key_columns)
        types = Types(sheet, {column.name: "number" if column in numbers else "text" for column in sheet.columns})
        keys = {
            column: column.sql if column.native == "VARCHAR" else types.identifiers(column) for column in key_columns
        }
        validity = read_validity(sheet, types, list(keys.values()), declared)
        values = {name: declared_cells(sheet, types, columns[name], kind) for name, kind in declared.items()}
        if with_others:
            inferred = Types(sheet, {column.name: "text" for column in key_columns}, lenient=True)
            others = [column for column in sheet.columns if column not in (*key_columns, *non_keys)]
            values |= {column.name: inferred_cells(sheet, inferred, column) for column in others}
        yield TableFile(all_rows, sheet, Table("", declared, tuple(key) or None, ""), keys, values, validity)


def table_records(source: Path) -> Iterator[dict[str, Any]]:
    """The rows of a file that hold now, each with its key first."""
    with read_table(source, with_others=True) as file:
        for batch in file.rows():
            yield from batch.to_pylist()


def is_dated(source: Path, table: Table) -> bool:
    """Whether a table's file has a column such as `valid_from`, and so may hold several versions of a key."""
    file = parts_of(source)[0]
    if binary_format(file) != PARQUET:
        with open_text(file) as text:
            if not START_NAME.search(text.read(2**20)):  # This spares most files a whole reading.
                return False
    with scratch_database() as database:
        return start_column(read_sheet(database, [source], table.columns), table.columns) is not None
