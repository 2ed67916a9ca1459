import random
import runpy
import tempfile
from pathlib import Path

import pandas
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rankstream import Ranker, RankstreamError, train
from rankstream.offline.scaffold.project import write_project
from rankstream.ranking.algorithms.loader import load_algorithm
from tests.support import toy


def passes_its_own_tests(folder):
    tests = [test for name, test in runpy.run_path(str(folder / "test_algorithm.py")).items() if name[:5] == "test_"]
    for test in tests:
        test()
    return len(tests) == 2


def trained(folder, data):
    package = train(folder / "algorithm.py", data, folder / "p.zip", hyperparameters={"model.iterations": 5})
    return Ranker(folder / "algorithm.py", package)


def test_it_proposes_fields_lookups_matches_and_rates(toy_data, tmp_path):
    project = write_project(tmp_path, toy_data)
    names = set(trained(tmp_path, toy_data).audit(toy.request(1)).features)
    assert {"relevance", "price", "brand", "click_rate", "clicked_brand_share", "clicked_price_gap"} <= names
    assert project.notes == ["email is no feature: it is always the same"]
    assert passes_its_own_tests(tmp_path)
    assert "example.com" not in "".join(Path(file).read_text() for file in project.files)


def test_the_starter_trains_and_is_not_overwritten(toy_data, tmp_path):
    write_project(tmp_path)
    assert trained(tmp_path, toy_data).rank(toy.request(1)).status == "ok"
    assert passes_its_own_tests(tmp_path)
    with pytest.raises(RankstreamError, match="is there already"):
        write_project(tmp_path, toy_data)


def test_numbered_keys_join_only_the_table_that_they_are_of(tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/users.csv").write_text("user_id,age\n" + "".join(f"{n},{20 + n}\n" for n in range(40)))
    films = {"film": range(40), "vector": [[n / 7] * 8 for n in range(40)], "tags": [[f"t{n % 3}"] for n in range(40)]}
    pandas.DataFrame(films).to_parquet(tmp_path / "tables/films.parquet")
    examples = [
        {
            "id": n,
            "shared": {"user_id": n % 40, "hour": n % 24, "seen": [n % 7, 9]},
            "actions": [{"id": (n + step) % 40} for step in range(4)],
            "outcomes": [{"action": n % 40, "event": "Add to cart"}],
        }
        for n in range(100)
    ]
    toy.write_lines(tmp_path / "examples.jsonl", examples)
    write_project(tmp_path / "new", tmp_path)
    names = load_algorithm(tmp_path / "new/algorithm.py").feature_names
    assert [name for name in names if "age" in name] == ["user_id_age"]
    assert {"vector", "seen_vector_similarity", "seen_tags_share", "Add_to_cart_rate", "hour"} <= set(names)
    assert trained(tmp_path / "new", tmp_path).rank(examples[0]).status == "ok"


AWKWARD = [
    "class",
    "str",
    "field",
    "2nd",
    "a b",
    "a_b",
    "__class__",
    "graph",
    "'); import os #",
    '"""); import os #',
    "\\",
    "価格",
    "ﬁ",
    "",
    "\n",
]
KINDS = [
    lambda n: n / 3,
    lambda n: f"v{n % 3}",
    lambda n: n % 2 == 0,
    lambda n: [f"i{n % 9}"],
    lambda n: {"inner name": n % 4, "id": f"x{n % 2}"},
    lambda n: n if n % 2 else f"s{n % 3}",
    lambda n: None if n % 2 else [n / 2, None],
    lambda n: f"some words about number {n}",
    lambda n: [{"deep": n}],
    lambda n: True if n % 2 else n,
]
fields = st.dictionaries(st.sampled_from(AWKWARD) | st.text(max_size=5), st.sampled_from(KINDS), max_size=5)


@settings(max_examples=25)
@given(fields, fields)
@example(dict(zip(AWKWARD, KINDS * 2, strict=False)), dict(zip(AWKWARD[::-1], KINDS * 2, strict=False)))
@pytest.mark.slow
def test_it_trains_and_ranks_whatever_the_fields_are_called(shared, action):
    generator = random.Random(0)

    def values(kinds):
        return {name: kind(generator.randrange(100)) for name, kind in kinds.items()}

    examples = [
        {
            "id": number,
            "shared": values(shared),
            "actions": [values(action) | {"id": f"i{(number + step) % 9}"} for step in range(3)],
            "outcomes": [{"action": f"i{number % 9}", "event": 'a "click"'}],
        }
        for number in range(30)
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        toy.write_lines(folder / "examples.jsonl", examples)
        write_project(folder / "new", folder)
        assert trained(folder / "new", folder).rank(examples[0]).status == "ok"
        assert passes_its_own_tests(folder / "new")
