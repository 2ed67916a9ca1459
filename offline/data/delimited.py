"""Delimited text as spreadsheets and people save it: any separator, a title, empty rows, totals.

Python's `csv` splits the cells. DuckDB's reader gives no line numbers, and drops all that follows an open quote.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from rankstream.offline.data.database import Database, literal
from rankstream.offline.data.files import DataError, NoRows, open_text, report_dropped
from rankstream.offline.data.totals import is_total

_TITLE_ROWS = 50
_HIVE_NULL = "\\N"
"""A missing value, as Hive, MySQL, PostgreSQL and ClickHouse write it."""
_SPACE = " \t\n\r\v\f\u00a0\u2009\u202f\u3000"


def plain_name(name: str) -> str:
    """What is left of a column's name when letter case and spacing are ignored."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def load_delimited(database: Database, path: Path, expected: Iterable[str]) -> tuple[str, list[str], str]:
    """A table of `line` and the cells `c0`, `c1` and so on, with the header and the separator."""
    separator, start, header = _find_header(path, set(map(plain_name, expected)))
    width, trimmed = len(header), "trim(replace(nfc_normalize(cells[{0}]), chr(160), ' '), {1})"
    # The functions are slow, and most cells need none of them.
    cell = f"""CASE WHEN cells[{{0}}] = {literal(_HIVE_NULL)} THEN ''
        WHEN regexp_full_match(cells[{{0}}], '([!-~]([ -~]*[!-~])?)?') THEN cells[{{0}}] ELSE {trimmed} END"""
    select = "".join(f"{cell.format(at + 1, literal(_SPACE))} AS c{at}, " for at in range(width))
    select += f"line, len(cells) AS width, trim(array_to_string(cells[{width + 1}:], '')) <> '' AS overflows"
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        try:
            rows = dropwhile(lambda row: row[0] <= start, _rows(path, separator, quoting=quoting, strict=True))
            table = database.load(rows, select, line="int64", cells="strings")
            if database.first(f"SELECT max(line) - count(*) > {start} FROM {table}")[0]:  # A cell has a line break.
                _check_quotes(database, path, table, separator, width)
            break
        except DataError:
            # In tab-separated text a quote is often just a character.
            if separator != "\t" or quoting == csv.QUOTE_NONE:
                raise
    _drop_rows_without_data(database, path, table, header, start)
    named = max(at for at in range(width) if header[at])
    bad = database.first(f"SELECT line, width FROM {table} WHERE overflows OR width <= {named} ORDER BY 1 LIMIT 1")
    if bad:
        raise DataError(f"{path}:{bad[0]}: {bad[1]} cells, but the header has {width}")
    return table, header, separator


def _drop_rows_without_data(database: Database, path: Path, table: str, header: Sequence[str], start: int) -> None:
    """Delete the empty rows, and delete and report those that repeat the header or hold units or totals."""
    cells = [f"c{at}" for at in range(len(header))]

    def drop(condition: str, what: str | None = None) -> None:
        (count,) = database.first(f"DELETE FROM {table} WHERE NOT overflows AND {condition}")
        if count and what:
            report_dropped(f"{path}: left out {what}" + f", {count:,} times" * (count > 1))

    drop(" AND ".join(f"coalesce({cell}, '') = ''" for cell in cells))
    drop("width = 1 AND c0 LIKE '```%'")
    repeats = " AND ".join(f"{cell} = {literal(name)}" for cell, name in zip(cells, header, strict=True))
    drop(repeats, "a row that repeats the header")
    drop(f"line = {start + 1} AND c0 = '' AND concat({', '.join(cells)}) SIMILAR TO '[-$€£¥%]*'", "a row of units")
    last = database.first(f"SELECT line, {', '.join(cells)} FROM {table} ORDER BY line DESC LIMIT 1")
    if last and is_total(database, table, last[0], last[1:], f"{path}:{last[0]}"):
        drop(f"line = {last[0]}", f"the row of totals in line {last[0]}")


def _find_header(path: Path, expected: set[str]) -> tuple[str, int, list[str]]:
    """The separator, line and cells of the row that shows the most of the expected names, and has the usual width."""
    candidates = [
        (separator, line, [cell.strip() for cell in row])
        for separator in ",;\t|"
        for line, row in islice((row for row in _rows(path, separator) if "".join(row[1]).strip()), _TITLE_ROWS)
    ]
    if not candidates:
        raise NoRows(f"{path} is empty")

    def merit(candidate: tuple[str, int, list[str]]) -> tuple[int, bool, int, int]:
        separator, line, row = candidate
        # A wrong separator, such as the bar of a list, splits few of the rows alike.
        alike = sum(len(other) == len(row) for mark, _, other in candidates if mark == separator)
        return len(expected & set(map(plain_name, row))), sum(map(bool, row)) > 1, alike, -line

    separator, line, header = max(candidates, key=merit)
    above = sum(mark == separator and earlier < line for mark, earlier, _ in candidates)
    if above:
        report_dropped(f"{path}: left out what stands above the header in line {line}")
    return separator, line, header


def _check_quotes(database: Database, path: Path, table: str, separator: str, width: int) -> None:
    """Two stray quotes make one cell of several rows, in which each line break comes with a row's separators."""
    for at in range(width * (width > 1)):
        breaks, separators = (f"(strlen(c{at}) - strlen(replace(c{at}, {literal(c)}, '')))" for c in ("\n", separator))
        merged = f"c{at} LIKE '%\n%' AND {separators} = {breaks} * {width - 1} AND c{at} NOT LIKE '%{separator} %'"
        bad = database.first(f"SELECT line - {breaks} FROM {table} WHERE {merged} ORDER BY 1 LIMIT 1")
        if bad:
            raise DataError(
                f"{path}:{bad[0]}: a quote opens a cell that swallows the next rows; write it as two quotes"
            )


def _rows(path: Path, separator: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(2**24)
    with open_text(path) as text:
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, **dialect)
        try:
            for row in reader:
                yield reader.line_num, row
        except csv.Error as error:
            raise DataError(f"{path}:{reader.line_num}: {error}") from None
