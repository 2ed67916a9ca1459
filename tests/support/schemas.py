"""Schemas with no registry, and a client that writes and reads with confluent-kafka's serializers alone."""

import json
import subprocess
import sys

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, json_format, message_factory, struct_pb2

from rankstream.ranking.formats.schemas.catalog import Catalog, schema_class
from rankstream.ranking.formats.schemas.message_types import schema_text
from rankstream.ranking.formats.schemas.schema import Definition

assert struct_pb2


def definition(number, kind, text, role=None, imports=()):
    return Definition(number, kind, schema_class(kind).compiled([*imports, ("own.proto", text)]), role)


def catalog_for(kind, algorithm, roles=("responses", "audits")):
    """The requests' schema has the id 1."""
    catalog = Catalog()
    catalog.add([definition(1, kind, schema_text(kind, "requests", algorithm))])
    catalog.add(definition(2 + at, kind, schema_text(kind, role), role) for at, role in enumerate(roles))
    return catalog


def descriptors(text, folder):
    """The file that protoc makes of a schema, with what that imports."""
    (folder / "own.proto").write_text(text)
    options = ["-I.", "--include_imports", "--descriptor_set_out=own.desc", "own.proto"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options], cwd=folder, check=True)
    return folder / "own.desc"


class SchemaClient:
    def __init__(self, url, folder):
        self.registry, self._folder = SchemaRegistryClient({"url": url}), folder

    def writer(self, kind, text, subject):
        """A function from a dict to a framed message."""
        options = {"subject.name.strategy": lambda *_: subject}
        context = SerializationContext("any", MessageField.VALUE)
        if kind == "PROTOBUF":
            # As text, which is how a registry other than Confluent's gives it back.
            options |= {"auto.register.schemas": False, "use.schema.id": self.register(kind, text, subject)}
            message_class = self._message_class(text)
            header = options["use.schema.id"].to_bytes(5) + b"\0"
            return lambda record: header + json_format.ParseDict(record, message_class()).SerializeToString()
        if kind == "JSON":
            serializer = JSONSerializer(text, self.registry, conf=options)
        else:
            serializer = AvroSerializer(self.registry, text, conf=options)
        return lambda record: serializer(record, context)

    def python_protobuf_writer(self, text, subject):
        """It registers the schema as a descriptor in base64, the form that Confluent's registry gives back."""
        message_class = self._message_class(text)
        serializer = ProtobufSerializer(message_class, self.registry, {"subject.name.strategy": lambda *_: subject})
        context = SerializationContext("any", MessageField.VALUE)
        return lambda record: serializer(json_format.ParseDict(record, message_class()), context)

    def register(self, kind, text, subject):
        return self.registry.register_schema(subject, Schema(text if isinstance(text, str) else json.dumps(text), kind))

    def read(self, message):
        """The format and the content of a framed message."""
        schema = self.registry.get_schema(int.from_bytes(message[:5]))
        if schema.schema_type == "PROTOBUF":
            parsed = ProtobufDeserializer(self._message_class(schema.schema_str))(message)
            return "PROTOBUF", json_format.MessageToDict(parsed, True, preserving_proto_field_name=True)
        if schema.schema_type == "JSON":
            options = {"subject.name.strategy": lambda *_: None}
            return "JSON", JSONDeserializer(None, schema_registry_client=self.registry, conf=options)(message)
        return "AVRO", AvroDeserializer(self.registry)(message)

    def _message_class(self, text):
        files = descriptor_pb2.FileDescriptorSet.FromString(descriptors(text, self._folder).read_bytes()).file
        return message_factory.GetMessages(files)[f"{files[-1].package}.{files[-1].message_type[0].name}"]
