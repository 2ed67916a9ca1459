"""The keys of tables, and the bytes in which a kernel finds them."""

import hashlib
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rankstream.features.columns.types import Floats, Index
from rankstream.features.kernels import Bytes, Doubles, Integers, Out, allocating_subroutine, kernel, subroutine

Key = str | tuple[str, ...]
"""The key of a row. Keys are compared as text, so a table keyed by `42` answers to `"42"` too."""

SEED = int.from_bytes(os.urandom(7))
"""A secret of this process, so that no sender can choose keys that collide."""
_ODD = np.uint64(0x9E3779B97F4A7C15)
_ALL_BITS = np.uint64(2**64 - 1)
_NONE, _PARTS, _NUL = b"\xfe", b"\xff", b"\xc0\x80"
"""Bytes that UTF-8 never has, for a missing key, between a key's parts, and for the NUL that separates keys."""
_NONE_BYTE, _PARTS_BYTE = _NONE + _PARTS
_LONG_PART, _DIGEST = 128, b"\xfd"
"""A longer part of a composite key is kept as a digest, since a shared part recurs in the key of every action."""


def join_key(parts: Sequence[Sequence[str | None]]) -> Sequence[Key | None]:
    """One key a row from its parts' columns. A key with a missing part is missing."""
    if len(parts) == 1:
        return parts[0]
    keys: list[Any] = list(zip(*parts, strict=True))
    return keys if all(map(all, parts)) else [None if None in key else key for key in keys]


def encode_key(key: Key | None) -> bytes:
    """A key as bytes, of which none is NUL."""
    if isinstance(key, str):
        return key.encode(errors="surrogatepass").replace(b"\0", _NUL)
    if key is None:
        return _NONE
    return _PARTS.join(_digest(part) if len(part) > _LONG_PART else encode_key(part) for part in key)


def decode_key(encoded: bytes) -> Key | None:
    """The inverse of `encode_key`. It is `None` also for a key with a long part."""
    if encoded == _NONE or _DIGEST in encoded:
        return None
    parts = tuple(part.decode(errors="surrogatepass") for part in encoded.replace(_NUL, b"\0").split(_PARTS))
    return parts if len(parts) > 1 else parts[0]


def encode_keys(keys: Sequence[Any]) -> bytes:
    """The result of `encode_key` for each key, with a NUL between them."""
    return encode_plain_keys(keys) or _encode_by_parts(keys) or b"\0".join(map(encode_key, keys))


def encode_plain_keys(values: Sequence[Any]) -> bytes | None:
    """The same in a few calls, if all the values are strings that need no escape."""
    try:
        joined = "\0".join(values).encode()
    except (TypeError, ValueError):
        return None
    return joined if joined.count(0) == len(values) - 1 else None


def _encode_by_parts(keys: Sequence[Any]) -> bytes | None:
    """The same in a few calls for each part, if all the keys have as many parts, and those are short."""
    if set(map(type, keys)) != {tuple}:
        return None
    part_count, *other_counts = set(map(len, keys))
    if other_counts or part_count < 2:
        return None
    encoded, *later_parts = map(encode_keys, zip(*keys, strict=True))
    rows = np.arange(len(keys))
    for part in later_parts:
        combined = combine_keys(encoded, rows, part, rows)
        if combined is None:
            return None
        encoded = combined
    return encoded


def combine_keys(left: bytes, left_rows: Index, right: bytes, right_rows: Index) -> bytes | None:
    """Encoded keys of several parts, from these rows of the earlier parts and of the last. `None` if one is long."""
    out = np.empty(len(left_rows) * (2 * _LONG_PART + 2), np.uint8)
    size = _combine(left, left_rows, right, right_rows, out)
    return out[:size].tobytes() if size >= 0 else None


def number_keys(keys: bytes, count: int) -> Index:
    """A code of up to `count` for each of so many encoded keys. Equal keys share one, and a missing key has 0."""
    _number(keys, SEED, codes := np.empty(count, np.intp))
    return codes


def places_in_lists(keys: bytes, key_bounds: Index, listed: bytes, list_bounds: Index) -> Floats:
    """The first place of each encoded key in a list, from 1, or else NaN. Each span of the keys has its own list."""
    places = np.empty(key_bounds[-1])
    _place(keys, key_bounds, listed, list_bounds, SEED, places)
    return places


@lru_cache(64)
def _digest(part: str) -> bytes:
    return _DIGEST + hashlib.blake2b(encode_key(part), digest_size=16).hexdigest().encode()


