"""The fields of a group of options, and the decorator that makes them a function's arguments."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
S = TypeVar("S")
R = TypeVar("R")

REQUIRED: Any = dataclasses.MISSING


class Flag(NamedTuple):
    """How the command line spells a field."""

    help: str
    metavar: str | None = None
    names: tuple[str, ...] = ()
    """Its names. By default it has the field's, with hyphens."""
    kind: Any = str
    """The type that its text is read as. With `list[str]`, it may be repeated."""
    parse: Callable[[Any], Any] | None = None
    """A function from that to the field's value. It raises `ValueError` with advice."""
    least: float | None = None
    most: float | None = None
    variable: str | None = None
    is_positional: bool = False


def option(default: Any, help: str, metavar: str | None = None, **spelling: Any) -> Any:
    """A field that is also a flag. The keywords are those of `Flag`, and a number or a bool is its own `kind`."""
    if isinstance(default, int | float):
        spelling.setdefault("kind", type(default))
    return dataclasses.field(default=default, metadata={"flag": Flag(help, metavar, **spelling)})


def flags_of(options: Any) -> dict[str, Flag]:
    """The flag of each field of a class of options that has one, with the class's own fields first."""
    fields = {field.name: field.metadata.get("flag") for field in dataclasses.fields(options)}
    in_order = [name for group in options.__mro__ for name in inspect.get_annotations(group) if fields.get(name)]
    return {name: flag for name in in_order if (flag := fields[name])}


def takes(options: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """A decorator for a function of one class of options. Its callers give that class's fields as arguments."""

    def decorate(function: Callable[[S], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            return function(options(*arguments, **keywords))

        returned = inspect.signature(function).return_annotation
        call.__signature__ = inspect.signature(options).replace(return_annotation=returned)  # type: ignore[attr-defined]
        return call

    return decorate
