"""The test of whether a sheet's last row holds the totals of the others, or is a row such as the brand Total."""

import re
from collections.abc import Sequence

from rankstream.offline.data.database import Database
from rankstream.offline.data.files import DataError

_LABEL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+$€£¥]*\d[\d.,\s']*[$€£¥]?")


def is_total(database: Database, table: str, line: int, cells: Sequence[str | None], place: str) -> bool:
    """Whether the row has only a label such as `Total` and the sums of its columns. `table` has `c0` and so on."""
    label, *numbers = [(at, cell) for at, cell in enumerate(cells) if cell and cell != "-"] or [(0, "")]
    if len(cells) < 2 or not (_LABEL.fullmatch(label[1]) and all(_NUMBER.fullmatch(cell) for _, cell in numbers)):
        return False
    adds_up = {
        at: any(_is_sum(database, table, line, f"c{at}", cell, mark) for mark in ".,")
        for at, cell in numbers
        if re.search("[1-9]", cell)
    }
    if not any(adds_up.values()):
        return False
    advice = "delete the row if it holds totals, or else move it up"
    if not all(adds_up.values()):
        raise DataError(f"{place}: only some numbers of the row {label[1]!r} are the sums of their columns; {advice}")
    if all(cells) and not any(_has_several_terms(database, table, line, f"c{at}") for at in adds_up):
        raise DataError(f"{place}: the row {label[1]!r} may be a sum of one number, or a row of its own; {advice}")
    return True


def _has_several_terms(database: Database, table: str, line: int, column: str) -> bool:
    (count,) = database.first(f"SELECT count(*) FROM {table} WHERE line < {line} AND regexp_matches({column}, '[1-9]')")
    return bool(count > 1)


def _is_sum(database: Database, table: str, line: int, column: str, cell: str, decimal_mark: str) -> bool:
    """To within the rounding of the last digit that the cell shows."""
    number = f"try_cast(replace(regexp_replace({column}, '[^-0-9{decimal_mark}]', '', 'g'), ',', '.') AS DOUBLE)"
    total, stated = database.first(
        f"SELECT sum({number}) FILTER (line < {line}), any_value({number}) FILTER (line = {line}) FROM {table}"
    )
    decimals = sum(map(str.isdigit, cell.partition(decimal_mark)[2]))
    return None not in (total, stated) and abs(total - stated) <= 0.5 * 10**-decimals + 1e-12 * abs(stated)
