"""A log's file as a typed table, with a row for each action or event."""

import re
from collections import Counter
from collections.abc import Sequence

from rankstream.features.columns.values import NO, YES
from rankstream.features.graph.counters import IMPRESSION
from rankstream.offline.data.column_types import MISSING, Kind, Types, is_among
from rankstream.offline.data.database import literal
from rankstream.offline.data.files import DataError
from rankstream.offline.data.sheet import Column, Sheet
from rankstream.offline.importers.rewards import price
from rankstream.offline.importers.roles import Columns, Roles, field_name
from rankstream.offline.importers.slates import Slates, read_printed_lists

_KINDS: dict[str, Kind] = {"request": "text", "action": "text", "time": "time", "position": "number"}
_KINDS |= {"impressions": "number"}
_COUNT_NAME = re.compile(r"^(n|num|total)[\W_]|(s|count|cnt)$", re.IGNORECASE)


class LogFile:
    """One file of a log.

    `table` has `place`, `item`, a column for each role, and the `fields` as `f0`, `f1` and so on.

    It also has `event0`, `value0` and `time0` for the first outcome and so on, and `engagement`, which names the first
    that earned something. With `event`, each row of the file is such an event, and it has no fields.
    """

    def __init__(self, sheet: Sheet, options: Columns, event: str | None = None, others: Sequence[Sheet] = ()) -> None:
        self.sheet, self._options, self.counts = sheet, options, Counter[str]()
        self.words: set[str] = set()
        """The words that `--reward` could price."""
        Roles(sheet, options, event, others)  # It opens the nested columns, which may replace some that it has found.
        (roles := Roles(sheet, options, event, others)).require("action")
        read_printed_lists(sheet, roles)
        self._drop_other_events(roles := Roles(sheet, options, event, others))
        self.listed = Slates(sheet, roles, self.counts).unnest()
        self.roles = roles = Roles(sheet, options, event, others)
        query = roles.single.get("request")
        is_query = query and field_name(query.name) in ("query", "search_term", "keyword")
        if is_query and self.listed and not (event or others):
            del roles.single["request"]  # Each slate is a request, though the same query comes again.
        if not event:
            roles.require(*["request"] * (not self.listed), *["outcome"] * (not others))
        times = list(filter(None, roles.outcome_times.values()))
        fixed = dict.fromkeys((column.name for column in (*roles.text, *roles.ignored)), _KINDS["request"])
        fixed |= {column.name: _KINDS[role] for role, column in roles.single.items() if role != "user"}
        fixed |= {column.name: "time" for column in times}
        self.types = types = Types(sheet, fixed, options.conventions)
        fixed |= {column.name: self._kind_of_outcome(column) for column in roles.outcomes}
        left_out = [column for column in (*roles.used, *roles.ignored, *times) if not (is_query and column == query)]
        self.fields = [] if event else [column for column in sheet.columns if column not in left_out]
        fixed |= {column.name: "text" for column in sheet.columns if event and column not in (*roles.used, *times)}

        select = {"request": "NULL::VARCHAR" if event else "place::VARCHAR", "user": "NULL::VARCHAR"}
        select |= dict.fromkeys(("time", "position", "impressions"), "NULL::BIGINT")
        for role, column in roles.single.items():
            select[role] = types.values(column, required=role not in ("user", "position"))
        user = f"({select['user']})::VARCHAR"
        select["user"] = f"if({is_among(user, MISSING)}, NULL, {user})"
        select |= {f"f{at}": types.values(column) for at, column in enumerate(self.fields)}
        outcomes = [self._outcome(column, name) for column, name in roles.outcomes.items()]
        outcomes = outcomes or ([self._row_as_event(event)] if event else [])
        for at, outcome in enumerate(outcomes):
            select |= zip((f"event{at}", f"value{at}", f"time{at}"), outcome, strict=True)
        self.outcomes = range(len(outcomes))
        earned = (
            f"CASE WHEN value{at} <> 0 AND event{at} <> '{IMPRESSION}' THEN event{at} END" for at in self.outcomes
        )
        engagement = ", ".join(() if "impressions" in roles.single else earned) or "NULL::VARCHAR"
        typed = ", ".join(f'({sql}) AS "{name}"' for name, sql in select.items())
        self.table = sheet.database.table(
            f"SELECT *, coalesce({engagement}) AS engagement FROM (SELECT place, item, {typed} FROM {sheet.table})"
        )
        if "position" in roles.single:
            lacking = (
                f"(place, item) IN (SELECT place, item FROM {self.table} WHERE position IS NULL AND engagement IS NULL)"
            )
            sheet.refuse("false" if event else lacking, roles.single["position"], "is empty")
        if not (event or sheet.database.first(f"SELECT 1 FROM {self.table} LIMIT 1")):
            raise DataError(f"{sheet.path} has no rows")

    def events(self) -> str:
        """SQL for a row for each outcome that is worth something or names an impression."""
        parts = (
            f"""SELECT place, request, "user", action, time AS row_time, coalesce(time{at}, time) AS time,
                event{at} AS event, value{at}::DOUBLE AS value FROM {self.table} WHERE value{at} <> 0"""
            for at in self.outcomes
        )
        return " UNION ALL ".join(parts)

    def counted_events(self) -> list[str]:
        """The events whose columns hold counts: they are named like `clicks` or `click_count`, and go above 1."""
        return [
            event
            for column, event in self.roles.outcomes.items()
            if _COUNT_NAME.search(column.name) and self.sheet.has(f"try_cast({column.sql} AS DOUBLE) > 1")
        ]

    def _drop_other_events(self, roles: Roles) -> None:
        """Those that name no action, such as a search, and that the user has priced at 0."""
        words = tuple(word.lower() for word, value in self._options.rewards.items() if not value)
        for column in roles.outcomes if words else ():
            lacks_action = f"coalesce({roles.single['action'].sql}::VARCHAR, '') = ''"
            condition, table = f"{lacks_action} AND {is_among(f'{column.sql}::VARCHAR', words)}", self.sheet.table
            (count,) = self.sheet.database.first(f"SELECT count(*) FROM {table} WHERE {condition}")
            self.counts["rows with no action and no worth, left out"] += count
            self.sheet.table = f"(FROM {table} WHERE NOT coalesce({condition}, false))"

    def _kind_of_outcome(self, column: Column) -> Kind:
        if column.form == "nested":
            raise DataError(f"the outcome column {column.name!r} must hold numbers, booleans or the names of events")
        looks = (
            {look.look for look in self.types.looks(column)} if column.form in ("written", "string") else {column.form}
        )
        prices_numbers = any(map(_is_number, self._options.rewards))
        return "time" if looks == {"time"} else "number" if looks == {"number"} and not prices_numbers else "text"

    def _outcome(self, column: Column, event: str) -> tuple[str, str, str]:
        """SQL for a row's event, its value and its own time."""
        rewards, values = self._options.rewards, self.types.values(column)
        self.words.add(event.lower())
        worth = next((value for word, value in rewards.items() if word.lower() == event.lower()), 1)
        time = self.types.values(time_column) if (time_column := self.roles.outcome_times[column]) else "NULL::BIGINT"
        if self.types.kind(column) == "time":
            return literal(event), f"if({values} IS NULL, 0, {worth!r})", values
        if self.types.kind(column) == "number":
            return literal(event), f"({values})::DOUBLE * {worth!r}", time
        words = dict(
            self.sheet.database.rows(
                f"SELECT trim({values}), count(*) FROM {self.sheet.table} WHERE {values} NOT NULL GROUP BY 1"
            )
        )
        self.words.update(map(str.lower, words))
        names, amounts = [], []
        for word, value in price(words, rewards, f"{self.sheet.path}: the outcome column {column.name!r}").items():
            is_amount = word.lower() in (*YES, *NO) or _is_number(word)
            names.append(f"WHEN {literal(word)} THEN {literal(event if is_amount else word.lower())}")
            amounts.append(f"WHEN {literal(word)} THEN {value * (worth if is_amount else 1)!r}::DOUBLE")
        name, amount = (f"CASE trim({values}) WHEN NULL THEN NULL {' '.join(cases)} END" for cases in (names, amounts))
        return f"{name}::VARCHAR", f"{amount}::DOUBLE", time

    def _row_as_event(self, event: str) -> tuple[str, str, str]:
        (count,) = self.sheet.database.first(f"SELECT count(*) FROM {self.sheet.table}")
        self.words.add(event.lower())
        return (
            literal(event),
            repr(price({event: count}, self._options.rewards, str(self.sheet.path))[event]),
            "NULL::BIGINT",
        )


def _is_number(word: str) -> bool:
    return word.lstrip("-").replace(".", "").isdigit()
