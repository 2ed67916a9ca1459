"""The unnesting of a log with a row for each slate into one with a row for each action."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rankstream.offline.data.column_types import share_of_times
from rankstream.offline.data.database import literal
from rankstream.offline.data.sheet import Column, Form, Sheet, form_of
from rankstream.offline.importers.roles import Roles

_HISTORY = re.compile(r"histor|recent|previous|past|viewed|seen|liked|skipped", re.IGNORECASE)
_PROSE = re.compile(r"query|search|keyword|text", re.IGNORECASE)
_SEVERAL = re.compile(r"(s|shown|slate|list|ranking)$", re.IGNORECASE)
_PRINTED_ITEM = literal(r"""'[^']*'|"(?:[^"\\]|\\.)*"|[^\s,\[\]{}]+""")


class Unnested(NamedTuple):
    """A sheet with a row for each action."""

    sheet: Sheet
    listed: frozenset[str] = frozenset()
    """The names of the columns that were lists with an item for each action. There are none if it had no slates."""
    counts: Mapping[str, int] = {}


class _List(NamedTuple):
    """SQL for a list with an item for each action, and the items' form."""

    sql: str
    form: Form


def with_printed_lists(sheet: Sheet, roles: Roles) -> Sheet:
    """A sheet with JSON arrays in the columns that hold lists as Python, NumPy or PostgreSQL print them."""

    def parsed(column: Column) -> Column:
        if column.form not in ("written", "string") or column in roles.text:
            return column
        cell = f"nullif({column.sql}::VARCHAR, '')"
        is_list = rf"{cell} SIMILAR TO '\[[^\[{{]*\]|\{{[^:{{]*\}}'"
        if sheet.has(f"NOT {is_list}") or not sheet.has(f"NOT json_valid({cell})"):
            return column
        item = "if(json_valid(item), item::JSON, to_json(trim(item, chr(39))))"
        items = f"list_transform(regexp_extract_all({cell}, {_PRINTED_ITEM}), lambda item: {item})"
        return Column(column.name, f"to_json({items})::VARCHAR", "nested", key=column.key)

    return replace(sheet, columns=list(map(parsed, sheet.columns)))


def unnest_slates(sheet: Sheet, roles: Roles) -> Unnested:
    """A row for each action of a sheet whose actions are lists. Lists that are as long describe single actions."""
    return _Slates(sheet, roles).unnest()


