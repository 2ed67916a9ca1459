"""Live counters in Redis.

A counter is a view. A row's field is a hash of its key, and its value is one MessagePack array: the hashes of the users
that the key names, the arrival of its first event, and then its entries, oldest first. An entry is a time and

- with a window: the amounts of the bucket that starts then;
- with a half-life: the same, with each event weighted as of the bucket's start;
- in a list of recent actions: one action.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import msgpack
import msgspec
import numpy as np

from rankstream.features.columns.keys import Key
from rankstream.features.columns.message_pack import ARRAY, as_float, read_value, skip_value
from rankstream.features.graph.counters import ACTION_KEY, CounterRow, CounterTable
from rankstream.features.kernels import DoubleMatrix, Integers, Out, kernel
from rankstream.features.runtime.counters import CounterKeys, CounterStore
from rankstream.models.stores.redis import RedisStore
from rankstream.models.stores.views import SCRIPT_START, Declaration, Progress, View, read_progress, shard_of

HASH_LENGTH = 24
_SPARE_ACTIONS = 20
"""Beyond a list's size, for requests that are answered late."""
_IDLE_MS = 86_400_000

_WRITE = (
    SCRIPT_START
    + """
local width, most, life, idle, backfill, writer = unpack(settings)
if partition >= 0 and progress[1] ~= origin then
    offsets = {}
    progress[1], progress[2], progress[8] = origin, offsets, {progress[1], now}
end
if writer then  -- A write from no topic is numbered by its time, so that trying it again is harmless.
    local numbers = progress[9] or {}
    if (numbers[writer] or 0) >= from then return -1 end
    for name, number in pairs(numbers) do if number < now - idle then numbers[name] = nil end end
    numbers[writer], progress[9] = from, numbers
end
if backfill and stored and progress[6] ~= backfill or backfill and not stored and backfill > 0 then return 0 end
if not advance() then return offsets[partition + 1] end
redis.call('PEXPIRE', key, string.format('%d', life + idle))
local combine = backfill and math.max or function(a, b) return a + b end

local function add(row, new, at)
    local time, place = new[at], #row - width + 1
    while place > 2 and row[place] >= time do
        if row[place] == time and most == 0 then
            for column = 1, width - 1 do row[place + column] = combine(row[place + column], new[at + column]) end
            return
        end
        if backfill and row[place] == time and row[place + 1] == new[at + 1] then return end
        place = place - width
    end
    for column = 0, width - 1 do table.insert(row, place + width + column, new[at + column]) end
end

for _, change in ipairs(changes) do
    local field, new = unpack(change)
    local value = redis.call('HGET', key, field)
    local row = value and cmsgpack.unpack(value) or {new[1], new[2]}
    row[2] = math.min(row[2], new[2])
    for at = 3, #new, width do add(row, new, at) end
    local size, oldest, dropped = #row, math.min(row[#row - width + 1], now) - life, 0
    while row[3 + dropped] < oldest or most > 0 and size - 2 - dropped > most * width do dropped = dropped + width end
    for at = 3, dropped > 0 and size or 0 do row[at] = row[at + dropped] end
    redis.call('HSET', key, field, cmsgpack.pack(row))
end
return -1
"""
)

_decode = msgspec.msgpack.Decoder(list[Any]).decode


def hashed(value: Any) -> str:
    """The name in Redis of a key, or of a field with one of its values."""
    return hashlib.blake2b(
        msgpack.packb(value, unicode_errors="surrogatepass"), digest_size=HASH_LENGTH // 2
    ).hexdigest()


class _Fields(dict[Key, bytes]):
    """The field of each key's row. Only short keys are remembered, and only so many."""

    def __missing__(self, key: Key) -> bytes:
        if len(self) >= 2**16:
            self.clear()
        field = hashed(key).encode()
        if len(key if type(key) is str else "".join(key)) < 64:
            self[key] = field
        return field


field_of = _Fields().__getitem__


def users_of(table: CounterTable, key: Key) -> str:
    """The hash of each part of a key but the action, by which `forget` finds its row."""
    parts = zip(table.key, (key,) if isinstance(key, str) else key, strict=True)
    return "".join([hashed(part) for part in parts if part[0] != ACTION_KEY])


def is_forgotten(users: str, first_ms: int, forgotten: Mapping[str, int]) -> bool:
    """Whether one of these users was forgotten at or after this time."""
    starts = range(0, len(users), HASH_LENGTH)
    return any(forgotten.get(users[start : start + HASH_LENGTH], -1) >= first_ms for start in starts)


class Increment(NamedTuple):
    """One event, as one counter takes it."""

    field: bytes
    users: str
    arrival_ms: int
    time_ms: int
    event: str
    action: str


def row_of(table: CounterTable, users: str, first_ms: int, events: Iterable[tuple[int, str, str]]) -> list[Any]:
    """The row of some events of one key, each a time, an event's name and an action."""
    if table.size:
        latest = sorted((time_ms, action) for time_ms, _, action in events)[-table.size - _SPARE_ACTIONS :]
        return [users, first_ms, *(part for entry in latest for part in entry)]
    resolution_ms = table.resolution_ms
    buckets: dict[int, dict[str, float]] = defaultdict(lambda: dict.fromkeys(table.events, 0))
    for time_ms, event, _ in events:
        late_ms = time_ms % resolution_ms
        buckets[time_ms - late_ms][event] += 2 ** (late_ms / table.half_life_ms) if table.half_life_ms else 1
    row: list[Any] = [users, first_ms]
    for start_ms in sorted(buckets):
        row += (start_ms, *map(buckets[start_ms].__getitem__, table.events))
    return row


