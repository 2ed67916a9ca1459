"""Numbers, booleans and lists, as people and spreadsheets write them in a cell. Ambiguity is an error."""

import json
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from rankstream.features.datatypes import DataType
from rankstream.offline.data.files import DataError

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _number_form(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(\d*|[1-9]\d{{0,2}}([{grouping} '\u2019\u00a0\u202f]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?(?=.*\d){whole}([{decimal}]\d*)?([eE][-+]?\d+)?", re.ASCII)


_NUMBER_FORMS = {".": _number_form(".", ","), ",": _number_form(",", ".")}


def is_number(cell: str) -> bool:
    """With either decimal mark."""
    return (cell.isascii() and cell.isdigit()) or any(form.fullmatch(cell) for form in _NUMBER_FORMS.values())


def decimal_mark(separator: str, cells: Iterable[tuple[str, str]]) -> str:
    """A point or a comma, from the first number that can be read only one way. Each cell comes after its place."""
    doubtful = None
    for place, cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark, form in _NUMBER_FORMS.items() if form.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            # Where commas are decimal marks, spreadsheets separate with semicolons.
            if marks and ("," in cell or separator == ";"):
                doubtful = doubtful or f"{place}: {cell!r}"
    if doubtful:
        raise DataError(f"{doubtful} could have decimals or thousands; save the numbers like 1234.5")
    return "."


def parser(kind: DataType, mark: str) -> Callable[[str], Any]:
    if kind.kind == "label":
        return lambda cell: cell or None
    if kind.item or kind.size:
        item = parser(kind.item or DataType("float", float), ".")
        return lambda cell: [item(part) for part in list_items(cell)] if cell else None

    def scalar(cell: str) -> Any:
        if cell.lower() in MISSING:
            return None
        if kind.annotation is bool:
            return BOOLEANS[cell.lower()]
        if not _NUMBER_FORMS[mark].fullmatch(cell):
            raise ValueError(cell)
        text = re.sub(rf"[^-+\deE{mark}]", "", cell.replace("\u2212", "-")).replace(mark, ".")
        if kind.annotation is float:
            return float(text)
        number = Decimal(text)
        if not -(2**63) <= number < 2**63 or number != int(number):
            raise ValueError(cell)
        return int(number)

    return scalar


def list_items(cell: str) -> list[str]:
    """A list is a JSON array, or its items joined by `|`."""
    if cell.startswith("["):
        items = json.loads(cell, parse_int=str, parse_float=str)
        if any(isinstance(item, list | dict) for item in items):
            raise ValueError(cell)
        return ["" if item is None else item if isinstance(item, str) else json.dumps(item) for item in items]
    return [item.strip() for item in cell.split("|")]


def is_floated(cell: str) -> bool:
    """A whole number that was saved as a float, as pandas does to a column of ids with a gap."""
    return re.fullmatch(r"-?\d+\.0", cell) is not None
