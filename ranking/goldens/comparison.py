"""The comparison of golden requests that were computed now with those that their package recorded."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from rankstream.features.errors import brief
from rankstream.models.errors import PackageError
from rankstream.ranking.goldens.records import ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE, Golden, RuleEffect, close
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.slate.policy import BoundRule

ADVICE = "retrain, under a new version if the old code still serves"
_LISTED_FEATURES = 5

_Pairs = Sequence[tuple[Golden, Golden]]
"""Each golden request as it was recorded, and as it is now."""
_Close = Callable[[Any, Any], bool]


def check_rule_titles(recorded: Sequence[RuleEffect], rules: Sequence[BoundRule]) -> None:
    """Refuse code whose rules are of other kinds than those that the package was built with."""
    for was, now in zip_longest((effect.title for effect in recorded), (rule.title for rule in rules)):
        if was != now:
            raise _changed_rule(
                f"the package was built with {was or 'no more rules'}, and the code has {now or 'no more'}"
            )


def compare(bound: BoundProgram, pairs: _Pairs) -> None:
    """Raise `PackageError` if a feature, a score or a rule's effect has changed."""
    plan = bound.program.plan
    slack = max((model.backend.tolerance for model in bound.parameters.models.values()), default=0)
    close_score: _Close = partial(close, relative=RELATIVE_TOLERANCE + slack, absolute=ABSOLUTE_TOLERANCE + slack)
    close_feature = close_score if plan.scores else close
    if plan.tolerance:
        close_feature = close_score = partial(close, relative=plan.tolerance, absolute=plan.tolerance)
    _compare_features(pairs, close_feature)
    for then, now in pairs:
        # A text model's last digits differ between processors, and a tree's threshold may lie between.
        if plan.tolerance and not _has_same_numbers(then, now):
            continue
        _compare_scores(then, now, close_score)
        for was, effect in zip(then.rules or (), now.rules or (), strict=False):
            _compare_effects(was, effect, close_score)


def _compare_features(pairs: _Pairs, is_close: _Close) -> None:
    changed: dict[str, str] = {}
    for then, now in pairs:
        for name, values in now.features.items():
            for recorded, value in zip(then.features.get(name, ()), values, strict=False):
                if not is_close(recorded, value):
                    changed.setdefault(name, f"{name!r} (was {brief(recorded)}, is {brief(value)})")
    if changed:
        described, named = list(changed.values())[:_LISTED_FEATURES], list(changed)[_LISTED_FEATURES:]
        listed = ", ".join([*described, *map(repr, named)])
        raise PackageError(f"the code computes other values than the package's did for {listed}; {ADVICE}")


def _has_same_numbers(then: Golden, now: Golden) -> bool:
    numbers = {name: values for name, values in now.features.items() if any(isinstance(v, float) for v in values)}
    return all(list(then.features.get(name, values)) == values for name, values in numbers.items())


def _compare_scores(then: Golden, now: Golden, is_close: _Close) -> None:
    for name, values in then.predictions.items():
        if not is_close(values, now.predictions.get(name)):
            raise PackageError(f"the features match the golden requests, but the scores of model {name!r} do not")
    if not is_close(then.scores, now.scores):
        raise PackageError("the features match the golden requests, but the model's scores do not")


def _compare_effects(was: RuleEffect, now: RuleEffect, is_close: _Close) -> None:
    if was.settings != now.settings:
        raise _changed_rule(f"{was.title} had {was.settings} when the package was built, and has {now.settings}")
    # A user's own rule may use chance or the clock, so other results alone do not show that it has changed.
    is_same_code = was.source is not None and was.source == now.source
    has_same_effect = is_close(was.utilities, now.utilities) and was.slate == now.slate
    if not (is_same_code or has_same_effect):
        raise _changed_rule(f"{was.title} gives other results than it did when the package was built")


def _changed_rule(cause: str) -> PackageError:
    return PackageError(f"{cause}; if that is meant, `rankstream pack` the package with this code")
