"""Off-policy estimates: what a candidate would have earned, from a log that explored."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from rankstream.features.columns.actions import positions_by_id
from rankstream.features.columns.types import Array, Floats
from rankstream.offline.data.files import DataError
from rankstream.offline.data.logged import Logged
from rankstream.offline.data.shown import rewards, shown_ids
from rankstream.offline.data.visitors import unit_of
from rankstream.offline.intervals import Estimate, bootstrap
from rankstream.ranking.algorithms.model import Reward
from rankstream.ranking.messages.requests import Shown
from rankstream.ranking.slate.builder import SlateBuilder
from rankstream.ranking.slate.exploration import Exploration
from rankstream.ranking.slate.policy import chances_of, place

LEAST_SAMPLE, LEAST_REWARDED = 100, 10
_LEAST_MEAN_WEIGHT = 0.7
_DRAWS, _FEW_DRAWS = 100, 5
"""The candidate's rankings to draw where they give the weights, and where only the reward model reads them."""

Builders = Callable[[Sequence[Logged]], Iterable[SlateBuilder]]
"""The candidate's, one for each example, with its rules applied."""


class Evaluation(Struct):
    """The result of an off-policy evaluation. Each estimate is of a request's reward, in the `top` positions."""

    weighting: Literal["prefix", "position"]
    top: int
    examples: int
    skipped: dict[str, int]
    logged: Estimate
    ips: Estimate
    snips: Estimate
    doubly_robust: Estimate
    """A reward model's prediction for the candidate, corrected by the weighted errors that it made on the log."""
    difference: Estimate
    """The difference of `snips` less `logged`."""
    effective_sample_size: float
    effective_rewarded: float
    mean_weight: float
    refusal: str | None


class _Cells(NamedTuple):
    """What is known of the log. Each array has a row for each position, and a column for each example."""

    present: Floats
    weights: Floats
    earned: Floats
    scores: Floats
    """The candidate's score of the action that was shown."""
    filled: Floats
    """The chance that the candidate shows any action there."""
    expected_scores: Floats
    """The mean score of the action that the candidate shows there."""


def evaluate(
    batches: Iterable[tuple[Sequence[Logged], Sequence[Logged]]],
    builders: Builders,
    exploration: Exploration,
    reward: Reward,
    top: int,
    user: str | None = None,
) -> Evaluation:
    """Estimate a candidate's reward. Each batch comes twice: in the algorithm's types, and as it was logged."""
    numbers, units, skipped, weighting = array("d"), array("q"), Counter[str](), None
    for typed, plain in batches:
        usable = [pair for pair in zip(typed, plain, strict=True) if _weighting(pair[0])]
        skipped["examples with no probabilities"] += len(typed) - len(usable)
        for (logged, raw), builder in zip(
            usable, builders([logged for logged, _ in usable]) if usable else (), strict=True
        ):
            weighting = weighting or _weighting(logged)
            if weighting != _weighting(logged):
                raise DataError(
                    f"{logged.place}: some rankings have `probability` and some `propensity`; evaluate them apart"
                )
            shown = logged.example.ranking or ()
            earned = dict(zip(shown_ids(logged), rewards(reward, logged), strict=True))
            rows = positions_by_id(builder.request.actions)
            rankings = _rankings(builder, exploration, top, _DRAWS if weighting == "position" else _FEW_DRAWS)
            weighed = (
                _by_prefix(builder, exploration, shown, top)
                if weighting == "prefix"
                else _by_position(rankings, rows, shown, top)
            )
            cells, scores = np.zeros((len(_Cells._fields), top)), np.nan_to_num(builder.utility[0], posinf=0, neginf=0)
            for position, weight, entry in weighed:
                placed = [ranking[position] for ranking in rankings if len(ranking) > position]
                score = scores[rows[str(entry.id)]] if weight else 0
                expected = len(placed) / len(rankings), scores[placed].sum() / len(rankings)
                cells[:, position] = 1, weight, earned.get(str(entry.id), 0), score, *expected
            numbers.extend(cells.ravel().tolist())
            units.append(unit_of(raw, user)[1])
    if weighting is None:
        raise DataError(
            f"none of the {skipped.total():,} examples has a ranking with `probability` or `propensity`; "
            "collect a log with exploration.policy set"
        )
    columns = np.reshape(numbers, (-1, len(_Cells._fields), top)).transpose(1, 2, 0)
    return _estimates(weighting, _Cells(*columns), np.array(units), +skipped)


def _weighting(logged: Logged) -> Literal["prefix", "position"] | None:
    shown = logged.example.ranking or ()
    if shown and all(entry.propensity for entry in shown):
        return "position"
    return "prefix" if shown and all(entry.probability for entry in shown) else None


def _by_prefix(
    builder: SlateBuilder, exploration: Exploration, shown: Sequence[Shown], top: int
) -> Iterator[tuple[int, float, Shown]]:
    """How much likelier the candidate is than the log to show this entry and all above it."""
    weight = 1.0
    for position, (entry, chance) in enumerate(zip(shown, chances_of(builder, exploration, shown[:top]), strict=False)):
        yield position, (weight := weight * chance / (entry.probability or 1)), entry


