"""Built-ins on text."""

import re
import unicodedata

from rankstream.features.functions import PlainCall
from rankstream.features.nodes import Node, apply

# `\w` leaves out combining marks, which would cut the words of Hindi or Thai into pieces.
_MARKS = "".join(chr(code) for code in range(0x300, 0x2000) if unicodedata.category(chr(code))[0] == "M")
_WORD = re.compile(rf"[\w{_MARKS}]+")


def tokens(text: Node) -> Node:
    """A string's words, in lower case: for a text feature, or as a probe or a gallery."""
    return apply(PlainCall(_tokens, "tokens"), text)


def _tokens(text: str | None) -> tuple[str, ...] | None:
    return None if text is None else tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))
