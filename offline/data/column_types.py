"""The type of each column of a sheet, judged from all its cells, and the SQL that converts it.

Ambiguity is an error.
"""

import copy
import json
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

from dateutil import parser

from rankstream.features.columns.values import NO, YES
from rankstream.features.errors import brief
from rankstream.offline.data.database import literal
from rankstream.offline.data.files import DataError
from rankstream.offline.data.sheet import Column, Sheet, milliseconds

Kind = Literal["text", "number", "boolean", "time", "nested"]

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "inf", "-inf", "infinity", "-infinity")

_ID_NAME = re.compile(
    r"(^|[\W_])(?i:id|sku|key|code|zip5?|uid|uuid|plz|postal)$|[a-z0-9](Id|ID|Code)$|(?i:(post|postal|zip)code)$"
    r"|(?i:(user|item|movie)id)$"
)
_WHOLE = r"(\d+|[1-9]\d{{0,2}}([{0} '\x{{2019}}\x{{a0}}\x{{202f}}]\d{{3}})+)"
_NUMBERS = {
    mark: rf"[-+]?({_WHOLE.format(grouping)}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    for mark, grouping in (".,", ",.")
}
_UNIT = r"[$€£¥%]"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"(?i)(\w{{3,9}}, |\w{{3}} )?(\d{{4}}(-\d\d?-|/\d\d?/|\.\d\d?\.)\d\d?|\d\d?[./-]\d\d?[./-]\d\d(\d\d)?"
    rf"|\d\d?(st|nd|rd|th|\.)?[ -]{_MONTH},?[ -]\d\d(\d\d)?|{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}})"
    rf"((,?\s|T)\s*\d\d?:\d\d.{{0,30}})?"
)
_COMPACT = r"(19|20)\d\d[01]\d[0-3]\d(T?[0-2]\d[0-5]\d[0-5]\dZ?)?"
_ISO = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d(:?\d\d)?)?)?"
_DAY_MONTH = r"^(?:\w{3,9},? )?(\d\d?)([./-])(\d\d?)[./-]\d\d"


@dataclass(frozen=True)
class Conventions:
    """How to read a date such as 01/02/2026, and the zone of times that name none."""

    day_first: bool | None = None
    zone: ZoneInfo = ZoneInfo("UTC")  # noqa: RUF009


class _Look(NamedTuple):
    """Some cells of a column that look alike, with the first of them."""

    look: str
    detail: str | None
    unit: str | None
    cells: int
    place: int
    cell: str


def is_id_name(name: str) -> bool:
    """Whether a column's name marks it as an id or a code."""
    return _ID_NAME.search(name) is not None


def is_among(cell: str, words: tuple[str, ...]) -> str:
    """SQL for whether a cell is one of these words, in any letter case."""
    return f"(lower({cell}) IN ({', '.join(map(literal, words))}))"


def as_number(cell: str) -> str:
    """SQL for a cell's number, with a decimal point or comma. It is NULL for any other text."""
    return f"try_cast(replace({cell}, ',', '.') AS DOUBLE)"


def is_serial_date(cell: str) -> str:
    """SQL for whether a cell could be a spreadsheet's number for a day of our times."""
    return f"coalesce({as_number(cell)} BETWEEN 20000 AND 80000, false)"


def share_of_times(sheet: Sheet, column: Column) -> float:
    """The share of its filled cells that are dates, or numbers that are large enough to be Unix times."""
    if column.form == "time":
        return 1
    cell = f"{column.sql}::VARCHAR"
    is_time = f"{_matches(cell, f'{_DATE}|{_COMPACT}')} OR coalesce({as_number(cell)}, 0) BETWEEN 1e8 AND 1e20"
    query = f"SELECT coalesce(avg(({is_time})::INTEGER), 1) FROM {sheet.table} WHERE NOT {is_among(cell, MISSING)}"
    (share,) = sheet.database.first(query)
    return float(share)


