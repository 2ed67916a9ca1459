"""The OpenAPI description of the HTTP routes, from the algorithms' own types."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.formats.json_codec import JSON
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.messages.feedback import Feedback
from rankstream.ranking.messages.limits import MAX_ACTIONS, MAX_ID_LENGTH, MAX_SLOTS
from rankstream.ranking.messages.requests import NoShared, OpenRequest, Request, Slot
from rankstream.ranking.messages.responses import Problem, Response
from rankstream.ranking.prediction import Prediction

_JSON = JSON.content_type

Schema = dict[str, Any]
_NULL = {"type": "null"}
_ID = {
    "anyOf": [
        {"type": "string", "maxLength": MAX_ID_LENGTH},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**64 - 1},
    ]
}
_MILLISECONDS = {"type": "number", "minimum": 0, "exclusiveMaximum": 10**14}
_SECONDS = {"minimum": 10**8, "exclusiveMaximum": 10**11}
_TIME = {"anyOf": [_MILLISECONDS | {"not": _SECONDS}, {"type": "string", "format": "date-time"}, _NULL]}
_FAILURES = {
    400: "The body does not fit the schema. The message names the field.",
    401: "The bearer token is missing or wrong.",
    403: "The request comes from another site's page.",
    404: "There is no such algorithm, model or table.",
    408: "The body was too slow.",
    409: "The body fits the schema, but cannot be used: two actions have one id, say.",
    413: "The body is over 8 MiB.",
    500: "The model failed.",
    503: "The server is overloaded, starting or stopping.",
}


class Failure(msgspec.Struct):
    """The body of an HTTP error."""

    error: Problem


class ServedModel(msgspec.Struct):
    """One entry of `/models`."""

    model: str
    algorithm: str
    version: str
    parameters: str
    label: str
    kind: str
    meaning: str
    classes: tuple[str, ...] | None
    features: list[str]


def describe(algorithms: Sequence[Algorithm], models: Sequence[str], needs_token: bool) -> Schema:
    """The OpenAPI document of a server with these algorithms and models."""
    outputs = (Response, Prediction, list[ServedModel], Failure)
    (response, prediction, served, failure), components = _schemas(outputs, "")
    (feedback,), parts = _schemas([Feedback], "", inputs=True)
    parts["Feedback"]["properties"] |= {
        "request": {"anyOf": [_ID, _NULL]},
        "action": _ID,
        "id": {"anyOf": [_ID, _NULL]},
        "timestamp": _TIME,
    }
    parts["Feedback"]["anyOf"] = [{"required": ["request"]}, {"required": ["keys"]}]
    components |= parts
    requests, records = [], []
    for algorithm in algorithms:
        request, record, parts = _inputs(algorithm, [other.name for other in algorithms])
        requests.append(request)
        records.append(record)
        components |= parts

    def operation(summary: str, body: Schema | None, status: int, result: Schema | None) -> Schema:
        responses = {
            str(code): {"description": text, "content": {_JSON: {"schema": failure}}}
            for code, text in _FAILURES.items()
        }
        responses[str(status)] = {"description": summary} | ({"content": {_JSON: {"schema": result}}} if result else {})
        note = f"A body may also be MessagePack, and is then answered as {MSGPACK.content_type}."
        given = (
            {"requestBody": {"description": note, "required": True, "content": {_JSON: {"schema": body}}}}
            if body
            else {}
        )
        return {"summary": summary, "responses": responses, **given}

    names = {"type": "string", "enum": list(dict.fromkeys(algorithm.name for algorithm in algorithms))}
    parameters = [
        {
            "name": "model",
            "in": "path",
            "required": True,
            "schema": {"type": "string"} | ({"enum": models} if models else {}),
        },
        {
            "name": "algorithm",
            "in": "query",
            "description": "Needed where two have a model of that name.",
            "schema": names,
        },
    ]
    tables = sorted({table.name for algorithm in algorithms for table in algorithm.live_tables})
    rows = {
        "parameters": [
            {"name": "table", "in": "path", "required": True, "schema": {"type": "string", "enum": tables}},
            {"name": "key", "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}},
        ],
        "put": operation("The row is stored.", {"type": "object"}, 202, None),
        "delete": operation("The row's deletion is stored.", None, 202, None),
    }
    predict = operation("One model's prediction for one record.", _any_of(records), 200, prediction)
    return {
        "openapi": "3.1.0",
        "info": {"title": f"rankstream: {', '.join(map(str, algorithms))}", "version": version("rankstream")},
        "paths": {
            "/rank": {"post": operation("A ranking, which may be degraded.", _any_of(requests), 200, response)},
            "/feedback": {"post": operation("The event is stored.", feedback, 202, None)},
            "/predict/{model}": {"post": predict | {"parameters": parameters}},
            "/models": {"get": operation("The models that serve.", None, 200, served)},
            **({"/tables/{table}/{key}": rows} if tables else {}),
        },
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if needs_token else [],
    }


def _any_of(schemas: list[Schema]) -> Schema:
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}


def _schemas(types: Sequence[Any], prefix: str, inputs: bool = False) -> tuple[Sequence[Schema], dict[str, Schema]]:
    schemas, components = msgspec.json.schema_components(types, ref_template=f"#/components/schemas/{prefix}{{name}}")
    for schema in components.values() if inputs else ():
        # Null for a field that has a default means that default.
        for name in schema.get("properties", {}).keys() - set(schema.get("required", ())):
            schema["properties"][name] = {"anyOf": [schema["properties"][name], _NULL]}
    return schemas, {prefix + name: schema for name, schema in components.items()}


def _inputs(algorithm: Algorithm, served_names: Sequence[str]) -> tuple[Schema, Schema, dict[str, Schema]]:
    """Its request, its record for a prediction, and the schemas that they refer to."""
    graph, alone = algorithm.graph, len(set(served_names)) == 1
    title = algorithm.name if served_names.count(algorithm.name) == 1 else f"{algorithm.name}.{algorithm.version}"
    prefix = title.encode("punycode").decode().rstrip("-").replace("+", "_") + "."
    parts = (graph.shared_type or NoShared, graph.action_type, graph.slot_type or Slot)
    request_type: Any = OpenRequest if graph.declared_candidates else Request
    references, components = _schemas([request_type[parts], *parts], prefix, inputs=True)
    names = [reference["$ref"].rpartition("/")[2] for reference in references]
    request, shared, action = components.pop(names[0]), components[names[1]], components[names[2]]
    needs_shared = ["shared"] if shared.get("required") else []
    context = {"shared": references[1] if needs_shared else {"anyOf": [references[1], _NULL]}}
    request["properties"] |= context | {
        "id": _ID,
        "actions": request["properties"]["actions"] | {"maxItems": MAX_ACTIONS},
        "slots": {"anyOf": [{"type": "array", "items": references[3], "maxItems": MAX_SLOTS}, _NULL]},
        "timestamp": _TIME,
        "algorithm": {"enum": [algorithm.name, None] if alone else [algorithm.name]},
    }
    request |= {
        "title": f"Request for {title}",
        "required": ["id", *["actions"] * (not graph.declared_candidates), *needs_shared, *["algorithm"] * (not alone)],
    }
    record = action | {
        "properties": action["properties"] | context | {"id": {"anyOf": [action["properties"]["id"], _NULL]}},
        "required": [*(name for name in action["required"] if name != "id"), *needs_shared],
    }
    return request, record, components
