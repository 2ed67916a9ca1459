"""For formats whose files and columns have known names."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rankstream.offline.data.files import DataError
from rankstream.offline.importers.column_types import Conventions, Kind
from rankstream.offline.importers.sheets import Sheet
from rankstream.offline.importers.table import field_name
from rankstream.offline.importers.typed_rows import TypedRows


def files_in(sources: Sequence[Path]) -> list[Path]:
    """A folder stands for the CSV files in it."""
    for source in sources:
        if not source.exists():
            raise DataError(f"{source} is not a file or a folder")
    return [file for one in sources for file in (sorted(one.rglob("*.[cC][sS][vV]*")) if one.is_dir() else [one])]


def is_named(file: Path, name: str) -> bool:
    return file.name.lower().partition(".")[0] == name


def beside(file: Path, name: str) -> Path | None:
    return next((other for other in sorted(file.parent.iterdir()) if is_named(other, name)), None)


def read_named(
    files: Sequence[Path], kinds: Mapping[str, Kind], conventions: Conventions, optional: Sequence[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Rows, in which the columns of `kinds` have those very names, and a value unless they are `optional`."""
    sheets = [Sheet(file, kinds) for file in files]
    own = {sheets[0].header[sheets[0].position(name)]: name for name in kinds}
    names = {column: own.get(column) or field_name(column) for column in sheets[0].header}
    required = [column for column, name in own.items() if name not in optional]
    for place, row in TypedRows(sheets, kinds, conventions).with_values(*required):
        yield place, {names[column]: value for column, value in row.items()}
