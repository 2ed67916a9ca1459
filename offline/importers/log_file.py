"""A log's file as a typed table, with a row for each action or event."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rankstream.features.graph.counters import IMPRESSION
from rankstream.offline.data.column_types import MISSING, Kind, Types, is_among
from rankstream.offline.data.files import DataError
from rankstream.offline.data.sheet import Column, Sheet
from rankstream.offline.importers.outcome_columns import (
    NO_NUMBER,
    OutcomeCells,
    outcome_kind,
    read_outcome,
    row_as_outcome,
)
from rankstream.offline.importers.roles import Columns, Roles, field_name, find_roles, missing_role
from rankstream.offline.importers.slates import unnest_slates, with_printed_lists

_ROLE_KINDS: dict[str, Kind] = {
    "request": "text",
    "action": "text",
    "time": "time",
    "position": "number",
    "impressions": "number",
}
_QUERY_NAMES = ("query", "search_term", "keyword")
_COUNT_NAME = re.compile(r"^(n|num|total)[\W_]|(s|count|cnt)$", re.IGNORECASE)


@dataclass(frozen=True)
class LogFile:
    """One file of a log, and all that has been inferred about it."""

    sheet: Sheet
    roles: Roles
    types: Types
    listed: frozenset[str]
    """The names of the columns that were lists with an item for each action."""
    fields: Sequence[Column]
    outcomes: Sequence[OutcomeCells]
    table: str
    """It has `place`, `item`, a column for each role, and the fields as `f0`, `f1` and so on.

    It also has `event0`, `value0` and `time0` for the first outcome and so on, and `engagement`, which names the first
    that earned something.
    """
    counts: Mapping[str, int]
    """What was left out."""

    def events(self) -> str:
        """SQL for a row for each outcome that is worth something or names an impression."""
        return " UNION ALL ".join(
            f"""SELECT place, request, "user", action, time AS row_time, coalesce(time{number}, time) AS time,
                event{number} AS event, value{number}::DOUBLE AS value
            FROM {self.table} WHERE value{number} <> 0"""
            for number in range(len(self.outcomes))
        )

    def counted_events(self) -> list[str]:
        """The events whose columns hold counts: they are named like `clicks` or `click_count`, and go above 1."""
        return [
            event
            for column, event in self.roles.outcomes.items()
            if _COUNT_NAME.search(column.name) and self.sheet.has(f"try_cast({column.sql} AS DOUBLE) > 1")
        ]


def read_log_file(sheet: Sheet, options: Columns, event: str | None = None, others: Sequence[Sheet] = ()) -> LogFile:
    """The main file of a log, which `others` may give outcomes. With `event`, a file that has only such events."""

    def roles_of(sheet: Sheet) -> Roles:
        roles = find_roles(sheet, options, event, others)
        if "action" not in roles.single:
            raise missing_role(sheet, "action")
        return roles

    # Each step gives a sheet with other columns, whose roles are found anew.
    parsed = with_printed_lists(sheet, roles_of(sheet))
    parsed_roles = roles_of(parsed)
    kept, worthless_count = _without_worthless_events(parsed, parsed_roles, options.rewards)
    sheet, listed, counts = unnest_slates(kept, parsed_roles)
    roles = roles_of(sheet)

    request = roles.single.get("request")
    query = request if request and field_name(request.name) in _QUERY_NAMES else None
    if query and listed and not (event or others):  # Each slate is a request, though the same query comes again.
        roles = replace(roles, single={role: column for role, column in roles.single.items() if role != "request"})
    if not (event or listed or "request" in roles.single):
        raise missing_role(sheet, "request")
    if not (event or others or roles.outcomes):
        raise missing_role(sheet, "outcome")

    types = _types(sheet, roles, options, is_of_events=event is not None)
    no_fields = {*roles.used, *roles.ignored, *roles.outcome_times.values()} - {query}
    fields = [] if event else [column for column in sheet.columns if column not in no_fields]
    cells = _role_cells(roles, types, is_of_events=event is not None)
    cells |= {f"f{number}": types.values(column) for number, column in enumerate(fields)}
    outcomes = [
        read_outcome(sheet, types, column, name, roles.outcome_times[column], options.rewards)
        for column, name in roles.outcomes.items()
    ]
    if event and not outcomes:
        outcomes = [row_as_outcome(sheet, event, options.rewards)]
    table = _typed_table(sheet, roles, cells, outcomes)
    if not event:
        _check_rows(sheet, roles, table)
    counts = {"rows with no action and no worth, left out": worthless_count, **counts}
    return LogFile(sheet, roles, types, listed, fields, outcomes, table, counts)


def _without_worthless_events(sheet: Sheet, roles: Roles, rewards: Mapping[str, float]) -> tuple[Sheet, int]:
    """A sheet without the events that name no action, such as a search, and are priced at 0; and their number."""
    words = tuple(word.lower() for word, value in rewards.items() if not value)
    if not (words and roles.outcomes):
        return sheet, 0
    is_worthless = " OR ".join(is_among(f"{column.sql}::VARCHAR", words) for column in roles.outcomes)
    condition = f"coalesce({roles.single['action'].sql}::VARCHAR, '') = '' AND ({is_worthless})"
    return sheet.without(condition), sheet.count(condition)


def _types(sheet: Sheet, roles: Roles, options: Columns, is_of_events: bool) -> Types:
    """The types that the roles settle. A file of events has no fields, so the looks of other columns do not matter."""
    texts = sheet.columns if is_of_events else (*roles.text, *roles.ignored)
    kinds: dict[str, Kind] = {column.name: "text" for column in texts}
    kinds |= {column.name: _ROLE_KINDS[role] for role, column in roles.single.items() if role != "user"}
    kinds |= {column.name: "time" for column in roles.outcome_times.values() if column}
    types = Types(sheet, kinds, options.conventions)
    return types.settling({column.name: outcome_kind(column, types, options.rewards) for column in roles.outcomes})


def _role_cells(roles: Roles, types: Types, is_of_events: bool) -> dict[str, str]:
    cells = {"request": "NULL::VARCHAR" if is_of_events else "place::VARCHAR", "user": "NULL::VARCHAR"}
    cells |= dict.fromkeys(("time", "position", "impressions"), NO_NUMBER)
    for role, column in roles.single.items():
        cells[role] = types.values(column, required=role not in ("user", "position"))
    user = f"({cells['user']})::VARCHAR"
    return cells | {"user": f"if({is_among(user, MISSING)}, NULL, {user})"}


def _typed_table(sheet: Sheet, roles: Roles, cells: Mapping[str, str], outcomes: Sequence[OutcomeCells]) -> str:
    select, earned = [f'({sql}) AS "{name}"' for name, sql in cells.items()], []
    for number, outcome in enumerate(outcomes):
        select.append(f"({outcome.event}) AS event{number}")
        select.append(f"({outcome.value}) AS value{number}")
        select.append(f"({outcome.time}) AS time{number}")
        earned.append(f"CASE WHEN value{number} <> 0 AND event{number} <> '{IMPRESSION}' THEN event{number} END")
    engagement = ", ".join(earned) if earned and "impressions" not in roles.single else "NULL::VARCHAR"
    typed = f"SELECT place, item, {', '.join(select)} FROM {sheet.table}"
    return sheet.database.table(f"SELECT *, coalesce({engagement}) AS engagement FROM ({typed})")


def _check_rows(sheet: Sheet, roles: Roles, table: str) -> None:
    if "position" in roles.single:
        lacking = f"SELECT place, item FROM {table} WHERE position IS NULL AND engagement IS NULL"
        sheet.refuse(f"(place, item) IN ({lacking})", roles.single["position"], "is empty")
    if not sheet.database.first(f"SELECT 1 FROM {table} LIMIT 1"):
        raise DataError(f"{sheet.path} has no rows")
