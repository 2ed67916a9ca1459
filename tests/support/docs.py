"""Reads the docs' snippets, and runs them as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.servers import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def is_shown(printed, shown):
    """Whether some output has what a page shows. Ids, times and what a model has learnt may differ, as may `...`."""
    varying = r" ?\.\.\. ?|\b[0-9a-f]{16}\b|\d{4}-\d\d-\d\dT[\d:]+Z|-?\d\.\d+|\d+(?= trees)"
    return re.search(".*".join(map(re.escape, re.split(varying, shown.strip()))), printed) is not None


def shell(block, folder, **variables):
    if not (folder / "examples").exists():
        (folder / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | variables
    command = ["bash", "-eo", "pipefail", "-c", block]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
