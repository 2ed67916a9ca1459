"""Flat files with named columns: delimited text, Parquet and JSON Lines."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow

from rankstream.features.errors import suggest
from rankstream.models.errors import InvalidMessage
from rankstream.models.wire.codec import decode_map
from rankstream.offline.data.delimited import Delimited, plain_name
from rankstream.offline.data.files import DataError, read_lines
from rankstream.offline.data.tables import ParquetColumns

Rows = Iterator[tuple[str, Sequence[Any]]]
"""Each row's place, and its cells."""


class Sheet:
    """Can be read many times. `separator` is `None` where the file has types of its own."""

    def __init__(self, path: Path, expected: Iterable[str] = ()) -> None:
        self.path = path
        self.separator: str | None = None
        if not path.is_file():
            raise DataError(f"{path} is not a file")
        if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise DataError(f"{path} is a workbook; save the sheet as CSV")
        self.is_parquet = path.suffix.lower() in (".parquet", ".pq")
        if self.is_parquet:
            self._read = self._parquet
            self.header: list[str] = next(self._parquet_batches())
        elif next(read_lines(path), ("", b""))[1].startswith((b"{", b"[")):
            self._read = self._json
            self.header = list({name: None for _, record in self._json_records() for name in record})
        else:
            self._delimited = Delimited(path, expected)
            self._read = self._text
            self.separator, self.header = self._delimited.separator, list(filter(None, self._delimited.header))
        plain = list(map(plain_name, self.header))
        if twice := [name for name, own in zip(self.header, plain, strict=True) if plain.count(own) > 1]:
            raise DataError(f"{path} has more than one column {twice[0]!r}")

    def __iter__(self) -> Rows:
        return self._read()

    def position(self, name: str) -> int:
        """Whatever the letter case and spacing."""
        for position, own in enumerate(self.header):
            if plain_name(own) == plain_name(name):
                return position
        raise DataError(f"{self.path} has no column {name!r}; {suggest(name, self.header)}")

    def _text(self) -> Rows:
        header = self._delimited.header
        named = [position for position, name in enumerate(header) if name]
        unnamed = [position for position, name in enumerate(header) if not name]
        for place, row in self._delimited:
            # pandas writes its row numbers under no name.
            if any(any(row[at : at + 1]) and not (at == 0 and row[0].isdigit()) for at in unnamed):
                raise DataError(f"{place}: a cell's column has no name in the header")
            yield place, [row[position] for position in named]

    def _json(self) -> Rows:
        return ((place, list(map(record.get, self.header))) for place, record in self._json_records())

    def _json_records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for place, line in read_lines(self.path):
            try:
                yield place, decode_map(b" " + line)  # The space marks it as JSON.
            except InvalidMessage as error:
                raise DataError(f"{place}: {error}; expected one JSON object a line") from None

    def _parquet(self) -> Rows:
        batches = self._parquet_batches()
        next(batches)
        rows = (row for batch in batches for row in zip(*(column.to_pylist() for column in batch), strict=True))
        return ((f"{self.path}, row {number}", row) for number, row in enumerate(rows, 1))

    def _parquet_batches(self) -> Iterator[Any]:
        """After the columns' names."""
        try:
            file = ParquetColumns(self.path)
            yield file.header
            yield from file.read(file.header)
        except (pyarrow.ArrowException, OSError) as error:
            raise DataError(f"cannot read {self.path}: {error}") from None