def refuse_serial_dates(sheet: Sheet, column: Column) -> None:
    """Refuse a column of a spreadsheet's numbers for days, which in a log could be seconds as well."""
    cell = f"{column.sql}::VARCHAR"
    if not sheet.has(f"NOT {is_serial_date(cell)} AND NOT {is_among(cell, MISSING)}"):
        problem = "could be a spreadsheet's serial number; save the column as dates, or leave it out with `ignore=`"
        sheet.refuse(is_serial_date(cell), column, problem)


def _matches(cell: str, pattern: str) -> str:
    return f"regexp_full_match({cell}, {literal(pattern)})"


def _bare(cell: str) -> str:
    """With plain digits, and without a unit."""
    narrow = (
        f"translate({cell}, '\uff10\uff11\uff12\uff13\uff14\uff15\uff16\uff17\uff18\uff19\uff0e\u2212', '0123456789.-')"
    )
    return f"regexp_replace({narrow}, '^{_UNIT} ?| ?{_UNIT}$', '')"


class Types:
    """The types of a sheet's columns. `fixed` settles some by name. With `lenient`, mixed cells and dates are text."""

    def __init__(
        self, sheet: Sheet, fixed: Mapping[str, Kind], conventions: Conventions | None = None, lenient: bool = False
    ) -> None:
        self._sheet, self._fixed, self._lenient = sheet, fixed, lenient
        self._conventions = conventions or Conventions()
        self.looks = cache(self._survey)
        sheet.database.first(f"SET GLOBAL TimeZone = {literal(self._conventions.zone.key)}")

    def settling(self, kinds: Mapping[str, Kind]) -> "Types":
        """The same types, with those of some more columns settled."""
        types = copy.copy(self)
        types._fixed = {**self._fixed, **kinds}
        return types

    def kind(self, column: Column) -> Kind:
        """A column's kind. It raises `DataError` where most cells have a type that the others lack."""
        if column.name in self._fixed:
            return self._fixed[column.name]
        if column.form not in ("written", "string"):
            return "text" if is_id_name(column.name) and column.form != "nested" else column.form
        looks, counts = self.looks(column), Counter[str]()
        for look in looks:
            counts[look.look] += look.cells
        if not counts or "code" in counts or (is_id_name(column.name) and "nested" not in counts):
            return "text"
        usual: Any = max(counts, key=lambda look: (counts[look], look == "text"))
        odd = next((look for look in looks if look.look != usual), None)
        if column.form == "string" and usual != "time":
            # Quoted whole numbers are usually codes, and quoted fractions usually numbers.
            is_fraction = not (odd or column.native or self._lenient) and any(look.detail == "." for look in looks)
            return "number" if is_fraction and not any(look.unit for look in looks) else "text"
        if usual == "text" or (self._lenient and (odd or usual == "time" or any(look.unit for look in looks))):
            return "text"
        if odd:
            raise self._error(odd, column, f"is not a {usual}, as most of its cells are; mend it")
        return usual  # type: ignore[no-any-return]

    def values(self, column: Column, *, required: bool = False) -> str:
        """SQL for the column's values, which are NULL where missing. Raises DataError for a cell that gives none."""
        kind, cell = self.kind(column), column.sql
        if kind == "text":
            sql = self._text(column, required)
        elif column.native and column.form in (kind, "time"):
            sql = column.json if kind == "nested" else milliseconds(cell, column.native)
            sql = f"CASE WHEN isfinite({sql}) THEN {sql} END" if column.native in ("FLOAT", "DOUBLE") else sql
        else:
            cell = f"{cell}::VARCHAR"
            sql = self.converted(cell, kind, column)
            if not self._sheet.has(f"({sql}) IS NULL"):
                return sql
            if kind == "time":
                refuse_serial_dates(self._sheet, column)
            is_lost = f"({sql}) IS NULL AND NOT {is_among(cell, MISSING)}"
            self._sheet.refuse(is_lost, column, "is not valid JSON" if kind == "nested" else f"is not a valid {kind}")
        if required:
            self._sheet.refuse(f"({sql}) IS NULL", column, "is empty")
        return sql

    def identifiers(self, column: Column) -> str:
        """SQL for a column of ids, which are NULL where empty."""
        return self._text(column, is_id=True)

    def converted(self, cell: str, kind: Kind, column: Column | None = None, sql_type: str | None = None) -> str:
        """SQL that converts text, and gives NULL where it cannot. With no `column`, numbers have a decimal point."""
        if kind == "boolean":
            return f"CASE WHEN {is_among(cell, YES)} THEN true WHEN {is_among(cell, NO)} THEN false END"
        if kind == "nested":
            return f"CASE WHEN json_valid({cell}) AND NOT {is_among(cell, MISSING)} THEN json({cell})::VARCHAR END"
        if kind == "time" and column:
            return self._time(cell, column)
        units = [look for look in self.looks(column) if look.unit] if column else []
        for look in (look for look in units if look.unit == "%" or look.unit != units[0].unit):
            raise self._error(look, column, "has a unit; save plain numbers")  # type: ignore[arg-type]
        mark = self._decimal_mark if column and column.form == "written" else "."
        is_whole = column and all(look.detail == "whole" for look in self.looks(column))
        sql_type = sql_type or ("BIGINT" if is_whole else "DOUBLE")
        plain = "-?[0-9]+" + "([.][0-9]+)?" * (mark == ".")
        digits = f"replace(regexp_replace({_bare(cell)}, '[^-+0-9eE{mark}]', '', 'g'), ',', '.')"
        return f"""CASE WHEN {_matches(cell, plain)} THEN try_cast({cell} AS {sql_type})
            WHEN {_matches(_bare(cell), _NUMBERS[mark])} AND NOT contains({cell}, '%')
            AND isfinite(try_cast({digits} AS DOUBLE))
            THEN try_cast({digits} AS {sql_type}) END"""

    def _survey(self, column: Column) -> list[_Look]:
        """The looks of the cells that are not missing, in the order of their first appearance."""
        point, comma = (_matches(_bare("cell"), pattern) for pattern in _NUMBERS.values())
        first, mark, second = (f"regexp_extract(cell, {literal(_DAY_MONTH)}, {group})" for group in (1, 2, 3))
        first, second = (f"try_cast({number} AS INTEGER)" for number in (first, second))
        order = f"""CASE WHEN {second} > 12 THEN 'mdy' WHEN {first} > 12 OR {mark} = '.' THEN 'dmy'
            WHEN {first} <> {second} THEN 'either' END"""
        marks = f"""CASE WHEN {point} <> {comma} THEN if({point}, '.', ',')
            WHEN cell LIKE '%,%' OR (cell LIKE '%.%' AND {";" in self._sheet.separators}) THEN 'either' END"""
        look = f"""CASE WHEN {_matches("cell", "0[0-9]+|[0-9]{16,}")} THEN ['code', NULL]
            WHEN {_matches("cell", "-?[0-9]{1,18}")} THEN ['number', 'whole']
            WHEN {is_among("cell", MISSING)} THEN NULL
            WHEN {_matches("cell", _DATE)} THEN ['time', {order}]
            WHEN {point} OR {comma} THEN ['number', {marks}, regexp_extract(cell, '{_UNIT}')]
            WHEN {is_among("cell", (*YES[:2], *NO[:2]))} THEN ['boolean', NULL]
            WHEN cell[1] || cell[-1] IN ('[]', '{{}}') THEN ['nested', NULL] ELSE ['text', NULL] END"""
        cells = f"""SELECT {column.sql}::VARCHAR AS cell, count(*) AS n, min(place) AS place
            FROM {self._sheet.table} GROUP BY 1"""
        query = f"""SELECT look[1], look[2], look[3], sum(n), min(place), arg_min(cell, place)
            FROM (SELECT *, {look} AS look FROM ({cells}) WHERE cell NOT NULL) WHERE look NOT NULL GROUP BY look
            ORDER BY min(place)"""
        return list(map(_Look._make, self._sheet.database.rows(query)))

    @cached_property
    def _decimal_mark(self) -> str:
        """From the first number that can be read only one way. Where commas are decimal, cells end in semicolons."""
        written = (column for column in self._sheet.columns if column.form == "written")
        numeric = (column for column in written if self.kind(column) == "number")
        looks = [look for column in numeric for look in self.looks(column) if look.look == "number"]
        clear = [look for look in looks if look.detail in (".", ",")]
        if clear:
            return str(min(clear, key=lambda look: look.place).detail)
        for look in (look for look in looks if look.detail == "either"):
            place = self._sheet.place(look.place)
            raise DataError(f"{place}: {look.cell!r} could have decimals or thousands; save the numbers like 1234.5")
        return "."

    def _text(self, column: Column, is_id: bool) -> str:
        text = f"nullif({column.sql}::VARCHAR, '')"
        if column.form == "number":
            return rf"nullif(regexp_replace(replace({text}, 'NaN', 'nan'), '\.0*$', ''), 'nan')"
        if column.form == "written" and (is_id or is_id_name(column.name)):
            floated = _matches(text, r"-?\d+\.0")
            if not self._sheet.has(f"NOT {floated}") and self._sheet.has(floated):
                (first,) = self._sheet.database.first(f"SELECT arg_min({text}, place) FROM {self._sheet.table}")
                self._sheet.refuse(floated, column, f"would not match {first[:-2]}; save ids as integers")
        return text

    def _time(self, cell: str, column: Column) -> str:
        orders = {look.detail: f"{self._sheet.place(look.place)}: {look.cell!r}" for look in self.looks(column)}
        if self._conventions.day_first is not None:
            orders["dmy" if self._conventions.day_first else "mdy"] = "`dates=`"
        if {"dmy", "mdy"} <= orders.keys():
            raise DataError(f"{orders['dmy']} has the day first, but {orders['mdy']} has the month first")
        if any(look[:2] == ("time", "either") for look in self.looks(column)) and not {"dmy", "mdy"} & orders.keys():
            advice = 'add `dates="dmy"` or `dates="mdy"`'
            raise DataError(f"{orders['either']} could have the day or the month first; {advice}")
        database, zone, day_first = self._sheet.database, self._conventions.zone, "dmy" in orders

        def parse(text: str) -> int | None:
            return _written_time(text, day_first, zone)

        name = next(database.names)
        database.connection.create_function(name, parse, ["VARCHAR"], "BIGINT", null_handling="special")
        # From 1973 on, a number's size tells seconds from milli-, micro- and nanoseconds.
        number = f"replace({cell}, ',', '.')::DOUBLE"
        units = (
            f"WHEN {number} >= 1e{8 + n} AND {number} < 1e{11 + n} THEN {number} * 1e{3 - n}" for n in (0, 3, 6, 9)
        )
        return f"""CASE WHEN {_matches(cell, _COMPACT)} THEN {name}({cell})
            WHEN {_matches(cell, "[0-9]+([.,][0-9]+)?(e[+][0-9]+)?")} THEN round(CASE {" ".join(units)} END)::BIGINT
            WHEN {_matches(cell, _ISO)} THEN round(epoch_us(try_cast({cell} AS TIMESTAMPTZ)) / 1000)::BIGINT
            WHEN {_matches(cell, _DATE)} THEN {name}({cell}) END"""

    def _error(self, look: _Look, column: Column, problem: str) -> DataError:
        place = self._sheet.place(look.place)
        advice = f"add `text={json.dumps(column.name, ensure_ascii=False)}`"
        return DataError(f"{place}: {brief(look.cell)} in column {column.name!r} {problem}, or {advice}")


@lru_cache(2**16)
def _written_time(text: str, day_first: bool, zone: ZoneInfo) -> int | None:
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # A zone's abbreviation that dateutil does not know would be ignored.
        try:
            # It reads GMT+2 as POSIX does, as two hours behind.
            plain = re.sub(r"(GMT|UTC)(?=[-+])|\[[\w/+-]+\]$", "", text)
            moment = parser.parse(plain, dayfirst=day_first and not text[:4].isdigit())
        except (Warning, OverflowError, ValueError):
            return None
    return round((moment if moment.tzinfo else moment.replace(tzinfo=zone)).timestamp() * 1000)
