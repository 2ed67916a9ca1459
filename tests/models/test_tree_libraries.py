"""LightGBM and XGBoost: models that `train` fits, and files that their own libraries wrote."""

import lightgbm
import numpy as np
import pandas
import pytest
import xgboost

import rankstream
from rankstream import Action, Algorithm, FeatureGraph, LightGBM, PackageError, Ranker, XGBoost, pack
from rankstream.models.backends.backend import ModelFile
from rankstream.models.trees.binary_trees import BinaryTrees
from rankstream.models.trees.split_tests import Split
from tests.support import toy

BRANDS = [f"b{number}" for number in range(12)]


class Sku(Action, frozen=True):
    size: float | None = None
    gap: float | None = None
    brand: str | None = None


def algorithm_of(model=None):
    graph = FeatureGraph(action=Sku)
    graph.categorical("brand", graph.action.brand)
    graph.numerical("gap", graph.action.gap)
    graph.numerical("size", graph.action.size)
    return Algorithm("trees", version="1", features=graph, **({"model": model} if model else {}))


def table(rows, seed):
    random = np.random.default_rng(seed)
    frame = pandas.DataFrame({"size": random.normal(size=rows).round(2), "gap": random.integers(-2, 3, rows) / 1})
    frame["brand"] = pandas.Categorical(random.choice(BRANDS, rows), BRANDS[::-1])
    frame = frame.mask(random.random(frame.shape) < 0.15)
    worth = frame["size"].fillna(1) + (frame.gap == 0) + 2 * frame.brand.isin(BRANDS[::3]) - frame.brand.isna()
    return frame, (worth + random.normal(size=rows) > 1).astype(int)


def actions_of(frame):
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return [{"id": number} | row for number, row in enumerate(rows)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    frame, labels = table(3000, 0)
    examples = (
        {
            "id": start,
            "actions": actions_of(frame[start : start + 10]),
            "outcomes": [{"action": at, "event": "click"} for at in range(10) if labels[start + at]],
        }
        for start in range(0, 3000, 10)
    )
    return toy.write_data(tmp_path_factory.mktemp("trees"), examples)


def by_lightgbm(**options):
    def fit(frame, labels, path):
        rows = lightgbm.Dataset(frame, labels, group=[10] * (len(frame) // 10))
        model = lightgbm.train({"verbosity": -1, "num_threads": 1, "min_data_per_group": 5} | options, rows, 15)
        model.save_model(path := path / "model.txt")
        return path, model.predict

    return fit


def by_xgboost(suffix="json", **options):
    def fit(frame, labels, path):
        rows = xgboost.DMatrix(frame, labels, group=[10] * (len(frame) // 10), enable_categorical=True)
        model = xgboost.train({"nthread": 1} | options, rows, 15)
        model.save_model(path := path / f"model.{suffix}")
        return path, lambda given: model.predict(xgboost.DMatrix(given, enable_categorical=True))

    return fit


FILES = {
    "lambdarank": by_lightgbm(objective="lambdarank"),
    "binary": by_lightgbm(objective="binary", sigmoid=0.7),
    "poisson": by_lightgbm(objective="poisson"),
    "zero as missing": by_lightgbm(zero_as_missing=True),
    "no missing": by_lightgbm(use_missing=False),
    "forest": by_lightgbm(boosting="rf", bagging_freq=1, bagging_fraction=0.5),
    "linear leaves": by_lightgbm(linear_tree=True),
    "rank:ndcg": by_xgboost(objective="rank:ndcg"),
    "logistic": by_xgboost("ubj", objective="binary:logistic", max_cat_to_onehot=1),
    "one-hot": by_xgboost(max_cat_to_onehot=50),
    "tweedie": by_xgboost(objective="reg:tweedie"),
    "dart": by_xgboost(booster="dart", rate_drop=0.3),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_library_s_own_file_scores_as_the_library_does_with_categories_and_missing_values(kind, data, tmp_path):
    path, predict = FILES[kind](*table(1500, 1), tmp_path)
    algorithm = algorithm_of()
    package = pack(algorithm, None, tmp_path / "p.zip", models={"m": ModelFile(path)}, data=data)
    frame, _ = table(400, 2)
    frame.loc[0, "brand"], actions = None, actions_of(frame)
    actions[0]["brand"] = "never seen"
    scores = Ranker(algorithm, package).audit({"id": 1, "actions": actions}).scores
    assert scores == pytest.approx(predict(frame).tolist(), abs=1e-5)


@pytest.mark.parametrize(
    "model",
    [LightGBM(), LightGBM("binary"), XGBoost(), XGBoost("reg:squarederror")],
    ids=lambda model: model.options["objective"],
)
def test_each_library_learns_from_categories_and_missing_values_and_is_explained(model, data, tmp_path):
    algorithm = algorithm_of(model)
    package = rankstream.train(algorithm, data, tmp_path / "p.zip", processes=1)
    middle = {"size": 0.0, "gap": 1.0, "brand": "b1"}
    changes = {"middle": {}, "liked": {"brand": "b3"}, "no size": {"size": None}, "no brand": {"brand": None}}
    request = {"id": 1, "actions": [{"id": name} | middle | change for name, change in changes.items()]}
    explained = rankstream.explain(algorithm, parameters=package, request=request)
    assert explained.to_arrow()["action"].to_pylist() == ["liked", "no size", "middle", "no brand"]
    assert explained.why("liked", "middle").reasons[0].feature == "brand"


def test_xgboost_learns_categories_of_any_script_and_a_file_that_has_garbled_them_is_refused(data, tmp_path):
    words = ["Adidas", "Citroën", "Nestlé", "東京", "100%41"]
    actions = [{"id": word, "brand": word} for word in words]
    clicks = ([{"action": word, "event": "click"} for word in words[: 1 + n % 5]] for n in range(200))
    log = toy.write_data(tmp_path, ({"id": n, "actions": actions, "outcomes": o} for n, o in enumerate(clicks)))
    algorithm = algorithm_of(XGBoost("reg:squarederror"))
    ranker = Ranker(algorithm, rankstream.train(algorithm, log, tmp_path / "p.zip", processes=1, allow_leaks=True))
    assert ranker.audit({"id": 1, "actions": actions}).scores == pytest.approx([1, 0.8, 0.6, 0.4, 0.2], abs=0.03)
    frame, labels = table(100, 0)
    path, _ = by_xgboost()(frame.assign(brand=frame.brand.cat.rename_categories({"b3": "Café"})), labels, tmp_path)
    with pytest.raises(PackageError, match="not ASCII"):
        pack(algorithm, None, tmp_path / "q.zip", models={"m": ModelFile(path)}, data=data)


@pytest.mark.parametrize("children", [(0, 1), (1, 1), (1, 3)])
def test_nodes_that_form_no_tree_are_refused(children):
    with pytest.raises(PackageError, match="do not form trees"):
        BinaryTrees([[Split(column=0, threshold=0.5, left=children[0], right=children[1]), 1.0, 2.0]], 1)
