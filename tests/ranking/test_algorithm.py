import pytest

from rankstream import RankstreamError, testing
from rankstream.ranking.algorithms.hyperparameters import parse_assignments
from rankstream.ranking.algorithms.loader import Code, load_algorithm, load_together
from tests.support import toy


@pytest.fixture
def algorithm(tmp_path):
    return load_algorithm(toy.variant(tmp_path, ("algorithm = ", 'graph.hyperparameter("weight", 1)\nalgorithm = ')))


def settings(algorithm, *assignments):
    return algorithm.hyperparameters(parse_assignments(assignments))


def test_the_last_matching_pattern_switches_a_feature(algorithm):
    chosen = settings(algorithm, "features.*=false", "features.*price=true", "features.half_price=False")
    assert algorithm.features_on(chosen) == ["price"]


def test_overrides_reach_their_sections(algorithm):
    chosen = settings(algorithm, "model.depth=4", "model.loss_function=YetiRank", "weight=0.5", "parallel=false")
    assert chosen.model == {"iterations": 30, "learning_rate": 0.3, "depth": 4, "loss_function": "YetiRank"}
    assert (chosen.values, chosen.parallel) == ({"weight": 0.5}, False)
    plan = algorithm.plan(["half_price"], settings(algorithm, "memoize.half_*=true"))
    assert any(getattr(step.op, "memoize", False) for step in plan.steps)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("wieght=2", "unknown hyperparameter 'wieght'; did you mean 'weight'"),
        ("weight=heavy", "should be like its default"),
        ("features.prize=false", "matches nothing; did you mean 'price'"),
        ("features.price=maybe", "Expected `bool`"),
        ("validation=1", "validation"),
        ("depth", "KEY=VALUE"),
    ],
)
def test_a_wrong_setting_is_an_error(algorithm, assignment, message):
    with pytest.raises(RankstreamError, match=message):
        settings(algorithm, assignment)


def test_the_three_forms_of_reference(tmp_path):
    two = toy.variant(tmp_path, ("algorithm = ", 'other = Algorithm("other", version="1", features=graph)\nmain = '))
    assert load_algorithm(f"{two}:other").name == "other"
    assert load_algorithm("tests.support.toy_algorithm:algorithm").name == "toy"
    with pytest.raises(RankstreamError, match="several algorithms; add :NAME"):
        load_algorithm(two)


def test_a_broken_file_is_reported_with_its_line(tmp_path):
    (tmp_path / "broken.py").write_text("x = 1\ny = undefined\n")
    with pytest.raises(RankstreamError, match=r"broken.py:2: NameError"):
        load_algorithm(tmp_path / "broken.py")


def test_a_helper_of_code_that_failed_to_load_is_not_kept_for_other_code(tmp_path):
    for name in ("broken", "sound"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "kept_helper.py").write_text(f"NAME = {name!r}")
    (tmp_path / "broken/algorithm.py").write_text("import kept_helper\n1 / 0")
    (tmp_path / "sound/algorithm.py").write_text(
        "import kept_helper, rankstream as r\n"
        "algorithm = r.Algorithm(kept_helper.NAME, version='1', features=r.FeatureGraph(action=r.Action))"
    )
    with pytest.raises(RankstreamError, match="ZeroDivisionError"):
        load_algorithm(tmp_path / "broken/algorithm.py")
    assert load_algorithm(tmp_path / "sound/algorithm.py").name == "sound"


def test_two_folders_that_run_side_by_side_each_have_their_own_modules(tmp_path):
    code = """from common import Item
from rankstream import Algorithm, FeatureGraph
graph = FeatureGraph(action=Item)
@graph.numerical(graph.action.size)
def scaled(size):
    import late
    return size.value * late.FACTOR
algorithm = Algorithm("shop", version=Item.__doc__, features=graph)
"""
    types = """from __future__ import annotations
from rankstream import Action, Struct
class Item(Action, frozen=True):
    "{0}"
    size: Size = None
class Size(Struct, frozen=True):
    value: float = {0}
"""
    for version in "12":
        (tmp_path / version).mkdir()
        (tmp_path / version / "common.py").write_text(types.format(version))
        (tmp_path / version / "late.py").write_text(f"FACTOR = {version}0")
        (tmp_path / version / "algorithm.py").write_text(code)
    first, second = load_together([Code.of(tmp_path / version / "algorithm.py") for version in "12"])
    request = {"id": 1, "actions": [{"id": "a", "size": {}}]}
    assert [testing.feature_values(algorithm, "scaled", request) for algorithm in (first, second)] == [[10], [40]]
