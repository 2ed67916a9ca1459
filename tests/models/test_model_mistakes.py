"""Ways in which models from elsewhere, or several together, could give wrong scores with no error."""

import json
from collections import Counter

import catboost
import numpy as np
import pytest
import skl2onnx
from sklearn.linear_model import LinearRegression

from rankstream import (
    Action,
    Algorithm,
    Count,
    FeatureGraph,
    Model,
    PackageError,
    Ranker,
    RankstreamError,
    dataset,
    pack,
    train,
)
from rankstream.models.backends.backend import ModelFile
from rankstream.models.packages.package import Package
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.prediction import predict
from tests.ranking.test_many_models import QUICK, counted, ranker_of
from tests.support import pipeline, toy

SMALL = {"iterations": 20, "verbose": False, "allow_writing_files": False}


def repacked(algorithm, package, folder, without=(), **models):
    return pack(algorithm, package, folder / "new.zip", models=models, remove=without)


def counting(name, event="click", window="1h", uses=()):
    graph = FeatureGraph(action=Action)
    graph.numerical("ever", graph.log_table("ever", key=graph.action.id, n=Count(event))[graph.action.id]["n"])
    graph.numerical("lately", graph.counter("lately", window=window, n=Count("click"))[graph.action.id]["n"])
    return Algorithm(name, version="1", features=graph, uses=uses)


def banded(name, limits, uses=()):
    """Each call makes its own type of action and its own function."""

    class Priced(Action):
        price: float = 0.0

    graph = FeatureGraph(action=Priced)

    @graph.value(graph.action.price)
    def band(price) -> str:
        return str(sum(price > limit for limit in limits))

    graph.numerical("ever", graph.log_table("ever", key=band, n=Count("click"))[band]["n"])
    graph.numerical("lately", graph.counter("lately", key={"band": band}, window="1h", n=Count("click"))[band]["n"])
    return Algorithm(name, version="1", features=graph, uses=uses)


def test_tables_of_one_helper_are_merged_though_each_call_makes_its_own_functions():
    assert list(banded("top", [5, 50], uses=[banded("base", [5, 50])]).graph.tables) == ["ever", "lately"]
    with pytest.raises(RankstreamError, match=r"'ever' is declared differently by two calls of test_model_mistakes"):
        banded("top", [5, 50], uses=[banded("base", [5, 60])])


def test_tables_that_one_line_declares_are_merged_only_if_they_count_the_same():
    assert list(counting("top", uses=[counting("base")]).graph.tables) == ["ever", "lately"]
    for table, other in [("ever", {"event": "order"}), ("lately", {"window": "7d"})]:
        with pytest.raises(RankstreamError, match=f"'{table}' is declared differently"):
            counting("top", uses=[counting("base", **other)])


@pytest.mark.parametrize("loss", ["MultiClass", "MultiClassOneVsAll"])
def test_a_model_of_an_export_is_served_with_its_own_probabilities(toy_data, toy_package, tmp_path, loss):
    frame, algorithm = dataset(toy.SOURCE, toy_data).to_arrow().to_pandas(), load_algorithm(toy.SOURCE)
    columns, unknown = frame[["relevance", "brand"]], frame["price"].isna()
    model = catboost.CatBoostClassifier(loss_function=loss, cat_features=["brand"], **SMALL)
    model.fit(columns, np.where(unknown, 2, frame["<label>"])).save_model(tmp_path / "m.cbm")
    ranker = Ranker(algorithm, repacked(algorithm, Package(toy_package), tmp_path, m=ModelFile(tmp_path / "m.cbm")))
    served = pipeline.predictions(ranker, "m", *map(toy.request, range(200)))
    assert unknown.any()
    assert served == pytest.approx(model.predict_proba(columns))


def test_logits_and_classes_for_one_number_are_refused(toy_package, tmp_path):
    rows = np.array([[0], [1]], np.float32)
    for outputs, given, message in [([[2, -3], [4, 1]], None, "softmax"), ([0, 1], ["no", "yes"], "gives one number")]:
        (tmp_path / "m.onnx").write_bytes(
            skl2onnx.to_onnx(LinearRegression().fit(rows, outputs), rows).SerializeToString()
        )
        file = ModelFile(tmp_path / "m.onnx", ["fragile"], given)
        with pytest.raises(RankstreamError, match=message):
            repacked(load_algorithm(toy.SOURCE), Package(toy_package), tmp_path, m=file)


