"""The compiled walk against CatBoost, the compiled MessagePack against a library, and the cache of kernels."""

import itertools
import os
import random
import subprocess
import sys

import catboost
import msgpack
import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankstream import Action, Embedding, FeatureGraph, Struct
from rankstream.features import mean, tokens
from rankstream.features.columns.layouts import Vectors
from rankstream.features.runtime.encoder import Encoder
from rankstream.models.backends.catboost import CatBoostModel
from rankstream.models.trees.bins import Combination, NumberColumn
from rankstream.models.trees.cbm import read_ensemble
from rankstream.models.trees.oblivious_trees import Ensemble, TreeWalk
from rankstream.ranking.formats.key_paths import key_paths_hash
from rankstream.ranking.formats.packing import packed_ranking, packed_vectors
from tests.features.harness import Engine

CATBOOST = 0x4906BA494954CB65


class Visit(Struct, frozen=True):
    region: str | None = None
    query: str | None = None
    seen: tuple[str, ...] = ()


class Offer(Action, frozen=True):
    price: float | None = None
    size: str | None = None
    note: str | None = None


def content_graph(*, with_content):
    graph = FeatureGraph(shared=Visit, action=Offer)
    items = graph.table("items", brand=str, title=str, vector=Embedding(4))
    graph.numerical("price", graph.action.price)
    graph.categorical("brand", items[graph.action.id].brand)
    graph.categorical("region", graph.shared.region)
    graph.categorical("size", graph.action.size)
    if with_content:
        graph.text("query", tokens(graph.shared.query))
        graph.text("title", tokens(items[graph.action.id].title))
        graph.text("note", tokens(graph.action.note))
        graph.embedding("taste", mean(items[graph.shared.seen].vector))
        graph.embedding("vector", items[graph.action.id].vector)
    return graph


def catalogue():
    vectors = np.random.default_rng(0).normal(size=(60, 4)).tolist()
    return {str(n): {"brand": f"b{n % 12}", "title": f"w{n % 5} v{n % 7}", "vector": vectors[n]} for n in range(60)}


def visits(seed, count, kinds):
    chance = random.Random(seed)

    def pick(prefix, number):
        return chance.choice([None, *(f"{prefix}{n}" for n in range(number))])

    def offer(key):
        price = chance.random() if chance.random() < 0.9 else None
        return {"id": key, "price": price, "size": pick("s", kinds - 3), "note": pick("n", kinds)}

    return [
        {
            "id": 0,
            "shared": {"region": pick("r", kinds), "query": pick("q", kinds), "seen": [str(chance.randrange(66))]},
            "actions": list(map(offer, chance.sample(range(66), chance.randrange(30)))),
        }
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("options", "with_content"),
    [
        ({}, False),
        ({"one_hot_max_size": 4, "max_ctr_complexity": 4, "nan_mode": "Max"}, False),
        ({"depth": 10, "border_count": 1000, "iterations": 120, "max_ctr_complexity": 1}, False),
        ({"loss_function": "MultiClass", "simple_ctr": ["Buckets", "Borders:TargetBorderCount=2", "Counter"]}, False),
        ({"loss_function": "Logloss", "one_hot_max_size": 3}, True),
        ({"loss_function": "MultiClass"}, True),
        ({"grow_policy": "Depthwise"}, False),
    ],
)
def test_the_walk_scores_as_catboost_does(tmp_path, options, with_content):
    engine = Engine(content_graph(with_content=with_content), tables={"items": catalogue()})
    specs = list(map(engine.plan.spec, engine.plan.names))
    encoder = Encoder(specs)
    columns = encoder.columns(inputs := encoder.encode(engine.batch(*visits(0, 100, kinds=5))))
    frame = pandas.DataFrame({name: list(values) for name, (values, _) in columns.items()})
    frame[encoder.number_names] = inputs.numbers
    frame = frame[[*encoder.number_names, *encoder.categorical, *encoder.text, *encoder.embedding]]
    # Every feature has an effect, so that the trees read them all.
    effects = [
        frame[name].map(lambda vector: vector[0] > 0)
        if name in encoder.embedding
        else frame[name].rank() > len(frame) / 2
        for name in engine.plan.names
    ]
    target = sum(effects) + (effects[1] ^ effects[2]) + np.sin(frame.price.fillna(0) * 300)
    options = {"loss_function": "RMSE", "iterations": 43, "learning_rate": 0.2, "random_seed": 0} | options
    if with_content:
        options["dictionaries"] = [{"dictionary_id": "Word", "gram_order": "1", "occurrence_lower_bound": "1"}]
        options["feature_calcers"] = ["BoW", "NaiveBayes"]
    classes = {"MultiClass": 3, "Logloss": 2}.get(options["loss_function"])
    kinds = {
        "cat_features": encoder.categorical,
        "text_features": encoder.text,
        "embedding_features": encoder.embedding,
    }
    model = catboost.CatBoost(options | {"verbose": False, "allow_writing_files": False, "thread_count": 1})
    model.fit(catboost.Pool(frame, pandas.qcut(target, classes, labels=False) if classes else target, **kinds))
    model.save_model(str(tmp_path / "model.cbm"))
    trees = CatBoostModel(content := (tmp_path / "model.cbm").read_bytes())

    read = read_ensemble(content)
    assert (read is None) == ("grow_policy" in options)
    assert not with_content or len({column.source for column in read[1]}) == 5
    ways = [trees.predictor(specs, compiled=compiled) for compiled in (True, False)]
    for seed, count in ((1, 1), (2, 40), (1, 1)):
        batch = engine.batch(*visits(seed, count, kinds=7))
        ours, theirs = (score(batch, way.encode(batch)) for way, score in ways)
        assert ours == pytest.approx(theirs, rel=1e-12)


