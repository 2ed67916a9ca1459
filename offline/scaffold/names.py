"""Names and literals for generated code. A user's text gets into it only through these."""

import json
import keyword
import re
import unicodedata
from collections.abc import Iterable

_USED_BY_THE_CODE = """
    Action Algorithm Candidate CatBoost Context Count Embedding FeatureGraph Node Struct Sum add_gap algorithm bool
    field float graph int length match_count match_share mean cosine_similarity normalised_in_request smoothed_rate str
    tokens tuple bm25 fuzzy_match phrase_match prefix_match query_key terms
""".split()  # noqa: SIM905


def literal(text: str) -> str:
    """A Python string literal for a user's text."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)


class Names:
    """A source of identifiers, which gives each once."""

    def __init__(self, taken: Iterable[str] = _USED_BY_THE_CODE) -> None:
        self._taken = set(taken)

    def new(self, *parts: str) -> str:
        """An unused identifier that is made of these parts."""
        text = unicodedata.normalize("NFKC", "_".join(filter(None, parts)))
        name = re.sub(r"_+", "_", "".join(c if f"a{c}".isidentifier() else "_" for c in text)).strip("_")
        if not name.isidentifier():
            name = f"field_{name}".rstrip("_")
        name = base = re.sub(r"[^\w]", "", name)
        number = 1
        while name in self._taken or keyword.iskeyword(name):
            number += 1
            name = f"{base}_{number}"
        self._taken.add(name)
        return name
