"""What a package records of a model's file, whether `train` fitted it or it was trained elsewhere."""

import json
import re
from collections.abc import Mapping, Sequence

from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.graph.sources import ModelScore
from rankstream.models.backends.backend import Described, ModelFile, NewModel, is_no_and_yes
from rankstream.models.backends.info import ModelInfo
from rankstream.models.backends.registry import BACKENDS
from rankstream.models.errors import PackageError
from rankstream.ranking.algorithms.algorithm import Algorithm, check_name, matching_features
from rankstream.ranking.algorithms.blend import blend_of, model_term
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters

_START_BYTES = 4_096
_PICKLE = "a pickle, which is never loaded; save it with its library's own `save_model`, or export it as ONNX"
_SAVE_XGBOOST = 'save it with `save_model("model.json")`'
_UNUSABLE = {
    rb"binf|CONFIG-offset:|.{136}.\0{7}[a-z]+:[a-z]+": (
        f"in XGBoost's old binary format; load it in XGBoost 2 or older, and {_SAVE_XGBOOST}"
    ),
    rb"\x80|PK|\x78[\x01\x5e\x9c\xda]": _PICKLE,
    rb'\s*\[\s*(\{\s*"nodeid"|"\s*\{\s*\\"nodeid)|booster\[0\]:': f"a dump of XGBoost's trees; {_SAVE_XGBOOST}",
    rb'\s*\{\s*"name":\s*"tree"': 'a dump of a LightGBM model; save it with `booster.save_model("model.txt")`',
    rb'\s*\{\s*"(ctr_data|features_info|model_info|oblivious_trees)"': (
        'a CatBoost model in JSON; save it with `save_model("model.cbm")`'
    ),
}
"""The starts of the files that look like models and cannot be served, with what to do."""


def describe_file(algorithm: Algorithm, settings: Hyperparameters, name: str, file: ModelFile) -> Described:
    """What a package must hold of a model's file. It refuses a pickle, and a dump."""
    check_name(name)
    content = file.path.read_bytes()
    for pattern, description in _UNUSABLE.items():
        if re.match(pattern, content[:_START_BYTES], re.DOTALL):
            raise PackageError(f"{file.path} is {description}")
    backend = next(backend for backend in BACKENDS.values() if backend.recognises(content))
    return backend.describe(new_model(algorithm, settings, name, content, file))


def new_model(algorithm: Algorithm, settings: Hyperparameters, name: str, content: bytes, file: ModelFile) -> NewModel:
    """What a backend is told of a model. What the user has not said comes from the code's `Model` of that name."""
    declared, known = algorithm.models(settings).get(name), algorithm.feature_names

    def specs(patterns: Sequence[str]) -> list[FeatureSpec]:
        names = matching_features(name, patterns, known)
        return list(map(algorithm.plan(names, settings).spec, names))

    file = file._replace(classes=file.classes or (declared and declared.model.classes))
    return NewModel(name, content, file, known, declared and declared.model.features, specs)


def ranked_terms(algorithm: Algorithm, settings: Hyperparameters, models: Mapping[str, ModelInfo]) -> list[ModelScore]:
    """The scores that a ranking depends on."""
    used = dict.fromkeys(feature.name for info in models.values() for feature in info.features)
    terms = [model_term(name, models) for name in (*blend_of(settings, models), settings.first_stage.score or "")]
    return [*filter(None, terms), *algorithm.plan(used, settings).scores]


def check_ranked_classes(
    algorithm: Algorithm, settings: Hyperparameters, models: Mapping[str, ModelInfo], known: Sequence[ModelScore] = ()
) -> None:
    """Refuse to rank by the second of two classes, unless it is plainly the yes or is `known` to be."""
    for term in (term for term in ranked_terms(algorithm, settings, models) if term not in known):
        classes = models[term.model].classes or ()
        if term.class_name is None and len(classes) == 2 and not is_no_and_yes(classes):
            scores = (json.dumps({"score": f"{term.model}:{name}"}) for name in classes)
            choices = " or ".join(f"`hyperparameters={score}`" for score in scores)
            raise PackageError(
                f"model {term.model!r} has the classes {' and '.join(classes)}; rank by one with {choices}"
            )
