"""The binary formats that a file's first bytes tell of, whatever its name."""

import re
from pathlib import Path

PARQUET = "Parquet"
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\x04\x22\x4d\x18": "lz4", b"\x28\xb5\x2f\xfd": "zstd"}
_NO_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1f]")
"""A header may start with a signature's letters, as PARENT_ID does, but has no control character."""
_FORMATS = {
    b"PAR1": PARQUET,
    b"PARE": "encrypted Parquet",
    b"ORC\n": "ORC",
    b"ORC\x11": "ORC",
    b"Obj\x01": "Avro",
    b"ARROW1": "an Arrow or Feather file",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"SEQ\x06": "a Hadoop sequence file",
    b"SQLite format 3": "a SQLite database",
    b"\x89HDF": "HDF5",
    b"\x80\x04": "a pickle",
    b"\x80\x05": "a pickle",
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\xfd7zXZ": "compressed with xz",
}


def binary_format(path: Path) -> str | None:
    """The name of a file's binary format, if it has one. A file that is named as Parquet is that, however damaged."""
    start = _start_of(path)
    found = _matching(start, _FORMATS) if _NO_TEXT.search(start) else None
    return found or (PARQUET if path.suffix.lower() in (".parquet", ".pq") else None)


def compression_of(path: Path) -> str | None:
    """pyarrow's name for a file's compression, if it has one."""
    return _matching(_start_of(path), _COMPRESSIONS)


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(64)


def _matching(start: bytes, names: dict[bytes, str]) -> str | None:
    return next((name for signature, name in names.items() if start.startswith(signature)), None)
