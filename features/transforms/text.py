"""Built-ins on text."""

import re
import unicodedata
from dataclasses import dataclass

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Objects
from rankstream.features.columns.types import DataType, data_type
from rankstream.features.graph.feature_types import Tokens
from rankstream.features.graph.functions import PlainCall
from rankstream.features.graph.nodes import Node, Op, apply

# `\w` leaves out combining marks, which would cut the words of Hindi or Thai into pieces.
_MARKS = "".join(chr(code) for code in range(0x300, 0x2000) if unicodedata.category(chr(code))[0] == "M")
_WORD = re.compile(rf"[\w{_MARKS}]+")
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]+)"
)
"""Thai, Lao, Burmese, Khmer, kana and Chinese characters, which are written with no spaces between words."""


def tokens(text: Node) -> Node:
    """A string's words, in lower case: for a text feature, or as a probe or a gallery.

    Text in a script without spaces gives each pair of neighbouring characters.

    >>> values(tokens(film.title))
    [('big', 'sleep'), ('up',)]
    """
    return apply(PlainCall(split_words, "tokens"), text, apply(_Revision()))


@dataclass(frozen=True)
class _Revision(Op):
    def result_type(self, *inputs: DataType) -> DataType:
        return data_type(int)

    def run(self, arguments: Arguments) -> Column:
        return Objects([arguments.frame.constants.revision])


def split_words(text: str | None, revision: int) -> tuple[str, ...] | None:
    """The function behind `tokens`. Its result is a text feature as it is."""
    if text is None:
        return None
    folded = unicodedata.normalize("NFKC", text).casefold()
    if folded.isascii() or not revision:
        return Tokens(_WORD.findall(folded))
    # Turkish has an i with a dot and one without, and only the language tells which a capital I is.
    words = _WORD.findall(folded.replace("i\u0307", "i").replace("\u0131", "i"))
    runs = (run for word in words for run in _UNSPACED.split(word) if run)
    return Tokens(token for run in runs for token in (_pairs(run) if _UNSPACED.match(run) else [run]))


def _pairs(run: str) -> list[str]:
    return [run[start : start + 2] for start in range(max(1, len(run) - 1))]
