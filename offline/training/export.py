"""Labelled features for training elsewhere: as Arrow, NumPy or a PyTorch dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow

from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.errors import RankstreamError, suggest
from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.runtime.encoder import Encoder, ModelInput
from rankstream.models.extras import require
from rankstream.offline.materialize.materializer import Materializer
from rankstream.offline.training.fitter import Fitter
from rankstream.offline.training.trainer import log_warning


@dataclass(frozen=True)
class LabelledFeatures:
    """Features and labels, with a row for each action that was shown, in the order of the log."""

    features: Sequence[FeatureSpec]
    inputs: ModelInput
    labels: Floats
    requests: Array
    actions: Array
    clocks: Array
    """Each row's timestamp, or in a log with none its example's number."""

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Index) -> "LabelledFeatures":
        """A copy with only these rows."""
        parts = {name: getattr(self, name)[rows] for name in ("labels", "requests", "actions", "clocks")}
        return replace(self, inputs=self.inputs.take(rows), **parts)

    def split(
        self, test_share: float = 0.2, by: Literal["time", "stratified"] = "time", seed: int = 0
    ) -> tuple["LabelledFeatures", "LabelledFeatures"]:
        """The training part and the test part. By time, the test is the latest rows, and no request is in both.

        `stratified` is scikit-learn's `train_test_split` of the rows, by label unless there is only one.
        """
        if by == "time":
            is_test = self.clocks >= np.sort(self.clocks)[min(len(self) - 1, round(len(self) * (1 - test_share)))]
            if is_test.all():
                raise RankstreamError("no example is earlier than the test part; try a stratified split")
            return self.take((~is_test).nonzero()[0]), self.take(is_test.nonzero()[0])
        if by != "stratified":
            raise RankstreamError(f"a split is by 'time' or 'stratified', not {by!r}")
        splitter = require("sklearn.model_selection", "dataset").train_test_split
        stratify = self.labels if len(np.unique(self.labels)) > 1 else None
        try:
            training, test = splitter(np.arange(len(self)), test_size=test_share, random_state=seed, stratify=stratify)
        except ValueError as error:
            raise RankstreamError(f"the rows cannot be split by label: {error}") from None
        return self.take(training), self.take(test)

    def complete(self, *names: str) -> "LabelledFeatures":
        """A copy without the rows that miss one of these features, or with no name any feature."""
        columns = self._columns()
        for name in set(names) - columns.keys():
            raise RankstreamError(f"the dataset has no feature {name!r}; {suggest(name, columns)}")
        return self.take((~np.logical_or.reduce([columns[name][1] for name in names or columns])).nonzero()[0])

    def to_arrow(self) -> Any:
        """An Arrow table of `<request>`, `<action>`, `<time>` and `<label>`, and then the features.

        A missing number or vector is null. Categories and text are spelt as a model gets them, missing ones too.
        """
        columns = {"<request>": self.requests, "<action>": self.actions, "<time>": self.clocks, "<label>": self.labels}
        for name, (values, missing) in self._columns().items():
            if values.ndim == 2:
                offsets = pyarrow.array(np.arange(len(values) + 1) * values.shape[1])
                columns[name] = pyarrow.LargeListArray.from_arrays(offsets, values.ravel(), mask=pyarrow.array(missing))
            elif values.dtype == object:
                columns[name] = pyarrow.array(values, pyarrow.string())
            else:
                columns[name] = pyarrow.array(values, mask=missing)
        return pyarrow.table(columns)

    def to_numpy(self) -> tuple[Array, Array]:
        """A float32 matrix as an ONNX model would get it, and the labels."""
        others = [feature.name for feature in self.features if feature.type in ("categorical", "text")]
        if others:
            raise RankstreamError(f"{', '.join(others)} are not numbers; switch them off, or export Parquet")
        matrix = np.column_stack([values for values, _ in self._columns().values()])
        return np.ascontiguousarray(matrix, np.float32), self.labels.astype(np.float32)

    def to_torch(self) -> Any:
        """A `torch.utils.data.Dataset` of that matrix's rows, each with a float label of the shape (1,)."""
        torch, (matrix, labels) = require("torch", "torch"), self.to_numpy()
        return torch.utils.data.TensorDataset(torch.from_numpy(matrix), torch.from_numpy(labels[:, None]))

    def _columns(self) -> dict[str, tuple[Array, Array]]:
        columns = Encoder(self.features).columns(self.inputs)
        return {feature.name: columns[feature.name] for feature in self.features}


def labelled_features(materializer: Materializer, model: str | None, threads: int) -> LabelledFeatures:
    """A model's features, label and rows, or with no model all features and the reward."""
    if model is not None and model not in (known := materializer.algorithm.models(materializer.hyperparameters)):
        raise RankstreamError(f"{materializer.algorithm} has no model {model!r}; {suggest(model, known)}")
    built = Fitter(materializer, threads, log_warning).dataset(model, with_ids=True)
    requests, actions = np.array(built.ids, object).reshape(-1, 2).T
    return LabelledFeatures(built.features, built.inputs, built.labels, requests, actions, built.clocks[built.groups])
