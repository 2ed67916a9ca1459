"""CatBoost: fitting a model, and scoring with one.

The library takes half a second to import, so that waits until it is needed.
"""

import struct
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rankstream.features.columns.types import Array, Floats
from rankstream.features.columns.values import as_text
from rankstream.features.errors import RankstreamError
from rankstream.features.graph.feature_types import FeatureSpec, FeatureType
from rankstream.features.kernels import Doubles, Out, kernel
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.encoder import Encoder, HashingEncoder, ModelInput, flag_name
from rankstream.models.backends.backend import (
    Described,
    Fitted,
    Fitting,
    Labelled,
    Learner,
    LossKind,
    NewModel,
    Predictor,
    is_no_and_yes,
    named_classes,
    sigmoid,
)
from rankstream.models.backends.catboost_pools import pool_from_frame, pool_of
from rankstream.models.backends.compiled_catboost import CompiledModel, LeavesOf
from rankstream.models.backends.info import Meaning, ModelInfo, model_member
from rankstream.models.backends.spellings import KnownCategories, find_spellings
from rankstream.models.errors import PackageError
from rankstream.models.trees.cbm import category_hash, known_categories, read_ensemble

_DEFAULTS: dict[str, Any] = {
    "random_seed": 0,
    # Pairs of categories gain nearly as much as CatBoost's own 4, in a smaller model that trains sooner.
    "max_ctr_complexity": 2,
    # The default adds nearest neighbours, which copies the training vectors into the model.
    "embedding_calcers": ["LDA"],
}
# The encoder has split the text already. CatBoost's default drops rare tokens, and fails if all are.
_TEXT_PROCESSING = {
    "tokenizers": [{"tokenizer_id": "Space", "separator_type": "ByDelimiter", "delimiter": " "}],
    "dictionaries": [{"dictionary_id": "Word", "gram_order": "1", "occurrence_lower_bound": "1"}],
    "feature_processing": {
        "default": [{"dictionaries_names": ["Word"], "feature_calcers": ["BoW"], "tokenizers_names": ["Space"]}]
    },
}
_TEXT_OPTIONS = {"tokenizers", "dictionaries", "feature_calcers", "text_processing"}
_ITERATIONS = ("iterations", "n_estimators", "num_boost_round", "num_trees")
_PROBABILITY_LOSSES = ("Logloss", "CrossEntropy")
_LISTWISE_LOSSES = ("Pair", "Yeti", "Stochastic", "Lambda")
_CLASS_LOSSES = ("MultiClass", "MultiClassOneVsAll")
_LOGARITHMIC_LOSSES = ("Poisson", "Tweedie")
"""The losses whose trees add up to the logarithm of a prediction."""
_REGRESSION_LOSSES = ("RMSE", "MAE", "MAPE", "Quantile", "Expectile", "Huber", "Lq", "LogCosh")


Score = Callable[[Any, ModelInput], Floats]
"""A function of a batch and of its encoded features. Without the compiled walk, it does not read the batch."""


def import_library() -> None:
    """Import CatBoost now, in a process that must not stop for that later."""
    import catboost  # noqa: F401


def _loss(options: Mapping[str, Any]) -> str:
    return str(options.get("loss_function", "")).partition(":")[0]


def _check_options(options: Mapping[str, Any]) -> None:
    import catboost

    if _loss(options).startswith("Multi") and _loss(options) not in _CLASS_LOSSES:
        raise RankstreamError(f"the loss {_loss(options)} needs several labels an action; a reward gives one")
    # These are the checks that `fit` starts with. CatBoost has no public way to run them without data.
    try:
        checked = dict(options)
        catboost.core._process_synonyms(checked)
        catboost.core._check_train_params(catboost.core._params_type_cast(checked))
    except catboost.CatBoostError as error:
        raise RankstreamError(f"CatBoost refuses the model's settings: {_cause(error)}") from None


