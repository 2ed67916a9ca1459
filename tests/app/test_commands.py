import json
import os
import re
import subprocess
import sys

import pytest

import rankstream
from rankstream.cli import app
from tests.support import toy
from tests.support.cluster import json_lines, run
from tests.support.servers import free_port


@pytest.mark.parametrize("command", [command.name for command in app.registered_commands])
def test_each_command_s_help_has_an_example(command):
    assert f"Example: rankstream {command}" in run(command, "--help").stdout


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import rankstream.cli", "numpy catboost faust confluent_kafka"),
        ("from rankstream import Algorithm, FeatureGraph", "catboost faust confluent_kafka redis"),
        ("from rankstream import Client", "catboost faust redis"),
    ],
)
def test_imports_load_only_what_they_need(code, absent):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], text=True)
    assert set(absent.split()) & set(loaded.split()) == set()


def test_every_public_name_resolves():
    assert [name for name in rankstream.__all__ if not hasattr(rankstream, name)] == []


@pytest.mark.slow
def test_train_pack_and_rank(toy_data, tmp_path):
    first, second = tmp_path / "first.zip", tmp_path / "second.zip"
    options = ("--until", "2023-11-14T22:15:00", "--set", "features.brand*=false", "--label", "[bold]x", "--json")
    trained = json.loads(run("train", toy.SOURCE, "--data", toy_data, "-o", first, *options).stdout)
    assert (trained["training"]["examples"], trained["label"]) == (100, "[bold]x")
    assert "brand" not in {feature["name"] for feature in trained["models"]["main"]["features"]}

    run("pack", toy.SOURCE, first, "--table", toy.write_items(tmp_path / "items.csv", 500), "-o", second)
    lines = '{"id": 1, "actions": [{"id": "i0"}]}\n{"id": 2}\n'
    ranked = run("rank", toy.SOURCE, "--parameters", second, "--audit", stdin=lines, ok=False)
    assert [audit["features"]["price"] for audit in json_lines(ranked.stdout)] == [[510]]
    assert ranked.stderr == "-:2: Object missing required field `actions`\n"


def test_features():
    entries = json.loads(run("features", toy.SOURCE, "--set", "features.price=false", "--json").stdout)
    assert [entry["name"] for entry in entries if not entry["on"]] == ["price"]
    assert "items[shared.clicked].brand" in run("features", toy.SOURCE).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("features", "absent.py"), "absent.py is not a file"),
        (("features", "absent.module"), "No module named 'absent'"),
        (("train", toy.SOURCE, "--data", "absent", "-o", "p.zip"), "absent is not a folder"),
        (("train", toy.SOURCE, "--data", ".", "-o", "p.zip", "--until", "1700000000"), "looks like seconds"),
        (("publish", toy.SOURCE), "cannot be read as a package"),
        (("import", "metarank", "absent.jsonl", "-o", "out"), "absent.jsonl is not a file"),
        (("status", "--redis", "localhost"), "--redis must be"),
        (("status", "--redis", "none", "--kafka", "no.such=1"), "no.such"),
    ],
)
def test_a_mistake_gives_one_line(tmp_path, arguments, message):
    (line,) = run(*arguments, ok=False, cwd=tmp_path).stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("redis", ["none", "redis://127.0.0.1:{}"])
@pytest.mark.slow
def test_an_unreachable_server_at_start_gives_one_line_with_its_address(redis, tmp_path):
    port = free_port()
    options = ("--brokers", f"127.0.0.1:{port}", "--redis", redis.format(port), "--packages", tmp_path)
    (line,) = run("serve", toy.SOURCE, *options, ok=False).stderr.splitlines()
    assert f"{'Kafka' if redis == 'none' else 'Redis'} at 127.0.0.1:{port}" in line


@pytest.mark.parametrize("with_redis", [True, False])
@pytest.mark.slow
def test_the_demo(request, with_redis, tmp_path):
    if with_redis:
        request.getfixturevalue("redis_server")
    environment = {"PATH": os.environ["PATH"] if with_redis else "", "RANKSTREAM_PREFIX": "mine"}
    output = run("demo", env=environment, cwd=tmp_path).stdout
    assert ("from redis-server" if with_redis else "from the package file") in output
    first, second = (text[:16] for text in output.split("by package ")[1:])
    assert first != second
    tables = re.findall(r"(?:   sku-.*\n)+", output)
    assert [table.count("sku-") for table in tables] == [5] * (3 if with_redis else 2)
    if with_redis:
        cheaper, sold_out = re.search(r"(sku-\d+) gets a tenth off its price, and (sku-\d+) sells out", output).groups()
        assert (sold_out in tables[1], sold_out in tables[2]) == (True, False)
        prices = [line.split()[-2] for line in (tables[1] + tables[2]).splitlines() if cheaper in line]
        assert float(prices[1]) == pytest.approx(0.9 * float(prices[0]), abs=0.01)


@pytest.mark.slow
def test_the_learning_demo_plots_a_rising_click_rate(tmp_path):
    rounds = [line.split() for line in run("demo", "--learn", cwd=tmp_path).stdout.splitlines() if line.endswith("#")]
    assert (len(rounds), rounds[0][1]) == (5, "none")
    assert len(rounds[-1][-1]) > 1.4 * len(rounds[0][-1])
