"""An index from a table's keys to row ids, in arrays that a kernel searches."""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, cast

import numpy as np

from rankstream.features.columns.layouts import Buffer
from rankstream.features.columns.types import Array, Index
from rankstream.features.graph.tables import Key
from rankstream.features.kernels import Bytes, Integers, Out, kernel, subroutine

NOT_HELD = -1

_SEED = int.from_bytes(os.urandom(7))
"""A secret of this process, so that no sender can choose keys that collide."""
_HEADER = 8
_NONE, _PARTS, _NUL = b"\xfe", b"\xff", b"\xc0\x80"
"""Bytes that UTF-8 never has, for a missing key, between a key's parts, and for the NUL that separates keys."""
_LONG_PART, _DIGEST = 128, b"\xfd"
"""A longer part of a composite key is kept as a digest, since a shared part recurs in the key of every action."""


class KeyIndex:
    """A hash table with open addressing. A slot points into a heap of records: a row id, a length and a key's bytes."""

    def __init__(self) -> None:
        self._slots = np.full(16, -1)
        self._heap = Buffer(np.uint8)
        self._count = 0

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return self._slots.nbytes + self._heap.data.nbytes

    def find(self, keys: Sequence[Key | None]) -> tuple[Index, int]:
        """The row id of each key, or `NOT_HELD`, and how many are not held."""
        ids, given = np.empty(len(keys), np.intp), cast(Any, keys)
        try:
            joined = _joined_parts(given) if keys and type(keys[0]) is tuple else "\0".join(given).encode()
            absent = _find(joined, self._slots, self._heap.data, _SEED, ids)
        except (TypeError, ValueError):
            absent = -1
        if absent < 0:
            absent = _find(b"\0".join(map(_encoded, keys)), self._slots, self._heap.data, _SEED, ids)
        return ids, absent

    def add(self, keys: Sequence[Key | None], ids: Iterable[int]) -> None:
        """Add keys that it does not hold yet."""
        start, records = self._heap.size, zip(map(_encoded, keys), ids, strict=False)
        packed = b"".join(struct.pack("<II", row_id, len(key)) + key for key, row_id in records)
        self._heap.extend(np.frombuffer(packed, np.uint8))
        self._count += len(keys)
        if 2 * self._count > len(self._slots):
            self._slots, start = np.full(1 << (2 * self._count).bit_length(), -1), 0
        _insert(self._heap.data[: self._heap.size], start, _SEED, self._slots)

    def keys(self) -> Iterator[Key]:
        """The keys that have a row and no long part, oldest first. Another thread may go on adding meanwhile."""
        size, at = self._heap.size, 0
        heap = self._heap.data.data
        while at < size:
            row_id, length = struct.unpack_from("<II", heap, at)
            key = heap[at + _HEADER : (at := at + _HEADER + length)].tobytes().replace(_NUL, b"\0")
            if row_id and _DIGEST not in key:
                parts = tuple(part.decode(errors="surrogatepass") for part in key.split(_PARTS))
                yield parts if len(parts) > 1 else parts[0]


def _joined_parts(keys: Sequence[tuple[str, ...]]) -> bytes:
    """Keys of several parts, encoded in a few calls.

    It raises `ValueError` if a part is long or holds the separator.
    """
    if max(map(len, chain.from_iterable(keys))) > _LONG_PART:
        raise ValueError
    joined = "\0".join(map("\1".join, keys)).encode()
    if joined.count(1) != len(keys) * (len(keys[0]) - 1):
        raise ValueError
    return joined.replace(b"\1", _PARTS)


def _encoded(key: Key | None) -> bytes:
    if isinstance(key, str):
        return key.encode(errors="surrogatepass").replace(b"\0", _NUL)
    if key is None:
        return _NONE
    return _PARTS.join(_digest(part) if len(part) > _LONG_PART else _encoded(part) for part in key)


@lru_cache(64)
def _digest(part: str) -> bytes:
    return _DIGEST + hashlib.blake2b(_encoded(part), digest_size=16).hexdigest().encode()


@subroutine
def _mixed(state: Any, byte: Any) -> Any:
    state = (state ^ np.uint64(byte)) * np.uint64(0x9E3779B97F4A7C15)
    return state ^ (state >> np.uint64(32))


@subroutine
def _number(heap: Array, at: int) -> Any:
    low, high = np.int64(heap[at]) | np.int64(heap[at + 1]) << 8, np.int64(heap[at + 2]) | np.int64(heap[at + 3]) << 8
    return low | high << 16


@kernel
def _insert(heap: Bytes, start: int, seed: int, slots: Out[Integers]) -> None:
    while start < len(heap):
        state, end = np.uint64(seed), start + _HEADER + _number(heap, start + 4)
        for at in range(start + _HEADER, end):
            state = _mixed(state, heap[at])
        slot = np.int64(state) & (len(slots) - 1)
        while slots[slot] >= 0:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot], start = start, end


@kernel
def _find(keys: bytes, slots: Integers, heap: Bytes, seed: int, ids: Out[Integers]) -> int:
    """Separate passes let the cache misses overlap. It returns -1 if the keys do not divide into as many as `ids`."""
    mask, count, state = len(slots) - 1, 0, np.uint64(seed)
    ends, places, lengths = np.empty((3, len(ids)), np.int64)
    for at in range(len(keys) + 1 if len(ids) else 0):
        if at < len(keys) and keys[at]:
            state = _mixed(state, keys[at])
        elif count == len(ids):
            return -1
        else:
            ends[count], places[count], state, count = at, np.int64(state) & mask, np.uint64(seed), count + 1
    for key in range(count):
        ids[key] = slots[places[key]]
    for key in range(count):
        lengths[key] = _number(heap, ids[key] + 4) if ids[key] >= 0 else 0
    start = absent = 0
    for key in range(count):
        record, slot, length = ids[key], places[key], lengths[key]
        while record >= 0:
            differs = length != ends[key] - start
            for at in range(0 if differs else length):
                differs |= heap[np.uint64(record + _HEADER + at)] != keys[start + at]
            if not differs:
                break
            slot = (slot + 1) & mask
            record = slots[slot]
            length = _number(heap, record + 4) if record >= 0 else 0
        ids[key], absent, start = (
            _number(heap, record) if record >= 0 else NOT_HELD,
            absent + (record < 0),
            ends[key] + 1,
        )
    return absent
