import re

from rankstream import Action, Algorithm, FeatureGraph, Model, Ranker, Slot, train
from rankstream.offline.data.log import Log
from rankstream.offline.debugging.explanation import explain, find_entry
from rankstream.ranking.slate.rules import AtMost, Boost, Filter, Pin
from tests.support import toy


class Offer(Action, frozen=True):
    worth: float = 0
    paid: bool = False
    brand: str = "acme"


def test_a_boost_moves_and_a_limit_removes_in_whichever_order_they_are_listed(tmp_path):
    graph = FeatureGraph(action=Offer)
    graph.numerical("worth", graph.action.worth)
    rules = [AtMost(1, of="action.brand"), Boost("action.paid", by=5)]
    algorithm = Algorithm("a", version="1", features=graph, models={"f": Model(lambda worth: worth)}, policies=rules)
    data = toy.write_data(tmp_path, [{"id": 1, "actions": [{"id": "best", "worth": 2}, {"id": "paid", "paid": True}]}])
    ranker = Ranker(algorithm, train(algorithm, data, tmp_path / "p.zip"))
    moves = explain(ranker.bound, find_entry(Log(data), "1"), None).action("best").moves
    assert [(one.by, one.before, one.after) for one in moves] == [
        ("rule 2 (Boost)", 1, 2),
        ("rule 1 (AtMost)", 2, None),
    ]


def test_only_the_rules_that_lowered_an_action_are_blamed_and_a_pin_past_top_k_does_nothing(tmp_path):
    graph = FeatureGraph(action=Offer)
    graph.numerical("worth", graph.action.worth)
    rules = [Boost("action.paid", by=-9), Filter(drop=graph.action.brand == "x"), Pin(action="b", position=3)]
    algorithm = Algorithm("a", version="1", features=graph, models={"f": Model(lambda worth: worth)}, policies=rules)
    actions = [{"id": name, "worth": -at, "paid": name == "a", "brand": name} for at, name in enumerate("abcx")]
    data = toy.write_data(tmp_path, [{"id": 1, "actions": actions, "top_k": 2}])
    ranker = Ranker(algorithm, train(algorithm, data, tmp_path / "p.zip"))
    found = explain(ranker.bound, find_entry(Log(data), "1"), None)
    assert found.action("a").removal == (
        "it stood at rank 3, and top_k=2 left no room for it. "
        "Boost(value='action.paid', by=-9) had moved it down from 1 to 4."
    )
    assert found.contrast("b", "c").decided_by is None


class Place(Slot, frozen=True):
    bans: str = ""
    is_organic: bool = False


def test_each_slot_s_own_cause_is_named(tmp_path):
    graph = FeatureGraph(action=Offer, slot=Place)
    graph.numerical("worth", graph.action.worth)
    rules = [
        Filter(drop=graph.action.brand == graph.slot.bans),
        Filter(drop=graph.action.paid & graph.slot.is_organic),
        AtMost(1, of="action.brand"),
    ]
    algorithm = Algorithm("a", version="1", features=graph, models={"f": Model(lambda worth: worth)}, policies=rules)
    brands = {"both": "x", "best": "y", "twin": "y", "banned": "z", "second": "x"}
    actions = [{"id": name, "worth": -at, "paid": not at, "brand": brands[name]} for at, name in enumerate(brands)]
    slots = [{"id": "hero", "bans": "x"}, {"id": "side", "bans": "z", "is_organic": True}]
    data = toy.write_data(tmp_path, [{"id": 1, "actions": actions, "slots": slots}])
    found = explain(
        Ranker(algorithm, train(algorithm, data, tmp_path / "p.zip")).bound, find_entry(Log(data), "1"), None
    )
    assert [(action.id, action.slot) for action in found.actions if action.rank] == [
        ("best", "hero"),
        ("second", "side"),
    ]
    assert re.fullmatch(
        "no slot .*bans. kept it out of hero.*is_organic. kept it out of side.*is_organic is True.",
        found.action("both").removal,
    )
    assert "AtMost(count=1, of='action.brand') had moved it down" in found.action("twin").removal
    assert (
        "kept it out of side. For this action, action.brand is 'z' and slot.bans is 'z'"
        in found.action("banned").removal
    )
