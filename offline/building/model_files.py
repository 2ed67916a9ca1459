"""What a package records of a model's file, whether `train` fitted it or it was trained elsewhere."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from rankstream.features.kinds import FeatureSpec
from rankstream.models.algorithm import Algorithm, check_name, matching_features
from rankstream.models.errors import PackageError
from rankstream.models.hyperparameters import Hyperparameters
from rankstream.models.packages.manifest import ModelInfo, flat_model_member, model_member
from rankstream.models.scorers.catboost import CatBoostScorer, is_catboost
from rankstream.models.scorers.onnx import OnnxScorer

Described = tuple[ModelInfo, dict[str, bytes]]
"""With its members."""


class ModelFile(NamedTuple):
    """What is not given comes from the file, and then from the code's `Model` of that name."""

    path: Path
    features: Sequence[str] | None = None
    classes: Sequence[str] | None = None
    meaning: Literal["probability", "regression", "raw"] | None = None


def describe_catboost(
    name: str, content: bytes, features: Sequence[FeatureSpec], classes: Sequence[str] | None
) -> Described:
    scorer = CatBoostScorer(content)
    flat, own = scorer.flattened(), _named(name, scorer.classes, classes)
    info = ModelInfo(tuple(features), scorer.meaning, scorer.trees, flat[1] if flat else None, classes=own)
    return info, {model_member(name): content} | ({flat_model_member(name): flat[0]} if flat else {})


def describe_file(algorithm: Algorithm, settings: Hyperparameters, name: str, file: ModelFile) -> Described:
    check_name(name)
    content, declared = file.path.read_bytes(), algorithm.models(settings).get(name)
    if content.startswith((b"\x80", b"PK")):
        raise PackageError(f"{file.path} is a pickle, which is never loaded; export the model as ONNX")
    classes, known = file.classes or (declared and declared.model.classes), algorithm.feature_names

    def specs(patterns: Sequence[str]) -> list[FeatureSpec]:
        names = matching_features(name, patterns, known)
        return list(map(algorithm.plan(names, settings).spec, names))

    if is_catboost(content):
        columns = CatBoostScorer(content).columns
        if any(column.isdigit() and column not in known for column in columns):
            raise PackageError(f"{file.path} has columns that are no features; train it with named columns")
        features = specs(list(columns))
        if file.features is not None and set(specs(file.features)) != set(features):
            raise PackageError(
                f"{file.path} was trained on {', '.join(columns)}, and not on the features that are given"
            )
        for one in features:
            if one.type != columns[one.name]:
                raise PackageError(
                    f"feature {one.name!r} is {columns[one.name]} in the model, but {one.type} in the code"
                )
        return describe_catboost(name, content, features, classes)

    scorer = OnnxScorer(content)
    patterns = file.features
    if patterns is None:
        is_named = len(scorer.input_names) > 1 or scorer.input_names[0] in known
        patterns = scorer.input_names if is_named else declared.features if declared else ()
    scorer.check(features := specs(patterns))
    own = _named(name, scorer.classes(features), classes)
    info = ModelInfo(tuple(features), "classes" if own else file.meaning or "raw", 0, kind="onnx", classes=own)
    return info, {model_member(name, "onnx"): content}


def _named(model: str, found: Sequence[str] | None, names: Sequence[str] | None) -> tuple[str, ...] | None:
    """Classes that the model knows by number get their names."""
    if names and not found:
        raise PackageError(f"model {model!r} gives one number, and not one for each class; name no classes for it")
    if not (found and names) or set(found) <= set(names):
        return tuple(found) if found else None
    if len(set(names)) < len(names) or not all(one.isdigit() and int(one) < len(names) for one in found):
        raise PackageError(f"model {model!r} has the classes {', '.join(found)}, which {', '.join(names)} do not name")
    return tuple(names[int(one)] for one in found)
