"""The interface of a wire format."""

from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from rankstream.features.errors import brief
from rankstream.ranking.formats.writers import PLAIN_WRITER, ColumnWriter
from rankstream.ranking.messages.errors import InvalidMessage


class Document(msgspec.Struct, gc=False):
    """A message, or a part of one, that has not been given a type yet. By default it holds dicts and lists."""

    content: Any
    convert: Callable[[Any, Any], Any] = msgspec.convert
    """A function from the content and a type to a value of that type. It raises msgspec's errors."""
    part_type: Any = Any
    """The type that reads a part of the content without decoding it, so that it can be another document's content."""
    size: int = 0
    """The number of bytes in the message that it was loaded from."""
    packed: bytes = b""
    """The message, if it is MessagePack."""

    def read(self, record_type: Any) -> Any:
        """The content as a value of this type."""
        return self.convert(self.content, record_type)


class Codec(Protocol):
    """A wire format. Each is listed in `registry.py`, and a request is answered in the format that it came in."""

    content_type: str
    """The format's media type in HTTP."""
    writer: ColumnWriter = PLAIN_WRITER
    """The writer of the columns in its responses and audits."""

    def recognises(self, value: bytes) -> bool:
        """Whether a message is in this format, judging by its first bytes."""

    def load(self, value: bytes) -> Document:
        """A message as a document. Any exception, here or from reading it, makes the message invalid."""

    def encode(self, record: Any) -> bytes:
        """A struct, dict or list as a message. NumPy's numbers and arrays count as Python's."""


def from_numpy(value: Any) -> Any:
    """A NumPy number or array as a Python one, for an encoder's `enc_hook`."""
    if not hasattr(value, "tolist"):
        raise InvalidMessage(f"a message cannot hold {brief(value)}")
    return value.tolist()
