import random

import numpy as np

from rankstream import Action, Algorithm, CatBoost, FeatureGraph, Ranker, Struct, dataset, train
from rankstream.features import cosine_similarity
from tests.support import toy


class Visit(Struct, frozen=True):
    user: str = ""
    last: str = ""


graph = FeatureGraph(shared=Visit, action=Action)
vectors = graph.item_vectors("alike", user="user", event="click", size=2)
graph.numerical("likeness", cosine_similarity(vectors[graph.action.id].vector, vectors[graph.shared.last].vector))
algorithm = Algorithm("alike", version="1", features=graph, model=CatBoost(iterations=10))


def examples(count, is_loyal=lambda number: True):
    """Even users click on even items."""
    generator = random.Random(0)
    for number in range(count):
        user, pair = generator.randrange(40), [2 * generator.randrange(8), 2 * generator.randrange(8) + 1]
        yield {
            "id": number,
            "timestamp": toy.START_MS + 1000 * number,
            "shared": {"user": f"u{user}", "last": str(user % 2)},
            "actions": [{"id": str(item)} for item in pair],
            "outcomes": [{"action": str(pair[(user + (not is_loyal(number))) % 2]), "event": "click"}],
        }


def test_items_that_the_same_users_clicked_are_alike(tmp_path):
    package = train(algorithm, toy.write_data(tmp_path, examples(400)), tmp_path / "p.zip", allow_leaks=True)
    request = {"id": 1, "shared": {"last": "0"}, "actions": [{"id": name} for name in ("2", "3", "new")]}
    same, other, unknown = Ranker(algorithm, package).audit(request).features["likeness"]
    assert (round(same, 3), round(other, 3), unknown) == (1, 0, None)


def test_an_example_sees_nothing_of_later_clicks(tmp_path):
    first, second = (
        dataset(
            algorithm, toy.write_data(tmp_path / str(turn), examples(400, lambda n, turn=turn: n < turn))
        ).to_numpy()[0]
        for turn in (200, 400)
    )
    assert np.isnan(first[:2]).all()
    np.testing.assert_allclose(first[:402], second[:402], atol=1e-5)
    assert not np.allclose(first[-100:], second[-100:], atol=0.1)
