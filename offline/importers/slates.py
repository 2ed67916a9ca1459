"""Turns a log with a row for each slate into one with a row for each action."""

import re

from rankstream.offline.data.files import DataError
from rankstream.offline.data.sheet import Column, Form, Sheet, form_of
from rankstream.offline.importers.roles import Roles

_HISTORY = re.compile(r"histor|recent|previous|past|viewed|seen|liked|skipped", re.IGNORECASE)


def unnest(sheet: Sheet, roles: Roles) -> set[str]:
    """Changes the sheet if its actions are lists, and returns the names of the columns that describe single actions.

    Those are the lists that are always as long. An outcome may also list the ids that earned it.
    """
    action, request = roles.single["action"], roles.single.get("request")

    def holds(condition: str) -> bool:
        return bool(sheet.database.first(f"SELECT {condition} FROM {sheet.table}")[0])

    def is_array(column: Column) -> bool:
        is_json = f"json_valid({column.json}) AND {column.json} LIKE '[%'"
        return (
            column.form not in ("number", "boolean", "time")
            and not sheet.has(f"NOT ({is_json})")
            and sheet.has(is_json)
        )

    def items(column: Column) -> str:
        if is_array(column):
            return f"""coalesce(from_json({column.json}, '["VARCHAR"]'), [])"""
        return rf"regexp_extract_all(coalesce({column.sql}::VARCHAR, ''), '[^\s|,;]+')"

    is_joined = not is_array(action)
    if is_joined:
        is_alone = f"count(DISTINCT {request.sql}) > 0.9 * count(*)" if request else "true"
        has_joins = action.form in ("written", "string") and sheet.has(rf"regexp_matches({action.sql}, '[\s|,;]')")
        if not (has_joins and holds(is_alone) and holds(f"avg(len({items(action)})) > 1.5")):
            return set()
    shown, lists, columns = items(action), dict[Column, tuple[str, Form]](), list(sheet.columns)
    for at, column in enumerate(sheet.columns):
        is_text = is_joined and column.form in ("written", "string")
        if column in roles.ignored or not (column in (action, *roles.outcomes) or is_text or is_array(column)):
            continue
        listed, is_history = items(column), column in roles.shared or _HISTORY.search(column.name)
        is_aligned = holds(f"bool_and(len({listed}) = len({shown}))")
        if column in roles.outcomes:
            is_subset = holds(f"bool_and(list_has_all({shown}, {listed}) AND list_unique({listed}) = len({listed}))")
            if is_subset or not is_aligned:
                strays = f"count(*) FILTER (NOT list_has_all({shown}, {listed}))"
                if holds(f"{strays} > count(*) FILTER (len({listed}) > 0) / 2"):
                    if is_joined:
                        return set()  # One action a row, whose id has spaces.
                    raise DataError(
                        f"{sheet.path}: {column.name!r} holds neither shown ids nor a value for each of them"
                    )
                lists[column] = f"list_transform({shown}, lambda id: list_contains({listed}, id)::VARCHAR)", "boolean"
                continue
        if is_aligned and (column in roles.used or not is_history):
            kind = sheet.structure(column.json) if is_array(column) else ["JSON"]
            lists[column] = listed, form_of(kind[0])
        elif is_history and not is_array(column) and holds(f"max(len({listed})) > 1"):
            columns[at] = Column(column.name, f"to_json({listed})::VARCHAR", "nested")
    cells = (f"unnest({lists[column][0]})" if column in lists else column.sql for column in columns)
    select = ", ".join(f"{cell} AS c{at}" for at, cell in enumerate(cells))
    sheet.table = sheet.database.table(
        f"SELECT place, generate_subscripts({shown}, 1) AS item, {select} FROM {sheet.table}"
    )
    sheet.columns = [
        Column(column.name, f"c{at}", lists[column][1], key=column.key)
        if column in lists
        else column._replace(sql=f"c{at}")
        for at, column in enumerate(columns)
    ]
    return {column.name for column in lists}
