"""A hash of the keys in a MessagePack message, which is the same for all the messages that one program sends."""

import os

import numpy as np

from rankstream.features.kernels import kernel

_SEED = int.from_bytes(os.urandom(7))
_MOST_PATHS, _MOST_LEVELS = 256, 16


def key_paths_hash(message: bytes) -> int:
    """A hash of the set of paths that lead to a key, such as `actions.id`. It is 0 if they are too many or too deep."""
    return _hash_paths(message, _SEED)


def _format_of(tag: int) -> tuple[int, int, int]:
    """What follows a tag: the bytes of a count, a number to add to that count, and the values for each of the count.

    With no values, the count is of bytes.
    """
    if 0x80 <= tag < 0xC0:
        return (0, tag - 0x80, 2) if tag < 0x90 else (0, tag - 0x90, 1) if tag < 0xA0 else (0, tag - 0xA0, 0)
    for first, formats in (
        (0xC4, [(width, type_byte, 0) for type_byte in (0, 1) for width in (1, 2, 4)]),  # Binaries and extensions.
        (0xCA, [(0, size, 0) for size in (4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17)]),  # Those of a fixed size.
        (0xD9, [(1, 0, 0), (2, 0, 0), (4, 0, 0), (2, 0, 1), (4, 0, 1), (2, 0, 2), (4, 0, 2)]),  # Strings, arrays, maps.
    ):
        if first <= tag < first + len(formats):
            return formats[tag - first]
    return 0, 0, 0


_FORMATS = np.array(list(map(_format_of, range(256))))


@kernel
def _hash_paths(message: bytes, seed: int) -> int:
    seen, outer = np.zeros(2 * _MOST_PATHS, np.int64), np.empty((_MOST_LEVELS, 3), np.int64)
    at = level = paths = result = 0
    left, is_map, path, key = 1, 0, seed, seed
    while at < len(message):
        width, count, values = _FORMATS[message[at], 0], _FORMATS[message[at], 1], _FORMATS[message[at], 2]
        for byte in range(min(width, len(message) - at - 1)):
            count += np.int64(message[at + width - byte]) << 8 * byte if at + width < len(message) else 0
        end, left = at + 1 + width + (0 if values else count), left - 1
        if is_map and left & 1:
            key = path
            for position in range(at, min(end, len(message))):
                key = (key ^ message[position]) * 0x2545F4914F6CDD1D
                key ^= key >> 29
            slot = key & (len(seen) - 1)
            while seen[slot] and seen[slot] != key:
                slot = (slot + 1) & (len(seen) - 1)
            if not seen[slot]:
                seen[slot], paths, result = key, paths + 1, result + key
        if paths > _MOST_PATHS or (values and level == _MOST_LEVELS):
            return 0
        if values:
            outer[level, 0], outer[level, 1], outer[level, 2] = left, is_map, path
            level, left, is_map, path = level + 1, count * values, values - 1, key if is_map else path
        while level and not left:
            level -= 1
            left, is_map, path = outer[level, 0], outer[level, 1], outer[level, 2]
        at = end
    return result
