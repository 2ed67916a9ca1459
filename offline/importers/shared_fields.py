"""The choice of the fields that hold for a whole request."""

import re
import unicodedata
from collections.abc import Mapping
from difflib import SequenceMatcher
from itertools import groupby
from operator import itemgetter

from rankstream.features.errors import brief
from rankstream.offline.data.files import DataError
from rankstream.offline.data.sheet import Column
from rankstream.offline.importers.log_file import LogFile

_MOST_STRAYS = 1_000


class FieldSurvey:
    """A look at how the fields of a log's `rows` vary within its `requests`."""

    def __init__(self, file: LogFile, fields: Mapping[str, Column], rows: str, requests: str) -> None:
        self._file, self._database = file, file.sheet.database
        self._fields, self._rows, self._requests = fields, rows, requests
        self.counts: dict[str, int] = {}
        """The stray spellings that it has mended."""

    def shared_fields(self, shares_user: bool) -> list[str]:
        """The fields that hold for a whole request."""
        roles = self._file.roles
        sure = [*roles.shared, roles.single.get("request"), roles.single.get("user") if shares_user else None]
        return [name for name, column in self._fields.items() if self._is_shared(name, column in sure)]

    def _is_shared(self, name: str, is_sure: bool) -> bool:
        """Whether it holds for all the actions of each request, apart from a few gaps or stray spellings."""
        column, roles, listed = self._fields[name], self._file.roles, self._file.listed
        if is_sure or (listed and column.name not in listed):
            self.refuse_differences(name, self._requests, "request, part", "is shared")
            return True
        several, differing, gaps, filled = self._database.first(
            f"""SELECT count(*), count(*) FILTER ({name}_differs), count(*) FILTER ({name}_has_gaps), count({name})
            FROM {self._requests} WHERE size > 1"""
        )
        is_text = self._file.types.kind(column) == "text"
        has_few_gaps = not gaps or (is_text and gaps <= filled / 2 and filled > 0.8 * several)
        if listed or roles.shared or not (several and has_few_gaps) or differing > min(_MOST_STRAYS, several / 2):
            return False
        return not differing or (is_text and self._has_only_strays(name))

    def _has_only_strays(self, name: str) -> bool:
        """Whether values differ only in case, spacing or punctuation, which it mends. It raises for a likely typo."""
        query = f"""WITH counts AS (SELECT {name}, count(*) AS n FROM {self._rows} GROUP BY 1)
            SELECT request, part, {name}, any_value(n), min(place) FROM {self._rows} JOIN counts USING ({name})
            SEMI JOIN (FROM {self._requests} WHERE {name}_differs) USING (request, part)
            GROUP BY request, part, {name} ORDER BY request, part, count(*) DESC, any_value(n) DESC, min(place)"""
        groups = [list(rows) for _, rows in groupby(self._database.rows(query), itemgetter(0, 1))]
        strays = [(usual[2], *other[2:]) for usual, *others in groups for other in others]
        typos = [stray for stray in strays if _letters(stray[0]) != _letters(stray[1])]
        if not all(count == 1 and _is_typo(usual, text) for usual, text, count, _ in typos):
            return False
        for usual, text, _, place in typos:
            raise DataError(
                f"{self._file.sheet.place(place)}: column {self._fields[name].name!r} holds for whole requests, but is "
                f"{brief(text)} here and {brief(usual)} in other rows; mend it, or list the shared ones in `shared=`"
            )
        update = f"UPDATE {self._requests} SET {name} = ? WHERE request = ? AND part = ?"
        for (request, part, usual, *_), *_ in groups:
            self._database.first(update, usual, request, part)
        self.counts[f"stray spellings in {self._fields[name].name!r}, mended"] = len(strays)
        return True

    def refuse_differences(self, name: str, table: str, keys: str, role: str) -> None:
        """Raise `DataError` if the rows of one group of a table disagree on a field."""
        differing = f"FROM {table} WHERE {name}_differs ORDER BY first_row LIMIT 1"
        if self._database.first(differing):
            (request, first, first_place), (_, other, place), *_ = self._database.rows(
                f"""SELECT request, {name}, min(place) FROM {self._rows} SEMI JOIN ({differing}) USING ({keys})
                WHERE {name} NOT NULL GROUP BY ALL ORDER BY 3"""
            )
            where = self._file.sheet.place
            raise DataError(
                f"{where(place)}: column {self._fields[name].name!r} {role} in request {request!r}, but is "
                f"{brief(other)} here and {brief(first)} at {where(first_place)}; mend it, or add it to `ignore=`"
            )


def _letters(text: str) -> str:
    """A word without its case, its spacing and the punctuation around it."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().strip(" .,;!").split())


def _is_typo(usual: str, text: str) -> bool:
    return re.findall(r"\d", usual) == re.findall(r"\d", text) and SequenceMatcher(None, usual, text).ratio() >= 0.75
