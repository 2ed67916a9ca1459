"""Delimited text as spreadsheets and people save it: any separator, a title, empty rows."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from rankstream.offline.data.files import DataError, open_text

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50
_PANDAS_INDEX = "Unnamed: 0"
"""What pandas calls its row numbers, once it has read them back."""


def plain_name(name: str) -> str:
    """What is left of a column's name when letter case and spacing are ignored."""
    return re.sub(r"[\s_-]+", "", name).casefold()


class Delimited:
    """The header is the row that shows the most of the `expected` names, and has the usual width."""

    def __init__(self, path: Path, expected: Iterable[str]) -> None:
        self.path = path
        wanted = set(map(plain_name, expected))
        candidates = [
            (separator, line, row)
            for separator in _SEPARATORS
            for line, row in islice(_rows(path, separator, strict=False), _TITLE_ROWS)
        ]
        if not candidates:
            raise DataError(f"{path} is empty")

        def merit(candidate: tuple[str, int, list[str]]) -> tuple[int, bool, int, int]:
            separator, line, row = candidate
            # A wrong separator, such as the bar of a list, splits few of the rows alike.
            alike = sum(len(other) == len(row) for own, _, other in candidates if own == separator)
            return len(wanted & set(map(plain_name, row))), sum(map(bool, row)) > 1, alike, -line

        self.separator, self._header_line, header = max(candidates, key=merit)
        self.header = ["" if cell == _PANDAS_INDEX else cell for cell in header]

    def __iter__(self) -> Iterator[tuple[str, list[str]]]:
        """Each row under the header, with its place."""
        header = self.header
        for line, row in _rows(self.path, self.separator, strict=True):
            if line > self._header_line and row != header:
                if any(header[len(row) :]) or any(row[len(header) :]):
                    raise DataError(f"{self.path}:{line}: {len(row)} cells, but the header has {len(header)}")
                yield f"{self.path}:{line}", row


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
