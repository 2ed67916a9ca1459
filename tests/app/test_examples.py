"""The Iris and article examples, by the commands of their pages."""

import json
import runpy

import numpy as np
import pandas
import pytest
from sklearn.model_selection import train_test_split

import rankstream
from tests.support import pipeline
from tests.support.cluster import json_lines, run
from tests.support.docs import blocks, shell
from tests.support.http_client import HttpServer
from tests.support.servers import ROOT, wait_until

pytestmark = pytest.mark.slow


def test_iris(tmp_path):
    first, _, second, asking = blocks("examples/iris/README.md", "sh")
    shell(first, tmp_path)
    algorithm, flowers = (
        ROOT / "examples/iris/algorithm.py",
        json_lines((tmp_path / "data/iris/held-out.jsonl").read_text()),
    )
    with HttpServer(tmp_path, algorithm, "--parameters", tmp_path / "iris.zip") as server:

        def accuracy(model):
            answers = [server.post(f"/predict/{model}", flower).json() for flower in flowers]
            assert all(sum(answer["probabilities"].values()) == pytest.approx(1, abs=1e-5) for answer in answers)
            return np.mean(
                [answer["class"] == flower["species"] for answer, flower in zip(answers, flowers, strict=True)]
            )

        assert (len(flowers), accuracy("forest") >= 0.9) == (45, True)
        assert server.post("/predict/boosted", flowers[0]).status_code == 404
        shell(second, tmp_path)
        wait_until(lambda: len(server.get("/models").json()) == 2)
        assert min(accuracy("boosted"), accuracy("forest")) >= 0.9
        assert server.post("/predict/boosted", {"petalLength": 6.7}).status_code == 409
        assert server.post("/predict/boosted", {"petal_width": 2}).json()["missing"] == ["length_sum", "petal_length"]
        assert '"class":"setosa"' in shell(asking.replace("8080", str(server.port)), tmp_path)
        assert [one["features"] for one in server.get("/models").json()][1] == [
            "length_sum",
            "petal_length",
            "petal_width",
        ]
    wrong = ["--model", "x=data/iris/forest.onnx", "--features", "petal_colour,petal_width,sepal_width"]
    refusal = run("pack", algorithm, "iris.zip", "-o", "x.zip", *wrong, cwd=tmp_path, ok=False).stderr
    assert "'petal_colour', which is no feature; did you mean 'petal_" in refusal


def test_articles(public_data, cluster, tmp_path):
    torch = pytest.importorskip("torch", reason="needs PyTorch: scripts/setup --group torch")
    (tmp_path / "wikinews").symlink_to(public_data / "wikinews")
    building, _, sending = blocks("examples/articles/README.md", "sh")
    assert "clicked: 295 articles, 6 dropped" in shell(building, tmp_path)
    data, source = tmp_path / "data/articles", ROOT / "examples/articles/algorithm.py"
    articles = pandas.read_parquet(data / "tables/articles.parquet").set_index("id")
    outcomes = [one for example in json_lines((data / "examples.jsonl").read_text()) for one in example["outcomes"]]
    had = {
        event: articles.index.isin([one["action"] for one in outcomes if one["event"] == event])
        for event in ("click", "favour")
    }
    parts = articles[list(runpy.run_path(str(source))["PARTS"])]

    for name, event, rows in (("clicked", "click", slice(None)), ("favoured", "favour", had["click"] | had["favour"])):
        ids, labels = articles.index[rows].tolist(), had[event][rows]
        expected = train_test_split(ids, test_size=0.2, random_state=40, stratify=labels)
        ours = rankstream.dataset(source, data, name).split(0.2, "stratified", 40)
        assert [part.actions.tolist() for part in ours] == expected
        complete = [one for one in expected[1] if parts.loc[one].notna().all()]
        tensors = ours[1].complete("vector").to_torch()
        assert len(tensors) == len(complete)
        vector, label = tensors[0]
        whole = np.nan_to_num(np.concatenate(parts.loc[complete[0]].tolist()).astype(np.float32))
        np.testing.assert_allclose(vector, whole / (np.linalg.norm(whole) + 1e-9), rtol=1e-5)
        assert (vector.dtype, label.dtype, label.tolist()) == (
            torch.float32,
            torch.float32,
            [labels[ids.index(complete[0])]],
        )

    cluster.worker(source).ready()
    response = json.loads(shell(sending, tmp_path, **cluster.env).splitlines()[-1])
    ranker = rankstream.Ranker(source, tmp_path / "articles.zip")
    request = {"id": 1, "actions": [{"id": entry["id"]} for entry in response["ranking"]]}
    blend = 0.6 * pipeline.predictions(ranker, "clicked", request) + 0.4 * pipeline.predictions(
        ranker, "favoured", request
    )
    assert [entry["score"] for entry in response["ranking"]] == pytest.approx(sorted(blend, reverse=True))
    titles = np.array(articles.title_embedding.dropna().tolist())
    football = articles.content[articles.title_embedding.notna()].fillna("").str.contains("football").to_numpy(bool)
    assert (titles[football] @ titles[football].T).mean() > (titles[football] @ titles[~football].T).mean() + 0.1
