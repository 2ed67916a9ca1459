"""The reading of a log's outcome columns, whose cells are numbers, booleans, times or the names of events."""

from collections.abc import Mapping
from typing import NamedTuple

from rankstream.features.columns.values import NO, YES
from rankstream.offline.data.column_types import Kind, Types
from rankstream.offline.data.database import literal
from rankstream.offline.data.files import DataError
from rankstream.offline.data.sheet import Column, Sheet
from rankstream.offline.importers.rewards import price

NO_NUMBER = "NULL::BIGINT"


class OutcomeCells(NamedTuple):
    """SQL for a row's event, its value and its own time."""

    event: str
    value: str
    time: str
    words: frozenset[str]
    """The words that the user could price, in lower case."""


def outcome_kind(column: Column, types: Types, rewards: Mapping[str, float]) -> Kind:
    """Whether a column holds times, numbers or words. Numbers that the user has priced are words."""
    if column.form == "nested":
        raise DataError(f"the outcome column {column.name!r} must hold numbers, booleans or the names of events")
    looks = {look.look for look in types.looks(column)} if column.form in ("written", "string") else {column.form}
    if looks == {"time"}:
        return "time"
    return "number" if looks == {"number"} and not any(map(_is_number, rewards)) else "text"


def read_outcome(
    sheet: Sheet, types: Types, column: Column, event: str, time_column: Column | None, rewards: Mapping[str, float]
) -> OutcomeCells:
    """The outcome in a column that stands for `event`, unless its cells name other events."""
    cells, words = types.values(column), frozenset([event.lower()])
    worth = next((value for word, value in rewards.items() if word.lower() == event.lower()), 1)
    time = types.values(time_column) if time_column else NO_NUMBER
    if types.kind(column) == "time":
        return OutcomeCells(literal(event), f"if({cells} IS NULL, 0, {worth!r})", cells, words)
    if types.kind(column) == "number":
        return OutcomeCells(literal(event), f"({cells})::DOUBLE * {worth!r}", time, words)

    query = f"SELECT trim({cells}), count(*) FROM {sheet.table} WHERE {cells} NOT NULL GROUP BY 1"
    word_counts = dict(sheet.database.rows(query))
    events, values = {}, {}
    for word, value in price(word_counts, rewards, f"{sheet.path}: the outcome column {column.name!r}").items():
        is_amount = word.lower() in (*YES, *NO) or _is_number(word)
        events[word] = literal(event if is_amount else word.lower())
        values[word] = f"{value * (worth if is_amount else 1)!r}::DOUBLE"
    words |= set(map(str.lower, word_counts))
    return OutcomeCells(f"{_by_word(cells, events)}::VARCHAR", f"{_by_word(cells, values)}::DOUBLE", time, words)


def row_as_outcome(sheet: Sheet, event: str, rewards: Mapping[str, float]) -> OutcomeCells:
    """The outcome of a file in which each row is one event."""
    value = price({event: sheet.count()}, rewards, str(sheet.path))[event]
    return OutcomeCells(literal(event), repr(value), NO_NUMBER, frozenset([event.lower()]))


def _by_word(cells: str, results: Mapping[str, str]) -> str:
    cases = " ".join(f"WHEN {literal(word)} THEN {result}" for word, result in results.items())
    return f"CASE trim({cells}) WHEN NULL THEN NULL {cases} END"


def _is_number(word: str) -> bool:
    return word.lstrip("-").replace(".", "").isdigit()
