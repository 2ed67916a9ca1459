"""Built-ins that match a query against a text. Each is missing where either is missing, or the query has no word."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
from rapidfuzz.distance import OSA
from rapidfuzz.process import cdist

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Numbers
from rankstream.features.columns.types import Floats
from rankstream.features.errors import GraphError
from rankstream.features.graph.nodes import Field, Node, Op, apply, caller, expression_of
from rankstream.features.graph.sources import Blob
from rankstream.features.graph.tables import EventTable, Lookup
from rankstream.features.transforms.terms import Terms, checked_language

MAX_QUERY_TERMS = 64
"""Only a query's first words count, so that its length cannot multiply the cost."""
_LONGEST_FUZZY, _PAIRS_AT_ONCE = 40, 2**20

Words = Sequence[str]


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
    return apply(_Bm25(k1, b), apply(analysis, query), apply(analysis, text), apply(blob))


def phrase_match(query: Node, text: Node, *, language: str | None = None) -> Node:
    """The longest run of the query's terms that the text has in the same order, as a share of the query's terms.

    >>> values(phrase_match(graph.value("query", "the big sleep 1946"), film.title))
    [0.5, 0.0]
    """
    return _matching(_Match(_longest_run), query, text, language, stems=True)


def prefix_match(query: Node, text: Node, *, language: str | None = None) -> Node:
    """The share of the query's words that start a word of the text, as they do while someone is still typing.

    >>> values(prefix_match(graph.value("query", "big sl"), film.title))
    [1.0, 0.0]
    """
    return _matching(_Match(_prefix_share), query, text, language, stems=False)


def fuzzy_match(query: Node, text: Node, *, language: str | None = None) -> Node:
    """The mean likeness of each of the query's words to its nearest word in the text, from 0 to 1.

    A likeness is 1 less the edits between two words over the longer one's length. Swapping two letters is one edit.

    >>> values(fuzzy_match(graph.value("query", "slepe"), film.title))
    [0.8, 0.2]
    """
    return _matching(_FuzzyMatch(), query, text, language, stems=False)


def _matching(match: Op, query: Node, text: Node, language: str | None, stems: bool) -> Node:
    analysis = Terms(checked_language(language), stems)
    return apply(match, apply(analysis, query), apply(analysis, text))


@dataclass(frozen=True)
class _Match(Op):
    function: Callable[[Words, Words], float]

    def run(self, arguments: Arguments) -> Column:
        pairs = zip(arguments.objects(0), arguments.objects(1), strict=True)
        matches = (
            self.function(query[:MAX_QUERY_TERMS], text) if query and text is not None else math.nan
            for query, text in pairs
        )
        return Numbers(np.fromiter(matches, np.float64, arguments.size))


def _longest_run(query: Words, text: Words) -> float:
    longest, ends = 0, dict[int, int]()
    for word in query:
        if word not in text:
            ends = {}
            continue
        ends = {at: ends.get(at - 1, 0) + 1 for at, other in enumerate(text) if other == word}
        longest = max(longest, *ends.values())
    return longest / len(query)


def _prefix_share(query: Words, text: Words) -> float:
    joined = " " + " ".join(text)
    return sum(f" {word}" in joined for word in query) / len(query)


@dataclass(frozen=True)
class _FuzzyMatch(Op):
    def run(self, arguments: Arguments) -> Column:
        queries, texts, matches = arguments.objects(0), arguments.objects(1), np.full(arguments.size, np.nan)
        matches[[row for row, text in enumerate(texts) if text is not None and queries[row]]] = 0
        for rows in _runs(queries, texts):
            asked, given = [queries[row][:MAX_QUERY_TERMS] for row in rows], [texts[row] for row in rows]
            if queries[rows[0]] is queries[rows[-1]]:
                nearest = np.maximum.reduceat(_likeness(asked[:1], given), _starts(given), axis=1)
                totals = nearest.cumsum(axis=0)[-1]
            else:
                totals = np.add.reduceat(_likeness(asked, given[:1]).max(axis=1), _starts(asked))
            matches[rows] = totals / list(map(len, asked))
        return Numbers(matches.round(9))


def _runs(queries: Sequence[Any], texts: Sequence[Any]) -> Iterator[list[int]]:
    """The rows that have words on both sides, in runs that share their query or their text, as a request's do."""
    rows, pairs = list[int](), 0
    for row, (query, text) in enumerate(zip(queries, texts, strict=True)):
        if not (query and text):
            continue
        if rows:
            shares_query = queries[rows[0]] is queries[rows[-1]]
            fits = (
                query is queries[rows[0]] if shares_query else text is texts[rows[0]] and query is not queries[rows[0]]
            )
            if pairs > _PAIRS_AT_ONCE or not (fits or (len(rows) == 1 and text is texts[rows[0]])):
                yield rows
                rows, pairs = [], 0
        rows.append(row)
        pairs += len(query) * len(text)
    yield from filter(None, [rows])


def _likeness(queries: Sequence[Words], texts: Sequence[Words]) -> Floats:
    first, second = ([word[:_LONGEST_FUZZY] for words in side for word in words] for side in (queries, texts))
    return cdist(first, second, scorer=OSA.normalized_similarity, dtype=np.float64)


def _starts(lists: Sequence[Words]) -> list[int]:
    return list(accumulate(map(len, lists[:-1]), initial=0))


class Statistics(msgspec.Struct, frozen=True):
    """What BM25 needs to know of a column."""

    texts: int
    mean_length: float
    frequencies: Mapping[str, int]
    """The number of texts that have each term. A term that only one text has is left out."""


def _parse(content: bytes) -> Statistics:
    return msgspec.msgpack.decode(content, type=Statistics)


@dataclass(frozen=True)
class StatisticsBlob(Blob):
    """An op that gives the `Statistics` of a table's column."""

    table: str
    column: str
    analysis: Terms

    def build(self, cells: Iterable[Any], revision: int) -> bytes:
        """The blob of a column that has these cells."""
        frequencies, texts, length = Counter[str](), 0, 0
        for words in filter(None, (self.analysis.analyse(cell, revision) for cell in cells)):
            frequencies.update(set(words))
            texts, length = texts + 1, length + len(words)
        repeated = {term: count for term, count in sorted(frequencies.items()) if count > 1}
        return msgspec.msgpack.encode(Statistics(max(1, texts), max(1, length) / max(1, texts), repeated))


@dataclass(frozen=True)
class _Bm25(Op):
    k1: float
    b: float

    def run(self, arguments: Arguments) -> Column:
        (statistics,), scores = arguments.column(2).objects(), []
        fixed, per_term = self.k1 * (1 - self.b), self.k1 * self.b / statistics.mean_length
        last, weights = None, list[tuple[str, float]]()
        for query, text in zip(arguments.objects(0), arguments.objects(1), strict=True):
            if query is not last:
                last, weights = query, [(term, _rarity(term, statistics)) for term in (query or ())[:MAX_QUERY_TERMS]]
            score = 0.0 if weights and text is not None else math.nan
            for term, weight in weights if text else ():
                if count := text.count(term):
                    score += weight * count / (count + fixed + per_term * len(text))
            scores.append(score)
        return Numbers(np.array(scores, np.float64))


def _rarity(term: str, statistics: Statistics) -> float:
    frequency = statistics.frequencies.get(term, 1)
    return math.log(1 + (statistics.texts - frequency + 0.5) / (frequency + 0.5))
