"""Everything that touches LightGBM."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from rankstream.features.columns.types import Floats
from rankstream.features.errors import RankstreamError, suggest
from rankstream.models.backends.backend import Fitting, Labelled, LossKind, sigmoid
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

_DEFAULTS = {"num_iterations": 1000, "learning_rate": 0.05, "seed": 0, "deterministic": True, "force_col_wise": True}
_RANKING, _BINARY = ("lambdarank", "rank_xendcg", "xendcg"), ("binary", "cross_entropy", "xentropy")
_SUMS = ("regression", "regression_l1", "huber", "fair", "quantile", "mape")
_EXPONENTIAL = ("poisson", "gamma", "tweedie")
_MOST_GRADES = 255


@cache
def _library() -> Any:
    library = require("lightgbm", "lightgbm")
    quiet = logging.getLogger("rankstream.lightgbm")
    library.register_logger(quiet)  # It would print on standard output.
    quiet.setLevel(logging.ERROR)
    return library


def _by_main_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """LightGBM has many names for a setting, and ignores one that it does not know."""
    aliases = _library().basic._ConfigAliases._get_all_param_aliases()
    main = {alias: name for name, others in aliases.items() for alias in others}
    for name in options.keys() - main.keys():
        raise RankstreamError(f"LightGBM has no setting {name!r}; {suggest(name, main)}")
    return {main[name]: value for name, value in options.items()}


class LightGbmBackend(MatrixBackend):
    """The `Learner` of LightGBM, whose file is the text that `save_model` writes."""

    kind, library, tolerance, is_double = "lightgbm", "LightGBM", 0.0, True

    def recognises(self, content: bytes) -> bool:
        return bool(re.match(rb"tree\r?\nversion=", content))

    def check_options(self, options: Mapping[str, Any]) -> None:
        _by_main_names(options)

    def loss_kind(self, options: Mapping[str, Any]) -> LossKind:
        objective = _by_main_names(options).get("objective")
        return "order" if objective in _RANKING else "binary" if objective in _BINARY else "other"

    def fit(self, fitting: Fitting) -> bytes:
        lightgbm, kind = _library(), self.loss_kind(fitting.options)
        parts = [fitting.training, *filter(None, [fitting.validation])]
        settings = (
            _DEFAULTS | {"num_threads": max(0, fitting.threads), "verbosity": -1} | _by_main_names(fitting.options)
        )
        label: Callable[[Floats], Floats] = np.asarray
        if settings["objective"] == "binary":
            label = partial(np.less, 0)
        elif kind == "order" and "label_gain" not in settings:
            settings["label_gain"], label = _grades(np.concatenate([part.labels for part in parts]))
        elif str(settings["objective"]).startswith(("multiclass", "softmax", "ov")):
            settings.setdefault("num_class", int(max(part.labels.max() for part in parts)) + 1)
        if fitting.validation and settings.get("boosting") != "dart":
            settings = {"early_stopping_round": 50, "first_metric_only": True, "eval_at": [10]} | settings

        def dataset(rows: Labelled, frame: Any, reference: Any = None) -> Any:
            sizes = np.diff(group_starts(rows.groups), append=len(rows.groups)) if kind == "order" else None
            return lightgbm.Dataset(frame, label(rows.labels), reference, rows.weights, sizes)

        frames = training_frames(self.library, fitting.features, *parts)
        training = dataset(fitting.training, frames[0])
        try:
            booster = lightgbm.train(
                settings,
                training,
                valid_sets=[dataset(rows, frames[1], training) for rows in parts[1:]],
                callbacks=[lambda state: fitting.progress(state.iteration + 1, state.end_iteration)],
            )
        except lightgbm.basic.LightGBMError as error:
            raise RankstreamError(f"LightGBM could not train: {str(error).strip()}") from None
        return str(booster.model_to_string()).encode()

    def open(self, content: bytes) -> MatrixModel:
        lightgbm = _library()
        try:
            # Without the sizes of the trees it reads them on one thread, where an error does not end the process.
            text = re.sub(r"(?m)^tree_sizes=.*\n", "", content.decode().replace("\r\n", "\n"), count=1)
            if "\nend of trees" not in text:
                raise ValueError("it is cut off")
            booster = lightgbm.Booster(model_str=text)
        except (ValueError, lightgbm.basic.LightGBMError) as error:
            raise PackageError(f"not a LightGBM model: {str(error).strip()}") from None
        head, *trees = map(_fields, text.partition("\nend of trees")[0].split("\nTree="))
        names, (objective, *details) = booster.feature_name(), head.get("objective", "custom").split()
        lists, places = booster.pandas_categorical or [], booster.params.get("categorical_feature") or []
        if lists and not places:  # Older files leave that setting empty. A column of numbers is described by its range.
            descriptions = head.get("feature_infos", "").split()
            places = [at for at, description in enumerate(descriptions) if re.match(r"-?\d", description)]
        if lists and len(lists) != len(places):
            raise PackageError(
                "the model does not say which columns its categories belong to; train it with all of them as categories"
            )
        classes = booster.num_model_per_iteration() if booster.num_model_per_iteration() > 1 else 0
        meaning: Meaning = (
            "classes"
            if classes
            else "probability"
            if objective in _BINARY
            else "regression"
            if objective in _SUMS
            else "raw"
        )

        def compiled() -> Compiled | None:
            link = _link(objective, dict(detail.partition(":")[::2] for detail in details))
            if not link or any(tree.get("is_linear") == "1" for tree in trees):
                return None
            size = max(1, classes)
            dimensions = [number % size for number in range(len(trees))]
            walk = BinaryTrees([list(_nodes(tree)) for tree in trees], len(names), dimensions)
            if "average_output" in head:
                return Compiled(walk, lambda sums: link(sums / (len(trees) // size)))
            return Compiled(walk, link)

        return MatrixModel(
            None if names == [f"Column_{at}" for at in range(len(names))] else names,
            len(names),
            dict(zip(sorted(map(int, places)), lists, strict=False)),
            meaning,
            classes,
            booster.num_trees(),
            partial(booster.predict, num_threads=1),
            partial(booster.predict, pred_contrib=True, num_threads=1),
            partial(booster.feature_importance, "gain"),
            compiled,
        )


def _link(objective: str, details: Mapping[str, str]) -> Callable[[Floats], Floats] | None:
    """The function from the trees' sums to the prediction, if it is known."""
    if "sqrt" in details:
        return (lambda sums: sums * np.abs(sums)) if objective in _SUMS else None
    if objective in (*_RANKING, *_SUMS, "custom"):
        return np.asarray
    if objective in (*_BINARY, "multiclassova"):
        slope = float(details.get("sigmoid", 1))
        return lambda sums: sigmoid(slope * sums)
    return softmax if objective == "multiclass" else np.exp if objective in _EXPONENTIAL else None


