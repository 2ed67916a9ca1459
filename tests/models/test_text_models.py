"""Text models at request time: a real sentence model, and a small cross-encoder whose logit is known."""

import shutil

import numpy as np
import onnx.parser
import pytest

from rankstream import Action, Algorithm, CatBoost, Client, FeatureGraph, Model, Ranker, Struct, train
from rankstream.models.text.built_ins import SENTENCE_MODEL, cross_encoder
from rankstream.models.text.transformer import Transformer
from rankstream.offline.backtest.fingerprint import code_with_surroundings
from rankstream.offline.materialize.text_model_files import read_text_model
from tests.support import toy

pytestmark = pytest.mark.slow

# From sentence-transformers 6.3, by scripts/check-text-models: the first two numbers of each vector.
EXPECTED = {
    "a film about sharks": [-0.12686, 0.04092],
    "  Amélie's CAFÉ\t(2001) ": [-0.02731, 0.01654],
    "東京物語 🎬": [0.08322, 0.05602],
    "[SEP] and [CLS]": [0.02836, 0.03501],
    "sleep " * 900: [-0.01764, -0.02687],
}
ALGORITHM = """
from rankstream import Action, Algorithm, CatBoost, FeatureGraph, Struct
from rankstream.features import cosine_similarity
from rankstream.text_models import sentence_embedding

class Search(Struct, frozen=True):
    query: str | None = None

graph = FeatureGraph(shared=Search, action=Action)
vectors = (sentence_embedding(text) for text in (graph.shared.query, graph.action.id))
graph.numerical("meaning", cosine_similarity(*vectors))
algorithm = Algorithm("search", version="1", features=graph, model=CatBoost(iterations=5), score="meaning")
"""
SECOND_TEXT_S_TOKENS = """<ir_version: 8, opset_import: ["": 17]>
    judge (int64[n, t] input_ids, int64[n, t] token_type_ids) => (float[n] logits) {
        axis = Constant<value_ints = [1]>()
        counts = ReduceSum<keepdims = 0>(token_type_ids, axis)
        logits = Cast<to = 1>(counts)
    }"""


def searches(folder):
    asked = {"actions": [{"id": "the sea", "size": 1}, {"id": "a car or a bus", "size": 2}, {"id": "fish", "size": 3}]}
    clicks = (
        {
            "shared": {"query": f"query {n % 5}"},
            "outcomes": [{"action": asked["actions"][n % 3]["id"], "event": "click"}],
        }
        for n in range(40)
    )
    return toy.write_data(folder, ({"id": number} | asked | click for number, click in enumerate(clicks))), asked


def test_vectors_are_those_of_sentence_transformers():
    vectors = Transformer(read_text_model(SENTENCE_MODEL)[0]).embed(list(EXPECTED))
    np.testing.assert_allclose(np.array(vectors)[:, :2], list(EXPECTED.values()), atol=2e-5)


def test_a_worker_has_the_model_from_its_package_and_downloads_nothing(cluster, tmp_path):
    (source := tmp_path / "search.py").write_text(ALGORITHM)
    data, asked = searches(tmp_path / "data")
    train(source, data, tmp_path / "p.zip", processes=1)
    cluster.publish(tmp_path / "p.zip")
    cluster.env |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    cluster.worker(source).ready()
    with Client(cluster.env["RANKSTREAM_BROKERS"], prefix=cluster.env["RANKSTREAM_PREFIX"]) as client:
        responses = [client.rank({"id": query, "shared": {"query": query}} | asked) for query in ("vehicle", "salmon")]
    assert [response.ranking[0].id for response in responses] == ["a car or a bus", "fish"]


class Search(Struct, frozen=True):
    query: str | None = None


class Sized(Action, frozen=True):
    size: float = 0


def test_a_cross_encoder_judges_only_the_shortlist_and_refuses_a_long_list(tmp_path):
    (folder := tmp_path / "judge").mkdir()
    shutil.copy(read_text_model(SENTENCE_MODEL)[1].parents[1] / "tokenizer.json", folder)
    onnx.save(onnx.parser.parse_model(SECOND_TEXT_S_TOKENS), folder / "model.onnx")
    graph = FeatureGraph(shared=Search, action=Sized)
    graph.numerical("size", graph.action.size)
    graph.numerical("judged", cross_encoder(graph.shared.query, graph.action.id, model=str(folder)))
    models = {
        "first": Model(lambda size: size, features=["size"]),
        "main": Model(CatBoost(iterations=3), features=["judged"]),
    }
    algorithm, (data, asked) = Algorithm("a", version="1", features=graph, models=models), searches(tmp_path / "data")
    many = {
        "id": 1,
        "shared": {"query": "q"},
        "actions": [{"id": "x", "size": 0} | {"id": f"x{n}"} for n in range(300)],
    }
    many["actions"] += asked["actions"]
    staged = train(algorithm, data, tmp_path / "a.zip", hyperparameters={"first_stage": {"score": "first", "top": 2}})
    whole = train(algorithm, data, tmp_path / "b.zip")
    shutil.rmtree(folder)
    audit = Ranker(algorithm, staged).audit(many)
    assert dict(zip(audit.actions, audit.features["judged"], strict=True)) == {"a car or a bus": 6, "fish": 2}
    assert "would judge 303 actions, and its limit is 200" in Ranker(algorithm, whole).rank(many).error.message


def test_a_backtest_s_cache_notices_a_model_that_was_replaced_in_its_folder(tmp_path):
    (folder := tmp_path / "tuned").mkdir()
    (source := tmp_path / "search.py").write_text(ALGORITHM.replace("(text)", f"(text, model={str(folder)!r})"))
    keys = set()
    for content in ("before", "after"):
        (folder / "model.onnx").write_text(content)
        keys.add(code_with_surroundings(source).surroundings)
    assert len(keys) == 2
