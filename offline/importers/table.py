"""The importer of a log that has named columns, with a row for each action, slate or event."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from rankstream.offline.data.database import Database, literal, scratch_database
from rankstream.offline.data.delimited import plain_name
from rankstream.offline.data.files import DataError
from rankstream.offline.data.sheet import Sheet
from rankstream.offline.importers.histories import with_histories
from rankstream.offline.importers.log_file import LogFile
from rankstream.offline.importers.outcomes import join_outcomes
from rankstream.offline.importers.requests import Requests
from rankstream.offline.importers.rewards import check_spelling, is_engagement
from rankstream.offline.importers.roles import Columns, Roles, field_name
from rankstream.offline.importers.writer import write_data
from rankstream.offline.progress import Progress, no_progress

DAY_MS = 86_400_000


def import_table(
    sources: Sequence[Path],
    output: Path,
    columns: Columns,
    progress: Progress = no_progress,
    *,
    events: Mapping[Path, str] | None = None,
    window_ms: int = DAY_MS,
    history: int | None = None,
    liked_events: Sequence[str] = (),
) -> dict[str, Any]:
    """Writes a data directory, and returns what each column became, with counts of what was read.

    `events` has files of outcomes, each with its event.
    """
    with scratch_database() as database:
        progress("reading rows", 0, None)
        sheet, sheets = _sheets(database, sources, events or {}, columns)
        for name in (entry.rpartition("=")[2] for entry in columns.outcome_times):
            if not any(file.find(name) for file in (sheet, *sheets)):
                raise DataError(f"--outcome-time names {name!r}, but no file has that column")
        log, counts = LogFile(sheet, columns, None, list(sheets)), Counter[str]()
        requests, files = (
            Requests(log, counts, history is not None),
            [LogFile(file, columns, event) for file, event in sheets.items()],
        )
        for file in (log, *files):
            counts.update(file.counts)
        check_spelling(columns.rewards, log.words.union(*(file.words for file in files)))
        names = _field_names(requests)
        examples = _examples(
            log, requests, names, join_outcomes(log, requests, files, window_ms, counts, columns.repeats)
        )
        if history is not None:
            examples = with_histories(database, examples, [_user_field(log, requests, names)], history, liked_events)
        written = write_data(output, examples, {}, progress)
        return dict(+counts) | written | {"columns": _description(log, requests, names)}


def _sheets(
    database: Database, sources: Sequence[Path], events: Mapping[Path, str], columns: Columns
) -> tuple[Sheet, dict[Sheet, str]]:
    """The log, and the files of outcomes with their events.

    A source that is named like `clicks.csv` is one too, unless it has the columns of a log with outcomes of its own.
    """
    stems = {source: re.sub(r"s?([-_ ]?\d.*)?$", "", source.name.lower().partition(".")[0]) for source in sources}
    named = {source: stem for source, stem in stems.items() if is_engagement(stem)}
    named = (named if len(named) < len(stems) else {}) | dict(events)
    sheets = {Sheet(database, [path], columns.names): event for path, event in named.items()}
    log = Sheet(database, [source for source in sources if source not in named], columns.names)
    header = {plain_name(column.name) for column in log.columns}
    parts = [
        sheet for sheet in sheets if sheet.path not in events and {plain_name(c.name) for c in sheet.columns} == header
    ]
    if parts and Roles(log, columns, None, list(sheets)).outcomes:
        sheets = {file: event for file, event in sheets.items() if file not in parts}
        log = Sheet(database, [path for path in sources if all(sheet.path != path for sheet in sheets)], columns.names)
    return log, sheets


def _field_names(requests: Requests) -> dict[str, str]:
    """A nested field is named by its last part, unless another has that name too."""
    short, names = [column.key or column.name for column in requests.fields.values()], {}
    for (field, column), name in zip(requests.fields.items(), short, strict=True):
        plain = field_name(column.name.replace(".", "_") if column.key and short.count(name) > 1 else name)
        names[field] = "row_id" if plain == "id" and field not in requests.shared else plain
    return names


def _examples(log: LogFile, requests: Requests, names: Mapping[str, str], outcomes: str) -> Iterator[dict[str, Any]]:
    """In order of time, or else of the files' rows. DuckDB writes the JSON of their parts, and sorts those."""

    def as_object(first: str, fields: Iterable[str]) -> str:
        members = [first]
        for field in fields:
            value = field if log.types.kind(requests.fields[field]) == "nested" else f"to_json({field})"
            members.append(f"{literal(msgspec.json.encode(names[field]).decode() + ':')} || {value}")
        return f"'{{' || concat_ws(',', {', '.join(members)}) || '}}'"  # A missing value makes its member NULL.

    database, shared = log.sheet.database, as_object("NULL", requests.shared)
    numbered = database.table(
        f"""SELECT request, part, time AS start, {shared} AS shared, first_row AS earliest,
        row_number() OVER (ORDER BY time, if(time IS NULL, first_row, 0), request) AS number FROM {requests.requests}"""
    )
    action = as_object("""'"id":' || to_json(action)""", (field for field in names if field not in requests.shared))
    outcome = """'{"action":' || to_json(action) || ',"event":' || to_json(event)
        || if(value = 1, '', ',"value":' || to_json(value)) || if(time <> start, ',"timestamp":' || time, '') || '}'"""
    # Each piece starts with a control character that says what it is, since JSON holds none.
    head = "concat(chr(1), to_json(request), chr(2), start, chr(2), shared)"
    pieces = database.table(
        f"SELECT number, 0 AS section, 0::DOUBLE AS position, earliest AS first_row, {head} AS text FROM {numbered}"
    )
    for piece in (
        f"1, position, first_row, chr(3) || {action} FROM {requests.actions}",
        f"2, NULL, 0, chr(4) || {outcome} FROM {outcomes}",
    ):
        database.first(f"INSERT INTO {pieces} SELECT number, {piece} JOIN {numbered} USING (request, part)")
    order = "number, section, position, first_row, if(section = 2, text, NULL)"
    for text in database.texts(f"SELECT text FROM {pieces} ORDER BY {order}", "\1"):
        listed, *earned = text.split("\4")
        first, *actions = listed.split("\3")
        request, start, shared = first.split("\2")
        if actions:
            example = {"id": msgspec.json.decode(request)} | ({"timestamp": int(start)} if start else {})
            yield example | {
                "shared": msgspec.Raw(shared),
                "actions": list(map(msgspec.Raw, actions)),
                "outcomes": msgspec.json.decode(f"[{','.join(earned)}]"),
            }


def _user_field(log: LogFile, requests: Requests, names: Mapping[str, str]) -> str:
    log.roles.require("user")
    user, shared = log.roles.single["user"], {requests.fields[field]: names[field] for field in requests.shared}
    if taken := {"liked", "skipped"} & set(shared.values()):
        raise DataError(f"a history would replace the column {taken.pop()!r}; --ignore it, or leave --history out")
    if user not in shared:
        raise DataError(f"a history needs the user of each request, but {user.name!r} is given another role")
    return shared[user]


def _description(log: LogFile, requests: Requests, names: Mapping[str, str]) -> dict[str, str]:
    roles = log.roles
    became = {column: role for role, column in roles.single.items()} | dict.fromkeys(roles.outcomes, "outcome")
    became |= dict.fromkeys(roles.ignored, "ignored")
    became |= dict.fromkeys(filter(None, roles.outcome_times.values()), "outcome's time")
    for field, column in requests.fields.items():
        part = "shared" if field in requests.shared else "action"
        became[column] = f"{part}.{names[field]} ({log.types.kind(column)})"
    return {column.name: became[column] for column in log.sheet.columns}
