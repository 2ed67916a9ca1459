"""Fits an algorithm's models, one after another, into a staged package.

A model whose score others learn from is also fitted to each first part of the log. An example then gets the score
of the latest of those that has seen only earlier examples, so no score knows its own label.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from rankstream.features.datatypes import Array
from rankstream.features.encoder import Encoder
from rankstream.features.errors import RankstreamError, brief
from rankstream.features.kinds import FeatureSpec
from rankstream.models.blend import blend_of
from rankstream.models.model import CatBoost
from rankstream.models.packages.manifest import ModelInfo, TrainingInfo
from rankstream.models.scorers import catboost
from rankstream.models.scorers.catboost import CatBoostScorer, Labelled
from rankstream.offline.building.diagnosis import Finding, UnmatchedTable, can_leak, constant_features, find_leaks
from rankstream.offline.building.model_files import describe_catboost
from rankstream.offline.compute.computing import Fold, model_plan
from rankstream.offline.compute.dataset import Dataset, build_dataset
from rankstream.offline.compute.passes import Passes
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Logged
from rankstream.offline.metrics import ndcg

_PARTS = 5
_LEAST_HELD_OUT = 10
"""With fewer examples than this to judge by, early stopping would follow noise."""


class Fitter:
    """`report` gets each finding before any tree is fitted, and may raise."""

    def __init__(
        self, passes: Passes, threads: int, warn: Callable[[str], None], report: Callable[[Finding], None] | None = None
    ) -> None:
        self._passes, self._warn = passes, warn
        self._report = report or (lambda finding: warn(str(finding)))
        self._threads = threads if passes.hyperparameters.parallel else 1
        self._models = passes.algorithm.models(passes.hyperparameters)
        self._plans = {name: model_plan(name, passes.algorithm, passes.hyperparameters) for name in self._models}
        self._stacked = {one for plan in self._plans.values() for one in plan.models}
        self.sample: list[Logged] = []
        self.metrics: dict[str, Any] = {}
        self.training: TrainingInfo | None = None
        for own in self._models.values():
            if isinstance(own.model.scorer, CatBoost):
                catboost.check_parameters(own.parameters)

    def fit_all(self) -> None:
        for name, own in self._models.items():
            if own.model.scorer:
                self.fit(name)

    def dataset(self, name: str | None, with_ids: bool = False) -> Dataset:
        """Of a model, or of all features. The models that it needs are fitted first."""
        plan = model_plan(name, self._passes.algorithm, self._passes.hyperparameters)
        self._stacked.update(plan.models)
        for needed in plan.models:
            if not self._models[needed].model.scorer:
                raise RankstreamError(f"model {needed!r} is trained elsewhere, so its scores may know their labels")
            self.fit(needed)
        dataset = build_dataset(self._passes, self._warn, name, with_ids)
        for table, key in dataset.unmatched.items():
            self._report(UnmatchedTable(table, brief(key)))
        return dataset

    def fit(self, name: str) -> None:
        own, staging = self._models[name], self._passes.staging
        if name in staging.models:
            return
        if not own.features:
            raise RankstreamError(f"model {name!r} of {own.owner} has no feature that is switched on")
        features = list(map(self._plans[name].spec, own.features))
        if isinstance(own.model.scorer, CatBoost):
            info, members = describe_catboost(name, self._fit_trees(name, features), features, own.model.classes)
        else:
            classes = tuple(own.model.classes or ())
            info, members = (
                ModelInfo(
                    tuple(features), "classes" if classes else "raw", 0, kind="function", classes=classes or None
                ),
                {},
            )
            self._passes.folds[name] = [Fold(0, info, None)]
        staging.add_model(
            name, replace(info, owner=None if own.owner is self._passes.algorithm else str(own.owner)), members
        )

    def _fit_trees(self, name: str, features: list[FeatureSpec]) -> bytes:
        passes, encoder, dataset = self._passes, Encoder(features), self.dataset(name)
        if constant := constant_features(dataset, encoder):
            self._warn(f"the same in every example: {', '.join(constant)}")
        # A feature may well tell classes apart.
        for leak in () if self._models[name].model.classes else find_leaks(dataset, encoder):
            plan = passes.algorithm.plan([leak.feature], passes.hyperparameters)
            if can_leak(plan, plan.outputs[leak.feature]):
                self._report(leak)
        self.sample += dataset.sample
        missing = {one: float(absent.mean()) for one, (_, absent) in encoder.columns(dataset.inputs).items()}
        self.metrics["missing"] = self.metrics.get("missing", {}) | missing
        clocks = dataset.clocks
        window = (int(clocks.min()), int(clocks.max()), passes.span.until) if passes.log.timed else (None, None, None)
        self.training = TrainingInfo(len(clocks), len(dataset.labels), *window)
        if name in self._stacked:
            self._fit_folds(name, features, dataset)
        training, validation = _split(dataset, passes.hyperparameters.validation)
        del dataset
        model = self._fitted(
            name, encoder, training, validation, "fitting trees" if len(self._models) == 1 else f"fitting {name}"
        )
        scorer = CatBoostScorer(model)
        self.metrics.setdefault("importance", {})[name] = scorer.importance
        # The held-out figure is for the model that ranks alone. Positions or a first stage would flatter it.
        ranks_alone = (
            blend_of(passes.hyperparameters, self._models) == {name: 1} and not passes.hyperparameters.first_stage.score
        )
        if validation and ranks_alone and not (scorer.classes or self._plans[name].reads_position):
            scores = scorer.scoring(features)[1](validation.inputs)
            quality = ndcg(validation.labels, scores, validation.groups)
            self.metrics["validation"] = {
                "ndcg@10": quality.value,
                "ndcg@10_input_order": ndcg(
                    validation.labels, -np.arange(len(scores), dtype=float), validation.groups
                ).value,
                "examples": quality.counted,
                "examples_without_reward": quality.left_out,
            }
        return model

    def _fit_folds(self, name: str, features: list[FeatureSpec], dataset: Dataset) -> None:
        passes, folds = self._passes, []
        starts = np.unique(np.quantile(dataset.clocks, np.arange(1, _PARTS) / _PARTS, method="lower")).tolist()
        for number, start in enumerate(starts, 1):
            training, validation = _split(dataset, passes.hyperparameters.validation, dataset.clocks < start)
            try:
                model = self._fitted(name, Encoder(features), training, validation, f"fitting {name} to part {number}")
            except RankstreamError:
                continue  # It is too small to learn from, so the score is missing for longer.
            info, _ = describe_catboost(name, model, features, self._models[name].model.classes)
            folds.append(Fold(start, info, passes.staging.add_scratch(model)))
        passes.folds[name] = folds

    def _fitted(
        self, name: str, encoder: Encoder, training: Labelled, validation: Labelled | None, stage: str
    ) -> bytes:
        parameters = self._models[name].parameters
        _check_learnable(training, encoder, parameters)
        return catboost.fit(
            encoder,
            training,
            validation,
            parameters,
            self._threads,
            lambda done, total: self._passes.progress(stage, done, total),
        )


def _split(dataset: Dataset, share: float, examples: Array | None = None) -> tuple[Labelled, Labelled | None]:
    """Hold out the latest of the examples, unless either side would have nothing to tell apart."""
    order = dataset.clocks.argsort(kind="stable")
    order = order if examples is None else order[examples[order]]
    count, used = int(len(order) * share), np.isin(dataset.groups, order)
    if count >= _LEAST_HELD_OUT:
        latest = np.isin(dataset.groups, order[-count:])
        if all(len(np.unique(dataset.labels[side])) > 1 for side in (latest, used & ~latest)):
            return _rows(dataset, used & ~latest), _rows(dataset, latest)
    return Labelled(dataset.inputs, dataset.labels, dataset.groups) if used.all() else _rows(dataset, used), None


def _rows(dataset: Dataset, chosen: Array) -> Labelled:
    rows = chosen.nonzero()[0]
    return Labelled(dataset.inputs.take(rows), dataset.labels[rows], dataset.groups[rows])


def _check_learnable(rows: Labelled, encoder: Encoder, model: Mapping[str, Any]) -> None:
    if not len(rows.labels):
        raise DataError("there is no row to learn from")
    if rows.labels.min() == rows.labels.max():
        raise DataError(
            f"every action's reward is {rows.labels[0]:g}, so there is nothing to learn; "
            "check the examples' `outcomes` and the algorithm's reward"
        )
    if catboost.compares_actions(model) and not (np.diff(rows.labels) != 0)[np.diff(rows.groups) == 0].any():
        raise DataError(
            f"the loss {model['loss_function']} compares a request's actions, but no request shows two with "
            "different rewards; check the request ids, or use --set model.loss_function=Logloss"
        )
    for position, name in enumerate(encoder.text):
        if not any(rows.inputs.texts[:, position]):
            raise DataError(f"text feature {name!r} has no token in any example; fix it, or switch it off")
