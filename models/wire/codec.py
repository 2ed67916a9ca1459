"""Bytes to records and back. A value that starts with `{` is JSON; any other is MessagePack."""

import io
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar

import msgpack
import msgspec
from msgspec import inspect

from rankstream.features.columns.types import nested_types
from rankstream.features.errors import brief
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.models.errors import Contradiction, InvalidMessage
from rankstream.models.wire.limits import (
    MAX_ACTIONS,
    MAX_ID_LENGTH,
    MAX_LENGTH,
    MAX_MESSAGE_BYTES,
    MAX_PAIRS,
    MAX_SLOTS,
    check_lengths,
)
from rankstream.models.wire.messages import Action, Example, Id, NoShared, Request, Slot

T = TypeVar("T")

_JSON_STARTS = (b"{", b" ", b"\t", b"\r", b"\n")
_NOT_STRICT = re.compile(rb"NaN|Infinity|\\u[dD]")
_LEADING_ID = re.compile(rb'\s*\{\s*"id"\s*:\s*("(?:[^"\\]|\\.){0,6000}"|-?\d{1,20})\s*[,}]')
_MENDABLE = re.compile(r"got `null`|`int[^`]*`, got `float`")
_NEARLY_JSON = (b"[", b"\xef\xbb\xbf")


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise InvalidMessage(f"a message cannot hold {brief(value)}")
    return value.tolist()


_encode_json = msgspec.json.Encoder(enc_hook=_from_numpy).encode
_encode_msgpack = msgspec.msgpack.Encoder(enc_hook=_from_numpy).encode
_skim_msgpack = msgspec.msgpack.Decoder(msgspec.Raw).decode


def is_json(value: bytes | None) -> bool:
    return value is not None and value.startswith(_JSON_STARTS)


def encode(record: Any, as_json: bool = False) -> bytes:
    return _encode_json(record) if as_json else _encode_msgpack(record)


class Decoder(Generic[T]):
    """Reads either format into one type. `null` for a field with a default means that default, and 3.0 is 3."""

    def __init__(self, record_type: type[T]) -> None:
        self._type = record_type
        self._info = inspect.type_info(record_type)
        self._loose = _loose(self._info)
        self._json = msgspec.json.Decoder(record_type).decode
        self._msgpack = msgspec.msgpack.Decoder(record_type).decode
        # msgspec refuses most such nulls, which sends only those messages the slow way. But it
        # accepts one for `size: int | None = 5`, so a type with such a field always goes that way.
        self._direct = not any(
            _hides_default(field) for _, info in nested_types(record_type) for field in getattr(info, "fields", ())
        )

    def decode(self, value: bytes | None) -> T:
        if not value:
            raise InvalidMessage("the message is empty")
        if len(value) > MAX_MESSAGE_BYTES:
            raise InvalidMessage(f"the message has {len(value)} bytes; the limit is {MAX_MESSAGE_BYTES}")
        if value.startswith(_NEARLY_JSON):
            raise InvalidMessage("a JSON message is one object and starts with `{`: no array, no byte order mark")
        as_json = is_json(value)
        try:
            if not as_json:
                # This allocates nothing, so a header that promises more than the message holds gets no memory.
                _skim_msgpack(value)
            try:
                return self._parse(value, as_json)
            except msgspec.DecodeError as error:
                if isinstance(error, msgspec.ValidationError) or not (packed := _repacked(value)):
                    raise
                return self._parse(packed, False)
        except RecursionError:
            raise InvalidMessage("the message is nested too deeply") from None
        except InvalidMessage:
            raise
        except Exception as error:  # Beside msgspec's own: bad UTF-8, and a user's __post_init__.
            raise InvalidMessage(str(error) or type(error).__name__) from error

    def _parse(self, value: bytes, as_json: bool) -> T:
        if self._direct:
            try:
                return self._json(value) if as_json else self._msgpack(value)
            except msgspec.ValidationError as error:
                if not _MENDABLE.search(str(error)):
                    raise
        declared = (msgspec.json if as_json else msgspec.msgpack).decode(value, type=self._loose)
        return self.convert(msgspec.to_builtins(declared, builtin_types=[bytes, datetime]))

    def convert(self, record: Any) -> T:
        """From dicts and lists."""
        try:
            return msgspec.convert(_mended(record, self._info), self._type)
        except msgspec.ValidationError as error:
            if "got `numpy." in str(error):
                return self.decode(encode(record))
            raise InvalidMessage(str(error)) from None


