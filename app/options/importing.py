"""The options of `import_log`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

from rankstream.options import spellings
from rankstream.options.fields import option
from rankstream.options.groups import (
    Reporting,
)

if TYPE_CHECKING:
    import os

    from rankstream.options.frames import Source
    from rankstream.options.values import Duration, Names


Format = Literal["table", "interactions", "metarank", "svmlight", "open-bandit", "movielens"]


def _column(help: str, formats: str = "table") -> Any:
    return option(None, f"For {formats}: a column {help}", "COLUMN")


def _columns(help: str, formats: str = "table") -> Any:
    return option((), f"For {formats}: a column {help}", "COLUMN", kind=list[str], parse=spellings.comma_separated)


_BOTH = "table and interactions"


@dataclass(frozen=True, kw_only=True)
class RowLayout:
    """The columns that the formats `table` and `interactions` both have."""

    request: str | None = _column("that has the request's id, or a guest's order or session.", _BOTH)
    action: str | None = _column("that has the action's id.", _BOTH)
    time: str | None = _column("that has the request's time.", _BOTH)
    user: str | None = _column("that names the user or the session.", _BOTH)
    outcome: Names = _columns(
        "that has an outcome, as numbers, booleans or events. In a table, EVENT=COLUMN names it.", _BOTH
    )
    ignore: Names = _columns("that is left out.", _BOTH)


@dataclass(frozen=True, kw_only=True)
class SoleEvent:
    """The option that only the format `interactions` has."""

    event: str | None = option(
        None, "For interactions: the rows' event, if no column names it. By default it is click, or like.", "EVENT"
    )


@dataclass(frozen=True, kw_only=True)
class TableLayout:
    """The options that only the format `table` has."""

    position: str | None = _column("that has the action's position. By default the rows' order counts.")
    outcome_time: Names = _columns("that has the outcomes' time. EVENT=COLUMN gives it for one event.")
    events: Mapping[str, Source | list[Source]] | None = option(
        None,
        "For table: a separate file of outcomes, such as clicks or orders.",
        "EVENT=FILE",
        kind=list[str],
        parse=spellings.files_by_name,
    )
    window: Duration = option(
        "1d", "For table: how long after a showing an event counts, if it names no request.", "DURATION"
    )
    impressions: str | None = _column("that counts the action's showings, where outcomes are counts.")
    repeats: Literal["add", "largest"] | None = option(
        None,
        "For table: whether the values of one action's event in several rows are added, or the largest counts.",
        kind=Literal["add", "largest"],
    )
    shared: Names = _columns("that holds for a whole request. By default all such columns are found.")
    text: Names = _columns("that stays text, whatever it looks like.")


@dataclass(frozen=True, kw_only=True)
class Rewarding:
    """What events are worth."""

    reward: Mapping[str, float] | None = option(
        None,
        "For table, interactions and metarank: what a word or an event is worth.",
        "EVENT=NUMBER",
        kind=list[str],
        parse=spellings.numbers_by_event,
    )


@dataclass(frozen=True, kw_only=True)
class Liking:
    """The events that make a history of liked actions."""

    liked: Names = option(
        (),
        "For table and metarank: an event that counts as liking. By default all rewarded events do.",
        "EVENT",
        kind=list[str],
    )


@dataclass(frozen=True, kw_only=True)
class Histories:
    """The length of users' histories."""

    history: int | None = option(
        None, "How many items a user's history keeps. By default 200, and for a table there is none.", kind=int, least=0
    )


@dataclass(frozen=True, kw_only=True)
class Dates:
    """How dates are read."""

    dates: Literal["dmy", "mdy"] | None = option(
        None, "How to read a date such as 01/02/2026.", kind=Literal["dmy", "mdy"]
    )
    zone: str = option("UTC", "The time zone of times that name none, such as Europe/Berlin.")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The actions that are added to each example."""

    negatives: int = option(20, "For movielens: how many unrated films to add to each example.", least=0, most=5000)
    seed: int = option(0, "For movielens: the random seed of the unrated films.", least=0)


GROUPS_BY_FORMAT: Mapping[str, tuple[type, ...]] = {
    "table": (RowLayout, TableLayout, Rewarding, Liking, Histories, Dates),
    "interactions": (RowLayout, SoleEvent, Rewarding, Histories, Dates),
    "metarank": (Rewarding, Liking, Histories),
    "svmlight": (),
    "open-bandit": (Dates,),
    "movielens": (Histories, Dates, Sampling),
}
"""The groups of options that apply to each format."""


@dataclass(frozen=True)
class ImportOptions(RowLayout, TableLayout, SoleEvent, Rewarding, Liking, Histories, Dates, Sampling, Reporting):
    """The options of `import_log`."""

    source: Source | list[Source]
    output: str | os.PathLike[str] | None = None
    _: KW_ONLY
    format: str = "table"
    tables: Mapping[str, Source] | None = option(
        None, "A lookup table to add.", "NAME=FILE", names=("--table",), kind=list[str], parse=spellings.file_by_name
    )
