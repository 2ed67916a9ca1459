"""The unnesting of a log with a row for each slate into one with a row for each action."""

import re
from collections import Counter

from rankstream.offline.data.column_types import holds_times
from rankstream.offline.data.database import literal
from rankstream.offline.data.sheet import Column, Form, Sheet, form_of
from rankstream.offline.importers.roles import Roles

_HISTORY = re.compile(r"histor|recent|previous|past|viewed|seen|liked|skipped", re.IGNORECASE)
_PROSE = re.compile(r"query|search|keyword|text", re.IGNORECASE)
_SEVERAL = re.compile(r"(s|shown|slate|list|ranking)$", re.IGNORECASE)
_PRINTED_ITEM = literal(r"""'[^']*'|"(?:[^"\\]|\\.)*"|[^\s,\[\]{}]+""")


def read_printed_lists(sheet: Sheet, roles: Roles) -> None:
    """Makes JSON arrays of the columns that hold lists as Python, NumPy or PostgreSQL print them."""
    for at, column in enumerate(sheet.columns):
        if column.form not in ("written", "string") or column in roles.text:
            continue
        cell = f"nullif({column.sql}::VARCHAR, '')"
        is_list = rf"{cell} SIMILAR TO '\[[^\[{{]*\]|\{{[^:{{]*\}}'"
        if not sheet.has(f"NOT {is_list}") and sheet.has(f"NOT json_valid({cell})"):
            item = "if(json_valid(item), item::JSON, to_json(trim(item, chr(39))))"
            items = f"list_transform(regexp_extract_all({cell}, {_PRINTED_ITEM}), lambda item: {item})"
            sheet.columns[at] = Column(column.name, f"to_json({items})::VARCHAR", "nested", key=column.key)


