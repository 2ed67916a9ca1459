"""Durations as people write them, such as `10m` or `7d`."""

import re

from rankstream.features.errors import GraphError
from rankstream.features.graph.nodes import caller

_UNITS_MS = {"ms": 1, "s": 1000, "m": 60_000, "min": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}


def parse_duration(text: str) -> int:
    """The milliseconds in a duration such as `30s`, `10m`, `1.5h`, `7d` or `2w`. It raises `ValueError`."""
    if text == "0":
        return 0
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(ms|s|m|min|h|d|w)", text)
    if not found:
        raise ValueError(f"{text!r} is no duration; use one such as 30s, 10m, 6h or 7d")
    return round(float(found[1]) * _UNITS_MS[found[2]])


def window_ms(window: str) -> int:
    """The length of a window that a graph declares, which must be above 0."""
    try:
        length_ms = parse_duration(window)
    except (ValueError, TypeError) as error:
        raise GraphError(f"{caller()}: window: {error}") from None
    if not length_ms:
        raise GraphError(f"{caller()}: a window must be above 0")
    return length_ms
