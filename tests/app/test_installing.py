import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.servers import ROOT

pytestmark = pytest.mark.slow


def test_the_wheel_installs_only_rankstream_and_its_demo_runs_outside_the_checkout(tmp_path):
    uv = shutil.which("uv") or Path(sys.executable).with_name("uv")
    subprocess.run([uv, "build", "--quiet", "--out-dir", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.partition("/")[0].partition("-")[0] for name in wheel.namelist()} == {"rankstream"}
        assert "rankstream/py.typed" in wheel.namelist()
        wheel.extractall(tmp_path / "site")

    # A new environment, which borrows this one's dependencies but not its link to the checkout.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"}
    environment |= {"NUMBA_BOUNDSCHECK": "0"}  # As users run it, and with kernels that are not compiled yet.
    demo = [tmp_path / "env/bin/python", "-m", "rankstream", "demo"]
    assert "Done." in subprocess.check_output(demo, cwd=tmp_path, env=environment, text=True)
