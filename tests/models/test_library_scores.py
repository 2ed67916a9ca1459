"""A model that its library has trained in the usual way gets that library's own scores, or is refused by name.

`scripts/check-libraries` runs this on the newest release of each.
"""

import json
import re

import catboost
import lightgbm
import msgspec
import numpy as np
import pandas
import pytest
import xgboost

from rankstream import Action, Algorithm, FeatureGraph, PackageError, Ranker, pack
from rankstream.models.backends.backend import ModelFile
from rankstream.models.backends.scorer import Scorer
from rankstream.models.trees.cbm import known_categories
from rankstream.offline.data.log import Log
from rankstream.ranking.messages.requests import Example
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import load_package
from rankstream.ranking.pipeline.runner import THROUGH_FEATURES, run

pytestmark = pytest.mark.slow

SIZE = 400
generator = np.random.default_rng(0)
FRAME = pandas.DataFrame(
    {
        "price": np.where(generator.random(SIZE) < 0.1, np.nan, generator.random(SIZE)),
        "is_new": generator.random(SIZE) < 0.5,
        "brand": pandas.Series(generator.choice(np.array(["a", "b", "c", "d", None]), SIZE), dtype=object),
        "size": generator.integers(0, 4, SIZE),
    }
)
WORTH = FRAME.price.fillna(2) + FRAME.is_new + FRAME.brand.isna() * 2 + (FRAME.brand == "b") + FRAME["size"] % 2 + 0.1
LABELS = {
    "amount": WORTH,
    "chance": WORTH / WORTH.max(),
    "flag": (WORTH > 2).astype(int),
    "grade": WORTH.clip(0, 2).astype(int),
}
GROUPS, CATEGORICAL = np.arange(SIZE) // 10, ["is_new", "brand", "size"]
CODED = FRAME.astype(dict.fromkeys(["brand", "size"], "category")).assign(
    is_new=FRAME.is_new.astype(str).astype("category")
)
FILLED = FRAME.assign(brand=FRAME.brand.fillna("nan"))
ACTIONS = [
    row | {"id": str(at)} for at, row in enumerate(json.loads(FRAME.to_json(orient="records", double_precision=15)))
]


class Item(Action, frozen=True):
    price: float | None = None
    is_new: bool | None = None
    brand: str | None = None
    size: int | None = None


graph = FeatureGraph(action=Item)
graph.numerical("price", graph.action.price)
for column in CATEGORICAL:
    graph.categorical(column, getattr(graph.action, column))
EXAMPLE = Example(id=1, actions=tuple(Item(**action) for action in ACTIONS))
ALGORITHM = Algorithm("items", version="1", features=graph)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Each request's best action is clicked."""
    folder = tmp_path_factory.mktemp("log")
    examples = (
        {
            "id": at,
            "actions": ACTIONS[at : at + 10],
            "outcomes": [{"action": str(WORTH[at : at + 10].idxmax()), "event": "click"}],
        }
        for at in range(0, SIZE, 10)
    )
    (folder / "examples.jsonl").write_text("\n".join(map(json.dumps, examples)))
    return Log(folder)


def packaged(log, path, changes=(), **options):
    models, output = {"main": path}, path.with_name("p.zip")
    return pack(ALGORITHM, None, output, models=models, data=log.folder, hyperparameters=dict(changes), **options)


def assert_scores(log, path, expected, tolerance=1e-6):
    """Of several classes, it checks the second."""
    changes = {"score": "main:1"} if expected.ndim > 1 else {}
    scores = Ranker(ALGORITHM, packaged(log, path, changes, force=True)).audit({"id": 1, "actions": ACTIONS}).scores
    assert np.ptp(expected) > 0
    assert scores == pytest.approx(expected[:, 1] if changes else expected, rel=tolerance, abs=tolerance)


