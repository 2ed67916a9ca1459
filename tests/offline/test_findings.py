"""What `init`, `train` and a backtest make of leaks, constant scores, money and codes."""

import random
from pathlib import Path

import numpy as np
import pytest

from rankstream import RankstreamError, train
from rankstream.offline.backtest.backtester import Backtest, backtest
from rankstream.offline.backtest.contenders import Contender
from rankstream.offline.backtest.measurement import MetricSettings
from rankstream.offline.backtest.windows import Schedule
from rankstream.offline.scaffold.project import write_project
from rankstream.offline.training.diagnosis import leak_evidence
from rankstream.ranking.algorithms.loader import Code
from tests.offline.test_import_table import imported
from tests.support import toy


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """One click in four is an order, and only orders have `paid`, `fee` and `card`."""
    generator, rows = random.Random(0), ["request,item,postcode,score,click,order,paid,fee,card\n"]
    for row in range(3_000):
        is_click = generator.random() < 0.3
        paid = is_click and generator.random() < 0.25 and generator.randrange(20, 200)
        cells = [row // 5, f"i{row % 40}", 10_115 + row // 5 % 7, generator.random(), int(is_click), int(paid)]
        rows.append(",".join(map(str, [*cells, paid or "", int(paid) / 10, "visa" * bool(paid)])) + "\n")
    folder = tmp_path_factory.mktemp("shop")
    imported(folder, "".join(rows), outcomes=["click", "order"])
    return folder / "data"


def test_init_leaves_leaks_out_counts_orders_and_takes_postcodes_for_categories(shop, tmp_path):
    project = write_project(tmp_path, shop)
    source = Path(project.files[0]).read_text()
    assert [note.split()[0] for note in project.notes if "leak" in note] == ["fee", "paid", "card"]
    assert not [name for name in ("paid", "fee", "card") if name in source]
    assert 'order=Count("order")' in source
    assert 'smoothed_rate(so_far["order"], so_far["shown"], prior=0.07' in source
    assert 'graph.categorical("postcode"' in source


@pytest.mark.parametrize(
    ("field", "declared"), [("paid: float", "numerical"), ("fee: float", "numerical"), ("card: str", "categorical")]
)
def test_train_refuses_a_feature_that_only_orders_have(shop, tmp_path, field, declared):
    name = field.partition(":")[0]
    (source := tmp_path / "algorithm.py").write_text(
        "from rankstream import *\n"
        f"class Item(Action, frozen=True):\n    {field} | None = None\n"
        f"graph = FeatureGraph(action=Item)\ngraph.{declared}('after', graph.action.{name})\n"
        "algorithm = Algorithm('a', version='1', features=graph, model=CatBoost(iterations=2))\n"
    )
    with pytest.raises(RankstreamError, match=r"feature 'after' seems to leak .*allow_leaks=True"):
        train(source, shop, tmp_path / "p.zip")
    assert not (tmp_path / "p.zip").exists()
    train(source, shop, tmp_path / "p.zip", allow_leaks=True)


def test_a_constant_score_does_not_win_on_a_log_that_is_sorted_by_label(tmp_path):
    actions, clicks = [{"id": f"i{n}"} for n in range(5)], [{"action": "i0", "event": "click"}]
    toy.write_data(tmp_path, ({"id": n, "actions": actions, "outcomes": clicks} for n in range(400)))
    model = "models={'main': Model(lambda price: 0 * price, features=['price'])}"
    replacements = (
        ('model=CatBoost("RMSE", iterations=30, learning_rate=0.3)', model),
        ("Graph, Struct", "Graph, Model, Struct"),
    )
    code = Code.of(toy.variant(tmp_path, *replacements))
    report = backtest(Backtest([Contender("constant", code)], MetricSettings(code), Schedule(windows=1)), tmp_path)
    assert report.results[-1].metrics["ndcg@10"] == pytest.approx(0.5897, abs=1e-4)
    assert not report.passed


@pytest.mark.parametrize(("usual", "unusual"), [(-1.0, 250.0), ("new", "visited")])
def test_a_value_that_only_some_clicks_have_is_a_leak_whatever_the_lowest_grade(usual, unusual):
    generator, groups = np.random.default_rng(0), np.arange(2000) // 5
    clicked, told = generator.random((2, 2000)) < [[0.2], [0.7]]
    leaking, harmless = (np.where(rows, unusual, usual) for rows in (clicked & told, np.roll(clicked, 1)))
    for values, is_leak in ((leaking, True), (harmless, False)):
        column = values.astype(object) if isinstance(usual, str) else values
        for lowest in (0.0, 1.0):
            assert bool(leak_evidence(column, np.zeros(2000, bool), clicked + lowest, groups)) == is_leak
