"""The golden requests as a package stores them."""

import math
from itertools import repeat
from typing import Any

import msgspec

from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import GOLDENS
from rankstream.models.packages.reader import PackageReader

RELATIVE_TOLERANCE = 1e-6
ABSOLUTE_TOLERANCE = 1e-9
Inputs = dict[str, Any]
"""The parts of a request that features read: `shared`, `action` and `slot` (lists), `timestamp`, `counters`."""


class MadeUpRow(msgspec.Struct, frozen=True, array_like=True):
    """The row of a key that no table has, such as a made-up user's."""

    table: str
    key: str | tuple[str, ...]
    columns: dict[str, Any]


class RuleEffect(msgspec.Struct, frozen=True, array_like=True):
    """What one rule of the code does to a golden request, when it is applied alone."""

    title: str
    settings: dict[str, Any]
    utilities: list[float | None]
    """The score of each action after the rule, or `None` where the rule has removed it."""
    slate: list[int]
    source: str | None = None
    """A hash of the source of the function of an `Adjust`."""


class Golden(msgspec.Struct, frozen=True):
    """One request, and the results that it must give."""

    inputs: Inputs
    features: dict[str, list[Any]]
    scores: list[float]
    predictions: dict[str, list[Any]] = {}
    rows: list[MadeUpRow] | None = None
    """The rows of its made-up keys, or `None` if the request is a logged one."""
    rules: list[RuleEffect] | None = None
    """The effect of each rule in the code, or `None` in a package of release 0.1.0."""


def read_goldens(package: PackageReader) -> list[Golden]:
    """A package's golden requests. It raises `PackageError` if there are none."""
    try:
        goldens = msgspec.msgpack.decode(package.read(GOLDENS), type=list[Golden])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise PackageError(f"its golden requests cannot be read: {error}") from None
    if not goldens:
        raise PackageError("it has no golden requests")
    return goldens


def close(left: Any, right: Any, relative: float = RELATIVE_TOLERANCE, absolute: float = ABSOLUTE_TOLERANCE) -> bool:
    """Whether two values or lists agree within a tolerance. Two integers may be ids, so they must be equal."""
    if isinstance(left, int | float) and isinstance(right, int | float) and isinstance(left + right, float):
        return math.isclose(left, right, rel_tol=relative, abs_tol=absolute)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(close, left, right, repeat(relative), repeat(absolute)))
    return bool(left == right)
