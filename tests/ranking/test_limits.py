"""Past a limit comes a refusal, and below it a ranking, both under a cap on memory and CPU time."""

import io
import json
import subprocess
import sys
import zipfile

import msgpack
import numpy as np
import pyarrow.parquet
import pytest

from rankstream.models.packages.limits import MAX_MEMBER_BYTES, MAX_ROW_GROUP_BYTES
from rankstream.ranking.messages import limits
from tests.fuzz.targets import Targets
from tests.support import toy

CAPPED = """
import resource, sys, time, psutil
from rankstream import Ranker, RankstreamError
from rankstream.ranking.pipeline import routes, runner
source, good, *files = sys.argv[1:]
ranker = Ranker(source, good)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (round(time.process_time()) + 30,) * 2)
for file in files:
    try:
        if file.endswith(".zip"):
            print(Ranker(source, file))
        else:
            (answer,) = runner.answer([(open(file, "rb").read(), 1)], routes.Routes({"toy": ranker.bound}))
            print(answer.status, "answered" if answer.response else "unanswered", answer.problem)
    except RankstreamError as error:
        print(error)
"""


def outcomes(toy_package, files):
    done = subprocess.run(
        [sys.executable, "-P", "-c", CAPPED, toy.SOURCE, toy_package, *files], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_requests(toy_package, tmp_path):
    def shared(**fields):
        return msgpack.packb(toy.request(1, **fields))

    def actions(count):
        return msgpack.packb({"id": 1, "actions": [{"id": number} for number in range(count)]})

    def nested(depth):
        return b'{"id": 1, "actions": [], "unknown": ' + b"[" * depth + b"]" * depth + b"}"

    most = limits.MAX_LENGTH
    widest = toy.request(1, actions=limits.MAX_ACTIONS, clicked=[f"i{number % 100}" for number in range(most)])
    cases = [
        (msgpack.packb(widest), "ok answered"),
        (actions(limits.MAX_ACTIONS + 1), "`actions` has 10001 entries; the limit is 10000"),
        (actions(800_000), "`actions` has 800000 entries"),
        (shared(region="é" * most), "ok answered"),
        (shared(region="x" * (most + 1)), "the limit is 100000 - at `$.shared.region`"),
        (shared(clicked=[""] * (most + 1)), "the limit is 100000 - at `$.shared.clicked`"),
        (shared(clicked=["x" * (most + 1)]), "at `$.shared.clicked[0]`"),
        (
            shared(unknown="x" * limits.MAX_MESSAGE_BYTES),
            "error answered Problem(code='invalid_request', message='the message has",
        ),
        (nested(500), "ok answered"),
        (nested(1_000_000), "nested too deeply"),
        (b"\x81\xa1x" + b"\x91" * 1_000_000 + b"\x01", "nested too deeply"),
        (b"\x82\xa2id\x01\xa7actions\xdd\xff\xff\xff\xff", "truncated"),
        (b"\x82\xa2id\xc0\xa1x" + b"\xdd\x00\x0f\x00\x00" * 900 + b"\x01" * 1_000_000, "truncated"),
        (
            b'{"id": 1, "actions": 0, "unknown": [' + b"{}," * 2_500_000 + b"{}]}",
            "Expected `array`, got `int` - at `$.actions`",
        ),
        (
            b"\x83\xa2id\x01\xa7actions\x00\xa1x\xdd\x00\x7f\x00\x00" + b"\x80" * 0x7F0000,
            "Expected `array`, got `int` - at `$.actions`",
        ),
        (b'{"id": ' + b"9" * 1_000_000 + b', "actions": []}', "error unanswered"),
    ]
    for number, (content, _) in enumerate(cases):
        (tmp_path / str(number)).write_bytes(content)
    found = outcomes(toy_package, [tmp_path / str(number) for number in range(len(cases))])
    assert [(line, wanted) for line, (_, wanted) in zip(found, cases, strict=True) if wanted not in line] == []


@pytest.mark.parametrize(
    ("bomb", "refusal"),
    [
        ("manifest", "zipped again"),
        ("member", "was changed or compressed"),
        ("declared", f"the limit is {MAX_MEMBER_BYTES}"),
        ("list", f"the limit is {MAX_ROW_GROUP_BYTES}"),
    ],
)
@pytest.mark.slow
def test_packages(toy_package, tmp_path, bomb, refusal):
    path = tmp_path / "bomb.zip"
    with zipfile.ZipFile(toy_package) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    if bomb == "list":
        table, file = pyarrow.parquet.read_table(io.BytesIO(members["tables/items.parquet"])), io.BytesIO()
        zeros = pyarrow.array([np.zeros(2_500_000, bool)] * len(table))
        pyarrow.parquet.write_table(table.append_column("flags", zeros), file, compression="zstd")
        manifest["tables"]["items"]["columns"]["flags"] = "list[bool]"
        changed = {"tables/items.parquet": file.getvalue(), "manifest.json": json.dumps(manifest).encode()}
        path.write_bytes(Targets(toy_package).repacked(changed))
    else:
        manifest["members"]["goldens.msgpack"]["size"] *= 10**6 if bomb == "declared" else 1
        members["manifest.json"] = json.dumps(manifest).encode()
        swollen = {"manifest": "manifest.json", "member": "goldens.msgpack"}.get(bomb)
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(
                    name, content + b" " * 10**8 * (name == swollen), zipfile.ZIP_BZIP2 * (name == swollen)
                )
    assert path.stat().st_size < 10**6
    assert refusal in outcomes(toy_package, [path])[0]
