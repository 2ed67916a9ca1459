"""The one reader of files with named columns: delimited text, JSON, Parquet, and folders of their parts."""

import glob
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet

from rankstream.features.errors import brief
from rankstream.offline.data.database import Database, literal
from rankstream.offline.data.delimited import load_delimited, plain_name
from rankstream.offline.data.files import DataError, NoRows, read_lines, read_records
from rankstream.offline.data.formats import PARQUET, binary_format
from rankstream.offline.data.parts import partition_values, parts_of
from rankstream.offline.data.sheet import LINE_BITS, Column, Form, Sheet, form_of, json_structure

_MANY_COLUMNS = 50

_UNNAMED = ("", "Unnamed: 0")


class _File(NamedTuple):
    """One file, as a table that has the column `line`."""

    table: str
    columns: list[Column]
    separator: str | None = None
    has_row_numbers: bool = False

    @property
    def by_name(self) -> dict[str, Column]:
        return {plain_name(column.name): column for column in self.columns}


def read_sheet(database: Database, sources: Sequence[Path], expected: Iterable[str] = ()) -> Sheet:
    """The sheet of some files or folders. A column without a name is left out, and must be empty or row numbers.

    The `expected` names help to find the header. One that is a dotted path opens the nested columns on its way.
    """
    names = list(expected)
    paths = [path for source in sources for path in parts_of(source)]
    database.sources += sources
    files = [_with_partitions(_load(database, path, names), sources[0], path) for path in paths]
    separators = frozenset(file.separator for file in files if file.separator is not None)
    if separators:
        _refuse_other_headers(paths, files)
    table, columns = _union(database, files)
    has_row_numbers = any(file.has_row_numbers for file in files)
    sheet = Sheet(database, sources[0], paths, table, columns, separators, has_row_numbers)
    for name in names:
        sheet = _opened(sheet, name)
    return sheet


def _load(database: Database, path: Path, expected: Sequence[str]) -> _File:
    kind = binary_format(path)
    if kind == PARQUET:
        return _load_parquet(database, path)
    if kind:
        raise DataError(f"{path} is {kind}; save it as CSV, JSON Lines or Parquet")
    lines = (text for _, text in read_lines(path) if not text.startswith((b"//", b"```")))
    is_json = next(lines, b"").startswith((b"{", b"["))
    return _load_json(database, path) if is_json else _load_text(database, path, expected)


def _load_text(database: Database, path: Path, expected: Sequence[str]) -> _File:
    table, header, separator = load_delimited(database, path, expected)
    has_row_numbers = False
    for position in (position for position, name in enumerate(header) if name in _UNNAMED):
        is_row_number = rf"{position == 0} AND c{position} SIMILAR TO '\d+'"
        stray_line, cell_count = database.first(
            f"SELECT min(line) FILTER (NOT ({is_row_number})), count(*) FROM {table} WHERE c{position} <> ''"
        )
        if stray_line:
            raise DataError(f"{path}:{stray_line}: a cell's column has no name in the header")
        has_row_numbers |= cell_count > 0
    columns = [Column(name, f"c{position}", "written") for position, name in enumerate(header) if name not in _UNNAMED]
    return _File(table, columns, separator, has_row_numbers)


def _load_json(database: Database, path: Path) -> _File:
    records = database.load(read_records(path), line="int64", text="large_string")
    is_invalid = "NOT (json_valid(text) AND starts_with(text, '{'))"
    for line, text in database.rows(f"SELECT line, text FROM {records} WHERE {is_invalid} ORDER BY line LIMIT 1"):
        raise DataError(f"{path}:{line}: expected a JSON object, not {brief(text)}")
    structure = json_structure(database, records, "text")
    if not isinstance(structure, dict):
        raise NoRows(f"{path} has no rows")
    cells = f"SELECT line, text ->> [{', '.join(map(_pointer, structure))}] AS cells FROM {records}"
    select = "".join(f", nfc_normalize(cells[{position + 1}]) AS c{position}" for position in range(len(structure)))
    forms = list(map(form_of, structure.values()))
    if set(forms) == {"string"}:  # As a conversion from CSV leaves them.
        forms = ["written"] * len(forms)
    columns = [Column(name, f"c{position}", forms[position]) for position, name in enumerate(structure)]
    return _File(database.table(f"SELECT line{select} FROM ({cells})"), columns)


