"""The reading of a user's table file: into a package's, in the declared types, or as it is."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from rankstream.features.columns.keys import Key, join_key
from rankstream.features.columns.types import FLOAT, DataType
from rankstream.features.errors import brief
from rankstream.features.graph.tables import Table
from rankstream.models.packages.manifest import TableInfo
from rankstream.models.packages.table_file import ROWS_PER_GROUP, schema, table_info
from rankstream.offline.data.column_types import MISSING, Kind, Types, is_among, is_id_name
from rankstream.offline.data.database import literal, scratch_database
from rankstream.offline.data.delimited import plain_name
from rankstream.offline.data.files import DataError, NoRows, open_text
from rankstream.offline.data.formats import PARQUET, binary_format
from rankstream.offline.data.parts import parts_of
from rankstream.offline.data.sheet import Column, Sheet, milliseconds
from rankstream.offline.data.validity import START_NAME, Validity, read_validity, start_column, validity_columns

COLLECTED = ".collected"
_UNDATED = ["0", "NULL", "false"]
_SUFFIX = re.compile(r"(\.(parquet|pq|csv|tsv|json|jsonl|ndjson)(\.(gz|bz2|lz4|zst))?)$", re.IGNORECASE)


def table_name(path: Path) -> str | None:
    """The table that a file or a folder in `tables/` holds, if it is one."""
    return _SUFFIX.sub("", path.name) if path.is_dir() or _SUFFIX.search(path.name) else None


def table_files(data: Path, name: str) -> list[Path]:
    """The files of a data directory that could hold a table."""
    return [path for path in sorted((data / "tables").glob("*")) if (table_name(path) or "").lower() == name.lower()]


def find_table(data: Path, name: str) -> Path:
    """The one file of a data directory that holds a table."""
    if not (found := table_files(data, name)):
        raise DataError(f"table {name!r} needs {data / 'tables' / name}.parquet, .csv or .jsonl")
    if len(found) > 1:
        raise DataError(f"table {name!r} could be {' or '.join(map(str, found))}; keep one")
    return found[0]


def collected_folder(data: Path, name: str) -> Path:
    """The folder in which `collect` keeps the history of a live table."""
    return data / "tables" / f"{name}{COLLECTED}"


def is_dated(source: Path, table: Table) -> bool:
    """Whether a table's file has a column such as `valid_from`, and so may hold several versions of a key."""
    file = parts_of(source)[0]
    if binary_format(file) != PARQUET:
        with open_text(file) as text:
            if not START_NAME.search(text.read(2**20)):  # This spares most files a whole reading.
                return False
    with scratch_database() as database:
        return start_column(Sheet(database, [source], table.columns), table.columns) is not None


def convert_table(source: Path, table: Table, target: Path, until: int | None = None) -> TableInfo:
    """Write a user's table file in a package's form, with the versions from before `until`, and return its record."""
    with scratch_database() as database:
        sheet = Sheet(database, [source], (*(table.key or ()), *table.columns))
        select, dates = _declared_columns(sheet, table)
        batches = _batches(sheet, select, _latest(select[: table.key_size], dates, until))
        try:
            info = write_table((batch.columns for batch in batches), table, target)
        except (pyarrow.ArrowException, ValueError, OSError) as error:
            raise DataError(f"{source}: {error}") from None
    if not info.rows:
        raise DataError(f"{source} has no rows" + " from before the end of training" * bool(dates and until))
    return info


def table_versions(source: Path, table: Table) -> Iterator[tuple[Key, int, list[Any] | None]]:
    """Each row of a user's table file: its key, the time from which it is valid, and its cells or else `None`.

    The cells are in the order of the columns' names.
    """
    with scratch_database() as database:
        sheet = Sheet(database, [source], (*(table.key or ()), *table.columns))
        select, dates = _declared_columns(sheet, table)
        if not dates:
            _refuse_repeats(sheet, select[: table.key_size])
        layout, order = schema(table), sorted(range(len(table.columns)), key=list(table.columns).__getitem__)
        times = [dates.start, dates.final_end(select[: table.key_size]), dates.is_deleted] if dates else _UNDATED
        for batch in _batches(sheet, [*select, *times], "ORDER BY place" if dates else ""):
            try:
                columns = list(map(_cast, batch.columns, layout, _types_of(table)))
            except ValueError as error:
                raise DataError(f"{source}: {error}") from None
            keys = join_key([column.to_pylist() for column in columns[: table.key_size]])
            cells = [columns[table.key_size + at].to_pylist() for at in order]
            for key, time_ms, end_ms, is_deleted, *row in zip(
                keys, *(c.to_pylist() for c in batch.columns[-3:]), *cells, strict=True
            ):
                yield key, time_ms, None if is_deleted else row
                if end_ms is not None and not is_deleted:
                    yield key, end_ms, None


