import json
import pickle
from collections import Counter

import numpy as np
import pytest
import skl2onnx
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score

from rankstream import (
    Action,
    Algorithm,
    CatBoost,
    FeatureGraph,
    Model,
    Ranker,
    RankstreamError,
    Struct,
    dataset,
    pack,
    train,
)
from rankstream.features import rank_in_request
from rankstream.models.backends.backend import ModelFile
from rankstream.models.packages.package import Package
from rankstream.offline.materialize import chunks
from rankstream.ranking.algorithms.loader import load_algorithm
from tests.support import pipeline, toy
from tests.support.cluster import run

QUICK = CatBoost("RMSE", iterations=30, learning_rate=0.3)


class Sku(Action, frozen=True):
    relevance: float | None = None


class Visit(Struct, frozen=True):
    region: str | None = None


def counted(calls):
    """A graph with a cheap and a costly feature."""
    graph = FeatureGraph(shared=Visit, action=Sku)
    graph.numerical("price", graph.table("items", price=float)[graph.action.id]["price"])
    for name in ("cheap", "costly"):
        graph.numerical(graph.action.relevance, name=name)(lambda value, name=name: calls.update([name]) or value)
    return graph


def ranker_of(algorithm, data, folder, **settings):
    return Ranker(algorithm, train(algorithm, data, folder / "p.zip", hyperparameters=settings))


def test_only_the_features_of_the_models_in_use_are_computed_and_scores_blend(toy_data, tmp_path):
    calls = Counter()
    models = {
        "small": Model(QUICK, features=["cheap"]),
        "large": Model(QUICK, features=["co*", "price"]),
        "formula": Model(lambda price, cheap: np.nan_to_num(cheap / price), features=["price", "cheap"]),
    }
    algorithm = Algorithm("many", version="1", features=counted(calls), models=models, score={"small": 2, "formula": 3})
    ranker = ranker_of(algorithm, toy_data, tmp_path, **{"models.large.iterations": 7})
    request = toy.request(1)
    calls.clear()
    audit = ranker.audit(toy.request(1))
    assert (calls, set(audit.features)) == ({"cheap": 8}, {"cheap", "price"})
    small, formula = (pipeline.predictions(ranker, name, request) for name in ("small", "formula"))
    assert audit.scores == pytest.approx(2 * small + 3 * formula)
    calls.clear()
    pipeline.predictions(ranker, "large", request)
    assert (calls, ranker.parameters.manifest.models["large"].trees) == ({"costly": 8}, 7)
    changed = Algorithm(
        "many",
        version="1",
        features=algorithm.graph,
        models=models | {"formula": Model(lambda price, cheap: np.nan_to_num(cheap))},
    )
    with pytest.raises(RankstreamError, match="scores of model 'formula'"):
        Ranker(changed, ranker.parameters)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": {"a": Model(QUICK, features=["prize"])}}, "'prize', which is no feature; did you mean 'price'"),
        ({"models": {"a": Model(QUICK, features=[])}}, "names no list of features; known: price, cheap, costly"),
        ({"score": "mian"}, "no model or value; did you mean 'main'"),
        ({"hyperparameters": {"models.x.depth": 2}}, "is of no model"),
        ({"models": {"a": Model(QUICK), "b": Model(QUICK)}}, "say with `score` what it ranks by"),
    ],
)
def test_mistakes(toy_data, tmp_path, options, message):
    with pytest.raises(RankstreamError, match=message):
        ranker_of(Algorithm("a", version="1", features=counted(Counter()), **options), toy_data, tmp_path)


def using(base):
    graph = FeatureGraph(shared=Visit, action=Sku)
    graph.categorical("brand", graph.table("items", brand=str)[graph.action.id]["brand"])
    graph.numerical("base_score", graph.score("base"))
    return Algorithm("top", version="1", features=graph, uses=[base], model=QUICK)