class Slates:
    """A sheet whose actions are lists, or may be. Lists that are as long describe single actions."""

    def __init__(self, sheet: Sheet, roles: Roles, counts: Counter[str]) -> None:
        self._sheet, self._roles, self._counts, self._action = sheet, roles, counts, roles.single["action"]
        self._is_joined, self._shown = not self._is_array(self._action), self._items(self._action)

    def unnest(self) -> set[str]:
        """Changes the sheet if it has slates, and returns the names of the columns that describe single actions."""
        sheet, roles, shown = self._sheet, self._roles, self._shown
        if self._is_joined and not self._joins_ids():
            return set()
        lists, columns = dict[Column, tuple[str, Form]](), list(sheet.columns)
        for at, column in enumerate(sheet.columns):
            if column in roles.outcomes:
                if not (earned := self._outcome(column)):
                    return set()
                lists[column] = earned
            elif column == self._action or self._describes_actions(column):
                lists[column] = self._items(column), self._form(column)
            elif _HISTORY.search(column.name) and self._may_be_joined(column):
                listed = Column(column.name, f"to_json({self._items(column)})::VARCHAR", "nested")
                columns[at] = listed if sheet.has(f"len({self._items(column)}) > 1") else column
        if not roles.outcomes and not sheet.has(f"list_bool_or([id NOT SIMILAR TO '.+-[01]' FOR id IN {shown}])"):
            # Each id ends in whether it was clicked, as in the MIND data set.
            columns.append(click := Column("click", "", "number"))
            lists |= {self._action: (f"[id[:-3] FOR id IN {shown}]", "string")}
            lists |= {click: (f"[id[-1] FOR id IN {shown}]", "number")}
        self._counts["rows that show nothing, left out"] = self._count(f"len({shown}) = 0")
        cells = (f"unnest({lists[column][0]})" if column in lists else column.sql for column in columns)
        select = ", ".join(f"{cell} AS c{at}" for at, cell in enumerate(cells))
        sheet.table = sheet.database.table(
            f"SELECT place, generate_subscripts({shown}, 1) AS item, {select} FROM {sheet.table} WHERE len({shown}) > 0"
        )
        sheet.columns = [
            Column(column.name, f"c{at}", lists[column][1], key=column.key)
            if column in lists
            else column._replace(sql=f"c{at}")
            for at, column in enumerate(columns)
        ]
        return {column.name for column in lists}

    def _joins_ids(self) -> bool:
        """One id may have spaces too, so the column's name must say so, or else its outcomes."""
        sheet, action, request = self._sheet, self._action, self._roles.single.get("request")
        if action.form not in ("written", "string") or not sheet.has(rf"regexp_matches({action.sql}, '[\s|,;]')"):
            return False
        is_alone = f"count(DISTINCT {request.sql}) > 0.9 * count(*)" if request else "true"
        is_likely = "true" if _SEVERAL.search(action.name) else f"{bool(self._roles.outcomes)} AND {is_alone}"
        query = f"SELECT {is_likely} AND avg(len({self._shown})) > 1.5 FROM {sheet.table}"
        return bool(sheet.database.first(query)[0])

    def _outcome(self, column: Column) -> tuple[str, Form] | None:
        """A value for each action, from those or from the ids that earned it. None if the ids are not joined at all."""
        shown, listed = self._shown, self._items(column)
        strays, is_short = self._count(f"NOT list_has_all({shown}, {listed})"), self._is_short(column)
        if not self._sheet.has(is_short) and (strays or self._sheet.has(f"list_unique({listed}) < len({listed})")):
            return listed, self._form(column)
        if strays > self._count(f"len({listed}) > 0") / 2:
            if self._is_joined:
                return None
            self._sheet.refuse(is_short, column, "holds neither shown ids nor a value for each of them")
        self._counts[f"rows in which {column.name!r} has an id that was not shown, which is left out"] = strays
        return f"[list_contains({listed}, id)::VARCHAR FOR id IN {shown}]", "boolean"

    def _describes_actions(self, column: Column) -> bool:
        """Raises for a list that is nearly always as long as the slate."""
        is_part = column.key and column.name.rpartition(".")[0] == self._action.name.rpartition(".")[0]
        is_history = _HISTORY.search(column.name) and not is_part and column not in self._roles.used
        if is_history or column in (*self._roles.shared, *self._roles.ignored):
            return False
        if not (self._is_array(column) or self._may_be_joined(column)):
            return False
        rows, aligned = self._count("true"), self._count(f"len({self._items(column)}) = len({self._shown})")
        if aligned > rows / 2 and not self._sheet.has(self._is_short(column)):
            return True
        if aligned >= 0.8 * rows and self._is_array(column):
            problem = "is not as long as the slate, as it is in most rows; mend it, or add --shared"
            self._sheet.refuse(self._is_short(column), column, problem)
        return False

    def _is_short(self, column: Column) -> str:
        return f"len({self._items(column)}) NOT IN (0, len({self._shown}))"

    def _may_be_joined(self, column: Column) -> bool:
        whole = [*self._roles.text, *map(self._roles.single.get, ("request", "time", "user"))]
        is_text = column.form in ("written", "string") and column not in whole and not _PROSE.search(column.name)
        return self._is_joined and is_text and not (self._is_array(column) or holds_times(self._sheet, column))

    def _is_array(self, column: Column) -> bool:
        is_json, has = f"json_valid({column.json}) AND {column.json} LIKE '[%'", self._sheet.has
        return column.form not in ("number", "boolean", "time") and not has(f"NOT ({is_json})") and has(is_json)

    def _items(self, column: Column) -> str:
        if self._is_array(column):
            return f"""coalesce(from_json({column.json}, '["VARCHAR"]'), [])"""
        return rf"regexp_extract_all(coalesce({column.sql}::VARCHAR, ''), '[^\s|,;]+')"

    def _form(self, column: Column) -> Form:
        return form_of(self._sheet.structure(column.json)[0]) if self._is_array(column) else "written"

    def _count(self, condition: str) -> int:
        return int(self._sheet.database.first(f"SELECT count(*) FROM {self._sheet.table} WHERE {condition}")[0])
