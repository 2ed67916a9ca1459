"""The importer of rows of a user and an item, with no slates. Each row becomes an example that has no actions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow

from rankstream.features.graph.counters import IMPRESSION
from rankstream.offline.data.column_types import MISSING, Kind, Types, is_among
from rankstream.offline.data.database import literal, scratch_database
from rankstream.offline.data.delimited import plain_name
from rankstream.offline.data.files import DataError
from rankstream.offline.data.sheet import Column, Sheet
from rankstream.offline.data.sheet_files import read_sheet
from rankstream.offline.importers.roles import USUAL_NAMES, Columns, field_name, missing_role, time_columns
from rankstream.offline.importers.writer import write_data
from rankstream.offline.progress import Progress

LAST_ITEMS = "examples before the users' last items"
_NAMES = {
    "user": (*USUAL_NAMES["user"], "member_id client_id account_id"),
    "action": (USUAL_NAMES["action"][0], "product movie_id article_id book_id track_id stock_code asin"),
    "time": USUAL_NAMES["time"],
    "request": ("session_id session", "order_id order_no order_number order invoice_no invoice basket_id"),
    "outcome": ("event event_type event_name behavior", "rating stars"),
}
_NO_ATTRIBUTE = "left out, since it differs within an item or never varies; a table of items can hold it"
_LIKED_FROM = 0.75
"""The share of the ratings' range from which a rating is a like. On a scale of five, that is 4."""


class _Roles(NamedTuple):
    user: Column
    action: Column
    time: Column | None
    outcome: Column | None
    request: Column | None
    """The order or the session, which stands in for a guest."""


def import_interactions(
    sources: Sequence[Path], output: Path, options: Columns, event: str | None, history: int, progress: Progress
) -> dict[str, Any]:
    """Write a data directory, and return what each column became, with counts of what was read.

    `event` names the rows' event, where no column does.
    """
    with scratch_database() as database:
        progress("reading rows", 0, None)
        usual_names = [name for tiers in _NAMES.values() for tier in tiers for name in tier.split()]
        sheet = read_sheet(database, sources, [*options.names, *usual_names])
        roles = _find_roles(sheet, options)
        kinds: dict[str, Kind] = {column.name: "text" for column in (roles.user, roles.action, roles.request) if column}
        types = Types(sheet, kinds | ({roles.time.name: "time"} if roles.time else {}), options.conventions)
        event_cell, meaning = _event_cell(sheet, types, roles.outcome, event)
        table = _typed_table(sheet, types, roles, event_cell)
        counts = Counter[str]()
        examples = _examples(database.rows(_by_user(table)), history, options.rewards, counts)
        in_order = _in_order(sheet, examples, is_timed=roles.time is not None, counts=counts)
        attributes = _item_attributes(sheet, roles, options)
        items = _items(sheet, types.values(roles.action), attributes, options)
        written = write_data(output, in_order, {"items": items} if attributes else {}, progress)
    became = {column.name: "a column of the table items" for column in attributes}
    became |= {column.name: role for role, column in roles._asdict().items() if column}
    became |= {roles.request.name: "the user, for a guest"} if roles.request else {}
    became |= {sheet[name].name: "left out" for name in options.ignored}
    columns = {column.name: became.get(column.name, _NO_ATTRIBUTE) for column in sheet.columns}
    columns[roles.outcome.name if roles.outcome else "(each row)"] = meaning
    return dict(+counts) | written | {"columns": columns}


def _find_roles(sheet: Sheet, options: Columns) -> _Roles:
    if len(options.outcomes) > 1:
        raise DataError("interactions have one column of events or of ratings, so give one `outcome=`")
    named = {"user": options.user, "action": options.action, "time": options.time, "request": options.request}
    named["outcome"] = next(iter(options.outcomes), None)
    found = {role: sheet[name] for role, name in named.items() if name}
    ignored = [sheet[name] for name in options.ignored]
    for role in (role for role in _NAMES if role not in found):
        free = [column for column in sheet.columns if column not in (*found.values(), *ignored)]
        tiers = (set(map(plain_name, tier.split())) for tier in _NAMES[role])
        by_tier = ([column for column in free if plain_name(column.name) in names] for names in tiers)
        columns = next(filter(None, by_tier), None) or (time_columns(sheet, free) if role == "time" else [])
        if len(columns) > 1 and role != "request":
            choices = " or ".join(repr(column.name) for column in columns)
            raise DataError(f"{sheet.path}: the {role} could be {choices}; add `{role}=`")
        if columns:
            found[role] = columns[0]
    for role in ("user", "action"):
        if role not in found:
            raise missing_role(sheet, role)
    for column, count in Counter(found.values()).most_common(1):
        if count > 1:
            raise DataError(f"the column {column.name!r} is given two roles")
    return _Roles(found["user"], found["action"], found.get("time"), found.get("outcome"), found.get("request"))


