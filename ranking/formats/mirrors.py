"""Mirrors of a user's types: structs with the same fields on the wire, and none of the user's code."""

import dataclasses
import typing
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, Optional, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo

from rankstream.features.columns.types import union_members


def is_record(annotation: Any) -> bool:
    """Whether a type is a struct or a dataclass."""
    cls = get_origin(annotation) or annotation
    return isinstance(cls, type) and (issubclass(cls, msgspec.Struct) or dataclasses.is_dataclass(cls))


def fields_of(record: Any) -> Sequence[FieldInfo]:
    """The fields of a struct or a dataclass."""
    if not dataclasses.is_dataclass(record):
        return msgspec.structs.fields(record)
    hints, absent = typing.get_type_hints(record), {id(dataclasses.MISSING): msgspec.NODEFAULT}
    return [
        FieldInfo(f.name, f.name, hints[f.name], *(absent.get(id(x), x) for x in (f.default, f.default_factory)))
        for f in dataclasses.fields(record)
    ]


def mirror(annotation: Any, *, lenient: bool, made: dict[Any, Any] | None = None) -> Any:
    """The same type with a mirror in place of each record. `made` holds those so far, since a type may hold itself.

    A `lenient` mirror takes a float for an integer, and null for a field with a default, which it then omits.
    """
    made, members = {} if made is None else made, []
    for member in union_members(annotation):
        origin, arguments = get_origin(member), get_args(member)
        if is_record(member):
            member = made.get(member) or _mirror_record(member, lenient, made)
        elif origin:
            kept = arguments[:1] * (origin is dict)
            inner = (... if x is ... else mirror(x, lenient=lenient, made=made) for x in arguments[len(kept) :])
            member = origin[*kept, *inner]
        members.append(int | float if lenient and member is int else member)
    return Any if Any in members else reduce(or_, members)


def _mirror_record(record: Any, lenient: bool, made: dict[Any, Any]) -> Any:
    fields, config = fields_of(record), getattr(record, "__struct_config__", None)
    copied = {name: getattr(config, name, None) for name in ("tag", "tag_field", "array_like", "forbid_unknown_fields")}
    declared = [
        (f.name, Any, msgspec.field(name=f.encode_name, default=None))
        if lenient and not f.required
        else (f.name, Any, msgspec.field(name=f.encode_name, default=f.default, default_factory=f.default_factory))  # type: ignore[call-overload]
        for f in fields
    ]
    options: Any = {name: value for name, value in copied.items() if value} | {"frozen": True, "kw_only": True}
    struct = made[record] = msgspec.defstruct(record.__name__, declared, omit_defaults=lenient, **options)
    struct.__annotations__ = {
        f.name: mirror(f.type if f.required or not lenient else Optional[f.type], lenient=lenient, made=made)  # noqa: UP045
        for f in fields
    }
    return struct
