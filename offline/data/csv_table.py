"""Reads a declared table from delimited text."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from rankstream.features.errors import brief, suggest
from rankstream.features.tables import Table
from rankstream.offline.data.cells import decimal_mark, is_floated, parser
from rankstream.offline.data.delimited import Delimited, plain_name
from rankstream.offline.data.files import DataError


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
    sheet = Delimited(path, (*(table.key or ()), *table.columns))
    header = sheet.header
    margin = next(i for i, cell in enumerate(header) if cell)
    positions = [margin + i for i in find_columns(path, header[margin:], table)]

    def records() -> Iterator[tuple[str, list[str]]]:
        for place, row in sheet:
            if any(row[:margin]) and not table.key:
                raise DataError(f"{place}: the first column has no name; remove it, or declare key=")
            yield place, [row[position] for position in positions]

    types = list(table.columns.values())
    numeric = [i for i, kind in enumerate(types, table.key_size) if kind.annotation in (int, float)]
    mark = decimal_mark(sheet.separator, ((place, row[i]) for place, row in records() for i in numeric))
    parsers: list[Callable[[str], Any]] = [lambda cell: cell or None] * table.key_size
    parsers += [parser(kind, mark) for kind in types]
    remaining, first = records(), True
    while chunk := list(islice(remaining, size)):
        columns: list[list[Any]] = [[] for _ in parsers]
        for place, row in chunk:
            for position, parse, cell, column in zip(positions, parsers, row, columns, strict=True):
                try:
                    column.append(parse(cell))
                except (ValueError, KeyError, RecursionError):
                    expected = types[positions.index(position, table.key_size) - table.key_size]
                    raise DataError(
                        f"{place}: {brief(cell)} in column {header[position]!r} is not a valid {expected}"
                        + ('; write a list as ["a", "b"] or as a|b' if expected.item or expected.size else "")
                    ) from None
        for keys in columns[: table.key_size]:
            if first and all(key and is_floated(key) for key in keys):
                raise DataError(
                    f"{path}: keys such as {keys[0]!r} would not match {keys[0][:-2]}; "
                    "save them as integers, or as text in Parquet"
                )
        first = False
        yield columns
