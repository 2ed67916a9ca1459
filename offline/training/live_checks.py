"""The checks of a new package for what would only go wrong once it serves."""

import json
import logging
import uuid
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from rankstream.features.errors import FeatureError, RankstreamError, brief, isolating
from rankstream.features.graph.functions import CallFailed
from rankstream.offline.data.logged import Logged
from rankstream.offline.data.shown import rewards
from rankstream.offline.metrics import Rankings
from rankstream.offline.training.golden_requests import UNKNOWN
from rankstream.ranking.algorithms.blend import blend_of
from rankstream.ranking.goldens.records import Golden
from rankstream.ranking.goldens.replay import compute, for_replay
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.runner import THROUGH_FEATURES, THROUGH_SCORE, run

_TRIED_REQUESTS = 3
_NEW_ID_DIGITS = "7919104729"
_LEAST_REQUESTS, _STANDARD_ERRORS, _WORST_AUC = 10, 4, 0.45
_LEAST_GOLDENS_A_CATEGORY = 3
_BLANKS = (None, UNKNOWN)


def check_unknown_action(bound: BoundProgram, sample: Sequence[Logged]) -> None:
    """Refuse a function that raises on an action that no table has, since that would cost a request its scores."""
    for logged in [logged for logged in sample if logged.example.actions][:_TRIED_REQUESTS]:
        first, *others = logged.example.actions
        new_id = _new_id(first.id)
        example = msgspec.structs.replace(logged.example, actions=(msgspec.structs.replace(first, id=new_id), *others))
        try:
            run(Batch.of(bound, [example]), THROUGH_FEATURES)
        except RankstreamError as error:
            if isinstance(error.__cause__, CallFailed):
                raise FeatureError(
                    f"with an action that no table has, {error}; one new item would cost its whole request the scores, "
                    "so make the function accept None"
                ) from None
            logging.getLogger(__name__).warning("warning: with an action that no table has, %s", error)
            return


def _new_id(known: Any) -> Any:
    """An id of the same type that no table has. None can be made up for a type such as an enum, so that id stays."""
    if isinstance(known, uuid.UUID):
        return uuid.uuid5(known, _NEW_ID_DIGITS)
    return type(known)(f"{known}{_NEW_ID_DIGITS}") if type(known) in (str, int) else known


def model_faults(bound: BoundProgram, names: Collection[str], sample: Sequence[Logged]) -> Iterator[str]:
    """What some examples show to be wrong with these models, which were trained elsewhere."""

    def evaluated(examples: Sequence[Logged]) -> list[Batch]:
        stages = THROUGH_SCORE if bound.program.terms else THROUGH_FEATURES
        return [run(Batch.of(bound, [logged.example]), stages) for logged in examples]

    sample = [logged for logged in sample if logged.example.actions]
    results = zip(sample, isolating(evaluated, sample), strict=True)
    scored = [(logged, batch) for logged, batch in results if isinstance(batch, Batch)]
    for name in names:
        features = bound.parameters.models[name].known_categories().keys()
        batches = [batch.features for _, batch in scored]
        values = {f: {v for b in batches if f in b.plan.outputs for v in b.values(f)} for f in features}
        yield from _unseen_categories(bound, name, values)
    if bound.program.terms:
        yield from _backwards(bound, scored)


def golden_faults(
    bound: BoundProgram, names: Collection[str], goldens: Sequence[Golden], old_goldens: Sequence[Golden]
) -> Iterator[str]:
    """The same without a log, from the golden requests of this package and of the old one.

    Goldens have made-up ids, so only a category that several of them have counts.
    """
    for name in names:
        values = {}
        for feature in bound.parameters.models[name].known_categories():
            counts = Counter(value for golden in goldens for value in set(golden.features.get(feature, ())))
            is_few = any(count >= _LEAST_GOLDENS_A_CATEGORY for value, count in counts.items() if value not in _BLANKS)
            values[feature] = set(counts) if is_few else set()
        yield from _unseen_categories(bound, name, values)
    if names and bound.program.terms:
        yield from _reverse_of_old(bound, old_goldens)


def _unseen_categories(bound: BoundProgram, name: str, values: dict[str, set[str | None]]) -> Iterator[str]:
    model = bound.parameters.models[name]
    for feature, knows in model.known_categories().items():
        spellings = model.info.spellings.get(feature, {})
        words = sorted(word for word in values[feature] if word is not None and word not in _BLANKS)
        is_flag = set(words) <= {"true", "false"} and spellings.keys() & {"true", "false"}
        # One value shows nothing, since CatBoost's file has only one of a feature's two.
        if len(words) > 1 and not is_flag and not any(knows(spellings.get(word, word)) for word in words):
            yield (
                f"model {name!r} has never seen any value of the feature {feature!r}, such as {brief(words[0])}; "
                "make the feature spell them as they were in training"
            )


def _backwards(bound: BoundProgram, scored: Sequence[tuple[Logged, Batch]]) -> Iterator[str]:
    earned, scores, groups = list[float](), list[float](), list[int]()
    for number, (logged, batch) in enumerate(scored):
        if len(batch.scores) == len(logged.example.actions):
            earned += rewards(bound.algorithm.reward, logged)
            scores += [batch.scores[position] for position in logged.outcomes]
            groups += [number] * len(logged.outcomes)
    auc = _auc_if_below_chance(earned, scores, groups)
    if auc is not None:
        yield f"the package ranks the log worse than chance, with an AUC of {auc:.2f}. {_how_to_reverse(bound)}"


def _reverse_of_old(bound: BoundProgram, old_goldens: Sequence[Golden]) -> Iterator[str]:
    """The old package stands in for outcomes: an action is good if it was in the better half."""
    was_good, scores, groups = list[float](), list[float](), list[int]()
    replaying = for_replay(bound, old_goldens, with_rules=False)
    goldens = isolating(partial(compute, replaying), [old.inputs for old in old_goldens])
    for number, (golden, old) in enumerate(zip(goldens, old_goldens, strict=True)):
        if isinstance(golden, Golden) and len(golden.scores) == len(old.scores) > 0:
            was_good += (np.array(old.scores) > np.median(old.scores)).tolist()
            scores += golden.scores
            groups += [number] * len(golden.scores)
    if _auc_if_below_chance(was_good, scores, groups) is not None:
        yield (
            "the package puts first what the old one puts last; give `data=`, to judge it by outcomes. "
            + _how_to_reverse(bound)
        )


def _auc_if_below_chance(earned: Sequence[float], scores: Sequence[float], groups: Sequence[int]) -> float | None:
    """The mean AUC of some requests, if it is clearly worse than chance."""
    aucs = Rankings(np.array(earned, float), np.array(scores), np.array(groups)).auc() if groups else np.empty(0)
    aucs = aucs[~np.isnan(aucs)]
    if len(aucs) < _LEAST_REQUESTS:
        return None
    standard_error = aucs.std() / np.sqrt(len(aucs))
    is_below_chance = aucs.mean() < min(_WORST_AUC, 0.5 - _STANDARD_ERRORS * standard_error)
    return float(aucs.mean()) if is_below_chance else None


def _how_to_reverse(bound: BoundProgram) -> str:
    blend = blend_of(bound.program.settings, bound.parameters.models)
    opposite = json.dumps({"score": {term: -weight for term, weight in blend.items()}})
    return (
        "A classifier gives the chance of its second label, such as `skip` after `click`; to rank by the first, add "
        f"`hyperparameters={opposite}`"
    )