def _event_cell(sheet: Sheet, types: Types, column: Column | None, event: str | None) -> tuple[str, str]:
    """SQL for each row's event, which is NULL for a low rating; and the same in words."""
    if column is None:
        return literal(event or "click"), f"the event {event or 'click'}"
    cell = types.values(column, required=True)
    if types.kind(column) != "number":
        if event:
            raise DataError(f"{sheet.path}: the column {column.name!r} names the events, so leave out `event=`")
        sheet.refuse(f"trim({cell}) = ''", column, "is empty")
        return f"lower(trim(({cell})::VARCHAR))", "the event"
    lowest, highest = sheet.database.first(f"SELECT min({cell}), max({cell}) FROM {sheet.table}")
    least = lowest + _LIKED_FROM * (highest - lowest)
    (least,) = sheet.database.first(f"SELECT min({cell}) FROM {sheet.table} WHERE {cell} >= {least}")
    meaning = f"the event {event or 'like'} from {least:g} up, and shared.disliked below that"
    return f"CASE WHEN {cell} >= {least} THEN {literal(event or 'like')} END", meaning


def _typed_table(sheet: Sheet, types: Types, roles: _Roles, event_cell: str) -> str:
    def known(column: Column | None) -> str:
        cell = f"({types.identifiers(column)})" if column else "NULL::VARCHAR"
        return f"if({is_among(cell, MISSING)}, NULL, {cell})"

    return sheet.database.table(
        f"""SELECT place, coalesce({known(roles.user)}, 'guest ' || {known(roles.request)}) AS user_id,
            {types.values(roles.action, required=True)} AS item_id,
            {types.values(roles.time, required=True) if roles.time else "NULL"}::BIGINT AS time_ms,
            {event_cell} AS event
        FROM {sheet.table}"""
    )


def _by_user(table: str) -> str:
    """A query for the rows of each user together, oldest first. Those of one time keep the file's order."""
    return f"""SELECT user_id, item_id, time_ms, event, row_number() OVER (ORDER BY place) AS number
        FROM {table} ORDER BY user_id, time_ms, place"""


def _examples(
    rows: Iterator[Any], history_size: int, rewards: Mapping[str, float], counts: Counter[str]
) -> Iterator[list[dict[str, Any]]]:
    """The examples of each user. A row with neither a user nor an order has no history."""
    values = {event.casefold(): value for event, value in rewards.items()} | {IMPRESSION: 0}
    for user, of_user in groupby(rows, itemgetter(0)):
        examples, history, disliked = list[dict[str, Any]](), list[str](), list[str]()
        for _, item, time_ms, event, number in of_user:
            if event is None:
                counts["low ratings, which make no example"] += 1
                disliked = [*disliked, item][-history_size:] if user and history_size else []
                continue
            value = values.get(event.casefold(), 1)
            if not value:
                counts["rows that are worth nothing, left out"] += 1
                continue
            shared = {"user": user, "history": history} | ({"disliked": disliked} if disliked else {})
            outcome = {"action": item, "event": event} | ({} if value == 1 else {"value": value})
            times = {} if time_ms is None else {"timestamp": time_ms}
            if history and time_ms is not None and time_ms == examples[-1]["timestamp"]:
                counts["rows at the time of the user's previous one, which backtests skip"] += 1
                times["tied"] = True
            examples.append({"id": number, **times, "shared": shared, "outcomes": [outcome]})
            history = [*history, item][-history_size:] if user and history_size else []
        counts["users" if user else "rows with no user"] += 1 if user else len(examples)
        yield examples


def _in_order(
    sheet: Sheet, by_user: Iterator[list[dict[str, Any]]], is_timed: bool, counts: Counter[str]
) -> Iterator[dict[str, Any]]:
    """The examples by time. With no times, each user's latest come last, so that a backtest holds those out."""

    def keyed() -> Iterator[tuple[int, int, bytes]]:
        for examples in by_user:
            for position, example in enumerate(examples):
                steps_to_end = len(examples) - 1 - position
                counts[LAST_ITEMS] += not is_timed and steps_to_end > 0
                yield example["timestamp"] if is_timed else -steps_to_end, example["id"], msgspec.json.encode(example)

    table = sheet.database.load(keyed(), clock="int64", number="int64", example="large_binary")
    for (example,) in sheet.database.rows(f"SELECT example FROM {table} ORDER BY clock, number"):
        yield msgspec.json.decode(example)


def _item_attributes(sheet: Sheet, roles: _Roles, options: Columns) -> list[Column]:
    """The other columns that vary, and never within one item."""
    others = [column for column in sheet.columns if column not in (*roles, *map(sheet.find, options.ignored))]
    attributes = []
    for column in others:
        cell = f"nullif({column.sql}::VARCHAR, '')"
        most_of_an_item, distinct = sheet.database.first(
            f"""SELECT max(kinds), count(DISTINCT example) FROM (
                SELECT count(DISTINCT {cell}) AS kinds, min({cell}) AS example
                FROM {sheet.table} GROUP BY {roles.action.sql})"""
        )
        if most_of_an_item == 1 and distinct > 1 and column.form != "nested":
            attributes.append(column)
    return attributes


def _items(sheet: Sheet, item_cell: str, attributes: Sequence[Column], options: Columns) -> Any:
    types = Types(sheet, {}, options.conventions, lenient=True)
    cells = "".join(f", min({types.values(column)})" for column in attributes)
    batches = sheet.database.batches(
        f"SELECT {item_cell} AS item{cells} FROM {sheet.table} GROUP BY 1 ORDER BY 1", 2**16
    )
    names = ["item", *(field_name(column.name) for column in attributes)]
    return pyarrow.Table.from_batches(batches).rename_columns(names) if attributes else None
