"""The docs' code is run as it is printed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rankstream.cli import app
from rankstream.models.loading import load_algorithm
from tests.support.servers import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_tutorial(cluster, tmp_path):
    algorithm, *programs = blocks("docs/tutorial.md", "python")
    (tmp_path / "algorithm.py").write_text(algorithm)
    environment = os.environ | cluster.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def shell(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    printed = ""
    for block in blocks("docs/tutorial.md", "sh"):
        if block.startswith("rankstream serve"):
            cluster.worker(tmp_path / block.split()[2]).ready()
        elif "scripts/kafka" not in block and "activate" not in block:
            printed += shell("bash", "-ec", block)
    responses = [json.loads(line) for line in printed.splitlines() if line.startswith("{") and '"status"' in line]
    assert [response["status"] for response in responses] == ["ok"] * 3
    assert responses[0]["ranking"] == responses[1]["ranking"]
    assert responses[1]["parameters"] != responses[2]["parameters"]
    assert all("sku-" in shell(sys.executable, "-c", program) for program in programs)


def test_the_readme_s_algorithm_loads(tmp_path):
    (tmp_path / "algorithm.py").write_text(blocks("README.md", "python")[0])
    assert load_algorithm(tmp_path / "algorithm.py").feature_names


def test_the_unit_tests_of_the_debugging_page_pass_on_the_readme_s_algorithm(tmp_path):
    (tmp_path / "algorithm.py").write_text(blocks("README.md", "python")[0])
    (tmp_path / "test_it.py").write_text(blocks("docs/debugging.md", "python")[0])
    for update in "10":
        environment = os.environ | {"RANKSTREAM_UPDATE_SNAPSHOTS": update}
        assert "3 passed" in subprocess.check_output(
            [sys.executable, "-m", "pytest"], cwd=tmp_path, env=environment, text=True
        )


@pytest.mark.parametrize("name", ["features", "policies", "learning"])
def test_a_page_s_snippets_make_one_valid_graph(tmp_path, name):
    (tmp_path / "algorithm.py").write_text("\n".join(blocks(f"docs/{name}.md", "python")))
    assert len(load_algorithm(tmp_path / "algorithm.py").feature_names) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_commands_exist(page):
    text = page.read_text()
    links = [link.partition("#")[0] for link in re.findall(r"\]\((?!http)([^)]+)\)", text)]
    assert [link for link in links if not (page.parent / link).exists()] == []
    commands = set(re.findall(r"(?:^|`|\| )rankstream ([a-z]+)(?= [-a-zA-Z]|`|$)", "".join(blocks(page, "sh")), re.M))
    assert commands <= {one.name for one in (*app.registered_commands, *app.registered_groups)}
