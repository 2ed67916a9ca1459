"""The grouping of a log's rows into actions and requests, with the fields that hold for a whole request."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import groupby
from operator import itemgetter

from rankstream.features.errors import brief
from rankstream.offline.data.files import DataError
from rankstream.offline.importers.log_file import LogFile

_MOST_STRAYS = 1_000
_FIELDS_A_PASS = 12


class Requests:
    """The tables `actions` and `requests`. A request is a `request` and a `part`, since an id may be used again.

    Both have `time`, `first_row` and the fields, with `f0_differs` and so on for rows that disagree.
    """

    def __init__(self, file: LogFile, counts: Counter[str], shares_user: bool) -> None:
        self._file, self._counts, self._database = file, counts, file.sheet.database
        self.fields = {f"f{at}": column for at, column in enumerate(file.fields)}
        self._parts = self._later_requests()
        row_number = "(place::HUGEINT << 32) + item" if file.listed else "place"
        self._rows = self.with_parts(f"(SELECT *, {row_number} AS row_number FROM {file.table})", "time")
        # Hashes are quicker to compare than text, and DuckDB can keep them on disk.
        hashes = {name: f"if({name} IS NULL, NULL, hash({name}))" for name in self.fields}
        differs = {name: f"min({sql}) <> max({sql})" for name, sql in hashes.items()}
        counted = f"SELECT count(*), count(DISTINCT hash(request, part, action)) FROM {self._rows}"
        rows, actions = self._database.first(counted)
        if rows == actions and "impressions" not in file.roles.single:  # There is nothing to merge, or to delete.
            agreeing = "".join(f", false AS {name}_differs" for name in self.fields)
            self.actions = f"(SELECT *, row_number AS first_row{agreeing} FROM {self._rows})"
        else:
            self.actions = self._grouped(
                self._rows,
                "request, part, action",
                """request, part, action, any_value("user") AS "user", min(time) AS time, min(position) AS position,
                min(row_number) AS first_row, sum(impressions::DOUBLE) AS impressions,
                bool_or(engagement IS NULL) AS is_plain""",
                [f"any_value({name}) AS {name}, {sql} AS {name}_differs" for name, sql in differs.items()],
            )
            (actions,) = self._database.first(f"SELECT count(*) FROM {self.actions}")
        # In a log of events, an action that has only a click's row lacks the fields of an impression's.
        counts_gap = "is_plain" if rows > actions else "true"
        self.requests = self._grouped(
            self.actions,
            "request, part",
            "request, part, min(time) AS time, min(first_row) AS first_row, count(*) AS size",
            [
                f"""any_value({name}) AS {name}, {sql} OR bool_or({name}_differs) AS {name}_differs,
                count({name}) > 0 AND bool_or({counts_gap} AND {name} IS NULL) AS {name}_has_gaps"""
                for name, sql in differs.items()
            ],
        )
        (reused,) = self._database.first(f"SELECT count(*) - count(DISTINCT request) FROM {self._parts}")
        counts["rows"], counts["rows that repeat a request and action, merged"] = rows, rows - actions
        counts["requests that use an earlier one's id, kept apart"] = reused
        sure = [*file.roles.shared, *map(file.roles.single.get, ["request", *["user"] * shares_user])]
        self.shared = [name for name in self.fields if self._is_shared(name, self.fields[name] in sure)]
        for name in (name for name in self.fields if name not in self.shared and rows > actions):
            self._refuse_differences(name, self.actions, "request, part, action", "describes one action")

    def with_parts(self, rows: str, time: str) -> str:
        """SQL for these rows, each with the part of its request that had begun at this time."""
        if not self._database.first(f"SELECT 1 FROM {self._parts} LIMIT 1"):
            return f"(SELECT *, 0 AS part FROM {rows})"
        return f"""(SELECT rows.*, coalesce(part, 0) AS part FROM {rows} AS rows
            ASOF LEFT JOIN {self._parts} AS parts ON parts.request = rows.request AND parts.start <= rows.{time})"""

    def _grouped(self, rows: str, keys: str, common: str, fields: Sequence[str]) -> str:
        """A table with a row for each group. DuckDB cannot group many columns on disk, so it gets a few at a time."""
        shares = [fields[start : start + _FIELDS_A_PASS] for start in range(0, len(fields), _FIELDS_A_PASS)] or [()]
        selects = [", ".join([common, *shares[0]]), *map(", ".join, shares[1:])]
        order = f"ORDER BY {keys}" * (len(selects) > 1)
        first, *others = (
            self._database.table(f"SELECT {select} FROM {rows} GROUP BY {keys} {order}") for select in selects
        )
        return self._database.table(f"FROM {' POSITIONAL JOIN '.join([first, *others])}") if others else first

    def _later_requests(self) -> str:
        """An id that comes back with a list of its own starts another request. Later rows that only earn do not."""
        database, table = self._database, self._file.table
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

    def _is_shared(self, name: str, is_sure: bool) -> bool:
        """Whether it holds for all the actions of each request, apart from a few gaps or stray spellings."""
        column, roles, listed = self.fields[name], self._file.roles, self._file.listed
        if is_sure or (listed and column.name not in listed):
            self._refuse_differences(name, self.requests, "request, part", "is shared")
            return True
        several, differing, gaps, filled = self._database.first(
            f"""SELECT count(*), count(*) FILTER ({name}_differs), count(*) FILTER ({name}_has_gaps), count({name})
            FROM {self.requests} WHERE size > 1"""
        )
        is_text = self._file.types.kind(column) == "text"
        has_few_gaps = not gaps or (is_text and gaps <= filled / 2 and filled > 0.8 * several)
        if listed or roles.shared or not (several and has_few_gaps) or differing > min(_MOST_STRAYS, several / 2):
            return False
        return not differing or (is_text and self._has_only_strays(name))

    def _has_only_strays(self, name: str) -> bool:
        """Mends another case, spacing or punctuation of a request's value, and raises for a likely typing error."""
        query = f"""WITH counts AS (SELECT {name}, count(*) AS n FROM {self._rows} GROUP BY 1)
            SELECT request, part, {name}, any_value(n), min(place) FROM {self._rows} JOIN counts USING ({name})
            SEMI JOIN (FROM {self.requests} WHERE {name}_differs) USING (request, part)
            GROUP BY request, part, {name} ORDER BY request, part, count(*) DESC, any_value(n) DESC, min(place)"""
        groups = [list(rows) for _, rows in groupby(self._database.rows(query), itemgetter(0, 1))]
        strays = [(usual[2], *other[2:]) for usual, *others in groups for other in others]
        typos = [stray for stray in strays if _letters(stray[0]) != _letters(stray[1])]
        if not all(count == 1 and _is_typo(usual, text) for usual, text, count, _ in typos):
            return False
        for usual, text, _, place in typos:
            raise DataError(
                f"{self._file.sheet.place(place)}: column {self.fields[name].name!r} holds for whole requests, but is "
                f"{brief(text)} here and {brief(usual)} in other rows; mend it, or list the shared ones with --shared"
            )
        update = f"UPDATE {self.requests} SET {name} = ? WHERE request = ? AND part = ?"
        for (request, part, usual, *_), *_ in groups:
            self._database.first(update, usual, request, part)
        self._counts[f"stray spellings in {self.fields[name].name!r}, mended"] = len(strays)
        return True

    def _refuse_differences(self, name: str, table: str, keys: str, role: str) -> None:
        if self._database.first(differing := f"FROM {table} WHERE {name}_differs ORDER BY first_row LIMIT 1"):
            (request, first, first_place), (_, other, place), *_ = self._database.rows(
                f"""SELECT request, {name}, min(place) FROM {self._rows} SEMI JOIN ({differing}) USING ({keys})
                WHERE {name} NOT NULL GROUP BY ALL ORDER BY 3"""
            )
            where = self._file.sheet.place
            raise DataError(
                f"{where(place)}: column {self.fields[name].name!r} {role} in request {request!r}, but is "
                f"{brief(other)} here and {brief(first)} at {where(first_place)}; mend it, or add --ignore"
            )


def _letters(text: str) -> str:
    """A word without its case, its spacing and the punctuation around it."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().strip(" .,;!").split())


def _is_typo(usual: str, text: str) -> bool:
    return re.findall(r"\d", usual) == re.findall(r"\d", text) and SequenceMatcher(None, usual, text).ratio() >= 0.75