class CurrentRows(NamedTuple):
    """What a table's file says of the present."""

    batches: list[Any]
    """Arrow batches of the rows that hold: the key's parts as text, and then all the other columns."""
    removed_keys: list[tuple[str, ...]]
    """The keys that it has, and whose rows have ended, are deleted or have not begun."""


def current_rows(
    source: Path, key: Sequence[str], declared: Mapping[str, DataType], optional: Mapping[str, DataType] = {}
) -> CurrentRows:
    """The rows of a file that hold now.

    A `declared` column must be there, and gets its type, as an `optional` one does if it is there. Any other gets
    the type that its cells have.
    """
    with scratch_database() as database:
        try:
            sheet = Sheet(database, [source], (*key, *declared, *optional))
        except NoRows:
            return CurrentRows([], [])
        all_rows = sheet.table
        declared = {**{name: kind for name, kind in optional.items() if sheet.find(name)}, **declared}
        table = Table("", declared, tuple(key) or None, "")
        (select, dates), keys = _declared_columns(sheet, table), _key_columns(sheet, table)
        if not dates:
            _refuse_repeats(sheet, select[: table.key_size])
        taken = {*keys, *map(sheet.__getitem__, declared), *validity_columns(sheet, declared)}
        others = _inferred(sheet, [column for column in sheet.columns if column not in taken], [])
        names = [*schema(table).names, *others]
        latest, key_sql = _latest(select[: table.key_size], dates, None), ", ".join(select[: table.key_size])
        removed = f"SELECT {key_sql} FROM {all_rows} EXCEPT (SELECT {key_sql} FROM {sheet.table} {latest})"
        removed_keys = list(database.rows(removed)) if dates or sheet.table != all_rows else []
        batches = []
        for batch in _batches(sheet, [*select, *others.values()], latest):
            try:
                known = list(map(_cast, batch.columns, schema(table), _types_of(table)))
            except ValueError as error:
                raise DataError(f"{source}: {error}") from None
            batches.append(pyarrow.record_batch([*known, *batch.columns[len(select) :]], names))
        return CurrentRows(batches, removed_keys)


def _key_columns(sheet: Sheet, table: Table) -> list[Column]:
    values = [*map(sheet.__getitem__, table.columns), *validity_columns(sheet, table.columns)]
    return [sheet[name] for name in table.key] if table.key else [_key_of(sheet, values)]


def _declared_columns(sheet: Sheet, table: Table) -> tuple[list[str], Validity | None]:
    """SQL for the key's parts and the declared columns, with the rows' validity if the file is dated."""
    columns, keys = {sheet[name]: declared for name, declared in table.columns.items()}, _key_columns(sheet, table)
    kinds: dict[str, Kind] = {column.name: "text" for column in sheet.columns}
    kinds |= {column.name: "number" for column, kind in columns.items() if kind.annotation in (int, float)}
    types = Types(sheet, kinds | {key.name: "text" for key in keys})
    select = [key.sql if key.native == "VARCHAR" else types.values(key, required=True) for key in keys]
    for key, sql in zip(keys, select, strict=True):
        sheet.refuse(f"{sql} IS NULL", key, "is empty")
    validity = read_validity(sheet, types, select, table.columns)
    select += [_declared(sheet, types, sheet[name], declared) for name, declared in table.columns.items()]
    return select, validity


def _latest(keys: Sequence[str], dates: Validity | None, until: int | None) -> str:
    return dates.latest(keys, until) if dates else ""


