"""The analysis of text for search: words without their accents, and their stems."""

import threading
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import regex
import Stemmer
from anyascii import anyascii

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Objects
from rankstream.features.columns.types import STRING, DataType, list_of
from rankstream.features.errors import BadValue, GraphError, suggest
from rankstream.features.graph.feature_types import Tokens
from rankstream.features.graph.nodes import Node, Op, apply, caller, require
from rankstream.features.transforms.words import split_words

_OWN_LETTERS = {
    "danish": "åæø",
    "estonian": "äõöüšž",
    "finnish": "åäö",
    "norwegian": "åæø",
    "spanish": "ñ",
    "swedish": "åäö",
    "turkish": "çğöşü",
}
"""The letters that a language does not think of as accented ones."""
_STEMMED_FIRST = ("french", "hungarian", "portuguese")
"""The languages whose stemmers know their endings only with the accents."""
_OPTIONAL_MARKS = regex.compile(r"[[\p{M}&&[\p{scx=Arabic}\p{scx=Hebrew}\p{scx=Syriac}\u0300-\u036f]]\u0640]", regex.V1)
"""Vowel signs that writers mostly leave out, the Arabic filler, and accents that no letter has taken in."""
_PLAIN_ALEFS = str.maketrans("\u0622\u0623\u0625\u0671", "\u0627" * 4)
_CHARACTER_PAIR = regex.compile(r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}]{2}")
_stemming = threading.Lock()


def terms(text: Node, *, language: str | None = None) -> Node:
    """The words of a string, or of a list of strings, in lower case and without accents.

    With a `language`, such as "english", each word is cut to its stem by Snowball.

    >>> values(terms(graph.value("query", "Sleeping Beauties, Amélie"), language="english"))[0]
    ('sleep', 'beauti', 'ameli')
    """
    return apply(Terms(checked_language(language), stems=True), text)


def query_key(query: Node, *, language: str | None = None) -> Node:
    """A query's terms in alphabetical order, as one string, so that a log table counts its spellings together.

    >>> values(query_key(graph.value("query", "Sleep,  the BIG")))[0]
    'big sleep the'
    """
    return apply(_SortedTerms(), terms(query, language=language))


def checked_language(language: str | None) -> str | None:
    """A language that Snowball has a stemmer for, or `None`."""
    if language is not None and language not in Stemmer.algorithms():
        raise GraphError(f"{caller()}: there is no stemmer for {language!r}; {suggest(language, Stemmer.algorithms())}")
    return language


class _Folding(dict[int, str]):
    """A table for `str.translate` that takes the accents off Latin and Greek letters."""

    def __missing__(self, code: int) -> str:
        letter, script = chr(code), unicodedata.name(chr(code), "").partition(" ")[0]
        if script not in ("LATIN", "GREEK"):
            return "\u0435" if letter == "\u0451" else letter  # Russian is mostly written without the dots on its e.
        self[code] = anyascii(letter).lower() if script == "LATIN" else unicodedata.normalize("NFD", letter)[0]
        return self[code]


@cache
def _tools(language: str | None) -> tuple[_Folding, Any]:
    folding = _Folding({ord(letter): letter for letter in _OWN_LETTERS.get(language or "", "")})
    return folding, language and Stemmer.Stemmer(language)


@dataclass(frozen=True)
class Terms(Op):
    """An op that gives the words of a text without their accents, and with `stems` their stems in a language."""

    is_costly = True

    language: str | None
    stems: bool

    def result_type(self, *inputs: DataType) -> DataType:
        require("a search feature", inputs[0].item or inputs[0], ("str",), "a string or a list of strings")
        return list_of(STRING)

    def run(self, arguments: Arguments) -> Column:
        revision = arguments.frame.constants.revision
        return Objects([self.analyse(text, revision) for text in arguments.objects(0)])

    def analyse(self, text: Any, revision: int) -> Sequence[str] | None:
        """The terms of one value. Where accents go first, two spellings that differ only in those have one stem."""
        if isinstance(text, tuple | list | frozenset):
            parts = sorted(text) if isinstance(text, frozenset) else text
            text = " ".join(str(part) for part in parts if part is not None)
        if not isinstance(text, str | None):
            raise BadValue(text, "a string or a list of strings")
        words: Sequence[str] | None = split_words(text, max(1, revision))
        if words is None:
            return None
        if revision >= 2 and not (text or "").isascii():
            words = list(_with_single_characters(filter(None, map(_without_optional_marks, words))))
        folding, stemmer = _tools(self.language)

        def folded(words: Sequence[str]) -> list[str]:
            return [word if word.isascii() else word.translate(folding) for word in words]

        if stemmer and self.stems:
            with _stemming:
                words = stemmer.stemWords(words if self.language in _STEMMED_FIRST else folded(words))
        return Tokens([word.replace("'", "") for word in folded(words)])


def _without_optional_marks(word: str) -> str:
    return _OPTIONAL_MARKS.sub("", word.translate(_PLAIN_ALEFS))


def _with_single_characters(words: Iterable[str]) -> Iterator[str]:
    """Each pair of Chinese or Japanese characters between the two alone, so that a query of one finds it."""
    last = ""
    for word in words:
        if _CHARACTER_PAIR.fullmatch(word):
            yield from [word[0]] * (word[0] != last)
            yield from (word, word[1])
            last = word[1]
        else:
            yield word
            last = ""


@dataclass(frozen=True)
class _SortedTerms(Op):
    def result_type(self, *inputs: DataType) -> DataType:
        return STRING

    def run(self, arguments: Arguments) -> Column:
        return Objects([" ".join(sorted(set(words or ())))[:1_000] or None for words in arguments.objects(0)])
