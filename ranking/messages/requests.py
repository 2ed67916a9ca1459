"""A request, and the example that a log makes of it."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from rankstream.features.columns.actions import Actions
from rankstream.features.graph.counters import Reading
from rankstream.features.runtime.versions import TableReading
from rankstream.ranking.messages.errors import Contradiction, InvalidMessage
from rankstream.ranking.messages.limits import MAX_ID_LENGTH

Id = str | int

# A time may be sent in any of these forms. The decoder leaves only Unix milliseconds.
if TYPE_CHECKING:
    Timestamp = int | None
else:
    Timestamp = int | float | Annotated[datetime, Meta(tz=True)] | None


S = TypeVar("S")
A = TypeVar("A")
L = TypeVar("L")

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


class OpenRequest(Request[S, A, L], kw_only=True):
    """A request to an algorithm that can find candidates, which may leave out its actions."""

    actions: tuple[A, ...] | None = None  # type: ignore[assignment]


AnyRequest = Request[Any, Any, Any]
"""A request as it is decoded, with a record for each action."""

if TYPE_CHECKING:

    class RankedRequest(AnyRequest):
        """A request as the pipeline takes it, with its actions as columns."""

        actions: Actions  # type: ignore[assignment]
else:
    RankedRequest = AnyRequest


def with_actions(request: Any, actions: Actions) -> RankedRequest:
    """A copy of a request that has these actions."""
    changed: RankedRequest = replace(request, actions=actions)
    return changed


def with_columns(request: Any) -> RankedRequest:
    """A copy of a decoded request or example, as the pipeline takes it."""
    return with_actions(request, Actions.of(request.actions))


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
    actions_found: bool = False
    """Whether its request left out the actions, which are the candidates that the sources found."""
    tied: bool = False
    """Whether its history has an item of its own time, as within one order. A backtest does not test such a one."""
    lost_rows: tuple[str, ...] = ()
    """The live tables of which it read a row that Kafka compacted away before it was collected."""


class OpenExample(Example[S, A, L], kw_only=True):
    """An example that may have no actions, as in a log of clicks. Its outcomes can then be on any action."""

    actions: tuple[A, ...] | None = None  # type: ignore[assignment]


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