CATBOOST_LOSSES = {
    "amount": "RMSE MAE MAPE Poisson Quantile Expectile:alpha=0.3 LogLinQuantile Lq:q=3 Huber:delta=1 LogCosh "
    "Tweedie:variance_power=1.5 Cox QueryRMSE GroupQuantile",
    "chance": "CrossEntropy QuerySoftMax YetiRank YetiRankPairwise "
    "StochasticFilter StochasticRank:metric=NDCG LambdaMart",
    "flag": "Logloss Focal:focal_alpha=0.5;focal_gamma=2 PairLogit PairLogitPairwise",
    "grade": "MultiClass MultiClassOneVsAll",
}
CATBOOST = [(label, {"loss_function": loss}) for label, losses in CATBOOST_LOSSES.items() for loss in losses.split()]
CATBOOST += [("amount", {"grow_policy": policy}) for policy in ("Depthwise", "Lossguide")]
CATBOOST += [
    ("amount", options)
    for options in (
        {"boosting_type": "Ordered"},
        {"one_hot_max_size": 9},
        {"nan_mode": "Max"},
        {"posterior_sampling": True},
    )
]


def fit_catboost(path, labels, frame=FILLED, **options):
    loss = options.get("loss_function", "RMSE")
    is_ranking = loss.startswith(("Query", "Group", "Yeti", "Stochastic", "Lambda", "Pair"))
    is_classifying = loss.startswith(("Logloss", "CrossEntropy", "MultiClass", "Focal"))
    kind = (
        catboost.CatBoostRanker
        if is_ranking
        else catboost.CatBoostClassifier
        if is_classifying
        else catboost.CatBoostRegressor
    )
    model = kind(iterations=12, depth=4, verbose=0, allow_writing_files=False, thread_count=1, **options)
    model.fit(frame, labels, cat_features=CATEGORICAL, **({"group_id": GROUPS} if is_ranking else {}))
    model.save_model(path)
    if not is_classifying:
        return model.predict(frame)
    chances = model.predict_proba(frame)
    return chances if loss.startswith("MultiClass") else chances[:, 1]


@pytest.mark.parametrize(("label", "options"), CATBOOST, ids=str)
def test_catboost(log, tmp_path, label, options):
    assert_scores(log, tmp_path / "m.cbm", fit_catboost(tmp_path / "m.cbm", LABELS[label], **options))


def test_a_package_that_has_recorded_raw_scores_keeps_them(log, tmp_path):
    expected = fit_catboost(path := tmp_path / "m.cbm", WORTH, loss_function="Poisson")
    package = packaged(log, path)
    older = msgspec.structs.replace(package.manifest.models["main"], score="raw")
    features = run(Batch.of(load_package(ALGORITHM, package), [EXAMPLE]), THROUGH_FEATURES).features
    assert Scorer("main", older, package.read, None).predict(features) == pytest.approx(np.log(expected))


@pytest.mark.parametrize("loss", ["RMSEWithUncertainty", "MultiQuantile:alpha=0.1,0.9"])
def test_a_catboost_model_with_several_numbers_is_refused(log, tmp_path, loss):
    fit_catboost(tmp_path / "m.cbm", WORTH, loss_function=loss)
    with pytest.raises(PackageError, match="several numbers"):
        packaged(log, tmp_path / "m.cbm")


LIGHTGBM_OBJECTIVES = {
    "amount": "regression regression_l1 huber fair poisson quantile mape gamma tweedie",
    "chance": "cross_entropy cross_entropy_lambda",
    "flag": "binary",
    "grade": "multiclass multiclassova lambdarank rank_xendcg",
}
LIGHTGBM = [(label, {"objective": name}) for label, names in LIGHTGBM_OBJECTIVES.items() for name in names.split()]
LIGHTGBM += [
    ("amount", options)
    for options in (
        {"boosting": "dart", "drop_rate": 0.5, "skip_drop": 0},
        {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.7},
        {"data_sample_strategy": "goss"},
        {"linear_tree": True},
        {"reg_sqrt": True},
        {"zero_as_missing": True},
        {"use_missing": False},
    )
] + [("flag", {"objective": "binary", "sigmoid": 2})]


