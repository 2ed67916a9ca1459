"""The splitting of text into words, by Unicode's rules for word boundaries (UAX #29) and for matching (UAX #15).

The rules are tailored in three ways. Signs stay on their word, as in C++. An apostrophe before a vowel ends a word, as
in French. Scripts without spaces give pairs of characters, since their words need a dictionary.
"""

import re
import unicodedata

import regex

from rankstream.features.graph.feature_types import Tokens

_IGNORABLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}--\u200b]+", regex.V1)
"""Invisible characters, such as a soft hyphen. A space of zero width is left, to separate words."""
_MARK = r"[\p{M}\uff9e\uff9f]"
_PILE_OF_MARKS = regex.compile(rf"({_MARK}{{30}}){_MARK}++")
"""More marks on one letter than any language has. Putting them in order takes quadratic time."""
_PLAIN_SIGNS = str.maketrans({"\u2019": "'", "\u02bc": "'", "\u266f": "#"})
_UNSPACED_RANGES = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
"""Thai, Lao, Burmese, Khmer, kana and Chinese characters, which are written with no spaces between words."""
_UNSPACED = re.compile(f"([{_UNSPACED_RANGES}]+)")
_LETTER = r"[\p{WB=ALetter}\p{WB=Hebrew_Letter}]"
_PART = rf"[{_LETTER}\p{{WB=Numeric}}\p{{WB=ExtendNumLet}}]"
_BETWEEN_LETTERS = r"(?:'(?![aeiouyhàâéèêîôœ])|[[\p{WB=MidLetter}\p{WB=MidNumLet}]--:])"
_WORD = regex.compile(
    rf"""
    {_PART} [{_PART}\p{{M}}]*+
    (?: (?: (?<=[{_LETTER}\p{{M}}]) {_BETWEEN_LETTERS} (?={_LETTER})
          | (?<=\p{{WB=Hebrew_Letter}}) " (?=\p{{WB=Hebrew_Letter}})
          | (?<=\p{{WB=Numeric}}) [\p{{WB=MidNum}}\p{{WB=MidNumLet}}'] (?=\p{{WB=Numeric}})
        ) [{_PART}\p{{M}}]++
    )*+
    (?: \+\+(?!\+) | [+\#](?![+\#\w]) )?
    | [[{_UNSPACED_RANGES}\p{{Ideographic}}]&&[\p{{L}}\p{{M}}\p{{N}}]]++
    | \p{{L}} [[\p{{L}}\p{{M}}]--{_LETTER}--[{_UNSPACED_RANGES}]]*+
    | \p{{Emoji_Presentation}}
    """,
    regex.V1 | regex.VERBOSE,
)
_MARKS_BEFORE_2 = "".join(chr(code) for code in range(0x300, 0x2000) if unicodedata.category(chr(code))[0] == "M")
_WORD_BEFORE_2 = re.compile(rf"[\w{_MARKS_BEFORE_2}]+")
"""A word, for the packages whose revision is below 2."""


def split_words(text: str | None, revision: int) -> tuple[str, ...] | None:
    """The function behind `tokens`. Its result is a text feature as it is."""
    if text is None:
        return None
    pattern = _WORD if revision >= 2 else _WORD_BEFORE_2
    if text.isascii():
        return Tokens(pattern.findall(text.lower()))
    words = pattern.findall(_folded(text, revision))
    if not revision:
        return Tokens(words)
    runs = (run for word in words for run in _UNSPACED.split(word) if run)
    return Tokens(token for run in runs for token in (_pairs(run) if _UNSPACED.match(run) else [run]))


def _folded(text: str, revision: int) -> str:
    """Text in lower case, with one spelling for each character."""
    if revision >= 2:
        text = _IGNORABLE.sub("", text).translate(_PLAIN_SIGNS).replace("\u2122", " ")  # NFKC would make it TM.
    folded = unicodedata.normalize("NFKC", _PILE_OF_MARKS.sub(r"\1", text)).casefold()
    # Turkish has an i with a dot and one without, and only the language tells which a capital I is.
    return folded.replace("i\u0307", "i").replace("\u0131", "i") if revision else folded


def _pairs(run: str) -> list[str]:
    return [run[start : start + 2] for start in range(max(1, len(run) - 1))]
