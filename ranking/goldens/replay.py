"""The replay of golden requests through the pipeline."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise, zip_longest

import numpy as np
from msgspec.structs import replace

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import floats_or_none
from rankstream.features.columns.types import Floats
from rankstream.features.errors import BadValue, FeatureError
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.cached_tables import CachedTables, FetchedRows, WantedRows
from rankstream.features.runtime.row_cache import Row
from rankstream.models.errors import PackageError
from rankstream.ranking.algorithms.hyperparameters import FirstStage
from rankstream.ranking.goldens.comparison import ADVICE, check_rule_titles, compare
from rankstream.ranking.goldens.inputs import as_requests
from rankstream.ranking.goldens.records import (
    Golden,
    Inputs,
    RuleEffect,
    read_goldens,
)
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import BoundProgram, bind, rebind
from rankstream.ranking.pipeline.program import compile_program
from rankstream.ranking.pipeline.runner import THROUGH_FEATURES, THROUGH_SCORE, run
from rankstream.ranking.slate.exploration import Exploration
from rankstream.ranking.slate.policy import BoundRule, apply_rules, place

_REQUESTS_AT_ONCE = 4

Complete = Callable[[str, Key], Row | None]
"""A function that gives the row of a key that its table lacks."""


class _CompletedTables(CachedTables):
    """A package's tables, with rows for the keys that they lack. A live table has only such rows."""

    def __init__(self, bound: BoundProgram, complete: Complete) -> None:
        super().__init__(bound.program.plan.columns)
        self._package, self._complete_row = bound.parameters.required_package, complete

    def fetch(self, wanted: WantedRows, deadline: float | None = None) -> FetchedRows:
        packaged = {name: keys for name, keys in wanted.items() if name in self._package.manifest.tables}
        found, rows = self._package.fetch(packaged), {}
        for name, keys in wanted.items():
            pairs = zip_longest(keys, found.get(name, ()))
            rows[name] = [self._complete_row(name, key) if row is None else row for key, row in pairs]
        return rows


def for_goldens(bound: BoundProgram, *, with_rules: bool) -> BoundProgram:
    """A package's program that computes every model for every action, under the code's own rules, with no table yet.

    Rules in the hyperparameters need no check, since they are part of the package.
    """
    algorithm = bound.algorithm if with_rules else bound.algorithm.without_rules()
    settings = replace(bound.program.settings, policies=(), exploration=Exploration(), first_stage=FirstStage())
    program = compile_program(algorithm, settings, bound.parameters.manifest, with_every_model=True)
    return bind(program, {}, bound.parameters)


def completed(bound: BoundProgram, complete: Complete) -> BoundProgram:
    """A program for goldens, with its package's tables in an empty cache. `complete` gives the rows they lack."""
    return rebind(bound, _CompletedTables(bound, complete).as_sources())


def for_replay(bound: BoundProgram, goldens: Sequence[Golden], *, with_rules: bool) -> BoundProgram:
    """A program for goldens that has the made-up rows of these goldens."""
    tables = bound.algorithm.graph.tables
    made_up = (row for golden in goldens for row in golden.rows or () if row.table in tables)
    rows = {(row.table, row.key): dict.fromkeys(tables[row.table].columns) | row.columns for row in made_up}
    return completed(for_goldens(bound, with_rules=with_rules), lambda table, key: rows.get((table, key)))


def replay(bound: BoundProgram, inputs: Sequence[Inputs]) -> Batch:
    """Golden requests after the stages up to `score`. Where the models only predict, every score is 0."""
    batch = Batch.of(bound, as_requests(bound, inputs))
    if bound.program.terms:
        return run(batch, THROUGH_SCORE)
    run(batch, THROUGH_FEATURES)
    batch.scores = np.zeros(batch.features.frame.size)
    return batch


def compute(bound: BoundProgram, inputs: Sequence[Inputs], recorded: Sequence[Golden] = ()) -> list[Golden]:
    """The goldens of these inputs. The rules get the `recorded` scores, so that rounding cannot reorder a slate."""
    batch = replay(bound, inputs)
    features, scores = batch.features, batch.scores
    values = {name: list(features.values(name)) for name in features.names}
    predictions = {name: model.predict(features) for name, model in bound.parameters.models.items()}
    given = np.array([score for golden in recorded for score in golden.scores])
    effects = [
        _effects(rule, features, given if len(given) == len(scores) else scores) for rule in bound.program.policy.rules
    ]
    return [
        Golden(
            inputs[number],
            {name: column[start:end] for name, column in values.items()},
            scores[start:end].tolist() if bound.program.terms else [],
            {name: column[start:end].tolist() for name, column in predictions.items()},
            rules=[of_rule[number] for of_rule in effects],
        )
        for number, (start, end) in enumerate(pairwise(features.frame.bounds))
    ]


def _effects(rule: BoundRule, features: FeatureBatch, scores: Floats) -> list[RuleEffect]:
    effects = []
    for builder in apply_rules(features, scores, [rule]):
        utilities = floats_or_none(builder.utility.ravel(), np.isnan(builder.utility).ravel())
        effects.append(
            RuleEffect(
                rule.title, rule.settings, utilities, place(builder, Exploration(), 0).actions.tolist(), rule.source
            )
        )
    return effects


def verified(
    bound: BoundProgram, exclusive: Callable[[], AbstractContextManager[object]] = nullcontext, with_rules: bool = True
) -> BoundProgram:
    """The same program, once the code has computed what its package recorded. Otherwise it raises `PackageError`.

    `exclusive` is held while feature code runs, which need not be thread-safe.
    """
    goldens = read_goldens(bound.parameters.required_package)
    recorded_rules = goldens[0].rules if with_rules else None
    replaying = for_replay(bound, goldens, with_rules=recorded_rules is not None)
    if recorded_rules is not None:
        check_rule_titles(recorded_rules, replaying.program.policy.rules)
    replayed = []
    try:
        of_sources = [bound.evaluator_of(bound.program.candidates.sources)] if bound.program.candidates else []
        for evaluator in (replaying.evaluator, bound.evaluator, *of_sources):
            evaluator.compute_constants()
        for start in range(0, len(goldens), _REQUESTS_AT_ONCE):
            with exclusive():
                some = goldens[start : start + _REQUESTS_AT_ONCE]
                replayed += compute(replaying, [golden.inputs for golden in some], some)
    except (FeatureError, BadValue) as error:
        raise PackageError(f"on the package's golden requests, {error}; {ADVICE}") from error
    compare(replaying, list(zip(goldens, replayed, strict=True)))
    return bound
