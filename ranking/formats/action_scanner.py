"""The scanner, which takes the actions out of a MessagePack request as columns, with no Python object for each.

It accepts only actions that msgspec plainly would, and with the same values. For anything else it gives up, and msgspec
then reads the whole request, or says what is wrong with it. That includes text beyond ASCII, which it does not check.
"""

from functools import partial
from types import GenericAlias
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, inspect

from rankstream.features.columns.actions import Actions
from rankstream.features.columns.keys import SEED, key_hash, same_bytes
from rankstream.features.columns.layouts import Column, bounds_of
from rankstream.features.columns.message_pack import (
    ARRAY,
    BOOLEAN,
    DOUBLE,
    INTEGER,
    MAP,
    NULL,
    SINGLE,
    TEXT,
    read_value,
    skip_value,
)
from rankstream.features.columns.packed_values import PackedValues
from rankstream.features.columns.types import Array, Index
from rankstream.features.kernels import Bytes, IntegerMatrix, Integers, Out, allocating_subroutine, kernel, subroutine
from rankstream.ranking.messages.limits import MAX_ACTIONS

_ACTIONS = np.frombuffer(b"actions", np.uint8)
_KINDS: dict[type, list[int]] = {
    inspect.NoneType: [NULL],
    inspect.BoolType: [BOOLEAN],
    inspect.IntType: [INTEGER],
    inspect.FloatType: [INTEGER, SINGLE, DOUBLE],
    inspect.StrType: [TEXT],
}
_KIND_OF = {type(None): NULL, bool: BOOLEAN, int: INTEGER, float: DOUBLE, str: TEXT}
_GROWTH = 8
"""How many times longer than the message its columns may be, with the defaults of the fields that it leaves out."""


_LONGEST_IGNORED = 500
"""A longer list or map in an unknown field may be nested too deeply for msgspec, which must then say so."""


class Scanned(Struct, gc=False):
    """A request whose actions have been taken out."""

    rest: bytes
    """The message with an empty list of actions."""
    actions: Actions
    has_unknown_fields: bool
    """Whether an action has a field that its type lacks."""


class ActionScanner:
    """The scanner of one type of action. `of` gives one for the types that it can read."""

    def __init__(self, action_type: type, fields: list[inspect.Field], kinds: list[int]) -> None:
        types = {field.name: field.type for field in msgspec.structs.fields(action_type)}
        self._decoders = {
            field.name: msgspec.msgpack.Decoder(GenericAlias(list, types[field.name])).decode for field in fields
        }
        """The decoder of each field's column. The id is the first."""
        self._decode_records = msgspec.msgpack.Decoder(GenericAlias(tuple, (action_type, ...))).decode
        texts = []
        for field in fields:
            default = b"" if field.required else msgspec.msgpack.encode(field.default)
            texts += [field.encode_name.encode(), default]
        bounds = bounds_of(np.array(list(map(len, texts))))
        self._texts = b"".join(texts)
        self._schema = np.column_stack([bounds[:-1:2], bounds[1::2], bounds[2::2], kinds])

    @staticmethod
    def of(action_type: type) -> "ActionScanner | None":
        """A scanner, if the type is a plain struct whose fields are all numbers, strings or booleans."""
        info = inspect.type_info(action_type)
        if not isinstance(info, inspect.StructType) or info.array_like or info.tag is not None:
            return None
        if hasattr(action_type, "__post_init__") or info.forbid_unknown_fields:
            return None
        fields = sorted(info.fields, key=lambda field: field.name != "id")
        kinds = list(map(_accepted_kinds, fields))
        kinds[0] &= 1 << TEXT | 1 << INTEGER if not kinds[0] >> DOUBLE & 1 else 0
        return ActionScanner(action_type, fields, kinds) if all(kinds) and fields[0].required else None

    def scan(self, message: bytes) -> Scanned | None:
        """A request's parts, unless it gives up."""
        out, marks = np.empty(_GROWTH * len(message), np.uint8), np.empty(5 + len(self._schema), np.intp)
        size = _scan(message, self._texts, self._schema, SEED, out, marks)
        if not size:
            return None
        start, end, count, has_unknown_fields, *bounds = marks.tolist()
        content, columns = out[:size].tobytes(), dict[str, Column]()
        keys: bytes | None = content[bounds[-1] :]
        for number, (name, decode) in enumerate(self._decoders.items()):
            columns[name] = PackedValues(content[bounds[number] : bounds[number + 1]], count, decode, keys)
            keys = None
        actions = Actions(count, columns, partial(self._decode_records, message[start:end]))
        return Scanned(message[:start] + b"\x90" + message[end:], actions, bool(has_unknown_fields))


def _accepted_kinds(field: inspect.Field) -> int:
    """A bit for each kind of value that needs no further check. There is none for a field that cannot be scanned."""
    members = field.type.types if isinstance(field.type, inspect.UnionType) else [field.type]
    if not all(type(member) in _KINDS and member == type(member)() for member in members):
        return 0
    kinds = {kind for member in members for kind in _KINDS[type(member)]}
    if not field.required and _KIND_OF.get(type(field.default)) not in kinds:
        return 0
    # Null stands for a field's default.
    return sum(1 << kind for kind in kinds if kind != NULL or field.required or field.default is None)


