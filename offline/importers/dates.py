"""Times as people write them. Where day and month could be swapped, the whole column decides."""

import re
import warnings
from collections.abc import Callable
from datetime import UTC, date, datetime, tzinfo
from functools import lru_cache
from typing import Any

from dateutil import parser

_NUMERIC = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\w{{3,9}}, |\w{{3}} )?(\d{{4}}([./-])\d\d?\3\d\d?|\d\d?[./-]\d\d?[./-]\d\d(\d\d)?"
    rf"|\d\d?(st|nd|rd|th|\.)?[ -]{_MONTH},?[ -]\d\d(\d\d)?|{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}})"
    r"((,?\s|T)\s*\d\d?:\d\d.{0,30})?",
    re.IGNORECASE,
)
_COMPACT = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(T?[0-2]\d[0-5]\d[0-5]\dZ?)?")


def looks_like_date(cell: str) -> bool:
    return _DATE.fullmatch(cell) is not None


class DayOrder:
    """Collects what a column's dates show about whether the day or the month comes first."""

    def __init__(self) -> None:
        self._shown: dict[bool, str] = {}
        self._doubtful: str | None = None

    def see(self, place: str, cell: str) -> None:
        if found := _NUMERIC.search(cell, 0, 22):
            if cell[: found.start()][-1:].isdigit():
                return
            first, second = int(found[1]), int(found[3])
            if first > 12 or second > 12 or found[2] == ".":
                self._shown.setdefault(second <= 12, f"{place}: {cell!r}")
            elif first != second:
                self._doubtful = self._doubtful or f"{place}: {cell!r}"

    def day_first(self, given: bool | None) -> bool:
        """Raises ValueError if the dates do not tell, or disagree."""
        shown = self._shown | ({} if given is None else {given: "--dates"})
        if len(shown) > 1:
            raise ValueError(f"{shown[True]} has the day first, but {shown[False]} has the month first")
        if self._doubtful and not shown:
            raise ValueError(f"{self._doubtful} could have the day or the month first; add --dates dmy or --dates mdy")
        return True in shown


def time_parser(day_first: bool, zone: tzinfo = UTC) -> Callable[[Any], int]:
    """To Unix milliseconds. It raises ValueError."""

    @lru_cache(1024)
    def parse(value: Any) -> int:
        if isinstance(value, str):
            text = value.strip()
            if re.fullmatch(r"\d+([.,]\d+)?", text) and not _COMPACT.fullmatch(text):
                return _from_epoch(float(text.replace(",", ".")))
            value = _from_text(text, day_first)
        if isinstance(value, int | float):
            return parse(str(value)) if _COMPACT.fullmatch(str(value)) else _from_epoch(value)
        if not isinstance(value, date):
            raise ValueError(value)
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        return round((moment if moment.tzinfo else moment.replace(tzinfo=zone)).timestamp() * 1000)

    return parse


def _from_epoch(number: float) -> int:
    """Seconds, or milli-, micro- or nanoseconds: from 1973 on, the size tells which."""
    for per_second in (1, 10**3, 10**6, 10**9):
        if 1e8 <= number / per_second < 1e11:
            return round(number * 1000 / per_second)
    raise ValueError(number)


def _from_text(text: str, day_first: bool) -> datetime:
    if not (looks_like_date(text) or _COMPACT.fullmatch(text)):
        raise ValueError(text)
    if text[:4].isdigit():
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            day_first = False
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # A zone's abbreviation that it does not know would be ignored.
        try:
            # It reads GMT+2 as POSIX does, as two hours behind.
            return parser.parse(re.sub(r"(GMT|UTC)(?=[-+])", "", text), dayfirst=day_first)
        except (Warning, OverflowError):
            raise ValueError(text) from None