def _refuse_repeats(sheet: Sheet, keys: Sequence[str]) -> None:
    query = f"SELECT max(place), {', '.join(keys)} FROM {sheet.table} GROUP BY ALL HAVING count(*) > 1 LIMIT 1"
    for place, *parts in sheet.database.rows(query):
        raise DataError(f"{sheet.place(place)}: the key {', '.join(map(brief, parts))} is in several rows")


def table_batches(source: Path, texts: Collection[str] = ()) -> Iterator[Any]:
    """Arrow batches, key first, with the types that a declared table could give the columns. `texts` stay text."""
    with scratch_database() as database:
        sheet = Sheet(database, [source], texts)
        key = _key_of(sheet, [*map(sheet.__getitem__, texts), *validity_columns(sheet, texts)])
        dates = read_validity(sheet, Types(sheet, {column.name: "text" for column in sheet.columns}), [key.sql], texts)
        columns = [
            column for column in dict.fromkeys([key, *sheet.columns]) if column not in validity_columns(sheet, texts)
        ]
        select = _inferred(sheet, columns, [key, *map(sheet.__getitem__, texts)])
        for batch in _batches(sheet, select.values(), _latest([select[key.name]], dates, None)):
            yield batch.rename_columns(list(select))


def _inferred(sheet: Sheet, columns: Sequence[Column], texts: Sequence[Column]) -> dict[str, str]:
    """SQL for some columns, by name. `texts` stay text, and the first of them is the key."""
    fixed: dict[str, Kind] = {column.name: "text" for column in texts}
    types, select = Types(sheet, fixed, lenient=True), {}
    for column in columns:
        is_kept = column.native and column not in texts[:1] and (column.name in fixed or not is_id_name(column.name))
        select[column.name] = sql = column.sql if is_kept else types.values(column)
        if not column.native and types.kind(column) == "nested":
            select[column.name] = f"from_json({sql}, {literal(json.dumps(sheet.structure(sql)))})"
        elif sheet.separators and column.name not in fixed and types.kind(column) == "text":
            share = sheet.database.first(f"SELECT avg(contains({column.sql}, '|')::INTEGER) FROM {sheet.table}")[0]
            select[column.name] = _items(sql) if (share or 0) >= 0.1 else sql
    return select


def _batches(sheet: Sheet, select: Iterable[str], clauses: str = "") -> Any:
    named = ", ".join(f"{sql} AS v{at}" for at, sql in enumerate(select))
    return sheet.database.batches(f"SELECT {named} FROM {sheet.table} {clauses}", ROWS_PER_GROUP)


def _types_of(table: Table) -> list[DataType | None]:
    return [*[None] * table.key_size, *table.columns.values()]


def _key_of(sheet: Sheet, values: Collection[Column]) -> Column:
    """The first column. If that is a value or does not look like a key, the one unique column named like an id."""

    def is_key(column: Column) -> bool:
        cell, unlike = f"nullif({column.sql}::VARCHAR, '')", literal(r".* .*|\d*[.,]\d+|\d+[-./]\d+[-./]\d+.*")
        query = f"SELECT count(DISTINCT {cell}) = count(*), bool_or({cell} SIMILAR TO {unlike}) FROM {sheet.table}"
        is_unique, is_unlike = sheet.database.first(query)
        return bool((is_unique or start_column(sheet, ())) and (is_id_name(column.name) or not is_unlike))

    first, *others = sheet.columns
    named = [
        other for other in others if other not in values and (is_id_name(other.name) or other.name.lower() == "item")
    ]
    usual = [column for column in named if re.fullmatch(r"id|sku|(item|product|user)(id)?", plain_name(column.name))]
    if first not in values and (is_id_name(first.name) or not sheet.has_row_numbers):
        return first if is_id_name(first.name) or not usual or is_key(first) else next(filter(is_key, usual), first)
    if len(keys := list(filter(is_key, usual)) or list(filter(is_key, named))) != 1:
        raise DataError(f"{sheet.path}: cannot tell which column is the key; make it the first, or declare key=")
    return keys[0]