@settings(max_examples=30)
@given(st.lists(st.integers(0, 11), max_size=5), st.integers(0, 20), st.integers(1, 300))
def test_the_walk_adds_the_leaves_that_the_splits_lead_to(odd_depths, regular, rows):
    chance, depths = np.random.default_rng(rows), np.array([*odd_depths, *[3] * regular, *odd_depths], np.intp)
    splits, leaves = chance.integers(0, 4, (depths.sum(), 2)), chance.normal(size=(1, (2**depths).sum()))
    walk = TreeWalk(Ensemble([], [], [], 4, depths, splits, leaves), 0, 0)
    bins = chance.integers(0, 5, (4, rows), np.uint8)
    expected, levels, first_leaf = np.zeros(rows), iter(splits), 0
    for depth in depths:
        holds = (bins[column, :rows] > threshold for _, (column, threshold) in zip(range(depth), levels, strict=False))
        expected += leaves[0, first_leaf + sum(held * 2**level for level, held in enumerate(holds))]
        first_leaf += 2**depth
    assert (
        walk.sums(np.empty((0, rows), np.float32), np.empty((0, rows), np.intp), bins)[0].tolist() == expected.tolist()
    )


@pytest.mark.parametrize(
    "damage",
    [
        {"splits": np.array([[1, 0]])},
        {"splits": np.array([[-1, 0]])},
        {"leaves": np.ones((1, 1))},
        {"one_hots": [(0, 5)]},
    ],
)
def test_trees_that_would_read_out_of_bounds_are_refused(damage):
    ensemble = Ensemble([], [], [], 1, np.array([1]), np.array([[0, 0]]), np.ones((1, 2)))
    TreeWalk(ensemble, 0, 0)
    with pytest.raises(ValueError, match="do not fit"):
        TreeWalk(ensemble._replace(**damage), 0, 0)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from([(0,), (1,), (0, 1)]), st.sampled_from([0, 1, 3, 9])), max_size=4),
    st.integers(0, 99),
)
def test_a_combination_s_bin_is_the_one_in_its_hash_table(shapes, seed):
    chance, rows = np.random.default_rng(seed), 150
    numbers = chance.normal(size=(3, rows)).astype(np.float32)
    categories = chance.choice(chance.integers(-(2**31), 2**31, 9), (2, rows))
    columns = [NumberColumn(number, np.array([-0.5, 0.5], np.float32), False) for number in range(3)]
    for parts, count in shapes:
        splits = chance.integers(0, (3, 2), (count, 2)).tolist()
        holds = [numbers[column] > (-0.5, 0.5)[threshold] for column, threshold in splits]
        keys = [0] * rows
        for values in (*categories[list(parts)], *holds):
            keys = [CATBOOST * (key + CATBOOST * int(value)) % 2**64 for key, value in zip(keys, values, strict=True)]
        known = {key: int(chance.integers(1, 4)) for key in keys[:20]}
        hashes, bins = np.full(64, 2**64 - 1, np.uint64), np.zeros((64, 1), np.uint8)
        for key, value in known.items():
            slot = next(slot % 64 for slot in itertools.count(key % 64) if not bins[slot % 64])
            hashes[slot], bins[slot] = key, value
        trees = np.ones(3, np.intp), np.array([[3, 0], [3, 1], [3, 2]]), np.array([[0.0, 1.0] * 3])
        walk = TreeWalk(Ensemble(columns, [], [Combination(parts, splits, hashes, bins)], 0, *trees), 3, 2)
        (sums,) = walk.sums(numbers, categories, np.empty((0, 0), np.uint8))
        assert sums.tolist() == [known.get(key, 0) for key in keys]


