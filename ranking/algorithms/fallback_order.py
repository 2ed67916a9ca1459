"""The order of a degraded response."""

import math
from collections.abc import Sequence
from typing import Any

from rankstream.features.columns.types import field_types
from rankstream.features.errors import RankstreamError, suggest


class FallbackOrder:
    """An order by a number that each action brings: `"relevance"` is highest first, and `"-price"` lowest first.

    Actions without one come last, and ties keep input order. With no field, it is input order.
    """

    def __init__(self, field: str | None, action_type: type) -> None:
        self._field = field and field.removeprefix("-")
        self._sign = -1 if field == self._field else 1
        numbers = [name for name, kind in field_types(action_type).items() if kind.kind in ("float", "int")]
        if self._field is not None and self._field not in numbers:
            raise RankstreamError(
                f"the fallback {field!r} is not a numerical field of {action_type.__name__}; "
                + suggest(self._field, numbers)
            )

    def order(self, actions: Sequence[Any]) -> list[int]:
        """The actions' positions in the request, in this order."""
        positions = range(len(actions))
        return sorted(positions, key=lambda at: self._rank(actions[at])) if self._field else list(positions)

    def _rank(self, action: Any) -> float:
        value = getattr(action, self._field or "")
        return float(self._sign * value) if value is not None and abs(value) < 1e308 else math.inf
