import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from rankstream import Algorithm, CatBoost, Embedding, FeatureError, Ranker, RankstreamError, pack, train
from rankstream.features import tokens
from rankstream.models.packages.package import Package
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.stream.stores.redis import RedisStore
from tests.features.harness import new_graph, request
from tests.support import toy


@pytest.mark.parametrize("loss", ["Logloss", "CrossEntropy", "RMSE", "QueryRMSE", "YetiRank", "PairLogit"])
def test_each_loss_learns_the_toy(toy_data, tmp_path, loss):
    package = train(toy.SOURCE, toy_data, tmp_path / "p.zip", hyperparameters={"model.loss_function": loss})
    quality = package.manifest.metrics["validation"]
    assert quality["ndcg@10"] > 0.95 > 0.85 > quality["ndcg@10_input_order"]
    scores = Ranker(toy.SOURCE, package).audit(toy.request(999, actions=60)).scores
    if loss in ("Logloss", "CrossEntropy"):
        assert package.manifest.models["main"].score == "probability"
        assert 0 < min(scores) < 0.2 < 0.8 < max(scores) < 1


def kinds_graph():
    graph = new_graph()
    item = graph.table("items", number=float, category=int, title=str, vector=Embedding(4))[graph.action.id]
    graph.numerical("numerical", item.number)
    graph.categorical("categorical", item.category)
    graph.text("text", tokens(item.title))
    graph.embedding("embedding", item.vector)
    return graph


@pytest.fixture(scope="module")
def kinds_data(tmp_path_factory):
    """Even items are good, and each column says so. The keys are integers."""
    folder, generator = tmp_path_factory.mktemp("kinds"), np.random.default_rng(0)
    rows = [
        {
            "id": key,
            "number": key % 2 + generator.normal(0, 0.1),
            "category": key % 6,
            "title": f"{['Fine', 'poor'][key % 2]} thing {key}",
            "vector": None if key % 25 == 0 else (generator.normal(0, 0.1, 4) + key % 2).tolist(),
        }
        for key in range(300)
    ]
    (folder / "tables").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "tables/items.parquet")
    shown = [generator.choice(200, 6, replace=False).tolist() for _ in range(150)]
    examples = [
        request(*keys, id=n) | {"outcomes": [{"action": key, "event": "click"} for key in keys if key % 2 == 0]}
        for n, keys in enumerate(shown)
    ]
    toy.write_lines(folder / "examples.jsonl", examples)
    return folder


@pytest.mark.parametrize("kind", ["numerical", "categorical", "text", "embedding", "*"])
def test_each_kind_of_feature_is_trained_and_served_from_file_and_redis(kinds_data, tmp_path, redis_server, kind):
    switches = {"features": {"*": False, kind: True} if kind != "*" else {}}
    algorithm = Algorithm(
        "k", version="1", features=kinds_graph(), model=CatBoost(iterations=30), hyperparameters=switches
    )
    package = train(algorithm, kinds_data, tmp_path / "p.zip", allow_leaks=True)
    store = RedisStore(redis_server.url, "rank")
    assert len(package.manifest.models["main"].features) == (4 if kind == "*" else 1)
    store.put(package)
    unseen = request(*range(201, 221), 225, "unknown")
    from_file, from_redis = (Ranker(algorithm, one).rank(unseen).ranking for one in (package, store.open(package.id)))
    assert from_file == from_redis
    # A large batch reaches CatBoost in another form.
    assert [one.ranking for one in Ranker(algorithm, package).rank_many([unseen] * 30)] == [from_file] * 30
    assert [entry.id % 2 for entry in from_file if entry.id not in (225, "unknown")] == [0] * 10 + [1] * 10


def test_hyperparameters_and_blobs_travel_in_the_package(tmp_path):
    graph = new_graph()

    @graph.numerical(graph.action.relevance, graph.hyperparameter("scale", 1), graph.blob("shift.json", json.loads))
    def moved(relevance, scale, shift):
        return relevance * scale + shift["by"]

    data = toy.write_data(tmp_path)
    (data / "blobs").mkdir()
    (data / "blobs/shift.json").write_text('{"by": 100}')
    algorithm = Algorithm("a", version="1", features=graph, model=CatBoost(iterations=5))
    package = train(algorithm, data, tmp_path / "p.zip", hyperparameters={"scale": 10})
    assert Ranker(algorithm, package).audit(request({"id": 1, "relevance": 2})).features == {"moved": [120]}


def test_the_reward_sets_the_labels_and_only_shown_actions_count(tmp_path):
    actions = [{"id": "clicked", "relevance": 0}, {"id": "ordered", "relevance": 1}, {"id": "hidden", "relevance": 1}]
    outcomes = [{"action": "clicked", "event": "click"}, {"action": "ordered", "event": "order", "value": 3}]
    example = {"actions": actions, "outcomes": outcomes, "ranking": [{"id": "ordered"}, {"id": "clicked"}]}
    graph = new_graph()
    graph.numerical("relevance", graph.action.relevance)
    algorithm = Algorithm(
        "a",
        version="1",
        features=graph,
        model=CatBoost("RMSE", iterations=60, learning_rate=0.5),
        reward=lambda outcomes: sum(o.value * {"click": 2, "order": 10}[o.event] for o in outcomes),
    )
    package = train(
        algorithm,
        toy.write_data(tmp_path, [example | {"id": n} for n in range(50)]),
        tmp_path / "p.zip",
        allow_leaks=True,
    )
    assert package.manifest.training.rows == 100
    assert Ranker(algorithm, package).audit(request(*actions[:2])).scores == pytest.approx([2, 30], abs=0.01)


