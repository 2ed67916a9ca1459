"""What users did with a ranking. Counters and the collected log both read it through here, so they agree."""

import hashlib
from typing import Annotated

import msgspec

from rankstream.features.columns.values import as_text
from rankstream.models.clock import unix_ms
from rankstream.models.errors import Contradiction, InvalidMessage
from rankstream.models.wire.decoder import Decoder
from rankstream.models.wire.limits import MAX_ID_LENGTH
from rankstream.models.wire.messages import Id, Timestamp, is_id, to_milliseconds

IDENTITY_BYTES = 12
_MOST_KEYS, _LARGEST_VALUE = 32, 1e12
CLOCK_SKEW_MS = 3_600_000

Text = Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)]


class Feedback(msgspec.Struct, frozen=True, omit_defaults=True):
    """One event on one action of a request, such as a click."""

    request: Id
    action: Id
    event: Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH, pattern=r"[^\s\x1c-\x1f\x85]")]
    id: Id | None = None
    """The event's own id. Without one, an event happens at most once to an action of a request."""
    attempt: Text | None = None
    value: Annotated[float, msgspec.Meta(ge=-_LARGEST_VALUE, le=_LARGEST_VALUE)] = 1.0
    keys: Annotated[dict[Text, Text | int | bool | None], msgspec.Meta(max_length=_MOST_KEYS)] = {}
    timestamp: Timestamp = None

    @property
    def identity(self) -> bytes:
        """A hash that is the same for each delivery of one event."""
        parts = (self.request, self.action, self.event.casefold(), self.id)
        return hashlib.blake2b(msgspec.msgpack.encode(list(map(as_text, parts))), digest_size=IDENTITY_BYTES).digest()


class Served(msgspec.Struct, frozen=True, array_like=True):
    """What counters need of one response: its actions, and the keys that feedback on them would have."""

    request: Id
    timestamp: int
    actions: list[str]
    keys: dict[str, str | list[str | None] | None]
    """The value of each key, or its value for each action."""


_decoder = Decoder(Feedback)


def read_feedback(value: bytes | None, arrival_ms: int | None) -> Feedback:
    """The event in a message, with a timestamp. It raises `InvalidMessage`."""
    feedback, now_ms = _decoder.decode(value), unix_ms()
    for name in ("request", "action", "id"):
        if (given := getattr(feedback, name)) is not None and not is_id(given):
            raise InvalidMessage(f"`{name}` must fit 64 bits, or {MAX_ID_LENGTH} characters")
    timestamp = to_milliseconds(feedback.timestamp) or arrival_ms or now_ms
    if timestamp > now_ms + CLOCK_SKEW_MS:
        raise Contradiction(f"its time, {timestamp}, is more than an hour in the future")
    return msgspec.structs.replace(feedback, event=feedback.event.strip(), timestamp=timestamp)
