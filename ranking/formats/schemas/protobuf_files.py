"""Protobuf's schemas: the text of one for a struct, and the descriptors of those that a registry gives."""

import base64
import importlib
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from msgspec import inspect

from rankstream.features.errors import RankstreamError
from rankstream.ranking.formats.schemas.schema import ARRAYS, NAMESPACE, RECORDS, RecordNames, SchemaFile, alternatives

_VALUE = "google.protobuf.Value"
_SCALARS: dict[type, str] = {
    inspect.BoolType: "bool",
    inspect.IntType: "int64",
    inspect.FloatType: "double",
    inspect.BytesType: "bytes",
    **dict.fromkeys((inspect.StrType, inspect.DateTimeType, inspect.DateType, inspect.UUIDType), "string"),
}
_WELL_KNOWN = ("any", "descriptor", "duration", "empty", "field_mask", "struct", "timestamp", "wrappers")
_COMPILE_TIMEOUT_S = 30


def proto_text(record_type: Any, name: str) -> str:
    """A `.proto` file whose first message is a struct. Fields are numbered in the order of their declaration."""
    root: Any = inspect.type_info(record_type)
    messages: dict[str, str] = {}
    _add_message(root, name, RecordNames({root.cls: name}), messages)
    text = "\n".join(messages.values())
    imports = 'import "google/protobuf/struct.proto";\n\n' * (_VALUE in text)
    return f'syntax = "proto3";\n\npackage {NAMESPACE};\n\n{imports}{text}'


def _add_message(record: Any, name: str, names: RecordNames, messages: dict[str, str]) -> None:
    def single(declared: inspect.Type, *, may_be_null: bool = False) -> str:
        """The type of one value. Whatever Protobuf has no type for is a `Value`, and an id is its text."""
        members, has_null = alternatives(declared)
        if set(map(type, members)) == {inspect.StrType, inspect.IntType}:
            members = [inspect.StrType()]
        if len(members) != 1 or (has_null and not may_be_null):
            return _VALUE
        member = members[0]
        if not isinstance(member, RECORDS):
            return _SCALARS.get(type(member), _VALUE)
        if member.cls not in names:
            _add_message(member, names.add(member.cls), names, messages)
        return names[member.cls]

    messages[name], lines = "", []
    for number, field in enumerate(record.fields, 1):
        members, has_null = alternatives(field.type)
        if len(members) == 1 and isinstance(members[0], ARRAYS):
            kind = f"repeated {single(members[0].item_type)}"
        elif len(members) == 1 and isinstance(members[0], inspect.DictType):
            kind = f"map<string, {single(members[0].value_type)}>"
        else:
            kind = single(field.type, may_be_null=True)
            kind = "optional " * (kind in _SCALARS.values() and (has_null or not field.required)) + kind
        lines.append(f"  {kind} {field.encode_name} = {number};\n")
    messages[name] = f"message {name} {{\n{''.join(lines)}}}\n"


def compiled_files(files: Sequence[SchemaFile]) -> list[SchemaFile]:
    """Each file as a descriptor in base64, after the well-known ones that they import.

    A registry gives the text, which protoc compiles, or that form if a client has registered it so.
    """
    known: dict[str, Any] = {}
    for module in _WELL_KNOWN:
        importlib.import_module(f"google.protobuf.{module}_pb2")
        _add_built_in(f"google/protobuf/{module}.proto", known)
    for module in ("google.type.date_pb2", "google.type.timeofday_pb2", "google.type.money_pb2"):
        _add_built_in(importlib.import_module(module).DESCRIPTOR.name, known)
    importlib.import_module("confluent_kafka.schema_registry.protobuf")  # It loads Confluent's own imports.
    for built_in in ("confluent/meta.proto", "confluent/type/decimal.proto"):
        with suppress(KeyError):
            _add_built_in(built_in, known)
    for name, text in files:
        if name not in known:
            known[name] = _compiled(text, known) if "{" in text or ";" in text else _parsed(text)
            known[name].name = name
    needed = {files[-1][0]}
    for name, file in reversed(known.items()):
        needed.update(file.dependency if name in needed else ())
    return [(name, base64.b64encode(f.SerializeToString()).decode()) for name, f in known.items() if name in needed]


def _add_built_in(name: str, known: dict[str, Any]) -> None:
    file = descriptor_pool.Default().FindFileByName(name)
    for imported in file.dependencies:
        _add_built_in(imported.name, known)
    known.setdefault(name, FileDescriptorProto.FromString(file.serialized_pb))


def _parsed(text: str) -> Any:
    return FileDescriptorProto.FromString(base64.b64decode(text))


def _compiled(text: str, known: dict[str, Any]) -> Any:
    """It runs in an empty folder, so the file can import only those that are `known`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "registered.proto").write_text(text, "utf-8")
        (folder / "known").write_bytes(FileDescriptorSet(file=known.values()).SerializeToString())
        options = ["--proto_path=.", "--descriptor_set_in=known", "--descriptor_set_out=out", "registered.proto"]
        command = [sys.executable, "-P", "-m", "grpc_tools.protoc", *options]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_COMPILE_TIMEOUT_S)
        if done.returncode:
            raise RankstreamError(f"protoc refuses it: {done.stderr.strip()}")
        return FileDescriptorSet.FromString((folder / "out").read_bytes()).file[0]


def first_level_messages(files: Sequence[SchemaFile]) -> list[Any]:
    """The descriptors of the last compiled file's own messages, in order."""
    pool = descriptor_pool.DescriptorPool()
    for _, text in files:
        file = _parsed(text)
        pool.Add(file)
    return [pool.FindMessageTypeByName(f"{file.package}.{kind.name}".lstrip(".")) for kind in file.message_type]
