"""Everything that touches XGBoost."""

import json
import logging
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from rankstream.features.columns.types import Array, Floats
from rankstream.features.errors import RankstreamError
from rankstream.models.backends.backend import Described, Fitting, Labelled, LossKind, NewModel, sigmoid
from rankstream.models.backends.info import Meaning
from rankstream.models.backends.matrix_trees import (
    Compiled,
    MatrixBackend,
    MatrixModel,
    group_starts,
    softmax,
    training_frames,
)
from rankstream.models.errors import PackageError
from rankstream.models.extras import require
from rankstream.models.trees.binary_trees import BinaryTrees
from rankstream.models.trees.split_tests import Split

_DEFAULTS = {"learning_rate": 0.1, "seed": 0}
_ROUNDS = ("n_estimators", "num_boost_round")
_CHANCES = ("binary:logistic", "reg:logistic")
_SUMS = ("reg:squarederror", "reg:absoluteerror", "reg:pseudohubererror", "reg:quantileerror")
_EXPONENTIAL = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft")


def _cause(error: Exception) -> str:
    """XGBoost's message, without its time, its place in XGBoost's source and its stack."""
    return re.sub(r"^\[.*?\] (WARNING: )?\S+:\d+: ", "", str(error).partition("Stack trace")[0]).strip()[:500]


def _settings(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if name not in _ROUNDS and name != "early_stopping_rounds"}
    defaults: dict[str, Any] = {
        name: value for name, value in _DEFAULTS.items() if not (name == "learning_rate" and "eta" in given)
    }
    if str(given["objective"]).startswith("rank:"):  # The gains are the rewards, as in a backtest's NDCG.
        defaults |= {"ndcg_exp_gain": False, "eval_metric": "ndcg@10"}
    return defaults | given


class XgboostBackend(MatrixBackend):
    """The `Learner` of XGBoost, whose file is JSON or UBJSON. It computes in single precision."""

    kind, library, tolerance, is_double = "xgboost", "XGBoost", 1e-4, False

    def recognises(self, content: bytes) -> bool:
        return content.lstrip().startswith(b"{") and b"learner" in content[:100]

    def describe(self, model: NewModel) -> Described:
        if b"best_iteration" in model.content and b"scikit_learn" not in model.content:
            logging.getLogger(__name__).warning(
                "warning: %s stopped early, but is a Booster, which predicts with all its trees; to use its best "
                "round, save it with the scikit-learn model's own save_model",
                model.file.path.name,
            )
        return super().describe(model)

    def check_options(self, options: Mapping[str, Any]) -> None:
        xgboost = require("xgboost", "xgboost")
        rows = xgboost.DMatrix(np.zeros((2, 1)), [0, 1], qid=[0, 0], nthread=1)
        classes = {"num_class": 2} if str(options["objective"]).startswith("multi:") else {}
        if options["objective"] == "multi:softmax":
            raise RankstreamError("multi:softmax gives no probabilities; use multi:softprob")
        with warnings.catch_warnings(record=True) as notes:  # It only warns of a setting that it does not know.
            warnings.simplefilter("always")
            try:
                given = {k: v for k, v in _settings(options).items() if not k.endswith("_constraints")}
                xgboost.train(classes | given | {"nthread": 1}, rows, 1)
            except (xgboost.core.XGBoostError, ValueError) as error:
                raise RankstreamError(f"XGBoost refuses the model's settings: {_cause(error)}") from None
        for unused in filter(
            None, (re.search(r"Parameters: \{ (.*) \} are not used", str(note.message)) for note in notes)
        ):
            raise RankstreamError(f"XGBoost has no setting {unused[1]} with this objective")

    def loss_kind(self, options: Mapping[str, Any]) -> LossKind:
        objective = str(options["objective"])
        return "order" if objective.startswith("rank:") else "binary" if objective.startswith("binary:") else "other"

    def fit(self, fitting: Fitting) -> bytes:
        xgboost, kind, options = require("xgboost", "xgboost"), self.loss_kind(fitting.options), fitting.options
        parts = [fitting.training, *filter(None, [fitting.validation])]
        settings, lowest = (
            {"nthread": max(0, fitting.threads)} | _settings(options),
            min(0, *(p.labels.min() for p in parts)),
        )
        rounds = next((options[name] for name in _ROUNDS if name in options), 1000)
        if str(settings["objective"]).startswith("multi:"):
            settings.setdefault("num_class", int(max(part.labels.max() for part in parts)) + 1)

        def dataset(rows: Labelled, frame: Any) -> Any:
            labels = rows.labels > 0 if kind == "binary" or settings["objective"] == "rank:map" else rows.labels
            if kind != "order":
                return xgboost.DMatrix(frame, labels, weight=rows.weights, enable_categorical=True)
            starts = group_starts(rows.groups)
            weights, sizes = None if rows.weights is None else rows.weights[starts], np.diff(starts, append=len(labels))
            return xgboost.DMatrix(
                frame, labels - lowest * (labels.dtype != bool), weight=weights, group=sizes, enable_categorical=True
            )

        class Progress(xgboost.callback.TrainingCallback):  # type: ignore[misc, name-defined]
            def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
                fitting.progress(epoch + 1, rounds)
                return False

        try:
            frames = training_frames(self.library, fitting.features, *parts)
            for frame in frames:
                for name in frame.select_dtypes("category"):
                    frame[name] = frame[name].cat.rename_categories(quote)  # Its file garbles all but ASCII.
            training, *others = map(dataset, parts, frames)
            patience = options.get("early_stopping_rounds", 50) if others else None
            stopping = [xgboost.callback.EarlyStopping(rounds=patience)] if patience else []
            evals = [(rows, "validation") for rows in others]
            booster = xgboost.train(
                settings, training, rounds, evals=evals, verbose_eval=False, callbacks=[Progress(), *stopping]
            )
        except (xgboost.core.XGBoostError, ValueError) as error:
            raise RankstreamError(f"XGBoost could not train: {_cause(error)}") from None
        booster.set_attr(rankstream="1")  # Cutting it at its best round here would drop the names of its categories.
        return bytes(booster.save_raw("ubj"))

    def open(self, content: bytes) -> MatrixModel:
        xgboost = require("xgboost", "xgboost")
        try:
            booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(content))
            booster.set_param({"nthread": 1})
            _check_categories(json.loads(booster.save_raw("json"))["learner"]["gradient_booster"])
            is_ours = bool(booster.attr("rankstream"))
            listed = booster.get_categories(export_to_arrow=True).to_arrow() or ()
            # Its scikit-learn classes predict with the best round, and its own `Booster` with all.
            if (booster.attr("scikit_learn") or is_ours) and (best := booster.attr("best_iteration")):
                booster = booster[: int(best) + 1]
            learner = json.loads(booster.save_raw("json"))["learner"]
        except (xgboost.core.XGBoostError, ValueError) as error:
            raise PackageError(f"not an XGBoost model: {_cause(error)}") from None
        objective, sizes, ensemble = (
            learner["objective"]["name"],
            learner["learner_model_param"],
            learner["gradient_booster"],
        )
        classes, width, names = int(sizes["num_class"]), booster.num_features(), booster.feature_names
        if objective == "multi:softmax" or int(sizes.get("num_target", 1)) > 1:
            raise PackageError(
                "the model gives no probabilities, or several numbers for an action that are not classes"
            )
        meaning: Meaning = (
            "classes"
            if classes
            else "probability"
            if objective in _CHANCES
            else "regression"
            if objective in _SUMS
            else "raw"
        )

        def predict(matrix: Array, **options: Any) -> Array:
            rows = xgboost.DMatrix(matrix, feature_types=booster.feature_types, enable_categorical=True, nthread=1)
            return booster.predict(rows, validate_features=False, **options)  # type: ignore[no-any-return]

        def compiled() -> Compiled | None:
            link, walk = _link(objective), _walk(ensemble, width)
            if not (link and walk):
                return None
            blank = np.full((1, width), np.nan)
            base = predict(blank, output_margin=True).reshape(-1, 1) - walk.sums(blank.T)
            return Compiled(walk, lambda sums: link(sums + base))

        def importance() -> Floats:
            gains = booster.get_score(importance_type="total_gain")
            return np.array([gains.get(name, 0.0) for name in names or (f"f{at}" for at in range(width))])

        categories = {at: words.to_pylist() for at, (_, words) in enumerate(listed) if words is not None}
        return MatrixModel(
            names,
            width,
            {at: list(map(unquote, words)) for at, words in categories.items()} if is_ours else categories,
            meaning,
            classes,
            booster.num_boosted_rounds(),
            predict,
            lambda matrix: predict(matrix, pred_contribs=True),
            importance,
            compiled,
        )


