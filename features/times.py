"""Built-ins on times, which are Unix milliseconds. Pass `graph.timestamp`: features never see the clock."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from rankstream.features.datatypes import Floats
from rankstream.features.errors import GraphError
from rankstream.features.functions import PlainCall
from rankstream.features.nodes import Input, Node, apply, caller
from rankstream.features.numeric import Elementwise

_DAY_MS = 86_400_000
_UNITS_MS = {"ms": 1, "s": 1000, "m": 60_000, "min": 60_000, "h": 3_600_000, "d": _DAY_MS, "w": 7 * _DAY_MS}


def time_of_day(time_ms: Node, zone: Input = "UTC") -> Node:
    """Hours since midnight on the zone's clocks: 13.5 at half past one. The zone may be a node."""
    return apply(PlainCall(_time_of_day, "time_of_day"), time_ms, _checked(zone))


def day_of_week(time_ms: Node, zone: Input = "UTC") -> Node:
    """0 for Monday, up to 6 for Sunday."""
    return apply(PlainCall(_day_of_week, "day_of_week"), time_ms, _checked(zone))


def age_days(since_ms: Input, now_ms: Input) -> Node:
    """The days from one time to another, such as from an article's date to `graph.timestamp`."""
    return apply(Elementwise("age_days", _age_days), since_ms, now_ms)


def parse_duration(text: str) -> int:
    """`30s`, `10m`, `1.5h`, `7d` or `2w`, in milliseconds. Raises ValueError."""
    if text == "0":
        return 0
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(ms|s|m|min|h|d|w)", text)):
        raise ValueError(f"{text!r} is no duration; use one such as 30s, 10m, 6h or 7d")
    return round(float(found[1]) * _UNITS_MS[found[2]])


def _checked(zone: Input) -> Input:
    if isinstance(zone, str):
        try:
            ZoneInfo(zone)
        except (ZoneInfoNotFoundError, ValueError):
            raise GraphError(f"{caller()}: unknown time zone {zone!r}; use one like 'Europe/Berlin'") from None
    return zone


def _time_of_day(time_ms: float | None, zone: str | None) -> float | None:
    if time_ms is None or zone is None:
        return None
    local = datetime.fromtimestamp(time_ms / 1000, ZoneInfo(zone))
    return local.hour + local.minute / 60 + local.second / 3600


def _day_of_week(time_ms: float | None, zone: str | None) -> int | None:
    if time_ms is None or zone is None:
        return None
    return datetime.fromtimestamp(time_ms / 1000, ZoneInfo(zone)).weekday()


def _age_days(since_ms: Floats, now_ms: Floats) -> Floats:
    return (now_ms - since_ms) / _DAY_MS
