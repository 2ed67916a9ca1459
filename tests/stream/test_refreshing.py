"""Refreshing tables and retraining, which run side by side and during experiments."""

import os
import subprocess

import pytest

from rankstream import Ranker, train
from rankstream.stream.deployment.publisher import Publisher
from tests.support import toy
from tests.support.cluster import COMMAND
from tests.support.servers import wait_until

HOLD = """
if os.path.exists(GATE := os.environ.get("GATE", "")):
    @graph.numerical(graph.shared.trouble)
    def fragile(trouble):
        open(f"{GATE}.reached", "w").close()
        while os.path.exists(GATE):
            time.sleep(0.01)
        return 1
else:
    graph.numerical(graph.shared.trouble)(fragile)
algorithm = """


@pytest.fixture
def shop(cluster, tmp_path):
    """A published package that has seen half of the log."""
    cluster.data = toy.write_data(tmp_path / "data", map(toy.example, range(600)))
    cluster.first = tmp_path / "first.zip"
    train(toy.SOURCE, cluster.data, cluster.first, until=toy.START_MS + 300_000)
    cluster.publish(cluster.first)
    cluster.retrain = ["--data", cluster.data, "--processes", "1", "--allow-drop", "1", "--allow-slowdown", "100"]
    return cluster


def serving(cluster):
    """The published package's markup of prices, and the number of examples that it has learnt from."""
    publisher = Publisher(cluster.settings)
    package = cluster.stores.source.open(publisher.state("toy", "1").parameters)
    price = Ranker(toy.SOURCE, package).audit({"id": 1, "actions": [{"id": "i1"}]}).features["price"][0]
    return price - toy.price(1), package.manifest.training.examples


def add_examples(cluster, start):
    toy.write_lines(cluster.data / f"examples-{start}.jsonl", map(toy.example, range(start, start + 200)))


def test_the_newest_table_serves_after_a_retraining(shop, tmp_path):
    shop.publish(toy.repriced(shop.first, tmp_path, 5))
    shop.run("retrain", toy.SOURCE, *shop.retrain)
    assert serving(shop) == (5, 600)

    add_examples(shop, 600)
    toy.write_items(shop.data / "tables/items.csv")  # The old content with a new time, as after a copy.
    shop.run("retrain", toy.SOURCE, *shop.retrain)
    assert serving(shop) == (5, 800)

    add_examples(shop, 800)
    toy.write_items(shop.data / "tables/items.csv", 9)
    shop.run("retrain", toy.SOURCE, *shop.retrain)
    assert serving(shop) == (9, 1000)


def test_a_refresh_during_a_retraining_stays_and_a_later_one_keeps_the_new_model(shop, tmp_path):
    source = toy.variant(tmp_path, ("@graph.numerical(graph.shared.trouble)\n", ""), ("\nalgorithm = ", HOLD))
    (gate := tmp_path / "gate").touch()
    command = [*COMMAND, "retrain", source, *shop.retrain]
    with subprocess.Popen(command, env=os.environ | shop.env | {"GATE": str(gate)}) as retraining:
        try:
            wait_until((tmp_path / "gate.reached").exists)
            shop.publish(toy.repriced(shop.first, tmp_path, 5))
        finally:
            gate.unlink()
    assert (retraining.returncode, serving(shop)) == (0, (5, 600))

    stale = toy.repriced(shop.first, tmp_path, 7)
    assert "rankstream refresh" in shop.run("publish", stale, ok=False).stderr
    shop.run("refresh", toy.SOURCE, "--table", f"items={tmp_path / 'items-7.csv'}")
    assert serving(shop) == (7, 600)
    shop.run("publish", shop.first)  # A whole earlier package is a rollback, and no accident.
    assert serving(shop) == (0, 300)


def test_retrain_refuses_to_make_the_arms_of_an_experiment_identical(shop, tmp_path):
    shop.run("experiment", "start", "toy", "--variant", f"b={toy.repriced(shop.first, tmp_path, 5)}")
    assert "would make them identical" in shop.run("retrain", toy.SOURCE, *shop.retrain, ok=False).stderr
    assert serving(shop) == (0, 300)
    shop.run("retrain", toy.SOURCE, *shop.retrain, "--during-experiment")
    assert serving(shop) == (0, 600)
