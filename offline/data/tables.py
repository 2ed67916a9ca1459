"""The places of tables in a data directory."""

import re
from pathlib import Path

from rankstream.offline.data.files import DataError

COLLECTED = ".collected"
_SUFFIX = re.compile(r"(\.(parquet|pq|csv|tsv|json|jsonl|ndjson)(\.(gz|bz2|lz4|zst))?)$", re.IGNORECASE)


def table_name(path: Path) -> str | None:
    """The table that a file or a folder in `tables/` holds, if it is one."""
    return _SUFFIX.sub("", path.name) if path.is_dir() or _SUFFIX.search(path.name) else None


def table_files(data: Path, name: str) -> list[Path]:
    """The files of a data directory that could hold a table."""
    return [path for path in sorted((data / "tables").glob("*")) if (table_name(path) or "").lower() == name.lower()]


def find_table(data: Path, name: str) -> Path:
    """The one file of a data directory that holds a table."""
    found = table_files(data, name)
    if not found:
        raise DataError(f"table {name!r} needs {data / 'tables' / name}.parquet, .csv or .jsonl")
    if len(found) > 1:
        raise DataError(f"table {name!r} could be {' or '.join(map(str, found))}; keep one")
    return found[0]


def collected_folder(data: Path, name: str) -> Path:
    """The folder in which `collect` keeps the history of a live table."""
    return data / "tables" / f"{name}{COLLECTED}"
