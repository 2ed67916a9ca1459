"""The search for the fields that are keys of tables."""

from collections.abc import Sequence

from rankstream.offline.data.delimited import plain_name
from rankstream.offline.scaffold.structs import Input
from rankstream.offline.scaffold.survey import TableSurvey

_LEAST_SHARE = 0.3


def share_in(given: Input, keys: set[str]) -> float:
    """The share of a field's values that are among these keys."""
    return sum(count for value, count in given.field.values.items() if value in keys) / max(1, given.field.counted)


def _stem(name: str) -> str:
    return plain_name(name).removesuffix("id").removesuffix("s")


def tables_of(given: Input, inputs: Sequence[Input], tables: Sequence[TableSurvey]) -> list[TableSurvey]:
    """The tables that a field is a key of. Numbers match many by chance, so with those the names must agree too."""

    def named(candidate: Input, table: TableSurvey) -> bool:
        return _stem(candidate.name) in {_stem(table.name), _stem(table.key)} - {""}

    found = [table for table in tables if share_in(given, table.keys) >= _LEAST_SHARE]
    if not all(value.isdigit() for value in given.field.values):
        return found
    if given.code == "graph.action.id":
        return [table for table in found if not any(named(other, table) for other in inputs if other is not given)]
    return [table for table in found if named(given, table)]


def lists_the_same(history: Input, given: Input, known: set[str]) -> bool:
    """Whether a shared list holds such values as an action's field has."""
    numbers = all(value.isdigit() for value in history.field.values)
    plausible = not numbers or given.code == "graph.action.id" or _stem(given.name) in plain_name(history.name)
    return plausible and share_in(history, known) >= _LEAST_SHARE
