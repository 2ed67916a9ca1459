"""The records from which counters count: what users did with a ranking, and what they were shown."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple

import msgspec

from rankstream.features.columns.values import as_text
from rankstream.features.counting import RequestKeys
from rankstream.ranking.messages.limits import MAX_ID_LENGTH
from rankstream.ranking.messages.requests import Id, Timestamp

IDENTITY_BYTES = 12
CLOCK_SKEW_MS = 3_600_000
JOIN_WINDOW_MS = 3_600_000
_MOST_KEYS, _LARGEST_VALUE = 32, 1e12

Text = Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)]


class Feedback(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """One event on one action, such as a click."""

    request: Id | None = None
    """The request whose ranking led to it. An event that came from elsewhere has none, and only feeds counters."""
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

    @property
    def record_key(self) -> bytes:
        """The key of its Kafka record, which keeps the events of one request in one partition."""
        return str(self.action if self.request is None else self.request).encode()

    def identified(self, *place: object) -> "Feedback":
        """The event with an identity. With no request and no id, each record is an event, named by its place."""
        if self.request is None and self.id is None:
            return msgspec.structs.replace(self, id=" ".join(map(str, place)))
        return self


class Served(msgspec.Struct, frozen=True, array_like=True):
    """What counters need of one response: its actions, and the keys that feedback on them would have."""

    request: Id
    timestamp: int
    actions: list[str]
    keys: RequestKeys
    algorithm: str = ""
    failed_keys: list[str] = []
    """The parts of keys that the algorithm declares, and that could not be computed for this request."""
    has_package: bool = True
    join_windows_ms: dict[str, int] = {}
    """The algorithm's own join windows, from which `collect` learns them."""
    key_recipes: dict[str, str] = {}
    """The recipe of each part of a key that the algorithm declares, by qualified name."""

    def to_record(self) -> bytes:
        """Its record on the events topic, which is an array of the first four fields.

        Every release reads that form, so all the workers of a rolling upgrade count it. The other fields are JSON text
        under a key that no counter can have.
        """
        details = msgspec.json.encode(msgspec.structs.astuple(self)[4:])
        keys = self.keys | {_DETAILS: details.decode()}
        return msgspec.msgpack.encode([self.request, self.timestamp, self.actions, keys])

    @staticmethod
    def from_record(value: bytes) -> "Served":
        """The response in such a record, or in its own MessagePack. It raises `msgspec.DecodeError`."""
        served = _decode_served(value)
        details = served.keys.pop(_DETAILS, None)
        if not isinstance(details, str):
            return served
        return Served(served.request, served.timestamp, served.actions, served.keys, *_read_details(details))


_DETAILS = ""
_decode_served = msgspec.msgpack.Decoder(Served).decode


@lru_cache(maxsize=256)
def _read_details(text: str) -> tuple[Any, ...]:
    """A later release may have added some, and an earlier one may lack some."""
    served = msgspec.convert(["", 0, [], {}, *msgspec.json.decode(text, type=list[Any])], Served)
    return msgspec.structs.astuple(served)[4:]


class Windows(NamedTuple):
    """How long after a response each kind of event belongs to it."""

    default_ms: int
    by_event: Mapping[str, int] = MappingProxyType({})
    """The windows of the events that have their own, by name in lower case."""

    @property
    def longest_ms(self) -> int:
        """How long a response is kept."""
        return max([self.default_ms, *self.by_event.values()])

    def of(self, event: str) -> int:
        """An event's window."""
        return self.by_event.get(event.casefold(), self.default_ms)


def join_windows(declared: Iterable[Mapping[str, int]]) -> Windows:
    """The join windows of a deployment: for each event, the longest that one of its algorithms declares."""
    longest: dict[str, int] = {}
    for windows_ms in declared:
        for event, window_ms in windows_ms.items():
            longest[event] = max(window_ms, longest.get(event, JOIN_WINDOW_MS))
    return Windows(JOIN_WINDOW_MS, longest)