class _Slates:
    """One such unnesting."""

    def __init__(self, sheet: Sheet, roles: Roles) -> None:
        self._sheet, self._roles, self._action = sheet, roles, roles.single["action"]
        self._is_joined = not self._is_array(self._action)
        """Whether its lists, if it has any, are text with separators."""
        self._shown = self._items(self._action)
        self._counts: dict[str, int] = {}

    def unnest(self) -> Unnested:
        sheet, roles, shown = self._sheet, self._roles, self._shown
        if self._is_joined and not self._joins_ids():
            return Unnested(sheet)
        lists: dict[Column, _List] = {}
        for column in sheet.columns:
            if column in roles.outcomes:
                earned = self._outcome(column)
                if not earned:
                    return Unnested(sheet)
                lists[column] = earned
            elif column == self._action or self._describes_actions(column):
                lists[column] = _List(self._items(column), self._form(column))
        columns = [column if column in lists else self._as_history(column) for column in sheet.columns]
        if not roles.outcomes and not sheet.has(f"list_bool_or([id NOT SIMILAR TO '.+-[01]' FOR id IN {shown}])"):
            # Each id ends in whether it was clicked, as in the MIND data set.
            click = Column("click", "", "number")
            columns.append(click)
            lists[self._action] = _List(f"[id[:-3] FOR id IN {shown}]", "string")
            lists[click] = _List(f"[id[-1] FOR id IN {shown}]", "number")
        self._counts["rows that show nothing, left out"] = sheet.count(f"len({shown}) = 0")
        return Unnested(self._unnested(columns, lists), frozenset(column.name for column in lists), self._counts)

    def _unnested(self, columns: Sequence[Column], lists: Mapping[Column, _List]) -> Sheet:
        select, unnested = [f"place, generate_subscripts({self._shown}, 1) AS item"], []
        for position, column in enumerate(columns):
            if column in lists:
                select.append(f"unnest({lists[column].sql}) AS c{position}")
                unnested.append(Column(column.name, f"c{position}", lists[column].form, key=column.key))
            else:
                select.append(f"{column.sql} AS c{position}")
                unnested.append(column._replace(sql=f"c{position}"))
        query = f"SELECT {', '.join(select)} FROM {self._sheet.table} WHERE len({self._shown}) > 0"
        return replace(self._sheet, table=self._sheet.database.table(query), columns=unnested)

    def _as_history(self, column: Column) -> Column:
        """A column of lists in place of one that is named like a history and joins its ids."""
        if _HISTORY.search(column.name) and self._may_be_joined(column):
            items = self._items(column)
            if self._sheet.has(f"len({items}) > 1"):
                return Column(column.name, f"to_json({items})::VARCHAR", "nested")
        return column

    def _joins_ids(self) -> bool:
        """One id may have spaces too, so the column's name must say so, or else its outcomes."""
        sheet, action, request = self._sheet, self._action, self._roles.single.get("request")
        if action.form not in ("written", "string") or not sheet.has(rf"regexp_matches({action.sql}, '[\s|,;]')"):
            return False
        is_alone = f"count(DISTINCT {request.sql}) > 0.9 * count(*)" if request else "true"
        is_likely = "true" if _SEVERAL.search(action.name) else f"{bool(self._roles.outcomes)} AND {is_alone}"
        query = f"SELECT {is_likely} AND avg(len({self._shown})) > 1.5 FROM {sheet.table}"
        return bool(sheet.database.first(query)[0])

    def _outcome(self, column: Column) -> _List | None:
        """A value for each action, from those or from the ids that earned it. None if the ids are not joined at all."""
        shown, listed = self._shown, self._items(column)
        strays, is_short = self._sheet.count(f"NOT list_has_all({shown}, {listed})"), self._is_short(column)
        if not self._sheet.has(is_short) and (strays or self._sheet.has(f"list_unique({listed}) < len({listed})")):
            return _List(listed, self._form(column))
        if strays > self._sheet.count(f"len({listed}) > 0") / 2:
            if self._is_joined:
                return None
            self._sheet.refuse(is_short, column, "holds neither shown ids nor a value for each of them")
        self._counts[f"rows in which {column.name!r} has an id that was not shown, which is left out"] = strays
        return _List(f"[list_contains({listed}, id)::VARCHAR FOR id IN {shown}]", "boolean")

    def _describes_actions(self, column: Column) -> bool:
        """Raises for a list that is nearly always as long as the slate."""
        is_part = column.key and column.name.rpartition(".")[0] == self._action.name.rpartition(".")[0]
        is_history = _HISTORY.search(column.name) and not is_part and column not in self._roles.used
        if is_history or column in (*self._roles.shared, *self._roles.ignored):
            return False
        if not (self._is_array(column) or self._may_be_joined(column)):
            return False
        rows, aligned = self._sheet.count(), self._sheet.count(f"len({self._items(column)}) = len({self._shown})")
        if aligned > rows / 2 and not self._sheet.has(self._is_short(column)):
            return True
        if aligned >= 0.8 * rows and self._is_array(column):
            problem = "is not as long as the slate, as it is in most rows; mend it, or add it to `shared=`"
            self._sheet.refuse(self._is_short(column), column, problem)
        return False

    def _is_short(self, column: Column) -> str:
        return f"len({self._items(column)}) NOT IN (0, len({self._shown}))"

    def _may_be_joined(self, column: Column) -> bool:
        whole = [*self._roles.text, *map(self._roles.single.get, ("request", "time", "user"))]
        is_text = column.form in ("written", "string") and column not in whole and not _PROSE.search(column.name)
        return self._is_joined and is_text and not self._is_array(column) and share_of_times(self._sheet, column) < 1

    def _is_array(self, column: Column) -> bool:
        is_json, has = f"json_valid({column.json}) AND {column.json} LIKE '[%'", self._sheet.has
        return column.form not in ("number", "boolean", "time") and not has(f"NOT ({is_json})") and has(is_json)

    def _items(self, column: Column) -> str:
        if self._is_array(column):
            return f"""coalesce(from_json({column.json}, '["VARCHAR"]'), [])"""
        return rf"regexp_extract_all(coalesce({column.sql}::VARCHAR, ''), '[^\s|,;]+')"

    def _form(self, column: Column) -> Form:
        return form_of(self._sheet.structure(column.json)[0]) if self._is_array(column) else "written"
