"""The replay of golden requests through the pipeline, and the comparison with what their package recorded."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain, pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import floats_or_none
from rankstream.features.columns.types import Floats
from rankstream.features.errors import BadValue, FeatureError, brief
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.features.runtime.row_cache import CachedTables, Row
from rankstream.models.errors import PackageError
from rankstream.models.packages.reader import PackageReader
from rankstream.ranking.goldens.inputs import as_requests
from rankstream.ranking.goldens.records import (
    ABSOLUTE_TOLERANCE,
    RELATIVE_TOLERANCE,
    Golden,
    Inputs,
    RuleEffect,
    close,
    read_goldens,
)
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.context import Context, term_values
from rankstream.ranking.pipeline.runner import THROUGH_FEATURES, THROUGH_SCORE, run
from rankstream.ranking.slate.exploration import Exploration
from rankstream.ranking.slate.policy import BoundRule, Policy, apply_rules, place

_REQUESTS_AT_ONCE = 4
_ADVICE = "retrain, under a new version if the old code still serves"

Complete = Callable[[str, Key], Row | None]
"""A function that gives the row of a key that its table lacks."""


class _CompletedRows(NamedTuple):
    package: PackageReader
    complete: Complete

    def fetch(self, wanted: Mapping[str, Sequence[Key]], deadline: float | None = None) -> dict[str, list[Row | None]]:
        """A live table is in no package, unless it was packaged when the package was built."""
        found = self.package.fetch(
            {name: keys for name, keys in wanted.items() if name in self.package.manifest.tables}
        )
        return {
            name: [
                self.complete(name, key) if row is None else row for key, row in zip_longest(keys, found.get(name, ()))
            ]
            for name, keys in wanted.items()
        }


def golden_context(context: Context, *, with_rules: bool) -> Context:
    """A copy that computes every model for every action, under the code's own rules, and that has its own cache.

    Rules in the hyperparameters need no check, since they are part of the package.
    """
    algorithm, source = context.algorithm, context.features
    policy = Policy(algorithm.graph, algorithm.rules if with_rules else (), Exploration())
    features = {name: [feature.name for feature in model.info.features] for name, model in context.models.items()}
    extra = term_values(algorithm, context.terms, context.models) | policy.inputs
    plan = algorithm.plan(dict.fromkeys(chain(*features.values())), context.hyperparameters, (), extra, features)
    evaluator = Evaluator(plan, source.constants, source.score)
    return context.computing(evaluator, policy=policy, tables=CachedTables(plan.columns), counters=None, live=None)


def completed(context: Context, complete: Complete) -> Context:
    """A copy of a golden context in which `complete` gives the rows that the tables lack. Its cache starts empty."""
    assert context.package
    tables, rows = CachedTables(context.features.plan.columns), _CompletedRows(context.package, complete)
    return context.computing(context.features, tables=tables, rows=rows)


def replay_context(context: Context, goldens: Sequence[Golden], *, with_rules: bool) -> Context:
    """A golden context that has the made-up rows of these goldens."""
    tables = context.algorithm.graph.tables
    made_up = (row for golden in goldens for row in golden.rows or () if row.table in tables)
    rows = {(row.table, row.key): dict.fromkeys(tables[row.table].columns) | row.columns for row in made_up}
    return completed(golden_context(context, with_rules=with_rules), lambda table, key: rows.get((table, key)))


def replay(context: Context, inputs: Sequence[Inputs]) -> Batch:
    """Golden requests after the stages up to `score`. Where the models only predict, every score is 0."""
    batch = run(Batch.of(context, as_requests(context, inputs)), THROUGH_SCORE if context.terms else THROUGH_FEATURES)
    batch.scores = batch.scores if context.terms else np.zeros(batch.features.frame.size)
    return batch


def compute(context: Context, inputs: Sequence[Inputs], recorded: Sequence[Golden] = ()) -> list[Golden]:
    """The goldens of these inputs. The rules get the `recorded` scores, so that rounding cannot reorder a slate."""
    batch = replay(context, inputs)
    features, scores = batch.features, batch.scores
    values = {name: list(features.values(name)) for name in features.names}
    predictions = {name: model.predict(features) for name, model in context.models.items()}
    given = np.array([score for golden in recorded for score in golden.scores])
    effects = [
        _effects(rule, features, given if len(given) == len(scores) else scores) for rule in context.policy.rules
    ]
    return [
        Golden(
            inputs[number],
            {name: column[start:end] for name, column in values.items()},
            scores[start:end].tolist() if context.terms else [],
            {name: column[start:end].tolist() for name, column in predictions.items()},
            rules=[of_rule[number] for of_rule in effects],
        )
        for number, (start, end) in enumerate(pairwise(features.frame.bounds))
    ]


def _effects(bound: BoundRule, features: FeatureBatch, scores: Floats) -> list[RuleEffect]:
    effects = []
    for builder in apply_rules(features, scores, [bound]):
        utilities = floats_or_none(builder.utility.ravel(), np.isnan(builder.utility).ravel())
        effects.append(
            RuleEffect(
                bound.title, bound.settings, utilities, place(builder, Exploration(), 0).actions.tolist(), bound.source
            )
        )
    return effects


def verified(
    context: Context, exclusive: Callable[[], AbstractContextManager[object]] = nullcontext, with_rules: bool = True
) -> Context:
    """The same context, once the code has computed what its package recorded. Otherwise it raises `PackageError`.

    `exclusive` is held while feature code runs, which need not be thread-safe.
    """
    assert context.package
    goldens = read_goldens(context.package)
    if with_rules := with_rules and goldens[0].rules is not None:
        titles = [rule.title for rule in context.policy.rules[: len(context.algorithm.rules)]]
        for was, now in zip_longest((effect.title for effect in goldens[0].rules or ()), titles):
            if was != now:
                raise _changed_rule(
                    f"the package was built with {was or 'no more rules'}, and the code has {now or 'no more'}"
                )
    replaying = replay_context(context, goldens, with_rules=with_rules)
    replayed = []
    try:
        for evaluator in (replaying.features, context.features):
            evaluator.compute_constants()
        for start in range(0, len(goldens), _REQUESTS_AT_ONCE):
            with exclusive():
                some = goldens[start : start + _REQUESTS_AT_ONCE]
                replayed += compute(replaying, [golden.inputs for golden in some], some)
    except (FeatureError, BadValue) as error:
        raise PackageError(f"on the package's golden requests, {error}; {_ADVICE}") from error
    _compare(replaying, list(zip(goldens, replayed, strict=True)))
    return context


def _compare(context: Context, pairs: Sequence[tuple[Golden, Golden]]) -> None:
    slack = max((model.backend.tolerance for model in context.models.values()), default=0)
    close_score = partial(close, relative=RELATIVE_TOLERANCE + slack, absolute=ABSOLUTE_TOLERANCE + slack)
    close_feature = close_score if context.features.plan.scores else close
    if inexact := context.features.plan.tolerance:
        close_feature = partial(close, relative=inexact, absolute=inexact)
    changed: dict[str, str] = {}
    for then, now in pairs:
        for name, values in now.features.items():
            for recorded, value in zip(then.features.get(name, ()), values, strict=False):
                if not close_feature(recorded, value):
                    changed.setdefault(name, f"{name!r} (was {brief(recorded)}, is {brief(value)})")
    if changed:
        listed = ", ".join([*list(changed.values())[:5], *map(repr, list(changed)[5:])])
        raise PackageError(f"the code computes other values than the package's did for {listed}; {_ADVICE}")
    for then, now in pairs:
        if inexact:  # A text model's last digits differ between processors, and a tree's threshold may lie between.
            if any(
                list(then.features.get(name, values)) != values
                for name, values in now.features.items()
                if _is_number(values)
            ):
                continue
            close_score = partial(close, relative=inexact, absolute=inexact)
        for name, values in then.predictions.items():
            if not close_score(values, now.predictions.get(name)):
                raise PackageError(f"the features match the golden requests, but the scores of model {name!r} do not")
        if not close_score(then.scores, now.scores):
            raise PackageError("the features match the golden requests, but the model's scores do not")
        for was, effect in zip(then.rules or (), now.rules or (), strict=False):
            if was.settings != effect.settings:
                raise _changed_rule(
                    f"{was.title} had {was.settings} when the package was built, and has {effect.settings}"
                )
            # Your own rule may use chance or the clock, so other results alone do not show that it has changed.
            is_same_code = was.source is not None and was.source == effect.source
            if not is_same_code and not (close_score(was.utilities, effect.utilities) and was.slate == effect.slate):
                raise _changed_rule(f"{was.title} gives other results than it did when the package was built")


def _is_number(values: Sequence[object]) -> bool:
    return any(isinstance(value, float) for value in values)


def _changed_rule(cause: str) -> PackageError:
    return PackageError(f"{cause}; if that is meant, `rankstream pack` the package with this code")