def test_an_algorithm_uses_another_s_score_which_is_versioned_in_its_package(toy_data, tmp_path):
    graph = counted(Counter())
    base = Algorithm("base", version="1", features=graph, model=QUICK)
    alone = ranker_of(base, toy_data, tmp_path).audit(toy.request(1)).scores
    ranker = ranker_of(using(base), toy_data, tmp_path)
    assert ranker.audit(toy.request(1)).features["base_score"] == alone
    assert ranker.parameters.manifest.metrics["validation"]["ndcg@10"] > 0.95
    with pytest.raises(RankstreamError, match="is from base version 1, but the code uses base version 2"):
        Ranker(using(Algorithm("base", version="2", features=graph, model=QUICK)), ranker.parameters)


def test_what_both_algorithms_read_is_computed_once(toy_data, tmp_path):
    calls = Counter()
    graph = counted(calls)
    base = Algorithm("base", version="1", features=graph, model=QUICK)
    graph.numerical("base_score", graph.score("base"))
    ranker = ranker_of(Algorithm("top", version="1", features=graph, uses=[base], model=QUICK), toy_data, tmp_path)
    calls.clear()
    assert {"cheap", "base.cheap", "base_score"} <= set(ranker.audit(toy.request(1)).features)
    assert calls == {"cheap": 8, "costly": 8}


def stacked_auc(folder):
    """The base model can only learn its training labels by heart."""
    generator, graph = np.random.default_rng(0), FeatureGraph(action=Sku)
    examples = [
        {"id": number, "actions": [{"id": at, "relevance": generator.random()} for at in range(5)]}
        | {"outcomes": [{"action": at, "event": "click"} for at in range(5) if generator.random() < 0.4]}
        for number in range(600)
    ]
    graph.numerical("noise", graph.action.relevance)
    graph.numerical("stacked", graph.score("base"))
    memoriser = Model(CatBoost("RMSE", iterations=100, learning_rate=1, border_count=2000))
    algorithm = Algorithm(
        "s", version="1", features=graph, models={"base": memoriser}, model=QUICK, hyperparameters={"validation": 0}
    )
    matrix, labels = dataset(algorithm, toy.write_data(folder, examples), "main").complete("stacked").to_numpy()
    assert len(labels) > 2000
    return roc_auc_score(labels, matrix[:, 1])


def test_a_stacked_score_cannot_predict_random_outcomes_as_one_that_has_seen_them_does(tmp_path, monkeypatch):
    assert stacked_auc(tmp_path) == pytest.approx(0.5, abs=0.035)
    monkeypatch.setattr("rankstream.offline.training.fitter.Fold", lambda since, *rest: chunks.Fold(0, *rest))
    assert stacked_auc(tmp_path) > 0.7


def test_a_cheap_stage_passes_its_best_to_the_costly_one_in_serving_and_in_training(toy_data, tmp_path):
    calls = Counter()
    graph = counted(calls)
    graph.numerical("place", rank_in_request(graph.action.relevance))
    models = {
        "filter": Model(lambda cheap: cheap, features=["cheap"]),
        "main": Model(QUICK, features=["costly", "price", "place"]),
    }
    algorithm = Algorithm(
        "staged",
        version="1",
        features=graph,
        models=models,
        hyperparameters={"first_stage": {"score": "filter", "top": 3}},
    )
    ranker, request = ranker_of(algorithm, toy_data, tmp_path), toy.request(1, 30)
    calls.clear()
    best = sorted(request["actions"], key=lambda action: -action["relevance"])[:3]
    assert {entry.id for entry in ranker.rank(request).ranking} == {action["id"] for action in best}
    assert calls == {"cheap": 30, "costly": 3}
    assert ranker.parameters.manifest.training.rows == 600
    assert set(dataset(algorithm, toy_data, "main").to_numpy()[0][:, 2]) == {1, 2, 3}


