"""Built-ins that match a query against a text. Each is missing where either is missing, or the query has no word."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Numbers, Spans
from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.errors import GraphError
from rankstream.features.graph.nodes import Field, Node, Op, apply, caller, expression_of
from rankstream.features.graph.sources import ColumnBlob
from rankstream.features.graph.tables import EventTable, Lookup
from rankstream.features.transforms.terms import Terms, checked_language
from rankstream.features.transforms.text_matches import bm25_scores, longest_runs, mean_likenesses, prefix_shares


def bm25(query: Node, text: Node, *, language: str | None = None, k1: float = 1.2, b: float = 0.75) -> Node:
    """The BM25 score of a query against a table's text column, with Lucene's formula.

    Training counts the terms of the whole column, and the package holds those statistics.

    >>> [round(score, 2) for score in values(bm25(graph.value("query", "big"), film.title))]
    [0.28, 0.0]
    """
    column, analysis = expression_of(text), Terms(checked_language(language), stems=True)
    lookup = column.inputs[0].op if isinstance(column.op, Field) else None
    if not (isinstance(column.op, Field) and isinstance(lookup, Lookup)) or isinstance(lookup.table, EventTable):
        raise GraphError(
            f"{caller()}: bm25 needs a table's column for its statistics, as in items[graph.action.id].title"
        )
    if not (k1 >= 0 and 0 <= b <= 1):
        raise GraphError(f"{caller()}: bm25 needs a k1 of at least 0, and a b from 0 to 1")
    table, name = lookup.table.name, column.op.name
    blob = StatisticsBlob(f"terms.{table}.{name}.{language or 'unstemmed'}", _parse, table, name, analysis)
    query_ids, text_ids = (apply(_TermIds(), apply(analysis, side)) for side in (query, text))
    return apply(_Bm25(k1, b), query_ids, text_ids, apply(blob))


def phrase_match(query: Node, text: Node, *, language: str | None = None) -> Node:
    """The longest run of the query's terms that the text has in the same order, as a share of the query's terms.

    >>> values(phrase_match(graph.value("query", "the big sleep 1946"), film.title))
    [0.5, 0.0]
    """
    return _matching(longest_runs, _TermIds(), Terms(checked_language(language), stems=True), query, text)


def prefix_match(query: Node, text: Node, *, language: str | None = None) -> Node:
    """The share of the query's words that start a word of the text, as they do while someone is still typing.

    >>> values(prefix_match(graph.value("query", "big sl"), film.title))
    [1.0, 0.0]
    """
    return _matching(prefix_shares, _Letters(), _unstemmed(language), query, text)


def fuzzy_match(query: Node, text: Node, *, language: str | None = None) -> Node:
    """The mean likeness of each of the query's words to its nearest word in the text, from 0 to 1.

    A likeness is 1 less the edits between two words over the longer one's length. Swapping two letters is one edit.

    >>> values(fuzzy_match(graph.value("query", "slepe"), film.title))
    [0.8, 0.2]
    """
    return _matching(mean_likenesses, _Letters(), _unstemmed(language), query, text)


def _unstemmed(language: str | None) -> Terms:
    """With no language there is no stemmer, so this is the same step as that of `terms`."""
    return Terms(checked_language(language), stems=language is None)


def _matching(kernel: Callable[..., None], form: Op, analysis: Terms, query: Node, text: Node) -> Node:
    return apply(_Match(kernel), apply(form, apply(analysis, query)), apply(form, apply(analysis, text)))


@dataclass(frozen=True)
class _TermIds(Op):
    """An op that gives each term's hash, which holds only within this process."""

    is_costly = True

    def run(self, arguments: Arguments) -> Column:
        texts = arguments.objects(0)
        return Spans.of(texts, np.array([hash(term) for terms in texts for term in terms or ()], np.int64))


@dataclass(frozen=True)
class _Letters(Op):
    """An op that gives the code points of some words, with a space after each."""

    is_costly = True

    def run(self, arguments: Arguments) -> Column:
        texts = [None if words is None else " ".join([*words, ""]) for words in arguments.objects(0)]
        letters = "".join(filter(None, texts)).encode("utf-32-le", "surrogatepass")
        return Spans.of(texts, np.frombuffer(letters, "<u4").astype(np.int64))


@dataclass(frozen=True)
class _Match(Op):
    kernel: Callable[..., None]

    def run(self, arguments: Arguments) -> Column:
        matches = np.empty(arguments.size)
        self.kernel(*_lists(arguments, 0), *_lists(arguments, 1), matches)
        return Numbers(matches)


def _lists(arguments: Arguments, position: int) -> tuple[Array, Index]:
    """An input's values, and the span of those that each row of the result has."""
    column = arguments.column(position)
    assert isinstance(column, Spans)
    return column.values, arguments.aligned(position, column.spans)


class Statistics(msgspec.Struct, frozen=True):
    """What BM25 needs to know of a column."""

    texts: int
    mean_length: float
    frequencies: Mapping[str, int]
    """The number of texts that have each term. A term that only one text has is left out."""


class _Rarities(msgspec.Struct, frozen=True):
    """A column's `Statistics`, in the form that the kernel reads."""

    mean_length: float
    ids: Index
    """The ids of the terms that several texts have, in ascending order."""
    weights: Floats
    """The weight of each of those terms, and then that of any other."""


def _parse(content: bytes) -> _Rarities:
    statistics = msgspec.msgpack.decode(content, type=Statistics)
    ids = np.fromiter(map(hash, statistics.frequencies), np.int64)
    order = ids.argsort()
    frequencies = np.append(np.fromiter(statistics.frequencies.values(), np.int64)[order], 1)
    odds = (statistics.texts - frequencies + 0.5) / (frequencies + 0.5)
    return _Rarities(statistics.mean_length, ids[order], np.array(list(map(math.log, (1 + odds).tolist()))))


@dataclass(frozen=True)
class StatisticsBlob(ColumnBlob):
    """An op that gives the rarity of each term in a table's column. The package holds its `Statistics`."""

    analysis: Terms

    def build(self, cells: Iterable[tuple[Any, Any]], revision: int) -> bytes:
        frequencies, texts, length = Counter[str](), 0, 0
        for words in filter(None, (self.analysis.analyse(cell, revision) for _, cell in cells)):
            frequencies.update(set(words))
            texts, length = texts + 1, length + len(words)
        repeated = {term: count for term, count in sorted(frequencies.items()) if count > 1}
        return msgspec.msgpack.encode(Statistics(max(1, texts), max(1, length) / max(1, texts), repeated))


@dataclass(frozen=True)
class _Bm25(Op):
    k1: float
    b: float

    def run(self, arguments: Arguments) -> Column:
        (rarities,), scores = arguments.column(2).objects(), np.empty(arguments.size)
        fixed, per_term = self.k1 * (1 - self.b), self.k1 * self.b / rarities.mean_length
        queries, texts = _lists(arguments, 0), _lists(arguments, 1)
        bm25_scores(*queries, *texts, rarities.ids, rarities.weights, fixed, per_term, scores)
        return Numbers(scores)
