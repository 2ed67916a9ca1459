"""The reading of formats whose files and columns have known names."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rankstream.offline.data.column_types import Conventions, Kind, Types
from rankstream.offline.data.database import scratch_database
from rankstream.offline.data.files import DataError
from rankstream.offline.data.sheet_files import read_sheet
from rankstream.offline.importers.roles import field_name


def files_in(sources: Sequence[Path]) -> list[Path]:
    """The files of some sources, where a folder stands for the CSV files in it."""
    for source in sources:
        if not source.exists():
            raise DataError(f"{source} is not a file or a folder")
    return [
        file
        for source in sources
        for file in (sorted(source.rglob("*.[cC][sS][vV]*")) if source.is_dir() else [source])
    ]


def is_named(file: Path, name: str) -> bool:
    """Whether a file has this name, apart from letter case and suffixes."""
    return file.name.lower().partition(".")[0] == name


def beside(file: Path, name: str) -> Path | None:
    """The file of this name in the same folder, if there is one."""
    return next((other for other in sorted(file.parent.iterdir()) if is_named(other, name)), None)


def read_named(
    files: Sequence[Path], kinds: Mapping[str, Kind], conventions: Conventions, optional: Sequence[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Rows, in which the columns of `kinds` have those very names, and a value unless they are `optional`."""
    with scratch_database() as database:
        sheet = read_sheet(database, files, kinds)
        known = {sheet[name]: name for name in kinds}
        types = Types(sheet, {column.name: kinds[name] for column, name in known.items()}, conventions)
        select = (
            types.values(column, required=column in known and known[column] not in optional) for column in sheet.columns
        )
        names = [known.get(column) or field_name(column.name) for column in sheet.columns]
        for place, *values in database.rows(f"SELECT place, {', '.join(select)} FROM {sheet.table} ORDER BY place"):
            yield sheet.place(place), dict(zip(names, values, strict=True))
