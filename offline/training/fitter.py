"""The fitter, which fits an algorithm's models, one after another, into a staged package.

A model whose score others learn from is also fitted to each first part of the log. An example then gets the score
of the latest of those that has seen only earlier examples, so no score knows its own label.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from rankstream.features.columns.types import Array
from rankstream.features.errors import RankstreamError, brief
from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.graph.sources import Position
from rankstream.features.runtime.encoder import Encoder
from rankstream.models.backends.backend import Fitting, Labelled, Learner, ModelFile, NewModel
from rankstream.models.backends.function import FunctionBackend
from rankstream.models.backends.registry import LEARNERS
from rankstream.models.packages.manifest import TrainingInfo
from rankstream.offline.data.files import DataError
from rankstream.offline.data.logged import Logged
from rankstream.offline.materialize.chunks import Fold
from rankstream.offline.materialize.dataset import Dataset, build_dataset
from rankstream.offline.materialize.materializer import Materializer
from rankstream.offline.metrics import ndcg
from rankstream.offline.training.diagnosis import Finding, UnmatchedTable, can_leak, constant_features, find_leaks
from rankstream.offline.training.position_bias import estimate_position_bias
from rankstream.offline.training.sample_weights import weighted_rows
from rankstream.ranking.algorithms.blend import blend_of
from rankstream.ranking.algorithms.model import Trees

_PARTS = 5
_LEAST_HELD_OUT = 10
"""With fewer examples than this to judge by, early stopping would follow noise."""


class Fitter:
    """The fitter of one algorithm's models. `report` gets each finding before any tree is fitted, and may raise."""

    def __init__(
        self,
        materializer: Materializer,
        threads: int,
        warn: Callable[[str], None],
        report: Callable[[Finding], None] | None = None,
    ) -> None:
        self._materializer, self._warn = materializer, warn
        self._report = report or (lambda finding: warn(str(finding)))
        self._threads = threads if materializer.hyperparameters.parallel else 1
        self._models = materializer.algorithm.models(materializer.hyperparameters)
        self.sample: list[Logged] = []
        self.metrics: dict[str, Any] = {}
        self.training: TrainingInfo | None = None
        for model in self._models.values():
            if isinstance(model.model.scorer, Trees):
                LEARNERS[model.model.scorer.kind].check_options(model.options)
        self._stacked = {needed for name in self._models for needed in materializer.evaluator(name).needed_models}

    def fit_all(self) -> None:
        """Fit every model that is not trained elsewhere."""
        for name, model in self._models.items():
            if model.model.scorer:
                self.fit(name)

    def dataset(self, name: str | None, with_ids: bool = False) -> Dataset:
        """The dataset of a model, or of all features. The models that it needs are fitted first."""
        needed_models = self._materializer.evaluator(name).needed_models
        self._stacked.update(needed_models)
        for needed in needed_models:
            if not self._models[needed].model.scorer:
                raise RankstreamError(f"model {needed!r} is trained elsewhere, so its scores may know their labels")
            self.fit(needed)
        dataset = build_dataset(self._materializer, self._warn, name, with_ids)
        for table, key in dataset.unmatched.items():
            self._report(UnmatchedTable(table, brief(key)))
        return dataset

    def fit(self, name: str) -> None:
        """Fit one model and add it to the package, unless it is there."""
        resolved, builder = self._models[name], self._materializer.builder
        if name in builder.models:
            return
        if not resolved.features:
            raise RankstreamError(f"model {name!r} of {resolved.owner} has no feature that is switched on")
        features = list(map(self._materializer.evaluator(name).plan.spec, resolved.features))
        if isinstance(resolved.model.scorer, Trees):
            content = self._fit_trees(name, features)
            info, members = self._learner(name).describe_fitted(name, content, features, resolved.model.classes)
        else:
            function = NewModel(
                name, b"", ModelFile(Path(), classes=resolved.model.classes), (), None, lambda _: features
            )
            info, members = FunctionBackend().describe(function)
            self._materializer.folds[name] = [Fold(0, info, None)]
        builder.add_model(
            name,
            replace(info, owner=None if resolved.owner is self._materializer.algorithm else str(resolved.owner)),
            members,
        )

    def _learner(self, name: str) -> Learner:
        scorer = self._models[name].model.scorer
        assert isinstance(scorer, Trees)
        return LEARNERS[scorer.kind]

    @cached_property
    def _position_bias(self) -> Sequence[float]:
        """The chance that each position is looked at, or nothing if all count alike."""
        materializer = self._materializer
        given = materializer.hyperparameters.sample_weights.position_bias
        if given is True:
            materializer.progress("estimating position bias", 0, None)
            given = tuple(estimate_position_bias(materializer.log, materializer.span))
            self.metrics["position_bias"] = given
        return given or ()

    def _fit_trees(self, name: str, features: list[FeatureSpec]) -> bytes:
        materializer, encoder, dataset = self._materializer, Encoder(features), self.dataset(name)
        constant = constant_features(dataset, encoder)
        if constant:
            self._warn(f"the same in every example: {', '.join(constant)}")
        # A feature may well tell classes apart.
        for leak in () if self._models[name].model.classes else find_leaks(dataset, encoder):
            plan = materializer.algorithm.plan([leak.feature], materializer.hyperparameters)
            if can_leak(plan, plan.outputs[leak.feature]):
                self._report(leak)
        self.sample += dataset.sample
        missing = {feature: float(absent.mean()) for feature, (_, absent) in encoder.columns(dataset.inputs).items()}
        self.metrics["missing"] = self.metrics.get("missing", {}) | missing
        clocks = dataset.clocks
        window = (
            (int(clocks.min()), int(clocks.max()), materializer.span.until)
            if materializer.log.timed
            else (None, None, None)
        )
        self.training = TrainingInfo(len(clocks), len(dataset.labels), *window)
        model_kind = (
            "classes" if self._models[name].model.classes else self._learner(name).loss_kind(self._models[name].options)
        )
        rows = weighted_rows(dataset, materializer, self._position_bias, model_kind)
        if name in self._stacked:
            self._fit_folds(name, features, rows, clocks)
        training, validation = _split(rows, clocks, materializer.hyperparameters.validation)
        rewards = dataset.labels[np.isin(dataset.groups, validation.groups)] if validation else dataset.labels
        del dataset, rows
        model = self._fitted(
            name, features, training, validation, "fitting trees" if len(self._models) == 1 else f"fitting {name}"
        )
        fitted = self._learner(name).inspect(model, features)
        self.metrics.setdefault("importance", {})[name] = fitted.importance
        # The held-out figure is for the model that ranks alone. Positions, a first stage or sampled candidates
        # would flatter it.
        ranks_alone = (
            blend_of(materializer.hyperparameters, self._models) == {name: 1}
            and not materializer.hyperparameters.first_stage.score
            and not materializer.algorithm.graph.declared_candidates
        )
        if validation and ranks_alone and fitted.score and not materializer.evaluator(name).plan.has(Position):
            scores = fitted.score(validation.inputs)
            quality = ndcg(rewards, scores, validation.groups)
            self.metrics["validation"] = {
                "ndcg@10": quality.value,
                "ndcg@10_input_order": ndcg(rewards, -np.arange(len(scores), dtype=float), validation.groups).value,
                "examples": quality.counted,
                "examples_without_reward": quality.left_out,
            }
        return model

    def _fit_folds(self, name: str, features: list[FeatureSpec], rows: Labelled, clocks: Array) -> None:
        materializer, folds = self._materializer, []
        starts = np.unique(np.quantile(clocks, np.arange(1, _PARTS) / _PARTS, method="lower")).tolist()
        for number, start in enumerate(starts, 1):
            training, validation = _split(rows, clocks, materializer.hyperparameters.validation, clocks < start)
            try:
                model = self._fitted(name, features, training, validation, f"fitting {name} to part {number}")
            except RankstreamError:
                continue  # It is too small to learn from, so the score is missing for longer.
            info, _ = self._learner(name).describe_fitted(name, model, features, self._models[name].model.classes)
            folds.append(Fold(start, info, materializer.builder.add_scratch(model)))
        materializer.folds[name] = folds

    def _fitted(
        self, name: str, features: list[FeatureSpec], training: Labelled, validation: Labelled | None, stage: str
    ) -> bytes:
        learner, options = self._learner(name), self._models[name].options
        _check_learnable(training, Encoder(features), learner.loss_kind(options) in ("order", "differences"))
        progress = partial(self._materializer.progress, stage)
        return learner.fit(Fitting(features, training, validation, options, self._threads, progress))