def _grades(labels: Floats) -> tuple[list[float], Callable[[Floats], Floats]]:
    """Its ranking losses take whole grades, each with a gain. The gains are the rewards, as in a backtest's NDCG."""
    gains = np.unique(labels)
    if len(gains) > _MOST_GRADES:
        gains = np.unique(
            [gains[0], *np.quantile(labels[labels > gains[0]], np.linspace(0, 1, _MOST_GRADES - 1), method="lower")]
        )
    return (gains - min(0, gains[0])).tolist(), lambda values: (gains.searchsorted(values, "right") - 1).astype(
        np.float64
    )


def _fields(section: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in section.splitlines())


def _nodes(tree: Mapping[str, str]) -> Iterator[Split | float]:
    """The splits and then the leaves. A negative child is the complement of a leaf's number."""

    def numbers(name: str, kind: Callable[[str], Any] = int) -> list[Any]:
        return list(map(kind, tree.get(name, "").split()))

    columns, bounds, words = (
        numbers("split_feature"),
        numbers("cat_boundaries"),
        np.array(numbers("cat_threshold"), "<u4"),
    )
    children = (
        [child if child >= 0 else len(columns) + ~child for child in numbers(side)]
        for side in ("left_child", "right_child")
    )
    for column, threshold, flags, left, right in zip(
        columns, numbers("threshold", float), numbers("decision_type"), *children, strict=True
    ):
        if flags & 1:
            bits = np.unpackbits(
                words[bounds[int(threshold)] : bounds[int(threshold) + 1]].view(np.uint8), bitorder="little"
            )
            yield Split(column, left, right, missing_goes_right=True, categories=tuple(bits.nonzero()[0].tolist()))
        else:  # Bits 2 and 3 say what is missing: nothing, zero or NaN. Bit 1 says that it goes left.
            missing_goes_right = not flags & 2 if flags >> 2 else threshold < 0
            yield Split(column, left, right, threshold, missing_goes_right, zero_is_missing=flags >> 2 == 1)
    yield from numbers("leaf_value", float)