def _repacked(value: bytes) -> bytes | None:
    """Common encoders write what strict JSON lacks and MessagePack can carry: NaN, Infinity, half an emoji."""
    if is_json(value) and _NOT_STRICT.search(value):
        with suppress(ValueError, OverflowError, RecursionError):
            return bytes(msgpack.packb(json.loads(value), unicode_errors="surrogatepass"))
    return None


def _loose(info: inspect.Type, depth: int = 0) -> Any:
    """A type with the same fields, any of which may be null or absent. It skips unknown ones as they come."""
    if isinstance(info, inspect.Metadata):
        return _loose(info.type, depth)
    if isinstance(info, inspect.UnionType) and len(info.types) == 2 and info.includes_none:
        return _loose(next(one for one in info.types if not isinstance(one, inspect.NoneType)), depth)
    if isinstance(info, inspect.CollectionType):
        return Any if (item := _loose(info.item_type, depth)) is Any else list[item] | None  # type: ignore[valid-type]
    special = any(getattr(info, option, None) for option in ("array_like", "tag", "forbid_unknown_fields"))
    if isinstance(info, inspect.StructType | inspect.DataclassType) and not special and depth < 4:
        fields = [
            (field.name, _loose(field.type, depth + 1), msgspec.field(default=msgspec.UNSET, name=field.encode_name))
            for field in info.fields
        ]
        return msgspec.defstruct(info.cls.__name__, fields) | None
    return Any


def _hides_default(field: inspect.Field) -> bool:
    nullable = isinstance(field.type, inspect.UnionType) and field.type.includes_none
    return nullable and not field.required and field.default is not None


def _mended(value: Any, info: inspect.Type) -> Any:
    if isinstance(info, inspect.Metadata):
        return _mended(value, info.type)
    if isinstance(info, inspect.UnionType):
        takes_floats = any(isinstance(option, inspect.FloatType) for option in info.types)
        for option in () if takes_floats and type(value) is float else info.types:
            value = _mended(value, option)
    elif type(value) is float and isinstance(info, inspect.IntType):
        # Beyond this size, the float may not be the number that was meant.
        return int(value) if value.is_integer() and abs(value) <= 2**53 else value
    elif isinstance(value, list | tuple) and isinstance(info, inspect.CollectionType):
        if not isinstance(info.item_type, inspect.StrType | inspect.FloatType | inspect.AnyType):
            return [_mended(item, info.item_type) for item in value]
    elif isinstance(value, dict) and isinstance(info, inspect.StructType | inspect.DataclassType):
        value = dict(value)
        for field in info.fields:
            if value.get(field.encode_name) is not None:
                value[field.encode_name] = _mended(value[field.encode_name], field.type)
            elif not field.required:
                value.pop(field.encode_name, None)
    return value


decode_map = Decoder[dict[str, Any]](dict[str, Any]).decode
"""For a message whose fields are not known."""


def to_milliseconds(time: float | datetime | None, field: str = "timestamp") -> int | None:
    if time is None:
        return None
    if isinstance(time, datetime):
        if not 1974 <= time.year < 5000:
            raise Contradiction(f"`{field}` is {time.isoformat()}, which is out of range")
        return round(time.timestamp() * 1000)
    if 1e8 <= time < 1e11:
        raise InvalidMessage(f"`{field}` is {time}, which looks like seconds; send Unix milliseconds")
    if not 0 <= time < 1e14:
        raise InvalidMessage(f"`{field}` is {time}, which is out of range; send Unix milliseconds")
    return int(time)


def is_id(value: Any) -> bool:
    if type(value) is int:
        return -(2**63) <= value < 2**64
    return type(value) is str and len(value) <= MAX_ID_LENGTH


R = TypeVar("R", bound=Request[Any, Any, Any])


