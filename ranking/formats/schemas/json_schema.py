"""JSON Schema. The payload is plain JSON, and the algorithm's types check it, so no schema is run or followed."""

import json
from collections.abc import Collection
from typing import Any

import msgspec

from rankstream.ranking.formats.connect_types import ConnectSchema, with_logical_types
from rankstream.ranking.formats.json_codec import JSON
from rankstream.ranking.formats.schemas.schema import HEADER_BYTES, Definition, Schema, header


class JsonSchema(Schema):
    """The `Schema` of JSON Schema."""

    def __init__(self, definition: Definition) -> None:
        self.definition, self._header = definition, header(definition.id)
        _, text = definition.files[-1]
        if '"connect.' in text:
            self.connect_schema = _connect_schema(json.loads(text))

    @staticmethod
    def describe(record_type: Any, name: str) -> str:
        (root,), parts = msgspec.json.schema_components([record_type], ref_template="#/definitions/{name}")
        for part in parts.values():
            part.pop("description", None)  # A docstring would make a new version each time that it is edited.
        schema = parts.pop(root["$ref"].rpartition("/")[2]) | {"title": name, "definitions": parts}
        return json.dumps({"$schema": "http://json-schema.org/draft-07/schema#"} | schema, indent=2)

    def read(self, message: bytes, optional: Collection[str]) -> Any:
        record = JSON.load(message[HEADER_BYTES:]).read(Any)
        return with_logical_types(record, self.connect_schema)

    def write(self, record: Any) -> bytes:
        return self._header + JSON.encode(record)

    def plain(self, message: bytes, optional: Collection[str]) -> bytes:
        return JSON.encode(self.read(message, optional)) if self.connect_schema else message[HEADER_BYTES:]

    def framed(self, message: bytes) -> bytes:
        return self._header + message if JSON.recognises(message) else super().framed(message)


def _connect_schema(schema: Any) -> ConnectSchema:
    """The logical types in a JSON Schema that Connect wrote, which names each in a `title`."""
    if not isinstance(schema, dict):
        return {}
    members = [member for member in schema.get("oneOf", ()) if member.get("type") != "null"]
    if len(members) == 1:
        return _connect_schema(members[0])
    found = {"name": schema.get("title", ""), "parameters": schema.get("connect.parameters")}
    if "items" in schema:
        found["items"] = _connect_schema(schema["items"])
    elif "properties" in schema:
        found["fields"] = [{"field": name, **_connect_schema(field)} for name, field in schema["properties"].items()]
    return found
