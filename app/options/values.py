"""Times, durations, names and files as callers give them."""

import os
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

Time = int | str | date
"""Unix milliseconds, ISO 8601 text, a date or a datetime. One with no zone is in UTC."""
Duration = str | timedelta
"""Text such as `10m` or `7d`, or a timedelta."""
Names = str | Sequence[str]
"""One name, or several."""


def listed(names: Names) -> tuple[str, ...]:
    """An argument's names."""
    return (names,) if isinstance(names, str) else tuple(names)


def time_ms(time: Time | None, name: str) -> int | None:
    """An argument's time, in Unix milliseconds."""
    from rankstream.features.errors import BadArgument
    from rankstream.ranking.messages.requests import to_milliseconds

    if time is None:
        return None
    text = str(time)
    if text.isdecimal() and len(text) != len("20261230"):
        return to_milliseconds(int(text), name)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise BadArgument(name, "use Unix milliseconds, 2026-12-30 or 2026-12-30T08:00Z") from None
    return to_milliseconds(moment if moment.tzinfo else moment.replace(tzinfo=UTC))


def duration_ms(duration: Duration | None, name: str) -> int | None:
    """An argument's duration, in milliseconds."""
    from rankstream.features.errors import BadArgument
    from rankstream.features.graph.durations import parse_duration

    if isinstance(duration, timedelta):
        duration = f"{duration.total_seconds():f}s"
    try:
        return None if duration is None else parse_duration(str(duration))
    except ValueError as error:
        raise BadArgument(name, str(error)) from None


def output_file(output: str | os.PathLike[str]) -> Path:
    """The path of an output, once its folder exists. A bad one is refused before the work, and not after it."""
    from rankstream.features.errors import BadArgument

    path = Path(output)
    if path.is_dir():
        raise BadArgument("output", f"{path} is a folder; name a file in it")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
