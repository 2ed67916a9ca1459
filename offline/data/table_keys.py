"""The choice of a table's key among its file's columns, where none is declared."""

import re
from collections.abc import Collection

from rankstream.offline.data.column_types import is_id_name
from rankstream.offline.data.database import literal
from rankstream.offline.data.delimited import plain_name
from rankstream.offline.data.files import DataError
from rankstream.offline.data.sheet import Column, Sheet
from rankstream.offline.data.validity import start_column

_USUAL_NAME = re.compile(r"id|sku|(item|product|user)(id)?")
_UNLIKE_A_KEY = literal(r".* .*|\d*[.,]\d+|\d+[-./]\d+[-./]\d+.*")
"""Several words, a fraction or a date."""


def key_column(sheet: Sheet, values: Collection[Column]) -> Column:
    """The first column. If that is one of the `values` or is unlike a key, the one unique column named like an id."""
    first, *others = sheet.columns
    if first not in values and is_id_name(first.name):
        return first
    candidates = [column for column in others if column not in values and _is_named_like_a_key(column)]
    usual = [column for column in candidates if _USUAL_NAME.fullmatch(plain_name(column.name))]
    if first not in values and not sheet.has_row_numbers:
        return next((column for column in (first, *usual) if _is_like_a_key(sheet, column)), first) if usual else first
    keys = [column for column in usual if _is_like_a_key(sheet, column)]
    keys = keys or [column for column in candidates if _is_like_a_key(sheet, column)]
    if len(keys) != 1:
        raise DataError(f"{sheet.path}: cannot tell which column is the key; make it the first, or declare key=")
    return keys[0]


def _is_named_like_a_key(column: Column) -> bool:
    return is_id_name(column.name) or column.name.lower() == "item"


def _is_like_a_key(sheet: Sheet, column: Column) -> bool:
    cell = f"nullif({column.sql}::VARCHAR, '')"
    is_unique, has_unlike_cells = sheet.database.first(
        f"SELECT count(DISTINCT {cell}) = count(*), bool_or({cell} SIMILAR TO {_UNLIKE_A_KEY}) FROM {sheet.table}"
    )
    may_repeat = start_column(sheet, ()) is not None
    return bool((is_unique or may_repeat) and (is_id_name(column.name) or not has_unlike_cells))
