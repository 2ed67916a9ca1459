"""The keys of a live table's records, in each of the ways that producers spell them.

| producer | one part | several parts |
|---|---|---|
| ours | `sku-17` | `["u1","b2"]` |
| Connect's JSON converter | `{"id":17}` or `"sku-17"` | `{"user":"u1","brand":"b2"}` |
| the same, with schemas | `{"schema":...,"payload":...}` | the same |
| Connect's string converter | `Struct{id=17}` | `Struct{user=u1,brand=b2}` |
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from rankstream.features.columns.keys import Key
from rankstream.features.columns.values import as_text
from rankstream.features.errors import BadValue, brief
from rankstream.features.graph.tables import MAX_KEY_PART
from rankstream.ranking.formats.connect_types import with_logical_types
from rankstream.ranking.messages.errors import InvalidMessage

EMPTY_MARK = b"<no rows>"
"""The key of the delete that `table load` writes to say that a table is meant to be empty."""

_STRUCT_START = "Struct{"
_STRUCT_FIELD = re.compile(r"(?:^|,)(\w+)=")
_SPECIAL_STARTS = ("{", '"', _STRUCT_START, "\0")
_encode = msgspec.json.encode


def write_key(key: Any) -> bytes:
    """A key in our own spelling. Text that could pass for another spelling is quoted."""
    try:
        parts = [as_text(part) for part in (key if isinstance(key, tuple | list) else [key])]
        if len(parts) > 1 and None not in parts:
            return _encode(parts)
        if len(parts) == 1 and parts[0] is not None:
            return _encode(parts[0]) if parts[0].startswith(_SPECIAL_STARTS) else parts[0].encode()
    except (BadValue, UnicodeError):
        pass
    raise InvalidMessage(f"a key is a string, an integer or a tuple of those, not {brief(key)}")


def read_key(spelling: bytes | None, names: Sequence[str] | None = None) -> Key:
    """The key of a record, for a table with these key columns. It raises `InvalidMessage`.

    A table that names no key columns has a key of one part.
    """
    size = len(names) if names else 1
    parts = key_parts(spelling, names or [""])
    if len(parts) != size:
        expected = "one id" if size == 1 else f"a JSON array of {size} ids"
        raise InvalidMessage(f"the key {brief(spelling)} is not {expected}")
    return parts[0] if size == 1 else tuple(parts)


def key_parts(spelling: bytes | None, names: Sequence[str] = ()) -> list[str]:
    """The parts of a record's key. Named parts come in the order of `names`, if those are their names."""
    text = _as_unicode(spelling)
    may_be_array = len(names) != 1
    is_structured = text.startswith(_SPECIAL_STARTS) or (may_be_array and text.startswith("["))
    parts = _ordered_parts(_parsed(text), names) if is_structured else [text]
    if any(len(part) > MAX_KEY_PART for part in parts):
        raise InvalidMessage(f"the key is longer than {MAX_KEY_PART} characters")
    return parts


def without_schema(spelling: bytes | None) -> bytes | None:
    """A key that says the same, with no embedded schema. It raises `InvalidMessage`."""
    if spelling and spelling.startswith(b"{") and b'"payload"' in spelling:
        key = _parsed(_as_unicode(spelling))
        return _encode(key) if isinstance(key, dict) else write_key(key)
    return spelling


def has_part(spelling: bytes | None, names: Sequence[str], positions: Iterable[int], value: str) -> bool:
    """Whether a record's key is valid, and has this value in one of these parts."""
    try:
        key = read_key(spelling, names)
    except InvalidMessage:
        return False
    return key == value if isinstance(key, str) else any(key[position] == value for position in positions)


def spelt_like(example: bytes, key: Key, names: Sequence[str] = ()) -> bytes:
    """A key in the spelling of another record's key, or else in ours. Kafka compacts and partitions by those bytes."""
    parts = [key] if isinstance(key, str) else list(key)
    try:
        spelling = _imitation(example.decode(), parts, names)
        if key_parts(spelling, names or [""] * len(parts)) == parts:
            return spelling
    except (InvalidMessage, ValueError):
        pass
    return write_key(key)


def shaped_like(example: Any, parts: Sequence[str], names: Sequence[str] = ()) -> Any:
    """A key's parts with the field names and the types of another key. It raises `ValueError` if their sizes differ."""
    if isinstance(example, dict):
        by_name = dict(zip(_field_order(example, names), parts, strict=True))
        return {name: _typed_like(value, by_name[name]) for name, value in example.items()}
    if isinstance(example, list):
        return [_typed_like(value, part) for value, part in zip(example, parts, strict=True)]
    (part,) = parts
    return _typed_like(example, part)


def _imitation(example: str, parts: Sequence[str], names: Sequence[str]) -> bytes:
    if example.startswith(_STRUCT_START):
        fields = shaped_like(_parsed(example), parts, names)
        listed = ",".join(f"{name}={part}" for name, part in fields.items())
        return f"{_STRUCT_START}{listed}}}".encode()
    if not example.startswith(("{", '"', "[")):
        return write_key(parts)
    document = msgspec.json.decode(example)
    if has_embedded_schema(document):
        return _encode(document | {"payload": shaped_like(document["payload"], parts, names)})
    compact = _encode(shaped_like(document, parts, names))
    has_spaces = example.encode() != _encode(document)
    return msgspec.json.format(compact, indent=0) if has_spaces else compact


def has_embedded_schema(document: Any) -> bool:
    """Whether a decoded key or value is Connect's pair of a schema and a payload."""
    is_pair = isinstance(document, dict) and document.keys() == {"schema", "payload"}
    return is_pair and (document["schema"] is None or isinstance(document["schema"], dict))


def _as_unicode(spelling: bytes | None) -> str:
    if spelling is None:
        raise InvalidMessage("the record has no key")
    if spelling.startswith(b"\0"):
        raise InvalidMessage(
            f"the key {brief(spelling)} is binary; give --schema-registry if it has a schema, or send it as text"
        )
    try:
        return spelling.decode()
    except UnicodeError:
        raise InvalidMessage(f"the key {brief(spelling)} is not UTF-8") from None


def _parsed(text: str) -> Any:
    """The value that a key's text spells. Text that only starts like JSON or like a struct is itself."""
    if text.startswith(_STRUCT_START) and text.endswith("}"):
        before, *pieces = _STRUCT_FIELD.split(text[len(_STRUCT_START) : -1])
        return text if before or not pieces else dict(zip(pieces[::2], pieces[1::2], strict=True))
    try:
        document = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text
    if has_embedded_schema(document):
        return with_logical_types(document["payload"], document["schema"] or {})
    return document


def _ordered_parts(key: Any, names: Sequence[str]) -> list[str]:
    if isinstance(key, dict):
        parts = [key[name] for name in _field_order(key, names)]
    else:
        parts = key if isinstance(key, list) else [key]
    if not all(isinstance(part, str | int) for part in parts):
        raise InvalidMessage(f"each part of a key is a string or an integer, and {brief(key)} has another")
    return [as_text(part) or "" for part in parts]


def _field_order(key: dict[str, Any], names: Sequence[str]) -> Sequence[str]:
    return names if sorted(names) == sorted(key) else list(key)


def _typed_like(example: Any, part: str) -> Any:
    is_integer = type(example) is int and re.fullmatch(r"0|-?[1-9][0-9]{0,18}", part)
    return int(part) if is_integer else part
