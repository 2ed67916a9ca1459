"""Built-ins on times, which are Unix milliseconds. Pass `graph.timestamp`: features never see the clock."""

from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from rankstream.features.columns.types import Floats
from rankstream.features.errors import GraphError
from rankstream.features.graph.functions import PlainCall
from rankstream.features.graph.nodes import Input, Node, apply, caller
from rankstream.features.transforms.arithmetic import Elementwise

_DAY_MS = 86_400_000


def time_of_day(time_ms: Node, zone: Input = "UTC") -> Node:
    """The hours since midnight on the zone's clocks, such as 13.5 at half past one. The zone may be a node.

    >>> values(time_of_day(graph.timestamp, "Asia/Tokyo"))
    [22.5, 22.5]
    """
    return apply(PlainCall(_time_of_day, "time_of_day"), time_ms, _checked(zone))


def day_of_week(time_ms: Node, zone: Input = "UTC") -> Node:
    """The day of the week in the zone, from 0 for Monday to 6 for Sunday.

    >>> values(day_of_week(graph.timestamp))
    [3, 3]
    """
    return apply(PlainCall(_day_of_week, "day_of_week"), time_ms, _checked(zone))


def age_days(since_ms: Input, now_ms: Input) -> Node:
    """The days from one time to another, such as from an article's date to `graph.timestamp`.

    >>> values(age_days(0, graph.timestamp))
    [0.5625, 0.5625]
    """
    return apply(Elementwise("age_days", _age_days), since_ms, now_ms)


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


def _age_days(since_ms: Floats, now_ms: Floats, result: Floats) -> None:
    result[:] = (now_ms - since_ms) / _DAY_MS
