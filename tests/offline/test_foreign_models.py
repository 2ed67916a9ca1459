"""`pack` never guesses a model's columns, output or positive class, and `embed` follows a model's settings."""

import json

import catboost
import numpy as np
import onnx
import pandas
import pytest
import skl2onnx
from onnx import TensorProto, helper
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from rankstream import PackageError, Ranker, RankstreamError
from rankstream.models.backends.backend import ModelFile
from rankstream.offline.training import embeddings
from tests.offline.test_packing import packed
from tests.support import toy

ROWS = pandas.DataFrame({"price": [10.0, 47.0, 84.0] * 20, "relevance": [0.9, 0.1, 0.5] * 20})
REQUEST = {"id": 1, "actions": [{"id": f"i{n}", "relevance": ROWS.relevance[n]} for n in range(3)]}


@pytest.fixture
def known(tmp_path):
    """A log with no missing value, on which a linear model would give NaN."""
    return toy.write_data(tmp_path / "data", [REQUEST])


def test_a_classifier_of_words_ranks_by_the_class_that_is_named(toy_package, tmp_path):
    model = catboost.CatBoostClassifier(20, verbose=0, allow_writing_files=False).fit(
        ROWS, ["click", "skip", "skip"] * 20
    )
    model.save_model(tmp_path / "m.cbm")
    models = {"main": ModelFile(tmp_path / "m.cbm")}
    with pytest.raises(PackageError, match=r'"main:click"}` or `hyperparameters={"score": "main:skip"}`'):
        packed(toy_package, tmp_path, models=models)
    ranker = Ranker(toy.SOURCE, packed(toy_package, tmp_path, models=models, hyperparameters={"score": "main:click"}))
    with pytest.raises(PackageError, match="has the classes click and skip"):
        packed(tmp_path / "new.zip", tmp_path, hyperparameters={"score": "main"})
    assert ranker.audit(REQUEST).scores == pytest.approx(model.predict_proba(ROWS[:3])[:, 0])


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize("kind", [LogisticRegression, RandomForestClassifier, MLPClassifier])
@pytest.mark.parametrize("labels", [["buy", "look", "skip"], [2, 5, 9]])
def test_onnx_needs_its_columns_and_keeps_its_class_names(toy_package, known, tmp_path, kind, labels):
    matrix = ROWS.to_numpy(np.float32)
    model = kind(random_state=0).fit(matrix, labels * 20)
    onnx.save(exported := skl2onnx.to_onnx(model, matrix[:1], options={"zipmap": False}), tmp_path / "m.onnx")
    options = {
        "models": {"main": ModelFile(tmp_path / "m.onnx")},
        "hyperparameters": {"score": f"main:{labels[1]}"},
        "data": known,
    }
    with pytest.raises(PackageError, match=r"does not name its columns; .*features="):
        packed(toy_package, tmp_path, **options)
    helper.set_model_props(exported, {"feature_names": "price,relevance"})
    onnx.save(exported, tmp_path / "m.onnx")
    package = packed(toy_package, tmp_path, **options)
    assert package.manifest.models["main"].classes == tuple(map(str, labels))
    assert Ranker(toy.SOURCE, package).audit(REQUEST).scores == pytest.approx(
        model.predict_proba(matrix[:3])[:, 1], abs=1e-4
    )


def save_graph(path, nodes, inputs, outputs, tables=()):
    graph = helper.make_graph(nodes, "g", inputs, outputs, tables)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def test_of_several_outputs_one_must_be_named(toy_package, known, tmp_path):
    price, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"]) for name in ("price", "low", "high")
    )
    nodes = [helper.make_node("Neg", ["price"], ["low"]), helper.make_node("Identity", ["price"], ["high"])]
    save_graph(path := tmp_path / "m.onnx", nodes, [price], outputs)
    with pytest.raises(PackageError, match="low, high; say which counts"):
        packed(toy_package, tmp_path, models={"main": ModelFile(path)})
    package = packed(toy_package, tmp_path, models={"main": ModelFile(path, output="low")}, data=known)
    assert Ranker(toy.SOURCE, package).audit(REQUEST).scores == [-10, -47, -84]


