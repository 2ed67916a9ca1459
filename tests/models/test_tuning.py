"""No shortcut changes a score: each is compared with CatBoost on the package's own model file."""

import json
import random

import catboost
import msgpack
import pandas
import pytest

from rankstream import Algorithm, CatBoost, Ranker, train
from rankstream.demo.shop import algorithm as shop
from rankstream.demo.simulator import Shop
from tests.support import pipeline, toy


def catboost_scores(ranker, audit):
    model = catboost.CatBoost().load_model(blob=ranker.parameters.read("models/main.cbm"))
    columns = audit.features | {name: [value] * len(audit.actions) for name, value in audit.shared.items()}
    frame = pandas.DataFrame({name: pandas.Series(columns[name], dtype=object) for name in model.feature_names_})
    categories = frame.columns[model.get_cat_feature_indices()]
    frame[categories] = frame[categories].fillna("\\N")
    return model.predict(frame, "RawFormulaVal").tolist()


@pytest.mark.parametrize(
    "settings", [{}, {"one_hot_max_size": 20}, {"max_ctr_complexity": 4}, {"grow_policy": "Lossguide"}]
)
def test_scores_for_seen_unseen_and_missing_categories(tmp_path, settings):
    simulator = Shop(2_000)
    simulator.write(tmp_path, examples=150)
    model = CatBoost("RMSE", iterations=60, learning_rate=0.3, **settings)
    algorithm = Algorithm("shop", version="1", features=shop.graph, model=model, hyperparameters={"validation": 0})
    package = train(algorithm, tmp_path, tmp_path / "p.zip")
    ranker = Ranker(algorithm, package)
    for actions, region in [(100, "north"), (97, "unseen"), (1, None), (600, "")]:
        request = simulator.request(actions)
        request["shared"]["region"] = region
        request["actions"].append({"id": "unknown"})
        audit = ranker.audit(request)
        assert audit.scores == catboost_scores(ranker, audit)


def test_a_packed_audit_reads_as_the_json_one(toy_package):
    ranker, generator = Ranker(toy.SOURCE, toy_package), random.Random(0)
    requests = [toy.request(number, actions=generator.choice([0, 1, 20, 65])) for number in range(40)]
    forms = (msgpack.packb, lambda request: json.dumps(request).encode())
    packed, plain = (pipeline.answers(ranker.bound, *map(form, requests), arrival_ms=1) for form in forms)
    for one, other in zip(packed, plain, strict=True):
        assert msgpack.unpackb(one.audits[0]) | {"attempt": ""} == json.loads(other.audits[0]) | {"attempt": ""}


def test_a_batch_of_many_actions_is_ranked_in_parts_with_the_same_results(toy_package):
    ranker, requests = Ranker(toy.SOURCE, toy_package), [toy.request(number, actions=4_000) for number in range(5)]
    answers = pipeline.answers(ranker.bound, *requests, audit_rate=0)
    for request, answer in zip(requests, answers, strict=True):
        expected = [{"id": entry.id, "score": entry.score} for entry in ranker.rank(request).ranking]
        assert msgpack.unpackb(answer.response)["ranking"] == expected
