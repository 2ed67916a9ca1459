"""The columns by which a table's file says when each row is valid, under the names that common tools give them."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rankstream.features.columns.values import NO, YES
from rankstream.offline.data.column_types import MISSING, Types, as_number, is_among, is_serial_date
from rankstream.offline.data.files import DataError, report_dropped
from rankstream.offline.data.sheet import Column, Sheet, milliseconds
from rankstream.ranking.clock import unix_ms

_STARTS = ("valid_from", "dbt_valid_from", "_fivetran_start", "__START_AT")
_ENDS = ("valid_to", "valid_until", "dbt_valid_to", "_fivetran_end", "__END_AT")
_DELETES = ("deleted", "is_deleted", "dbt_is_deleted", "_fivetran_deleted", "_hoodie_is_deleted")
START_NAME = re.compile(r"valid.?from|fivetran.?start|__start_at", re.IGNORECASE)
"""A pattern that the header of every dated file has."""
_DAY_MS = 86_400_000
_SERIAL_OF_1970, _LAST_SERIAL = 25_569, 2_958_465
"""A spreadsheet counts days from 1900, up to the end of the year 9999."""
_LAST_DAY_MS = (_LAST_SERIAL - _SERIAL_OF_1970) * _DAY_MS
_NEVER = 2**62


class Validity(NamedTuple):
    """SQL for the time from which each row is valid, the time at which it ends, and whether it marks a removal."""

    start: str
    end: str
    is_deleted: str

    def latest(self, keys: Sequence[str], until: int | None) -> str:
        """The clauses that keep each key's version of now, or of just before `until`. The later row wins a tie."""
        order = f"row_number() OVER (PARTITION BY {', '.join(keys)} ORDER BY {self.start} DESC, place DESC)"
        until = until or unix_ms() + 1
        is_live = f"NOT {self.is_deleted} AND {self.end} >= {until}"
        return f"WHERE {self.start} < {until} QUALIFY {order} = 1 AND {is_live} ORDER BY place"

    def final_end(self, keys: Sequence[str]) -> str:
        """SQL for a row's end, which is NULL if it has none or if the key's next version has begun by then."""
        return f"CASE WHEN {self.end} < coalesce({self.next_start(keys)}, {_NEVER}) THEN {self.end} END"

    def next_start(self, keys: Sequence[str]) -> str:
        """SQL for the start of the key's next version."""
        return f"lead({self.start}) OVER (PARTITION BY {', '.join(keys)} ORDER BY {self.start}, place)"


def start_column(sheet: Sheet, declared: Collection[str]) -> Column | None:
    """The column that dates a file's rows, if it is dated. A `declared` column is a value like any other."""
    return _marker(sheet, _STARTS, declared)


def validity_columns(sheet: Sheet, declared: Collection[str]) -> list[Column]:
    """All the columns that say when a dated file's rows are valid."""
    markers = (_marker(sheet, names, declared) for names in (_STARTS, _ENDS, _DELETES))
    return list(filter(None, markers)) if start_column(sheet, declared) else []


def read_validity(sheet: Sheet, types: Types, keys: Sequence[str], declared: Collection[str]) -> Validity | None:
    """The validity of a file's rows, if it is dated."""
    start, end, deleted = (_marker(sheet, names, declared) for names in (_STARTS, _ENDS, _DELETES))
    if not start:
        return None
    if deleted:
        sheet.refuse(_is_no_flag(deleted), deleted, "is not a valid bool")
    validity = Validity(
        f"coalesce({_time_ms(sheet, types, start)}, 0)",
        f"coalesce({_time_ms(sheet, types, end)}, {_NEVER})" if end else str(_NEVER),
        _is_set(deleted) if deleted else "false",
    )
    if end:
        sheet.refuse(f"{validity.end} < {validity.start}", end, f"is before {start.name!r}")
        _refuse_last_days(sheet, validity, keys, end)
    return validity


def without_deleted(sheet: Sheet, declared: Collection[str]) -> Sheet:
    """An undated file without the rows that are marked as deleted, which it reports. A dated one keeps them."""
    flag = _marker(sheet, _DELETES, declared)
    if not flag or start_column(sheet, declared) or sheet.has(_is_no_flag(flag)):
        return sheet
    count = sheet.count(_is_set(flag))
    if not count:
        return sheet
    report_dropped(f"{sheet.path}: left out the rows in which {flag.name!r} is true ({count:,})")
    return sheet.without(_is_set(flag))


def _marker(sheet: Sheet, names: Sequence[str], declared: Collection[str]) -> Column | None:
    """A name with underscores before it must be spelt so, since `start_at` is often a value."""
    values = list(map(sheet.find, declared))
    found = ((name, sheet.find(name)) for name in names)
    markers = (column for name, column in found if column and (name[0] != "_" or column.name[0] == "_"))
    return next((column for column in markers if column not in values), None)


def _is_set(flag: Column) -> str:
    return f"coalesce({is_among(f'{flag.sql}::VARCHAR', YES)}, false)"


def _is_no_flag(flag: Column) -> str:
    return f"NOT {is_among(f'{flag.sql}::VARCHAR', (*YES, *NO, *MISSING))}"


def _time_ms(sheet: Sheet, types: Types, column: Column) -> str:
    """SQL for a column of dates, of Unix times or of a spreadsheet's serial numbers."""
    if column.form == "time" and column.native:
        return milliseconds(column.sql, column.native)
    cell = f"{column.sql}::VARCHAR"
    number = as_number(cell)
    has_serials = sheet.has(is_serial_date(cell))
    is_serial = f"{has_serials} AND {number} BETWEEN 1 AND {_LAST_SERIAL + 1}"
    time_ms = f"""CASE WHEN {number} = 0 THEN 0
        WHEN {is_serial} THEN round(({number} - {_SERIAL_OF_1970}) * {_DAY_MS})::BIGINT
        WHEN {number} BETWEEN {_LAST_DAY_MS} AND {_LAST_DAY_MS + _DAY_MS} THEN {_NEVER}
        ELSE {types.converted(cell, "time", column)} END"""
    sheet.refuse(f"({time_ms}) IS NULL AND NOT {is_among(cell, MISSING)}", column, "is no date or Unix time")
    return time_ms


def _refuse_last_days(sheet: Sheet, validity: Validity, keys: Sequence[str], end: Column) -> None:
    """Some warehouses give the last day on which a row holds. Read as its end, each key would lack a day."""
    gaps = f"SELECT {validity.next_start(keys)} - {validity.end} AS gap FROM {sheet.table}"
    count, are_all_a_day = sheet.database.first(f"SELECT count(gap), bool_and(gap = {_DAY_MS}) FROM ({gaps})")
    if count > 1 and are_all_a_day:
        raise DataError(
            f"{sheet.path}: each version ends a day before the next begins; if {end.name!r} is the last day on which "
            "a row holds, add a day to it"
        )