def test_the_held_out_figure_is_that_of_the_model_that_ranks(toy_data, tmp_path):
    graph, weak = counted(Counter()), Model(QUICK, features=["price"])
    alone = train(Algorithm("a", version="1", features=graph, model=QUICK), toy_data, tmp_path / "alone.zip")
    algorithm = Algorithm("a", version="1", features=graph, models={"main": Model(QUICK), "weak": weak})
    both = train(algorithm, toy_data, tmp_path / "both.zip")
    assert both.manifest.metrics["validation"] == alone.manifest.metrics["validation"]
    metrics = repacked(algorithm, both, tmp_path, without=["main"]).manifest.metrics
    assert ("validation" in metrics, list(metrics["importance"])) == (False, ["weak"])


def test_replacing_a_model_that_another_has_learnt_from_is_refused(toy_data, tmp_path):
    graph = counted(Counter())
    graph.numerical("stacked", graph.score("base"))
    algorithm = Algorithm("a", version="1", features=graph, models={"base": Model(QUICK)}, model=QUICK)
    package = train(algorithm, toy_data, tmp_path / "p.zip")
    (tmp_path / "base.cbm").write_bytes(package.read("models/base.cbm"))
    with pytest.raises(PackageError, match=r"'main' has learnt from the scores of the old 'base'.*force=True"):
        repacked(algorithm, package, tmp_path, base=ModelFile(tmp_path / "base.cbm"))


def test_a_blend_of_other_algorithms_needs_no_feature_of_its_own(toy_data, tmp_path):
    parts = [Algorithm(name, version="1", features=counted(Counter()), model=QUICK) for name in "ab"]
    empty = FeatureGraph(shared=parts[0].graph.shared_type, action=parts[0].graph.action_type)
    blend = Algorithm("both", version="1", features=empty, uses=parts, models={}, score={"a": 0.5, "b": 0.5})
    expected = ranker_of(parts[0], toy_data, tmp_path).audit(toy.request(1)).scores
    assert ranker_of(blend, toy_data, tmp_path).audit(toy.request(1)).scores == pytest.approx(expected)


def test_a_function_that_fails_is_named_with_its_features(toy_data, tmp_path):
    algorithm = Algorithm("a", version="1", features=counted(Counter()), models={"f": Model(lambda price: price)})
    with pytest.raises(RankstreamError, match=r"model 'f' failed on 'price, cheap, costly': TypeError"):
        ranker_of(algorithm, toy_data, tmp_path)


def test_a_record_needs_no_id_where_ids_are_numbers(tmp_path):
    class Numbered(Action, frozen=True):
        id: int
        size: float = 0

    graph = FeatureGraph(action=Numbered)
    graph.numerical("size", graph.action.size)
    algorithm = Algorithm("a", version="1", features=graph, models={"f": Model(lambda size: 2 * size)})
    ranker = ranker_of(algorithm, toy.write_data(tmp_path, [{"id": 1, "actions": [{"id": 1}]}]), tmp_path)
    assert json.loads(predict(ranker.bound, "f", (b'{"size": 4}', 0)).response)["score"] == 8


def test_a_mistyped_split_is_refused(toy_data):
    with pytest.raises(RankstreamError, match="not 'tiem'"):
        dataset(toy.SOURCE, toy_data).split(0.2, "tiem")


def test_train_refuses_a_function_that_raises_on_an_unknown_action(tmp_path):
    source = toy.variant(tmp_path, ("None if price is None else price / 2", "price / 2"))
    examples = [
        {"id": n, "actions": [{"id": "i1"}, {"id": "i2"}], "outcomes": [{"action": f"i{1 + n % 2}", "event": "click"}]}
        for n in range(40)
    ]
    with pytest.raises(RankstreamError, match=r"an action that no table has, .*half_price\(None\) raised TypeError"):
        train(source, toy.write_data(tmp_path / "data", examples), tmp_path / "p.zip", allow_leaks=True)


def test_a_formula_that_gives_nan_shows_the_action_and_its_inputs(tmp_path):
    formula = 'models={"main": Model(lambda price: price * 2, features=["price"])}) #'
    source = toy.variant(tmp_path, ("model=CatBoost", formula), ("FeatureGraph, Struct", "FeatureGraph, Model, Struct"))
    known = [{"id": 1, "actions": [{"id": "i1"}, {"id": "i2"}], "outcomes": [{"action": "i1", "event": "click"}]}]
    ranker = Ranker(source, train(source, toy.write_data(tmp_path / "data", known), tmp_path / "p.zip"))
    with pytest.raises(RankstreamError, match="got nan for action 'new', whose inputs are price=None"):
        ranker.audit({"id": 1, "actions": [*({"id": f"i{n}"} for n in range(9)), {"id": "new"}]})