ids = st.integers(-(2**63), 2**64 - 1) | st.text(max_size=3) | st.sampled_from([31, 32, 255, 256]).map("x".__mul__)


@given(st.lists(st.tuples(ids, st.floats(allow_nan=False)), max_size=20), st.booleans(), st.randoms())
def test_a_packed_ranking_is_what_a_library_would_write(actions, explores, chance):
    order = chance.sample(range(len(actions)), chance.randint(0, len(actions)))
    chances = [chance.random() for _ in order] if explores else []
    ranking = [{"id": actions[at][0], "score": actions[at][1]} for at in order]
    for entry, probability in zip(ranking, chances, strict=False):
        entry["probability"] = probability
    scores = np.array([score for _, score in actions])
    packed = packed_ranking(msgpack.packb([name for name, _ in actions]), np.array(order, np.intp), scores, chances)
    assert bytes(packed) == msgpack.packb(ranking)


@given(st.integers(0, 20), st.integers(1, 20))
def test_packed_vectors_are_null_where_they_are_missing(rows, size):
    matrix = np.random.default_rng(rows).choice([*range(40), np.nan], (rows, size)).astype(np.float32)
    expected = [None if np.isnan(row).any() else row.tolist() for row in matrix]
    assert msgpack.unpackb(bytes(packed_vectors(Vectors(matrix)))) == expected


scalars = st.none() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=40) | st.binary(max_size=3)
scalars |= st.sampled_from([msgpack.ExtType(1, b"x" * size) for size in (1, 3, 16, 300)] + ["x" * 70_000, [0] * 20])
documents = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("ab"), inner), max_leaves=8
)


def paths_of(value, path=()):
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in {(*path, key), *paths_of(item, (*path, key))}}
    return {found for item in value for found in paths_of(item, path)} if isinstance(value, list) else set()


@given(st.lists(documents, min_size=2, max_size=12), st.binary())
def test_messages_share_a_hash_if_and_only_if_they_share_their_keys(values, noise):
    messages = [{"shared": value, "id": 1} for value in values]
    pairs = {(key_paths_hash(msgpack.packb(message)), frozenset(paths_of(message))) for message in messages}
    assert len(pairs) == len(dict(pairs)) == len({paths for _, paths in pairs})
    assert key_paths_hash(noise) == key_paths_hash(noise)


SORT = """
import numpy
from rankstream.features.columns import sorting
assert sorting.descending_order(numpy.array([1.0, 2.0]), numpy.array([0, 2])).tolist() == [1, 0]
print(sum(sorting._sort.func.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_a_kernel_is_compiled_once_where_only_the_temporary_folder_can_be_written(tmp_path):
    environment = os.environ | {"HOME": "/dev/null", "XDG_CACHE_HOME": "/dev/null", "TMPDIR": str(tmp_path)}
    environment.pop("NUMBA_CACHE_DIR", None)
    hits = [subprocess.check_output([sys.executable, "-c", SORT], env=environment, text=True) for _ in range(2)]
    assert list(map(int, hits)) == [0, 1]
    assert [folder.stat().st_mode & 0o777 for folder in tmp_path.iterdir()] == [0o700]


@pytest.mark.parametrize("arguments", [["-m", "rankstream", "--help"], ["-c", "from rankstream import Client"]])
def test_help_and_the_client_do_not_load_numba(arguments):
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    assert ("rankstream" in imports.stderr, "numba" in imports.stderr) == (True, False)
