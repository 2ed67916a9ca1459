"""The roles of a log's columns: the request, the action, the time and so on."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rankstream.offline.data.column_types import Conventions, refuse_serial_dates, share_of_times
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
_SINGLE_ROLES = ("request", "action", "time", "position", "user", "impressions")
_TIME_NAME = re.compile(r"(?i:time|date|day|when|created|(^|[\W_])(at|on|ts|dt)$)|[a-z]At$")


@dataclass(frozen=True)
class Columns:
    """What the user has said of a log's columns. A column that is not named is found by its usual name."""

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
        singles = filter(None, (getattr(self, role) for role in _SINGLE_ROLES))
        pairs = (*self.outcomes, *self.outcome_times)
        given = [
            *singles,
            *pairs,
            *(pair.rpartition("=")[2] for pair in pairs),
            *self.shared,
            *self.text,
            *self.ignored,
        ]
        return given + [name for tiers in USUAL_NAMES.values() for tier in tiers for name in tier.split()]


def tier_of(role: str, column: Column) -> int | None:
    """The tier of the role's usual names that the column's name is in, if any."""
    tiers = (map(plain_name, tier.split()) for tier in USUAL_NAMES[role])
    return next((number for number, names in enumerate(tiers) if plain_name(column.name) in names), None)


def field_name(column: str) -> str:
    """A column's name as a field. `PRICE`, `Price` and `price` give one field, and a name such as `userId` stays."""
    words = column.split()
    is_camel = len(words) == 1 and re.search(r"[a-z][A-Z]", column)
    return column if is_camel else "_".join(words).lower()


@dataclass(frozen=True)
class Roles:
    """A sheet's columns by role."""

    single: Mapping[str, Column]
    """The column of each role that has one, such as the action."""
    outcomes: Mapping[Column, str]
    """Each with the name of its event."""
    outcome_times: Mapping[Column, Column | None]
    shared: Sequence[Column]
    ignored: Sequence[Column]
    text: Sequence[Column]

    @property
    def used(self) -> list[Column]:
        """The columns whose role keeps them from being fields. The user's is a field too."""
        return [column for role, column in self.single.items() if role != "user"] + list(self.outcomes)


def find_roles(sheet: Sheet, options: Columns, event: str | None = None, others: Sequence[Sheet] = ()) -> Roles:
    """The roles of the columns of a log, which `others` may give outcomes, or of a file of one `event`."""
    return _RoleFinder(sheet, options, event, others).find()


def missing_role(sheet: Sheet, role: str) -> DataError:
    """The error for a role that no column has."""
    names = ", ".join(column.name for column in sheet.columns)
    return DataError(f"{sheet.path}: say which column is the {role}, with `{role}=`; its columns are {names}")


def time_columns(sheet: Sheet, columns: Sequence[Column]) -> list[Column]:
    """Those of these columns that are named or typed like times, and hold times."""
    likely = [column for column in columns if column.form == "time" or _TIME_NAME.search(column.name)]
    return [column for column in likely if _holds_times(sheet, column)]


def _holds_times(sheet: Sheet, column: Column) -> bool:
    """Whether most cells are times, so that a bad cell is refused and does not cost the log all its times."""
    refuse_serial_dates(sheet, column)
    return share_of_times(sheet, column) > 0.5


class _RoleFinder:
    """One search for the roles. What the user has named comes first, and then the usual names of the free columns."""

    def __init__(self, sheet: Sheet, options: Columns, event: str | None, others: Sequence[Sheet]) -> None:
        self._sheet, self._options, self._event, self._others = sheet, options, event, others
        self._shared, self._ignored = self._named(*options.shared), self._named(*options.ignored)
        self._single: dict[str, Column] = {}
        self._outcomes: dict[Column, str] = {}

    def find(self) -> Roles:
        text = self._named(*self._options.text)
        self._find_named_outcomes()
        for role in _SINGLE_ROLES:
            self._find_single(role)
        if not self._outcomes and (self._event or not self._options.outcomes):
            self._outcomes = {column: self._event or field_name(column.name) for column in self._usual("outcome")}
        row_time = self._time_of_rows() if self._event and not self._outcomes else None
        if row_time:
            self._single["time"] = row_time
        times = {column: self._time_of(column) for column in self._outcomes}
        roles = Roles(self._single, self._outcomes, times, self._shared, self._ignored, text)
        for column in roles.used:
            if roles.used.count(column) > 1 or column in self._ignored:
                raise DataError(f"the column {column.name!r} is given two roles")
        return roles

    def _named(self, *names: str) -> list[Column]:
        """The columns that the user has named. A file of events may lack them."""
        return [self._sheet[name] for name in names if not self._event or self._sheet.find(name)]

    def _event_and_column(self, entry: str) -> tuple[str, str]:
        if self._sheet.find(entry):
            return "", entry
        event, _, name = entry.rpartition("=")
        return event, name

    def _find_named_outcomes(self) -> None:
        for event, name in map(self._event_and_column, self._options.outcomes):
            is_elsewhere = not self._sheet.find(name) and any(other.find(name) for other in self._others)
            for column in [] if is_elsewhere else self._named(name):
                self._outcomes[column] = event or self._event or field_name(column.name)

    def _find_single(self, role: str) -> None:
        name = getattr(self._options, role)
        columns = (self._named(name) if name else []) or self._usual(role)
        if len(columns) > 1 and role != "user":
            choices = " or ".join(repr(column.name) for column in columns)
            raise DataError(f"{self._sheet.path}: the {role} could be {choices}; add `{role}=`")
        if columns:
            self._single[role] = columns[0]

    def _free(self, *also_taken: Column) -> list[Column]:
        taken = (*self._ignored, *self._single.values(), *also_taken)
        return [column for column in self._sheet.columns if column not in taken]

    def _usual(self, role: str) -> list[Column]:
        """The free columns that have a name of the role's first tier in which any has one."""
        taken = [] if role == "user" else list(self._shared)
        if role not in ("request", "action"):
            taken += self._outcomes
        for tier in USUAL_NAMES.get(role, ()):
            names = set(map(plain_name, tier.split()))
            columns = [column for column in self._free(*taken) if plain_name(column.name) in names]
            if columns:
                return columns
        return []

    def _given_times(self, *events: str | None) -> list[Column]:
        pairs = map(self._event_and_column, self._options.outcome_times)
        return self._named(*(name for event, name in pairs if not event or event in events))

    def _time_of(self, outcome: Column) -> Column | None:
        """By default a column that is named after the outcome, such as `clicked_at` or `order_time`."""
        names = {self._outcomes[outcome], outcome.name}
        for column in self._given_times(*names):
            return column
        stems = "|".join(re.escape(re.sub("(ed|s|d)$", "", plain_name(name))) for name in names)
        pattern = f"({stems})(e?d|s)?(at|on|time|timestamp|ts|date|datetime)"
        for column in self._free():
            if re.fullmatch(pattern, plain_name(column.name)) and _holds_times(self._sheet, column):
                return column
        return self._time_of_rows() if self._event else None

    def _time_of_rows(self) -> Column | None:
        """In a file of events: the column that the user has named, or else one that holds times."""
        for column in self._given_times(self._event):
            return column
        if "time" in self._single:
            return None
        times = time_columns(self._sheet, self._free(*self._outcomes))
        if len(times) > 1:
            choices = " or ".join(repr(column.name) for column in times)
            raise DataError(f"{self._sheet.path}: the event's time could be {choices}; add `outcome_time=`")
        return times[0] if times else None
