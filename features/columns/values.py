"""Rules for single Python values: what counts as a number or a label, and how to freeze one."""

import enum
import math
import numbers
import sys
import uuid
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from decimal import Decimal
from types import MappingProxyType, NoneType
from typing import Any, NoReturn

import numpy as np

from rankstream.features.columns.types import Floats
from rankstream.features.errors import BadValue

_NUMBERS = {float, int, bool, NoneType}
_STRINGS = {str, NoneType}
_ATOMS = _NUMBERS | _STRINGS


def to_floats(values: Sequence[Any]) -> Floats:
    """The values as an array, with NaN for `None`. It raises `BadValue` for anything but a number."""
    # NumPy would parse the string "1.5", so the types are checked first.
    if not set(map(type, values)) <= _NUMBERS:
        for value in values:
            if value is not None and not isinstance(value, numbers.Real | Decimal | np.bool_):
                raise BadValue(value, "a number or None")
    return np.fromiter(values, np.float64, len(values))


def as_text(value: Any) -> str | None:
    """The text by which keys, categories and matches are compared: `42` and `"42"` are the same."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, enum.Enum):
        return as_text(value.value)
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, str | int | np.integer | uuid.UUID):
        return str(value)
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            return None
        if float(value).is_integer():
            return str(int(value))
    raise BadValue(value, "a string, a whole number or None")


def to_texts(values: Sequence[Any]) -> Sequence[str | None]:
    """The result of `as_text` for each value."""
    return values if set(map(type, values)) <= _STRINGS else list(map(as_text, values))


def check_unicode(text: str) -> str:
    """Refuse a lone surrogate, which no message and no model can hold."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadValue(text, "valid Unicode") from None
    return text


class _Defaults(dict[Any, Any]):
    """A copy of a `defaultdict` that gives a missing key its default without storing it."""

    def __init__(self, source: defaultdict[Any, Any]) -> None:
        super().__init__(freeze(dict(source)))
        self._factory = source.default_factory

    def __missing__(self, key: Any) -> Any:
        return freeze(defaultdict(self._factory)[key])


class _FrozenCounter(Counter[Any]):
    """A `Counter` that cannot be changed. Its copies, and the results of arithmetic on it, are ordinary ones."""

    def __init__(self, counts: Counter[Any]) -> None:
        dict.__init__(self, counts)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("a value is read-only; change a copy of this Counter")

    __setitem__ = __delitem__ = clear = pop = popitem = setdefault = subtract = update = _refuse

    def copy(self) -> Any:
        return Counter(self)

    def __reduce__(self) -> Any:
        return Counter, (dict(self),)


def freeze(value: Any) -> Any:
    """A read-only copy of built-in containers and arrays. Other objects pass as they are."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is tuple or isinstance(value, list):
        return tuple(freeze_all(value))
    if kind in (dict, OrderedDict):
        return MappingProxyType({key: freeze(item) for key, item in value.items()})
    if kind is defaultdict:
        return MappingProxyType(_Defaults(value))
    if kind is Counter:
        return _FrozenCounter(value)
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.copy()
        value.flags.writeable = False
    return value


def freeze_all(values: Sequence[Any]) -> Sequence[Any]:
    """The result of `freeze` for each value."""
    return values if set(map(type, values)) <= _ATOMS else list(map(freeze, values))


def rough_size(value: Any) -> int:
    """An estimate of a value's memory, in bytes. A list's first item stands for all of them."""
    if isinstance(value, tuple | frozenset) and value:
        return sys.getsizeof(value) + len(value) * rough_size(next(iter(value)))
    return sys.getsizeof(value)


YES, NO = ("true", "yes", "1", "t", "y", "on"), ("false", "no", "0", "f", "n", "off")
