import json
import time

import catboost
import msgpack
import numpy as np
import pytest

from rankstream import FeatureError, InvalidMessage, Ranker, RankstreamError, train
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.messages.responses import Problem
from rankstream.ranking.pipeline.binding import crash_safe, without_package
from tests.support import pipeline, toy


@pytest.fixture(scope="module")
def ranker(toy_package):
    return Ranker(toy.SOURCE, toy_package)


def answers(ranker, *requests, others=(), **options):
    return pipeline.answers([ranker.bound, *map(without_package, others)], *requests, **options)


def test_scores_are_catboost_s_own_on_the_audited_features(ranker):
    request = toy.request(1, actions=65)
    audit, response = ranker.audit(request), ranker.rank(request)
    model = catboost.CatBoost().load_model(blob=ranker.parameters.read("models/main.cbm"))
    columns = audit.features | {name: [value] * 65 for name, value in audit.shared.items()}
    columns["brand"] = [brand or "\\N" for brand in columns["brand"]]
    scores = model.predict(list(zip(*map(columns.get, model.feature_names_), strict=True))).tolist()
    assert audit.scores == scores
    expected = sorted(zip(audit.actions, scores, strict=True), key=lambda pair: -pair[1])
    assert [(entry.id, entry.score) for entry in response.ranking] == expected
    assert (response.status, response.parameters) == ("ok", ranker.parameters.id)


def test_ties_keep_input_order_and_ids_keep_their_type(ranker):
    ids = [*range(40, 0, -1), "77", 2**63 - 1]
    response = ranker.rank({"id": 2**63 - 1, "actions": [{"id": one} for one in ids]})
    assert (response.status, response.id) == ("ok", 2**63 - 1)
    assert [entry.id for entry in response.ranking] == ids


def test_no_actions_and_top_k(ranker):
    requests = [{"id": 1, "actions": []}, toy.request(2), toy.request(2) | {"top_k": 3}, toy.request(2) | {"top_k": 0}]
    empty, whole, top, none = ranker.rank_many(requests)
    assert (empty.status, empty.ranking, ranker.rank(requests[0]).ranking, none.ranking) == ("ok", [], [], [])
    assert top.ranking == whole.ranking[:3]


def test_a_failing_feature_degrades_only_its_own_request(ranker):
    requests = [toy.request("A"), toy.request("B", trouble="divide"), toy.request("C")]
    a, b, c = ranker.rank_many(requests)
    assert (a.ranking, c.ranking) == (ranker.rank(requests[0]).ranking, ranker.rank(requests[2]).ranking)
    assert (b.status, b.error.code) == ("degraded", "feature_failed")
    assert "feature 'fragile' failed on request 'B'" in b.error.message
    assert [(entry.id, entry.score) for entry in b.ranking] == [(one["id"], None) for one in requests[1]["actions"]]
    with pytest.raises(FeatureError):
        ranker.audit(requests[1])


def test_an_invalid_request_raises_in_process(ranker):
    with pytest.raises(InvalidMessage, match="actions"):
        ranker.rank({"id": 1})


def test_bad_messages_do_not_harm_their_batch(ranker):
    as_json = json.dumps(toy.request("json")).encode()
    results = answers(ranker, None, b"\xc1", {"id": "bad", "actions": 1}, toy.request("good"), as_json)
    assert [answer.status for answer in results] == ["error", "error", "error", "ok", "ok"]
    assert [answer.response for answer in results[:2]] == [None, None]
    assert "$.actions" in msgpack.unpackb(results[2].response)["error"]["message"]
    assert json.loads(results[4].response)["attempt"] == json.loads(results[4].audits[0])["attempt"]


def test_requests_are_routed_by_algorithm(ranker, tmp_path):
    other = load_algorithm(toy.variant(tmp_path, ('"toy"', '"other"')))
    named = [toy.request(1) | {"algorithm": name} for name in ("toy", "other", "third", None)]
    codes = [answer.problem and answer.problem.code for answer in answers(ranker, *named, others=[other])]
    assert codes == [None, "no_parameters", "unknown_algorithm", "unknown_algorithm"]
    assert [answer.status for answer in answers(ranker, *named)] == ["ok", "error", "error", "ok"]