def _load_parquet(database: Database, path: Path) -> _File:
    """The file as pandas shows it, which puts a named index first but stores it last, or only as a range."""
    try:
        indexes = (pyarrow.parquet.read_schema(path).pandas_metadata or {}).get("index_columns", ())
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"cannot read {path}: {error}") from None
    source = f"read_parquet({literal(glob.escape(str(path.absolute())))}, hive_partitioning = false)"
    columns = [
        Column(str(index["name"]), f"{index['start']:d} + {index['step']:d} * file_row_number", "number")
        for index in indexes
        if isinstance(index, dict) and index["name"]
    ]
    described = sorted(database.rows(f"DESCRIBE FROM {source}"), key=lambda row: row[0] not in indexes)
    for name, kind, *_ in (row for row in described if not row[0].startswith("__index_level_")):
        cell = 'file."' + name.replace('"', '""') + '"'
        if kind == "BLOB":  # Text, or else often a UUID.
            cell = f"coalesce(try(decode({cell})), try_cast(hex({cell}) AS UUID)::VARCHAR, hex({cell}))"
        columns.append(Column(name, cell, form_of(kind), kind))
    select = "".join(f", {column.sql} AS c{position}" for position, column in enumerate(columns))
    table = f"(SELECT file_row_number + 1 AS line{select} FROM {source} AS file)"
    return _File(table, [column._replace(sql=f"c{position}") for position, column in enumerate(columns)])


def _with_partitions(file: _File, root: Path, path: Path) -> _File:
    """A file with the columns that its folders name, such as `day=2026-01-01`. It refuses a repeated column."""
    for name, value in partition_values(root, path):
        if plain_name(name) not in file.by_name:
            column = Column(name, "NULL::VARCHAR" if value is None else literal(value), "written")
            file = file._replace(columns=[*file.columns, column])
    by_name = file.by_name
    for column in file.columns:
        if by_name[plain_name(column.name)] is not column:
            raise DataError(f"{path} has more than one column {column.name!r}")
    return file


def _refuse_other_headers(paths: Sequence[Path], files: Sequence[_File]) -> None:
    first = files[0].by_name
    for path, file in zip(paths, files, strict=True):
        unmatched = first.keys() ^ file.by_name.keys()
        if unmatched:
            column = (first | file.by_name)[min(unmatched)]
            raise DataError(f"only one of {paths[0]} and {path} has {column.name!r}")


def _union(database: Database, files: Sequence[_File]) -> tuple[str, list[Column]]:
    """A table of all the files' rows, and its columns. A file that lacks a column has NULL there."""
    headers = [file.by_name for file in files]
    names = list(dict.fromkeys(name for header in headers for name in header))
    selects = []
    for number, (file, header) in enumerate(zip(files, headers, strict=True)):
        cells = [header[name].sql if name in header else "NULL" for name in names]
        select = "".join(f", {cell} AS c{position}" for position, cell in enumerate(cells))
        selects.append(f"SELECT {number << LINE_BITS} + line AS place, 0 AS item{select} FROM {file.table}")
    table = f"({' UNION ALL '.join(selects)})"
    if len(names) > _MANY_COLUMNS:  # Each column has queries of its own, and each would name all the others.
        table = database.table(f"FROM {table}")
    sql_types = {sql: sql_type for sql, sql_type, *_ in database.rows(f"DESCRIBE FROM {table}")}
    return table, [
        _merged([header[name] for header in headers if name in header], f"c{position}", sql_types[f"c{position}"])
        for position, name in enumerate(names)
    ]


def _merged(parts: Sequence[Column], sql: str, sql_type: str) -> Column:
    """The column of the union that these columns of the files make up."""
    forms = {part.form for part in parts}
    form: Form = "nested" if "nested" in forms else "written" if len(forms) > 1 else forms.pop()
    is_native = sql_type != "VARCHAR" or (form == "string" and parts[0].native)
    return Column(parts[0].name, sql, form_of(sql_type), sql_type) if is_native else Column(parts[0].name, sql, form)


def _opened(sheet: Sheet, path: str) -> Sheet:
    """A sheet in which each nested column that a dotted path leads through is replaced by its fields."""
    if "." not in path or sheet.find(path):
        return sheet
    for position, column in enumerate(sheet.columns):
        fields = _fields_of(sheet, column) if plain_name(path).startswith(plain_name(column.name) + ".") else []
        if fields:
            columns = [*sheet.columns[:position], *fields, *sheet.columns[position + 1 :]]
            return _opened(replace(sheet, columns=columns), path)
    return sheet


def _fields_of(sheet: Sheet, column: Column) -> list[Column]:
    """An object's fields, or for a list of objects a list of each field."""

    def field(key: str, sql: str, form: Form) -> Column:
        return Column(f"{column.name}.{key}", sql, form, key=key)

    def of_each_item(key: str) -> str:
        items = f"json_extract({column.json}, '$[*]')"
        return f"to_json(list_transform({items}, lambda item: json_extract(item, {_pointer(key)})))::VARCHAR"

    match sheet.structure(column.json) if column.form in ("nested", "written") else None:
        case [dict(fields), *_]:
            return [field(key, of_each_item(key), "nested") for key in fields]
        case dict(fields):
            return [field(key, f"({column.json} ->> {_pointer(key)})", form_of(kind)) for key, kind in fields.items()]
    return []


def _pointer(key: str) -> str:
    return literal("/" + key.replace("~", "~0").replace("/", "~1"))
