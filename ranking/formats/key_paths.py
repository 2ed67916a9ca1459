"""A hash of the keys in a MessagePack message, which is the same for all the messages that one program sends."""

import numpy as np

from rankstream.features.columns.keys import SEED, key_hash
from rankstream.features.columns.message_pack import ARRAY, END, MAP, read_value
from rankstream.features.kernels import kernel

_MOST_PATHS, _MOST_LEVELS = 256, 16


def key_paths_hash(message: bytes) -> int:
    """A hash of the set of paths that lead to a key, such as `actions.id`. It is 0 if they are too many or too deep."""
    return _hash_paths(message, SEED)


@kernel
def _hash_paths(message: bytes, seed: int) -> int:
    seen, outer = np.zeros(2 * _MOST_PATHS, np.int64), np.empty((_MOST_LEVELS, 3), np.int64)
    at = level = paths = result = 0
    left, is_map, path, key = 1, 0, seed, seed
    while at < len(message):
        kind, count, end = read_value(message, at)
        left -= 1
        if is_map and left & 1 and kind != END:
            key = key_hash(message, at, end, path)
            slot = key & (len(seen) - 1)
            while seen[slot] and seen[slot] != key:
                slot = (slot + 1) & (len(seen) - 1)
            if not seen[slot]:
                seen[slot], paths, result = key, paths + 1, result + key
        if paths > _MOST_PATHS or (kind in (ARRAY, MAP) and level == _MOST_LEVELS):
            return 0
        if kind in (ARRAY, MAP):
            outer[level, 0], outer[level, 1], outer[level, 2] = left, is_map, path
            level, left, is_map, path = level + 1, count << (kind == MAP), int(kind == MAP), key if is_map else path
        while level and not left:
            level -= 1
            left, is_map, path = outer[level, 0], outer[level, 1], outer[level, 2]
        at = end
    return result
