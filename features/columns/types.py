"""What the compiler knows about a value before any request arrives."""

from __future__ import annotations

import collections.abc
import dataclasses
import enum
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
import numpy as np
from msgspec import inspect
from numpy.typing import NDArray

from rankstream.features.errors import GraphError

Floats = NDArray[np.float64]
"""What a vectorized function gets for a number: one value a row, NaN where it is missing."""

Array = NDArray[Any]
Index = NDArray[np.intp]


class Scope(enum.IntFlag):
    """What a value varies with. A node's scope is the union of its inputs' scopes."""

    CONSTANT = 0
    SHARED = 1
    ACTION = 2
    INTERACTION = 3

    def __init__(self, value: int) -> None:
        self.per_action = value >= 2


@dataclass(frozen=True)
class Embedding:
    """The type of a table column that holds `size` floats a row.

    >>> print(graph.table("posters", pixels=Embedding(64)).columns["pixels"])
    embedding(64)
    """

    size: int


Kind = Literal["float", "int", "str", "list", "embedding", "struct", "row", "any"]


@dataclass(frozen=True)
class DataType:
    """The type of a value, as the compiler knows it."""

    kind: Kind
    annotation: Any = Any
    """The type as the user wrote it."""
    item: DataType | None = None
    """The type of a list's items."""
    size: int | None = None
    """The length of an embedding, where it is known."""
    owner: Any = None
    """What has the fields: a struct's class, or a row's table."""

    @property
    def leaf(self) -> DataType:
        """The type of the innermost items of a list, or else the type itself."""
        return self.item.leaf if self.item else self

    def __str__(self) -> str:
        if self.item:
            return f"list of {self.item}"
        if self.kind == "embedding" and self.size:
            return f"embedding({self.size})"
        if self.kind == "struct":
            return str(self.owner.__name__)
        if self.kind == "row":
            return f"row of {self.owner.name}"
        return self.kind


ANY = DataType("any")
FLOAT = DataType("float", float)
STRING = DataType("str", str)


def list_of(item: DataType) -> DataType:
    """The type of a list of such items."""
    return DataType("list", item=item)


def data_type(annotation: Any) -> DataType:
    """Classify a type annotation. `None` is left out: every value may be missing."""
    if isinstance(annotation, Embedding):
        return DataType("embedding", annotation, size=annotation.size)
    options = [member for member in union_members(annotation) if member is not types.NoneType]
    if not options:
        return ANY
    if all(option in (int, bool) for option in options):
        return DataType("int", annotation)
    if all(option in (int, bool, float) for option in options):
        return DataType("float", annotation)
    if all(option in (str, int) or _is_subclass(option, enum.Enum) for option in options):
        return DataType("str", annotation)
    if len(options) == 1:
        (only,) = options
        origin, arguments = get_origin(only) or only, get_args(only)
        if origin is np.ndarray:
            return DataType("embedding", annotation)
        if origin in (tuple, list, set, frozenset, collections.abc.Sequence):
            items = {argument for argument in arguments if argument is not ...}
            return DataType("list", annotation, item=data_type(items.pop()) if len(items) == 1 else ANY)
        if _is_subclass(only, msgspec.Struct) or dataclasses.is_dataclass(only):
            return DataType("struct", annotation, owner=only)
    return DataType("any", annotation)


@lru_cache(256)
def field_types(struct: type) -> Mapping[str, DataType]:
    """The type of each field of a struct or a dataclass."""
    hints = typing.get_type_hints(struct)
    names = getattr(struct, "__struct_fields__", None) or [
        field.name for field in (dataclasses.fields(struct) if dataclasses.is_dataclass(struct) else ())
    ]
    return {name: data_type(hints[name]) for name in names}


def union_members(annotation: Any) -> Iterator[Any]:
    """The plain types that an annotation allows, without its aliases, constraints and literals."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType, Annotated):
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from union_members(argument)
    elif origin is Literal:
        yield from map(type, arguments)
    elif aliased := getattr(annotation, "__supertype__", None) or getattr(annotation, "__value__", None):
        yield from union_members(aliased)
    else:
        yield types.NoneType if annotation is None else annotation


def _is_subclass(annotation: Any, base: type) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, base)


def nested_types(root: type) -> Iterator[tuple[str, inspect.Type]]:
    """Every type inside `root`, with the field that holds it."""
    pending, seen = [(root.__name__, inspect.type_info(root))], set()
    while pending:
        place, info = pending.pop()
        if id(info) in seen:
            continue
        seen.add(id(info))
        yield place, info
        for field in getattr(info, "fields", ()):
            pending.append((f"{info.cls.__name__}.{field.name}", field.type))  # type: ignore[attr-defined]
        children = [*getattr(info, "types", ()), *getattr(info, "item_types", ())]
        children += [child for name in ("type", "item_type") if (child := getattr(info, name, None))]
        pending.extend((place, child) for child in children)


_MUTABLE = {
    inspect.ListType: "a list: use tuple[..., ...]",
    inspect.SetType: "a set: use frozenset[...]",
    inspect.ByteArrayType: "a bytearray: use bytes",
    inspect.DictType: "a dict: use a frozen struct, or a tuple of them",
    inspect.TypedDictType: "a dict: use a frozen struct",
    inspect.AnyType: "untyped, so it could be a list or a dict: name its type",
    inspect.CustomType: "of a type that cannot be read from a message: use a frozen struct",
}


def check_frozen(root: type) -> None:
    """Refuse an input type through which one feature could change what another reads."""
    if data_type(root).kind != "struct":
        raise GraphError(f"{root!r} must be a frozen Struct or a frozen dataclass")
    try:
        nested = list(nested_types(root))
    except (TypeError, NameError) as error:
        raise GraphError(f"{root.__name__} cannot be read from a message: {error}") from error
    for place, info in nested:
        problem = _MUTABLE.get(type(info))
        if problem:
            raise GraphError(f"inputs must be immutable, but {place} is {problem}")
        if isinstance(info, inspect.StructType | inspect.DataclassType):
            cls: Any = info.cls
            config = getattr(cls, "__struct_config__", None) or getattr(cls, "__dataclass_params__", None)
            if not getattr(config, "frozen", False):
                raise GraphError(f"inputs must be immutable: declare {cls.__name__} with frozen=True")
