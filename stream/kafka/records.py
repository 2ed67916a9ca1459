"""A record that has been read from Kafka."""

from operator import methodcaller
from typing import Any, Protocol

Headers = list[tuple[str, bytes]]


class Message(Protocol):
    """A record as confluent-kafka gives it."""

    def topic(self) -> str:
        """The record's topic."""

    def partition(self) -> int:
        """The record's partition."""

    def offset(self) -> int:
        """The record's offset."""

    def key(self) -> bytes | None:
        """The record's key."""

    def value(self) -> bytes | None:
        """The record's value."""

    def headers(self) -> Headers | None:
        """The record's headers. Read them through `headers_of`."""

    def set_headers(self, headers: Headers) -> None:
        """Replace the headers."""

    def timestamp(self) -> tuple[int, int]:
        """The kind of the record's time, and that time in Unix milliseconds."""

    def error(self) -> Any:
        """The `KafkaError` that this message reports in place of a record, if it is one."""


def headers_of(message: Message) -> Headers:
    """A record's headers. There are none if a name is not UTF-8, which confluent-kafka cannot read."""
    try:
        # It returns a list and sets an error at once. A plain call, once Python has specialised it, misses that.
        return methodcaller("headers")(message) or []
    except (SystemError, UnicodeError):
        message.set_headers([])  # It has kept a half-made list, and reading that would crash the interpreter.
        return []


def arrival_ms(message: Message) -> int | None:
    """A record's time, or `None` if its producer gave it none."""
    return max(message.timestamp()[1], 0) or None
