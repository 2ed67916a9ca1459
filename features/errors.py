"""Errors whose message is complete: the command line prints them without a traceback."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import TypeVar

_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 60


class RankstreamError(Exception):
    """A mistake or an outage that the user can act on."""


class BadArgument(RankstreamError):
    """An argument of a function, or the option of the same name, that cannot be used."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}"


class GraphError(RankstreamError):
    """The feature graph is declared wrongly."""


class FeatureError(RankstreamError):
    """A feature could not be computed."""


class Unavailable(RankstreamError):
    """A server cannot be reached, or has lost something. Trying again may help."""


class Denied(Unavailable):
    """A server refuses our credentials, or this use of it, until someone changes its rules."""


class Late(Unavailable):
    """A request's time ran out while it waited for a server."""


class Stale(Unavailable):
    """A live table or a counter is not known to be current, although its server answers."""


class Locked(Unavailable):
    """Another process holds a lock."""


class BadValue(Exception):
    """A value of the wrong type. The evaluator adds the feature and the request."""

    def __init__(self, value: object, expected: str) -> None:
        super().__init__(f"got {brief(value)}, expected {expected}")


def brief(value: object) -> str:
    """A `repr` that is short enough for a message."""
    return _REPR.repr(value)


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid ones, or else the first few."""
    names = list(known)
    close = get_close_matches(name, names) or get_close_matches(name, names, cutoff=0.55)
    if close:
        return f"did you mean {' or '.join(map(repr, close))}?"
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    return f"known: {listed or 'none'}"


T = TypeVar("T")
R = TypeVar("R")


def isolating(work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T]) -> list[R | Exception]:
    """The results of `work(items)`, with an exception in place of each item that makes it fail."""
    try:
        return list(work(items)) if items else []
    except Exception as error:
        if len(items) == 1:
            return [error]
    middle = len(items) // 2
    return isolating(work, items[:middle]) + isolating(work, items[middle:])