def fit_lightgbm(path, labels, **options):
    classes = {"num_class": 3} if options.get("objective", "").startswith("multi") else {}
    rows = lightgbm.Dataset(CODED, labels, group=[10] * (SIZE // 10))
    booster = lightgbm.train({"verbose": -1, "num_threads": 1, "min_data_per_group": 5} | classes | options, rows, 8)
    booster.save_model(path)
    return booster.predict(CODED)


@pytest.mark.parametrize(("label", "options"), LIGHTGBM, ids=str)
def test_lightgbm(log, tmp_path, label, options):
    assert_scores(log, tmp_path / "m.txt", fit_lightgbm(tmp_path / "m.txt", LABELS[label], **options))


def test_a_category_named_none_is_not_the_missing_one(log, tmp_path):
    frame = CODED.assign(brand=CODED.brand.cat.rename_categories({"a": "None"}))
    model = lightgbm.LGBMRegressor(n_estimators=8, verbose=-1, min_data_per_group=5).fit(frame, WORTH)
    model.booster_.save_model(tmp_path / "m.txt")
    assert "brand" not in packaged(log, tmp_path / "m.txt").manifest.models["main"].spellings


def test_lightgbm_s_older_files_name_their_categories_only_in_their_descriptions(log, tmp_path):
    expected = fit_lightgbm(path := tmp_path / "m.txt", WORTH)
    path.write_text(re.sub(r"\[categorical_feature: .*\]", "[categorical_feature: ]", path.read_text()))
    assert_scores(log, path, expected)


XGBOOST_OBJECTIVES = {
    "amount": "reg:squarederror reg:squaredlogerror reg:pseudohubererror reg:absoluteerror reg:gamma "
    "reg:tweedie count:poisson survival:cox",
    "chance": "reg:logistic",
    "flag": "binary:logistic binary:logitraw binary:hinge rank:map",
    "grade": "multi:softprob rank:ndcg rank:pairwise",
}
XGBOOST = [(label, {"objective": name}) for label, names in XGBOOST_OBJECTIVES.items() for name in names.split()]
XGBOOST += [
    ("amount", {"objective": "reg:quantileerror", "quantile_alpha": 0.3}),
    ("flag", {"objective": "binary:logistic", "booster": "dart", "rate_drop": 0.5}),
    ("amount", {"num_parallel_tree": 3, "subsample": 0.7}),
    ("amount", {"tree_method": "approx"}),
    ("amount", {"max_cat_to_onehot": 1, "grow_policy": "lossguide"}),
]


def fit_xgboost(path, labels, **options):
    classes = {"num_class": 3} if options.get("objective", "").startswith("multi") else {}
    rows = xgboost.DMatrix(CODED, labels, qid=GROUPS, enable_categorical=True)
    booster = xgboost.train({"nthread": 1} | classes | options, rows, 8)
    booster.save_model(path)
    return booster, booster.predict(rows)


@pytest.mark.filterwarnings("ignore:.*dart")
@pytest.mark.parametrize(("label", "options"), XGBOOST, ids=str)
def test_xgboost(log, tmp_path, label, options):
    assert_scores(log, tmp_path / "m.json", fit_xgboost(tmp_path / "m.json", LABELS[label], **options)[1], 1e-4)


def test_a_dump_or_an_old_binary_file_is_named(log, tmp_path):
    path = tmp_path / "m.json"
    fit_xgboost(path, WORTH)[0].dump_model(tmp_path / "xgboost", dump_format="json")
    fit_lightgbm(path, WORTH)
    (tmp_path / "lightgbm").write_text(json.dumps(lightgbm.Booster(model_file=path).dump_model()))
    model = catboost.CatBoostRegressor(2, verbose=0, allow_writing_files=False).fit(FRAME[["price"]], WORTH)
    model.save_model(tmp_path / "catboost", format="json")
    (tmp_path / "old").write_bytes(bytes(136) + (15).to_bytes(8, "little") + b"binary:logistic" + bytes(99))
    names = {
        "xgboost": "dump of XGBoost",
        "lightgbm": "dump of a LightGBM",
        "catboost": "CatBoost model in JSON",
        "old": "old binary",
    }
    for name, description in names.items():
        with pytest.raises(PackageError, match=f"{description}.*save_model"):
            packaged(log, tmp_path / name)


def test_categories_that_a_model_has_never_seen_are_refused(log, tmp_path):
    fit_catboost(path := tmp_path / "m.cbm", WORTH)
    first = packaged(log, path)
    fit_catboost(path, WORTH, FILLED.assign(brand=FILLED.brand.str.upper()))
    refusal = "never seen any value of the feature 'brand', such as 'a'"
    for data in (None, log.folder):
        with pytest.raises(PackageError, match=refusal):
            pack(ALGORITHM, first, tmp_path / "new.zip", models={"main": ModelFile(path)}, data=data)
    with pytest.raises(PackageError, match=refusal):
        packaged(log, path)


def test_a_model_that_ranks_the_log_backwards_is_refused(log, tmp_path):
    model = lightgbm.LGBMClassifier(n_estimators=8, verbose=-1).fit(CODED, np.where(WORTH > 3, "click", "skip"))
    model.booster_.save_model(path := tmp_path / "m.txt")
    with pytest.raises(PackageError, match=r"""worse than chance.*`hyperparameters=\{"score": \{"main": -1.0\}\}`"""):
        packaged(log, path)
    assert not (tmp_path / "p.zip").exists()
    scores = (
        Ranker(ALGORITHM, packaged(log, path, {"score": {"main": -1.0}})).audit({"id": 1, "actions": ACTIONS}).scores
    )
    assert scores == pytest.approx(model.predict_proba(CODED)[:, 0] - 1)


def test_without_a_log_a_model_that_reverses_the_old_one_is_refused(log, tmp_path):
    fit_lightgbm(path := tmp_path / "m.txt", WORTH)
    first = packaged(log, path)
    model = lightgbm.LGBMClassifier(n_estimators=8, verbose=-1).fit(CODED, np.where(WORTH > 3, "click", "skip"))
    model.booster_.save_model(path)
    options = {"models": {"main": ModelFile(path)}}
    with pytest.raises(PackageError, match="puts first what the old one puts last"):
        pack(ALGORITHM, first, tmp_path / "new.zip", **options)
    assert pack(ALGORITHM, first, tmp_path / "new.zip", hyperparameters={"score": {"main": -1.0}}, **options)


def test_the_categories_of_a_feature_that_catboost_only_combines_are_known(tmp_path):
    """The label needs three features together, and a single tree has the last of them in combinations alone."""
    words, names = ["nan", "True", "a", "b", "c"], ["x", "y", "z"]
    generator = np.random.default_rng(0)
    x, y, z = codes = generator.integers(0, len(words), (3, 3_000))
    frame = pandas.DataFrame(np.array(words)[codes.T], columns=names).assign(n=generator.random(3_000))
    labels = (frame.n > 0.5) * 8 + (x == 2) * 6 + ((x + y) % 5 < 2) * 4 + ((x + y + z) % 5 < 2) * 3
    options = {"max_ctr_complexity": 4, "random_strength": 0, "model_size_reg": 0, "allow_writing_files": False}
    smallest_with_z = set()
    for seed in range(2):
        model = catboost.CatBoostRegressor(1, random_seed=seed, **options).fit(frame, labels, names, verbose=0)
        model.save_model(tmp_path / "m.cbm")
        model.save_model(tmp_path / "m.json", format="json")
        statistics = json.loads((tmp_path / "m.json").read_text())["features_info"]["ctrs"]
        used = [tuple(part.get("cat_feature_index", "split") for part in one["elements"]) for one in statistics]
        smallest_with_z.add(min((parts for parts in used if 2 in parts), key=len))
        known = known_categories((tmp_path / "m.cbm").read_bytes())
        assert [list(filter(known[feature], [*words, "true", "d", ""])) for feature in range(3)] == [words] * 3
    assert smallest_with_z == {(0, 1, 2), (2, "split")}
