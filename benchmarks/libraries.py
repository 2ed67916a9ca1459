"""CPU for LightGBM and XGBoost to score one request's 100 rows: compiled, and by the library's own `predict`."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.measuring import Side, cpu_us
from benchmarks.workload import Workload
from rankstream import Algorithm, LightGBM, XGBoost, dataset, train
from rankstream.demo.shop import algorithm as shop
from rankstream.models.backends.info import model_member
from rankstream.models.backends.registry import BACKENDS


def measure(workload: Workload, rounds: int) -> dict[str, float]:
    """Both sides get the same finished matrix, so the library pays for no DataFrame."""
    sides = {}
    for model in (LightGBM(num_iterations=500), XGBoost(n_estimators=500)):
        algorithm = Algorithm("shop", version="1", features=shop.algorithm.graph, model=model)
        package = train(algorithm, workload.folder, workload.folder / "trees.zip", hyperparameters={"validation": 0})
        backend: Any = BACKENDS[model.kind]
        opened = backend.open(package.read(model_member("main", model.kind)))
        walk, matrices = opened.compile(), partial(_matrices, opened, dataset_of(algorithm, workload))

        def compiled(matrices: Any, walk: Any = walk) -> Any:
            return list(map(walk.predict, matrices))

        def own(matrices: Any, opened: Any = opened) -> Any:
            return [opened.predict(matrix.T) for matrix in matrices]

        np.testing.assert_allclose(compiled(sample := matrices()), own(sample), atol=1e-4)
        sides |= {f"{model.kind}_compiled": Side(compiled, matrices), f"{model.kind}_predict": Side(own, matrices)}
    return cpu_us(sides, rounds)


def dataset_of(algorithm: Algorithm, workload: Workload) -> Any:
    return dataset(algorithm, workload.folder, "main").to_arrow().slice(0, 3_200).to_pandas().iloc[:, 4:]


def _matrices(opened: Any, frame: Any) -> list[Any]:
    """Real rows, with a row of each matrix for each of the model's columns."""
    columns = [
        frame[name].map({word: code for code, word in enumerate(opened.categories[at])})
        if at in opened.categories
        else frame[name]
        for at, name in enumerate(frame)
    ]
    return [np.ascontiguousarray(part) for part in np.split(np.array(columns, np.float64), 32, axis=1)]
