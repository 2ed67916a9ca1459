"""The records on the wire and in logs."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, NamedTuple, TypeVar

from msgspec import Meta, Struct

Id = str | int

# A time may be sent in any of these forms. The decoder leaves only Unix milliseconds.
if TYPE_CHECKING:
    Timestamp = int | None
else:
    Timestamp = int | float | Annotated[datetime, Meta(tz=True)] | None

PackageId = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]

S = TypeVar("S")
A = TypeVar("A")


class Action(Struct, frozen=True, gc=False):
    """One candidate. Derive from it to add the fields that your features read."""

    id: Id


class NoShared(Struct, frozen=True):
    """The shared context of an algorithm that has none."""


class Request(Struct, Generic[S, A], kw_only=True):
    id: Id
    actions: tuple[A, ...]
    shared: S | None = None
    algorithm: str | None = None
    timestamp: Timestamp = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    timeout_ms: Annotated[float, Meta(gt=0)] | None = None


class Outcome(Struct, frozen=True):
    """Something that happened to an action: a click, an order."""

    action: Id
    event: str
    value: float = 1.0
    timestamp: Timestamp = None


class Shown(Struct, frozen=True, gc=False):
    """An entry of a logged ranking."""

    id: Id
    position: Annotated[int, Meta(ge=1)] | None = None
    """By default, its place in the ranking."""
    propensity: Annotated[float, Meta(gt=0, le=1)] | None = None
    """The chance of this action at this position, whatever was above it."""


class Example(Request[S, A], kw_only=True):
    """A logged request. Where it has the `ranking` that was shown, only those actions are labelled."""

    outcomes: tuple[Outcome, ...] = ()
    ranking: tuple[Shown, ...] | None = None


class Ranked(Struct, frozen=True, gc=False):
    id: Id
    score: float | None


class Problem(Struct, frozen=True):
    code: str
    message: str


class Response(Struct, frozen=True, omit_defaults=True):
    id: Id
    attempt: str
    status: Literal["ok", "degraded", "error"]
    algorithm: str | None
    version: str | None
    parameters: str | None
    ranking: list[Ranked]
    error: Problem | None = None


class Audit(Struct, frozen=True, omit_defaults=True):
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
    part: int | None = None
    parts: int | None = None


class DesiredState(Struct, frozen=True):
    """All that one algorithm version should serve. `parameters` is `None` when that is nothing."""

    algorithm: str
    version: str
    parameters: PackageId | None
    previous: tuple[PackageId, ...] = ()

    @property
    def packages(self) -> tuple[str, ...]:
        """In the order in which a starting worker tries them."""
        return (self.parameters, *self.previous) if self.parameters else ()


Record = tuple[bytes | None, int | None]
"""A message's value, and the time of its arrival in Unix milliseconds."""


class Answer(NamedTuple):
    """All that a worker sends for one record, encoded."""

    status: str
    response: bytes | None
    """`None` where the request has no readable id."""
    audits: Sequence[bytes]
    problem: Problem | None
    algorithm: str | None = None