def _fit(
    encoder: Encoder,
    training: Labelled,
    validation: Labelled | None,
    options: Mapping[str, Any],
    threads: int,
    progress: Callable[[int, int], None],
) -> bytes:
    """The file of a model that is fitted to `training`. It stops early on `validation`, if there is one."""
    import catboost

    settings = _DEFAULTS | {"thread_count": threads}
    if not _TEXT_OPTIONS & set(options):
        settings["text_processing"] = _TEXT_PROCESSING
    if validation and not any(key.startswith("od_") for key in options):
        settings["early_stopping_rounds"] = 50
    if "random_state" in options:
        del settings["random_seed"]
    settings |= {**options, "allow_writing_files": False}
    iterations = next((settings[key] for key in _ITERATIONS if key in settings), 1000)

    def pool(rows: Labelled) -> Any:
        labels = (rows.labels > 0).astype(np.float32) if _loss(settings) == "Logloss" else rows.labels
        weights = {"group_weight" if _loss(settings).startswith(_LISTWISE_LOSSES) else "weight": rows.weights}
        return pool_of(encoder, rows.inputs, True, label=labels, group_id=rows.groups, thread_count=threads, **weights)

    class Progress:
        def after_iteration(self, info: Any) -> bool:
            progress(info.iteration, iterations)
            return True

    try:
        model = catboost.CatBoost(settings).fit(
            pool(training),
            eval_set=pool(validation) if validation else None,
            callbacks=None if settings.get("task_type") == "GPU" else [Progress()],
            log_cout=_Silent(),
        )
    except catboost.CatBoostError as error:
        raise RankstreamError(f"CatBoost could not train: {_cause(error)}") from None
    return _saved(model)


class _Silent:
    def write(self, text: str) -> None:
        pass


def _cause(error: Exception) -> str:
    """CatBoost's message, without its place in CatBoost's source."""
    return str(error).rpartition(".cpp:")[2].rpartition(".h:")[2].lstrip("0123456789: ")


def _saved(model: Any) -> bytes:
    with tempfile.NamedTemporaryFile() as file:
        model.save_model(file.name)
        return Path(file.name).read_bytes()


def _loaded(content: bytes) -> Any:
    import catboost

    try:
        return catboost.CatBoost().load_model(blob=content)
    except catboost.CatBoostError as error:
        raise PackageError(f"not a CatBoost model: {_cause(error)}") from None


