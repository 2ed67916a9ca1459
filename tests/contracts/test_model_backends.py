"""What every `ModelBackend` must do. A new one adds an entry to `MODELS`."""

import catboost
import lightgbm
import numpy as np
import pandas
import pytest
import skl2onnx
import xgboost
from sklearn.linear_model import LinearRegression

from rankstream import Action, Algorithm, FeatureGraph, Model, PackageError, Ranker, pack
from rankstream.models.backends.backend import ModelFile
from rankstream.models.backends.registry import BACKENDS
from rankstream.offline.data.log import Entry
from rankstream.offline.debugging.explanation import explain
from tests.support import toy

ROWS = np.random.default_rng(0).random((50, 2), np.float32)
LABELS = ROWS[:, 0] - 2 * ROWS[:, 1]


def trees(folder):
    model = catboost.CatBoostRegressor(20, verbose=False, allow_writing_files=False)
    model.fit(pandas.DataFrame(ROWS, columns=["x", "y"]), LABELS).save_model(str(folder / "model"))
    return None, model.predict


def leafwise(folder):
    rows = lightgbm.Dataset(ROWS, LABELS, feature_name=["x", "y"])
    model = lightgbm.train({"min_data_in_leaf": 3, "verbosity": -1, "num_threads": 1}, rows, 20)
    model.save_model(folder / "model")
    return None, model.predict


def depthwise(folder):
    model = xgboost.train({"nthread": 1}, xgboost.DMatrix(ROWS, LABELS, feature_names=["x", "y"]), 20)
    (folder / "model").write_bytes(model.save_raw("json"))
    return None, lambda rows: model.predict(xgboost.DMatrix(rows, feature_names=["x", "y"]))


def linear(folder):
    model = LinearRegression().fit(ROWS, LABELS)
    (folder / "model").write_bytes(skl2onnx.to_onnx(model, ROWS[:1]).SerializeToString())
    return None, model.predict


def formula(folder):
    return lambda x, y: x - 2 * y, lambda rows: rows[:, 0] - 2 * rows[:, 1]


MODELS = {"catboost": trees, "lightgbm": leafwise, "xgboost": depthwise, "onnx": linear, "function": formula}
"""Each writes `model`, unless it has no file, and returns what the code declares and the library's own `predict`."""


class Point(Action, frozen=True):
    x: float = 0
    y: float = 0


def request(rows):
    return {"id": 1, "actions": [{"id": n, "x": x, "y": y} for n, (x, y) in enumerate(rows.tolist())]}


@pytest.fixture(scope="module", params=BACKENDS)
def served(request, tmp_path_factory):
    folder, graph = tmp_path_factory.mktemp(request.param), FeatureGraph(action=Point)
    graph.numerical("y", graph.action.y)  # Not in the model's order.
    graph.numerical("x", graph.action.x)
    declared, predict = MODELS[request.param](folder)
    algorithm = Algorithm("a", version="1", features=graph, models={"m": Model(declared, features=["x", "y"])})
    files = {} if declared else {"m": ModelFile(folder / "model")}
    data = toy.write_data(folder, [{"id": 1, "actions": [{"id": 1, "x": 0.2}, {"id": 2, "y": 0.7}]}])
    return (
        BACKENDS[request.param],
        Ranker(algorithm, pack(algorithm, None, folder / "p.zip", models=files, data=data)),
        predict,
    )


def test_its_file_is_taken_for_its_own(served):
    backend, ranker, _ = served
    assert ranker.parameters.manifest.models["m"].kind == backend.kind


@pytest.mark.parametrize("size", [0, 1, 50])
def test_its_scores_are_the_library_s(served, size):
    backend, ranker, predict = served
    scores = ranker.audit(request(ROWS[:size])).scores
    assert scores == pytest.approx(predict(ROWS)[:size].tolist(), abs=1e-6 + backend.tolerance)


def test_its_contributions_add_up_to_its_scores(served):
    _, ranker, predict = served
    found = explain(ranker.bound, Entry("here", 0, 1, 5, request(ROWS[:5])), None)
    totals = {action.id: found.baseline + sum(action.contributions.values()) for action in found.actions}
    assert totals == pytest.approx(dict(enumerate(predict(ROWS[:5]).tolist())), abs=1e-4)


def test_a_model_that_is_not_there_is_refused(served):
    backend, ranker, _ = served
    with pytest.raises(PackageError):
        backend.load("m", ranker.parameters.manifest.models["m"], lambda member: b"no model", None, True)
