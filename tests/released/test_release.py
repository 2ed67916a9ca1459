"""What release 0.1.0 stored still opens, whole. `make.py` wrote these files with that release."""

import gzip
import json
import shutil
import threading
from pathlib import Path

import msgspec
import pytest

from rankstream import Ranker, pack, train
from rankstream.features.runtime.sources import from_source
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import Log
from rankstream.offline.data.logged import ExampleReader
from rankstream.offline.debugging.explanation import explain
from rankstream.offline.learning.collector import collect
from rankstream.offline.learning.replay import logged_audit
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.goldens.replay import verified
from rankstream.ranking.messages.feedback import Windows
from rankstream.ranking.pipeline.binding import load_package
from rankstream.stream.live.counter_reader import RedisCounters
from rankstream.stream.live.live_data import LiveData
from rankstream.stream.settings import Settings
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.stores.stores import Stores
from tests.support import pipeline
from tests.support.servers import RedisServer, wait_until

FILES = Path(__file__).with_name("0.1.0")
ALGORITHM = load_algorithm(Path(__file__).with_name("algorithm.py"))
PACKAGE = Package(FILES / "package.zip")
PROBE, AUDIT = json.loads((FILES / "probe.json").read_text())


def test_its_package_passes_its_goldens_and_keeps_its_tokens_also_when_it_is_packed_again(tmp_path):
    PACKAGE.check_members()
    tables = {"items": FILES / "log/tables/items.csv"}
    packed = pack(ALGORITHM, PACKAGE, tmp_path / "new.zip", tables=tables)
    request = {"id": 1, "actions": [{"id": "i1"}, {"id": "i2", "banned": True}]}
    for ranker in (Ranker(ALGORITHM, package, data=FILES / "log") for package in (PACKAGE, packed)):
        assert ranker.audit(request).features["words"] == [1, 2]
        assert [entry.id for entry in ranker.rank(request).ranking] == ["i1"]
    trained = train(ALGORITHM, FILES / "log", tmp_path / "trained.zip", allow_leaks=True)
    assert Ranker(ALGORITHM, trained, data=FILES / "log").audit(request).features["words"] == [2, 2]


@pytest.mark.server
def test_its_redis_dump_gives_the_audit_that_it_gave(tmp_path):
    if not RedisServer.available:
        pytest.skip("needs redis-server")
    with RedisServer(tmp_path, dump=FILES / "dump.rdb") as server:
        store = RedisStore(server.url, "rank")
        assert store.has(PACKAGE.id)
        live = LiveData([ALGORITHM], Stores(Settings.resolve(redis=server.url, packages=str(tmp_path))), 600)
        live.stand_alone()
        for loop in live.loops:
            threading.Thread(target=loop.run, daemon=True).start()
        wait_until(lambda: not live.why_not_ready())
        for loop in live.loops:
            loop.stop()
        bound = verified(
            load_package(ALGORITHM, store.open(PACKAGE.id), from_source(RedisCounters(store), ALGORITHM.counter_tables))
        )
        (answer,) = pipeline.answers(bound, json.dumps(PROBE).encode())
    assert all(AUDIT["features"]["clicks"])
    assert json.loads(answer.audits[0]) | {"attempt": ""} == AUDIT | {"attempt": ""}


def test_each_example_of_its_collected_log_replays_and_collecting_goes_on(tmp_path):
    log, bound = Log(FILES / "log"), load_package(ALGORITHM, PACKAGE)
    replays = [explain(bound, entry, logged_audit(log, entry)).replay for entry in log.entries()]
    assert [msgspec.structs.astuple(replay) for replay in replays] == [(True, None, True)] * 41
    lines = b"".join(gzip.decompress(file.read_bytes()) for file in log.files)
    outcomes = sum(len(ExampleReader(None)(entry).example.outcomes) for entry in log.entries())
    assert outcomes == lines.count(b'"event":"click"') > 40

    folder, offsets = shutil.copytree(FILES / "log", tmp_path / "log"), {}
    collect(folder, lambda known: offsets.update(known) or (), Windows(1000))
    assert sum(position.next_offset for (topic, _), position in offsets.items() if topic == "rank.requests") == 41
    assert len(list(Log(folder).entries())) == 41
