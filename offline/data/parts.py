"""The files that hold the rows of a folder, as Spark, Hive, Athena and their like write one."""

import json
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from rankstream.offline.data.files import DataError, read_lines

_EXPORT = "whose files also hold deleted and replaced rows; export its current rows as plain Parquet"
_REFUSED = {
    "_delta_log": f"a Delta table, {_EXPORT}",
    ".hoodie": f"a Hudi table, {_EXPORT}",
    "metadata/*.metadata.json": f"an Iceberg table, {_EXPORT}",
    "delete_delta_[0-9]*": f"a transactional Hive table, {_EXPORT}",
    "delta_[0-9]*_[0-9]*": f"a transactional Hive table, {_EXPORT}",
    "_temporary/*/*": "the output of a job that has not finished, since it has a folder _temporary",
}
_NO_ROWS = re.compile(r"\.|_[^=]*$|.*(\.metadata|-manifest\.csv)$")
"""The names of markers, checksums and Athena's notes on a result."""
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def parts_of(path: Path) -> list[Path]:
    """A file itself, or a folder's files of rows. It refuses a folder that only its own engine can read rightly."""
    if path.is_file():
        return [path]
    _refuse_managed(path)
    listed = _committed(path) if (path / "_spark_metadata").is_dir() else None
    parts = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file()
        and file.stat().st_size
        and not any(map(_NO_ROWS.match, file.relative_to(path).parts))
        and (listed is None or file.name in listed)
    ]
    if not parts:
        raise DataError(f"{path} is not a file, or a folder of parts")
    return parts


def partition_values(folder: Path, file: Path) -> Iterator[tuple[str, str | None]]:
    """The columns that a part has from folders such as `day=2026-01-13`."""
    for inner in file.relative_to(folder).parent.parts if folder in file.parents else ():
        name, _, value = inner.partition("=")
        if value:
            yield unquote(name), None if value == _HIVE_NULL else unquote(value)


def _refuse_managed(path: Path) -> None:
    """A partition's folder belongs to the table above it."""
    path = path.absolute()
    partitions = takewhile(lambda folder: "=" in folder.name, (path, *path.parents))
    for folder in (path, *(partition.parent for partition in partitions), *path.glob("*=*")):
        for pattern, description in _REFUSED.items():
            if any(folder.glob(pattern)):
                raise DataError(f"{folder} is {description}")


def _committed(path: Path) -> set[str]:
    """The names of the files that a Spark stream has committed. A failed task leaves others."""
    logs = (file for file in (path / "_spark_metadata").iterdir() if not file.name.startswith("."))
    entries = (json.loads(line) for log in logs for _, line in read_lines(log) if line.startswith(b"{"))
    return {unquote(entry["path"].rpartition("/")[2]) for entry in entries}