def _link(objective: str) -> Callable[[Floats], Floats] | None:
    """The function from the trees' sums to the prediction, if it is known."""
    if objective in (*_SUMS, "binary:logitraw", "reg:squaredlogerror") or objective.startswith("rank:"):
        return np.asarray
    if objective in _CHANCES:
        return sigmoid
    return softmax if objective == "multi:softprob" else np.exp if objective in _EXPONENTIAL else None


def _walk(ensemble: Mapping[str, Any], width: int) -> BinaryTrees | None:
    """The trees of a booster that has some, with one number in each leaf.

    With dropout they have weights. From XGBoost 3.4 on, such a booster is a `gbtree` too.
    """
    model = ensemble.get("gbtree", ensemble)["model"]
    trees = model.get("trees")
    if not trees or int(trees[0]["tree_param"].get("size_leaf_vector", 1)) > 1:
        return None
    weights = ensemble.get("weight_drop") or model.get("weight_drop") or [1.0] * len(trees)
    nodes = [list(_nodes(tree, weight)) for tree, weight in zip(trees, weights, strict=True)]
    return BinaryTrees(nodes, width, model["tree_info"])


def _check_categories(ensemble: Mapping[str, Any]) -> None:
    """XGBoost 3.2 counts the letters of its categories as bytes, so after an accent they are shifted and cut off."""
    columns = ensemble.get("gbtree", ensemble).get("model", {}).get("cats", {}).get("enc", ())
    if any(not 0 <= byte < 128 for column in columns if column.get("offsets") for byte in column["values"]):
        raise PackageError(
            "the model has a category that is not ASCII, which XGBoost does not store correctly; train it with ASCII "
            "names or whole numbers as its categories, or let `rankstream train` fit it"
        )


def _nodes(tree: Mapping[str, Any], weight: float) -> Iterator[Split | float]:
    """A row goes left if its value is below the threshold, and right if it is among the categories."""
    spans = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
    categories = {node: tree["categories"][start : start + size] for node, start, size in spans}
    values = np.array(tree["split_conditions"], np.float32).astype(float).tolist()
    splits = zip(
        tree["split_indices"], tree["left_children"], tree["right_children"], tree["default_left"], strict=True
    )
    for node, (column, left, right, missing_goes_left) in enumerate(splits):
        if left < 0:
            yield weight * values[node]
        elif node in categories:
            yield Split(
                column, right, left, missing_goes_right=bool(missing_goes_left), categories=tuple(categories[node])
            )
        else:
            yield Split(column, left, right, math.nextafter(values[node], -math.inf), not missing_goes_left)
