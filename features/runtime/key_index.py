"""An index from a table's keys to row ids, in arrays that a kernel searches."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rankstream.features.columns.keys import SEED, Key, decode_key, encode_keys, key_hash, key_starts, same_bytes
from rankstream.features.columns.layouts import Buffer
from rankstream.features.columns.types import Array, Index
from rankstream.features.kernels import Bytes, Integers, Out, kernel, subroutine

NOT_HELD = -1

_HEADER = 8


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
        return self.find_encoded(encode_keys(keys), len(keys))

    def find_encoded(self, keys: bytes, count: int) -> tuple[Index, int]:
        """The same for so many keys in the form of `encode_keys`."""
        absent = _find(keys, self._slots, self._heap.data, SEED, ids := np.empty(count, np.intp))
        assert absent >= 0
        return ids, absent

    def add(self, keys: Sequence[Key | None], ids: Iterable[int]) -> None:
        """Add keys, or give new ids to keys that it holds."""
        if not keys:
            return
        start, encoded = self._heap.size, encode_keys(keys)
        separator_count = len(keys) - 1
        records = np.empty(len(encoded) - separator_count + _HEADER * len(keys), np.uint8)
        _write_records(encoded, np.fromiter(ids, np.intp, len(keys)), records)
        self._heap.extend(records)
        self._count += len(keys)
        if 2 * self._count > len(self._slots):
            self._slots, start = np.full(1 << (2 * self._count).bit_length(), -1), 0
        _insert(self._heap.data[: self._heap.size], start, SEED, self._slots)

    def keys(self) -> Iterator[Key]:
        """The keys that have a row and no long part, oldest first. Another thread may go on adding meanwhile."""
        size, at = self._heap.size, 0
        heap = self._heap.data.data
        while at < size:
            row_id, length = struct.unpack_from("<II", heap, at)
            key = decode_key(heap[at + _HEADER : (at := at + _HEADER + length)].tobytes())
            if row_id and key is not None:
                yield key


@subroutine
def _number(heap: Array, at: int) -> Any:
    low, high = np.int64(heap[at]) | np.int64(heap[at + 1]) << 8, np.int64(heap[at + 2]) | np.int64(heap[at + 3]) << 8
    return low | high << 16


@kernel
def _write_records(keys: bytes, ids: Integers, records: Out[Bytes]) -> None:
    """Each encoded key after its header, which is its row id and its length as two little-endian words of 32 bits."""
    starts, at = key_starts(keys), 0
    for key in range(len(ids)):
        length = starts[key + 1] - 1 - starts[key]
        header = ids[key] | (length << 32)
        for byte in range(_HEADER):
            records[at + byte] = (header >> (8 * byte)) & 0xFF
        for byte in range(length):
            records[at + _HEADER + byte] = keys[starts[key] + byte]
        at += _HEADER + length


@kernel
def _insert(heap: Bytes, start: int, seed: int, slots: Out[Integers]) -> None:
    while start < len(heap):
        end = start + _HEADER + _number(heap, start + 4)
        slot = key_hash(heap, start + _HEADER, end, seed) & (len(slots) - 1)
        while slots[slot] >= 0:
            held = slots[slot] + _HEADER
            if same_bytes(heap, start + _HEADER, end, heap, held, held + _number(heap, held - 4)):
                break
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot], start = start, end


@kernel
def _find(keys: bytes, slots: Integers, heap: Bytes, seed: int, ids: Out[Integers]) -> int:
    """Separate passes let the cache misses overlap. It returns -1 if the keys do not divide into as many as `ids`."""
    mask, starts, absent = len(slots) - 1, key_starts(keys), 0
    if len(starts) - 1 != max(1, len(ids)):
        return -1
    places, lengths = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    for key in range(len(ids)):
        places[key] = key_hash(keys, starts[key], starts[key + 1] - 1, seed) & mask
    for key in range(len(ids)):
        ids[key] = slots[places[key]]
    for key in range(len(ids)):
        lengths[key] = _number(heap, ids[key] + 4) if ids[key] >= 0 else 0
    for key in range(len(ids)):
        record, slot, length, start, end = ids[key], places[key], lengths[key], starts[key], starts[key + 1] - 1
        while record >= 0 and not same_bytes(keys, start, end, heap, record + _HEADER, record + _HEADER + length):
            slot = (slot + 1) & mask
            record = slots[slot]
            length = _number(heap, record + 4) if record >= 0 else 0
        ids[key] = _number(heap, record) if record >= 0 else NOT_HELD
        absent += record < 0
    return absent
