"""Delimited text as spreadsheets and people save it: any separator, a title, empty rows, totals.

Python's `csv` splits the cells. DuckDB's reader gives no line numbers, and drops all that follows an open quote.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from rankstream.offline.data.database import Database, literal
from rankstream.offline.data.files import DataError, NoRows, open_text

_TITLE_ROWS = 50
_SPACE = " \t\n\r\v\f\u00a0\u2009\u202f\u3000"


def plain_name(name: str) -> str:
    """What is left of a column's name when letter case and spacing are ignored."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def load_delimited(database: Database, path: Path, expected: Iterable[str]) -> tuple[str, list[str], str]:
    """A table of `line` and the cells `c0`, `c1` and so on, with the header and the separator."""
    separator, start, header = _find_header(path, set(map(plain_name, expected)))
    width, trimmed = len(header), "trim(replace(nfc_normalize(cells[{0}]), chr(160), ' '), {1})"
    # The functions are slow, and most cells need none of them.
    cell = f"CASE WHEN regexp_full_match(cells[{{0}}], '([!-~]([ -~]*[!-~])?)?') THEN cells[{{0}}] ELSE {trimmed} END"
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
    cells, named = [f"c{at}" for at in range(width)], max(at for at in range(width) if header[at])
    is_empty, joined = " AND ".join(f"coalesce({cell}, '') = ''" for cell in cells), f"concat({', '.join(cells)})"
    repeats = " AND ".join(f"{cell} = {literal(name)}" for cell, name in zip(cells, header, strict=True))
    is_total = rf"{joined} SIMILAR TO '(?i)((grand )?totals?|sum):?[\d.,\s-]*' AND c0 NOT SIMILAR TO '.*\d.*'"
    is_units = f"{joined} SIMILAR TO '[-$€£¥%]*' AND c0 = ''"
    delete = f"DELETE FROM {table} WHERE NOT overflows AND "
    database.first(f"{delete} (({is_empty}) OR ({repeats}) OR (width = 1 AND c0 LIKE '```%'))")
    (last,) = database.first(f"SELECT coalesce(max(line), 0) FROM {table}")
    database.first(f"{delete} line = {start + 1} AND {is_units}; {delete} line = {last} AND width > 1 AND {is_total}")
    if bad := database.first(f"SELECT line, width FROM {table} WHERE overflows OR width <= {named} ORDER BY 1 LIMIT 1"):
        raise DataError(f"{path}:{bad[0]}: {bad[1]} cells, but the header has {width}")
    return table, header, separator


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

    return max(candidates, key=merit)


def _check_quotes(database: Database, path: Path, table: str, separator: str, width: int) -> None:
    """Two stray quotes make one cell of several rows, in which each line break comes with a row's separators."""
    for at in range(width * (width > 1)):
        breaks, separators = (f"(strlen(c{at}) - strlen(replace(c{at}, {literal(c)}, '')))" for c in ("\n", separator))
        merged = f"c{at} LIKE '%\n%' AND {separators} = {breaks} * {width - 1} AND c{at} NOT LIKE '%{separator} %'"
        if bad := database.first(f"SELECT line - {breaks} FROM {table} WHERE {merged} ORDER BY 1 LIMIT 1"):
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
