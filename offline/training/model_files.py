"""What a package records of a model's file, whether `train` fitted it or it was trained elsewhere."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.graph.sources import ModelScore
from rankstream.models.algorithms.algorithm import Algorithm, check_name, matching_features
from rankstream.models.algorithms.blend import blend_of, model_term
from rankstream.models.algorithms.hyperparameters import Hyperparameters
from rankstream.models.backends.catboost import CatBoostScorer, is_catboost
from rankstream.models.backends.onnx import OnnxScorer, class_names
from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import ModelInfo, flat_model_member, model_member
from rankstream.offline.data.column_types import NO, YES

Described = tuple[ModelInfo, dict[str, bytes]]
"""With its members."""


class ModelFile(NamedTuple):
    """What is not given comes from the file, and then from the code's `Model` of that name."""

    path: Path
    features: Sequence[str] | None = None
    classes: Sequence[str] | None = None
    meaning: Literal["probability", "regression", "raw"] | None = None
    output: str | None = None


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
        info, members = describe_catboost(name, content, features, classes)
        if len(binary := CatBoostScorer(content).binary_classes) == 2 and not _is_no_and_yes(binary):
            info = replace(info, score="classes", classes=tuple(binary))
        return info, members

    scorer = OnnxScorer(content, output := file.output or _only_output(file, OnnxScorer(content).outputs))
    scorer.check(features := specs(_columns(file, scorer, known, declared and declared.model.features)))
    found = scorer.classes(features)
    own = _named(name, found and (class_names(content, len(found)) or found), classes)
    meaning = "classes" if own else file.meaning or "raw"
    info = ModelInfo(tuple(features), meaning, 0, kind="onnx", classes=own, output=output)
    return info, {model_member(name, "onnx"): content}


def _only_output(file: ModelFile, outputs: Mapping[str, str]) -> str:
    """A classifier's labels are no score, so its probabilities are the only one."""
    scores = [name for name, kind in outputs.items() if "float" in kind or "double" in kind] or list(outputs)
    if len(scores) > 1:
        raise PackageError(f"{file.path} has the outputs {', '.join(scores)}; say which counts, with --onnx-output")
    return scores[0]


def _columns(
    file: ModelFile, scorer: OnnxScorer, known: Sequence[str], declared: Sequence[str] | None
) -> Sequence[str]:
    """An ONNX model's features in order, from the option, the file, or a `Model` that names each one."""
    listed = [name.strip("[]\"' ") for name in scorer.metadata.get("feature_names", "").split(",")]
    inputs = scorer.input_names if len(scorer.input_names) > 1 or scorer.input_names[0] in known else None
    named = declared if declared and set(declared) <= set(known) else known if len(known) == 1 else None
    if file.features is not None:
        return file.features
    if columns := inputs or list(filter(None, listed)) or named:
        return columns
    raise PackageError(
        f"{file.path} takes one matrix and does not name its columns; list them in order with --features, "
        f"from {', '.join(known)}"
    )


def ranked_terms(algorithm: Algorithm, settings: Hyperparameters, models: Mapping[str, ModelInfo]) -> list[ModelScore]:
    """The scores that a ranking depends on."""
    used = dict.fromkeys(feature.name for info in models.values() for feature in info.features)
    terms = [model_term(name, models) for name in (*blend_of(settings, models), settings.first_stage.score or "")]
    return [*filter(None, terms), *algorithm.plan(used, settings).scores]


def check_ranked_classes(
    algorithm: Algorithm, settings: Hyperparameters, models: Mapping[str, ModelInfo], known: Sequence[ModelScore] = ()
) -> None:
    """Of two classes the second is the score, which is right only where it is plainly the yes, or is `known` to be."""
    for term in (term for term in ranked_terms(algorithm, settings, models) if term not in known):
        classes = models[term.model].classes or ()
        if term.class_name is None and len(classes) == 2 and not _is_no_and_yes(classes):
            choices = " or ".join(f"--set score={term.model}:{name}" for name in classes)
            raise PackageError(
                f"model {term.model!r} has the classes {' and '.join(classes)}; rank by one with {choices}"
            )


def _is_no_and_yes(classes: Sequence[str]) -> bool:
    return classes[0].lower() in (*NO, "-1") and classes[1].lower() in YES


def _named(model: str, found: Sequence[str] | None, names: Sequence[str] | None) -> tuple[str, ...] | None:
    """Classes that the model knows by number get their names."""
    if names and not found:
        raise PackageError(f"model {model!r} gives one number, and not one for each class; name no classes for it")
    if not (found and names) or set(found) <= set(names):
        return tuple(found) if found else None
    if len(set(names)) < len(names) or not all(one.isdigit() and int(one) < len(names) for one in found):
        raise PackageError(f"model {model!r} has the classes {', '.join(found)}, which {', '.join(names)} do not name")
    return tuple(names[int(one)] for one in found)
