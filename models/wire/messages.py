"""The records on the wire and in logs."""

import os
import random
import zlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, NamedTuple, TypeVar

from msgspec import Meta, Struct

from rankstream.features.graph.counters import Reading
from rankstream.features.runtime.live_tables import TableReading
from rankstream.models.errors import Contradiction, InvalidMessage
from rankstream.models.wire.limits import MAX_ID_LENGTH

Id = str | int

# A time may be sent in any of these forms. The decoder leaves only Unix milliseconds.
if TYPE_CHECKING:
    Timestamp = int | None
else:
    Timestamp = int | float | Annotated[datetime, Meta(tz=True)] | None

PackageId = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]

S = TypeVar("S")
A = TypeVar("A")
L = TypeVar("L")

BUCKETS, CONTROL = 10_000, "control"
TABLES = "tables."
"""The start of the role of a live table's topic."""
LOAD_TEST_PREFIX = "load-test-"
"""The start of the ids of a load test's requests, which are not collected."""


class Action(Struct, frozen=True, gc=False):
    """One candidate. Derive from it to add the fields that your features read.

    >>> class Sku(Action, frozen=True):
    ...     relevance: float | None = None
    >>> Sku("a")
    Sku(id='a', relevance=None)
    """

    id: Id


class Slot(Struct, frozen=True):
    """One place where an action can be shown. Derive from it to add the fields that your features and rules read.

    >>> class Tile(Slot, frozen=True):
    ...     wide: bool = False
    >>> Tile("hero", wide=True)
    Tile(id='hero', allowed=None, wide=True)
    """

    id: Id | None = None
    """The slot's name. By default it is its place in the list, from 0."""
    allowed: tuple[Id, ...] | None = None
    """The only actions that may fill it."""


class NoShared(Struct, frozen=True):
    """The shared context of an algorithm that has none."""


class Request(Struct, Generic[S, A, L], kw_only=True):
    """A shared context and the actions to rank for it."""

    id: Id
    actions: tuple[A, ...]
    shared: S | None = None
    algorithm: str | None = None
    timestamp: Timestamp = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    slots: tuple[L, ...] | None = None
    timeout_ms: Annotated[float, Meta(gt=0)] | None = None


AnyRequest = Request[Any, Any, Any]
RawRequest = Mapping[str, Any] | bytes


class Outcome(Struct, frozen=True):
    """Something that happened to an action: a click, an order.

    >>> Outcome("a", "order", 59.9).value
    59.9
    """

    action: Id
    event: str
    value: float = 1.0
    timestamp: Timestamp = None
    keys: dict[str, str | int | bool | None] | None = None
    """The keys of the feedback that it was collected from."""


class Split(Struct, frozen=True):
    """How an experiment divided its units when a request was answered."""

    name: str
    by: str
    percents: dict[str, float]


class Shown(Struct, frozen=True, gc=False):
    """An entry of a logged ranking."""

    id: Id
    position: Annotated[int, Meta(ge=1)] | None = None
    """The position that it was shown in. By default it is its place in the ranking."""
    propensity: Annotated[float, Meta(gt=0, le=1)] | None = None
    """The chance of this action at this position, whatever was above it."""
    probability: Annotated[float, Meta(gt=0, le=1)] | None = None
    slot: Id | None = None
    seen: bool = True
    """Whether it was seen. It is false where the request had impressions, and this entry had none."""


class Example(Request[S, A, L], kw_only=True):
    """A logged request. Where it has the `ranking` that was shown, only those actions are labelled."""

    outcomes: tuple[Outcome, ...] = ()
    ranking: tuple[Shown, ...] | None = None
    counters: dict[str, Reading] | None = None
    tables: dict[str, TableReading] | None = None
    attempt: str | None = None
    """The response's attempt, in a collected log. The fields that follow are the response's too."""
    status: str | None = None
    parameters: str | None = None
    variant: str | None = None
    experiment: Split | None = None
    keys: dict[str, Any] | None = None
    """The keys that the response recorded for counters, each for the request or for each entry of its ranking."""
    lost_rows: tuple[str, ...] = ()
    """The live tables of which it read a row that Kafka compacted away before it was collected."""


class Ranked(Struct, frozen=True, gc=False, omit_defaults=True):
    """One entry of a response's ranking."""

    id: Id
    score: float | None
    probability: float | None = None
    slot: Id | None = None


class Problem(Struct, frozen=True):
    """The reason that a request was refused or degraded: a code for programs, and a message for people."""

    code: str
    message: str


class Response(Struct, frozen=True, omit_defaults=True):
    """The answer to a request, which holds its ranking, best first.

    >>> response = Ranker("algorithm.py", "shop.zip").rank({"id": 7, "actions": [{"id": "a"}]})
    >>> response.id, response.status, response.ranking[0].id
    (7, 'ok', 'a')
    """

    id: Id
    attempt: str
    status: Literal["ok", "degraded", "error"]
    algorithm: str | None
    version: str | None
    parameters: str | None
    ranking: list[Ranked]
    error: Problem | None = None
    variant: str | None = None
    experiment: Split | None = None
    cut: int = 0
    """How many entries were left off the ranking's end, so that Kafka would take the response."""