class RequestDecoder(Generic[R]):
    """Reads and checks requests, or examples, with one algorithm's types."""

    def __init__(
        self, record: type[R], shared: type | None = None, action: type = Action, slot: type | None = None
    ) -> None:
        self._shared = shared or NoShared
        self._decoder: Decoder[R] = Decoder(record[self._shared, action, slot or Slot])  # type: ignore[index]

    @staticmethod
    def for_requests(graph: FeatureGraph) -> "RequestDecoder[Request[Any, Any, Any]]":
        return RequestDecoder(Request, graph.shared_type, graph.action_type, graph.slot_type)

    @staticmethod
    def for_examples(graph: FeatureGraph) -> "RequestDecoder[Example[Any, Any, Any]]":
        return RequestDecoder(Example, graph.shared_type, graph.action_type, graph.slot_type)

    def decode(self, value: bytes | None) -> R:
        request = self._checked(self._decoder.decode(value))
        if value and len(value) > MAX_LENGTH:
            check_lengths(msgspec.to_builtins(request, builtin_types=[bytes]))
        return request

    def convert(self, record: Any) -> R:
        return self._checked(self._decoder.convert(record))

    def _checked(self, request: R) -> R:
        if not is_id(request.id):
            raise InvalidMessage(f"`id` must fit 64 bits, or {MAX_ID_LENGTH} characters")
        if len(request.actions) > MAX_ACTIONS:
            raise InvalidMessage(f"`actions` has {len(request.actions)} entries; the limit is {MAX_ACTIONS}")
        if len({action.id for action in request.actions}) < len(request.actions):
            seen = set()
            for position, action in enumerate(request.actions):
                if action.id in seen:
                    raise Contradiction(f"id {brief(action.id)} is used twice - at `$.actions[{position}]`")
                seen.add(action.id)
        if request.slots:
            _check_slots(request.slots, len(request.actions))
        if request.shared is None:
            try:
                request.shared = msgspec.convert({}, self._shared)
            except msgspec.ValidationError as error:
                raise InvalidMessage(f"{error} - at `$.shared`") from None
        request.timestamp = to_milliseconds(request.timestamp)
        return request


def _check_slots(slots: Sequence[Slot], actions: int) -> None:
    if len(slots) > MAX_SLOTS or len(slots) * actions > MAX_PAIRS:
        raise InvalidMessage(
            f"{len(slots)} `slots` for {actions} actions; the limits are {MAX_SLOTS} slots, and {MAX_PAIRS} pairs"
        )
    if len({str(position if slot.id is None else slot.id) for position, slot in enumerate(slots)}) < len(slots):
        raise Contradiction("two `slots` have the same id")


class Envelope(NamedTuple):
    """What can be saved of any request, however wrong the rest is."""

    id: Id | None = None
    algorithm: Any = None


class _RawEnvelope(msgspec.Struct):
    id: msgspec.Raw = msgspec.Raw()
    algorithm: msgspec.Raw = msgspec.Raw()


def read_envelope(value: bytes | None) -> Envelope:
    """It skips all else, so it is quick for a message of any size."""
    decode: Callable[..., Any] = msgspec.json.decode if is_json(value) else msgspec.msgpack.decode

    def scalar(raw: msgspec.Raw) -> Any:
        try:
            return decode(raw, type=int | str | None)
        except (msgspec.DecodeError, UnicodeError):
            return None

    try:
        found = decode(value or b"", type=_RawEnvelope)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        value = value or b""
        if len(value) <= MAX_MESSAGE_BYTES and (packed := _repacked(value)):
            return read_envelope(packed)
        found = _RawEnvelope(msgspec.Raw(_id_before_the_damage(value)))
    request_id = scalar(found.id)
    return Envelope(request_id if is_id(request_id) else None, scalar(found.algorithm))


def _id_before_the_damage(value: bytes) -> bytes:
    """Still encoded, or empty."""
    if is_json(value):
        return leading[1] if (leading := _LEADING_ID.match(value)) else b""
    reader = msgpack.Unpacker(io.BytesIO(value))

    def next_item() -> bytes:
        start = reader.tell()
        reader.skip()
        return value[start : reader.tell()]

    with suppress(ValueError, msgpack.UnpackException):
        for _ in range(min(reader.read_map_header(), 100)):
            key, item = next_item(), next_item()
            if key == b"\xa2id":
                return item
    return b""
