"""Gives each column of a flat file one type, from all of its cells. Nothing is retyped in silence."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, tzinfo
from decimal import Decimal
from typing import Any, Literal

from rankstream.features.datatypes import FLOAT, data_type
from rankstream.features.errors import BadValue, brief
from rankstream.features.values import label
from rankstream.offline.data import cells
from rankstream.offline.data.files import DataError
from rankstream.offline.importers.dates import DayOrder, looks_like_date, time_parser

Kind = Literal["text", "number", "boolean", "time", "nested"]

_ID_NAME = re.compile(r"(^|[\W_])(?i:id|sku|key|code|zip|uid|uuid)$|[a-z0-9](Id|ID)$|(?i:(user|item|movie)id)$")
_CODE = re.compile(r"0\d+|\d{16,}")
"""Digits that a number would not give back."""
_UNITS = "$€£¥% \u00a0"
_WHOLE = re.compile(r"-?\d{1,18}", re.ASCII)


@dataclass(frozen=True)
class Conventions:
    day_first: bool | None = None
    zone: tzinfo = UTC
    """Of times that name none."""


def is_id_name(name: str) -> bool:
    return _ID_NAME.search(name) is not None


class ColumnType:
    """`see` every cell, and then ask for the `reader`."""

    def __init__(self, name: str, kind: Kind | None = None, lenient: bool = False) -> None:
        self.name, self._lenient = name, lenient
        self.marked: dict[str, tuple[str, str]] = {}
        """By shape: a number with a point or a comma in it, after its place."""
        self.floated: tuple[str, str] | None = None
        """The first cell after its place, if all are whole numbers with `.0`."""
        self._has_other_than_floats = False
        self._fixed: Kind | None = kind
        self._counts: dict[str, int] = {}
        self._firsts: dict[str, tuple[str, Any]] = {}
        self._days = DayOrder()

    def see(self, place: str, cell: Any, written: bool) -> None:
        """`written` says that the file has only text, so that a cell's looks decide."""
        if isinstance(cell, str) and cell and not self._has_other_than_floats:
            if written and cells.is_floated(cell):
                self.floated = self.floated or (place, cell)
            else:
                self.floated, self._has_other_than_floats = None, True
        if self._fixed == "text":
            return
        form = _form_of_text(cell) if written else _form_of_value(cell)
        if form is None:
            return
        self._counts[form] = self._counts.get(form, 0) + 1
        self._firsts.setdefault(form, (place, cell))
        if isinstance(cell, str):
            if form == "time":
                self._days.see(place, cell)
            elif form == "number" and not cell.isdigit() and len(self.marked) < 1000:
                self.marked.setdefault(re.sub(r"\d", "1", cell) if cell[0] != "0" else cell[:2], (place, cell))

    @property
    def kind(self) -> Kind:
        """Raises DataError where most cells have a type that the others lack."""
        counts = self._counts
        if self._fixed or not counts or "code" in counts or (is_id_name(self.name) and "nested" not in counts):
            return self._fixed or "text"
        usual: Any = max(counts, key=lambda form: (counts[form], form == "text"))
        if self._lenient and (
            len(counts) > 1 or (usual in ("time", "amount") and isinstance(self._firsts[usual][1], str))
        ):
            return "text"
        if usual == "amount":
            place, cell = self._firsts[usual]
            raise DataError(
                f"{place}: {brief(cell)} in column {self.name!r} has a unit; "
                f"save plain numbers, or add --text {self.name!r}"
            )
        if usual != "text" and len(counts) > 1:
            place, cell = next(first for form, first in self._firsts.items() if form != usual)
            raise DataError(
                f"{place}: {brief(cell)} in column {self.name!r} is not a {usual}, as most of its cells are; "
                f"mend it, or add --text {self.name!r}"
            )
        return usual  # type: ignore[no-any-return]

    def reader(self, mark: str, conventions: Conventions) -> Callable[[str, Any], Any]:
        """From a place and a cell to a value that JSON can hold, or `None`."""
        kind = self.kind
        try:
            day_first = kind == "time" and self._days.day_first(conventions.day_first)
        except ValueError as error:
            raise DataError(str(error)) from None
        number = cells.parser(FLOAT, mark)
        converters: dict[Kind, Callable[[Any], Any]] = {
            "text": _text,
            "number": lambda cell: _number(cell, number),
            "boolean": lambda cell: cells.parser(data_type(bool), mark)(cell) if isinstance(cell, str) else cell,
            "time": time_parser(day_first, conventions.zone),
            "nested": lambda cell: json.loads(cell) if isinstance(cell, str) else cell,
        }
        convert = converters[kind]

        def read(place: str, cell: Any) -> Any:
            if isinstance(cell, str):
                if not cell or (kind != "text" and cell.lower() in cells.MISSING):
                    return None
            elif _form_of_value(cell) is None:
                return None
            try:
                return convert(cell)
            except (ValueError, TypeError, KeyError, RecursionError, BadValue):
                wanted = {"text": "text or a whole number", "nested": "valid JSON"}.get(kind, f"a valid {kind}")
                raise DataError(f"{place}: {brief(cell)} in column {self.name!r} is not {wanted}") from None

        return read


def _form_of_text(cell: str) -> str | None:
    lower = cell.lower()
    if lower in cells.MISSING:
        return None
    if cells.is_number(cell):
        return "code" if _CODE.fullmatch(cell) else "number"
    if cells.is_number(cell.strip(_UNITS)) and cell.strip(_UNITS):
        return "amount"
    if lower in cells.BOOLEANS:
        return "boolean"
    if cell[0] + cell[-1] in ("[]", "{}"):
        return "nested"
    return "time" if looks_like_date(cell) else "text"


def _form_of_value(value: Any) -> str | None:
    if value is None or value == "" or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if isinstance(value, str):
        return "time" if looks_like_date(value) else "text"
    kinds = {"boolean": bool, "number": int | float | Decimal, "time": date, "nested": list | dict}
    return next((form for form, types in kinds.items() if isinstance(value, types)), "text")


def _text(cell: Any) -> str | None:
    return label(cell.decode() if isinstance(cell, bytes) else cell)


def _number(cell: Any, parse: Callable[[str], float]) -> float:
    """A whole one is an integer, however it was written."""
    if isinstance(cell, int) or (isinstance(cell, str) and _WHOLE.fullmatch(cell)):
        return int(cell)
    number = parse(cell) if isinstance(cell, str) else float(cell)
    if not math.isfinite(number):
        raise ValueError(cell)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number
