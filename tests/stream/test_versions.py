"""A new version of an algorithm, from its experiment to its release."""

import json
from itertools import count

import pytest

from rankstream import RankstreamError
from rankstream.ranking.algorithms.loader import Code
from rankstream.stream.pool.protocol import ProcessConfig
from rankstream.stream.settings import Settings
from tests.support import toy
from tests.support.servers import paused, wait_until

NEW_FEATURE = """
import common

@graph.numerical(graph.action.relevance)
def stretched(relevance):
    return relevance * common.FACTOR

algorithm = """


def version(folder, number, *changes):
    folder = folder / f"v{number}"
    folder.mkdir()
    (folder / "common.py").write_text(f"FACTOR = {number}\nVERSION = '{number}'\n")
    versioned = ('version="1"', "version=common.VERSION"), ("import os\n", "import os\nimport common\n")
    (folder / "late.py").write_text(f"DIVISOR = {number + 1}\n")
    late_import = ("price / 2", "price / __import__('late').DIVISOR")
    return toy.variant(folder, *versioned, late_import, *changes, name="algorithm")


def test_a_version_is_tried_through_two_retrainings_and_shipped_under_the_same_name(cluster, tmp_path):
    codes = version(tmp_path, 1), version(tmp_path, 2, ("\nalgorithm = ", NEW_FEATURE))
    data = toy.write_data(tmp_path / "data", map(toy.example, range(300)))
    for code in codes:
        cluster.run("train", code, "--data", data, "--output", code.with_suffix(".zip"))
    cluster.publish(codes[0].with_suffix(".zip"))
    cluster.worker(*reversed(codes)).ready()
    numbers = count()

    def served():
        responses = cluster.ask(*(toy.request(next(numbers), user=f"u{user}") for user in range(100)))
        assert {(response["status"], response["algorithm"]) for response in responses} == {("ok", "toy")}
        return {(response.get("variant"), response["version"]): response["parameters"] for response in responses}

    def retrain(*arms, ok=True):
        start = 300 + next(numbers) * 10
        toy.write_lines(data / f"examples-{start}.jsonl", map(toy.example, range(start, start + 200)))
        lenient = ["--processes", "1", "--allow-drop", "1", "--allow-slowdown", "100"]
        return cluster.run("retrain", *arms, "--data", data, *lenient, ok=ok)

    assert list(served()) == [(None, "1")]
    cluster.run("experiment", "start", "toy", "--variant", f"b={codes[1].with_suffix('.zip')}:50")
    days = [served()]
    assert "give that code too" in retrain(codes[0], ok=False).stderr
    for _ in range(2):
        assert served() == days[-1]
        retrain(*codes)
        days.append(served())
    control, variant = ("control", "1"), ("b", "2")
    assert [len({day[arm] for day in days}) for arm in (control, variant)] == [3, 3]

    cluster.run("collect", "--data", tmp_path / "log", "--flush")
    report = json.loads(cluster.run("experiment", "report", "--data", tmp_path / "log", "--json").stdout)
    assert [finding["verdict"] for finding in report["findings"]] == ["no clear difference"]

    cluster.run("experiment", "stop", "toy", "--keep", "b")
    assert served() == {(None, "2"): days[-1][variant]}
    assert "serve another version" in retrain(codes[0], ok=False).stderr
    table = next((data / "tables").iterdir())
    refresh = ("refresh", codes[0], "--table", f"{table.stem}={table}")
    assert "serve another version" in cluster.run(*refresh, ok=False).stderr
    cluster.run("rollback", "toy")
    assert served() == {(None, "1"): days[-1][control]}


def test_a_worker_that_refuses_the_next_version_goes_on_with_the_one_that_it_serves(cluster, tmp_path):
    access = f"def half_price(price):\n    assert not os.path.exists({str(tmp_path / 'broken')!r})\n"
    codes = version(tmp_path, 1), version(tmp_path, 2, ("def half_price(price):\n", access))
    data = toy.write_data(tmp_path / "data")
    for code in codes:
        cluster.run("train", code, "--data", data, "--output", code.with_suffix(".zip"))
    cluster.publish(codes[0].with_suffix(".zip"))
    worker = cluster.worker(*codes).ready()
    with paused(worker.process):
        cluster.run("experiment", "start", "toy", "--variant", f"b={codes[1].with_suffix('.zip')}")
        cluster.run("experiment", "stop", "toy", "--keep", "b")
        (tmp_path / "broken").touch()
    worker.wait_for(lambda heartbeat: any(serving.refusal for serving in heartbeat.serving))
    responses = cluster.ask(*map(toy.request, range(20)))
    assert {(response["version"], response["status"]) for response in responses} == {("1", "ok")}


def with_counter(key):
    counter = f"""
key = {key}
shown = graph.counter("shown", key={{"part": key}}, window="1h", times=Count(from_responses=True))
graph.numerical("shown", shown[key].times)
algorithm = """
    return ("import Action,", "import Count, Action,"), ("\nalgorithm = ", counter)


