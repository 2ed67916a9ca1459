"""A sheet: the rows of some files with named columns, as a table of the scratch database."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rankstream.features.errors import brief, suggest
from rankstream.offline.data.database import Database
from rankstream.offline.data.delimited import plain_name
from rankstream.offline.data.files import DataError
from rankstream.offline.data.formats import PARQUET, binary_format

Form = Literal["written", "string", "number", "boolean", "time", "nested"]
"""What a file says of a column's type. `written` is nothing, so the cells' looks decide."""

LINE_BITS = 40
"""A row's `place` has its line in so many bits, below the number of its file."""
_FORMS: dict[str, Form] = {"VARCHAR": "string", "UUID": "string", "BOOLEAN": "boolean", "JSON": "written"}
_FORMS |= {"NULL": "string", "TIME": "string", "INTERVAL": "string", "BLOB": "string", "DATE": "time"}


class Column(NamedTuple):
    """One column of a sheet. `sql` gives its cells: as text, unless `native` names their Parquet type."""

    name: str
    sql: str
    form: Form
    native: str = ""
    key: str = ""
    """The last part of its name, if that is a path."""

    @property
    def json(self) -> str:
        """The cells of a nested column as JSON text."""
        if self.native in ("FLOAT[]", "DOUBLE[]"):
            return f"to_json([if(isfinite(item), item, NULL) FOR item IN {self.sql}])::VARCHAR"
        return f"to_json({milliseconds(self.sql, self.native)})::VARCHAR" if self.native else f"nullif({self.sql}, '')"


def milliseconds(sql: str, native: str) -> str:
    """Parquet's times, and lists of them, as Unix milliseconds. Any other value stays."""
    if not native.startswith(("TIMESTAMP", "DATE")):
        return sql
    if native.endswith("]"):
        return f"list_transform({sql}, lambda item: {milliseconds('item', native.rpartition('[')[0])})"
    return f"round(epoch_us({sql}::TIMESTAMPTZ) / 1000)::BIGINT"


def form_of(kind: Any) -> Form:
    """The form of one of DuckDB's types, or of its description of JSON values."""
    if not isinstance(kind, str) or kind.endswith("]") or kind.startswith(("STRUCT", "MAP")):
        return "nested"
    return _FORMS.get(kind, "time" if kind.startswith("TIMESTAMP") else "number")


@dataclass(frozen=True, eq=False)
class Sheet:
    """The rows of files that have the same columns. Its table's column `place` orders them and leads to a line."""

    database: Database
    path: Path
    """The first file or folder, for messages."""
    files: Sequence[Path]
    table: str
    columns: Sequence[Column]
    separators: frozenset[str] = frozenset()
    """Those of its delimited files."""
    has_row_numbers: bool = False
    """Whether a column of row numbers with no name was left out."""

    def place(self, place: int) -> str:
        """The file and the line of a row, for messages."""
        file, line = self.files[place >> LINE_BITS], place % (1 << LINE_BITS)
        return f"{file}, row {line}" if binary_format(file) == PARQUET else f"{file}:{line}"

    def find(self, name: str) -> Column | None:
        """The column of this name, whatever the letter case and spacing."""
        return next((column for column in self.columns if plain_name(column.name) == plain_name(name)), None)

    def __getitem__(self, name: str) -> Column:
        column = self.find(name)
        if column is None:
            names = [column.name for column in self.columns]
            raise DataError(f"{self.path} has no column {name!r}; {suggest(name, names)}")
        return column

    def without(self, condition: str) -> "Sheet":
        """The same sheet, without the rows that meet a condition."""
        return replace(self, table=f"(FROM {self.table} WHERE NOT coalesce({condition}, false))")

    def has(self, condition: str) -> bool:
        """Whether any row meets a condition."""
        return bool(self.database.first(f"SELECT 1 FROM {self.table} WHERE {condition} LIMIT 1"))

    def count(self, condition: str = "true") -> int:
        """The number of rows that meet a condition."""
        (count,) = self.database.first(f"SELECT count(*) FROM {self.table} WHERE {condition}")
        return int(count)

    def refuse(self, condition: str, column: Column, problem: str) -> None:
        """Raise `DataError` for the first row that meets a condition."""
        query = f"SELECT place, {column.sql}::VARCHAR FROM {self.table} WHERE {condition} ORDER BY place LIMIT 1"
        for place, cell in self.database.rows(query):
            quoted_cell = f"{brief(cell)} in " if cell else ""
            raise DataError(f"{self.place(place)}: {quoted_cell}column {column.name!r} {problem}")

    def structure(self, sql: str) -> Any:
        """The `json_structure` of some cells."""
        return json_structure(self.database, self.table, sql)


def json_structure(database: Database, table: str, sql: str) -> Any:
    """DuckDB's description of JSON values: a type's name, or a dict or a list of those."""
    (structure,) = database.first(f"SELECT json_group_structure({sql}::JSON) FROM {table} WHERE json_valid({sql})")
    return json.loads(structure or '"NULL"')
