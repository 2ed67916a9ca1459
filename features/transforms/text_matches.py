"""The kernels that match queries against texts.

Each side is an array of values, with the span of those that each row has. The values are the ids of terms, or letters
with a space after each word. A result is missing where the text is missing, or the query has no word.
"""

from typing import Any

import numpy as np

from rankstream.features.columns.sorting import place_in
from rankstream.features.columns.types import Floats, Index
from rankstream.features.kernels import Doubles, IntegerMatrix, Integers, Out, kernel, subroutine

MAX_QUERY_TERMS = 64
"""Only a query's first words count, so that its length cannot multiply the cost."""
_LONGEST_FUZZY = 40
"""Only so many letters of a word are compared."""
_GROUP_BITS = 62
"""The most letters and spaces in a group of words, whose bits must fit a positive integer."""
_SPACE = ord(" ")
_TABULATED = 0x800
"""The letters below this, which are those of most alphabets, are looked up and not searched for."""


@subroutine
def _read_ahead(given: Index, texts: Index, spare: Floats) -> None:
    """Bring the texts into the processor's cache. Nothing waits for these reads, so their misses overlap."""
    for row in range(len(spare)):
        if texts[row, 0] < texts[row, 1]:
            spare[row] = given[texts[row, 0]] + given[(texts[row, 0] + texts[row, 1]) // 2] + given[texts[row, 1] - 1]


@subroutine
def _is_missing(queries: Index, texts: Index, row: int) -> Any:
    return queries[row, 0] == queries[row, 1] or texts[row, 0] < 0


@kernel
def bm25_scores(
    asked: Integers, queries: IntegerMatrix, given: Integers, texts: IntegerMatrix,
    known: Integers, rarities: Doubles, fixed: float, per_term: float, scores: Out[Doubles],
) -> None:  # fmt: skip
    """Each text's BM25, in which a term counts half when it occurs `fixed + per_term * length` times.

    `rarities` has the weight of each of the `known` terms, which are sorted, and then that of any other.
    """
    _read_ahead(given, texts, scores)
    found_terms, found_rarities = np.zeros(MAX_QUERY_TERMS, np.int64), np.full(MAX_QUERY_TERMS, np.nan)
    for row in range(len(scores)):
        first, last, score = texts[row, 0], texts[row, 1], 0.0
        for term in range(min(queries[row, 1] - queries[row, 0], MAX_QUERY_TERMS)):
            wanted, count = asked[queries[row, 0] + term], 0
            for at in range(first, last):
                count += given[np.uint64(at)] == wanted
            if count:
                if np.isnan(found_rarities[term]) or found_terms[term] != wanted:  # Neighbours mostly share a query.
                    found_terms[term], found_rarities[term] = wanted, rarities[place_in(known, wanted)]
                score += found_rarities[term] * count / (count + fixed + per_term * (last - first))
        scores[row] = np.nan if _is_missing(queries, texts, row) else score


@kernel
def longest_runs(
    asked: Integers, queries: IntegerMatrix, given: Integers, texts: IntegerMatrix, shares: Out[Doubles]
) -> None:
    """The longest run of each query's terms that its text has, as a share of the query's."""
    runs = np.zeros(MAX_QUERY_TERMS + 1, np.int64)  # The length of the run that ends before each of the query's terms.
    for row in range(len(shares)):
        size, longest = min(queries[row, 1] - queries[row, 0], MAX_QUERY_TERMS), 0
        for term in range(size + 1):
            runs[term] = 0
        for at in range(texts[row, 0], texts[row, 1]):
            for term in range(size - 1, -1, -1):
                runs[term + 1] = runs[term] + 1 if asked[queries[row, 0] + term] == given[at] else 0
                longest = max(longest, runs[term + 1])
        shares[row] = np.nan if _is_missing(queries, texts, row) else longest / size


@subroutine
def _word_end(letters: Index, start: int) -> int:
    while letters[np.uint64(start)] != _SPACE:
        start += 1
    return start


@kernel
def prefix_shares(
    asked: Integers, queries: IntegerMatrix, given: Integers, texts: IntegerMatrix, shares: Out[Doubles]
) -> None:
    """The share of each query's words that start a word of its text."""
    _read_ahead(given, texts, shares)
    for row in range(len(shares)):
        start, words, found = queries[row, 0], 0, 0
        while start < queries[row, 1] and words < MAX_QUERY_TERMS:
            end = _word_end(asked, start)
            found += _starts_a_word(asked, start, end, given, texts[row, 0], texts[row, 1])
            start, words = end + 1, words + 1
        shares[row] = np.nan if _is_missing(queries, texts, row) else found / words


@subroutine
def _starts_a_word(asked: Index, start: int, end: int, given: Index, first: int, last: int) -> bool:
    if start < end and not _may_hold(asked[start], asked[end - 1], end - 1 - start, given, first, last):
        return False
    initial, before = asked[start], _SPACE
    for at in range(first, last):
        letter = given[np.uint64(at)]
        if (letter == initial) & (before == _SPACE):
            same = 1
            while start + same < end and asked[start + same] == given[at + same]:
                same += 1
            if start + same == end:
                return True
        before = letter
    return start == end and first < last


@subroutine
def _may_hold(initial: int, final: int, distance: int, given: Index, first: int, last: int) -> bool:
    """Whether a text has two letters this far apart. Few do, and this loop becomes vector instructions."""
    pairs = 0
    for at in range(first, last - distance):
        pairs += (given[np.uint64(at)] == initial) & (given[np.uint64(at + distance)] == final)
    return pairs > 0


@kernel
def mean_likenesses(
    asked: Integers, queries: IntegerMatrix, given: Integers, texts: IntegerMatrix, means: Out[Doubles]
) -> None:
    """The mean likeness of each query's words to their nearest words in its text.

    A query is taken in groups of words that have a bit for each letter and space, so that a text is read once a group.
    """
    places, letters = np.zeros(_TABULATED, np.int64), np.empty(_GROUP_BITS, np.int64)
    starts, nearest = np.zeros(_GROUP_BITS + 1, np.int64), np.empty(_GROUP_BITS)
    _read_ahead(given, texts, means)
    for row in range(len(means)):
        start, words, total = queries[row, 0], 0, 0.0
        while start < queries[row, 1] and words < MAX_QUERY_TERMS:
            start, count = _next_group(asked, start, queries[row, 1], letters, starts)
            _find_nearest(letters, starts, count, places, given, texts[row, 0], texts[row, 1], nearest)
            for word in range(min(count, MAX_QUERY_TERMS - words)):
                total += nearest[word]
                words += 1
        means[row] = np.nan if _is_missing(queries, texts, row) else np.rint(total / words * 1e9) / 1e9


@subroutine
def _next_group(asked: Index, start: int, last: int, letters: Index, starts: Index) -> tuple[int, int]:
    """Copy the words that fit into `letters`, with their `starts`. It returns where it stopped, and their number."""
    count = 0
    while start < last:
        end, size = _word_end(asked, start), starts[count]
        length = min(end - start, _LONGEST_FUZZY)
        if size + length >= _GROUP_BITS:
            break
        for at in range(length):
            letters[np.uint64(size + at)] = asked[np.uint64(start + at)]
        letters[size + length] = _SPACE
        start, count = end + 1, count + 1
        starts[count] = size + length + 1
    return start, count


@subroutine
def _find_nearest(
    letters: Index, starts: Index, count: int, places: Index, given: Index, first: int, last: int, nearest: Floats
) -> None:
    """The likeness of each of a group's words to its nearest word in a text.

    `places` is all zeros before and after. Meanwhile it has a bit for each place of each letter in the group.
    """
    size = starts[count]
    for at in range(size):
        if letters[at] < _TABULATED:
            places[np.uint64(letters[at])] |= 1 << at
    letter_bits = ((1 << size) - 1) & ~places[_SPACE]
    for word in range(count):
        nearest[word] = 0
    while first < last:
        end = _word_end(given, first)
        length = min(end - first, _LONGEST_FUZZY)
        rises, falls = _last_column(letters, size, letter_bits, places, given, first, first + length)
        for word in range(count):
            own_length = starts[word + 1] - 1 - starts[word]
            own_bits = ((1 << own_length) - 1) << starts[word]
            edits = length + _bit_count(rises & own_bits) - _bit_count(falls & own_bits)
            if length:  # An empty word is like none, not even another empty one.
                nearest[word] = max(nearest[word], 1 - edits / max(length, own_length))
        first = end + 1
    for at in range(size):
        places[np.uint64(min(letters[at], _TABULATED - 1))] = 0


@subroutine
def _last_column(
    letters: Index, size: int, letter_bits: int, places: Index, given: Index, first: int, last: int
) -> tuple[int, int]:
    """The last column of the table of optimal string alignment distances to one word, by Hyyrö's method of 2003.

    A column is kept as the bits of the cells that are one more, and one less, than the cell above. The bit of a space
    stays 0 in both, which keeps a group's words apart.
    """
    rises, falls, unchanged, matches_before = letter_bits, 0, 0, 0
    for at in range(first, last):
        letter, matches = given[np.uint64(at)], 0
        if letter < _TABULATED:
            matches = places[np.uint64(letter)]
        else:
            for place in range(size):
                matches |= int(letters[place] == letter) << place
        swaps = ((~unchanged & matches) << 1) & matches_before
        carried = ((matches & rises) + rises) ^ rises
        unchanged = (carried | matches | falls | swaps) & letter_bits
        grows = ((falls | ~(unchanged | rises)) << 1) | 1
        shrinks = (unchanged & rises) << 1
        rises = (shrinks | ~(unchanged | grows)) & letter_bits
        falls, matches_before = grows & unchanged, matches
    return rises, falls


@subroutine
def _bit_count(bits: int) -> int:
    """Numba lacks `int.bit_count`. LLVM knows this loop, and makes one instruction of it."""
    count = 0
    while bits:
        bits &= bits - 1
        count += 1
    return count