WORDS, PLACES = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)


def sentence_model(folder, pooling, longest=None, last="Normalize", **general):
    """A token's vector is its word's plus its position's."""
    ids = [helper.make_tensor_value_info(name, TensorProto.INT64, ["n", "t"]) for name in ("input_ids", "position_ids")]
    nodes = [helper.make_node("Gather", [f"{one.name}_table", one.name], [f"{one.name}_rows"]) for one in ids]
    nodes.append(helper.make_node("Add", [node.output[0] for node in nodes], ["states"]))
    tables = [
        onnx.numpy_helper.from_array(own, f"{one.name}_table") for one, own in zip(ids, (WORDS, PLACES), strict=True)
    ]
    states = helper.make_tensor_value_info("states", TensorProto.FLOAT, ["n", "t", 4])
    save_graph(folder / "model.onnx", nodes, ids, [states], tables)
    vocabulary = {"type": "WordLevel", "vocab": {word: at for at, word in enumerate("?abcdefg")}, "unk_token": "?"}
    modules = {"": "Transformer", "pool": "Pooling", "last": last}
    (folder / "pool").mkdir()
    for name, content in {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Whitespace"},
            "model": vocabulary,
        },
        "tokenizer_config.json": {"model_max_length": 512, "max_seq_length": None},
        "sentence_bert_config.json": {"max_seq_length": longest},
        "pool/config.json": pooling,
        "config_sentence_transformers.json": general,
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules.items()
        ],
    }.items():
        (folder / name).write_text(json.dumps(content))
    return embeddings.sentence_model(str(folder))


@pytest.mark.parametrize(
    ("pooling", "longest", "pool"),
    [
        ({"pooling_mode": "cls"}, None, lambda states: states[0]),
        ({"pooling_mode_cls_token": False, "pooling_mode_max_tokens": True}, None, lambda states: states.max(axis=0)),
        ({"pooling_mode": "lasttoken"}, None, lambda states: states[-1]),
        ({"pooling_mode_mean_tokens": True}, 2, lambda states: states[:2].mean(axis=0)),
    ],
)
def test_embed_follows_the_model_s_settings(tmp_path, pooling, longest, pool):
    vectors = sentence_model(tmp_path, pooling, longest).embed(["a b c d", "e f g"])
    expected = [pool(WORDS[ids] + PLACES[: len(ids)]) for ids in ([1, 2, 3, 4], [5, 6, 7])]
    np.testing.assert_allclose(vectors, [vector / np.linalg.norm(vector) for vector in expected], atol=1e-6)


def test_embed_refuses_a_dense_module_that_it_would_leave_out(tmp_path):
    with pytest.raises(RankstreamError, match="has a Dense module"):
        sentence_model(tmp_path, {"pooling_mode": "mean"}, last="Dense")


def test_embed_cuts_a_vector_where_the_model_says(tmp_path):
    (vector,) = sentence_model(tmp_path, {"pooling_mode": "cls"}, truncate_dim=2).embed(["a"])
    expected = (WORDS[1] + PLACES[0])[:2]
    np.testing.assert_allclose(vector, expected / np.linalg.norm(expected), atol=1e-6)


@pytest.mark.parametrize(
    ("pooling", "settings", "cause"),
    [
        ({"pooling_mode": "mean"}, {"prompts": {"query": "query: ", "document": ""}}, r"a prompt .*\(query\)"),
        ({"pooling_mode": "mean"}, {"similarity_fn_name": "dot", "last": "Transformer"}, "compares its vectors by dot"),
        ({}, {}, "does not say how its tokens are pooled"),
    ],
)
def test_embed_refuses_a_model_whose_vectors_it_would_get_wrong(tmp_path, pooling, settings, cause):
    with pytest.raises(RankstreamError, match=cause):
        sentence_model(tmp_path, pooling, **settings).embed(["a"])
