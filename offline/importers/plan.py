"""The plan of an import: all that is inferred about a log with named columns before anything is written."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankstream.offline.data.database import Database
from rankstream.offline.data.delimited import plain_name
from rankstream.offline.data.files import DataError
from rankstream.offline.data.sheet import Sheet
from rankstream.offline.data.sheet_files import read_sheet
from rankstream.offline.importers.log_file import LogFile, read_log_file
from rankstream.offline.importers.requests import Requests, group_requests
from rankstream.offline.importers.rewards import check_spelling, is_engagement
from rankstream.offline.importers.roles import Columns, field_name, find_roles, missing_role


@dataclass(frozen=True)
class ImportPlan:
    """What each column of a log becomes, and how its rows make up requests."""

    log: LogFile
    event_files: Sequence[LogFile]
    requests: Requests
    field_names: Mapping[str, str]
    """The name in the examples of each of the requests' fields."""

    def describe(self) -> dict[str, str]:
        """What each column of the log becomes."""
        roles, requests = self.log.roles, self.requests
        became = {column: role for role, column in roles.single.items()}
        became |= dict.fromkeys(roles.outcomes, "outcome")
        became |= dict.fromkeys(roles.ignored, "ignored")
        became |= dict.fromkeys(filter(None, roles.outcome_times.values()), "outcome's time")
        for field, column in requests.fields.items():
            part = "shared" if field in requests.shared else "action"
            became[column] = f"{part}.{self.field_names[field]} ({self.log.types.kind(column)})"
        return {column.name: became[column] for column in self.log.sheet.columns}

    def user_field(self) -> str:
        """The name of the shared field by which histories are kept."""
        user = self.log.roles.single.get("user")
        if not user:
            raise missing_role(self.log.sheet, "user")
        shared = {self.requests.fields[field]: self.field_names[field] for field in self.requests.shared}
        for name in {"liked", "skipped"} & set(shared.values()):
            raise DataError(
                f"a history would replace the column {name!r}; add it to `ignore=`, or leave `history=` out"
            )
        if user not in shared:
            raise DataError(f"a history needs the user of each request, but {user.name!r} is given another role")
        return shared[user]


def infer_plan(
    database: Database, sources: Sequence[Path], events: Mapping[Path, str], columns: Columns, shares_user: bool
) -> ImportPlan:
    """The plan for a log. `events` has files of outcomes, each with its event."""
    sheet, event_sheets = _sheets(database, sources, events, columns)
    for name in (entry.rpartition("=")[2] for entry in columns.outcome_times):
        if not any(file.find(name) for file in (sheet, *event_sheets)):
            raise DataError(f"`outcome_time=` names {name!r}, but no file has that column")
    log = read_log_file(sheet, columns, None, list(event_sheets))
    requests = group_requests(log, shares_user)
    event_files = [read_log_file(file, columns, event) for file, event in event_sheets.items()]
    words = {word for file in (log, *event_files) for outcome in file.outcomes for word in outcome.words}
    check_spelling(columns.rewards, words)
    return ImportPlan(log, event_files, requests, _field_names(requests))


def _sheets(
    database: Database, sources: Sequence[Path], events: Mapping[Path, str], columns: Columns
) -> tuple[Sheet, dict[Sheet, str]]:
    """The log, and the files of outcomes with their events.

    A source that is named like `clicks.csv` is one too, unless it has the columns of a log with outcomes of its own.
    """

    def log_without(event_sheets: Iterable[Sheet]) -> Sheet:
        paths = {sheet.path for sheet in event_sheets}
        return read_sheet(database, [source for source in sources if source not in paths], columns.names)

    named_events = _events_by_name(sources) | dict(events)
    event_sheets = {read_sheet(database, [path], columns.names): event for path, event in named_events.items()}
    log = log_without(event_sheets)
    parts = [sheet for sheet in event_sheets if sheet.path not in events and _header(sheet) == _header(log)]
    if parts and find_roles(log, columns, None, list(event_sheets)).outcomes:
        event_sheets = {sheet: event for sheet, event in event_sheets.items() if sheet not in parts}
        log = log_without(event_sheets)
    return log, event_sheets


def _events_by_name(sources: Sequence[Path]) -> dict[Path, str]:
    """The sources that are named after an event, unless all are."""
    stems = {source: re.sub(r"s?([-_ ]?\d.*)?$", "", source.name.lower().partition(".")[0]) for source in sources}
    events = {source: stem for source, stem in stems.items() if is_engagement(stem)}
    return events if len(events) < len(stems) else {}


def _header(sheet: Sheet) -> set[str]:
    return {plain_name(column.name) for column in sheet.columns}


def _field_names(requests: Requests) -> dict[str, str]:
    """A nested field is named by its last part, unless another has that name too."""
    short_names = [column.key or column.name for column in requests.fields.values()]
    names = {}
    for (field, column), short_name in zip(requests.fields.items(), short_names, strict=True):
        is_ambiguous = column.key and short_names.count(short_name) > 1
        name = field_name(column.name.replace(".", "_") if is_ambiguous else short_name)
        names[field] = "row_id" if name == "id" and field not in requests.shared else name
    return names
