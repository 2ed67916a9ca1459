"""Everything that touches ONNX Runtime. An ONNX file holds no code, so scikit-learn and PyTorch need no pickle."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from rankstream.features.columns.layouts import object_array
from rankstream.features.columns.types import Array
from rankstream.features.errors import suggest
from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.runtime.encoder import ModelInput
from rankstream.models.errors import PackageError
from rankstream.models.extras import require

_TYPES: dict[str, Any] = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(string)": object}


def open_session(model: bytes | str, threads: int = 1) -> Any:
    """From bytes, a model cannot name other files for its weights."""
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


def class_names(content: bytes, count: int) -> tuple[str, ...] | None:
    """Those that a classifier's graph has for its columns: as an operator's labels, or as a table to look up."""
    onnx = require("onnx", "onnx")
    graph = onnx.load_model_from_string(content).graph
    tables = {one.name: one for one in graph.initializer}
    for node in graph.node:
        lists = [onnx.helper.get_attribute_value(one) for one in node.attribute if one.name.startswith("classlabels")]
        if node.op_type == "ArrayFeatureExtractor" and node.input[0] in tables and "class" in node.input[0]:
            lists.append(onnx.numpy_helper.to_array(tables[node.input[0]]).tolist())
        for names in (names for names in lists if len(names) == count):
            return tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names)
    return None


class OnnxScorer:
    """The model takes one matrix of all its features side by side, or else one input for each, by its name."""

    def __init__(self, content: bytes, output: str | None = None) -> None:
        self._session = open_session(content)
        self._inputs = {one.name: one for one in self._session.get_inputs()}
        self.outputs: dict[str, str] = {one.name: one.type for one in self._session.get_outputs()}
        """Their types by name."""
        self._output = output or list(self.outputs)[-1]
        if self._output not in self.outputs:
            raise PackageError(f"the model has no output {output!r}; {suggest(self._output, self.outputs)}")
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    @property
    def input_names(self) -> list[str]:
        return list(self._inputs)

    def check(self, features: Sequence[FeatureSpec]) -> None:
        if self._inputs.keys() == {one.name for one in features}:
            groups = {one.name: [one] for one in features}
        elif len(self._inputs) == 1:
            groups = {next(iter(self._inputs)): list(features)}
        else:
            raise PackageError(f"the model's inputs are {', '.join(self._inputs)}, and not one matrix or its features")
        for name, own in groups.items():
            given, width = self._inputs[name], sum(one.size or 1 for one in own)
            rows, columns = (*given.shape, 1, 1)[:2]
            for one in own:
                if given.type not in _TYPES or (one.type in ("categorical", "text")) != (
                    given.type == "tensor(string)"
                ):
                    raise PackageError(
                        f"feature {one.name!r} is {one.type}, but the model's input {name!r} is a {given.type}"
                    )
            if isinstance(rows, int) or len(given.shape) > 2:
                raise PackageError(
                    f"the model's input {name!r} has the shape {given.shape}; export it for any number of rows"
                )
            if isinstance(columns, int) and columns != width:
                raise PackageError(f"the model's input {name!r} takes {columns} numbers, but its features have {width}")

    def classes(self, features: Sequence[FeatureSpec]) -> tuple[str, ...] | None:
        """From a trial run: the names that it gives them, or else their numbers."""
        result = self._run(
            [
                np.zeros((1, one.size or 1)) if one.type in ("numerical", "embedding") else np.array([[""]], object)
                for one in features
            ],
            features,
        )
        if isinstance(result, list):
            return tuple(map(str, result[0]))
        return tuple(map(str, range(result.size))) if result.size > 1 else None

    def predict(self, features: Sequence[FeatureSpec], inputs: ModelInput) -> Array:
        """A missing number is NaN, and a missing embedding zeros. Categories are spelt as for CatBoost."""
        numbers, vectors, texts = iter(inputs.numbers.T), iter(inputs.embeddings), iter(inputs.texts.T)
        categories, columns = iter(inputs.categories.T), []
        for one in features:
            if one.type == "categorical":
                columns.append(object_array([word.decode() for word in next(categories)])[:, None])
            else:
                columns.append(next(vectors) if one.size else next(texts if one.type == "text" else numbers)[:, None])
        result = self._run(columns, features)
        result = np.array([list(row.values()) for row in result]) if isinstance(result, list) else result
        return result.reshape(-1) if result.size == len(result) else result

    def _run(self, columns: Sequence[Array], features: Sequence[FeatureSpec]) -> Any:
        named = dict(zip((one.name for one in features), columns, strict=True))
        if named.keys() != self._inputs.keys():
            named = {next(iter(self._inputs)): np.hstack(columns)}
        feed = {}
        for name, values in named.items():
            given = self._inputs[name]
            feed[name] = np.ascontiguousarray(values if len(given.shape) == 2 else values[:, 0], _TYPES[given.type])
        return self._session.run([self._output], feed)[0]