def _rankings(builder: SlateBuilder, exploration: Exploration, top: int, draws: int) -> list[list[int]]:
    """Equally likely rankings of the candidate's. Drawing them leaves an estimate unbiased."""
    builder = copy(builder)
    builder.request = copy(builder.request)
    builder.request.top_k = top
    if exploration.epsilon == 1 and exploration.policy == "epsilon-greedy" and builder.is_static:
        present = (~np.isnan(builder.utility[0])).nonzero()[0]
        shifted = np.add.outer(np.arange(len(present)), np.arange(min(top, len(present))))
        return present[shifted % len(present)].tolist() or [[]]
    seeds = (f"{builder.request.id}/{draw}" for draw in range(draws if exploration.is_on else 1))
    return [place(builder, exploration, seed).actions.tolist() for seed in seeds]


def _by_position(
    rankings: Sequence[Sequence[int]], rows: Mapping[str, int], shown: Sequence[Shown], top: int
) -> Iterator[tuple[int, float, Shown]]:
    """How much likelier it is to show this entry at this position."""
    for number, entry in enumerate(shown, 1):
        position = (entry.position or number) - 1
        if position < top:
            row = rows.get(str(entry.id))
            hits = sum(len(ranking) > position and ranking[position] == row for ranking in rankings)
            yield position, hits / len(rankings) / (entry.propensity or 1), entry


def _doubly_robust(cells: _Cells, units: Array) -> Floats:
    """Each example's doubly robust value.

    The reward model is a line in the candidate's score for each position, fitted by weighted least squares. Half of
    the units get the model of the other half, so that no example is judged by a model that saw it.
    """
    _, first, owner = np.unique(units, return_index=True, return_inverse=True)
    is_odd, values = first.argsort().argsort()[owner] % 2 == 1, np.zeros(len(units))
    for _, weights, earned, scores, filled, expected in zip(*cells, strict=True):
        for judged in (is_odd, ~is_odd):
            learnt, level, slope = weights * ~judged, 0.0, 0.0
            if learnt.any():
                centre, mean = (np.average(column, weights=learnt) for column in (scores, earned))
                if np.ptp(scores[learnt > 0]):
                    slope = learnt @ ((scores - centre) * (earned - mean)) / (learnt @ (scores - centre) ** 2)
                level = mean - slope * centre
            values += judged * (level * filled + slope * expected + weights * (earned - level - slope * scores))
    return values


def _estimates(
    weighting: Literal["prefix", "position"], cells: _Cells, units: Array, skipped: dict[str, int]
) -> Evaluation:
    present, weights, earned = cells[:3]
    top = int(np.flatnonzero(present.sum(axis=1)).max(initial=0)) + 1
    parts = np.array([present, weights, weights * earned])[:, :top]
    # A prefix's weights spread out as it grows, so each position is normalised by itself.
    groups = parts if weighting == "prefix" else parts.sum(axis=1, keepdims=True)
    columns = np.vstack([np.ones(len(units)), earned.sum(axis=0), *groups])

    def snips(count: Floats, _: Floats, *totals: Floats) -> Floats:
        entries, weight, weighted = np.reshape(totals, (3, -1, *np.shape(count)))
        return (entries * weighted / np.maximum(weight, 1e-300)).sum(axis=0) / count  # type: ignore[no-any-return]

    last = weights[top - 1][present[top - 1] > 0] if weighting == "prefix" else weights[present > 0]
    sample, rewarded = _effective(last), _effective(np.abs(parts[2].sum(axis=0)))
    mean_weight = float(last.mean()) if len(last) else 0.0
    refusal = None
    if sample < LEAST_SAMPLE or rewarded < LEAST_REWARDED:
        refusal = (
            f"the log overlaps the candidate too little: its effective size is {sample:.0f} examples and "
            f"{rewarded:.0f} rewards, and it needs {LEAST_SAMPLE} and {LEAST_REWARDED}; "
            "log or explore more, or lower `top=`"
        )
    elif mean_weight < _LEAST_MEAN_WEIGHT:
        refusal = f"the mean weight is {mean_weight:.2f} and not 1: the candidate often shows what the log never could"
    return Evaluation(
        weighting,
        top,
        len(units),
        skipped,
        bootstrap(units, columns[:2], lambda count, total: total / count),
        bootstrap(units, np.array([parts[2].sum(axis=0), columns[0]]), np.divide),
        bootstrap(units, columns, snips),
        bootstrap(units, np.array([_doubly_robust(cells, units), columns[0]]), np.divide),
        bootstrap(units, columns, lambda count, total, *rest: snips(count, total, *rest) - total / count),
        sample,
        rewarded,
        mean_weight,
        refusal,
    )


def _effective(weights: Floats) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum()) if weights.any() else 0.0
