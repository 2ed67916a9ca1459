"""Everything that touches CatBoost: fitting a model, and scoring with one."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import catboost
import numpy as np
import pandas

from rankstream.features.datatypes import Array, Floats
from rankstream.features.encoder import Encoder, ModelInput, flag_name
from rankstream.features.errors import RankstreamError
from rankstream.features.kinds import FeatureSpec, FeatureType
from rankstream.models.errors import PackageError

_DEFAULTS: dict[str, Any] = {
    "random_seed": 0,
    # Combinations of categories make scoring several times slower.
    "max_ctr_complexity": 1,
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


class Labelled(NamedTuple):
    inputs: ModelInput
    labels: Floats
    groups: Array
    """The request of each row. A request's rows are together."""


def _loss(parameters: Mapping[str, Any]) -> str:
    return str(parameters.get("loss_function", "")).partition(":")[0]


def _pool(encoder: Encoder, inputs: ModelInput, named: bool, **options: Any) -> Any:
    if not (encoder.text or encoder.embedding):
        data = catboost.FeaturesData(
            inputs.numbers if encoder.number_names else None,
            inputs.categories if encoder.categorical else None,
            encoder.number_names if named and encoder.number_names else None,
            encoder.categorical if named and encoder.categorical else None,
        )
        return catboost.Pool(data, **options)
    # FeaturesData, which is several times faster, takes no text or embeddings.
    columns: dict[str, Any] = dict(zip(encoder.number_names, inputs.numbers.T, strict=True))
    for names, values in ((encoder.categorical, inputs.categories), (encoder.text, inputs.texts)):
        columns |= {name: pandas.Series(values[:, i], dtype=object) for i, name in enumerate(names)}
    columns |= {name: list(rows) for name, rows in zip(encoder.embedding, inputs.embeddings, strict=True)}
    return catboost.Pool(
        pandas.DataFrame(columns),
        cat_features=encoder.categorical,
        text_features=encoder.text,
        embedding_features=encoder.embedding,
        **options,
    )


def check_parameters(parameters: Mapping[str, Any]) -> None:
    """Find a misspelt setting now, not after the features of a long log are computed."""
    if _loss(parameters).startswith("Multi"):
        raise RankstreamError(f"the loss {_loss(parameters)} gives several scores an action; a ranking needs one")
    trial = {key: value for key, value in parameters.items() if key not in _ITERATIONS}
    try:
        model = catboost.CatBoost(trial | {"iterations": 1, "allow_writing_files": False})
        model.fit(catboost.Pool([[0], [1]], [0, 1], group_id=[0, 0]), log_cout=_Silent(), log_cerr=_Silent())
    except catboost.CatBoostError as error:
        if "Unknown option" in str(error) or "not found in enum" in str(error):
            raise RankstreamError(f"CatBoost refuses the model's settings: {_cause(error)}") from None


def fit(
    encoder: Encoder,
    training: Labelled,
    validation: Labelled | None,
    parameters: Mapping[str, Any],
    threads: int,
    progress: Callable[[int, int], None],
) -> bytes:
    """Stops early on `validation`, if there is one, and returns the model's file."""
    settings = _DEFAULTS | {"thread_count": threads}
    if not _TEXT_OPTIONS & set(parameters):
        settings["text_processing"] = _TEXT_PROCESSING
    if validation and not any(key.startswith("od_") for key in parameters):
        settings["early_stopping_rounds"] = 50
    if "random_state" in parameters:
        del settings["random_seed"]
    settings |= {**parameters, "allow_writing_files": False}
    iterations = next((settings[key] for key in _ITERATIONS if key in settings), 1000)

    def pool(rows: Labelled) -> Any:
        labels = (rows.labels > 0).astype(np.float32) if _loss(settings) == "Logloss" else rows.labels
        return _pool(encoder, rows.inputs, True, label=labels, group_id=rows.groups, thread_count=threads)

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
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(f"{folder}/model.cbm")
        return Path(folder, "model.cbm").read_bytes()


class _Silent:
    def write(self, text: str) -> None:
        pass


def _cause(error: Exception) -> str:
    """CatBoost's message, without its place in CatBoost's source."""
    return str(error).rpartition(".cpp:")[2].rpartition(".h:")[2].lstrip("0123456789: ")


class CatBoostScorer:
    def __init__(self, content: bytes) -> None:
        self._model = catboost.CatBoost()
        try:
            self._model.load_model(blob=content)
            self.gives_probabilities = _loss(self._model.get_all_params()) in _PROBABILITY_LOSSES
        except catboost.CatBoostError as error:
            raise PackageError(f"not a CatBoost model: {_cause(error)}") from None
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

    def scoring(self, features: Sequence[FeatureSpec]) -> Callable[[ModelInput], Floats]:
        """A function from the encoder's output for these features to a score a row."""
        if self.columns != {feature.name: feature.type for feature in features}:
            raise PackageError("the model's columns are not the features that the manifest lists")
        encoder = Encoder(features)
        # Unnamed columns are cheaper, but CatBoost takes them by position, in a wrong order too.
        named = self._names != encoder.number_names + encoder.categorical

        def score(inputs: ModelInput) -> Floats:
            pool = _pool(encoder, inputs, named, thread_count=1)
            raw: Floats = self._model.predict(pool, "RawFormulaVal", thread_count=1)
            if raw.ndim != 1:
                raise PackageError("the model gives several scores an action; a ranking needs one")
            return np.exp(-np.logaddexp(0, -raw)) if self.gives_probabilities else raw

        return score