def test_versions_may_share_a_counter_only_if_they_compute_its_key_alike(tmp_path):
    keys = "item.brand", "item.brand", "graph.shared.region"
    codes = [Code.of(version(tmp_path, number, *with_counter(key))) for number, key in enumerate(keys, 1)]
    assert len(ProcessConfig(tuple(codes[:2]), Settings.resolve()).algorithms()) == 2
    with pytest.raises(RankstreamError, match="the key 'part' of the counter 'shown' differently"):
        ProcessConfig(tuple(codes[1:]), Settings.resolve()).algorithms()


@pytest.mark.parametrize(
    ("body", "is_alike"),
    [
        ("region[:2]", True),
        ("helper(region, 2)", True),
        ("LOCK and LOG and Prefix(2).of(region)", True),
        ("region[:NUMBER]", False),
        ("region[: common.FACTOR]", False),
        ("helper(region)", False),
        ("''.join(letter * LENGTHS['region'] for letter in region)", False),
        ("Prefix(NUMBER).of(region)", False),
        ("PATTERN.sub('', region)", False),
    ],
)
def test_a_key_is_compared_with_the_constants_and_helpers_of_its_function(tmp_path, body, is_alike):
    def code(number):
        helpers = f"""
import abc, logging, multiprocessing, re
LOCK, LOG = multiprocessing.Lock(), logging.getLogger(__name__)
LENGTHS, PATTERN = {{"region": {number}}}, re.compile("a{{{number}}}")

def helper(text, length=None):
    return text[: length or {2 if is_alike else number}]

class Prefix(abc.ABC):
    def __init__(self, length):
        self.length = length

    def of(self, text):
        return text[: self.length]

@graph.value(graph.shared.region)
def prefix(region):
    {"'A docstring.'" * (number - 1)}
    return {body.replace("NUMBER", str(number))}

algorithm = """
        return Code.of(version(tmp_path, number, ("\nalgorithm = ", helpers), *with_counter("graph['prefix']")))

    config = ProcessConfig((code(1), code(2)), Settings.resolve())
    if is_alike:
        assert len(config.algorithms()) == 2
    else:
        with pytest.raises(RankstreamError, match="differently"):
            config.algorithms()


def test_a_key_cannot_depend_on_a_hyperparameter(tmp_path):
    code = Code.of(version(tmp_path, 1, *with_counter("graph.hyperparameter('part', 'a')")))
    with pytest.raises(RankstreamError, match="cannot depend on a hyperparameter"):
        code.load().hyperparameters()


def test_the_counter_of_a_version_on_standby_misses_no_response(cluster, tmp_path):
    codes = version(tmp_path, 1, *with_counter("item.brand")), version(tmp_path, 2)
    data = toy.write_data(tmp_path / "data")
    for code in codes:
        cluster.run("train", code, "--data", data, "--output", code.with_suffix(".zip"))
    cluster.publish(codes[0].with_suffix(".zip"))
    cluster.worker(*codes).ready()
    cluster.run("experiment", "start", "toy", "--variant", f"b={codes[1].with_suffix('.zip')}")
    cluster.run("experiment", "stop", "toy", "--keep", "b")
    responses = cluster.ask(*({"id": number, "actions": [{"id": "i1"}]} for number in range(5)))
    assert {response["version"] for response in responses} == {"2"}
    cluster.run("rollback", "toy")
    numbers = count(5)

    def is_counted():
        number = next(numbers)
        (response,) = cluster.ask({"id": number, "actions": [{"id": "i1"}]})
        assert (response["version"], response["status"]) == ("1", "ok")
        return cluster.reader("audits").wait_for([number])[0]["features"]["shown"] == [number]

    wait_until(is_counted)


@pytest.mark.parametrize("remedy", ["accept", "backfill"])
def test_no_user_gets_a_variant_whose_new_counter_is_incomplete(cluster, tmp_path, remedy):
    by_region = with_counter("graph.shared.region")[1][1].replace('"shown"', '"by_region"')
    changes = with_counter("item.brand")
    codes = version(tmp_path, 1, *changes), version(tmp_path, 2, *changes, ("\nalgorithm = ", by_region))
    data = toy.write_data(tmp_path / "data")
    for code in codes:
        cluster.run("train", code, "--data", data, "--output", code.with_suffix(".zip"))
    cluster.publish(codes[0].with_suffix(".zip"))
    old = cluster.worker(codes[0]).ready()
    new = cluster.worker(*codes).ready()
    old.wait_for(lambda heartbeat: heartbeat.partitions)
    cluster.ask(*map(toy.request, range(20)))  # The old worker does not record the new counter's key.
    old.stop()
    new.wait_for(lambda heartbeat: "incomplete" in {view.state for view in heartbeat.live})
    start = ("experiment", "start", "toy", "--variant", f"b={codes[1].with_suffix('.zip')}:50")
    assert "counter accept by_region" in cluster.run(*start, ok=False).stderr
    if remedy == "accept":
        cluster.run("counter", "accept", "by_region")
    else:
        cluster.run("collect", "--data", data, "--flush")
        cluster.run("train", codes[1], "--data", data, "--output", codes[1].with_suffix(".zip"))
    cluster.run(*start)
    responses = cluster.ask(*(toy.request(number, user=f"u{number}") for number in range(20, 60)))
    assert {(response["variant"], response["status"]) for response in responses} == {("control", "ok"), ("b", "ok")}
