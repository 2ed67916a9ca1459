import random

import msgspec
import pytest

from rankstream import Action, FeatureGraph, RankstreamError
from rankstream.testing import assert_snapshot, check_algorithm, feature_values
from tests.support import toy

TABLES = {"items": {"a": {"brand": "x", "price": 4}, "b": {"brand": "y"}, "c": {"brand": "x"}}}
REQUEST = {"shared": {"clicked": ["a", "c"]}, "actions": [{"id": "a", "relevance": 1}, {"id": "b", "relevance": 3}]}


def test_one_feature_on_literals():
    assert feature_values(toy.SOURCE, "brand_clicks", REQUEST, tables=TABLES) == [2, 0]
    assert feature_values(toy.SOURCE, "half_price", REQUEST, tables=TABLES) == [2, None]
    with pytest.raises(RankstreamError, match="no column 'prize'; did you mean 'price'"):
        feature_values(toy.SOURCE, "price", REQUEST, tables={"items": {"a": {"prize": 1}}})


def test_a_sound_algorithm_passes():
    assert check_algorithm(toy.SOURCE, [REQUEST], tables=TABLES) is None


class Sku(Action, frozen=True):
    relevance: float | None = None


def mutate(action):
    msgspec.structs.force_setattr(action, "relevance", 9.0)
    return 1


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda g: g.numerical(g.action.id, name="f")(lambda _: random.random()), "'f' is not deterministic"),
        (lambda g: g.numerical(g.action.relevance, name="f", vectorized=True)(lambda v: v / len(v)), "batch mates"),
        (lambda g: g.numerical(g.action.relevance, name="f")(lambda v: v * 2), "without action.relevance: feature 'f'"),
        (lambda g: g.numerical(g.table("items", price=float)[g.action.id].price, name="f")(abs), "in no table"),
        (lambda g: g.numerical(g.action, name="f")(mutate), "a feature changes request 1"),
    ],
)
def test_each_kind_of_fault_is_named(declare, message):
    declare(graph := FeatureGraph(action=Sku))
    tables = {"items": {"a": {"price": 1}, "b": {"price": 2}}} if graph.tables else None
    with pytest.raises(AssertionError, match=message):
        check_algorithm(graph, [{"actions": REQUEST["actions"]}], tables=tables)


def test_a_snapshot_is_written_only_on_request_and_names_what_changed(tmp_path, monkeypatch):
    path = tmp_path / "snapshot.json"
    with pytest.raises(AssertionError, match="there is no snapshot"):
        assert_snapshot(path, toy.SOURCE, [REQUEST], tables=TABLES)
    with monkeypatch.context() as patch:
        patch.setenv("RANKSTREAM_UPDATE_SNAPSHOTS", "1")
        assert_snapshot(path, toy.SOURCE, [REQUEST], tables=TABLES)
    assert_snapshot(path, toy.SOURCE, [REQUEST], tables=TABLES)
    with pytest.raises(AssertionError, match=r"half_price: 1 of 2 values differ.*\n.*action 'a': 2.0 -> 1.0$"):
        assert_snapshot(path, toy.variant(tmp_path, ("price / 2", "price / 4")), [REQUEST], tables=TABLES)
