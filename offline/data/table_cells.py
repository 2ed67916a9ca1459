"""The SQL that gives a table's cells their types: those that are declared, or else those that they have."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from rankstream.features.columns.types import FLOAT, DataType
from rankstream.features.graph.tables import Table
from rankstream.models.packages.table_file import schema
from rankstream.offline.data.column_types import MISSING, Types, is_among, is_id_name
from rankstream.offline.data.database import literal
from rankstream.offline.data.sheet import Column, Sheet, milliseconds

_LEAST_SHARE_OF_LISTS = 0.1
"""The share of a text column's cells that must have a `|` for it to hold lists."""


def declared_cells(sheet: Sheet, types: Types, column: Column, declared: DataType) -> str:
    """SQL for a column in its declared type. Parquet's own types are left to `cast_column`, which refuses any loss."""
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


def inferred_cells(sheet: Sheet, types: Types, column: Column) -> str:
    """SQL for a column that is not declared, in a type that a declaration could give it."""
    if column.native:
        return types.values(column) if is_id_name(column.name) else column.sql
    values, kind = types.values(column), types.kind(column)
    if kind == "nested":
        return f"from_json({values}, {literal(json.dumps(sheet.structure(values)))})"
    if kind == "text" and sheet.separators:
        (share,) = sheet.database.first(f"SELECT avg(contains({column.sql}, '|')::INTEGER) FROM {sheet.table}")
        return _items(values) if (share or 0) >= _LEAST_SHARE_OF_LISTS else values
    return values


def cast_column(values: Any, field: Any, declared: DataType | None) -> Any:
    """A list or an Arrow array in a field's type. It raises `ValueError` for any loss. A key has no `declared` type."""
    try:
        if isinstance(values, list):
            values = pyarrow.array(values, field.type)
        is_fractional = pyarrow.types.is_floating(values.type) or pyarrow.types.is_decimal(values.type)
        if is_fractional and field.type == pyarrow.string():
            values = values.cast(pyarrow.int64())  # pandas stores integers with a gap as floats.
        values = values.cast(field.type)
    except pyarrow.ArrowException as error:
        raise ValueError(f"column {field.name!r} is not {declared or 'strings or integers'}: {error}") from None
    if declared and declared.size:
        lengths = pyarrow.compute.list_value_length(values).drop_null()
        for length in set(lengths.unique().to_pylist()) - {declared.size}:
            raise ValueError(f"column {field.name!r} is {declared}, but a row has {length} numbers")
        if values.flatten().null_count:
            raise ValueError(f"column {field.name!r} has a vector with a missing number")
    return values


def cast_columns(columns: Sequence[Any], table: Table) -> list[Any]:
    """The columns of a table's key and its declared ones, each cast."""
    declared = [*[None] * table.key_size, *table.columns.values()]
    return list(map(cast_column, columns, schema(table), declared))
