"""The other spellings by which a model from elsewhere may know a category, such as pandas's `True` and `nan`."""

from collections.abc import Callable, Iterable, Mapping

from rankstream.features.graph.feature_types import tidy
from rankstream.features.runtime.encoder import MISSING_CATEGORY

KnownCategories = Mapping[str, Callable[[str], bool]]
"""For each feature whose categories a model's file tells of, whether the model knows one."""

MISSING = MISSING_CATEGORY.decode()
_USUAL: dict[str, tuple[str, ...]] = {
    "true": ("True", "TRUE", "1", "1.0"),
    "false": ("False", "FALSE", "0", "0.0"),
    MISSING: ("nan", "NaN", "<NA>"),
}
_FILLERS = ("None", "")
"""These may be real categories, so they stand for a missing one only in a library that has no other way to say it."""


def find_spellings(
    known: KnownCategories, listed: Mapping[str, Iterable[str]] = {}, needs_filler: bool = False
) -> dict[str, dict[str, str]]:
    """Each feature's spellings, from ours to the model's. `listed` has the model's categories, if its file has them."""
    usual = _USUAL | {MISSING: _USUAL[MISSING] + _FILLERS * needs_filler}
    spellings = {}
    for feature, knows in known.items():
        candidates = {tidy(word): (word,) for word in listed.get(feature, ())} | usual
        found = {ours: next(filter(knows, theirs), None) for ours, theirs in candidates.items() if not knows(ours)}
        spellings[feature] = {ours: theirs for ours, theirs in found.items() if theirs is not None}
    return {feature: of_feature for feature, of_feature in spellings.items() if of_feature}