def test_the_timeout_counts_from_arrival_and_the_timestamp_defaults_to_it(ranker):
    arrival_ms = round(time.time() * 1000) - 60_000
    requests = toy.request(1) | {"timeout_ms": 1000}, toy.request(2) | {"timeout_ms": 9e6, "timestamp": toy.START_MS}
    late, in_time = answers(ranker, *requests, arrival_ms=arrival_ms)
    assert (late.status, late.problem.code, in_time.status) == ("degraded", "timeout", "ok")
    assert [msgpack.unpackb(one.audits[0])["timestamp"] for one in (late, in_time)] == [arrival_ms, toy.START_MS]


def test_audits_are_sampled_by_a_stable_hash_of_the_id(ranker):
    def audited(rate):
        requests = [toy.request(number, actions=1) for number in range(1000)]
        return {n for n, answer in enumerate(answers(ranker, *requests, audit_rate=rate)) if answer.audits}

    assert audited(0) == set()
    assert 160 < len(audited(0.2)) < 240
    assert audited(0.2) == audited(0.2) < audited(0.5) < audited(1)


@pytest.mark.parametrize(("fallback", "order"), [(None, "abcde"), ("relevance", "dbeac"), ("-relevance", "bedac")])
def test_the_fallback_order(tmp_path, fallback, order):
    algorithm = load_algorithm(toy.variant(tmp_path, ("features=graph,", f"features=graph, fallback={fallback!r},")))
    actions = [
        {"id": key, "relevance": value} for key, value in zip("abcde", (None, 1, float("nan"), 2, 1), strict=True)
    ]
    request, crash = {"id": 1, "actions": actions, "top_k": 4}, Problem("crashed", "")
    unpublished = pipeline.answers(without_package(algorithm), request)
    for answer in (*unpublished, *pipeline.answers(crash_safe(algorithm, None, None), request, failure=crash)):
        assert msgpack.unpackb(answer.response)["ranking"] == [{"id": key, "score": None} for key in order[:4]]
        assert msgpack.unpackb(answer.audits[0])["actions"] == list("abcde")


def test_a_fallback_must_be_a_numerical_field(tmp_path):
    with pytest.raises(RankstreamError, match="did you mean 'relevance'"):
        load_algorithm(toy.variant(tmp_path, ("features=graph,", 'features=graph, fallback="relevence",')))


def test_numpy_and_non_finite_values_are_valid_in_both_formats(toy_data, tmp_path):
    odd = """
import numpy as np
for name, value in dict(f=np.float32(0.5), i=np.int64(3), nan=np.nan, inf=-np.inf, huge=1e300).items():
    graph.numerical(graph.action.relevance, name=name)(lambda relevance, value=value: value)
algorithm = """
    source = toy.variant(tmp_path, ("\nalgorithm = ", odd))
    ranker, request = Ranker(source, train(source, toy_data, tmp_path / "p.zip")), toy.request(1, actions=1)
    packed, text = answers(ranker, request, json.dumps(request).encode())
    for audit in (msgpack.unpackb(packed.audits[0]), json.loads(text.audits[0], parse_constant=pytest.fail)):
        assert [audit["features"][name][0] for name in ("f", "i", "nan", "inf")] == [0.5, 3, None, None]


def test_a_feature_that_appends_to_its_input_fails_and_changes_no_later_request(toy_data, tmp_path):
    vandal = """
@graph.numerical(graph.shared.trouble, graph.shared.clicked, item)
def vandal(trouble, clicked, row):
    if trouble == "list":
        clicked.append("i1")
    if trouble == "row" and row:
        row["price"] = 0
    return len(clicked) + (row["price"] if row else 0)
algorithm = """
    source = toy.variant(tmp_path, ("\nalgorithm = ", vandal))
    ranker = Ranker(source, train(source, toy_data, tmp_path / "p.zip"))
    first = ranker.audit(toy.request(1)).features
    responses = ranker.rank_many([toy.request(1, trouble=trouble) for trouble in ("list", "row") * 499])
    assert {(one.status, "'vandal'" in one.error.message) for one in responses} == {("degraded", True)}
    assert ranker.audit(toy.request(1)).features == first


def test_a_request_may_hold_numpy_values(ranker):
    plain = {"id": 1, "shared": {"clicked": ["i1"]}, "actions": [{"id": 2, "relevance": 0.5}]}
    arrays = {
        "id": np.int64(1),
        "shared": {"clicked": np.array(["i1"])},
        "actions": [{"id": np.int64(2), "relevance": np.float32(0.5)}],
    }
    assert ranker.rank(arrays).ranking == ranker.rank(plain).ranking
