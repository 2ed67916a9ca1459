"""What confluent-kafka's serializers get in place of a registry, so that a pool process never waits for one."""

from typing import Any

from confluent_kafka.schema_registry import RegisteredSchema, Schema, SchemaReference
from confluent_kafka.serialization import MessageField, SerializationContext

from rankstream.ranking.formats.schemas.schema import Definition

CONTEXT = SerializationContext("local", MessageField.VALUE)
SERIALIZER_OPTIONS = {"auto.register.schemas": False, "subject.name.strategy": lambda context, name: "local"}


class LocalRegistry:
    """The few calls of `SchemaRegistryClient` that the serializers make, answered from one definition."""

    def __init__(self, definition: Definition) -> None:
        *imported, (_, text) = definition.files
        self._definition, self._imported = definition, dict(imported)
        self.schema = Schema(text, definition.format, [SchemaReference(name, name, 1) for name in self._imported])

    def config(self) -> dict[str, Any]:
        """The client's properties, of which there are none."""
        return {}

    def get_schema(self, *arguments: Any, **options: Any) -> Schema:
        """The schema, whatever id is asked for."""
        return self.schema

    def get_version(self, subject: str, *arguments: Any, **options: Any) -> RegisteredSchema:
        """A schema that it refers to."""
        return self._registered(subject, Schema(self._imported[subject], self._definition.format))

    def lookup_schema(self, subject: str, schema: Schema, *arguments: Any, **options: Any) -> RegisteredSchema:
        """A schema's entry, which has the definition's id."""
        return self._registered(subject, schema)

    def _registered(self, subject: str, schema: Schema) -> RegisteredSchema:
        return RegisteredSchema(subject=subject, version=1, schema_id=self._definition.id, guid=None, schema=schema)