class CounterView(View):
    """The view of one counter."""

    script = _WRITE

    def __init__(self, store: RedisStore, table: CounterTable) -> None:
        super().__init__(store, Declaration(table.id, table.name, "counter", table.key, fields=table.shared_fields))
        self.table = table
        self.width = 1 + len(table.columns)
        """The number of values in an entry."""

    @property
    def settings(self) -> Sequence[Any]:
        table = self.table
        return self.width, table.size + _SPARE_ACTIONS if table.size else 0, table.life_ms, _IDLE_MS

    def combined(self, changes: Iterable[Increment]) -> list[tuple[bytes, list[Any]]]:
        by_field: dict[bytes, list[Increment]] = defaultdict(list)
        for increment in changes:
            by_field[increment.field].append(increment)
        return [
            (field, row_of(self.table, some[0].users, min(c.arrival_ms for c in some), (c[3:] for c in some)))
            for field, some in by_field.items()
        ]

    def add(self, increments: Iterable[Increment], writer: str = "", time_ms: int = 0) -> None:
        """Count events that come from no topic. A shard takes a named writer's events only for a later `time_ms`."""
        by_shard: dict[int, list[Increment]] = defaultdict(list)
        for increment in increments:
            by_shard[shard_of(increment.field)].append(increment)
        span, settings = range(time_ms, time_ms), (False, writer or False)
        self.store.run([self.command(shard, "", -1, span, some, *settings) for shard, some in by_shard.items()])


class RedisCounters(CounterStore):
    """The `CounterStore` in Redis. It raises `Stale` for counts that are behind, or lower than it has seen before."""

    def __init__(self, store: RedisStore) -> None:
        self._store = store
        self._views: dict[str, CounterView] = {}
        self._seen: dict[tuple[str, int], Progress] = {}

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[Sequence[CounterRow]]:
        views = [self._views.get(t.id) or self._views.setdefault(t.id, CounterView(self._store, t)) for t in wanted]
        reads = [
            view.reads(list(map(field_of, map(itemgetter(0), pairs))))
            for view, pairs in zip(views, wanted.values(), strict=True)
        ]
        floors = [("GET", view.floor_key) for view in views]
        replies = iter(self._store.ask([*floors, *(command for _, some in reads for _, command in some)], deadline))
        results = []
        for view, floor, (order, commands), pairs in zip(
            views, [next(replies) for _ in views], reads, wanted.values(), strict=True
        ):
            if not floor:
                raise view.unvouched()
            values, lowest = list[bytes | None](), read_progress(floor)
            for (shard, _), reply in zip(commands, replies, strict=False):
                self._check(view, shard, read_progress(reply[0]), lowest)
                values += reply[1:]
            times = np.fromiter(map(itemgetter(1), pairs), np.int64, len(pairs))
            results.append(_rows(view.table, list(map(values.__getitem__, order.argsort().tolist())), times))
        return results

    def _check(self, view: View, shard: int, progress: Progress, floor: Progress) -> None:
        before = self._seen.get((view.id, shard), floor)
        has_gone_back = before.origin == floor.origin and not progress.has_read(before.origin, before.offsets)
        if has_gone_back or not progress.reaches(floor):
            raise view.rewound()
        self._seen[view.id, shard] = progress


def _rows(table: CounterTable, values: Sequence[bytes | None], times: Integers) -> Sequence[CounterRow]:
    starts = table.window_starts(times)
    if table.size:
        rows = (_decode(value) if value else [] for value in values)
        return [
            [action for at, action in sorted(zip(row[2::2], row[3::2], strict=True)) if start <= at <= end][
                -table.size :
            ]
            for row, start, end in zip(rows, starts.tolist(), times.tolist(), strict=True)
        ]
    totals = np.zeros((len(values), len(table.events)))
    _add_up(b"".join([value or b"\x90" for value in values]), starts, times, table.half_life_ms, totals)
    return (totals if table.half_life_ms else totals.astype(np.int64)).tolist()


@kernel
def _add_up(rows: bytes, starts: Integers, ends: Integers, half_life: int, totals: Out[DoubleMatrix]) -> None:
    """`rows` stand end to end. Each gives the total of its entries in its window, or else decays to its end."""
    at, columns = 0, totals.shape[1]
    for row in range(len(totals)):
        kind, count, at = read_value(rows, at)
        if kind != ARRAY or not count:
            continue
        at = skip_value(rows, skip_value(rows, at))
        for _ in range(min(count - 2, len(rows)) // (columns + 1)):
            _, time, at = read_value(rows, at)
            weight = 1.0 * (starts[row] <= time <= ends[row])
            if weight and half_life:
                weight = 2.0 ** ((time - ends[row]) / half_life)
            for column in range(columns):
                kind, number, at = read_value(rows, at)
                totals[row, column] += weight * as_float(kind, number)