@subroutine
def _word_at(content: Any, start: int, end: int) -> Any:
    """The first bytes of a span that is not empty, up to eight, as one number. The compiler makes that one load."""
    word, count = np.uint64(0), min(end - start, 8)
    if start + 8 > len(content):
        for byte in range(count):
            word |= np.uint64(content[np.uint64(start + byte)]) << np.uint64(8 * byte)
        return word
    for byte in range(8):
        word |= np.uint64(content[np.uint64(start) + np.uint64(byte)]) << np.uint64(8 * byte)
    return word & (_ALL_BITS >> np.uint64(64 - 8 * count))


@subroutine
def key_hash(content: Any, start: int, end: int, seed: int) -> Any:
    """A positive hash of some bytes."""
    state = np.uint64(seed) + np.uint64(end - start)
    while start < end:
        state = (state ^ _word_at(content, start, end)) * _ODD
        state = (state ^ state >> np.uint64(32)) * _ODD
        state ^= state >> np.uint64(32)
        start += 8
    return np.int64(state >> np.uint64(2)) + 1


@allocating_subroutine
def key_starts(keys: Any) -> Index:
    """The start of each encoded key, and then where a further one would start."""
    starts, count = np.empty(len(keys) + 2, np.int64), 1
    starts[0] = 0
    for at in range(len(keys)):
        starts[np.uint64(count)] = at + 1  # It is written over unless a key ends here, so nothing branches.
        count += not keys[np.uint64(at)]
    starts[count] = len(keys) + 1
    return starts[: count + 1]


@subroutine
def same_bytes(content: Any, start: int, end: int, other: Any, first: int, last: int) -> bool:
    """Whether two spans of bytes are equal."""
    is_same = end - start == last - first
    while is_same and start < end:
        is_same = _word_at(content, start, end) == _word_at(other, first, last)
        start, first = start + 8, first + 8
    return is_same


@kernel
def _combine(left: bytes, left_rows: Integers, right: bytes, right_rows: Integers, out: Out[Bytes]) -> int:
    """It returns the size, or -1 for a part that may be a long one."""
    left_starts, right_starts, size = key_starts(left), key_starts(right), 0
    for row in range(len(left_rows)):
        start, is_missing = size, False
        for side in range(2):
            keys, starts, at = (right, right_starts, right_rows[row]) if side else (left, left_starts, left_rows[row])
            first, last = starts[at], starts[at + 1] - 1
            if last - first > _LONG_PART:
                return -1
            for byte in range(first, last):
                out[size + byte - first] = keys[byte]
            is_missing |= last > first and keys[first] == _NONE_BYTE
            out[size + last - first], size = 0 if side else _PARTS_BYTE, size + last - first + 1
        if is_missing:
            out[start], out[start + 1], size = _NONE_BYTE, 0, start + 2
    return max(0, size - 1)


@allocating_subroutine
def _free_slots(count: int) -> Index:
    """A hash table for so many keys. A slot holds a key's place from 1, or 0 while it is free."""
    return np.zeros(2 << int(np.log2(2 * count + 1)), np.int64)


@subroutine
def _slot_of(content: Any, start: int, end: int, seed: int, slots: Index, held: Any, starts: Index) -> Any:
    """The slot that a key has in a table of the `held` keys, or else the free one that it would take."""
    slot = key_hash(content, start, end, seed) & (len(slots) - 1)
    while slots[slot] and not same_bytes(content, start, end, held, starts[slots[slot] - 1], starts[slots[slot]] - 1):
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel
def _number(keys: bytes, seed: int, codes: Out[Integers]) -> None:
    """A key's code is the place of its first occurrence, from 1."""
    starts, slots = key_starts(keys), _free_slots(len(codes))
    for key in range(len(codes)):
        start, end = starts[key], starts[key + 1] - 1
        slot = _slot_of(keys, start, end, seed, slots, keys, starts)
        slots[slot] = slots[slot] or key + 1
        codes[key] = 0 if end > start and keys[start] == _NONE_BYTE else slots[slot]


@kernel
def _place(
    keys: bytes, key_bounds: Integers, listed: bytes, list_bounds: Integers, seed: int, places: Out[Doubles]
) -> None:
    starts, listed_starts = key_starts(keys), key_starts(listed)
    for span in range(len(key_bounds) - 1):
        first, last = list_bounds[span], list_bounds[span + 1]
        slots = _free_slots(last - first)
        for at in range(first, last):
            slot = _slot_of(listed, listed_starts[at], listed_starts[at + 1] - 1, seed, slots, listed, listed_starts)
            slots[slot] = slots[slot] or at + 1
        for key in range(key_bounds[span], key_bounds[span + 1]):
            slot = _slot_of(keys, starts[key], starts[key + 1] - 1, seed, slots, listed, listed_starts)
            places[key] = slots[slot] - first if slots[slot] else np.nan
