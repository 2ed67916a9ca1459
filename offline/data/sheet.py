"""The one reader of files with named columns: delimited text, JSON, Parquet, and folders of their parts."""

import glob
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pyarrow.parquet

from rankstream.features.errors import brief, suggest
from rankstream.offline.data.database import Database, literal
from rankstream.offline.data.delimited import load_delimited, plain_name
from rankstream.offline.data.files import DataError, NoRows, read_lines, read_records
from rankstream.offline.data.formats import PARQUET, binary_format
from rankstream.offline.data.parts import partition_values, parts_of

Form = Literal["written", "string", "number", "boolean", "time", "nested"]
"""What a file says of a column's type. `written` is nothing, so the cells' looks decide."""

_LINE_BITS = 40
_MANY_COLUMNS = 50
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


class Sheet:
    """The rows of files that have the same columns, as `table`. Its column `place` orders them and leads to a line.

    `expected` names help to find the header. A column without a name is left out, and must be empty or row numbers.
    """

    def __init__(self, database: Database, sources: Sequence[Path], expected: Iterable[str] = ()) -> None:
        self.database, self.path, self.separators, self.has_row_numbers = database, sources[0], set[str](), False
        self._files = [file for source in sources for file in parts_of(source)]
        database.sources += sources
        parts = [self._load(file, list(expected)) for file in self._files]
        columns = {plain_name(column.name): column for _, of_part in reversed(parts) for column in of_part.values()}
        columns = {name: columns[name] for _, of_part in parts for name in of_part}
        selects = []
        for number, (table, of_part) in enumerate(parts):
            if number and self.separators and (odd := of_part.keys() ^ parts[0][1].keys()):
                raise DataError(
                    f"only one of {self._files[0]} and {self._files[number]} has {columns[min(odd)].name!r}"
                )
            cells = (
                f", {of_part[name].sql if name in of_part else 'NULL'} AS c{at}" for at, name in enumerate(columns)
            )
            selects.append(f"SELECT {number << _LINE_BITS} + line AS place, 0 AS item{''.join(cells)} FROM {table}")
        self.table = f"({' UNION ALL '.join(selects)})"
        if len(columns) > _MANY_COLUMNS:  # Each column has queries of its own, and each would name all the others.
            self.table = database.table(f"FROM {self.table}")
        types = [kind for _, kind, *_ in database.rows(f"DESCRIBE FROM {self.table}")][2:]
        self.columns = []
        for at, (name, column) in enumerate(columns.items()):
            forms = {of_part[name].form for _, of_part in parts if name in of_part}
            form: Form = "nested" if "nested" in forms else "written" if len(forms) > 1 else forms.pop()
            is_native = types[at] != "VARCHAR" or (form == "string" and column.native)
            self.columns.append(
                Column(column.name, f"c{at}", form_of(types[at]) if is_native else form, types[at] * bool(is_native))
            )

    def place(self, place: int) -> str:
        """The file and the line of a row, for messages."""
        file, line = self._files[place >> _LINE_BITS], place % (1 << _LINE_BITS)
        return f"{file}, row {line}" if binary_format(file) == PARQUET else f"{file}:{line}"

    def find(self, name: str) -> Column | None:
        """Whatever the letter case and spacing. A dotted path opens the nested column that it leads through."""
        for column in self.columns:
            if plain_name(column.name) == plain_name(name):
                return column
        for at, column in enumerate(self.columns):
            if plain_name(name).startswith(plain_name(column.name) + ".") and (inner := self._open(column)):
                self.columns[at : at + 1] = inner
                return self.find(name)
        return None

    def __getitem__(self, name: str) -> Column:
        if column := self.find(name):
            return column
        raise DataError(
            f"{self.path} has no column {name!r}; {suggest(name, [column.name for column in self.columns])}"
        )

    def has(self, condition: str) -> bool:
        """Whether any row meets it."""
        return bool(self.database.first(f"SELECT 1 FROM {self.table} WHERE {condition} LIMIT 1"))

    def refuse(self, condition: str, column: Column, problem: str) -> None:
        """Raise `DataError` for the first row that meets the condition."""
        query = f"SELECT place, {column.sql}::VARCHAR FROM {self.table} WHERE {condition} ORDER BY place LIMIT 1"
        if bad := self.database.first(query):
            cell = f"{brief(bad[1])} in " if bad[1] else ""
            raise DataError(f"{self.place(bad[0])}: {cell}column {column.name!r} {problem}")

    def structure(self, sql: str, table: str | None = None) -> Any:
        """DuckDB's description of JSON values: a type's name, or a dict or a list of those."""
        query = f"SELECT json_group_structure({sql}::JSON) FROM {table or self.table} WHERE json_valid({sql})"
        return json.loads(self.database.first(query)[0] or '"NULL"')

    def _open(self, column: Column) -> list[Column]:
        """An object's fields, or for a list of objects a list of each field."""
        structure = self.structure(column.json) if column.form in ("nested", "written") else None
        if structure and isinstance(structure, list) and isinstance(structure[0], dict):
            items = f"json_extract({column.json}, '$[*]')"
            lists = {
                key: f"list_transform({items}, lambda item: json_extract(item, {_pointer(key)}))"
                for key in structure[0]
            }
            return [
                Column(f"{column.name}.{key}", f"to_json({sql})::VARCHAR", "nested", key=key)
                for key, sql in lists.items()
            ]
        fields = structure.items() if isinstance(structure, dict) else ()
        return [
            Column(f"{column.name}.{key}", f"({column.json} ->> {_pointer(key)})", form_of(kind), key=key)
            for key, kind in fields
        ]

    def _load(self, file: Path, expected: Sequence[str]) -> tuple[str, dict[str, Column]]:
        """A table with `line`, and its columns by their plain names."""
        kind = binary_format(file)
        if kind not in (None, PARQUET):
            raise DataError(f"{file} is {kind}; save it as CSV, JSON Lines or Parquet")
        if kind == PARQUET:
            table, columns = self._load_parquet(file)
        elif next((text for _, text in read_lines(file) if not text.startswith((b"//", b"```"))), b"").startswith(
            (b"{", b"[")
        ):
            table, columns = self._load_json(file)
        else:
            table, header, separator = load_delimited(self.database, file, expected)
            self.separators.add(separator)
            columns = [
                Column(name, f"c{at}", "written") for at, name in enumerate(header) if name not in ("", "Unnamed: 0")
            ]
            for cell in sorted({f"c{at}" for at in range(len(header))} - {column.sql for column in columns}):
                numbered = f"{cell == 'c0'} AND {cell} SIMILAR TO '\\d+'"
                line, numbers = self.database.first(
                    f"SELECT min(line) FILTER (NOT ({numbered})), count(*) FROM {table} WHERE {cell} <> ''"
                )
                if line:
                    raise DataError(f"{file}:{line}: a cell's column has no name in the header")
                self.has_row_numbers |= bool(numbers)
        for name, value in partition_values(self.path, file):
            if plain_name(name) not in {plain_name(column.name) for column in columns}:
                columns.append(Column(name, "NULL::VARCHAR" if value is None else literal(value), "written"))
        named = {plain_name(column.name): column for column in columns}
        if twice := [column.name for column in columns if named[plain_name(column.name)] is not column]:
            raise DataError(f"{file} has more than one column {twice[0]!r}")
        return table, named

    def _load_json(self, file: Path) -> tuple[str, list[Column]]:
        database = self.database
        records = database.load(read_records(file), line="int64", text="large_string")
        invalid = "NOT (json_valid(text) AND starts_with(text, '{'))"
        if bad := database.first(f"SELECT line, text FROM {records} WHERE {invalid} ORDER BY line LIMIT 1"):
            raise DataError(f"{file}:{bad[0]}: expected a JSON object, not {brief(bad[1])}")
        if not isinstance(structure := self.structure("text", records), dict):
            raise NoRows(f"{file} has no rows")
        cells = f"SELECT line, text ->> [{', '.join(map(_pointer, structure))}] AS cells FROM {records}"
        select = "".join(f", nfc_normalize(cells[{at + 1}]) AS c{at}" for at in range(len(structure)))
        table, forms = database.table(f"SELECT line{select} FROM ({cells})"), list(map(form_of, structure.values()))
        if set(forms) == {"string"}:  # As a conversion from CSV leaves them.
            forms = ["written"] * len(forms)
        return table, [Column(name, f"c{at}", forms[at]) for at, name in enumerate(structure)]

    def _load_parquet(self, file: Path) -> tuple[str, list[Column]]:
        """As pandas shows it, which puts a named index first but stores it last, or only as a range."""
        try:
            indexes = (pyarrow.parquet.read_schema(file).pandas_metadata or {}).get("index_columns", ())
        except (pyarrow.ArrowException, OSError) as error:
            raise DataError(f"cannot read {file}: {error}") from None
        source = f"read_parquet({literal(glob.escape(str(file.absolute())))}, hive_partitioning = false)"
        ranges = (index for index in indexes if isinstance(index, dict) and index["name"])
        columns = [
            Column(str(limits["name"]), f"{limits['start']:d} + {limits['step']:d} * file_row_number", "number")
            for limits in ranges
        ]
        described = sorted(self.database.rows(f"DESCRIBE FROM {source}"), key=lambda row: row[0] not in indexes)
        for name, kind, *_ in (row for row in described if not row[0].startswith("__index_level_")):
            cell = 'file."' + name.replace('"', '""') + '"'
            if kind == "BLOB":  # Text, or else often a UUID.
                cell = f"coalesce(try(decode({cell})), try_cast(hex({cell}) AS UUID)::VARCHAR, hex({cell}))"
            columns.append(Column(name, cell, form_of(kind), kind))
        select = "".join(f", {column.sql} AS c{at}" for at, column in enumerate(columns))
        table = f"(SELECT file_row_number + 1 AS line{select} FROM {source} AS file)"
        return table, [column._replace(sql=f"c{at}") for at, column in enumerate(columns)]


def _pointer(key: str) -> str:
    return literal("/" + key.replace("~", "~0").replace("/", "~1"))
