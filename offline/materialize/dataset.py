"""Labelled features from a log, computed by the code that serves."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Numbers
from rankstream.features.columns.types import Array, Floats
from rankstream.features.errors import FeatureError, brief
from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.encoder import Encoder, ModelInput
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Entry
from rankstream.offline.data.logged import Logged, Spellings
from rankstream.offline.data.shown import kept_rows, narrowed, rewards, shown_ids, shown_positions, shown_rows
from rankstream.offline.materialize.chunks import ChunkEvaluator
from rankstream.offline.materialize.materializer import Materializer
from rankstream.ranking.algorithms.hyperparameters import MAIN_MODEL
from rankstream.ranking.algorithms.model import Reward, Weight
from rankstream.ranking.goldens.records import close

_SAMPLE_SIZE = 64
_MOST_OPEN_EXAMPLES, _NEGATIVES = 200_000, 40
"""How many examples with no actions are learnt from, and how many of each one's candidates that earned nothing."""

Case = tuple[str, str]
"""A feature, and `missing` or `present`."""


@dataclass(frozen=True)
class Dataset:
    """The labelled features of a log, with a row for each action that was shown."""

    features: list[FeatureSpec]
    inputs: ModelInput
    labels: Floats
    groups: Array
    """Each row's example."""
    clocks: Array
    """Each example's place in time."""
    sample: list[Logged]
    """Some examples at random, and those that first showed a feature present or missing."""
    ids: list[tuple[str, str]]
    """Each row's request and action, if they were asked for."""
    unmatched: dict[str, Key]
    """The tables that have none of the keys that were asked for, each with one such key."""
    positions: Array
    """The position that each row was shown in, from 1. It is empty unless position bias is corrected."""
    weights: Floats
    """Each example's weight by the algorithm's own function."""


class _Part(NamedTuple):
    inputs: ModelInput
    labels: Floats
    sizes: Array
    firsts: dict[Case, int]
    """The first example of the chunk to show each case."""
    spellings: Spellings
    unmatched: dict[str, Key | None]
    ids: list[tuple[str, str]]
    positions: Array
    weights: Floats


def build_dataset(
    materializer: Materializer, warn: Callable[[str], None], model: str | None = None, with_ids: bool = False
) -> Dataset:
    """The dataset of a model's features, label and rows, or with no model of all features and the reward."""
    inputs, labels, sizes, clocks, identities, ids = [], [], [], [], [], []
    positions, weights = [], []
    sampler, spellings = _Sampler(), Spellings()
    unmatched: dict[str, Key | None] = {}
    for chunk, part in materializer.run(
        "computing features", partial(_compute, model, with_ids), model, _MOST_OPEN_EXAMPLES
    ):
        ids += part.ids
        inputs.append(part.inputs)
        labels.append(part.labels)
        sizes.append(part.sizes)
        positions.append(part.positions)
        weights.append(part.weights)
        clocks.append(np.array([entry.clock for entry in chunk]))
        identities.append(np.array([hash((entry.id, materializer.log.timed and entry.clock)) for entry in chunk]))
        sampler.offer(chunk, part)
        spellings.merge(part.spellings)
        unmatched |= {table: key for table, key in part.unmatched.items() if key is None or table not in unmatched}
    if not sampler.random:
        before = (
            "" if materializer.span.until is None else f" before {materializer.log.moment(materializer.span.until)}"
        )
        raise DataError(
            f"{materializer.log.path} has no example with actions{before}"
            + ", and none whose outcome a source finds" * bool(materializer.algorithm.graph.declared_candidates)
            + f" for model {model!r}" * (model not in (None, MAIN_MODEL))
        )
    evaluator = materializer.evaluator(model)
    features = _labelling(evaluator, model)[0]
    sample = list(map(evaluator.read, sampler.random))
    check_independence(evaluator, _with_actions(evaluator, sample))
    blank = [feature.name for feature in features if (feature.name, "present") not in sampler.telling]
    if blank:
        warn(f"missing or 0 in every example: {', '.join(blank)}; check the names of their fields, columns and events")
    repeats = sum(map(len, identities)) - len(np.unique(np.concatenate(identities)))
    if repeats:
        warn(f"{repeats} of the examples repeat another's id and time, and count again")
    sample += map(evaluator.read, {entry.place: entry for entry in sampler.telling.values()}.values())
    sample = _with_actions(evaluator, sample)
    evaluated = evaluator.evaluate(sample)
    for number, logged in enumerate(sample):
        logged.example.counters = evaluated.reader.counter_readings(number)  # For the golden requests.
    groups = np.arange(sum(map(len, sizes)), dtype=np.int32).repeat(np.concatenate(sizes))
    absent = {table: key for table, key in unmatched.items() if key is not None}
    return Dataset(
        features,
        ModelInput.join(inputs),
        np.concatenate(labels),
        groups,
        np.concatenate(clocks),
        sample,
        ids,
        absent,
        np.concatenate(positions),
        np.concatenate(weights),
    )


def _with_actions(evaluator: ChunkEvaluator, examples: Sequence[Logged]) -> list[Logged]:
    """The examples, with their candidates where they have left out their actions."""
    return list(narrowed(examples, evaluator.batch_of(examples)))


