"""Imports a flat log, which has a row for each request and action."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from rankstream.features.errors import brief
from rankstream.offline.data import cells
from rankstream.offline.data.delimited import plain_name
from rankstream.offline.data.files import DataError
from rankstream.offline.data.scratch import Groups, scratch_database
from rankstream.offline.importers.column_types import Conventions, Kind
from rankstream.offline.importers.sheets import Sheet
from rankstream.offline.importers.typed_rows import TypedRows
from rankstream.offline.importers.writing import write_data
from rankstream.offline.progress import Progress, no_progress

_USUAL_NAMES = {
    "request": "request_id request search_id query_id qid ranking_id",
    "action": "action_id action item_id item product_id sku doc_id",
    "time": "timestamp time ts datetime date",
    "position": "position",
    "outcome": "click clicked clicks label outcome event",
}
_USUAL = {role: {plain_name(name) for name in names.split()} for role, names in _USUAL_NAMES.items()}

Row = dict[str, Any]
Placed = tuple[str, Row]


@dataclass(frozen=True)
class Columns:
    """Which column is what. One that is not named is found by its usual name, where only one has such a name."""

    request: str | None = None
    action: str | None = None
    time: str | None = None
    position: str | None = None
    outcomes: Sequence[str] = ()
    """Each a column, or `EVENT=COLUMN`. Its cells are numbers, booleans or the names of events."""
    shared: Sequence[str] = ()
    """By default, those that never differ within a request."""
    text: Sequence[str] = ()
    ignored: Sequence[str] = ()
    conventions: Conventions = field(default_factory=Conventions)


def import_table(
    sources: Sequence[Path], output: Path, columns: Columns, progress: Progress = no_progress
) -> dict[str, Any]:
    """Writes a data directory, and returns what each column became, with counts of what was read."""
    given = filter(None, (columns.request, columns.action, columns.time, *columns.outcomes, *columns.shared))
    expected = [*given, *chain(*_USUAL.values())]
    log = _FlatLog([Sheet(source, expected) for source in sources], columns, progress)
    with scratch_database() as database:
        groups = Groups(database, log.rows(progress))
        log.find_shared(groups)
        written = write_data(output, log.examples(groups), {}, progress)
    return {"rows": log.table.count} | written | log.counts | {"columns": log.description()}


def field_name(column: str) -> str:
    """`PRICE`, `Price` and `price` give one field. A name such as `userId` stays."""
    words = column.split()
    is_camel = len(words) == 1 and re.search(r"[a-z][A-Z]", column)
    return column if is_camel else "_".join(words).lower()


class _FlatLog:
    def __init__(self, sheets: Sequence[Sheet], columns: Columns, progress: Progress) -> None:
        self.counts: Counter[str] = Counter()
        self._sheet = sheets[0]
        self._ignored = set(map(self._column, columns.ignored))
        self._shared = list(map(self._column, columns.shared))
        self._request, self._action = (self._one(role, getattr(columns, role)) for role in ("request", "action"))
        self._time, self._position = self._one("time", columns.time), self._one("position", columns.position)
        self._outcomes = {}
        for entry in columns.outcomes or self._usual("outcome"):
            event, _, column = ("", "", entry) if entry in self._sheet.header else entry.rpartition("=")
            self._outcomes[self._column(column)] = event or field_name(column)
        for role, found in (("request", self._request), ("action", self._action), ("outcome", self._outcomes)):
            if not found:
                raise DataError(f"{sheets[0].path}: say which column is the {role}, with --{role}; {self._choices()}")
        roles = list(filter(None, (self._request, self._action, self._time, self._position, *self._outcomes)))
        if twice := [name for name in roles if roles.count(name) > 1 or name in self._ignored]:
            raise DataError(f"the column {twice[0]!r} is given two roles")
        self._fields = [name for name in self._sheet.header if name not in {*roles, *self._ignored, *self._shared}]
        self._names = {name: field_name(name) for name in self._sheet.header}
        kinds: dict[str, Kind] = dict.fromkeys((self._request, self._action, *columns.text), "text")
        if self._time:
            kinds[self._time] = "time"
        if self._position:
            kinds[self._position] = "number"
        self.table = TypedRows(sheets, kinds, columns.conventions, progress, self._ignored)
        for name in self._outcomes:
            if self.table.kinds[name] in ("time", "nested"):
                raise DataError(f"the outcome column {name!r} must hold numbers, booleans or the names of events")

    def _column(self, name: str) -> str:
        return self._sheet.header[self._sheet.position(name)]

    def _usual(self, role: str) -> list[str]:
        taken = {*self._ignored, *self._shared}
        return [name for name in self._sheet.header if plain_name(name) in _USUAL[role] and name not in taken]

    def _one(self, role: str, given: str | None) -> str:
        """Empty if there is none."""
        if given:
            return self._column(given)
        if len(found := self._usual(role)) > 1:
            raise DataError(f"{self._sheet.path}: the {role} could be {' or '.join(map(repr, found))}; add --{role}")
        return next(iter(found), "")

    def _choices(self) -> str:
        return f"its columns are {', '.join(self._sheet.header)}"

    def rows(self, progress: Progress) -> Iterator[tuple[str, int | None, Placed]]:
        required = filter(None, (self._request, self._action, self._time, self._position))
        for done, (place, row) in enumerate(self.table.with_values(*required), 1):
            progress("sorting rows", done, self.table.count)
            yield row[self._request], row.get(self._time), (place, row)

    def find_shared(self, groups: Groups) -> None:
        if not self._shared:
            constant, compared = self._fields, False
            for _, rows in self._requests(groups):
                compared |= len({row[self._action] for _, row in rows}) > 1
                constant = [name for name in constant if all(row[name] == rows[0][1][name] for _, row in rows)]
                if not constant:
                    break
            self._shared = constant if compared else []
            self._fields = [name for name in self._fields if name not in self._shared]
        if clash := [name for name in self._fields if self._names[name] == "id"]:
            self._names[clash[0]] = "row_id"

    def _requests(self, groups: Groups) -> Iterator[tuple[str, list[Placed]]]:
        """An id that comes back later with a list of its own is another request. A lone later row is an event."""
        for request, rows in groups:
            if self._time and len({row[self._action] for _, row in rows}) < len(rows):
                moments = [list(own) for _, own in groupby(sorted(rows, key=self._time_of), self._time_of)]
                if len(moments) > 1 and all(len({row[self._action] for _, row in own}) > 1 for own in moments):
                    yield from ((request, own) for own in moments)
                    continue
            yield request, rows

    def _time_of(self, placed: Placed) -> Any:
        return placed[1][self._time]

    def examples(self, groups: Groups) -> Iterator[dict[str, Any]]:
        previous = None
        for request, rows in self._requests(groups):
            if request == previous:
                self.counts["requests that use an earlier one's id, kept apart"] += 1
            previous = request
            if self._position:
                rows.sort(key=lambda placed: placed[1][self._position])
            example: dict[str, Any] = {"id": request}
            if self._time:
                example["timestamp"] = min(row[self._time] for _, row in rows)
            by_action: dict[str, list[Placed]] = {}
            for placed in rows:
                by_action.setdefault(placed[1][self._action], []).append(placed)
            if repeats := len(rows) - len(by_action):
                self.counts["rows that repeat a request and action, merged"] += repeats
            yield example | {
                "shared": self._agreed(self._shared, rows, "is shared"),
                "actions": [
                    {"id": action} | self._agreed(self._fields, own, f"describes action {action!r}")
                    for action, own in by_action.items()
                ],
                "outcomes": [
                    outcome
                    for action, own in by_action.items()
                    for outcome in self._outcomes_of(action, own, example.get("timestamp"))
                ],
            }

    def _agreed(self, names: Sequence[str], rows: Sequence[Placed], role: str) -> Row:
        values: dict[str, tuple[str, Any]] = {}
        for place, row in rows:
            for name in names:
                if row[name] is not None and (first := values.setdefault(name, (place, row[name])))[1] != row[name]:
                    raise DataError(
                        f"{place}: column {name!r} {role} in request {row[self._request]!r}, but is "
                        f"{brief(row[name])} here and {brief(first[1])} at {first[0]}; mend it, or add --ignore"
                    )
        return {self._names[name]: values[name][1] for name in names if name in values}

    def _outcomes_of(self, action: str, rows: Sequence[Placed], start: int | None) -> Iterator[dict[str, Any]]:
        """An event counts once for an action, with its largest value."""
        found: dict[str, dict[str, Any]] = {}
        for _, row in rows:
            for column, event in self._outcomes.items():
                value = row[column]
                if isinstance(value, str):
                    event, value = value.lower(), value.lower() not in cells.MISSING
                if value and (event not in found or value > found[event].get("value", 1)):
                    later = {"timestamp": row[self._time]} if self._time and row[self._time] != start else {}
                    found[event] = {"action": action, "event": event} | ({} if value == 1 else {"value": value}) | later
        self.counts.update(f"outcomes {event!r}" for event in found)
        return map(itemgetter(1), sorted(found.items()))

    def description(self) -> dict[str, str]:
        roles = {self._request: "request", self._action: "action", self._time: "time", self._position: "position"}
        roles |= dict.fromkeys(self._outcomes, "outcome") | dict.fromkeys(self._ignored, "ignored")
        for part, names in (("shared", self._shared), ("action", self._fields)):
            roles |= {name: f"{part}.{self._names[name]} ({self.table.kinds[name]})" for name in names}
        return {name: roles[name] for name in self._sheet.header}