class CatBoostModel:
    """A CatBoost model that is loaded from its file. One whose package has recorded it as `raw` stays so."""

    def __init__(self, content: bytes, info: ModelInfo | None = None) -> None:
        self._model, self._content, self._spellings = _loaded(content), content, info.spellings if info else {}
        has_settings = "params" in self._model.get_metadata()
        loss = _loss(self._model.get_all_params()) if has_settings and not (info and info.score == "raw") else ""
        meanings: dict[Meaning, Sequence[str]] = {
            "probability": (*_PROBABILITY_LOSSES, "Focal"),
            "classes": _CLASS_LOSSES,
            "regression": (*_REGRESSION_LOSSES, *_LOGARITHMIC_LOSSES),
        }
        self.meaning: Meaning = next((name for name, losses in meanings.items() if loss in losses), "raw")
        self.classes = (
            [as_text(name) or "" for name in self._model.classes_.tolist()] if self.meaning == "classes" else None
        )
        self.binary_classes: list[str] = []
        """The classes of a classifier that gives one number, which is the chance of the second."""
        if self.meaning == "probability" and self._model.classes_ is not None:
            self.binary_classes = [str(name).removesuffix(".0") for name in self._model.classes_.tolist()]
        self._is_logarithmic = loss in _LOGARITHMIC_LOSSES
        self._one_against_all = loss == "MultiClassOneVsAll"
        self._names: list[str] = self._model.feature_names_
        self.trees: int = self._model.tree_count_

    @property
    def columns(self) -> dict[str, FeatureType]:
        """The features that the model was trained on."""
        kinds: dict[FeatureType, Sequence[int]] = {
            "categorical": self._model.get_cat_feature_indices(),
            "text": self._model.get_text_feature_indices(),
            "embedding": self._model.get_embedding_feature_indices(),
        }
        flags = {flag_name(self._names[position]) for position in kinds["embedding"]}
        special = {position: kind for kind, positions in kinds.items() for position in positions}
        return {name: special.get(i, "numerical") for i, name in enumerate(self._names) if name not in flags}

    @property
    def importance(self) -> dict[str, float]:
        """Each feature's share, in percent, of how much the predictions move."""
        shares = dict(
            zip(self._names, self._model.get_feature_importance(type="PredictionValuesChange").tolist(), strict=True)
        )
        return {name: shares[name] + shares.get(flag_name(name), 0) for name in self.columns}

    def known_categories(self) -> KnownCategories:
        """The categories that its file tells of."""
        names = [self._names[position] for position in self._model.get_cat_feature_indices()]
        return {names[place]: knows for place, knows in known_categories(self._content).items()}

    def _respelt(self, encoder: Encoder, inputs: ModelInput) -> ModelInput:
        """An input with the categories in the model's own spelling."""
        if not self._spellings:
            return inputs
        categories, is_hashed = inputs.categories.copy(), isinstance(encoder, HashingEncoder)
        by_feature = dict(zip(encoder.categorical, categories if is_hashed else categories.T, strict=True))
        for feature, spellings in self._spellings.items():
            for spelling in spellings.items():
                ours, theirs = (category_hash(word.encode()) if is_hashed else word.encode() for word in spelling)
                by_feature[feature][by_feature[feature] == ours] = theirs
        return msgspec.structs.replace(inputs, categories=categories)

    def contributions(self, encoder: Encoder, batch: FeatureBatch) -> tuple[float, dict[str, Floats]]:
        """SHAP values. An embedding's includes that of its missing flag."""
        pool = pool_from_frame(encoder, self._respelt(encoder, encoder.encode(batch)), self._names, thread_count=1)
        *columns, baseline = self._model.get_feature_importance(pool, type="ShapValues", thread_count=1).T
        by_name = dict(zip(self._names, columns, strict=True))
        return float(baseline[0]), {name: by_name[name] + by_name.get(flag_name(name), 0) for name in self.columns}

    def predictor(self, features: Sequence[FeatureSpec], *, compiled: bool = True) -> tuple[Encoder, Score]:
        """An encoder for these features, and a function that scores its output.

        The library scores what the walk cannot.
        """
        if self.columns != {feature.name: feature.type for feature in features}:
            raise PackageError("the model's columns are not the features that the manifest lists")
        encoder = Encoder(features)
        # Unnamed columns are cheaper, but CatBoost takes them by position, in a wrong order too.
        named = self._names != encoder.number_names + encoder.categorical

        def ask(method: Callable[..., Array], inputs: ModelInput, **options: Any) -> Array:
            return method(pool_of(encoder, inputs, named, thread_count=1), thread_count=1, **options)

        walk = compiled and self._compiled(features, partial(ask, self._model.calc_leaf_indexes))
        if not walk:
            predict = partial(ask, self._model.predict, prediction_type="RawFormulaVal")
            return encoder, lambda batch, inputs: self._meant(predict(self._respelt(encoder, inputs)))
        scale, bias = self._model.get_scale_and_bias()
        biases = np.atleast_1d(bias).tolist()

        def score(batch: FeatureBatch, inputs: ModelInput) -> Floats:
            sums = walk.sums(batch, self._respelt(walk.encoder, inputs))
            if len(sums) > 1:
                return self._meant(sums.T * scale + biases)
            scores: Floats = sums[0]
            _finish(scores, scale, biases[0], self.meaning == "probability")
            return np.exp(scores) if self._is_logarithmic else scores

        return walk.encoder, score

    def _compiled(self, features: Sequence[FeatureSpec], leaves_of: LeavesOf) -> CompiledModel | None:
        kinds, names = self.columns, defaultdict[FeatureType, list[str]](list)
        for name in self._names:
            names[kinds.get(name, "numerical")].append(name)
        try:
            read = read_ensemble(self._content)
            return read and CompiledModel(*read, names, features, leaves_of)
        except (ValueError, LookupError, TypeError, struct.error) as error:
            raise PackageError(f"the CatBoost model is damaged: {error}") from None

    def _meant(self, raw: Floats) -> Floats:
        """The predictions that the raw sums stand for."""
        if self._one_against_all:
            return sigmoid(raw)
        if self.classes:
            weights = np.exp(raw - raw.max(axis=1, keepdims=True))
            return weights / weights.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]
        if raw.ndim != 1:
            raise PackageError("the model gives several numbers an action, and they are not classes")
        if self._is_logarithmic:
            return np.exp(raw)
        return sigmoid(raw) if self.meaning == "probability" else raw


