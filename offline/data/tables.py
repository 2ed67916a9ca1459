"""The reading of a user's table file: into a package's, in the declared types, or as it is."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from rankstream.features.columns.types import FLOAT, DataType
from rankstream.features.errors import brief
from rankstream.features.graph.tables import Table
from rankstream.models.packages.manifest import TableInfo
from rankstream.models.packages.table_file import ROWS_PER_GROUP, schema, table_info
from rankstream.offline.data.column_types import MISSING, Kind, Types, is_among, is_id_name
from rankstream.offline.data.database import literal, scratch_database
from rankstream.offline.data.delimited import plain_name
from rankstream.offline.data.files import DataError
from rankstream.offline.data.sheet import Column, Sheet, milliseconds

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


def convert_table(source: Path, table: Table, target: Path) -> TableInfo:
    """Write a user's table file in a package's form, and return its record for the manifest."""
    with scratch_database() as database:
        sheet = Sheet(database, [source], (*(table.key or ()), *table.columns))
        columns = {sheet[name]: declared for name, declared in table.columns.items()}
        keys = [sheet[name] for name in table.key] if table.key else [_key_of(sheet, columns)]
        kinds: dict[str, Kind] = {column.name: "text" for column in sheet.columns}
        kinds |= {column.name: "number" for column, kind in columns.items() if kind.annotation in (int, float)}
        types = Types(sheet, kinds | {key.name: "text" for key in keys})
        select = [key.sql if key.native == "VARCHAR" else types.values(key, required=True) for key in keys]
        for key, sql in zip(keys, select, strict=True):
            sheet.refuse(f"{sql} IS NULL", key, "is empty")
        select += [_declared(sheet, types, sheet[name], declared) for name, declared in table.columns.items()]
        try:
            info = write_table((batch.columns for batch in _batches(sheet, select)), table, target)
        except (pyarrow.ArrowException, ValueError, OSError) as error:
            raise DataError(f"{source}: {error}") from None
    if not info.rows:
        raise DataError(f"{source} has no rows")
    return info


def table_batches(source: Path, texts: Collection[str] = ()) -> Iterator[Any]:
    """Arrow batches, key first, with the types that a declared table could give the columns. `texts` stay text."""
    with scratch_database() as database:
        sheet = Sheet(database, [source], texts)
        key = _key_of(sheet, [sheet[name] for name in texts])
        fixed: dict[str, Kind] = {column.name: "text" for column in (key, *map(sheet.__getitem__, texts))}
        types, select = Types(sheet, fixed, lenient=True), {}
        for column in dict.fromkeys([key, *sheet.columns]):
            is_kept = column.native and column != key and (column.name in fixed or not is_id_name(column.name))
            select[column.name] = sql = column.sql if is_kept else types.values(column)
            if not column.native and types.kind(column) == "nested":
                select[column.name] = f"from_json({sql}, {literal(json.dumps(sheet.structure(sql)))})"
            elif sheet.separators and column.name not in fixed and types.kind(column) == "text":
                share = database.first(f"SELECT avg(contains({column.sql}, '|')::INTEGER) FROM {sheet.table}")[0]
                select[column.name] = _items(sql) if (share or 0) >= 0.1 else sql
        for batch in _batches(sheet, select.values()):
            yield batch.rename_columns(list(select))


def _batches(sheet: Sheet, select: Iterable[str]) -> Any:
    named = ", ".join(f"{sql} AS v{at}" for at, sql in enumerate(select))
    return sheet.database.connection.sql(f"SELECT {named} FROM {sheet.table}").to_arrow_reader(ROWS_PER_GROUP)


def _key_of(sheet: Sheet, values: Collection[Column]) -> Column:
    """The first column. If that is a value or does not look like a key, the one unique column named like an id."""

    def is_key(column: Column) -> bool:
        cell, unlike = f"nullif({column.sql}::VARCHAR, '')", literal(r".* .*|\d*[.,]\d+|\d+[-./]\d+[-./]\d+.*")
        query = f"SELECT count(DISTINCT {cell}) = count(*), bool_or({cell} SIMILAR TO {unlike}) FROM {sheet.table}"
        is_unique, is_unlike = sheet.database.first(query)
        return bool(is_unique and (is_id_name(column.name) or not is_unlike))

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
    types: list[DataType | None] = [*[None] * table.key_size, *table.columns.values()]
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
