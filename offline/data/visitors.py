"""Who made a logged request."""

import hashlib
from array import array
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rankstream.features.columns.types import Array, Index
from rankstream.offline.data.log import Log
from rankstream.offline.data.logged import Logged
from rankstream.ranking.formats.decoder import Decoder

_USUAL_FIELDS = tuple(
    name + suffix for name in ("user", "visitor", "customer", "session") for suffix in ("", "_id", "Id", "id", ".id")
)


class _Visit(msgspec.Struct):
    shared: dict[str, Any] | None = None


_visits = Decoder(_Visit)


def shared_text(shared: Mapping[str, Any], field: str) -> str | None:
    """A shared field's value as text. `field` may be a path, such as `user.country`. Only a single value counts."""
    value: Any = shared.get(field)
    if value is None and "." in field:
        value = shared
        for name in field.split("."):
            value = value.get(name) if isinstance(value, dict) else None
    return None if value is None or isinstance(value, dict | list) else str(value)


def unit_of(logged: Logged, field: str | None) -> tuple[str | None, int]:
    """The field that names the user, and a hash of them. A request that names nobody is a unit by itself."""
    shared = logged.example.shared or {}
    shared = shared if isinstance(shared, dict) else msgspec.to_builtins(shared)
    return _unit(shared, field, f"{logged.clock}/{logged.example.id}")


def _unit(shared: Mapping[str, Any], field: str | None, request: str) -> tuple[str | None, int]:
    found = ((name, shared_text(shared, name)) for name in ([field] if field else _USUAL_FIELDS))
    name, value = next((pair for pair in found if pair[1]), (None, request))
    digest = hashlib.blake2b(f"{name}={value}".encode(errors="surrogatepass"), digest_size=8).digest()
    return name, int.from_bytes(digest, signed=True)


class Folds(NamedTuple):
    """The fold of each example of a log that has no times, by its clock, and whether the example names its user."""

    numbers: Index
    has_user: Array


@lru_cache(1)
def user_folds(log: Log, count: int, field: str | None) -> Folds:
    """The folds in which all of a user's examples are together. By default the user's `field` has a usual name."""
    numbers, has_user = array("q"), array("b")
    for entry in log.entries(failures=True):
        record = entry.record
        shared = (_visits.decode(record) if isinstance(record, bytes) else _visits.convert(record)).shared
        name, unit = _unit(shared or {}, field, f"{entry.clock}/{entry.id}")
        places = entry.clock + 1 - len(numbers)  # Other algorithms' examples take clocks too.
        numbers.extend([unit % count] * places)
        has_user.extend([name is not None] * places)
    return Folds(np.asarray(numbers), np.asarray(has_user, bool))