@kernel
def _finish(sums: Out[Doubles], scale: float, bias: float, is_log_odds: bool) -> None:
    for row in range(len(sums)):
        raw = sums[row] * scale + bias
        sums[row] = 1 / (1 + np.exp(min(-raw, 700))) if is_log_odds else raw


class CatBoostBackend(Learner):
    """The `Learner` of CatBoost."""

    kind, tolerance = "catboost", 0.0

    def check_options(self, options: Mapping[str, Any]) -> None:
        _check_options(options)

    def loss_kind(self, options: Mapping[str, Any]) -> LossKind:
        if _loss(options).startswith(("QueryRMSE", "GroupQuantile", "QuerySoftMax")):
            return "differences"
        if _loss(options).startswith(_LISTWISE_LOSSES):
            return "order"
        return "binary" if _loss(options) in _PROBABILITY_LOSSES else "other"

    def fit(self, fitting: Fitting) -> bytes:
        return _fit(Encoder(fitting.features), *fitting[1:])

    def describe_fitted(
        self, name: str, content: bytes, features: Sequence[FeatureSpec], classes: Sequence[str] | None
    ) -> Described:
        model = CatBoostModel(content)
        named = named_classes(name, model.classes, classes)
        return ModelInfo(tuple(features), model.meaning, model.trees, classes=named), {model_member(name): content}

    def inspect(self, content: bytes, features: Sequence[FeatureSpec]) -> Fitted:
        model = CatBoostModel(content)
        return Fitted(
            model.importance, None if model.classes else partial(model.predictor(features, compiled=False)[1], None)
        )

    def recognises(self, content: bytes) -> bool:
        return content.startswith(b"CBM1")

    def describe(self, model: NewModel) -> Described:
        trees, file = CatBoostModel(model.content), model.file
        if any(column.isdigit() and column not in model.known_features for column in trees.columns):
            raise PackageError(f"{file.path} has columns that are no features; train it with named columns")
        columns = trees.columns
        features = model.specs(list(columns))
        if file.features is not None and set(model.specs(file.features)) != set(features):
            raise PackageError(
                f"{file.path} was trained on {', '.join(columns)}, and not on the features that are given"
            )
        for feature in (feature for feature in features if feature.type != columns[feature.name]):
            raise PackageError(
                f"feature {feature.name!r} is {columns[feature.name]} in the model, but {feature.type} in the code"
            )
        info, members = self.describe_fitted(model.name, model.content, features, file.classes)
        if len(trees.binary_classes) == 2 and not is_no_and_yes(trees.binary_classes):
            info = msgspec.structs.replace(info, score="classes", classes=tuple(trees.binary_classes))
        return msgspec.structs.replace(
            info, spellings=find_spellings(trees.known_categories(), needs_filler=True)
        ), members

    def load(
        self, name: str, info: ModelInfo, read: Callable[[str], bytes], declared: Any, compiled: bool
    ) -> Predictor:
        trees = CatBoostModel(read(model_member(name)), info)
        encoder, score = trees.predictor(info.features, compiled=compiled)

        def predict(batch: FeatureBatch, inputs: ModelInput) -> Floats:
            scores = score(batch, inputs)
            return np.column_stack([1 - scores, scores])

        is_plain = not info.classes or trees.classes
        return Predictor(
            encoder,
            score if is_plain else predict,
            partial(trees.contributions, Encoder(info.features)),
            is_trusted=True,
            known_categories=trees.known_categories,
        )
