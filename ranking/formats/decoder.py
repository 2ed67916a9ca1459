"""The decoding of messages, in any format, into typed records."""

from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, Generic, NamedTuple, NewType, TypeVar

import msgspec
from msgspec import inspect

from rankstream.features.columns.types import nested_types
from rankstream.ranking.formats.codec import Document
from rankstream.ranking.formats.mirrors import mirror
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.formats.registry import codec_of
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.limits import MAX_MESSAGE_BYTES
from rankstream.ranking.messages.requests import Id, is_id

T = TypeVar("T")


def load(value: bytes | None) -> Document:
    """A message as a document. It raises `InvalidMessage` if the message is empty or too large."""
    if not value:
        raise InvalidMessage("the message is empty")
    if len(value) > MAX_MESSAGE_BYTES:
        raise InvalidMessage(f"the message has {len(value)} bytes; the limit is {MAX_MESSAGE_BYTES}")
    try:
        document = codec_of(value).load(value)
    except Exception as error:
        raise _invalid(error) from error
    document.size = len(value)
    return document


class Decoder(Generic[T]):
    """A reader of messages into one type. Null for a field with a default means that default, and 3.0 is 3."""

    def __init__(self, record_type: type[T]) -> None:
        self._type, self._lenient_type = record_type, mirror(record_type, lenient=True)
        # A codec finds its decoder by the type's hash, which a generic type computes anew each time, in Python.
        self._hashable_type = NewType("Record", record_type)
        # msgspec would take null for `size: int | None = 5` as None, so such a type is always read through its mirror.
        fields = (field for _, info in nested_types(record_type) for field in getattr(info, "fields", ()))
        self._is_strict_first = not any(map(_hides_default, fields))

    def decode(self, value: bytes | None) -> T:
        """The record in a message. It raises `InvalidMessage`, which names the field."""
        return self.read(load(value))

    def convert(self, record: Any) -> T:
        """The record in dicts and lists, which may hold NumPy's values."""
        try:
            return self.read(Document(record))
        except InvalidMessage as error:
            try:
                packed = MSGPACK.encode(record)
            except (InvalidMessage, ValueError, OverflowError, RecursionError):
                raise error from None
        return self.read(MSGPACK.load(packed))

    def read(self, document: Document) -> T:
        """The record in a document."""
        try:
            if self._is_strict_first:
                try:
                    return document.read(self._hashable_type)  # type: ignore[no-any-return]
                except msgspec.ValidationError:
                    pass
            # The mirror has checked the types, so all that the lax conversion does is to turn 3.0 into 3.
            plain = msgspec.to_builtins(document.read(self._lenient_type), builtin_types=(bytes, datetime))
            return msgspec.convert(plain, self._type, strict=False)
        except Exception as error:  # Beside msgspec's own: bad UTF-8, and a user's __post_init__.
            raise _invalid(error) from error


def _hides_default(field: inspect.Field) -> bool:
    nullable = isinstance(field.type, inspect.UnionType) and field.type.includes_none
    return nullable and not field.required and field.default is not None


def _invalid(error: Exception) -> InvalidMessage:
    is_deep = isinstance(error, RecursionError)
    return InvalidMessage("the message is nested too deeply" if is_deep else str(error) or type(error).__name__)


decode_map = Decoder[dict[str, Any]](dict[str, Any]).decode
"""A function that decodes a message whose fields are not known."""


class Envelope(NamedTuple):
    """What can be read of any well-formed request, however wrong its other fields are."""

    id: Id | None = None
    algorithm: Any = None


_OPTIONAL_ID = Id | None


@cache
def _envelope_type(part_type: Any) -> Any:
    """A plain struct, since a generic one takes longer to look up than a message does to read."""
    return msgspec.defstruct("Envelope", [("id", part_type, None), ("algorithm", part_type, None)], gc=False)


def read_envelope(value: bytes | None) -> Envelope:
    """A message's id and algorithm. It skips all else, so it is quick for a message of any size."""
    request_id = algorithm = None
    with suppress(Exception):
        document = codec_of(value).load(value or b"")
        parts = document.read(_envelope_type(document.part_type))
        with suppress(Exception):
            request_id = document.convert(parts.id, Id)
        algorithm = document.convert(parts.algorithm, _OPTIONAL_ID)
    return Envelope(request_id if is_id(request_id) else None, algorithm)
