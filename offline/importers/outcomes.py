"""The join of a log's outcomes to its actions, from its own rows and from files of events."""

from collections import Counter
from collections.abc import Sequence

from rankstream.offline.data.database import literal
from rankstream.offline.data.files import DataError
from rankstream.offline.importers.log_file import LogFile
from rankstream.offline.importers.requests import Requests, with_parts
from rankstream.offline.importers.roles import tier_of

_KEYS = "request, part, action"


def join_outcomes(
    log: LogFile,
    requests: Requests,
    files: Sequence[LogFile],
    window_ms: int,
    counts: Counter[str],
    repeats: str | None,
) -> str:
    """A table of each action's `event`, `value` and `time`. An event counts once, however many rows have it.

    Where the log counts impressions, the value is a rate, and an action with none is removed.
    """
    database, parts = log.sheet.database, [_joined(log, requests, file, window_ms, counts) for file in files]
    if log.outcomes:
        own_events = with_parts(f"({log.events()})", requests.parts, "row_time")
        parts.append(f"SELECT {_KEYS}, event, value, time FROM {own_events}")
    events = f"({' UNION ALL '.join(parts)})"
    largest = "if(max(value) >= -min(value), max(value), min(value))"
    value = "sum(value)" if repeats == "add" else largest
    merged = f"{value} AS value, arg_max_null(time, (abs(value), -time)) AS time"
    impressions = log.roles.single.get("impressions")
    if impressions:
        unseen = f"SELECT place FROM ({log.events()}) JOIN {log.table} USING (place) WHERE impressions <= 0"
        log.sheet.refuse(f"place IN ({unseen})", impressions, "must be above 0 where something was earned")
        (deleted,) = database.first(f"DELETE FROM {requests.actions} WHERE impressions <= 0")
        counts["actions with no impression, left out"] = deleted
        events += f" JOIN {requests.actions} USING ({_KEYS})"
        merged = "sum(value) / any_value(impressions) AS value, NULL::BIGINT AS time"
    elif not repeats:
        _refuse_unclear_repeats(log, files, events)
    table = database.table(f"SELECT {_KEYS}, event, {merged}, count(*) AS n FROM {events} GROUP BY {_KEYS}, event")
    for event, count, rows in database.rows(f"SELECT event, count(*), sum(n) FROM {table} GROUP BY 1 ORDER BY 1"):
        counts[f"outcomes {event!r}"] = count
        counts[f"repeats of {event!r} for one action, merged"] = rows - count
    return table


def _refuse_unclear_repeats(log: LogFile, files: Sequence[LogFile], events: str) -> None:
    """Rows with one value repeat one event. But values that differ, and any counts, may be parts of a sum."""
    counted = [literal(event) for file in (log, *files) for event in file.counted_events()]
    unclear = log.sheet.database.first(
        f"""SELECT request, action, event, min(value), max(value) FROM {events} GROUP BY {_KEYS}, event
        HAVING count(*) > 1 AND (min(value) <> max(value) OR event IN ({", ".join(counted) or "NULL"})) LIMIT 1"""
    )
    if unclear:
        request, action, event, least, most = unclear
        raise DataError(
            f"{log.sheet.path}: action {action!r} of request {request!r} has {event!r} in several rows, with the "
            f'values {least:g} and {most:g}; add `repeats="add"` to add them, or `repeats="largest"` to keep the '
            "largest"
        )


def _joined(log: LogFile, requests: Requests, file: LogFile, window_ms: int, counts: Counter[str]) -> str:
    """SQL for a file's events, each with the latest showing of its action to that request or user before it."""
    database, common = log.sheet.database, file.roles.single.keys() & log.roles.single.keys()
    if "request" in common:
        # A request's first showing also takes the events that a wrong clock dates before it.
        key, start, within = "request", "if(part = min(part) OVER (PARTITION BY request, action), 0, time)", "true"
    elif {"user", "time"} <= common:
        ours, theirs = log.roles.single["user"], file.roles.single["user"]
        if tier_of("user", ours) != tier_of("user", theirs):
            raise DataError(
                f"{file.sheet.path} has {theirs.name!r}, but the log's user is {ours.name!r}; add `user=` with a "
                "column that both have"
            )
        key, start, within = '"user"', "time", f"events.time - shown.time <= {window_ms:d}"
    else:
        raise DataError(f"{file.sheet.path} and {log.sheet.path} need the same `request=`, or `user=` and `time=`")
    shown = database.table(f'SELECT {_KEYS}, "user", time, {start} AS start FROM {requests.actions}')
    joined = database.table(
        f"""SELECT shown.request, part, events.action, event, value, events.time,
            coalesce(part >= 0 AND {within}, false) AS is_joined
        FROM (SELECT *, coalesce(time, 1::BIGINT << 62) AS moment FROM ({file.events()})) AS events
        ASOF LEFT JOIN {shown} AS shown
        ON shown.{key} = events.{key} AND shown.action = events.action AND shown.start <= events.moment"""
    )
    count, unmatched = database.first(f"SELECT count(*), count(*) FILTER (NOT is_joined) FROM {joined}")
    if count == unmatched > 0:
        raise DataError(f"no row of {file.sheet.path} matches an action that was shown; check the ids, and `window=`")
    how = "request" if key == "request" else "user and time"
    counts[f"rows of {file.sheet.path.name}, joined by {how}"] = count - unmatched
    counts[f"rows of {file.sheet.path.name} that match no shown action, left out"] = unmatched
    return f"SELECT * EXCLUDE is_joined FROM {joined} WHERE is_joined"
