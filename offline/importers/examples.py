"""The examples of a plan of an import, whose JSON DuckDB writes."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from rankstream.offline.data.database import literal
from rankstream.offline.importers.plan import ImportPlan

# Each piece of an example starts with a control character that says what it is, since JSON holds none.
_EXAMPLE, _PART, _ACTION, _OUTCOME = "\1", "\2", "\3", "\4"
_OUTCOME_JSON = """'{"action":' || to_json(action) || ',"event":' || to_json(event)
    || if(value = 1, '', ',"value":' || to_json(value)) || if(time <> start, ',"timestamp":' || time, '') || '}'"""


def examples_of(plan: ImportPlan, outcomes: str) -> Iterator[dict[str, Any]]:
    """The examples with the table of their `outcomes`, in order of time, or else of the files' rows."""
    for text in plan.log.sheet.database.texts(_sorted_pieces(plan, outcomes), _EXAMPLE):
        listed, *earned = text.split(_OUTCOME)
        head, *actions = listed.split(_ACTION)
        request, start, shared = head.split(_PART)
        if not actions:
            continue
        example = {"id": msgspec.json.decode(request)}
        if start:
            example["timestamp"] = int(start)
        yield example | {
            "shared": msgspec.Raw(shared),
            "actions": list(map(msgspec.Raw, actions)),
            "outcomes": msgspec.json.decode(f"[{','.join(earned)}]"),
        }


def _sorted_pieces(plan: ImportPlan, outcomes: str) -> str:
    """A query for the head, the actions and the outcomes of each example in turn."""
    database, requests = plan.log.sheet.database, plan.requests
    shared = _json_object(plan, "NULL", requests.shared)
    action_fields = [field for field in requests.fields if field not in requests.shared]
    action = _json_object(plan, """'"id":' || to_json(action)""", action_fields)
    numbered = database.table(
        f"""SELECT request, part, time AS start, {shared} AS shared, first_row AS earliest,
            row_number() OVER (ORDER BY time, if(time IS NULL, first_row, 0), request) AS number
        FROM {requests.requests}"""
    )
    pieces = database.table(
        f"""SELECT number, 0 AS section, 0::DOUBLE AS position, earliest AS first_row,
            concat('{_EXAMPLE}', to_json(request), '{_PART}', start, '{_PART}', shared) AS text
        FROM {numbered}"""
    )
    database.first(
        f"""INSERT INTO {pieces} SELECT number, 1, position, first_row, '{_ACTION}' || {action}
        FROM {requests.actions} JOIN {numbered} USING (request, part)"""
    )
    database.first(
        f"""INSERT INTO {pieces} SELECT number, 2, NULL, 0, '{_OUTCOME}' || {_OUTCOME_JSON}
        FROM {outcomes} JOIN {numbered} USING (request, part)"""
    )
    return f"SELECT text FROM {pieces} ORDER BY number, section, position, first_row, if(section = 2, text, NULL)"


def _json_object(plan: ImportPlan, first_member: str, fields: Iterable[str]) -> str:
    """SQL for a JSON object of some fields. A missing value makes its member NULL, which leaves it out."""
    members = [first_member]
    for field in fields:
        is_json = plan.log.types.kind(plan.requests.fields[field]) == "nested"
        name = literal(msgspec.json.encode(plan.field_names[field]).decode() + ":")
        members.append(f"{name} || {field if is_json else f'to_json({field})'}")
    return f"'{{' || concat_ws(',', {', '.join(members)}) || '}}'"