def _split(
    rows: Labelled, clocks: Array, share: float, examples: Array | None = None
) -> tuple[Labelled, Labelled | None]:
    """Hold out the latest of the examples, unless either side would have nothing to tell apart."""
    order = clocks.argsort(kind="stable")
    order = order if examples is None else order[examples[order]]
    count, used = int(len(order) * share), np.isin(rows.groups, order)
    if count >= _LEAST_HELD_OUT:
        latest = np.isin(rows.groups, order[-count:])
        if all(len(np.unique(rows.labels[side])) > 1 for side in (latest, used & ~latest)):
            return _some(rows, used & ~latest), _some(rows, latest)
    return rows if used.all() else _some(rows, used), None


def _some(rows: Labelled, chosen: Array) -> Labelled:
    at = chosen.nonzero()[0]
    return Labelled(
        rows.inputs.take(at), rows.labels[at], rows.groups[at], None if rows.weights is None else rows.weights[at]
    )


def _check_learnable(rows: Labelled, encoder: Encoder, compares_actions: bool) -> None:
    if not len(rows.labels):
        raise DataError("there is no row to learn from")
    if rows.labels.min() == rows.labels.max():
        raise DataError(
            f"every action's reward is {rows.labels[0]:g}, so there is nothing to learn; "
            "check the examples' `outcomes` and the algorithm's reward"
        )
    if compares_actions and not (np.diff(rows.labels) != 0)[np.diff(rows.groups) == 0].any():
        raise DataError(
            "the loss compares a request's actions, but no request shows two with different rewards; check the "
            "request ids, or use a binary loss, such as CatBoost's "
            '`hyperparameters={"model.loss_function": "Logloss"}`'
        )
    for position, name in enumerate(encoder.text):
        if not any(rows.inputs.texts[:, position]):
            raise DataError(f"text feature {name!r} has no token in any example; fix it, or switch it off")