@kernel
def _scan(message: bytes, texts: bytes, schema: IntegerMatrix, seed: int, out: Out[Bytes], marks: Out[Integers]) -> int:
    """It returns the size of `out`, or 0. `marks` gets the actions' span and count, `has_others`, and the bounds.

    A row of `schema` has three bounds in `texts`, around a field's name and its default, and then its kinds.
    """
    kind, entries, at = read_value(message, 0)
    size = 0
    for _ in range(entries if kind == MAP else 0):
        kind, length, at = read_value(message, at)
        if kind != TEXT:
            return 0
        if not same_bytes(message, at - length, at, _ACTIONS, 0, len(_ACTIONS)):
            at = skip_value(message, at)
            continue
        marks[0] = at
        kind, count, at = read_value(message, at)
        if size or kind != ARRAY or count > min(MAX_ACTIONS, len(message)):
            return 0
        spans = np.zeros((len(schema), count, 2), np.int64)
        marks[1], marks[3] = _find_fields(message, at, texts, schema, spans)
        at, marks[2] = marks[1], count
        size = _write_columns(message, texts, schema, spans, out, marks) if at else 0
        size = _write_keys(message, spans, seed, out, size) if size else 0
        if not size:
            return 0
    return size if at == len(message) else 0


@subroutine
def _find_fields(message: Any, at: int, texts: Any, schema: Index, spans: Index) -> tuple[int, bool]:
    """Where the actions end, or 0, and whether one has an unknown field. `spans` gets the place of each value."""
    has_others = False
    for row in range(spans.shape[1]):
        kind, entries, at = read_value(message, at)
        field = -1
        if kind != MAP:
            return 0, False
        for _ in range(entries):
            kind, length, at = read_value(message, at)
            if kind != TEXT:
                return 0, False
            for _tried in range(len(schema)):  # The fields usually come in order.
                field = field + 1 if field + 1 < len(schema) else 0
                if same_bytes(message, at - length, at, texts, schema[field, 0], schema[field, 1]):
                    break
            else:
                start, at, has_others = at, skip_value(message, at), True
                if at - start > _LONGEST_IGNORED and read_value(message, start)[0] >= ARRAY:
                    return 0, False
                continue
            spans[field, row, 0] = at
            kind, length, at = read_value(message, at)
            spans[field, row, 1], is_plain = at, schema[field, 3] >> kind & 1
            for byte in range(at - length if kind == TEXT else at, at):
                is_plain &= np.uint8(message[np.uint64(byte)] - 1) < 0x7F
            if not is_plain:
                return 0, False
    return at, has_others


@subroutine
def _write_columns(message: Any, texts: Any, schema: Index, spans: Index, out: Array, marks: Index) -> int:
    """Where the columns end, or 0. They start at 1, so that no size is 0."""
    size = marks[4] = 1
    for field in range(len(schema)):
        for row in range(spans.shape[1]):
            source, start, end = message, spans[field, row, 0], spans[field, row, 1]
            if start == end:
                source, start, end = texts, schema[field, 1], schema[field, 2]
            if start == end or size + end - start > len(out):
                return 0
            for at in range(end - start):
                out[np.uint64(size + at)] = source[np.uint64(start + at)]
            size += end - start
        marks[5 + field] = size
    return size


@allocating_subroutine
def _write_keys(message: Any, spans: Index, seed: int, out: Array, size: int) -> int:
    """Write each id as text, with a NUL between them, and return the new size. It is 0 if two may be equal."""
    mask = (2 << int(np.log2(2 * spans.shape[1] + 1))) - 1
    hashes = np.zeros(mask + 1, np.int64)
    for row in range(spans.shape[1]):
        kind, number, end = read_value(message, spans[0, row, 0])
        if size + (number if kind == TEXT else 20) + 1 > len(out):
            return 0
        out[size], start = 0, size + (row > 0)
        size = start + number if kind == TEXT else _write_digits(number, out, start)
        for at in range(number if kind == TEXT else 0):
            out[np.uint64(start + at)] = message[np.uint64(end - number + at)]
        state = key_hash(out, start, size, seed)
        slot = state & mask
        while hashes[slot] and hashes[slot] != state:
            slot = slot + 1 & mask
        if hashes[slot]:
            return 0
        hashes[slot] = state
    return size


@subroutine
def _write_digits(number: int, out: Array, start: int) -> int:
    out[start], ten = ord("-"), np.uint64(10)
    value, end = np.uint64(abs(number)), start + (number < 0) + 1
    rest = value // ten
    while rest:
        rest, end = rest // ten, end + 1
    for at in range(end - 1, start + (number < 0) - 1, -1):
        out[at], value = ord("0") + value % ten, value // ten
    return end
