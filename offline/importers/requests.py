"""The grouping of a log's rows into actions and requests, with the fields that hold for a whole request."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from rankstream.offline.data.database import Database
from rankstream.offline.data.sheet import Column
from rankstream.offline.importers.log_file import LogFile
from rankstream.offline.importers.shared_fields import FieldSurvey

_FIELDS_A_PASS = 12


@dataclass(frozen=True)
class Requests:
    """A log's rows, grouped. A request is a `request` and a `part`, since an id may be used again.

    The tables `actions` and `requests` have `time`, `first_row` and the fields, with `f0_differs` and so on for rows
    that disagree.
    """

    fields: Mapping[str, Column]
    """The log's columns, by their names in the tables."""
    shared: Sequence[str]
    """The fields that hold for a whole request."""
    actions: str
    requests: str
    parts: str | None
    """The table of the times at which ids are used again, if any is."""
    counts: Mapping[str, int]


def group_requests(file: LogFile, shares_user: bool) -> Requests:
    """The requests of a log's main file. If it `shares_user`, a request that has two users is refused."""
    database = file.sheet.database
    fields = {f"f{number}": column for number, column in enumerate(file.fields)}
    later_requests = _later_requests(file)
    (reused_count,) = database.first(f"SELECT count(*) - count(DISTINCT request) FROM {later_requests}")
    parts = later_requests if reused_count else None
    row_number = "(place::HUGEINT << 32) + item" if file.listed else "place"
    rows = with_parts(f"(SELECT *, {row_number} AS row_number FROM {file.table})", parts, "time")

    actions, row_count, action_count = _actions(file, rows, fields)
    has_merged_rows = row_count > action_count
    requests = _requests(database, actions, fields, has_merged_rows)
    survey = FieldSurvey(file, fields, rows, requests)
    shared = survey.shared_fields(shares_user)
    for name in fields if has_merged_rows else ():
        if name not in shared:
            survey.refuse_differences(name, actions, "request, part, action", "describes one action")
    counts = {
        "rows": row_count,
        "rows that repeat a request and action, merged": row_count - action_count,
        "requests that use an earlier one's id, kept apart": reused_count,
    }
    return Requests(fields, shared, actions, requests, parts, counts | survey.counts)


def with_parts(rows: str, parts: str | None, time: str) -> str:
    """SQL for some rows, each with the part of its request that had begun at its `time`."""
    if not parts:
        return f"(SELECT *, 0 AS part FROM {rows})"
    return f"""(SELECT rows.*, coalesce(part, 0) AS part FROM {rows} AS rows
        ASOF LEFT JOIN {parts} AS parts ON parts.request = rows.request AND parts.start <= rows.{time})"""


def _actions(file: LogFile, rows: str, fields: Collection[str]) -> tuple[str, int, int]:
    """The table of the actions, with the numbers of rows and of actions."""
    database = file.sheet.database
    row_count, action_count = database.first(
        f"SELECT count(*), count(DISTINCT hash(request, part, action)) FROM {rows}"
    )
    if row_count == action_count and "impressions" not in file.roles.single:  # There is nothing to merge, or to delete.
        agreeing = "".join(f", false AS {name}_differs" for name in fields)
        return f"(SELECT *, row_number AS first_row{agreeing} FROM {rows})", row_count, action_count
    common = """request, part, action, any_value("user") AS "user", min(time) AS time, min(position) AS position,
        min(row_number) AS first_row, sum(impressions::DOUBLE) AS impressions,
        bool_or(engagement IS NULL) AS is_plain"""
    of_fields = [f"any_value({name}) AS {name}, {_differs(name)} AS {name}_differs" for name in fields]
    actions = _grouped(database, rows, "request, part, action", common, of_fields)
    (action_count,) = database.first(f"SELECT count(*) FROM {actions}")
    return actions, row_count, action_count


def _requests(database: Database, actions: str, fields: Collection[str], has_merged_rows: bool) -> str:
    # In a log of events, an action that has only a click's row lacks the fields of an impression's.
    counts_as_gap = "is_plain" if has_merged_rows else "true"
    common = "request, part, min(time) AS time, min(first_row) AS first_row, count(*) AS size"
    of_fields = [
        f"""any_value({name}) AS {name}, {_differs(name)} OR bool_or({name}_differs) AS {name}_differs,
        count({name}) > 0 AND bool_or({counts_as_gap} AND {name} IS NULL) AS {name}_has_gaps"""
        for name in fields
    ]
    return _grouped(database, actions, "request, part", common, of_fields)


def _differs(field: str) -> str:
    """Hashes are quicker to compare than text, and DuckDB can keep them on disk."""
    hashed = f"if({field} IS NULL, NULL, hash({field}))"
    return f"min({hashed}) <> max({hashed})"


def _grouped(database: Database, rows: str, keys: str, common: str, fields: Sequence[str]) -> str:
    """A table with a row for each group. DuckDB cannot group many columns on disk, so it gets a few at a time."""
    if len(fields) <= _FIELDS_A_PASS:
        return database.table(f"SELECT {', '.join([common, *fields])} FROM {rows} GROUP BY {keys}")
    selects = [", ".join(fields[start : start + _FIELDS_A_PASS]) for start in range(0, len(fields), _FIELDS_A_PASS)]
    selects[0] = f"{common}, {selects[0]}"
    tables = [database.table(f"SELECT {select} FROM {rows} GROUP BY {keys} ORDER BY {keys}") for select in selects]
    return database.table(f"FROM {' POSITIONAL JOIN '.join(tables)}")


def _later_requests(file: LogFile) -> str:
    """An id that comes back with a list of its own starts another request. Later rows that only earn do not."""
    database, table = file.sheet.database, file.table
    spread = database.table(
        f"""SELECT request, bool_or(engagement IS NULL) AS has_plain, arg_min(hash(engagement), time) AS first_kind
        FROM {table} GROUP BY request HAVING min(time) < max(time)"""
    )
    lists = database.table(
        f"""SELECT request, time, min(hash(action)) < max(hash(action)) AS has_several
        FROM {table} JOIN {spread} USING (request) GROUP BY request, time
        HAVING bool_or(if(has_plain, engagement IS NULL, hash(engagement) = first_kind))"""
    )
    several = f"SELECT request FROM {lists} GROUP BY 1 HAVING count(*) > 1 AND bool_and(has_several)"
    lists = database.table(f"FROM {lists} WHERE request IN ({several})")
    repeating = f"""SELECT request FROM {table} SEMI JOIN {lists} USING (request, time)
        GROUP BY request, action HAVING min(time) < max(time)"""
    return database.table(
        f"""SELECT request, time AS start, if(time = min(time) OVER (PARTITION BY request), 0, time) AS part
        FROM {lists} WHERE request IN ({repeating})"""
    )
