"""JSON Schema. The payload is plain JSON, and the algorithm's types check it, so no schema is run or followed."""

import json
from collections.abc import Collection
from typing import Any

import msgspec

from rankstream.models.schemas.schema import HEADER_BYTES, Definition, Schema
from rankstream.models.wire.json_codec import JSON


class JsonSchema(Schema):
    """The `Schema` of JSON Schema."""

    def __init__(self, definition: Definition) -> None:
        self.definition, self._header = definition, definition.id.to_bytes(HEADER_BYTES)

    @staticmethod
    def describe(record_type: Any, name: str) -> str:
        (root,), parts = msgspec.json.schema_components([record_type], ref_template="#/definitions/{name}")
        for part in parts.values():
            part.pop("description", None)  # A docstring would make a new version each time that it is edited.
        schema = parts.pop(root["$ref"].rpartition("/")[2]) | {"title": name, "definitions": parts}
        return json.dumps({"$schema": "http://json-schema.org/draft-07/schema#"} | schema, indent=2)

    def read(self, message: bytes, optional: Collection[str]) -> Any:
        return JSON.load(message[HEADER_BYTES:]).read(Any)

    def write(self, record: Any) -> bytes:
        return self._header + JSON.encode(record)

    def plain(self, message: bytes, optional: Collection[str]) -> bytes:
        return message[HEADER_BYTES:]

    def framed(self, message: bytes) -> bytes:
        return self._header + message if JSON.recognises(message) else super().framed(message)
