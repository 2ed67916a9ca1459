"""A reader's cache of the fields of one counter's keys, since a hash takes longer to compute than to find."""

from collections.abc import Sequence

import numpy as np

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Buffer, picked
from rankstream.features.columns.types import Array
from rankstream.features.runtime.key_index import NOT_HELD, KeyIndex
from rankstream.ranking.counters.rows import HASH_LENGTH, field_of
from rankstream.stream.live.views import shards_of

_MOST_BYTES = 8 * 2**20


class FieldCache:
    """The fields and the shards of the keys that were read lately, as arrays. It starts over when it is full."""

    def __init__(self) -> None:
        self._clear()

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return self._index.nbytes + self._fields.data.nbytes + self._shards.data.nbytes

    def find(self, keys: Sequence[Key]) -> tuple[Array, Array]:
        """The field and the shard of each key."""
        ids, absent = self._index.find(keys)
        if absent:
            positions = (ids == NOT_HELD).nonzero()[0]
            ids[positions] = self._add(picked(keys, positions))
        found = self._fields.data.take(ids), self._shards.data.take(ids)
        if absent and self.nbytes > _MOST_BYTES:
            self._clear()
        return found

    def _add(self, keys: Sequence[Key]) -> range:
        """Add some keys, and return their ids."""
        ids = range(self._fields.size, self._fields.size + len(keys))
        fields = list(map(field_of, keys))
        self._index.add(keys, ids)
        self._fields.extend(np.array(fields))
        self._shards.extend(shards_of(fields))
        return ids

    def _clear(self) -> None:
        self._index, self._fields, self._shards = KeyIndex(), Buffer(f"S{HASH_LENGTH}"), Buffer(np.uint8)