def test_early_stopping_judges_by_the_latest_examples_wherever_they_stand(tmp_path):
    examples = list(map(toy.example, range(200)))
    for late in examples[170:]:
        clicked = {outcome["action"] for outcome in late["outcomes"]}
        late["outcomes"] = [{"action": a["id"], "event": "click"} for a in late["actions"] if a["id"] not in clicked]
    random.Random(0).shuffle(examples)
    data = toy.write_data(tmp_path, examples)
    assert train(toy.SOURCE, data, tmp_path / "p.zip").manifest.models["main"].trees == 1
    earlier = train(toy.SOURCE, data, tmp_path / "p.zip", until=toy.START_MS + 170_000).manifest
    assert (earlier.training.examples, earlier.training.last_timestamp) == (170, toy.START_MS + 169_000)
    assert earlier.models["main"].trees > 10


def test_examples_may_be_parquet(tmp_path):
    data = toy.write_data(tmp_path, map(toy.example, range(50)))
    table = pyarrow.Table.from_pylist(list(map(toy.example, range(50, 80))))
    pyarrow.parquet.write_table(table, data / "examples-2.parquet")
    assert train(toy.SOURCE, data, tmp_path / "p.zip").manifest.training.examples == 80


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("vectorized=True)(lambda price: price - np.nanmean(price))", "'new' depends on its batch mates"),
        ("memoize=False)(lambda price: np.random.random())", "'new' depends on its batch mates or on chance"),
        (
            "memoize=False)(lambda price: price + 1)",
            r"examples.jsonl:\d+: feature 'new' failed on request \d+: new\(None\)",
        ),
    ],
)
def test_an_unsound_feature_is_refused(toy_data, tmp_path, function, message):
    added = f'import numpy as np\ngraph.numerical(item["price"], name="new", {function}\nalgorithm = '
    with pytest.raises(FeatureError, match=message):
        train(toy.variant(tmp_path, ("algorithm = ", added)), toy_data, tmp_path / "p.zip")


@pytest.mark.parametrize(
    ("examples", "settings", "message"),
    [
        ([], {}, "no example"),
        ([toy.request(1)], {}, "every action's reward is 0"),
        (
            [toy.example(1), {"id": 2, "timestamp": toy.START_MS}],
            {},
            "examples.jsonl:2: Object missing required field `actions`",
        ),
        ([toy.example(1), toy.request(2)], {}, "examples.jsonl:2: some examples have a timestamp"),
        ([toy.example(1) | {"timestamp": 1_700_000_000}], {}, "looks like seconds"),
        ([toy.request(1) | {"outcomes": [{"action": "x", "event": "click"}]}], {}, "'x', which is not among"),
        (
            [toy.request(1, actions=65) | {"outcomes": [{"action": "i1", "event": e} for e in ("buy", " buy", "Buy")]}],
            {},
            "the event 'Buy' is 'buy' earlier",
        ),
        ([toy.example(1)], {"model.dept": 3}, "Unknown option {dept}"),
        ([toy.example(1)], {"model.loss_function": "Yeti"}, "Yeti"),
        ([toy.example(1)], {"features.*": False}, "no feature that is switched on"),
    ],
)
def test_a_log_that_cannot_train_says_why_and_writes_nothing(tmp_path, examples, settings, message):
    with pytest.raises(RankstreamError, match=message):
        train(toy.SOURCE, toy.write_data(tmp_path, examples), tmp_path / "p.zip", hyperparameters=settings)
    assert not (tmp_path / "p.zip").exists()


def test_an_empty_text_feature_is_named_before_fitting(toy_data, tmp_path):
    source = toy.variant(
        tmp_path, ("algorithm = ", 'graph.text(graph.action.id, name="words")(lambda _: [])\nalgorithm = ')
    )
    with pytest.raises(RankstreamError, match="text feature 'words' has no token"):
        train(source, toy_data, tmp_path / "p.zip")


def test_likely_mistakes_in_the_data_are_named(toy_package, tmp_path, caplog):
    data = toy.write_data(tmp_path, [toy.example(number % 30) for number in range(40)])
    (data / "tables/items.csv").write_text("id,brand,price\nother,b,1\n")
    with pytest.raises(RankstreamError, match=r"table 'items' has none of .*allow_unmatched=True"):
        train(toy.SOURCE, data, tmp_path / "p.zip")
    caplog.clear()
    train(toy.SOURCE, data, tmp_path / "p.zip", allow_unmatched=True)
    tables = {"items": data / "tables/items.csv"}
    arguments = load_algorithm(toy.SOURCE), Package(toy_package), tmp_path / "q.zip"
    with pytest.raises(RankstreamError, match=r"lacks 60 of the 60 keys .*force=True"):
        pack(*arguments, tables=tables)
    pack(*arguments, tables=tables, force=True)
    expected = [
        "every example: price, brand,",
        "10 of the examples",
        "table 'items' has none",
        "the same in every example: fragile",
        "lacks 60 of the 60 keys",
        "golden request: brand,",
    ]
    assert all(part in message for part, message in zip(expected, caplog.messages, strict=True))
    (data / "examples.jsonl.bak").touch()
    with pytest.raises(RankstreamError, match="looks like a copy"):
        train(toy.SOURCE, data, tmp_path / "p.zip")
