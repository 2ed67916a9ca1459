"""Writes the Iris data directory, and trains two models on features that the algorithm computes: train.py DIR"""

import json
import sys
from pathlib import Path

import catboost
import skl2onnx
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier

import rankstream

FOREST = ["petal_length", "petal_width", "sepal_width"]
BOOSTED = ["length_sum", "petal_length", "petal_width"]

folder, iris = Path(sys.argv[1]), load_iris()
folder.mkdir(parents=True, exist_ok=True)
fields = [name.removesuffix(" (cm)").replace(" ", "_") for name in iris.feature_names]
with (folder / "examples.jsonl").open("w") as file:
    for number, (row, species) in enumerate(zip(iris.data.tolist(), iris.target.tolist(), strict=True)):
        flower = {"id": number, **dict(zip(fields, row, strict=True))}
        outcome = {"action": number, "event": "species", "value": species}
        print(json.dumps({"id": number, "actions": [flower], "outcomes": [outcome]}), file=file)

parts = rankstream.dataset(Path(__file__).with_name("algorithm.py"), folder).split(0.3, "stratified", seed=0)
training, test = (part.to_arrow().to_pandas() for part in parts)
species = iris.target_names[training["<label>"].astype(int)]

forest = RandomForestClassifier(random_state=0).fit(training[FOREST].to_numpy(), species)
(folder / "forest.onnx").write_bytes(skl2onnx.to_onnx(forest, training[FOREST].to_numpy()[:1]).SerializeToString())
boosted = catboost.CatBoostClassifier(100, depth=3, verbose=0, allow_writing_files=False)
boosted.fit(training[BOOSTED], species).save_model(folder / "boosted.cbm")

test.assign(species=iris.target_names[test["<label>"].astype(int)])[[*fields, "species"]].to_json(
    folder / "held-out.jsonl", orient="records", lines=True
)
