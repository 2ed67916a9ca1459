import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstream import Action, Embedding, FeatureGraph, Struct
from rankstream.features import concatenate, l2_normalised, similarity_to_history
from rankstream.offline.debugging.literals import Literals
from rankstream.testing import _algorithm, feature_values


class Visit(Struct, frozen=True):
    seen: tuple[str, ...] = ()


graph = FeatureGraph(shared=Visit, action=Action)
items = graph.table("items", left=Embedding(2), right=Embedding(1))
item = items[graph.action.id]
graph.embedding("whole", l2_normalised(concatenate(item["left"], item["right"])))
for how in ("max", "mean", "last"):
    graph.numerical(how, similarity_to_history(item["left"], items[graph.shared.seen]["left"], how=how))


def test_a_nan_becomes_0_and_a_missing_part_makes_the_whole_missing():
    rows = {"a": {"left": [3, np.nan], "right": [4]}, "b": {"left": [1, 1]}, "c": {"left": [0, 0], "right": [0]}}
    values = feature_values(graph, "whole", {"actions": [{"id": name} for name in "abc"]}, tables={"items": rows})
    assert values == [pytest.approx([0.6, 0, 0.8]), None, [0, 0, 0]]


ROWS = {"a": [1, 0], "b": [3, 4], "c": [-1, 1], "zero": [0, 0]}
names = st.sampled_from([*ROWS, "unknown"])


@given(st.lists(st.tuples(st.lists(names, max_size=4), st.lists(names, unique=True)), min_size=1, max_size=3))
def test_similarity_to_a_history_equals_a_loop(requests):
    literals = Literals(_algorithm(graph), None, {"items": {name: {"left": row} for name, row in ROWS.items()}})
    batch = literals.evaluate(
        [literals.decode({"shared": {"seen": seen}, "actions": [{"id": a} for a in own]}) for seen, own in requests]
    )
    unit = {name: np.divide(row, np.linalg.norm(row)) for name, row in ROWS.items() if any(row)}
    cosines = [[unit[a] @ unit[b] for b in seen if a in unit and b in unit] for seen, own in requests for a in own]
    for how, reduce in {"max": max, "mean": np.mean, "last": lambda own: own[-1]}.items():
        assert batch.values(how) == [pytest.approx(reduce(own), abs=1e-9) if own else None for own in cosines]
