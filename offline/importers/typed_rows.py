"""The rows of one or more flat files with the same columns, as typed values."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rankstream.offline.data import cells
from rankstream.offline.data.files import DataError
from rankstream.offline.importers.column_types import ColumnType, Conventions, Kind, is_id_name
from rankstream.offline.importers.sheets import Sheet
from rankstream.offline.progress import Progress, no_progress


class TypedRows:
    """Reads the files once for the types, apart from those that `kinds` fixes. A row is a dict by column name."""

    def __init__(
        self,
        sheets: Sequence[Sheet],
        kinds: Mapping[str, Kind],
        conventions: Conventions | None = None,
        progress: Progress = no_progress,
        ignored: Collection[str] = (),
        lenient: bool = False,
    ) -> None:
        """With `lenient`, a column of mixed cells or of written dates is text."""
        first = sheets[0]
        self.names = [name for name in first.header if name not in ignored]
        for sheet in sheets[1:]:
            for name in sheet.header:
                first.position(name)
        fixed = {first.header[first.position(name)]: kind for name, kind in kinds.items()}
        columns = [ColumnType(name, fixed.get(name), lenient) for name in self.names]
        self._parts, self.count = [], 0
        marked = []
        for sheet in sheets:
            positions, written = list(map(sheet.position, self.names)), sheet.separator is not None
            for place, row in sheet:
                for column, position in zip(columns, positions, strict=True):
                    column.see(place, row[position], written)
                self.count += 1
                progress("finding the columns' types", self.count, None)
            marked.append([list(column.marked.values()) for column in columns])
            for column in columns:
                column.marked.clear()
            self._parts.append((sheet, positions))
        self.kinds = {column.name: column.kind for column in columns}
        self._floated = {one.name: one.floated for one in columns if one.floated and one.kind == "text"}
        self._readers = []
        for sheet, numbers in zip(sheets, marked, strict=True):
            own = (
                cell for column, some in zip(columns, numbers, strict=True) if column.kind == "number" for cell in some
            )
            mark = cells.decimal_mark(sheet.separator or ",", own)
            self._readers.append([column.reader(mark, conventions or Conventions()) for column in columns])
        if not self.count:
            raise DataError(f"{first.path} has no rows")

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for (sheet, positions), readers in zip(self._parts, self._readers, strict=True):
            columns = list(zip(self.names, readers, positions, strict=True))
            for place, row in sheet:
                yield place, {name: read(place, row[position]) for name, read, position in columns}

    def with_values(self, *required: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """The same, but a row that lacks one of these is an error. So are ids that were saved as floats."""
        for name, (place, cell) in self._floated.items():
            if name in required or is_id_name(name):
                raise DataError(
                    f"{place}: {cell!r} in column {name!r} would not match {cell[:-2]}; save ids as integers"
                )
        for place, row in self:
            for name in required:
                if row[name] is None:
                    raise DataError(f"{place}: column {name!r} is empty")
            yield place, row


def table_rows(path: Path, texts: Collection[str] = ()) -> tuple[str, Iterator[dict[str, Any]]]:
    """The name of the key, and each row with the types that a declared table could give it."""
    sheet = Sheet(path, texts)
    key = sheet.header[0]
    typed = TypedRows([sheet], dict.fromkeys((key, *texts), "text"), lenient=True)
    listed = set()
    if sheet.separator:
        texts = [name for name, kind in typed.kinds.items() if kind == "text" and name not in (key, *texts)]
        bars = Counter(name for _, row in typed for name in texts if "|" in (row[name] or ""))
        listed = {name for name, count in bars.items() if 10 * count >= typed.count}
    rows = (row | {name: row[name] and cells.list_items(row[name]) for name in listed} for _, row in typed)
    return key, rows
