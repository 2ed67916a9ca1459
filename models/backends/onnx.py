"""Everything that touches ONNX Runtime. An ONNX file holds no code, so scikit-learn and PyTorch need no pickle."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rankstream.features.columns.layouts import object_array
from rankstream.features.columns.types import Array
from rankstream.features.errors import suggest
from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.runtime.encoder import Encoder, ModelInput
from rankstream.models.backends.backend import Described, ModelBackend, ModelFile, NewModel, Predictor, named_classes
from rankstream.models.backends.info import ModelInfo, model_member
from rankstream.models.errors import PackageError
from rankstream.models.extras import require

_TYPES: dict[str, Any] = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(string)": object}


def open_session(model: bytes | str, threads: int = 1) -> Any:
    """A session of ONNX Runtime. A model that comes as bytes cannot name other files for its weights."""
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # On a busy machine that only burns CPU.
    if isinstance(model, bytes):
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    try:
        return runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no common base.
        raise PackageError(f"not an ONNX model in one file: {str(error).rpartition(' : ')[2].strip()}") from None


def _class_names(content: bytes, count: int) -> tuple[str, ...] | None:
    """Those that a classifier's graph has for its columns: as an operator's labels, or as a table to look up."""
    onnx = require("onnx", "onnx")
    graph = onnx.load_model_from_string(content).graph
    tables = {table.name: table for table in graph.initializer}
    for node in graph.node:
        lists = [
            onnx.helper.get_attribute_value(attribute)
            for attribute in node.attribute
            if attribute.name.startswith("classlabels")
        ]
        if node.op_type == "ArrayFeatureExtractor" and node.input[0] in tables and "class" in node.input[0]:
            lists.append(onnx.numpy_helper.to_array(tables[node.input[0]]).tolist())
        for names in (names for names in lists if len(names) == count):
            return tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names)
    return None


class OnnxModel:
    """An ONNX model, which takes one matrix of all its features or else one input for each, by its name."""

    def __init__(self, content: bytes, output: str | None = None) -> None:
        self._session = open_session(content)
        self._inputs = {given.name: given for given in self._session.get_inputs()}
        self.outputs: dict[str, str] = {given.name: given.type for given in self._session.get_outputs()}
        """Their types by name."""
        self._output = output or list(self.outputs)[-1]
        if self._output not in self.outputs:
            raise PackageError(f"the model has no output {output!r}; {suggest(self._output, self.outputs)}")
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    @property
    def input_names(self) -> list[str]:
        """The names of its inputs."""
        return list(self._inputs)

    def check(self, features: Sequence[FeatureSpec]) -> None:
        """Refuse features that do not fit its inputs."""
        if self._inputs.keys() == {feature.name for feature in features}:
            groups = {feature.name: [feature] for feature in features}
        elif len(self._inputs) == 1:
            groups = {next(iter(self._inputs)): list(features)}
        else:
            raise PackageError(f"the model's inputs are {', '.join(self._inputs)}, and not one matrix or its features")
        for name, group in groups.items():
            given, width = self._inputs[name], sum(feature.size or 1 for feature in group)
            rows, columns = (*given.shape, 1, 1)[:2]
            for feature in group:
                if given.type not in _TYPES or (feature.type in ("categorical", "text")) != (
                    given.type == "tensor(string)"
                ):
                    raise PackageError(
                        f"feature {feature.name!r} is {feature.type}, but the model's input {name!r} is a {given.type}"
                    )
            if isinstance(rows, int) or len(given.shape) > 2:
                raise PackageError(
                    f"the model's input {name!r} has the shape {given.shape}; export it for any number of rows"
                )
            if isinstance(columns, int) and columns != width:
                raise PackageError(f"the model's input {name!r} takes {columns} numbers, but its features have {width}")

    def classes(self, features: Sequence[FeatureSpec]) -> tuple[str, ...] | None:
        """The names that it gives its classes in a trial run, or else their numbers."""
        result = self._run(
            [
                np.zeros((1, feature.size or 1))
                if feature.type in ("numerical", "embedding")
                else np.array([[""]], object)
                for feature in features
            ],
            features,
        )
        if isinstance(result, list):
            return tuple(map(str, result[0]))
        return tuple(map(str, range(result.size))) if result.size > 1 else None

    def predict(self, features: Sequence[FeatureSpec], inputs: ModelInput) -> Array:
        """Its predictions. A missing number is NaN, a missing embedding zeros, and categories are as for CatBoost."""
        numbers, vectors, texts = iter(inputs.numbers.T), iter(inputs.embeddings), iter(inputs.texts.T)
        categories, columns = iter(inputs.categories.T), []
        for feature in features:
            if feature.type == "categorical":
                columns.append(object_array([word.decode() for word in next(categories)])[:, None])
            else:
                columns.append(
                    next(vectors) if feature.size else next(texts if feature.type == "text" else numbers)[:, None]
                )
        result = self._run(columns, features)
        result = np.array([list(row.values()) for row in result]) if isinstance(result, list) else result
        return result.reshape(-1) if result.size == len(result) else result

    def _run(self, columns: Sequence[Array], features: Sequence[FeatureSpec]) -> Any:
        named = dict(zip((feature.name for feature in features), columns, strict=True))
        if named.keys() != self._inputs.keys():
            named = {next(iter(self._inputs)): np.hstack(columns)}
        feed = {}
        for name, values in named.items():
            given = self._inputs[name]
            feed[name] = np.ascontiguousarray(values if len(given.shape) == 2 else values[:, 0], _TYPES[given.type])
        return self._session.run([self._output], feed)[0]


class OnnxBackend(ModelBackend):
    """The `ModelBackend` of ONNX Runtime, which computes in single precision."""

    kind, tolerance = "onnx", 1e-4

    def recognises(self, content: bytes) -> bool:
        return True

    def describe(self, model: NewModel) -> Described:
        content, file = model.content, model.file
        session = OnnxModel(content, output := file.output or _only_output(file, OnnxModel(content).outputs))
        features = model.specs(_columns(file, session, model.known_features, model.declared_features))
        session.check(features)
        found = session.classes(features)
        classes = named_classes(model.name, found and (_class_names(content, len(found)) or found), file.classes)
        meaning = "classes" if classes else file.meaning or "raw"
        info = ModelInfo(tuple(features), meaning, 0, kind=self.kind, classes=classes, output=output)
        return info, {model_member(model.name, self.kind): content}

    def load(
        self, name: str, info: ModelInfo, read: Callable[[str], bytes], declared: Any, compiled: bool
    ) -> Predictor:
        session = OnnxModel(read(model_member(name, self.kind)), info.output)
        session.check(info.features)
        return Predictor(Encoder(info.features), lambda _, inputs: session.predict(info.features, inputs))


def _only_output(file: ModelFile, outputs: Mapping[str, str]) -> str:
    """A classifier's labels are no score, so its probabilities are the only one."""
    scores = [name for name, kind in outputs.items() if "float" in kind or "double" in kind] or list(outputs)
    if len(scores) > 1:
        raise PackageError(f"{file.path} has the outputs {', '.join(scores)}; say which counts, with `onnx_output=`")
    return scores[0]


def _columns(
    file: ModelFile, session: OnnxModel, known: Sequence[str], declared: Sequence[str] | None
) -> Sequence[str]:
    """An ONNX model's features in order, from the option, the file, or a `Model` that names each one."""
    listed = [name.strip("[]\"' ") for name in session.metadata.get("feature_names", "").split(",")]
    inputs = session.input_names if len(session.input_names) > 1 or session.input_names[0] in known else None
    named = declared if declared and set(declared) <= set(known) else known if len(known) == 1 else None
    if file.features is not None:
        return file.features
    columns = inputs or list(filter(None, listed)) or named
    if columns:
        return columns
    raise PackageError(
        f"{file.path} takes one matrix and does not name its columns; list them in order with `features=`, "
        f"from {', '.join(known)}"
    )
