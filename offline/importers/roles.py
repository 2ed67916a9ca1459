"""The roles of a log's columns: the request, the action, the time and so on."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rankstream.offline.data.column_types import Conventions, holds_times
from rankstream.offline.data.delimited import plain_name
from rankstream.offline.data.files import DataError
from rankstream.offline.data.sheet import Column, Sheet

USUAL_NAMES = {
    "request": ("request_id request search_id query_id qid ranking_id", "impression_id slate_id", "query"),
    "action": (
        "action_id action item_id item product_id sku doc_id",
        "shown slate items item_ids document doc",
        "impressions",
    ),
    "time": ("timestamp time ts datetime date",),
    "position": ("position",),
    "user": ("user_id user", "visitor_id visitor customer_id customer", "session_id session"),
    "outcome": ("click clicked clicks label outcome event", "event_type event_name action_name grade relevance"),
}
"""The usual names of each role, in tiers. A later tier counts only where no column has a name of an earlier one."""
_TIME_NAME = re.compile(r"(?i:time|date|day|when|created|(^|[\W_])(at|on|ts|dt)$)|[a-z]At$")


@dataclass(frozen=True)
class Columns:
    """The options of `import table`. A column that is not named is found by its usual name."""

    request: str | None = None
    action: str | None = None
    time: str | None = None
    position: str | None = None
    outcomes: Sequence[str] = ()
    """Each a column, or `EVENT=COLUMN`. Its cells are numbers, booleans, times or the names of events."""
    shared: Sequence[str] = ()
    """The columns that hold for a whole request. By default they are those that never differ within one."""
    text: Sequence[str] = ()
    ignored: Sequence[str] = ()
    conventions: Conventions = field(default_factory=Conventions)
    outcome_times: Sequence[str] = ()
    """Each `EVENT=COLUMN`, or a column for all outcomes."""
    user: str | None = None
    impressions: str | None = None
    rewards: Mapping[str, float] = field(default_factory=dict)
    repeats: Literal["add", "largest"] | None = None
    """What becomes of the values of one action's event in several rows."""

    @property
    def names(self) -> list[str]:
        """The names that a header may have."""
        given = filter(None, (self.request, self.action, self.time, *self.outcomes, *self.shared))
        return [*given, *" ".join(" ".join(tiers) for tiers in USUAL_NAMES.values()).split()]


def tier_of(role: str, column: Column) -> int | None:
    """The tier of the role's usual names that the column's name is in, if any."""
    tiers = (map(plain_name, tier.split()) for tier in USUAL_NAMES[role])
    return next((number for number, names in enumerate(tiers) if plain_name(column.name) in names), None)


def field_name(column: str) -> str:
    """A column's name as a field. `PRICE`, `Price` and `price` give one field, and a name such as `userId` stays."""
    words = column.split()
    is_camel = len(words) == 1 and re.search(r"[a-z][A-Z]", column)
    return column if is_camel else "_".join(words).lower()


class Roles:
    """A sheet's columns by role. In a file of events, which `event` names, a named column may be absent."""

    def __init__(self, sheet: Sheet, options: Columns, event: str | None = None, others: Sequence[Sheet] = ()) -> None:
        self._sheet, find = sheet, sheet.find if event else sheet.__getitem__
        self.shared, self.ignored, self.text = (
            list(filter(None, map(find, names))) for names in (options.shared, options.ignored, options.text)
        )
        self.outcomes: dict[Column, str] = {}
        for name, column in map(self._pair, options.outcomes):
            if found := (sheet.find if any(other.find(column) for other in others) else find)(column):
                self.outcomes[found] = name or event or field_name(found.name)
        self.single: dict[str, Column] = {}
        for role in ("request", "action", "time", "position", "user", "impressions"):
            found = (given := getattr(options, role)) and find(given)
            usual = [found] if found else self._usual(role)
            if len(usual) > 1 and role != "user":
                raise DataError(
                    f"{sheet.path}: the {role} could be {' or '.join(repr(c.name) for c in usual)}; add --{role}"
                )
            if usual:
                self.single[role] = usual[0]
        if not self.outcomes and (event or not options.outcomes):
            self.outcomes = {column: event or field_name(column.name) for column in self._usual("outcome")}
        if event and not self.outcomes and (time := self._time_of_rows(options, event)):
            self.single["time"] = time
        self.outcome_times = {column: self._time_of(column, options, event) for column in self.outcomes}
        self.used = [column for role, column in self.single.items() if role != "user"] + list(self.outcomes)
        if twice := [column for column in self.used if self.used.count(column) > 1 or column in self.ignored]:
            raise DataError(f"the column {twice[0].name!r} is given two roles")

    def require(self, *roles: str) -> None:
        """Raise `DataError` unless each of these roles has a column."""
        for role in (role for role in roles if role not in self.single and not (role == "outcome" and self.outcomes)):
            names = ", ".join(column.name for column in self._sheet.columns)
            raise DataError(
                f"{self._sheet.path}: say which column is the {role}, with --{role}; its columns are {names}"
            )

    def _pair(self, entry: str) -> tuple[str, str]:
        return ("", entry) if self._sheet.find(entry) else entry.rpartition("=")[::2]

    def _usual(self, role: str) -> list[Column]:
        taken = [*self.ignored, *self.single.values(), *self.shared * (role != "user")]
        taken += [] if role in ("request", "action") else self.outcomes
        free = [column for column in self._sheet.columns if column not in taken]
        tiers = (set(map(plain_name, tier.split())) for tier in USUAL_NAMES.get(role, ()))
        return next(
            filter(None, ([column for column in free if plain_name(column.name) in tier] for tier in tiers)), []
        )

    def _time_of(self, outcome: Column, options: Columns, event: str | None) -> Column | None:
        """By default a column that is named after the outcome, such as `clicked_at` or `order_time`."""
        names = {"", self.outcomes[outcome], outcome.name}
        for name, column in map(self._pair, options.outcome_times):
            if name in names and (found := self._sheet.find(column) if event else self._sheet[column]):
                return found
        stems = "|".join(re.escape(re.sub("(ed|s|d)$", "", plain_name(name))) for name in names - {""})
        free = (column for column in self._sheet.columns if column not in (*self.ignored, *self.single.values()))
        pattern = f"({stems})(e?d|s)?(at|on|time|timestamp|ts|date|datetime)"
        named = (column for column in free if re.fullmatch(pattern, plain_name(column.name)))
        if found := next((column for column in named if holds_times(self._sheet, column)), None):
            return found
        return self._time_of_rows(options, event) if event else None

    def _time_of_rows(self, options: Columns, event: str) -> Column | None:
        """In a file of events: the column that an option names, or else one that holds times."""
        given = (column for name, column in map(self._pair, options.outcome_times) if name in ("", event))
        if found := next(filter(None, map(self._sheet.find, given)), None):
            return found
        free = (
            column
            for column in self._sheet.columns
            if column not in (*self.ignored, *self.single.values(), *self.outcomes)
        )
        named = (column for column in free if column.form == "time" or _TIME_NAME.search(column.name))
        times = [] if "time" in self.single else [column for column in named if holds_times(self._sheet, column)]
        if len(times) > 1:
            choices = " or ".join(repr(time.name) for time in times)
            raise DataError(f"{self._sheet.path}: the event's time could be {choices}; add --outcome-time")
        return next(iter(times), None)