class Audit(Struct, frozen=True, omit_defaults=True):
    """The feature values and the scores that one answer was made from.

    >>> Ranker("algorithm.py", "shop.zip").audit({"id": 7, "actions": [{"id": "a", "relevance": 0.5}]}).features
    {'relevance': [0.5]}
    """

    id: Id
    attempt: str
    timestamp: int | None
    algorithm: str
    version: str
    parameters: str | None
    actions: list[Id]
    shared: dict[str, Any]
    features: dict[str, Any]
    scores: list[float | None]
    counters: dict[str, Reading] | None = None
    variant: str | None = None
    shadow: bool = False
    tables: Mapping[str, TableReading] | None = None
    part: int | None = None
    parts: int | None = None


class Variant(Struct, frozen=True):
    """One arm of an experiment: a package, and the units that get it."""

    name: str
    algorithm: str
    version: str
    parameters: PackageId
    buckets: tuple[tuple[int, int], ...] = ()
    """Ranges of the `BUCKETS` that units are hashed into, in the order in which it got them."""
    shadow: bool = False

    @property
    def percent(self) -> float:
        """Its share of the units."""
        return sum(high - low for low, high in self.buckets) * 100 / BUCKETS


class Experiment(Struct, frozen=True):
    """The variants that run beside an algorithm's published package."""

    name: str
    by: str
    """The shared field that names the unit of assignment."""
    variants: tuple[Variant, ...]


FieldPath = Annotated[str, Meta(pattern=r'^[^."\\\x00-\x1f]{1,100}(\.[^."\\\x00-\x1f]{1,100}){0,3}\Z')]


class DesiredState(Struct, frozen=True):
    """All that one algorithm version should serve. `parameters` is `None` when that is nothing."""

    algorithm: str
    version: str
    parameters: PackageId | None
    previous: tuple[PackageId, ...] = ()
    variants: Annotated[tuple[Variant, ...], Meta(max_length=20)] = ()
    experiment: str = ""
    by: FieldPath = "user"

    @property
    def running(self) -> Experiment | None:
        """The experiment that should be running, if there is one."""
        return Experiment(self.experiment, self.by, self.variants) if self.variants and self.parameters else None

    @property
    def wanted(self) -> set[str]:
        """The packages that should serve: the published one and the variants'."""
        return {self.parameters, *(variant.parameters for variant in self.variants)} if self.parameters else set()

    @property
    def packages(self) -> tuple[str, ...]:
        """The published package and the earlier ones, in the order in which a starting worker tries them."""
        return (self.parameters, *self.previous) if self.parameters else ()


Record = tuple[bytes | None, int | None]
"""A message's value, and the time of its arrival in Unix milliseconds."""


class Answer(Struct, frozen=True, array_like=True, gc=False):
    """All that a worker sends for one record, encoded."""

    status: str
    response: bytes | None
    """The response, or `None` where the request has no readable id."""
    audits: Sequence[bytes]
    problem: Problem | None
    algorithm: str | None = None
    contradicts: bool = False
    """Whether an invalid request had the right form, and only its parts disagreed."""
    unknown_fields: Sequence[str] = ()
    served: tuple[bytes, bytes] | None = None
    """The key and the value of the record that tells the counters of this response, where they need one."""


class Fingerprint(NamedTuple):
    """What tells one record from another that later has its offset, as when a broker has lost its last records."""

    offset: int
    time_ms: int
    key_checksum: int
    value_checksum: int


class Position(NamedTuple):
    """How far the learning loop has read a partition."""

    next_offset: int
    last_record: Fingerprint | None = None


class Arrival(NamedTuple):
    """A message of the learning loop, as it was read."""

    kind: str
    """The role of its topic: `requests`, `responses`, `audits`, `feedback`, `events` or `tables.NAME`."""
    topic: str
    partition: int
    offset: int
    time_ms: int | None
    value: bytes | None
    key: bytes | None = None

    @property
    def fingerprint(self) -> Fingerprint:
        """Its fingerprint."""
        return Fingerprint(self.offset, self.time_ms or 0, zlib.crc32(self.key or b""), zlib.crc32(self.value or b""))


class Skip(NamedTuple):
    """Some offsets of a partition that the learning loop found no record at."""

    kind: str
    topic: str
    partition: int
    offsets: range
    is_first_read: bool = False
    is_at_end: bool = False
    """Whether they are the partition's last, which only the end of a transaction can be."""
    is_reset: bool = False
    """Whether the partition has lost records that were read, so that it is read again from here."""


def to_milliseconds(time: float | datetime | None, field: str = "timestamp") -> int | None:
    """A time as Unix milliseconds. It raises `InvalidMessage` for one that is out of range or in seconds."""
    if time is None or (type(time) is int and 10**11 <= time < 10**14):
        return time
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
    """Whether a value is a 64-bit integer, or a string that is short enough for an id."""
    if type(value) is int:
        return -(2**63) <= value < 2**64
    return type(value) is str and len(value) <= MAX_ID_LENGTH


_random = random.Random()
os.register_at_fork(after_in_child=_random.seed)


def new_attempt() -> str:
    """A random name for one answer to a request."""
    return _random.getrandbits(64).to_bytes(8).hex()
