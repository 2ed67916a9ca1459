"""The reading and writing of users' text files, which are UTF-8, plain or compressed."""

import gzip
import io
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import pyarrow

from rankstream.features.errors import RankstreamError
from rankstream.models.files import replacement_for
from rankstream.offline.data.formats import binary_format, compression_of

_BRACES = re.compile(r'"(?:[^"\\]|\\.)*+"|[{}]')
"""Strings match too, so that a brace inside one does not."""


class DataError(RankstreamError):
    """A file cannot be used. The message gives the place and the cause."""


class NoRows(DataError):
    """A file has neither rows nor the names of any columns."""


@lru_cache(64)
def report_dropped(message: str) -> None:
    """Tell the user of rows that are left out. A file may be read several times, and is reported once."""
    logging.getLogger(__name__).warning("warning: %s", message)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A text file, or standard input for `-`. One in gzip, bzip2, LZ4 or Zstandard is decompressed."""
    if str(path) != "-" and (not path.exists() or path.is_dir()):
        raise DataError(f"{path} is not a file")
    try:
        kind = binary_format(path)
        if kind:
            raise DataError(f"{path} is {kind}, and not text; save it as CSV or JSON Lines")
        if str(path) == "-":
            raw = sys.stdin.buffer
        else:
            raw = (
                pyarrow.input_stream(str(path), compression_of(path) or "detect") if path.is_file() else path.open("rb")
            )
        with io.TextIOWrapper(raw, encoding="utf-8-sig") as text:
            yield text
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error}") from None


def read_lines(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each line that is not blank, with its place as `file:line`."""
    name = str(path)
    with open_text(path) as text:
        for number, line in enumerate(map(str.strip, text), 1):
            if line:
                yield f"{name}:{number}", line.encode()


def read_records(path: Path) -> Iterator[tuple[int, str]]:
    """The text of each JSON object with its line, from JSON Lines, objects over several lines, or an array of them.

    What is no object comes out too, for its reader to refuse.
    """
    pending, start, depth, last = list[str](), 0, 0, 0
    with open_text(path) as text:
        for number, line in enumerate(text, 1):
            content = line.strip()
            is_object = (line if depth else content)[:1] + content[-1:] == "{}"
            if is_object and content.count("{") <= content.count("}"):
                if depth:  # The line before was cut off.
                    yield start, "".join(pending).strip()
                pending, depth, last = [], 0, number
                yield number, content
            elif not depth and content[:1] not in "[]{}," and not content.startswith(("//", "```")):
                yield number, content
            elif depth or content[:1] in "[]{},":
                begin = 0
                for token in _BRACES.finditer(line):
                    if token[0] == "{" and (depth := depth + 1) == 1:
                        begin, start = token.start(), max(number, last + 1)
                    elif token[0] == "}" and depth and not (depth := depth - 1):
                        yield (last := start), "".join([*pending, line[begin : token.end()]])
                        pending = []
                pending += [line[begin:]] * bool(depth)
                if not depth and content.strip("[], ") and "}" not in content:
                    yield number, content
    if pending:
        yield start, "".join(pending).strip()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, compressed as its name says. It takes the place of the old one only when it is whole."""
    with (
        replacement_for(path) as partial,
        gzip.open(partial, "wb", 3) if path.suffix == ".gz" else pyarrow.output_stream(str(partial)) as file,
    ):
        yield cast(BinaryIO, file)
