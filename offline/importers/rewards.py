"""What the words in a log's outcomes are worth. A word that is neither plain nor priced is refused, never guessed."""

import json
import re
from collections.abc import Iterable, Mapping, Set
from difflib import get_close_matches

from rankstream.features.columns.values import NO, YES
from rankstream.features.graph.counters import IMPRESSION
from rankstream.offline.data.column_types import MISSING
from rankstream.offline.data.files import DataError

_ENGAGEMENT = re.compile(
    r"(item|product|result)?(click|tap|like|(add(ed)?to|add)?(cart|basket|bag|wishlist)(add)?|order|purchased?|buy"
    r"|bought|checkout|conversion|book|booking|favou?rite|bookmark)(s|d|ed|through)?"
)
_NOTHING = re.compile(r"impressions|shown|displayed|served|skip(ped)?|no(t)?click(ed)?")
_LISTED = 20


def is_engagement(word: str) -> bool:
    """Whether a word plainly names something good, such as a click or an order."""
    return bool(_ENGAGEMENT.fullmatch(re.sub(r"[\W_]+", "", word.lower())))


def check_spelling(rewards: Iterable[str], words: Set[str]) -> None:
    """Refuse a priced event that the log lacks, if it has one that is spelt nearly like it."""
    priced = set(map(str.lower, rewards))
    for word in sorted(priced - words):
        for meant in get_close_matches(word, words - priced, 1, 0.75):
            raise DataError(f"`reward=` names {word!r}, which the log lacks; did you mean {meant!r}?")


def price(words: Mapping[str, int], rewards: Mapping[str, float], source: str) -> dict[str, float]:
    """The value of each word, given with its count. An impression has 1, and the default reward leaves it out."""
    prices, unknown, rewards = {}, {}, {word.lower(): value for word, value in rewards.items()}
    for word, count in words.items():
        lower = word.lower()
        if lower in rewards:
            prices[word] = rewards[lower]
        elif lower in (*YES, IMPRESSION) or is_engagement(word):
            prices[word] = 1
        elif lower in (*NO, *MISSING) or _NOTHING.fullmatch(re.sub(r"[\W_]+", "", lower)):
            prices[word] = 0
        elif re.fullmatch(r"-?\d+(\.\d+)?", word):
            prices[word] = float(word)
        else:
            unknown[word] = count
    if unknown:
        commonest = sorted(unknown, key=lambda word: (-unknown[word], word))[:_LISTED]
        counts = [f"{word[:60]!r} ({unknown[word]:,})" for word in commonest] + ["..."] * (len(unknown) > _LISTED)
        template = json.dumps({word[:60]: "NUMBER" for word in commonest}, ensure_ascii=False)
        raise DataError(
            f"{source} has values whose worth is not known: {', '.join(counts)}. "
            f"Give each one, or 0: `reward={template}`"
        )
    return prices
