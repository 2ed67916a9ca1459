"""The four kinds of feature. Each checks a value and brings it into the one form that models read."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Codes, Column, Numbers, Objects, Vectors
from rankstream.features.columns.storage import CountedVocabulary
from rankstream.features.columns.types import FLOAT, STRING, Array, DataType, list_of
from rankstream.features.columns.values import as_text, check_unicode
from rankstream.features.errors import BadValue, GraphError
from rankstream.features.graph.nodes import Op, require

_LONGEST_COMPOSED = 1_000
"""Composing a pile of accents takes quadratic time."""
_CATEGORY_BYTES = 8 * 2**20
"""Past this, a categorical feature forgets the categories that it has seen."""

_SEPARATORS = re.compile(r"[\s\\\x00]")

FeatureType = Literal["numerical", "categorical", "text", "embedding"]


@dataclass(frozen=True)
class FeatureSpec:
    """What a model knows of a feature."""

    name: str
    type: FeatureType
    size: int | None = None

    @property
    def type_name(self) -> str:
        """The type as people read it, such as `embedding(64)`."""
        return f"{self.type}({self.size})" if self.size else self.type


class AsFeature(Op):
    """The base of the ops that turn a value into a feature."""

    type: ClassVar[FeatureType]


@dataclass(frozen=True)
class AsNumerical(AsFeature):
    """An op that turns a value into a number."""

    type = "numerical"

    def result_type(self, *inputs: DataType) -> DataType:
        require("a numerical feature", inputs[0], ("float", "int"), "a number")
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        column = arguments.column(0)
        if arguments.rows is not None:
            column = column.take(arguments.rows)
        return column if isinstance(column, Numbers) else Numbers(column.floats())


@dataclass(frozen=True)
class AsCategorical(AsFeature):
    """An op that turns a value into a category, which is text."""

    type = "categorical"

    def result_type(self, *inputs: DataType) -> DataType:
        require("a categorical feature", inputs[0], ("str", "int", "float"), "a string or an integer")
        return STRING

    def run(self, arguments: Arguments) -> Column:
        return self.runner()(arguments)

    def runner(self) -> Callable[[Arguments], Column]:
        """Keeps one vocabulary across batches, so that a category is encoded for the model once."""
        vocabulary = _Categories()

        def run(arguments: Arguments) -> Column:
            nonlocal vocabulary
            column = arguments.column(0)
            if vocabulary.nbytes > _CATEGORY_BYTES:
                vocabulary = _Categories()
            heeds_tidiness = arguments.frame.constants.revision >= 2
            if isinstance(column, Codes) and arguments.types[0].kind == "str":
                may_be_untidy = heeds_tidiness
            else:
                column = vocabulary.encode(column.texts())
                may_be_untidy = heeds_tidiness and vocabulary.has_untidy_word
            if not may_be_untidy or _is_tidy(column):
                return column
            return vocabulary.encode([word and tidy(word) for word in column.texts()])

        return run


def tidy(category: str) -> str:
    """A category as the reader of a text file gives it: composed, with plain spaces, and with none at its ends."""
    composed = unicodedata.normalize("NFC", category) if len(category) <= _LONGEST_COMPOSED else category
    return composed.replace("\xa0", " ").strip()


def _is_tidy(column: Codes) -> bool:
    return not np.count_nonzero(column.vocabulary.mapped(_are_untidy).take(column.codes))


def _are_untidy(words: Sequence[str | None]) -> Array:
    return np.array([word is not None and word != tidy(word) for word in words], bool)


class _Categories(CountedVocabulary):
    has_untidy_word = False

    def __missing__(self, word: str) -> int:
        self.has_untidy_word |= word != tidy(word)
        return super().__missing__(check_unicode(word))


@dataclass(frozen=True)
class AsText(AsFeature):
    """An op that turns a value into a list of tokens."""

    type = "text"
    is_costly = True

    def result_type(self, *inputs: DataType) -> DataType:
        require("a text feature", inputs[0], ("list",), "a list of tokens (see `tokens`)")
        return list_of(STRING)

    def run(self, arguments: Arguments) -> Column:
        return Objects(list(map(_tokens, arguments.objects(0))))


class Tokens(tuple[str, ...]):
    """A tuple of tokens that keeps its form for the model, so that a table row's text is joined once."""

    @cached_property
    def joined(self) -> str:
        """The tokens, escaped and joined by spaces."""
        if all(self) and not _SEPARATORS.search("".join(self)):
            return " ".join(self)
        return " ".join(_SEPARATORS.sub(lambda found: f"\\{ord(found[0]):x};", token) or "\\;" for token in self)


def _tokens(value: Any) -> Tokens | None:
    if value is None:
        return None
    if not isinstance(value, tuple | frozenset):
        raise BadValue(value, "a list of tokens (see `tokens`) or None")
    tokens = [check_unicode(token) for token in map(as_text, value) if token is not None]
    # A set's order differs between processes.
    return Tokens(sorted(tokens) if isinstance(value, frozenset) else tokens)


@dataclass(frozen=True)
class AsEmbedding(AsFeature):
    """An op that turns a value into a vector of a fixed size."""

    type = "embedding"
    size: int | None

    def result_type(self, *inputs: DataType) -> DataType:
        (given,) = inputs
        require("an embedding feature", given, ("embedding", "list"), "a vector")
        if self.size and given.size and self.size != given.size:
            raise GraphError(f"size={self.size}, but the value is {given}")
        if not (self.size or given.size):
            raise GraphError("the embedding's size is not known: pass size=")
        return DataType("embedding", size=self.size or given.size)

    def run(self, arguments: Arguments) -> Column:
        return Vectors(arguments.column(0).vectors(arguments.step.type.size))
