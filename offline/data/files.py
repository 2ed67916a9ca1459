"""Reads and writes users' text files: UTF-8, plain or compressed."""

import gzip
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import pyarrow

from rankstream.features.errors import RankstreamError
from rankstream.models.atomic import replacement_for


class DataError(RankstreamError):
    """A file cannot be used. The message gives the place and the cause."""


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """`-` is standard input. A name that ends in .gz, .bz2, .lz4 or .zst is decompressed."""
    if str(path) != "-" and (not path.exists() or path.is_dir()):
        raise DataError(f"{path} is not a file")
    try:
        if str(path) == "-":
            raw = sys.stdin.buffer
        else:
            raw = pyarrow.input_stream(str(path)) if path.is_file() else path.open("rb")
        with io.TextIOWrapper(raw, encoding="utf-8-sig") as text:
            yield text
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error}") from None


def read_lines(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each line that is not blank, with its place as `file:line`."""
    with open_text(path) as text:
        for number, line in enumerate(text, 1):
            if line := line.strip():
                yield f"{path}:{number}", line.encode()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes a file, compressed as its name says. It takes the place of the old one only when it is whole."""
    with (
        replacement_for(path) as partial,
        gzip.open(partial, "wb", 3) if path.suffix == ".gz" else pyarrow.output_stream(str(partial)) as file,
    ):
        yield cast(BinaryIO, file)
