"""How values are written on the page."""

import hashlib
from datetime import UTC, datetime
from typing import Any

_LONGEST = 80


def moment(time_ms: object) -> str:
    """A time in Unix milliseconds, for people."""
    if not (isinstance(time_ms, int | float) and 0 <= time_ms < 1e14):
        return "" if time_ms is None else str(time_ms)
    return datetime.fromtimestamp(time_ms / 1000, UTC).strftime("%Y-%m-%d %H:%M:%S")


def percent(share: float | None) -> str:
    """A share as a percentage."""
    if share is None:
        return ""
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def number(value: float | None, form: str = ",") -> str:
    """A number in this format."""
    return "" if value is None else format(value, form)


def value(given: Any) -> str:
    """A feature's value, for people."""
    if given is None:
        return "missing"
    if isinstance(given, float):
        return f"{given:,.0f}" if 1e4 <= abs(given) < 1e15 else f"{given:.4g}"
    text = f"[{', '.join(map(value, given[:_LONGEST]))}]" if isinstance(given, list | tuple) else str(given)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 1]}…"


def by_weight(contributions: dict[str, float]) -> list[tuple[str, float]]:
    """The contributions, the largest in size first."""
    return sorted(contributions.items(), key=lambda item: -abs(item[1]))


def age(elapsed_ms: float) -> str:
    """How long ago something was."""
    seconds = round(elapsed_ms / 1000)
    return f"{seconds} s ago" if seconds < 120 else f"{seconds // 60:,} min ago"


def digest(text: str) -> str:
    """A hash of a form's text, which tells whether it was edited. A browser changes the ends of lines."""
    return hashlib.sha256(" ".join(text.strip().splitlines()).encode(errors="backslashreplace")).hexdigest()
