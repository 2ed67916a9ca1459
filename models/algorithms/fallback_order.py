"""The order of a degraded response."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import inspect

from rankstream.features.columns.types import field_types
from rankstream.features.errors import RankstreamError, suggest
from rankstream.models.wire.messages import Action


class Fallback:
    """By a number that each action brings: `"relevance"` is highest first, `"-price"` lowest first.

    Actions without one come last, and ties keep input order. With no field, it is input order.
    """

    def __init__(self, field: str | None, action_type: type) -> None:
        self._field = field and field.removeprefix("-")
        self._sign = -1 if field == self._field else 1
        self.action_type: type = Action
        """Holds just what the order needs, and runs none of the user's code when it is decoded."""
        if self._field is None:
            return
        numbers = [name for name, kind in field_types(action_type).items() if kind.kind in ("float", "int")]
        if self._field not in numbers:
            raise RankstreamError(
                f"the fallback {field!r} is not a numerical field of {action_type.__name__}; "
                + suggest(self._field, numbers)
            )
        fields = inspect.type_info(action_type).fields  # type: ignore[attr-defined]
        (declared,) = (one for one in fields if one.name == self._field)
        default = declared.default if isinstance(declared.default, int | float) else None
        own = (self._field, float | None, msgspec.field(default=default, name=declared.encode_name))
        self.action_type = msgspec.defstruct("Action", [own], bases=(Action,))

    def order(self, actions: Sequence[Any]) -> list[int]:
        """The actions' positions."""
        positions = range(len(actions))
        return sorted(positions, key=lambda at: self._rank(actions[at])) if self._field else list(positions)

    def _rank(self, action: Any) -> float:
        value = getattr(action, self._field or "")
        return float(self._sign * value) if value is not None and abs(value) < 1e308 else math.inf