def _labelling(evaluator: ChunkEvaluator, model: str | None) -> tuple[list[FeatureSpec], Reward, Reward | None]:
    if model is None:
        return (
            list(map(evaluator.plan.spec, evaluator.algorithm.features_on(evaluator.hyperparameters))),
            evaluator.algorithm.reward,
            None,
        )
    resolved = evaluator.models[model]
    return list(map(evaluator.plan.spec, resolved.features)), resolved.reward, resolved.model.rows


def _compute(model: str | None, with_ids: bool, evaluator: ChunkEvaluator, chunk: Sequence[Entry]) -> _Part:
    (features, reward, keeps), batch = _labelling(evaluator, model), list(map(evaluator.read, chunk))
    evaluated = evaluator.evaluate(batch)
    shown = [kept_rows(keeps, logged) if keeps else logged for logged in narrowed(batch, evaluated)]
    shown = [logged if logged.open_outcomes is None else _sampled_rows(logged) for logged in shown]
    return _Part(
        Encoder(features).encode(evaluated.features).take(shown_rows(shown, evaluated.features.frame)),
        np.array([earned for logged in shown for earned in rewards(reward, logged)]),
        np.array([len(logged.outcomes) for logged in shown]),
        _firsts(evaluated.features),
        evaluator.read.spellings,
        evaluator.unmatched,
        [(str(logged.example.id), action) for logged in shown if with_ids for action in shown_ids(logged)],
        np.array(
            list(_positions(batch, shown)) if evaluator.hyperparameters.sample_weights.position_bias else (), np.int32
        ),
        np.array([_weight(evaluator.models[model].owner.weight if model else None, logged) for logged in batch]),
    )


def _sampled_rows(logged: Logged) -> Logged:
    """An example with its found outcomes and some other candidates. It has no row if the sources found no outcome."""
    earning = [position for position, outcomes in logged.outcomes.items() if outcomes]
    others = [position for position, outcomes in logged.outcomes.items() if not outcomes] if earning else []
    draws = np.random.default_rng(logged.clock).permutation(others)[:_NEGATIVES].tolist() if others else []
    kept = {position: logged.outcomes[position] for position in sorted(earning + draws)}
    return msgspec.structs.replace(logged, outcomes=kept)


def _positions(whole: Sequence[Logged], narrowed: Sequence[Logged]) -> Iterator[int]:
    for before, after in zip(whole, narrowed, strict=True):
        before = after if before.open_outcomes is not None else before
        by_id = dict(zip((action.id for action in before.example.actions), shown_positions(before), strict=True))
        yield from (by_id[after.example.actions[at].id] for at in after.outcomes)


def _weight(function: Weight | None, logged: Logged) -> float:
    try:
        weight = float(function(logged.example)) if function else 1.0
    except Exception as error:
        raise DataError(f"{logged.place}: the weight raised {type(error).__name__}: {error}") from error
    if not 0 <= weight < np.inf:
        raise DataError(f"{logged.place}: the weight is {weight}, and must be a finite number of at least 0")
    return weight


def _firsts(evaluated: FeatureBatch) -> dict[Case, int]:
    firsts = {}
    for name in evaluated.names:
        column = evaluated.column(name)
        missing = column.missing()
        filled = ~missing & (column.values != 0) if isinstance(column, Numbers) else ~missing
        for case, rows in (("missing", missing), ("present", filled)):
            if rows.any():
                firsts[name, case] = int(evaluated.frame.requests_of(evaluated.scope(name))[rows.argmax()])
    return firsts


def check_independence(evaluator: ChunkEvaluator, sample: Sequence[Logged]) -> None:
    """Refuse a feature whose value for a request depends on the other requests of its batch, or on chance."""
    evaluator.bound.evaluator.forget_rows()
    together = evaluator.evaluate(sample).features
    inexact = evaluator.plan.tolerance
    tolerances = [inexact] * 2 if inexact else []
    values = {name: together.values(name) for name in together.names}
    for logged, (start, end) in zip(sample, pairwise(together.frame.bounds), strict=True):
        evaluator.bound.evaluator.forget_rows()
        alone = evaluator.evaluate([logged]).features
        for name in values:
            if not close(values[name][start:end], alone.values(name), *tolerances):
                raise FeatureError(
                    f"feature {name!r} depends on its batch mates or on chance: request "
                    f"{logged.example.id!r} gets {brief(values[name][start:end])} in a batch and "
                    f"{brief(alone.values(name))} alone; for a mean or a rank, use per_request=True"
                )


class _Sampler:
    def __init__(self) -> None:
        self.random: list[Entry] = []
        self.telling: dict[Case, Entry] = {}
        self._generator = random.Random(0)
        self._offered = 0

    def offer(self, chunk: Sequence[Entry], part: _Part) -> None:
        for row in part.sizes.nonzero()[0].tolist():
            self._offered += 1
            if len(self.random) < _SAMPLE_SIZE:
                self.random.append(chunk[row])
            elif (position := self._generator.randrange(self._offered)) < _SAMPLE_SIZE:
                self.random[position] = chunk[row]
        for case, row in part.firsts.items():
            self.telling.setdefault(case, chunk[row])