def test_a_multi_class_model_is_trained_and_ranks_by_one_class(toy_data, tmp_path):
    model = Model(
        CatBoost("MultiClass", iterations=30),
        reward=lambda outcomes: 1 + int(outcomes[0].action[1:]) % 2,
        classes=["none", "even", "odd"],
    )
    algorithm = Algorithm("c", version="1", features=counted(Counter()), models={"kind": model}, score="kind:none")
    ranker = ranker_of(algorithm, toy_data, tmp_path)
    chances = pipeline.predictions(ranker, "kind", toy.request(1))
    info = ranker.parameters.manifest.models["kind"]
    assert (info.score, info.classes, chances.sum(axis=1).tolist()) == (
        "classes",
        ("none", "even", "odd"),
        pytest.approx([1] * 8),
    )
    assert ranker.audit(toy.request(1)).scores == chances[:, 0].tolist()
    with pytest.raises(RankstreamError, match="must name one of its classes"):
        ranker_of(algorithm, toy_data, tmp_path, score="kind")


def test_an_exported_dataset_trains_an_onnx_model_that_joins_the_package_and_can_take_over(
    toy_data, toy_package, tmp_path
):
    only = ["--set", "features.*=false", "--set", "features.relevance=true", "--set", "features.price=true"]
    options = ["--format", "numpy", "--split", "time", "--require", "price", "--json"]
    written = json.loads(run("dataset", toy.SOURCE, "--data", toy_data, *only, *options, "-o", tmp_path).stdout)
    assert [one["rows"] + one["dropped"] for one in written] == [1280, 320]
    training, test = np.load(tmp_path / "train.npz"), np.load(tmp_path / "test.npz")
    assert max(map(int, training["requests"])) < min(map(int, test["requests"]))
    linear, file = LinearRegression().fit(training["X"], training["y"]), tmp_path / "linear.onnx"
    file.write_bytes(skl2onnx.to_onnx(linear, training["X"][:1]).SerializeToString())

    def packed(model, changes=None):
        algorithm = load_algorithm(toy.SOURCE)
        new = pack(
            algorithm,
            Package(toy_package),
            tmp_path / "p.zip",
            models={"linear": model},
            hyperparameters=changes,
            data=toy_data,
        )
        return Ranker(algorithm, new)

    request = {"id": 1, "actions": [{"id": "i1", "relevance": 0.5}]}
    with pytest.raises(RankstreamError, match=r"finite numbers from model 'linear', .* price=None"):
        packed(ModelFile(file, ["relevance", "price"]))
    model = ModelFile(file, ["relevance", "fragile"], meaning="regression")
    assert packed(model).audit(request).scores == Ranker(toy.SOURCE, toy_package).audit(request).scores
    assert packed(model, {"score": "linear"}).audit(request).scores == pytest.approx(
        linear.predict([[0.5, 1]]), rel=1e-5
    )
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(linear))
    for wrong, message in (
        (ModelFile(file), "does not name its columns"),
        (ModelFile(file, ["price"]), "takes 2 numbers, but its features have 1"),
        (ModelFile(file, ["price", "brand"]), "'brand' is categorical"),
        (ModelFile(tmp_path / "model.pkl", ["price"]), "is a pickle"),
        (ModelFile(toy.SOURCE, ["price"]), "not an ONNX model"),
    ):
        with pytest.raises(RankstreamError, match=message):
            packed(wrong)


def test_parquet_has_every_kind_of_feature_and_its_missing_value(toy_data):
    rows = dataset(toy.SOURCE, toy_data).to_arrow().to_pylist()
    first, example = rows[0], toy.example(0)
    assert (first["<request>"], first["<action>"], first["region"]) == (
        "0",
        example["actions"][0]["id"],
        example["shared"]["region"],
    )
    assert {(row["brand"], row["price"]) for row in rows if int(row["<action>"][1:]) >= toy.ITEMS} == {("\\N", None)}
