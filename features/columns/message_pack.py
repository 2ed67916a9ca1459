"""The subroutines with which kernels read MessagePack. They check every index, so the bytes may be anyone's."""

from typing import Any

import numpy as np

from rankstream.features.kernels import subroutine

END, NULL, BOOLEAN, INTEGER, SINGLE, DOUBLE, TEXT, OTHER, ARRAY, MAP = range(10)
"""The kinds of value. `END` stands for one that is cut off or invalid, and `OTHER` for a binary or an extension."""


def _format_of(tag: int) -> tuple[int, int, int]:
    """What a tag starts: a kind, the bytes of the number that follows, and an amount to add to that number."""
    for first, last, kind in ((0, 0x80, INTEGER), (0x80, 0x90, MAP), (0x90, 0xA0, ARRAY), (0xA0, 0xC0, TEXT)):
        if first <= tag < last:
            return kind, 0, tag - first
    return (INTEGER, 0, tag - 256) if tag >= 0xE0 else [
        (NULL, 0, 0), (END, 0, 0), (BOOLEAN, 0, 0), (BOOLEAN, 0, 1),
        *((OTHER, width, type_byte) for type_byte in (0, 1) for width in (1, 2, 4)),
        (SINGLE, 4, 0), (DOUBLE, 8, 0),
        *((INTEGER, width, 0) for width in (1, 2, 4, 8) * 2),
        *((OTHER, 0, size) for size in (2, 3, 5, 9, 17)),
        (TEXT, 1, 0), (TEXT, 2, 0), (TEXT, 4, 0), (ARRAY, 2, 0), (ARRAY, 4, 0), (MAP, 2, 0), (MAP, 4, 0),
    ][tag - 0xC0]  # fmt: skip


_FORMATS = np.array(list(map(_format_of, range(256))))
_UNSIGNED_64, _FIRST_SIGNED = 0xCF, 0xD0


@subroutine
def read_value(content: Any, at: int) -> tuple[int, int, int]:
    """The kind of the value here, its number, and where it ends or its first item starts.

    The number is an integer's value, a float's bits, a text's length or a count of items.
    """
    if at >= len(content):
        return END, 0, at
    tag: Any = np.int64(content[np.uint64(at)])
    if 0xA0 <= tag < 0xC0:  # Most values are short texts, and this spares them the table.
        return TEXT if at + tag - 0xA0 < len(content) else END, tag - 0xA0, at + 1 + tag - 0xA0
    kind, width = _FORMATS[tag, 0], _FORMATS[tag, 1]
    number: Any = 0
    if at + width >= len(content):
        return END, 0, at + 1 + width
    for byte in range(width):
        number = number << 8 | np.int64(content[np.uint64(at + 1 + byte)])
    if kind == INTEGER and width and tag >= _FIRST_SIGNED:
        number = number << 64 - 8 * width >> 64 - 8 * width
    elif tag == _UNSIGNED_64 and number < 0:
        return OTHER, 0, at + 1 + width
    number += _FORMATS[tag, 2]
    end = at + 1 + width + (number if kind in (TEXT, OTHER) else 0)
    return kind if end <= len(content) else END, number, end


@subroutine
def skip_value(content: Any, at: int) -> int:
    """Where the value here ends, with all that it holds. That is past the content if it is cut off."""
    left = 1
    while left:
        kind, number, at = read_value(content, at)
        if kind == END:
            return len(content) + 1
        left += (2 * number if kind == MAP else number if kind == ARRAY else 0) - 1
    return at


@subroutine
def as_float(kind: int, number: int) -> Any:
    """The value that `read_value` has found, or NaN if that is no number."""
    if kind == DOUBLE:
        return np.int64(number).view(np.float64)
    if kind == SINGLE:
        return np.float64(np.uint32(number).view(np.float32))
    return np.float64(number) if kind in (INTEGER, BOOLEAN) else np.nan