def _declared(sheet: Sheet, types: Types, column: Column, declared: DataType) -> str:
    """SQL for a column in its declared type. Parquet's own types are left to `write_table`, which refuses any loss."""
    item = declared.item or (FLOAT if declared.size else None)
    if column.native and (column.form != "string" or (column.native, declared.kind) == ("VARCHAR", "str")):
        return column.sql if declared.leaf.kind == "str" else milliseconds(column.sql, column.native)
    cell = f"{column.sql}::VARCHAR"
    if item:
        items, value = _items(f"nullif({cell}, '')"), _scalar(types, "item", item, None)
        is_flat = f"if(json_valid({cell}), json_structure({cell}) NOT SIMILAR TO '.[[{{].*', false)"
        has_loss = f"list_bool_or(list_transform({items}, lambda item: {_is_lost('item', value)}))"
        problem = f'is not a valid {declared}; write a list as ["a", "b"] or as a|b'
        sheet.refuse(f"{has_loss} OR ({cell} LIKE '[%' AND NOT {is_flat})", column, problem)
        return f"list_transform({items}, lambda item: {value})"
    if declared.annotation in (int, float) and {look.look for look in types.looks(column)} == {"time"}:
        sql = types.converted(cell, "time", column)
    else:
        sql = _scalar(types, cell, declared, column)
    sheet.refuse(_is_lost(cell, sql), column, f"is not a valid {declared}")
    return sql


def _scalar(types: Types, cell: str, declared: DataType, column: Column | None) -> str:
    if declared.kind == "str":
        return f"nullif({cell}, '')"
    if declared.annotation is int:
        number = types.converted(cell, "number", column, "DECIMAL(38, 12)")
        return f"CASE WHEN {number} % 1 = 0 THEN try_cast({number} AS BIGINT) END"
    return types.converted(cell, "boolean" if declared.annotation is bool else "number", column, "DOUBLE")


def _is_lost(cell: str, sql: str) -> str:
    return f"(({sql}) IS NULL AND NOT {is_among(cell, MISSING)})"


def _items(cell: str) -> str:
    """A list is a JSON array, or its items joined by `|`."""
    parts = f"list_transform(string_split({cell}, '|'), lambda part: trim(part))"
    return (
        f"""CASE WHEN {cell} LIKE '[%' AND json_valid({cell}) THEN from_json({cell}, '["VARCHAR"]') ELSE {parts} END"""
    )


def write_table(chunks: Iterable[list[Any]], table: Table, target: Path) -> TableInfo:
    """Write a table from chunks, each with the key's columns and then the declared ones. Only keys stay in memory."""
    layout = schema(table)
    types = _types_of(table)
    keys, rows = [], 0
    with pyarrow.parquet.ParquetWriter(target, layout, compression="zstd") as writer:
        for chunk in chunks:
            columns = [_cast(*column) for column in zip(chunk, layout, types, strict=True)]
            batch = pyarrow.record_batch(columns, layout)
            writer.write_batch(batch, ROWS_PER_GROUP)
            keys.append(batch.select(range(table.key_size)))
            rows += len(batch)
    if keys:
        names = layout.names[: table.key_size]
        counts = pyarrow.Table.from_batches(keys).group_by(names, use_threads=False).aggregate([([], "count_all")])
        if len(counts) < rows:
            repeated = counts.filter(pyarrow.compute.field("count_all") > 1).slice(0, 1).to_pylist()[0]
            raise ValueError(f"the key {', '.join(brief(repeated[name]) for name in names)} is in several rows")
    return table_info(table, rows)


def _cast(values: Any, field: Any, declared: DataType | None) -> Any:
    """`declared` is `None` for a key."""
    try:
        if isinstance(values, list):
            values = pyarrow.array(values, field.type)
        if field.type == pyarrow.string() and (
            pyarrow.types.is_floating(values.type) or pyarrow.types.is_decimal(values.type)
        ):
            values = values.cast(pyarrow.int64())  # pandas stores integers with a gap as floats.
        values = values.cast(field.type)
    except pyarrow.ArrowException as error:
        raise ValueError(f"column {field.name!r} is not {declared or 'strings or integers'}: {error}") from None
    if declared and declared.size:
        lengths = pyarrow.compute.list_value_length(values).drop_null()
        if wrong := set(lengths.unique().to_pylist()) - {declared.size}:
            raise ValueError(f"column {field.name!r} is {declared}, but a row has {wrong.pop()} numbers")
        if values.flatten().null_count:
            raise ValueError(f"column {field.name!r} has a vector with a missing number")
    return values
