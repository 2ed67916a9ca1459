"""Reads a table from delimited text, as spreadsheets and people save it. Ambiguity is an error."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from rankstream.features.datatypes import DataType
from rankstream.features.errors import brief, suggest
from rankstream.features.tables import Table
from rankstream.offline.files import DataError, open_text

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50
_PANDAS_INDEX = "Unnamed: 0"
"""What pandas calls its row numbers, once it has read them back."""
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _number_form(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(\d*|[1-9]\d{{0,2}}([{grouping} '\u2019\u00a0\u202f]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?(?=.*\d){whole}([{decimal}]\d*)?([eE][-+]?\d+)?", re.ASCII)


_NUMBER_FORMS = {".": _number_form(".", ","), ",": _number_form(",", ".")}


def plain_name(name: str) -> str:
    """What is left of a column's name when letter case and spacing are ignored."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def find_columns(path: Path, header: Sequence[str], table: Table) -> list[int]:
    """The positions of the key's columns, then of the declared ones."""
    positions = []
    for name in (*(table.key or ()), *table.columns):
        matches = [i for i, cell in enumerate(header) if cell == name]
        matches = matches or [i for i, cell in enumerate(header) if plain_name(cell) == plain_name(name)]
        if len(matches) != 1:
            cause = "more than one" if matches else "no"
            raise DataError(f"{path} has {cause} column {name!r}; {suggest(name, header)}")
        positions.append(matches[0])
    if not table.key and 0 in positions:
        raise DataError(f"{path}: the first column is the key, but {header[0]!r} is a value; move it, or declare key=")
    return positions if table.key else [0, *positions]


def read_csv(path: Path, table: Table, size: int) -> Iterator[list[list[Any]]]:
    """Columns of up to `size` values at a time: the key's parts as text, then the declared columns."""
    separator, header_line, header = _find_header(path, table)
    header = ["" if cell == _PANDAS_INDEX else cell for cell in header]
    margin = next(i for i, cell in enumerate(header) if cell)
    positions = [margin + i for i in find_columns(path, header[margin:], table)]

    def records() -> Iterator[tuple[int, list[str]]]:
        for line, row in _rows(path, separator, strict=True):
            if line <= header_line or row == header:
                continue
            if any(row[:margin]) and not table.key:
                raise DataError(f"{path}:{line}: the first column has no name; remove it, or declare key=")
            if any(header[len(row) :]) or any(row[len(header) :]):
                raise DataError(f"{path}:{line}: {len(row)} cells, but the header has {len(header)}")
            yield line, [row[position] for position in positions]

    types = list(table.columns.values())
    numeric = [i for i, kind in enumerate(types, table.key_size) if kind.annotation in (int, float)]
    mark = _decimal_mark(path, separator, ((line, row[i]) for line, row in records() for i in numeric))
    parsers: list[Callable[[str], Any]] = [lambda cell: cell or None] * table.key_size
    parsers += [_parser(kind, mark) for kind in types]
    remaining, first_line = records(), next(records(), (0,))[0]
    while chunk := list(islice(remaining, size)):
        columns: list[list[Any]] = [[] for _ in parsers]
        for line, row in chunk:
            for position, parse, cell, column in zip(positions, parsers, row, columns, strict=True):
                try:
                    column.append(parse(cell))
                except (ValueError, KeyError, RecursionError):
                    expected = types[positions.index(position, table.key_size) - table.key_size]
                    raise DataError(
                        f"{path}:{line}: {brief(cell)} in column {header[position]!r} is not a valid {expected}"
                        + ('; write a list as ["a", "b"] or as a|b' if expected.item or expected.size else "")
                    ) from None
        for keys in columns[: table.key_size]:
            if chunk[0][0] == first_line and all(key and re.fullmatch(r"-?\d+\.0", key) for key in keys):
                raise DataError(
                    f"{path}: keys such as {keys[0]!r} would not match {keys[0][:-2]}; "
                    "save them as integers, or as text in Parquet"
                )
        yield columns


def _rows(path: Path, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(2**24)
    with open_text(path) as text:
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise DataError(f"{path}:{reader.line_num}: {error}") from None


def _find_header(path: Path, table: Table) -> tuple[str, int, list[str]]:
    """The separator and the row that show the most of the declared columns. Rows above it are a title."""
    wanted = set(map(plain_name, (*(table.key or ()), *table.columns)))
    candidates = [
        (separator, line, row)
        for separator in _SEPARATORS
        for line, row in islice(_rows(path, separator, strict=False), _TITLE_ROWS)
    ]
    if not candidates:
        raise DataError(f"{path} is empty")
    return max(
        candidates,
        key=lambda found: (
            len(wanted & set(map(plain_name, found[2]))),
            len(list(filter(None, found[2]))) > 1,
            -found[1],
        ),
    )


def _decimal_mark(path: Path, separator: str, cells: Iterator[tuple[int, str]]) -> str:
    """A point or a comma, from the first number that can be read only one way."""
    doubtful = None
    for line, cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark, form in _NUMBER_FORMS.items() if form.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            # Where commas are decimal marks, spreadsheets separate with semicolons.
            if marks and ("," in cell or separator == ";"):
                doubtful = doubtful or f"{path}:{line}: {cell!r}"
    if doubtful:
        raise DataError(f"{doubtful} could have decimals or thousands; save the numbers like 1234.5")
    return "."


def _parser(kind: DataType, mark: str) -> Callable[[str], Any]:
    if kind.kind == "label":
        return lambda cell: cell or None
    if kind.item or kind.size:
        item = _parser(kind.item or DataType("float", float), ".")
        return lambda cell: [item(part) for part in _items(cell)] if cell else None

    def scalar(cell: str) -> Any:
        if cell.lower() in _MISSING:
            return None
        if kind.annotation is bool:
            return _BOOLEANS[cell.lower()]
        if not _NUMBER_FORMS[mark].fullmatch(cell):
            raise ValueError(cell)
        text = re.sub(rf"[^-+\deE{mark}]", "", cell.replace("\u2212", "-")).replace(mark, ".")
        if kind.annotation is float:
            return float(text)
        number = Decimal(text)
        if not -(2**63) <= number < 2**63 or number != int(number):
            raise ValueError(cell)
        return int(number)

    return scalar


def _items(cell: str) -> list[str]:
    """A list is a JSON array, or its items joined by `|`."""
    if cell.startswith("["):
        items = json.loads(cell, parse_int=str, parse_float=str)
        if any(isinstance(item, list | dict) for item in items):
            raise ValueError(cell)
        return ["" if item is None else item if isinstance(item, str) else json.dumps(item) for item in items]
    return [item.strip() for item in cell.split("|")]
